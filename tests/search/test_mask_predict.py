import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from srcmtm import PaperMaskPredict, TokenHypothesis
from srcmtm.search import repeats
from srcmtm.search.interface import OutputDetails
from srcmtm.search.mask_predict import MaskPredictSearch
from srcmtm.search.options import SearchOptions
from srcmtm.search.paper import compute_log_probs
from tests.support.models import IDS
from tests.support.paper import PaperModel, pad_sentences
from tests.support.runtimes import build_runtime, create_decoding_model, get_tokens

MODEL = create_decoding_model(max_length=12)
RUNTIMES = {kind: build_runtime(MODEL, kind) for kind in ("eager", "traced")}
RUNTIME = RUNTIMES["traced"]
sentences = st.lists(st.lists(st.integers(0, 59), min_size=1, max_size=12), min_size=1, max_size=3)


class ThresholdMaskPredict(PaperMaskPredict):
    def to_mask(self, log_probs, t):
        return (log_probs < math.log(0.3)).nonzero()[:, 0]


def create_search(**options):
    return MaskPredictSearch.from_options(SearchOptions(**options), RUNTIME.saved, OutputDetails())


def test_paper_log_probs_match_reference_model():
    paper, target = PaperModel(MODEL), [4, IDS.mask_id, 7]
    hidden = paper.decode(paper.encode([[1, 2]], IDS.length_id)[0], *pad_sentences([target]))[0]
    actual = compute_log_probs(RUNTIME, RUNTIME.encode([[1, 2]]), torch.tensor(target))
    torch.testing.assert_close(
        actual[:, :60], (hidden @ MODEL.token_embedding[:60].T).log_softmax(1)
    )


@pytest.mark.parametrize("kind", RUNTIMES)
@settings(max_examples=15)
@given(
    sentences, st.sampled_from([1, 2, 4, 10]), st.sampled_from([1, 5]), st.sampled_from([0, 0, 0.3])
)
def test_explicit_schedule_matches_paper_search(kind, batch, iterations, beam, threshold):
    search = create_search(
        iterations=iterations, length_beam=beam, threshold=threshold, review_weight=0
    )
    plain = (ThresholdMaskPredict if threshold else PaperMaskPredict)(iterations, beam)
    assert get_tokens(search.search(RUNTIMES[kind], batch)) == get_tokens(
        plain.search(RUNTIME, batch)
    )


@pytest.mark.parametrize("beam", [1, 5, 100])
def test_lengths_stay_between_one_and_max_length(beam):
    (candidates,) = get_tokens(MaskPredictSearch(length_beam=beam).search(RUNTIME, [[7]]))
    assert len(set(map(len, candidates))) == min(beam, 12)
    assert set(map(len, candidates)) <= set(range(1, 13))


def test_history_marks_predicted_tokens():
    search = MaskPredictSearch(iterations=4)
    recorded = replace(search, details=OutputDetails(history=True)).search(
        RUNTIME, [[1, 2, 3], [4]]
    )
    for (best, *_), (expected, *_) in zip(
        recorded, search.search(RUNTIME, [[1, 2, 3], [4]]), strict=True
    ):
        counts = [max(1, len(best.tokens) * quarters // 4) for quarters in (4, 3, 2, 1)]
        assert [sum(step.predicted) for step in best.history] == counts
        assert best.history[-1].log_probs == best.log_probs != best.history[0].log_probs
        assert best.history[-1].tokens == best.tokens == expected.tokens


@pytest.mark.parametrize("kind", RUNTIMES)
def test_review_weight_reranks_candidates(kind):
    paper = PaperModel(MODEL)
    ranked = get_tokens(
        MaskPredictSearch(2, review_weight=99).search(RUNTIMES[kind], [[5], [1, 2, 3]])
    )[1]

    def compute_review_score(tokens):
        hidden = paper.decode(
            paper.encode([[1, 2, 3]], IDS.length_id)[0], *pad_sentences([tokens]), True
        )
        return torch.sigmoid(hidden @ MODEL.review_head + MODEL.review_bias).log().mean()

    (plain,) = get_tokens(PaperMaskPredict(2).search(RUNTIME, [[1, 2, 3]]))
    assert ranked == sorted(plain, key=compute_review_score, reverse=True) != plain


def test_score_includes_length_bonus_and_length_probability():
    logits = RUNTIME.encode([[1, 2, 3]], lengths=True).length_logits[0]
    search = MaskPredictSearch(4, review_weight=0, length_weight=0.3, length_bonus=0.8)
    for tokens, log_probs, score, *_ in search.search(RUNTIME, [[1, 2, 3]])[0]:
        prior, length = 0.3 * (logits[len(tokens) - 1] - logits.max()), len(tokens)
        bonus = 0.8 / math.sqrt(4) * math.log(length / (logits.argmax() + 1))
        assert score == pytest.approx((sum(log_probs) + prior) / length + bonus, abs=1e-5)


def test_tuned_presets_use_model_length_bonus():
    saved = build_runtime(MODEL).saved
    saved.metadata = replace(saved.metadata, length_bonus=0.8)
    searches = (
        MaskPredictSearch.from_options(SearchOptions(search=n), saved, OutputDetails())
        for n in ("auto", "thorough", "plain")
    )
    assert [(s.length_bonus, s.length_weight) for s in searches] == [(0.8, 0.3), (0.8, 0.3), (0, 0)]


@given(sentences)
def test_fast_search_does_not_depend_on_batch_or_runtime(batch):
    unbatched = [get_tokens(create_search().search(RUNTIME, [tokens]))[0] for tokens in batch]
    assert get_tokens(create_search().search(RUNTIME, batch)) == unbatched
    assert get_tokens(create_search().search(RUNTIMES["eager"], batch[:1])) == unbatched[:1]


@pytest.mark.parametrize(
    ("rule", "passes"), [({"keep_threshold": 1e-9}, [1, 1, 1]), ({"margin": 0}, [4, 1, 1])]
)
def test_finished_and_pruned_candidates_take_no_more_passes(rule, passes):
    (ranked,) = MaskPredictSearch(4, 3, 0, **rule, details=OutputDetails(history=True)).search(
        RUNTIME, [[1, 2, 3]]
    )
    assert [len(hypothesis.history) for hypothesis in ranked] == passes


@pytest.mark.parametrize(
    ("text", "starts_word", "is_repredicted", "expected"),
    [
        ("die", True, False, [5, 6]),
        ("die", True, True, [5, 5, 6]),
        ("f", False, False, [5, 5, 6]),
        ("3", True, False, [5, 5, 6]),
    ],
)
def test_repeat_is_removed_only_if_whole_word_and_not_repredicted(
    monkeypatch, text, starts_word, is_repredicted, expected
):
    runtime, force_decode = build_runtime(MODEL), repeats.force_decode
    runtime.tokenizer.decode, runtime.tokenizer.starts_word = lambda _: text, lambda _: starts_word

    def decode_with_override(*arguments):
        result = force_decode(*arguments)
        result.best_tokens[0], result.best_log_probs[0] = (
            5,
            math.log(0.6 if is_repredicted else 0.2),
        )
        return result

    monkeypatch.setattr(repeats, "force_decode", decode_with_override)
    doubled = TokenHypothesis([5, 5, 6], [-1.0, -0.1, -0.1], 0.0, [False] * 3)
    assert get_tokens(repeats.remove_repeats(runtime, runtime.encode([[1]]), [[doubled]], 1)) == [
        [expected]
    ]
