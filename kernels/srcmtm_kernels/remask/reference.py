"""Re-masking in plain PyTorch, one candidate at a time."""

import torch

from srcmtm_kernels.candidates import Candidates, Predictions
from srcmtm_kernels.remask import RemaskParams, RemaskState


def remask(
    candidates: Candidates, state: RemaskState, predictions: Predictions, params: RemaskParams
) -> None:
    lengths, free_counts = state.lengths.tolist(), state.free_counts.tolist()
    offsets = candidates.offsets.tolist()
    spans = [slice(start, start + length) for start, length in zip(offsets, lengths, strict=True)]
    active = (candidates.ends > 0).nonzero()[:, 0].tolist()
    for i in active:
        packed = slice(*predictions.bounds[i, :2].tolist())
        rows, new_log_probs = predictions.buffer_rows[packed], predictions.log_probs[packed, 0]
        state.tokens[rows] = predictions.tokens[packed, 0]
        state.log_probs[rows] = new_log_probs.masked_fill(new_log_probs.isnan(), -torch.inf)
        mean = (state.priors[i] + state.log_probs[spans[i]].sum()) / max(free_counts[i], 1)
        relative_length = state.lengths[i] / state.lengths[state.source_range[i, 0]]
        state.scores[i] = mean + params.length_bonus * relative_length.log()

    for i, (begin, end) in enumerate(state.source_range.tolist()):
        if begin == end:
            continue
        best = state.scores[begin:end].max()
        is_near = state.scores[begin:end] >= best - params.review_margin
        state.review_ends[i] = lengths[i] if is_near[i - begin] and is_near.sum() > 1 else 0

        tokens, log_probs = candidates.tokens[spans[i]], state.log_probs[spans[i]]
        is_new = tokens == params.mask_id
        is_new_pair, is_right_lower = is_new[1:] & is_new[:-1], log_probs[1:] < log_probs[:-1]
        is_penalized = torch.zeros_like(is_new)
        is_penalized[1:] |= is_new_pair & is_right_lower
        is_penalized[:-1] |= is_new_pair & ~is_right_lower
        confidences = torch.where(is_penalized, log_probs * params.neighbor_penalty, log_probs)
        confidences = confidences.masked_fill(state.constrained[spans[i]] > 0, torch.inf)

        count = 0
        if i in active and params.iterations_left and state.scores[i] >= best - params.margin:
            max_count = max(1, params.iterations_left * free_counts[i] // params.iterations)
            count = min(max_count, int((confidences < params.keep_threshold).sum()))
        tokens[:] = state.tokens[spans[i]]
        tokens[confidences.argsort(stable=True)[:count]] = params.mask_id
        candidates.ends[i] = lengths[i] if count else 0
        assert candidates.masked_counts is not None
        candidates.masked_counts[i] = count
