"""A pretrained English-to-German model: fp32 against transformers, and int8 against fp32.

--model is a transformers directory. The search is greedy, on whole lines.
"""

from functools import cache
from statistics import fmean

import numpy as np
import pytest
import torch
import transformers

from srcmtm import Translator
from srcmtm.evaluation.scores import compute_bleu
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.search.beam_search import BeamSearch
from srcmtm.text.lines import read_parallel

pytestmark = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
PARITY_LINES = 500


@cache
def search_greedily(model, lines, precision):
    translator = Translator.load(model, tgt_lang="de", device="cpu", precision=precision)
    runtime = translator.runtime

    def search_chunk(sources):
        batches = (sources[start : start + 32] for start in range(0, len(sources), 32))
        return [next(iter(h)).tokens for b in batches for h in BeamSearch(1).search(runtime, b)]

    return translator, runtime.map(search_chunk, translator.tokenizer.encode(lines))


@pytest.fixture(scope="module")
def inputs(require_option):
    sources, references = read_parallel(require_option("text"), require_option("ref"))
    return require_option("model"), tuple(sources), references


def test_int8_bleu(record_metric, inputs):
    model, sources, references = inputs
    for precision in ("fp32", "int8"):
        translator, outputs = search_greedily(model, sources, precision)
        hypotheses = list(map(translator.tokenizer.decode, outputs))
        record_metric(f"BLEU, {precision}", compute_bleu(hypotheses, references).value)
    hypotheses = translator.translate(sources, beam=1)
    record_metric("BLEU, int8, split and protected", compute_bleu(hypotheses, references).value)


@torch.no_grad()
def test_parity_with_transformers(record_metric, inputs):
    """Greedy outputs are equal if transformers' best token at each position is our next one."""
    model, sources, _ = inputs
    translator, outputs = search_greedily(model, sources, "fp32")
    runtime, tokenizer = translator.runtime, translator.tokenizer
    original = transformers.AutoModelForSeq2SeqLM.from_pretrained(model).eval()
    size, prefix = original.config.vocab_size, tokenizer.target_prefix
    banned = [i for i in tokenizer.get_banned_ids() if i < size and i != tokenizer.boundary_id]
    head = runtime.get_token_embeddings()[:size]
    bias = np.asarray(translator.saved.weights.get("logit_bias", np.zeros(size)))[:size]
    errors, is_same, is_same_with_ban = [], [], []
    for source, output in zip(tokenizer.encode(sources[:PARITY_LINES]), outputs, strict=False):
        source_ids = torch.tensor([tokenizer.source_prefix + source + tokenizer.source_suffix])
        target_ids = torch.tensor([[original.config.decoder_start_token_id, *prefix, *output]])
        expected = original(source_ids, decoder_input_ids=target_ids).logits[0].numpy()
        target = [tokenizer.boundary_id, *prefix, *output]
        forced = force_decode(runtime, runtime.encode([source]), [target], causal=True, hidden=True)
        errors.append(float(abs(forced.hidden @ head.T + bias - expected).max()))
        for results in (is_same, is_same_with_ban):
            results.append(expected.argmax(1).tolist()[len(prefix) :] == [*output, target[0]])
            expected[:, banned] = -np.inf
    record_metric("largest error of a logit, in thousandths", 1000 * max(errors))
    record_metric("% of greedy outputs that are equal", 100 * fmean(is_same))
    record_metric("the same, if both ban <unk>", 100 * fmean(is_same_with_ban))
