import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from srcmtm.search.beam_search import BeamSearch
from tests.support.models import (
    IDS,
    compute_gradients,
    make_objective,
    make_random_batcher,
    make_random_model,
)
from tests.support.paper import PaperModel, pad_sentences
from tests.support.runtimes import build_runtime, create_decoding_model, get_tokens

END = IDS.boundary_id
MODEL = create_decoding_model(max_length=7)
MODEL.token_embedding[:4] *= 0.3
MODEL.token_embedding[END] = MODEL.token_embedding[:4].mean(0) + 0.1 * MODEL.token_embedding[END]
# Few tokens, so that hypotheses end at many lengths.
BIAS = torch.zeros(IDS.size).index_fill(0, torch.arange(4, IDS.size), -torch.inf)
BIAS[END] = 0
sentences = st.lists(st.lists(st.integers(0, 59), min_size=1, max_size=7), min_size=1, max_size=4)


def run_reference_search(tokens, beam):
    """One source, with no cache: each prefix is decoded anew by the padded model."""
    paper = PaperModel(MODEL)
    source, alive, finished = paper.encode([tokens], IDS.length_id)[0], [(0.0, [])], []
    for step in range(8):
        extensions = []
        for score, prefix in alive:
            hidden = paper.decode(source, *pad_sentences([[END, *prefix]]), causal=True)[0, -1]
            log_probs = (hidden @ MODEL.token_embedding.T + BIAS).log_softmax(0).tolist()
            log_probs[END] = log_probs[END] if step else -np.inf
            extensions += [(score + value, prefix, token) for token, value in enumerate(log_probs)]
        extensions.sort(key=lambda option: -option[0])
        ends = {(*p,): s for s, p, token in extensions[:beam][::-1] if token == END or step == 7}
        finished += [(s / (step + 1), list(p)) for p, s in ends.items()]
        alive = [(score, [*prefix, token]) for score, prefix, token in extensions if token != END][
            :beam
        ]
        if len(finished) >= beam:
            break
    return [prefix for _, prefix in sorted(finished, key=lambda end: -end[0])]


def run_search(batch, beam, kind="traced"):
    return get_tokens(BeamSearch(beam).search(build_runtime(MODEL, kind, writable_count=4), batch))


@pytest.mark.parametrize("kind", ["eager", "traced"])
@settings(max_examples=15)
@given(sentences, st.sampled_from([1, 2, 4]))
def test_cached_batch_equals_reference_search(kind, batch, beam):
    actual = run_search(batch, beam, kind)
    assert actual == [run_reference_search(tokens, beam) for tokens in batch]


def test_hypotheses_end_before_and_at_max_length():
    lengths = {
        len(tokens) for ranked in run_search([[n] for n in range(30)], 4) for tokens in ranked
    }
    assert min(lengths) < max(lengths) == 7


def test_training_minimizes_causal_loss():
    model, objective = make_random_model(), make_objective(name="autoregressive", label_smoothing=0)
    batcher = make_random_batcher(objective, micro_batches=2)
    batch, counts = batcher.build_batch(0, np.arange(6))
    targets, paper = batcher.target.sentences[:6], PaperModel(model)
    source = paper.encode(batcher.source.sentences[:6], IDS.length_id)[0]
    hidden = paper.decode(
        source, *pad_sentences([[END, *tokens] for tokens in targets]), causal=True
    )
    gold, is_token = pad_sentences([[*tokens, END] for tokens in targets])
    expected = functional.cross_entropy(
        hidden[is_token] @ model.token_embedding.T, gold[is_token], reduction="sum"
    )
    assert compute_gradients(model, objective, batch)[1].tolist() == pytest.approx(
        [expected.item(), 0, 0, 0]
    )
    assert counts.masked == is_token.sum()
