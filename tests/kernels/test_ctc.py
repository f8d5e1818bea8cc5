import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from srcmtm_kernels import ctc
from srcmtm_kernels.backend import force_backend
from srcmtm_kernels.ctc import (
    IGNORED,
    PackedDrafts,
    PackedReferences,
    collapse_symbols,
    ctc_loss,
    gpu,
    label_drafts,
    predict_slots,
)
from srcmtm_kernels.offsets import compute_offsets
from tests.support.backends import assert_accurate, randint, randn, to_target

BLANK, BOUNDARY = 1, 2
SENTENCES = [
    (7, [3, 3, 4]),
    (0, []),  # A padding sentence.
    (4, [5, 6, 6, 7]),  # The repeat needs one slot more.
    (5, [5, 6, 6, 7]),  # Exactly one alignment.
    (3, []),
    (0, [4]),
    (1, [9]),
    (12, [0, 8, 0, 15, 8, 0]),
]
"""Each sentence's slot count and its reference."""


@pytest.fixture
def small_blocks(monkeypatch):
    """Short sentences then cross the edges of chunks, tiles and blocks."""
    for name in ("TRAINING_CHUNK_ROWS", "DECODING_CHUNK_ROWS"):
        monkeypatch.setattr(ctc, name, {"cpu": 16, "gpu": 16})
    monkeypatch.setattr(gpu, "SCAN_BLOCK", 16)
    monkeypatch.setattr(gpu, "TILE_SIZE", 16)


