"""Tiny random models of each pretrained family, built and saved by transformers."""

import io
import json
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import sentencepiece
import torch
lazy import transformers

from srcmtm.text.lines import read_lines

LINES = ["The dog sees a cat.", "Today the old king helps the sisters."]
LANGUAGES = {"src_lang": "en", "tgt_lang": "de"}
BART_SIZES = {
    "d_model": 32,
    "init_std": 0.5,  # Large, so that the words depend on the whole source.
    "scale_embedding": True,
    "max_position_embeddings": 512,
    **{
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 48))
    },
}


class Original(NamedTuple):
    """A transformers model, and what it needs to translate English to German."""

    model: Any
    tokenizer: Any
    prompt: str = ""
    target_prefix: tuple[int, ...] = ()
    directory: Path | None = None


def train_sentencepiece(corpus, size=200, **options):
    lines = read_lines(corpus / "train.en") + read_lines(corpus / "train.de")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*lines, *["translate English to German: French 0123456789"] * 9]),
        model_writer=model,
        vocab_size=size,
        character_coverage=1.0,
        minloglevel=2,
        **options,
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return model.getvalue(), processor.id_to_piece(list(range(size)))


def write_vocabulary(path, tokens):
    path.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    return str(path)


def make_opus_mt(corpus, directory, codes=(), separate=False, activation="swish", end_id=0):
    sides, vocabularies = [directory / "source.spm", directory / "target.spm"], []
    for path, size in zip(sides, (200, 150), strict=True):
        serialized, pieces = train_sentencepiece(corpus, size)
        path.write_bytes(serialized)
        vocabularies.append(pieces[3:])
    if not separate:
        vocabularies = [sorted({*vocabularies[0], *vocabularies[1]})] * 2
    source, target = (
        [*pieces[:end_id], "</s>", "<unk>", *pieces[end_id:], *codes, "<pad>"]
        for pieces in vocabularies
    )
    paths = [write_vocabulary(directory / "vocab.json", source), None]
    if separate:
        paths[1] = write_vocabulary(directory / "target_vocab.json", target)
    tokenizer = transformers.MarianTokenizer(
        *map(str, sides), *paths, "en", "mul" if codes else "de", separate_vocabs=separate
    )
    config = transformers.MarianConfig(
        vocab_size=len(source),
        decoder_vocab_size=len(target),
        share_encoder_decoder_embeddings=not separate,
        activation_function=activation,
        eos_token_id=end_id,
        pad_token_id=len(target) - 1,
        decoder_start_token_id=len(target) - 1,
        **BART_SIZES,
    )
    return Original(transformers.MarianMTModel(config), tokenizer, " ".join([*codes[1:2], ""]))


def make_m2m_100(corpus, directory):
    serialized, pieces = train_sentencepiece(corpus, model_type="bpe")
    (path := directory / "sentencepiece.bpe.model").write_bytes(serialized)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *pieces[3:]]
    vocabulary = write_vocabulary(directory / "vocab.json", tokens)
    tokenizer = transformers.M2M100Tokenizer(vocabulary, str(path))
    config = transformers.M2M100Config(vocab_size=201 + 100 + 8, **BART_SIZES)
    model = transformers.M2M100ForConditionalGeneration(config)
    return Original(model, tokenizer, "", (tokenizer.get_lang_id("de"),))


def make_nllb(corpus, directory, **options):
    serialized, _ = train_sentencepiece(corpus, model_type="bpe")
    (directory / "sentencepiece.bpe.model").write_bytes(serialized)
    codes = ["deu_Latn", "eng_Latn", "fra_Latn"]
    tokenizer = transformers.NllbTokenizer.from_pretrained(
        directory, src_lang="eng_Latn", extra_special_tokens=codes, **options
    )
    config = transformers.M2M100Config(vocab_size=len(tokenizer), **BART_SIZES)
    model = transformers.M2M100ForConditionalGeneration(config)
    return Original(model, tokenizer, "", (tokenizer.convert_tokens_to_ids("deu_Latn"),))


def make_t5(corpus, directory, has_spiece=True):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    (directory / "spiece.model").write_bytes(train_sentencepiece(corpus, **ids)[0])
    tokenizer = transformers.T5Tokenizer.from_pretrained(directory)
    if not has_spiece:  # transformers 5 saves only tokenizer.json.
        (directory / "spiece.model").unlink()
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 2, "num_heads": 2}
    positions = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
    config = transformers.T5Config(
        vocab_size=len(tokenizer),
        decoder_start_token_id=0,
        initializer_factor=2.0,
        **sizes | (positions if has_spiece else {}),
    )
    model = transformers.T5ForConditionalGeneration(config)
    return Original(model, tokenizer, "translate English to German: ")


FAMILIES = {
    "opus-mt": make_opus_mt,
    "opus-mt-big": partial(
        make_opus_mt, codes=(">>fra<<", ">>deu<<", ">>nld<<"), activation="relu", end_id=90
    ),
    "opus-mt-separate": partial(make_opus_mt, separate=True),
    "m2m-100": make_m2m_100,
    "nllb": make_nllb,
    "nllb-legacy": partial(make_nllb, legacy_behaviour=True),
    "t5": make_t5,
    "t5-json": partial(make_t5, has_spiece=False),
}


@pytest.fixture(scope="session")
def get_original(corpus, tmp_path_factory):
    """Returns a function from a key of `FAMILIES` to its `Original`, which is saved once."""
    pytest.importorskip("transformers")
    originals = {}

    def get_or_save(family):
        if family not in originals:
            torch.manual_seed(0)
            directory = tmp_path_factory.mktemp(family)
            with warnings.catch_warnings(action="ignore"):  # Marian's recommends sacremoses.
                original = FAMILIES[family](corpus, directory)
            with torch.no_grad():  # Biases start at 0 and gains at 1, which would hide a mix-up.
                for name, weight in original.model.state_dict().items():
                    if weight.ndim == 1 or name == "final_logits_bias":
                        weight += (0.3 if weight.ndim == 1 else 3) * torch.randn_like(weight)
                # As in a trained model, the language tokens are improbable.
                original.model.get_input_embeddings().weight[201:] *= 0.3
            original.model.eval().save_pretrained(directory)
            original.tokenizer.save_pretrained(directory)
            originals[family] = original._replace(directory=directory)
        return originals[family]

    return get_or_save
