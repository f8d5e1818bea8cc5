"""Tiny random models of each family must compute what transformers computes."""

import numpy as np
import pytest
import torch

from srcmtm import Translator
from srcmtm.runtime.cpu.traced import TracedRuntime
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.search.beam_search import BeamSearch
from srcmtm.search.interface import OutputDetails
from srcmtm_kernels.backend import force_backend
from tests.support.pretrained import FAMILIES, LANGUAGES, LINES

TARGET = "Heute hilft der alte König den Schwestern. Der Hund sieht eine Katze."


@pytest.fixture(params=FAMILIES)
def original(request, get_original):
    return get_original(request.param)


@pytest.fixture(params=["auto", "reference"])
def runtime(request, original):
    with force_backend(request.param):
        translator = Translator.load(
            original.directory, **LANGUAGES, device="cpu", precision="fp32"
        )
        yield translator.runtime
    if request.param == "auto":  # A trace that fails falls back to eager ops.
        assert isinstance(translator.runtime, TracedRuntime)
        assert translator.runtime._programs and all(translator.runtime._programs.values())


def encode_source(original, line):
    return original.tokenizer(original.prompt + line, return_tensors="pt").input_ids


def test_logits_match_transformers(original, runtime):
    tokenizer, config = runtime.tokenizer, original.model.config
    (target,) = tokenizer.encode_targets([TARGET])
    assert tokenizer.decode(target) == TARGET
    source = runtime.encode([tokenizer.encode_line(LINES[1])])
    inputs = [tokenizer.boundary_id, *tokenizer.target_prefix, *target]
    hidden = force_decode(runtime, source, [inputs], causal=True, hidden=True).hidden
    logits = hidden @ runtime.get_token_embeddings().T
    logits += np.asarray(runtime.saved.weights.get("logit_bias", 0))

    inputs = torch.tensor([[config.decoder_start_token_id, *original.target_prefix, *target]])
    with torch.no_grad():
        expected = original.model(encode_source(original, LINES[1]), decoder_input_ids=inputs)[0][0]
    np.testing.assert_allclose(logits[:, : expected.shape[1]], expected, atol=1e-3, rtol=0)


def test_greedy_output_matches_transformers(original, runtime):
    tokenizer, start_length = runtime.tokenizer, 1 + len(original.target_prefix)
    results = BeamSearch(1).search(runtime, tokenizer.encode(LINES))
    outputs = [next(iter(hypotheses)).tokens for hypotheses in results]
    size = original.model.get_output_embeddings().out_features
    banned = [i for i in tokenizer.get_banned_ids() if i < size and i != tokenizer.boundary_id]
    start_ids = [original.model.config.decoder_start_token_id, *original.target_prefix]
    for line, tokens in zip(LINES, outputs, strict=True):
        expected = original.model.generate(
            encode_source(original, line),
            max_length=start_length + len(tokens),
            decoder_input_ids=torch.tensor([start_ids]),
            forced_eos_token_id=None,
            suppress_tokens=banned,
        )
        assert tokens and tokens == expected[0, start_length:].tolist()


def test_beam_scores_match_forced_decoding(runtime):
    search = BeamSearch(3, details=OutputDetails(nbest=2, confidences=True))
    start_length = 1 + len(runtime.tokenizer.target_prefix)
    sources = runtime.tokenizer.encode(LINES)
    for source, hypotheses in zip(sources, search.search(runtime, sources), strict=True):
        for tokens, log_probs, score, *_ in hypotheses:
            # The score also has the last token, which is the end or was cut off by the limit.
            last_log_prob = score * (len(tokens) + start_length) - sum(log_probs)
            assert len(log_probs) == len(tokens) <= 2 * len(source) + 10
            assert -np.log(runtime.tokenizer.size) < last_log_prob < 1e-2


def test_source_tokens_match_transformers(original):
    tokenizer = Translator.load(original.directory, **LANGUAGES, device="cpu").tokenizer
    for line in (*LINES, "The dog sees ñ."):
        tokens = [*tokenizer.source_prefix, *tokenizer.encode_line(line), *tokenizer.source_suffix]
        tokens = [token - tokenizer.vocabulary.source_start for token in tokens]
        assert tokens == encode_source(original, line)[0].tolist()
