"""OPUS-MT, classic and tc-big: Marian's post-norm Transformer."""

from pathlib import Path

import torch

from srcmtm.model.config import ModelConfig
from srcmtm.pretrained.checkpoint import Json, Tensors, build_vocabulary, list_pieces, read_json
from srcmtm.pretrained.conversion import (
    Conversion,
    build_positions,
    convert_bart_config,
    get_embedding,
)
from srcmtm.pretrained.prompts import read_fixed_languages

# The training text had this punctuation in ASCII. SentencePiece's NFKC maps the full-width forms.
_REPLACEMENTS = dict(zip("“”《》「」’、∶━〈〉【】", '""""""\',:-<>[]', strict=True)) | {"。": ". "}


def convert_config(config: Json) -> ModelConfig:
    defaults = {"activation_function": "gelu", "scale_embedding": False}
    settings = {"norm": "post", "embedding_norm": False, "logit_bias": True}
    return convert_bart_config(defaults | config, **settings)


def convert_weights(
    directory: Path, config: Json, model: ModelConfig, tensors: Tensors
) -> Conversion:
    embedding, source_ids = get_embedding(tensors), read_json(directory / "vocab.json")
    is_separate = read_json(directory / "tokenizer_config.json").get("separate_vocabs")
    target_ids = read_json(directory / "target_vocab.json") if is_separate else source_ids
    pieces, source_start = list_pieces(target_ids, len(embedding)), 0
    bias = tensors.get("final_logits_bias", torch.zeros(len(embedding))).flatten()
    if is_separate or not config.get("share_encoder_decoder_embeddings", True):
        source_embedding = tensors.get("encoder.embed_tokens.weight", embedding)
        source_start, embedding = len(embedding), torch.cat([embedding, source_embedding])
        pieces += list_pieces(source_ids, len(source_embedding))
        bias = torch.nn.functional.pad(bias, (0, len(source_embedding)))
    controls = [piece for piece in source_ids if piece.startswith(">>") and piece.endswith("<<")]
    vocabulary = build_vocabulary(directory, pieces, controls)._replace(
        source_start=source_start,
        replacements=_REPLACEMENTS,
        languages=read_fixed_languages(directory),
    )
    weights = {"token_embedding": embedding, "logit_bias": bias}
    weights |= build_positions(model, model.width // 2)
    return Conversion(vocabulary, tensors, weights, config["decoder_start_token_id"])
