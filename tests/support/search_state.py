"""Builds the search ops' inputs from plain lists. Each batch ends with a padding candidate."""

import numpy as np
import torch

from srcmtm_kernels.beam_step import BeamParams, BeamState, beam_step
from srcmtm_kernels.candidates import Candidates, Predictions
from srcmtm_kernels.edit import CollapseParams, DraftState, EditParams, collapse_slots, edit_drafts
from srcmtm_kernels.offsets import compute_offsets
from srcmtm_kernels.remask import RemaskParams, RemaskState, remask
from srcmtm_kernels.select_rows import SelectParams, select_rows

MASK, BLANK, END = 99, 98, 97
OLD_SCORE, PRIOR = -1.01, -0.25
EDIT_PARAMS = EditParams(END, margin=2.0, later_log_prob=-1.5, replace_below=0.0, can_extend=False)


def to_int32(values, device="cpu"):
    return torch.tensor(np.array(values, np.int32)).to(device)


def to_float32(values, device="cpu"):
    return torch.tensor(np.array(values, np.float32)).to(device)


def build_candidates(buffers, starts, ends, device):
    offsets, sources = compute_offsets(list(map(len, buffers)))[:-1], np.arange(len(buffers)) // 2
    arrays = ([*array, 0] for array in (offsets, starts, ends, sources))
    tokens, source_offsets = np.concatenate(buffers), 3 * np.arange(len(buffers) + 1)
    return Candidates(*(to_int32(array, device) for array in (tokens, *arrays, source_offsets)))


def build_bounds(counts, device):
    offsets = compute_offsets([*counts, 0])
    return to_int32(np.pad(np.column_stack([offsets[:-1], offsets[1:]]), ((0, 0), (0, 3))), device)


def build_remask_inputs(batch, device):
    """Each token in `batch` is (old log-probability, new one or None, is constrained)."""
    lengths, rows = list(map(len, batch)), [entry for sentence in batch for entry in sentence]
    counts = [sum(new is not None for _, new, _ in sentence) for sentence in batch]
    buffers = [[1 if new is None else MASK for _, new, _ in sentence] for sentence in batch]
    ends = [length * bool(count) for length, count in zip(lengths, counts, strict=True)]
    candidates = build_candidates(buffers, [0] * len(batch), ends, device)
    pairs = [(c // 2 * 2, min(c // 2 * 2 + 2, len(batch))) for c in range(len(batch))]
    state = RemaskState(
        to_int32([1] * len(rows), device),
        to_float32([old for old, _, _ in rows], device),
        to_int32([constrained for _, _, constrained in rows], device),
        to_float32([0] * len(rows), device),
        to_int32([*lengths, 0], device),
        to_int32([*(sum(not entry[2] for entry in sentence) for sentence in batch), 0], device),
        to_int32([*pairs, (0, 0)], device),
        to_float32([PRIOR] * len(batch) + [0], device),
        to_float32([OLD_SCORE] * len(batch) + [0], device),
        to_int32([0] * (len(batch) + 1), device),
    )
    new_rows = [row for row, (_, new, _) in enumerate(rows) if new is not None]
    predictions = Predictions(
        build_bounds(counts, device),
        to_int32([*new_rows, 0], device),
        to_int32([[2]] * (len(new_rows) + 1), device),
        to_float32([*([rows[row][1]] for row in new_rows), [0]], device),
    )
    return candidates._replace(masked_counts=to_int32([*counts, 0], device)), state, predictions


def build_draft_state(buffers, constrained, starts, ends, reviews, device):
    flags = [
        [n in positions for n in range(len(buffer))]
        for positions, buffer in zip(constrained, buffers, strict=True)
    ]
    state = DraftState(
        to_int32(np.concatenate(flags), device),
        to_int32([*(len(buffer) - 2 for buffer in buffers), 0], device),
        to_int32([reviews] * len(buffers) + [0], device),
        to_int32([0] * (len(buffers) + 1), device),
        to_int32([0] * sum(map(len, buffers)), device),
    )
    return build_candidates(buffers, starts, ends, device), state


def build_review_predictions(reviews, device):
    """Each review is (best token, its log-probability, the next token's, keep logit)."""
    rows = np.array([row for draft_reviews in reviews for row in draft_reviews] + [(0, 0, 0, 0)])
    return Predictions(
        build_bounds(list(map(len, reviews)), device),
        to_int32([0] * len(rows), device),
        to_int32(rows[:, :1], device),
        to_float32(rows[:, 1:2], device),
        to_float32(rows[:, 2], device),
        to_float32(rows[:, 3:], device),
    )


def run_every_search_op(count, length, device="cpu"):
    """Launches each kernel in each form that the searches use."""
    candidates, state, predictions = build_remask_inputs(
        [[(0.0, -1.0, False)] * length] * count, device
    )
    remask(candidates, state, predictions, RemaskParams(MASK, 1, 2))
    unmasked = candidates._replace(masked_counts=None)
    for variant, params in (
        (candidates, SelectParams(mask_id=MASK)),
        (unmasked, SelectParams(causal=True, cached=True)),
        (
            unmasked._replace(parent_rows=candidates.tokens * 0),
            SelectParams(causal=True, cached=True),
        ),
    ):
        select_rows(variant, params._replace(padding_row=0), 3 * count)
    select_rows(unmasked, SelectParams(True, True, True, padding_row=0), 3 * count)
    beams = BeamState(state.log_probs, state.confidences, state.lengths, state.free_counts)
    for beam_size in (1, 5, 100):
        beam_step(unmasked, beams, predictions, BeamParams(beam_size, beam_size + 1, END))
    buffers, reviews = [[MASK] * (length + 2)] * count, [[(1, 0, 0, 0)] * (length + 1)] * count
    arrays = build_draft_state(buffers, [()] * count, [0] * count, [length] * count, 2, device)
    collapse_slots(
        *arrays, build_review_predictions(reviews, device), CollapseParams(MASK, BLANK, END, True)
    )
    edit_drafts(
        *arrays, build_review_predictions(reviews, device), EDIT_PARAMS._replace(can_extend=True)
    )
