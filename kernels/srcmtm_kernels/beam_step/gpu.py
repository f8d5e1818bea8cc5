"""beam_step in Triton: one program per source, with all its continuations in registers."""

import triton
import triton.language as tl

from srcmtm_kernels.beam_step import BeamParams, BeamState
from srcmtm_kernels.candidates import Candidates, Predictions
from srcmtm_kernels.gpu_overlap import get_overlap_options, wait_for_inputs


@triton.jit(do_not_specialize=["boundary_id"])
def beam_step_kernel(
    candidates: tl.tuple,
    parent_rows: tl.tensor,
    state: tl.tuple,
    predictions: tl.tuple,
    boundary_id: int,
    BEAM_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    RANK_BLOCK: tl.constexpr,
) -> None:
    tokens, offsets, starts, ends = candidates
    row_scores, final_scores, finished_counts, max_lengths = state
    bounds, _, top_tokens, log_probs = predictions
    wait_for_inputs()
    first, index = tl.program_id(0) * BEAM_SIZE, tl.arange(0, BLOCK)
    step, finished_count = tl.load(starts + first), tl.load(finished_counts + first)
    max_length = tl.load(max_lengths + first)
    candidate = first + tl.minimum(index // TOP_K, BEAM_SIZE - 1)
    is_valid = tl.load(starts + candidate) < tl.load(ends + candidate)
    is_valid &= index < BEAM_SIZE * TOP_K
    prediction = tl.load(bounds + 5 * candidate) * TOP_K + index % TOP_K
    scores = tl.load(row_scores + tl.load(offsets + candidate) + step, is_valid, other=0.0)
    scores += tl.load(log_probs + prediction, is_valid, other=0.0)
    is_empty = tl.load(top_tokens + prediction, is_valid) == tl.where(step == 0, boundary_id, -1)
    scores = tl.where(is_valid & ~is_empty & (scores == scores), scores, -float("inf"))

    # A candidate has one end token at most, so 2 * BEAM_SIZE ranks suffice to refill the beam.
    ranks = tl.arange(0, RANK_BLOCK)
    order, best_scores = 0 * ranks, tl.full([RANK_BLOCK], -float("inf"), tl.float32)
    for rank in range(2 * BEAM_SIZE):
        best, best_index = tl.max(scores, 0, return_indices=True)
        order = tl.where(ranks == rank, best_index, order)
        best_scores = tl.where(ranks == rank, best, best_scores)
        scores = tl.where(index == best_index, -float("inf"), scores)
    is_ranked, parent_candidates = best_scores > -float("inf"), first + order // TOP_K
    parents = tl.load(offsets + parent_candidates, is_ranked, other=0) + step
    rows = tl.load(bounds + 5 * parent_candidates, is_ranked, other=0)
    token = tl.load(top_tokens + rows * TOP_K + order % TOP_K, is_ranked, other=0)

    is_end = (token == boundary_id) | (step + 0 * ranks >= max_length)
    is_finished = is_ranked & is_end & (ranks < BEAM_SIZE)
    finished_count += tl.sum(is_finished.to(tl.int32))
    slots = tl.cumsum((is_ranked & ~is_end).to(tl.int32), 0) - 1
    is_extended = is_ranked & ~is_end & (slots < tl.where(finished_count < BEAM_SIZE, BEAM_SIZE, 0))
    is_open = ranks < tl.sum(is_extended.to(tl.int32))
    new_rows = tl.load(offsets + first + slots, is_extended, other=0) + step + 1
    tl.debug_barrier()  # Every thread has read `starts`, `ends` and `finished_counts`.
    tl.atomic_max(final_scores + parents, best_scores, is_finished, sem="relaxed")
    tl.store(finished_counts + first, finished_count)
    tl.store(tokens + new_rows, token, is_extended)
    tl.store(row_scores + new_rows, best_scores, is_extended)
    if parent_rows is not None:
        tl.store(parent_rows + new_rows, parents, is_extended)
    tl.store(starts + first + ranks, tl.where(is_open, step + 1, 0), ranks < BEAM_SIZE)
    tl.store(ends + first + ranks, tl.where(is_open, step + 2, 0), ranks < BEAM_SIZE)


def beam_step(
    candidates: Candidates, state: BeamState, predictions: Predictions, params: BeamParams
) -> None:
    beam_size, top_k, boundary_id = params
    block = max(32, triton.next_power_of_2(beam_size * top_k))
    beam_step_kernel[(len(candidates.offsets) // beam_size,)](
        candidates[:4],
        candidates.parent_rows,
        tuple(state),
        predictions[:4],
        boundary_id,
        beam_size,
        top_k,
        block,
        triton.next_power_of_2(2 * beam_size),
        **get_overlap_options(min(-(-block // 256), 16), candidates.tokens),
    )
