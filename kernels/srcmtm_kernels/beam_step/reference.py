"""A step of beam search in plain PyTorch. No shape depends on a value."""

import torch

from srcmtm_kernels.beam_step import BeamParams, BeamState
from srcmtm_kernels.candidates import Candidates, Predictions


def beam_step(
    candidates: Candidates, state: BeamState, predictions: Predictions, params: BeamParams
) -> None:
    beam_size, scratch_row = params.beam_size, len(candidates.tokens) - 1
    count = len(candidates.offsets) // beam_size * beam_size
    arrays = *candidates[1:4], state.finished_counts, state.max_lengths, predictions.bounds[:, 0]
    offsets, starts, ends, finished_counts, max_lengths, rows = (
        array[:count].view(-1, beam_size) for array in arrays
    )
    is_active, step = starts < ends, starts[:, :1]
    rows = rows.clamp(max=len(predictions.tokens) - 1)

    # [sources, beam_size * top_k], best first.
    scores = state.scores[offsets + step][:, :, None] + predictions.log_probs[rows]
    is_empty = (predictions.tokens[rows] == params.boundary_id) & (step == 0)[:, :, None]
    scores = scores.masked_fill(~is_active[:, :, None] | is_empty | scores.isnan(), -torch.inf)
    scores, order = scores.flatten(1).sort(dim=1, descending=True, stable=True)
    tokens = predictions.tokens[rows].flatten(1).gather(1, order)
    parents = (offsets + step).gather(1, order // params.top_k)
    is_valid, is_end = scores > -torch.inf, tokens == params.boundary_id
    is_last_step = step >= max_lengths[:, :1]

    is_finished = (is_valid & (is_end | is_last_step))[:, :beam_size]
    final_rows = torch.where(is_finished, parents[:, :beam_size], scratch_row).flatten().long()
    state.final_scores.scatter_reduce_(0, final_rows, scores[:, :beam_size].flatten(), "amax")
    finished_counts[:, :1] += is_finished.sum(1, keepdim=True)

    can_extend = is_valid & ~is_end & ~is_last_step & (finished_counts[:, :1] < beam_size)
    selected = (~can_extend).byte().argsort(dim=1, stable=True)[:, :beam_size]
    is_extended = can_extend.gather(1, selected)
    new_rows = torch.where(is_extended, offsets + step + 1, scratch_row)
    candidates.tokens[new_rows] = tokens.gather(1, selected)
    state.scores[new_rows] = scores.gather(1, selected)
    if candidates.parent_rows is not None:
        candidates.parent_rows[new_rows] = parents.gather(1, selected)
    ends.copy_((step + 2) * is_extended)
    starts.copy_((step + 1) * is_extended)
