"""Launches csrc/cuda/remask.cuh; or, if installed without nvcc, its Triton equivalent."""

import importlib
import importlib.util
from typing import Any

import torch
import triton
import triton.language as tl

from srcmtm_kernels.candidates import Candidates, Predictions
from srcmtm_kernels.gpu_launch import get_launch_options
from srcmtm_kernels.remask import RemaskParams, RemaskState

_BLOCK = tl.constexpr(64)
_CUDA_MODULE = "srcmtm_kernels._cuda"
cuda: Any = importlib.util.find_spec(_CUDA_MODULE) and importlib.import_module(_CUDA_MODULE)


@triton.jit(do_not_specialize=["mask_id"])
def remask_merge_kernel(
    tokens: tl.tensor,
    offsets: tl.tensor,
    ends: tl.tensor,
    row_state: tl.tuple,
    candidate_state: tl.tuple,
    predictions: tl.tuple,
    mask_id: int,
    neighbor_penalty: float,
    length_bonus: float,
) -> None:
    best_tokens, log_probs, constrained, confidences = row_state
    lengths, free_counts, ranges, priors, scores = candidate_state
    bounds, buffer_rows, new_tokens, new_log_probs = predictions
    pid = tl.program_id(0)
    if tl.load(ends + pid) == 0:
        return
    packed_end = tl.load(bounds + 5 * pid + 1)
    for block_start in range(tl.load(bounds + 5 * pid), packed_end, _BLOCK):
        packed_rows = block_start + tl.arange(0, _BLOCK)
        mask = packed_rows < packed_end
        targets = tl.load(buffer_rows + packed_rows, mask)
        values = tl.load(new_log_probs + packed_rows, mask)
        tl.store(best_tokens + targets, tl.load(new_tokens + packed_rows, mask), mask)
        tl.store(log_probs + targets, tl.where(values == values, values, -float("inf")), mask)
    tl.debug_barrier()  # Other threads wrote the adjacent rows.

    begin, length = tl.load(offsets + pid), tl.load(lengths + pid)
    end, sums = begin + length, tl.zeros([_BLOCK], tl.float32)
    for block_start in range(begin, end, _BLOCK):
        rows = block_start + tl.arange(0, _BLOCK)
        log_prob = tl.load(log_probs + rows, rows < end, other=0.0)
        has_left, has_right = (rows > begin) & (rows < end), rows + 1 < end
        is_left_new = tl.load(tokens + rows - 1, has_left, other=-1) == mask_id
        is_right_new = tl.load(tokens + rows + 1, has_right, other=-1) == mask_id
        is_penalized = (tl.load(tokens + rows, rows < end, other=-1) == mask_id) & (
            (is_left_new & (log_prob < tl.load(log_probs + rows - 1, has_left, other=0.0)))
            | (is_right_new & (log_prob <= tl.load(log_probs + rows + 1, has_right, other=0.0)))
        )
        is_constrained = tl.load(constrained + rows, rows < end, other=0) > 0
        confidence = tl.where(is_penalized, log_prob * neighbor_penalty, log_prob)
        tl.store(confidences + rows, tl.where(is_constrained, float("inf"), confidence), rows < end)
        sums += log_prob
    mean = (tl.load(priors + pid) + tl.sum(sums)) / tl.maximum(tl.load(free_counts + pid), 1)
    relative_length = length.to(tl.float32) / tl.load(lengths + tl.load(ranges + 2 * pid))
    tl.store(scores + pid, mean + length_bonus * tl.log(relative_length))


@triton.jit(do_not_specialize=["mask_id", "iterations_left", "iterations"])
def remask_mask_kernel(
    tokens: tl.tensor,
    offsets: tl.tensor,
    ends: tl.tensor,
    masked_counts: tl.tensor,
    state: tl.tuple,
    mask_id: int,
    iterations_left: int,
    iterations: int,
    keep_threshold: float,
    margin: float,
    review_margin: float,
) -> None:
    best_tokens, _, _, confidences, lengths, free_counts, ranges, _, scores, review_ends = state
    pid = tl.program_id(0)
    begin = tl.load(offsets + pid)
    length = tl.load(lengths + pid)
    score = tl.load(scores + pid)
    peers = tl.load(ranges + 2 * pid) + tl.arange(0, 128)  # A source has at most 100 candidates.
    is_peer = peers < tl.load(ranges + 2 * pid + 1)
    peer_scores = tl.load(scores + peers, is_peer, other=-float("inf"))
    best = tl.max(peer_scores)
    near_count = tl.sum((is_peer & (peer_scores >= best - review_margin)).to(tl.int32))
    needs_review = (near_count > 1) & (score >= best - review_margin)
    tl.store(review_ends + pid, tl.where(needs_review, length, 0))

    is_active = (tl.load(ends + pid) > 0) & (iterations_left > 0) & (score >= best - margin)
    max_count = tl.maximum(iterations_left * tl.load(free_counts + pid) // iterations, 1)
    end, count = begin + length, tl.zeros([], tl.int32)
    for block_start in range(begin, end, _BLOCK):
        rows = block_start + tl.arange(0, _BLOCK)
        confidence = tl.load(confidences + rows, rows < end, other=float("inf"))
        ranks = tl.zeros([_BLOCK], tl.int32)
        for other_start in range(begin, end, _BLOCK):
            other_rows = (other_start + tl.arange(0, _BLOCK))[None, :]
            other = tl.load(confidences + other_rows, other_rows < end, other=float("inf"))
            wins_tie = (other == confidence[:, None]) & (other_rows < rows[:, None])
            precedes = (other < confidence[:, None]) | wins_tie
            ranks += tl.sum(precedes.to(tl.int32), 1)
        is_masked = is_active & (ranks < max_count) & (confidence < keep_threshold)
        unmasked = tl.load(best_tokens + rows, rows < end)
        tl.store(tokens + rows, tl.where(is_masked, mask_id, unmasked), rows < end)
        count += tl.sum(is_masked.to(tl.int32))
    tl.debug_barrier()  # Every thread has read `ends`.
    tl.store(masked_counts + pid, count)
    tl.store(ends + pid, tl.where(count > 0, length, 0))


def remask(
    candidates: Candidates, state: RemaskState, predictions: Predictions, params: RemaskParams
) -> None:
    tokens, grid = candidates.tokens, (len(candidates.offsets),)
    if cuda and getattr(tokens, cuda.DEVICE_FLAG):
        stream = torch.cuda.current_stream(tokens.device).cuda_stream if tokens.is_cuda else 0
        cuda.remask(tokens.get_device(), stream, candidates, state, predictions, params)
        return
    arrays, options = (tokens, candidates.offsets, candidates.ends), get_launch_options(2)
    scoring = params.mask_id, float(params.neighbor_penalty), float(params.length_bonus)
    remask_merge_kernel[grid](*arrays, state[:4], state[4:9], predictions[:4], *scoring, **options)
    limits = map(float, (params.keep_threshold, params.margin, params.review_margin))
    remask_mask_kernel[grid](
        *arrays, candidates.masked_counts, tuple(state), *params[:3], *limits, **options
    )
