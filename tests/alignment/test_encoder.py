"""Alignment with a tiny random BERT, in which each word has its translation's embedding."""

import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers

from srcmtm import Aligner, SrcmtmError
from srcmtm.alignment import similarity
from srcmtm.pretrained.word_encoder import WordEncoder
from tests.support.runs import run_cli

SOURCES, TARGETS = [f"src{n}" for n in range(30)], [f"TGT{n}" for n in range(70, 100)]
CORPUS = ["a b", "a c"], ["x y", "x z"]


@pytest.fixture(scope="module")
def encoder_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoder")
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *SOURCES, *TARGETS]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(directory)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 8, "max_position_embeddings": 16}
    config = transformers.BertConfig(
        vocab_size=len(tokens), num_hidden_layers=3, num_attention_heads=2, **sizes
    )
    model = transformers.BertModel(config).requires_grad_(False)
    embeddings = model.embeddings.word_embeddings.weight.normal_()
    embeddings[-len(TARGETS) :] = embeddings[6 : -len(TARGETS)]
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def aligner(encoder_directory):
    return Aligner.train(*CORPUS, encoder=encoder_directory, device="cpu")


def make_reversed_pair(word_count):
    expected = [(index, word_count - 1 - index) for index in range(word_count)]
    return " ".join(SOURCES[:word_count]), " ".join(TARGETS[:word_count][::-1]), expected


@pytest.mark.parametrize("word_count", [5, 30])  # The encoder has 16 positions.
def test_encoder_links_unseen_words_and_leaves_the_score_unchanged(aligner, word_count):
    source, target, expected = make_reversed_pair(word_count)
    (plain,) = Aligner.train(*CORPUS).align([source], [target])
    (actual,) = aligner.align([source], [target])
    assert actual.links == expected != plain.links
    assert actual.score == plain.score


def test_empty_sides_and_dropped_words_shift_no_links(aligner, monkeypatch):
    monkeypatch.setattr(similarity, "_BLOCK_WORDS", 8)
    source, target, expected = make_reversed_pair(5)
    results = aligner.align(["", source, "", f"\u200b {source}s"], [target, "", "", target])
    assert [result.links for result in results[:3]] == [[], [], []]
    assert set(results[3].links) >= {(i + 1, j) for i, j in expected}
    assert aligner.align([""], [""])[0].links == aligner.align([], []) == []


def test_similarities_do_not_depend_on_the_batch(encoder_directory):
    encoder = WordEncoder(encoder_directory, "cpu", 0)
    sides = [[words[:count] for count in (2, 30, 7)] for words in (SOURCES, TARGETS)]
    for *pair, actual in zip(*sides, encoder.compute_similarities(*sides), strict=True):
        (expected,) = encoder.compute_similarities(pair[:1], pair[1:])
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_saved_and_pickled_aligners_keep_the_encoder(aligner, encoder_directory, tmp_path):
    source, target, expected = make_reversed_pair(5)
    aligner.save(tmp_path / "with")
    Aligner.train(*CORPUS).save(tmp_path / "without")
    for restored in (
        Aligner.load(tmp_path / "with"),
        Aligner.load(tmp_path / "without", encoder=encoder_directory),
        pickle.loads(pickle.dumps(aligner)),
    ):
        assert restored.align([source], [target])[0].links == expected


def test_command_prints_only_the_links(encoder_directory):
    source, target, expected = make_reversed_pair(5)
    flags = "--input=-", f"--encoder={encoder_directory}", "--device=cpu"
    result = run_cli("align", *flags, input=f"{source} ||| {target}\n".encode())
    assert result.stdout.decode().split() == [f"{i}-{j}" for i, j in expected]
    assert result.stderr == b""


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_hidden_layers": 6}, "lacks the weight"),
        ({"is_encoder_decoder": True}, "expected a model like BERT"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}, "custom code"),
    ],
)
def test_unsupported_encoder_is_rejected(encoder_directory, tmp_path, overrides, message):
    path = shutil.copytree(encoder_directory, tmp_path / "encoder") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
    with pytest.raises(SrcmtmError, match=message):
        Aligner.train(*CORPUS, encoder=path.parent)


def test_missing_encoder_or_extra_is_reported(tmp_path, monkeypatch):
    with pytest.raises(SrcmtmError, match="absent has no weights"):
        Aligner.train(*CORPUS, encoder=tmp_path / "absent")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SrcmtmError, match=r"srcmtm\[encoder]"):
        Aligner.train(*CORPUS, encoder=tmp_path)
