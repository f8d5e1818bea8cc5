"""M2M-100 and NLLB: fairseq's pre-norm Transformer. They differ only in their vocabularies."""

from pathlib import Path

from srcmtm.common.validation import require
from srcmtm.model.config import ModelConfig
from srcmtm.pretrained import checkpoint
from srcmtm.pretrained.checkpoint import Json, Tensors
from srcmtm.pretrained.conversion import (
    Conversion,
    build_positions,
    convert_bart_config,
    get_embedding,
)

# In the order of their ids, which follow those of vocab.json. No file of M2M-100 has to list them.
_M2M_LANGUAGES = """af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy
ga gd gl gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml mn
mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th tl tn tr uk ur
uz vi wo xh yi yo zh zu"""
_FAIRSEQ_IDS = {"<s>": 0, "<pad>": 1, "</s>": 2, "<unk>": 3}
_FIRST_POSITION = 2


def convert_config(config: Json) -> ModelConfig:
    return convert_bart_config({"activation_function": "relu", "scale_embedding": True} | config)


def convert_weights(
    directory: Path, config: Json, model: ModelConfig, tensors: Tensors
) -> Conversion:
    options = checkpoint.read_json(directory / "tokenizer_config.json")
    require(
        options.get("language_codes", "m2m100") == "m2m100", "its language_codes are not m2m100"
    )
    if ids := checkpoint.read_json(directory / "vocab.json"):
        controls = [f"__{code}__" for code in _M2M_LANGUAGES.split()]
        ids |= {token: index for index, token in enumerate(controls, len(ids))}
    else:
        added_ids, controls = checkpoint.read_added_tokens(directory)
        ids = checkpoint.read_piece_ids(directory, offset=1) | _FAIRSEQ_IDS | added_ids
    embedding = get_embedding(tensors)
    pieces = checkpoint.list_pieces(ids, len(embedding))
    vocabulary = checkpoint.build_vocabulary(directory, pieces, controls)
    vocabulary = vocabulary._replace(language_last=bool(options.get("legacy_behaviour")))
    weights = build_positions(model, model.width // 2 - 1, _FIRST_POSITION)
    start_id = config.get("decoder_start_token_id", _FAIRSEQ_IDS["</s>"])
    return Conversion(vocabulary, tensors, weights | {"token_embedding": embedding}, start_id)