def to_int32(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def build_references(sentences, device="cpu", max_length=None):
    lengths = [len(tokens) for tokens in sentences]
    tokens = to_int32([*itertools.chain(*sentences), IGNORED], device)
    return PackedReferences(
        tokens, to_int32(compute_offsets(lengths), device), max_length or max(lengths)
    )


def pack_sentences(sentences, device="cpu", max_length=None):
    slots, tokens = zip(*sentences, strict=True)
    return to_int32(compute_offsets(slots), device), build_references(tokens, device, max_length)


def build_head_inputs(sentences, vocab_size=16, width=16):
    """With three padding rows."""
    return randn(sum(slots for slots, _ in sentences) + 3, width), randn(vocab_size, width) / 2


def make_random_tokens(length, seed=0):
    return (randint(6, length, seed) + 3).tolist()


def collapse_path(symbols):
    return [symbol for symbol, _ in itertools.groupby(symbols) if symbol != BLANK]


def compute_loss_and_gradients(hidden, weight, *args):
    leaves = [matrix.detach().requires_grad_() for matrix in (hidden, weight)]
    loss = ctc_loss(*leaves, *args)
    return loss.detach(), *torch.autograd.grad(loss, leaves)


def test_reference_matches_torch_ctc_loss():
    hidden, weight = (matrix.double().requires_grad_() for matrix in build_head_inputs(SENTENCES))
    offsets, references = pack_sentences(SENTENCES)
    slots = offsets.diff().tolist()
    log_probs = (hidden @ weight.T).log_softmax(1)[: sum(slots)]
    padded = torch.nn.utils.rnn.pad_sequence(log_probs.split(slots))
    lengths = references.offsets.diff().tolist()
    expected = functional.ctc_loss(
        padded, references.tokens[:-1], slots, lengths, BLANK, "sum", zero_infinity=True
    )
    with force_backend("reference"):
        actual = compute_loss_and_gradients(hidden, weight, offsets, references, BLANK)
    torch.testing.assert_close(actual, (expected, *torch.autograd.grad(expected, [hidden, weight])))


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@given(
    tokens=st.lists(st.sampled_from([3, 4]), max_size=3),
    forced_symbols=st.lists(st.sampled_from([IGNORED] * 6 + [BLANK, 3, 4]), min_size=1, max_size=6),
)
def test_loss_and_alignment_match_brute_force_enumeration(backend, tokens, forced_symbols):
    sentences = [(len(forced_symbols), tokens)]
    hidden, weight = randn(len(forced_symbols), 16), randn(16, 16) / 2
    log_probs = (hidden @ weight.T).log_softmax(1)
    scores = {
        path: log_probs[range(len(path)), path].sum()
        for path in itertools.product([BLANK, 3, 4], repeat=len(forced_symbols))
        if collapse_path(path) == tokens
    }
    allowed = [
        score
        for path, score in scores.items()
        if all(
            symbol in (IGNORED, path_symbol)
            for symbol, path_symbol in zip(forced_symbols, path, strict=True)
        )
    ]
    with force_backend(backend):
        loss = ctc_loss(hidden, weight, *pack_sentences(sentences), BLANK, to_int32(forced_symbols))
        aligned = predict_slots(hidden, weight, *pack_sentences(sentences), BLANK).aligned
    expected = -torch.stack(allowed).logsumexp(0).item() if allowed else 0
    assert loss.item() == pytest.approx(expected, rel=1e-5)
    assert tuple(aligned.tolist()) == max(
        scores, key=scores.get, default=(IGNORED,) * len(forced_symbols)
    )


@pytest.mark.parametrize(
    ("sentences", "vocab_size", "width"),
    [
        (SENTENCES, 80, 80),
        (SENTENCES[:1], 4096 + 48, 16),
        ([(26, make_random_tokens(16)), (28, make_random_tokens(19, 1))], 16, 16),
    ],
    ids=["edge cases", "large vocabulary", "several blocks"],
)
def test_ctc_loss_matches_float64(target, small_blocks, sentences, vocab_size, width):
    indices = pack_sentences(sentences, target.device)

    def run_op(hidden, weight):
        return ctc_loss(hidden[:, ::2], weight, *indices, BLANK)

    hidden, weight = build_head_inputs(sentences, vocab_size, width)
    assert_accurate(run_op, [hidden.repeat_interleave(2, 1), weight], target)


def test_forced_symbols_restrict_the_alignments(target):
    sentences = [(9, [3, 4, 4, 5]), (4, [6, 7]), (3, [8])]
    # The second sentence is forced out of order, and the third to a token that it lacks.
    forced_symbols = [-1, 3, -1, -1, BLANK, -1, 4, -1, -1, 7, -1, 6, -1, -1, 9, -1, 5, -1, -1]
    indices = (
        *pack_sentences(sentences, target.device),
        BLANK,
        to_int32(forced_symbols, target.device),
    )
    inputs = build_head_inputs(sentences)
    assert_accurate(lambda *matrices: ctc_loss(*matrices, *indices), inputs, target)
    d_hidden = compute_loss_and_gradients(*to_target(target, *inputs), *indices)[1]
    assert d_hidden.any(1).tolist() == [True] * 9 + [False] * 10


def test_reference_longer_than_max_length_is_ignored(target):
    sentences = [(6, [3, 4, 5]), (4, [6, 7])]
    offsets, references = pack_sentences(sentences, target.device, max_length=2)
    inputs = *to_target(target, *build_head_inputs(sentences)), offsets, references, BLANK
    counted = [False] * 6 + [True] * 4 + [False] * 3
    assert compute_loss_and_gradients(*inputs)[1].any(1).tolist() == counted
    aligned = predict_slots(*inputs).aligned
    assert (aligned != IGNORED).tolist() == counted
    drafts = collapse_symbols(aligned, offsets, offsets, 13, BLANK, BOUNDARY)
    next_tokens = label_drafts(drafts, references, BOUNDARY).next_tokens
    assert next_tokens.tolist() == [IGNORED] * 6 + [6, 7, BOUNDARY] + [IGNORED] * 4


@pytest.mark.parametrize("sentences", [[(0, [])], [(1, [3, 4])]])
def test_a_batch_without_alignments_has_no_loss(target, sentences):
    inputs = (
        *to_target(target, *build_head_inputs(sentences)),
        *pack_sentences(sentences, target.device),
        BLANK,
    )
    assert not any(result.any() for result in compute_loss_and_gradients(*inputs))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_overflow_propagates_to_the_loss_and_symbols_stay_valid(target, value):
    hidden, weight = to_target(target, *build_head_inputs(SENTENCES[:1]))
    hidden[2, 0] = value
    inputs = hidden, weight, *pack_sentences(SENTENCES[:1], target.device), BLANK
    assert not any(result.isfinite().all() for result in compute_loss_and_gradients(*inputs))
    predictions = predict_slots(*inputs)
    assert set(predictions.aligned.tolist()) <= {IGNORED, BLANK, 3, 4}
    assert set(predictions.argmax().tolist()) <= set(range(16))


@pytest.mark.parametrize(
    ("sentences", "vocab_size"),
    [
        (SENTENCES, 80),
        (SENTENCES[:1], 4096 + 48),
        ([(24, make_random_tokens(16)), (30, [3] * 15)], 16),
    ],
    ids=["edge cases", "large vocabulary", "several blocks"],
)
def test_predict_slots_matches_reference(target, small_blocks, sentences, vocab_size):
    # Small integers make every product exact, and make many ties.
    hidden, weight = (matrix.round() for matrix in build_head_inputs(sentences, vocab_size))
    inputs = *to_target(target, hidden, weight), *pack_sentences(sentences, target.device), BLANK
    actual = predict_slots(*inputs)
    with force_backend("reference"):
        torch.testing.assert_close(actual, predict_slots(*inputs), atol=0, rtol=0)


@pytest.mark.parametrize("penalty", [0.0, 1.5, torch.linspace(-9, 9, 35)])
def test_argmax_subtracts_the_blank_penalty(penalty):
    hidden, weight = build_head_inputs(SENTENCES)
    weight[BLANK] *= 4
    logits = hidden @ weight.T
    logits[:, BLANK] -= penalty
    symbols = predict_slots(hidden, weight, *pack_sentences(SENTENCES), BLANK).argmax(penalty)
    assert symbols.dtype == torch.int32
    assert symbols.tolist() == logits.argmax(1).tolist()


def test_collapse_merges_repeats_drops_blanks_and_truncates(target, small_blocks):
    sentences = [
        ([3, 3, BLANK, 3, 4, 4], 5, [3, 3, 4]),
        ([4, 5, 6], 3, [4, 5]),  # Its first token does not merge with the sentence before.
        ([], 0, []),
        ([7], 0, []),
        ([7], 1, []),
        ([BLANK, IGNORED], 2, []),
        ([3] + [4, 4, 5, 5] * 9, 21, [3] + [4, 5] * 9),
    ]
    symbols, capacities, expected = zip(*sentences, strict=True)
    indices = (
        [*itertools.chain(*symbols), 9],
        compute_offsets([*map(len, symbols)]),
        compute_offsets(capacities),
    )
    drafts = collapse_symbols(
        *(to_int32(values, target.device) for values in indices), 34, BLANK, BOUNDARY
    )
    filled = [
        ([BOUNDARY, *tokens] + [BOUNDARY] * capacity)[:capacity]
        for tokens, capacity in zip(expected, capacities, strict=True)
    ]
    assert drafts.tokens.tolist() == [*itertools.chain(*filled), BOUNDARY, BOUNDARY]
    assert drafts.lengths.tolist() == [len(tokens) for tokens in expected]


def build_drafts(sentences, device="cpu"):
    """Each draft has one padding row."""
    buffers = [[BOUNDARY, *tokens, BOUNDARY] for tokens in sentences]
    indices = itertools.chain(*buffers), compute_offsets([*map(len, buffers)]), map(len, sentences)
    return PackedDrafts(*(to_int32(values, device) for values in indices))


def test_labels_mark_each_kind_of_error(target):
    cases = [
        ([3, 4, 5], [1, 1, 1], [3, 4, 5, BOUNDARY]),
        ([3, 9, 5], [1, 0, 1], [3, 4, 5, BOUNDARY]),  # A wrong token.
        ([3, 5], [1, 1], [3, 4, BOUNDARY]),  # A missing token.
        ([3, 9, 4, 5], [1, 0, 1, 1], [3, 4, 4, 5, BOUNDARY]),  # An extra token.
        ([3, 3, 4, 5], [1, 0, 1, 1], [3, 4, 4, 5, BOUNDARY]),  # A repeat.
        ([3, 4, 5, 9], [1, 1, 1, 0], [3, 4, 5, BOUNDARY, BOUNDARY]),
        ([9], [0], [3, 4]),
        ([], [], [3]),
    ]
    drafts, keep_labels, next_tokens = zip(*cases, strict=True)
    references = build_references([[3, 4, 5]] * len(cases), target.device)
    labels = label_drafts(build_drafts(drafts, target.device), references, BOUNDARY)
    assert labels.keep_labels.tolist() == [
        label for row in keep_labels for label in (IGNORED, *row, IGNORED)
    ]
    assert labels.next_tokens.tolist() == [
        token for row in next_tokens for token in (*row, IGNORED)
    ]


def test_labels_match_reference(target, small_blocks):
    lengths = [(0, 0), (3, 0), (7, 16), (19, 33), (17, 5)]
    drafts = build_drafts([make_random_tokens(size, size) for size, _ in lengths], target.device)
    references = build_references(
        [make_random_tokens(size, 99) for _, size in lengths], target.device
    )
    actual = label_drafts(drafts, references, BOUNDARY)
    with force_backend("reference"):
        torch.testing.assert_close(actual, label_drafts(drafts, references, BOUNDARY))


def is_subsequence(sequence, full_sequence):
    rest = iter(full_sequence)
    return all(token in rest for token in sequence)


@settings(max_examples=100)
@given(
    draft=st.lists(st.integers(3, 6), max_size=7), tokens=st.lists(st.integers(3, 6), max_size=7)
)
def test_kept_tokens_are_a_longest_common_subsequence(draft, tokens):
    inputs = build_drafts([draft]), build_references([tokens]), BOUNDARY
    labels = label_drafts(*inputs)
    kept = list(itertools.compress(draft, labels.keep_labels[1:-1].tolist()))
    assert is_subsequence(kept, tokens)
    longer = itertools.combinations(draft, len(kept) + 1)
    assert not any(is_subsequence(sequence, tokens) for sequence in longer)
    with force_backend("reference"):
        torch.testing.assert_close(labels, label_drafts(*inputs))


def run_every_op(hidden, weight, offsets, references):
    predictions = predict_slots(hidden, weight, offsets, references, BLANK)
    every_third = torch.arange(len(hidden), device=hidden.device) % 3 == 0
    forced_symbols = torch.where(every_third, predictions.aligned, IGNORED)
    drafts = collapse_symbols(
        predictions.argmax(1.5), offsets, offsets, len(hidden), BLANK, BOUNDARY
    )
    return (
        predictions.aligned,
        *label_drafts(drafts, references, BOUNDARY),
        *compute_loss_and_gradients(hidden, weight, offsets, references, BLANK, forced_symbols),
    )


def make_random_sentences(count, max_length):
    lengths = randint(max_length, count).tolist()
    return [
        (3 * size // 2 + 2, make_random_tokens(size, seed)) for seed, size in enumerate(lengths)
    ]


def test_repeated_runs_are_bitwise_equal(target):
    repeats, count, max_length = (100, 300, 200) if target.device == "cuda" else (2, 2, 6)
    sentences = make_random_sentences(count, max_length)
    inputs = (
        *to_target(target, *build_head_inputs(sentences, 1024)),
        *pack_sentences(sentences, target.device),
    )
    first = run_every_op(*inputs)
    for _ in range(repeats - 1):
        assert all(torch.equal(*pair) for pair in zip(run_every_op(*inputs), first, strict=True))


def test_a_long_sentence_keeps_its_precision(target):
    if target.backend == "gpu" and target.device == "cpu":
        pytest.skip("too slow for the interpreter")
    sentences = [(900, make_random_tokens(600))]
    offsets, references = indices = pack_sentences(sentences, target.device)
    hidden, weight = to_target(target, *(matrix.round() for matrix in build_head_inputs(sentences)))
    loss, d_hidden, _ = compute_loss_and_gradients(hidden, weight, *indices, BLANK)
    exact = hidden.cpu().double().requires_grad_()
    log_probs = (exact @ weight.cpu().double().T).log_softmax(1)[:900]
    expected = functional.ctc_loss(log_probs, to_int32(sentences[0][1]), [900], [600], BLANK, "sum")
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    allowed = max(1e-5, torch.finfo(target.dtype).eps)
    assert (d_hidden.cpu() - exact.grad).norm() <= allowed * exact.grad.norm()

    aligned = predict_slots(hidden, weight, *indices, BLANK).aligned
    drafts = collapse_symbols(aligned, offsets, offsets, 900, BLANK, BOUNDARY)
    next_tokens = label_drafts(drafts, references, BOUNDARY).next_tokens
    assert drafts.tokens[1:601].tolist() == next_tokens[:600].tolist() == sentences[0][1]


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_other_sentences(no_fallback):
    sentences = make_random_sentences(40, 150)
    matrices = [matrix.cuda().bfloat16() for matrix in build_head_inputs(sentences, 1024, 64)]
    offsets, references = pack_sentences(sentences, "cuda")
    run_every_op(*matrices, offsets, references)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run_every_op(*matrices, offsets, references)
    new_offsets, new_references = pack_sentences(sentences[::-1], "cuda")
    offsets.copy_(new_offsets)
    references.tokens.copy_(new_references.tokens)
    references.offsets.copy_(new_references.offsets)
    graph.replay()
    torch.testing.assert_close(replayed, run_every_op(*matrices, offsets, references))


@pytest.mark.parametrize(
    ("offsets", "tokens", "blank", "message"),
    [
        ([0, 4], [3], 16, "blank_id 16 is outside"),
        ([0, 2, 4], [3], BLANK, r"reference_offsets must be torch.int32 \(3,\)"),
        ([0, 5], [3], BLANK, "must lie within their rows"),
        ([0, 4], [16], BLANK, "outside the vocabulary"),
        ([0, 4], [BLANK], BLANK, "a reference token is the blank"),
    ],
)
def test_invalid_indices_are_rejected(offsets, tokens, blank, message):
    with force_backend("cpu"), pytest.raises(ValueError, match=message):
        ctc_loss(randn(4, 16), randn(16, 16), to_int32(offsets), build_references([tokens]), blank)
