"""The CTC ops in plain PyTorch, one sentence at a time."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.ctc.structures import (
    IGNORED,
    DraftLabels,
    PackedDrafts,
    PackedReferences,
    SlotPredictions,
)

LOG_ZERO = -1e30
"""Finite, so that differences and gradients are never NaN."""
MATCH_SCORE = 1 << 15
"""The score of two equal tokens. A substitution scores 1, so it only breaks ties."""


def ctc_loss(
    hidden: Tensor,
    weight: Tensor,
    slot_offsets: Tensor,
    references: PackedReferences,
    blank_id: int,
    forced_symbols: Tensor | None,
) -> Tensor:
    log_probs = upcast_tensor(hidden @ weight.T).log_softmax(1)
    loss = log_probs[:0].sum()
    for slots, tokens in _iter_sentences(slot_offsets, references):
        states = _build_states(tokens, blank_id)
        emissions = log_probs[slots, states]
        if forced_symbols is not None:
            forced = forced_symbols[slots, None]
            emissions = emissions.masked_fill((forced >= 0) & (forced != states), LOG_ZERO)
        scores = _initialize_scores(emissions)
        for emission in emissions:
            scores = _stack_transitions(scores, states).logsumexp(0) + emission
        total = scores[-2:].logsumexp(0)
        if not total < LOG_ZERO / 2:
            loss = loss - total
    return loss


def predict_slots(
    hidden: Tensor,
    weight: Tensor,
    slot_offsets: Tensor,
    references: PackedReferences,
    blank_id: int,
) -> SlotPredictions:
    logits = upcast_tensor(hidden @ weight.T)
    aligned = slot_offsets.new_full((len(hidden),), IGNORED)
    for slots, tokens in _iter_sentences(slot_offsets, references):
        states = _build_states(tokens, blank_id)
        if path := _find_best_path(logits[slots, states].double(), states):
            aligned[slots] = states[path].int()
    blank_logits = logits[:, blank_id].clone()
    logits[:, blank_id] = -torch.inf
    max_logits, best = logits.max(1)
    return SlotPredictions(aligned, best.int(), (blank_logits - max_logits).float(), blank_id)


def collapse_symbols(
    symbols: Tensor,
    slot_offsets: Tensor,
    draft_offsets: Tensor,
    row_count: int,
    blank_id: int,
    boundary_id: int,
) -> PackedDrafts:
    tokens = symbols.new_full((row_count,), boundary_id)
    lengths = torch.zeros_like(draft_offsets[1:])
    spans = zip(_to_slices(slot_offsets), _to_slices(draft_offsets), strict=True)
    for index, (slots, rows) in enumerate(spans):
        merged = symbols[slots].unique_consecutive()
        after_boundary = tokens[rows][1:]
        draft = merged[(merged != blank_id) & (merged >= 0)][: len(after_boundary)]
        after_boundary[: len(draft)] = draft
        lengths[index] = len(draft)
    return PackedDrafts(tokens, draft_offsets, lengths)


def label_drafts(
    drafts: PackedDrafts, references: PackedReferences, boundary_id: int
) -> DraftLabels:
    keep_labels, next_tokens = (torch.full_like(drafts.tokens, IGNORED) for _ in range(2))
    pairs = _zip_references(drafts.offsets, references)
    for (rows, tokens), length in zip(pairs, drafts.lengths.tolist(), strict=True):
        if rows.start == rows.stop or len(tokens) > references.max_length:
            continue
        draft = drafts.tokens[rows][1 : 1 + length].tolist()
        matches, consumed = _align_tokens(draft, tokens.tolist())
        keep_labels[rows][1 : 1 + length] = keep_labels.new_tensor(matches)
        padded = functional.pad(tokens, (0, 1), value=boundary_id)
        next_tokens[rows][: 1 + length] = padded[consumed]
    return DraftLabels(keep_labels, next_tokens)


def _to_slices(offsets: Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(offsets.tolist())]


def _zip_references(
    offsets: Tensor, references: PackedReferences
) -> Iterator[tuple[slice, Tensor]]:
    tokens = (references.tokens[span] for span in _to_slices(references.offsets))
    return zip(_to_slices(offsets), tokens, strict=True)


def _iter_sentences(
    slot_offsets: Tensor, references: PackedReferences
) -> Iterator[tuple[slice, Tensor]]:
    for slots, tokens in _zip_references(slot_offsets, references):
        if slots.start < slots.stop and len(tokens) <= references.max_length:
            yield slots, tokens


def _build_states(tokens: Tensor, blank_id: int) -> Tensor:
    """The CTC states: `tokens`, with a blank before, between and after them."""
    states = tokens.new_full((2 * len(tokens) + 1,), blank_id, dtype=torch.int64)
    states[1::2] = tokens
    return states


def _initialize_scores(emissions: Tensor) -> Tensor:
    """Before the first slot, every path is in the first blank state."""
    return functional.pad(emissions.new_zeros(1), (0, emissions.shape[1] - 1), value=LOG_ZERO)


def _stack_transitions(scores: Tensor, states: Tensor) -> Tensor:
    """[3, states]: a path stays, advances one state, or skips a blank between different tokens."""
    shifted = functional.pad(scores, (2, 0), value=LOG_ZERO)
    skip_scores = shifted[:-2].masked_fill(states == states.roll(2), LOG_ZERO)
    return torch.stack([scores, shifted[1:-1], skip_scores])


def _find_best_path(emissions: Tensor, states: Tensor) -> list[int]:
    """Viterbi. The path that advances earliest wins a tie. Returns [] if there is no path."""
    scores, backpointers = _initialize_scores(emissions), []
    for emission in emissions:
        best, steps = _stack_transitions(scores, states).max(0)
        scores = best + emission
        backpointers.append(steps.tolist())
    total, from_end = scores[-2:].flip(0).max(0)
    if not total > LOG_ZERO / 2:
        return []
    path = [len(states) - 1 - int(from_end)]
    for steps in reversed(backpointers[1:]):
        path.append(path[-1] - steps[path[-1]])
    return path[::-1]


def _align_tokens(draft: list[int], target: list[int]) -> tuple[list[bool], list[int]]:
    """Whether each draft token matches, and how many target tokens each draft prefix consumes."""

    def score_pair(i: int, j: int) -> int:
        return best[i + 1][j + 1] + (MATCH_SCORE if draft[i] == target[j] else 1)

    best = [[0] * (len(target) + 1) for _ in range(len(draft) + 1)]  # Of draft[i:] and target[j:].
    for i in reversed(range(len(draft))):
        for j in reversed(range(len(target))):
            best[i][j] = max(score_pair(i, j), best[i + 1][j], best[i][j + 1])

    matches, consumed, j = [], [0], 0
    for i, token in enumerate(draft):
        while j < len(target) and best[i][j] not in (score_pair(i, j), best[i + 1][j]):
            j += 1  # The draft lacks target[j].
        is_paired = j < len(target) and best[i][j] == score_pair(i, j)
        matches.append(is_paired and token == target[j])
        j += is_paired
        consumed.append(j)
    return matches, consumed
