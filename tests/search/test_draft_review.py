import math
from dataclasses import replace
from itertools import groupby

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from srcmtm import TokenHypothesis, Translator
from srcmtm.model.transformer import Rows
from srcmtm.search.beam_search import BeamSearch
from srcmtm.search.draft_review import DraftReviewSearch, _restore_words
from srcmtm.search.interface import OutputDetails
from srcmtm.search.lexical_constraints import LexicalConstraints
from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.edit import EditParams
from srcmtm_kernels.edit.reference import DraftToken, TokenReview, apply_edits
from tests.support.models import IDS
from tests.support.paper import PaperModel, pad_sentences
from tests.support.runtimes import build_runtime, create_decoding_model, get_tokens

WRITABLE_COUNT, END, MAX_LENGTH = 6, IDS.boundary_id, 14
MODEL = create_decoding_model(max_length=MAX_LENGTH)
MODEL.token_embedding[[*range(WRITABLE_COUNT), END, IDS.blank_id]] *= (
    0.3  # Flat enough for every kind of edit.
)
RUNTIMES = {
    kind: build_runtime(MODEL, kind, writable_count=WRITABLE_COUNT, slot_ratio=1.5)
    for kind in ("eager", "traced")
}
RUNTIME = RUNTIMES["traced"]
sentences = st.lists(st.lists(st.integers(0, 59), min_size=1, max_size=8), min_size=1, max_size=3)


def compute_log_probs(hidden, control_id, bias=0.0):
    logits = (hidden @ MODEL.token_embedding.T).index_fill(
        1, torch.arange(WRITABLE_COUNT, IDS.size), -torch.inf
    )
    logits[:, control_id] = hidden @ MODEL.token_embedding[control_id] + bias
    return logits.log_softmax(1)


def run_reference_search(tokens, search):
    """One source, with no cache: the padded model reads each whole draft anew."""
    paper, count = PaperModel(MODEL), min(math.ceil(1.5 * len(tokens)) + 2, MAX_LENGTH)
    source = paper.encode([tokens], IDS.length_id)[0]
    encoded, positions = source[0][0], torch.arange(count, dtype=torch.int32)
    hidden = MODEL.decode(
        Rows(torch.full_like(positions, IDS.mask_id), positions),
        Layout.from_lengths([count], [count]),
        MODEL.project_memory(encoded),
        Layout.from_lengths([count], [len(encoded)]),
        source_states=encoded[1 + (2 * positions + 1) * len(tokens) // (2 * count)],
    )
    symbols = compute_log_probs(hidden, IDS.blank_id, -search.blank_penalty).argmax(1).tolist()
    draft, final = [token for token, _ in groupby(symbols) if token != IDS.blank_id], 0
    logit = math.log(search.replace_below / (1 - search.replace_below))
    params = EditParams(END, search.margin, search.later_log_prob, logit, False)
    for _ in range(search.reviews):
        hidden = paper.decode(source, *pad_sentences([[END, *draft]]), causal=True)[0]
        keep = [*(hidden @ MODEL.review_head + MODEL.review_bias)[1:].tolist(), 0]
        token_reviews = [
            TokenReview(row.argmax().item(), row.max().item(), row[token].item(), keep_logit)
            for row, token, keep_logit in zip(
                compute_log_probs(hidden, END), [*draft, END], keep, strict=True
            )
        ]
        max_length = min(2 * len(tokens) + 10, MAX_LENGTH)
        rest = list(map(DraftToken, [*draft[final:], END]))
        rest, first_edit, _ = apply_edits(rest, token_reviews[final:], final, max_length, params)
        draft = draft[:final] + [token.token_id for token in rest[:-1]]
        if first_edit is None or final + first_edit >= len(draft):
            break
        final += first_edit + 1
    return draft


@pytest.mark.parametrize("kind", RUNTIMES)
@settings(max_examples=15)
@given(sentences, st.integers(0, 4), st.sampled_from([0.0, 1.5]), st.sampled_from([0.1, 0.5]))
def test_cached_batch_equals_reference_search(kind, batch, reviews, penalty, margin):
    search = DraftReviewSearch(
        reviews, False, penalty, margin, later_log_prob=-1.3, replace_below=0.5
    )
    for tokens, actual in zip(batch, get_tokens(search.search(RUNTIMES[kind], batch)), strict=True):
        expected = [run_reference_search(tokens, search)]
        if expected == [[]]:  # An empty draft is followed by the result of greedy search.
            expected += get_tokens(BeamSearch(1).search(RUNTIMES[kind], [tokens]))[0]
        assert actual == expected


@given(sentences)
def test_zero_margin_and_unlimited_reviews_equal_greedy_search(batch):
    drafted = get_tokens(DraftReviewSearch(reviews=99, margin=0).search(RUNTIME, batch))
    greedy = BeamSearch(1).search(RUNTIME, batch)
    paper = PaperModel(MODEL)
    for tokens, (actual, *_), (expected, *_) in zip(batch, drafted, greedy, strict=True):
        first = paper.decode(
            paper.encode([tokens], IDS.length_id)[0], *pad_sentences([[END]]), causal=True
        )
        if compute_log_probs(first[0], END).argmax() != END:  # Neither search may end there.
            assert actual == expected.tokens


def test_history_has_one_entry_per_pass():
    search = DraftReviewSearch(3, extends=False, margin=0.1, details=OutputDetails(history=True))
    batch = [[n, n + 1, n + 2] for n in range(8)]
    histories = [best.history for (best,) in search.search(RUNTIME, batch)]
    assert max(map(len, histories)) == 4
    for tokens, history in zip(batch, histories, strict=True):
        versions = [
            run_reference_search(tokens, replace(search, reviews=n)) for n in range(len(history))
        ]
        assert [step.tokens for step in history] == versions
        assert all(history[0].predicted)
        assert [len(step.log_probs) for step in history] == list(map(len, versions))


def test_empty_draft_falls_back_to_greedy_search():
    (ranked,) = get_tokens(DraftReviewSearch(0, False, blank_penalty=-19).search(RUNTIME, [[1, 2]]))
    assert ranked == [[], *get_tokens(BeamSearch(1).search(RUNTIME, [[1, 2]]))[0]]


def test_words_inserted_before_an_anchored_phrase_are_not_lost(drafter):
    runtime = Translator.load(drafter).runtime
    encode = runtime.tokenizer.encode_line
    free, phrase = encode("Ein Mann sieht einen alten Hund"), encode("Der Mann")
    constraints = LexicalConstraints([phrase], anchored_start=True, unconstrained=free)
    hypothesis = TokenHypothesis(free + phrase, constrained=[0] * len(free) + [1] * len(phrase))
    restored = _restore_words(hypothesis, constraints, runtime)
    assert runtime.tokenizer.decode(restored.tokens) == "Der Mann sieht einen alten Hund"
