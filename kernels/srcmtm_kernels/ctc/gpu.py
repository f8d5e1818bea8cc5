"""The CTC ops in Triton. `targets` are the tokens of the reference translations.

A row of a work buffer has one column per target of its sentence, and then one for the blank. One
program scans one sentence. Its threads exchange scores through global memory, with a barrier after
each step, so any length works and no atomics are needed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.ctc import reference
from srcmtm_kernels.gpu_launch import get_launch_options
from srcmtm_kernels.gpu_rows import get_vocab_settings

SCAN_BLOCK = 128
"""The count of columns that a program scans at once."""
TILE_SIZE = 32
_EMISSION_PROGRAMS = 4
"""Per sentence, so that a long sentence does not dominate the latency."""
_MAX_REGISTERS = {"emissions": 255, "gradient": 64}
"""Without a stated limit, ptxas spills a few bytes to stay below a limit of its own choice."""
_LOG_ZERO = tl.constexpr(reference.LOG_ZERO)
_MATCH_SCORE = tl.constexpr(reference.MATCH_SCORE)


@triton.jit
def _load_span(offsets: tl.tensor, sentence: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sentence's first row, in 64 bits, and its length."""
    first = tl.load(offsets + sentence)
    return first.to(tl.int64), tl.load(offsets + sentence + 1) - first


@triton.jit
def _load_symbols(
    targets: tl.tensor,
    columns: tl.tensor,
    length: tl.tensor,
    blank_id: int,
    VOCAB_SIZE: tl.constexpr,
) -> tl.tensor:
    """Clamped, so that an invalid id never causes an out-of-bounds access."""
    is_target = columns < length
    symbols = tl.where(is_target, tl.load(targets + columns, is_target, other=0), blank_id)
    return tl.minimum(tl.maximum(symbols, 0), VOCAB_SIZE - 1)


@triton.jit(do_not_specialize=["blank_id", "stride"])
def ctc_emissions_kernel(
    hidden: tl.tensor,
    weight: tl.tensor,
    forced_symbols: tl.tensor,
    slot_offsets: tl.tensor,
    targets: tl.tensor,
    target_offsets: tl.tensor,
    blank_id: int,
    emissions: tl.tensor,
    stride: int,
    VOCAB_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    first_slot, slot_count = _load_span(slot_offsets, tl.program_id(0))
    first_target, length = _load_span(target_offsets, tl.program_id(0))
    if length >= stride:
        return
    for first in range(tl.program_id(1) * TILE_SIZE, slot_count, tl.num_programs(1) * TILE_SIZE):
        mask = first + tl.arange(0, TILE_SIZE) < slot_count
        rows = first_slot + first + tl.arange(0, TILE_SIZE)
        for first_column in range(0, length + 1, TILE_SIZE):
            columns = first_column + tl.arange(0, TILE_SIZE)
            symbols = _load_symbols(targets + first_target, columns, length, blank_id, VOCAB_SIZE)
            logits = tl.zeros([TILE_SIZE, TILE_SIZE], tl.float32)
            for first_feature in range(0, WIDTH, BLOCK_K):
                features = first_feature + tl.arange(0, BLOCK_K)[None, :]
                feature_mask = mask[:, None] & (features < WIDTH)
                states = tl.load(hidden + rows[:, None] * WIDTH + features, feature_mask, other=0.0)
                weight_rows = weight + symbols.to(tl.int64)[:, None] * WIDTH
                vectors = tl.load(weight_rows + features, features < WIDTH, other=0.0)
                logits = tl.dot(states, tl.trans(vectors), logits, input_precision="ieee")
            # Rounded as the full matmul rounds its logits, so that the two agree.
            logits = logits.to(hidden.dtype.element_ty).to(tl.float32)
            if forced_symbols is not None:
                forced = tl.load(forced_symbols + rows, mask, other=-1)[:, None]
                logits = tl.where((forced >= 0) & (forced != symbols[None, :]), _LOG_ZERO, logits)
            pointers = emissions + rows[:, None] * stride + columns[None, :]
            tl.store(pointers, logits, mask[:, None] & (columns <= length)[None, :])


@triton.jit
def _combine_scores(a: tl.tensor, b: tl.tensor, VITERBI: tl.constexpr) -> tl.tensor:
    """Scores grow with the sentence, so they are float64. Their differences need only float32."""
    combined = tl.where(b > a, b, a)
    if not VITERBI:
        combined += tl.log(1.0 + tl.exp(-tl.abs((a - b).to(tl.float32)))).to(tl.float64)
    return combined


@triton.jit
def _scan_states(
    emissions: tl.tensor,
    scores: tl.tensor,
    backpointers: tl.tensor,
    targets: tl.tensor,
    slot_count: tl.tensor,
    length: tl.tensor,
    stride: int,
    direction: tl.tensor,
    VITERBI: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Scans the slots in `direction` (1 or -1), and stores the scores of the token states.

    Each thread has a token and the blank before it. `backpointers` stores how many states the best
    path advanced: bit 0 for the blank, and bits 1 and 2 for the token. Returns the scores of the
    last blank and the last token.
    """
    last_blank, last_token = tl.zeros([], tl.float64), tl.zeros([], tl.float64)
    for first in range(0, length + 1, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        columns = tl.where(direction > 0, indices, length - 1 - indices)
        is_token, has_left = indices < length, (indices > 0) & (indices <= length)
        token = tl.load(targets + columns, is_token, other=0)
        can_skip = token != tl.load(targets + columns - direction, has_left, other=0)
        log_zero = tl.full([BLOCK], _LOG_ZERO, tl.float64)
        in_blank, in_token, left = tl.where(indices == 0, 0.0, log_zero), log_zero, log_zero
        for step in range(slot_count):
            row = tl.where(direction > 0, step, slot_count - 1 - step).to(tl.int64) * stride
            joined = _combine_scores(in_blank, left, VITERBI)
            entering = tl.where(can_skip, joined, in_blank)
            if VITERBI:
                from_left = left > in_blank
                advance = tl.where(entering > in_token, 1 + (can_skip & from_left).to(tl.int32), 0)
                backpointer = from_left.to(tl.int32) + 2 * advance
                tl.store(backpointers + row + indices, backpointer.to(tl.int8), indices <= length)
            emission = tl.load(emissions + row + columns, is_token, other=0.0)
            in_token = _combine_scores(in_token, entering, VITERBI) + emission.to(tl.float64)
            in_blank = joined + tl.load(emissions + row + length).to(tl.float64)
            tl.store(scores + row + columns, in_token, is_token)
            tl.debug_barrier()
            left = tl.load(scores + row + columns - direction, has_left, other=_LOG_ZERO)
        last_blank = tl.sum(tl.where(indices == length, in_blank, 0.0))
        last_token = tl.sum(tl.where(indices == length, left, 0.0))
    return last_blank, last_token


@triton.jit(do_not_specialize=["stride"])
def ctc_path_sums_kernel(
    emissions: tl.tensor,
    slot_offsets: tl.tensor,
    targets: tl.tensor,
    target_offsets: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    stride: int,
    BLOCK: tl.constexpr,
) -> None:
    """Two programs per sentence. `scores` has its forward rows, and then its backward rows."""
    sentence, backward = tl.program_id(0), tl.program_id(1)
    first_slot, slot_count = _load_span(slot_offsets, sentence)
    first_target, length = _load_span(target_offsets, sentence)
    if length >= stride:
        return
    last_blank, last_token = _scan_states(
        emissions + first_slot * stride,
        scores + (2 * first_slot + backward * slot_count) * stride,
        None,
        targets + first_target,
        slot_count,
        length,
        stride,
        1 - 2 * backward,
        False,
        BLOCK,
    )
    tl.store(totals + sentence, _combine_scores(last_blank, last_token, False), backward == 0)


@triton.jit(do_not_specialize=["sentence_count", "stride"])
def ctc_occupancy_kernel(
    emissions: tl.tensor,
    slot_offsets: tl.tensor,
    targets: tl.tensor,
    target_offsets: tl.tensor,
    scores: tl.tensor,
    totals: tl.tensor,
    row_sentences: tl.tensor,
    occupancy: tl.tensor,
    sentence_ids: tl.tensor,
    losses: tl.tensor,
    sentence_count: int,
    stride: int,
    TILE_SIZE: tl.constexpr,
) -> None:
    """One program per slot. Each column of a repeated token gets the sum of their posteriors."""
    row = tl.program_id(0).to(tl.int64)
    sentence = tl.load(row_sentences + row)
    if (sentence < 0) | (sentence >= sentence_count):
        return
    total = tl.load(totals + sentence)
    if total < _LOG_ZERO / 2:
        return
    first_slot, slot_count = _load_span(slot_offsets, sentence)
    first_target, length = _load_span(target_offsets, sentence)
    forward = scores + (first_slot + row) * stride
    backward = forward + slot_count.to(tl.int64) * stride
    for first in range(0, length + 1, TILE_SIZE):
        columns = first + tl.arange(0, TILE_SIZE)
        column_tokens = tl.load(targets + first_target + columns, columns < length, other=-1)
        merged, token_mass = tl.zeros([TILE_SIZE], tl.float32), tl.zeros([], tl.float32)
        for first_other in range(0, length, TILE_SIZE):
            other_columns = first_other + tl.arange(0, TILE_SIZE)
            mask = other_columns < length
            log_posteriors = tl.load(forward + other_columns, mask, other=_LOG_ZERO) - total
            log_posteriors += tl.load(backward + other_columns, mask, other=0.0)
            # Both directions have counted this slot's emission.
            emission = tl.load(emissions + row * stride + other_columns, mask, other=0.0)
            posteriors = tl.exp((log_posteriors - emission.to(tl.float64)).to(tl.float32))
            other_tokens = tl.load(targets + first_target + other_columns, mask, other=-2)
            is_equal = column_tokens[:, None] == other_tokens[None, :]
            merged += tl.sum(tl.where(is_equal, posteriors[None, :], 0.0), 1)
            token_mass += tl.sum(posteriors)
        merged = tl.where(columns == length, 1.0 - token_mass, merged)
        tl.store(occupancy + row * stride + columns, merged, columns <= length)
    tl.store(sentence_ids + row, sentence)
    tl.store(losses + row, (-total / slot_count.to(tl.float64)).to(tl.float32))


@triton.jit(do_not_specialize=["blank_id", "stride"])
def ctc_gradient_kernel(
    logits: tl.tensor,
    occupancy: tl.tensor,
    sentence_ids: tl.tensor,
    targets: tl.tensor,
    target_offsets: tl.tensor,
    blank_id: int,
    losses: tl.tensor,
    stride: int,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    SCAN_BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row, posteriors = logits + index * VOCAB_SIZE, occupancy + index * stride
    sentence = tl.load(sentence_ids + index)
    if sentence < 0:
        for first in range(0, VOCAB_SIZE, BLOCK):
            unused = first + tl.arange(0, BLOCK)
            tl.store(row + unused, tl.zeros([BLOCK], tl.float32), unused < VOCAB_SIZE)
        return

    running_max, totals = tl.full([], _LOG_ZERO, tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB_SIZE, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(row + ids, ids < VOCAB_SIZE, other=-float("inf")).to(tl.float32)
        new_max = tl.maximum(running_max, tl.max(values))
        totals = totals * tl.exp(running_max - new_max) + tl.exp(values - new_max)
        running_max = new_max
    total = tl.sum(totals)
    loss = tl.load(losses + index) + running_max + tl.log(total)

    # `posteriors` buffers the gradients of the sentence's symbols while the row is overwritten.
    first_target, length = _load_span(target_offsets, sentence)
    for first in range(0, length + 1, SCAN_BLOCK):
        columns = first + tl.arange(0, SCAN_BLOCK)
        symbols = _load_symbols(targets + first_target, columns, length, blank_id, VOCAB_SIZE)
        mask = columns <= length
        symbol_logits = tl.load(row + symbols, mask, other=-float("inf")).to(tl.float32)
        posterior = tl.load(posteriors + columns, mask, other=0.0)
        tl.debug_barrier()  # Every thread has read its posterior before any overwrites one.
        probabilities = tl.exp(symbol_logits - running_max) * (1.0 / total)
        tl.store(posteriors + columns, probabilities - posterior, mask)
    tl.debug_barrier()  # Every thread has read its logits.
    tl.store(losses + index, loss)
    for first in range(0, VOCAB_SIZE, BLOCK):  # The row is still in the L2 cache.
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(row + ids, ids < VOCAB_SIZE, other=-float("inf")).to(tl.float32)
        tl.store(row + ids, tl.exp(values - running_max) * (1.0 / total), ids < VOCAB_SIZE)
    tl.debug_barrier()  # The stores below must come last.
    # The columns of a repeated token all write the same value, so their order does not matter.
    for first in range(0, length + 1, SCAN_BLOCK):
        columns = first + tl.arange(0, SCAN_BLOCK)
        symbols = _load_symbols(targets + first_target, columns, length, blank_id, VOCAB_SIZE)
        gradients = tl.load(posteriors + columns, columns <= length, other=0.0)
        tl.store(row + symbols, gradients, columns <= length)


@triton.jit(do_not_specialize=["blank_id", "stride"])
def ctc_best_path_kernel(
    emissions: tl.tensor,
    slot_offsets: tl.tensor,
    targets: tl.tensor,
    target_offsets: tl.tensor,
    blank_id: int,
    aligned: tl.tensor,
    scores: tl.tensor,
    backpointers: tl.tensor,
    stride: int,
    BLOCK: tl.constexpr,
) -> None:
    first_slot, slot_count = _load_span(slot_offsets, tl.program_id(0))
    first_target, length = _load_span(target_offsets, tl.program_id(0))
    if length >= stride:
        return
    offset, sentence_targets = first_slot * stride, targets + first_target
    last_blank, last_token = _scan_states(
        emissions + offset,
        scores + offset,
        backpointers + offset,
        sentence_targets,
        slot_count,
        length,
        stride,
        1,
        True,
        BLOCK,
    )
    # The scan's last barrier has made all backpointers visible.
    if _combine_scores(last_blank, last_token, True) > _LOG_ZERO / 2:
        state = 2 * length - (last_token > last_blank).to(tl.int32)
        for step in range(slot_count):
            state = tl.maximum(state, 0)  # Infinite logits give invalid backpointers.
            row, in_token = first_slot + slot_count - 1 - step, state % 2 == 1
            token = tl.load(sentence_targets + state // 2, in_token, other=0)
            tl.store(aligned + row, tl.where(in_token, token, blank_id))
            backpointer = tl.load(backpointers + row * stride + state // 2).to(tl.int32)
            state -= tl.where(in_token, backpointer // 2, backpointer % 2)


@triton.jit(do_not_specialize=["blank_id"])
def ctc_best_symbols_kernel(
    logits: tl.tensor,
    blank_id: int,
    tokens: tl.tensor,
    blank_margins: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * VOCAB_SIZE
    running_max = tl.full([BLOCK], -float("inf"), tl.float32)
    running_ids = tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB_SIZE, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(row + ids, ids < VOCAB_SIZE, other=-float("inf")).to(tl.float32)
        is_better = (values > running_max) & (ids != blank_id)
        running_max = tl.where(is_better, values, running_max)
        running_ids = tl.where(is_better, ids, running_ids)
    best = tl.max(running_max)
    tl.store(tokens + index, tl.min(tl.where(running_max == best, running_ids, VOCAB_SIZE - 1)))
    tl.store(blank_margins + index, tl.load(row + blank_id).to(tl.float32) - best)


@triton.jit(do_not_specialize=["blank_id"])
def ctc_collapse_kernel(
    symbols: tl.tensor,
    slot_offsets: tl.tensor,
    draft_offsets: tl.tensor,
    blank_id: int,
    tokens: tl.tensor,
    lengths: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    first_slot, slot_count = _load_span(slot_offsets, tl.program_id(0))
    first_row, capacity = _load_span(draft_offsets, tl.program_id(0))
    length = tl.zeros([], tl.int32)
    for first in range(0, slot_count, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        pointers, mask = symbols + first_slot + indices, indices < slot_count
        symbol = tl.load(pointers, mask, other=-1)
        previous = tl.load(pointers - 1, mask & (indices > 0), other=-1)
        is_token = (symbol >= 0) & (symbol != blank_id) & (symbol != previous)
        rows = length + tl.cumsum(is_token.to(tl.int32), 0)
        tl.store(tokens + first_row + rows, symbol, is_token & (rows < capacity))
        length += tl.sum(is_token.to(tl.int32))
    tl.store(lengths + tl.program_id(0), tl.maximum(tl.minimum(length, capacity - 1), 0))


@triton.jit
def _take_max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit(do_not_specialize=["stride", "boundary_id"])
def ctc_label_drafts_kernel(
    tokens: tl.tensor,
    draft_offsets: tl.tensor,
    lengths: tl.tensor,
    targets: tl.tensor,
    target_offsets: tl.tensor,
    stride: int,
    boundary_id: int,
    keep_labels: tl.tensor,
    next_tokens: tl.tensor,
    scores: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """scores[i, n] is the best score of draft[i:] against the reference's last n tokens."""
    first_row, capacity = _load_span(draft_offsets, tl.program_id(0))
    first_target, length = _load_span(target_offsets, tl.program_id(0))
    if (capacity == 0) | (length >= stride):
        return
    draft_length = tl.minimum(tl.load(lengths + tl.program_id(0)), capacity - 1)
    targets_end = targets + first_target + length
    for step in range(draft_length):
        row = first_row + draft_length - 1 - step
        token, next_scores = tl.load(tokens + row + 1), scores + (row + 1) * stride
        carry = tl.zeros([], tl.int32)
        for first in range(0, length + 1, BLOCK):
            counts = first + tl.arange(0, BLOCK)
            mask = counts <= length
            has_target = mask & (counts > 0)
            pair_score = tl.where(
                tl.load(targets_end - counts, has_target, other=0) == token, _MATCH_SCORE, 1
            )
            paired = (
                tl.load(next_scores + counts - 1, has_target & (step > 0), other=0) + pair_score
            )
            dropped = tl.load(next_scores + counts, mask & (step > 0), other=0)
            best = tl.maximum(tl.maximum(tl.where(has_target, paired, 0), dropped), carry)
            best = tl.associative_scan(best, 0, _take_max)
            tl.store(scores + row * stride + counts, best, mask)
            carry = tl.max(best)
        tl.debug_barrier()

    _store_next_token(next_tokens + first_row, targets_end, length, boundary_id, capacity > 0)
    position, remaining = tl.zeros([], tl.int32), length
    while position < draft_length:
        cell = scores + (first_row + position) * stride + remaining
        has_next_row = position + 1 < draft_length
        target = tl.load(targets_end - remaining, remaining > 0, other=0)
        is_equal = target == tl.load(tokens + first_row + position + 1)
        score = tl.load(cell)
        diagonal = tl.load(cell + stride - 1, has_next_row & (remaining > 0), other=0)
        is_paired = (remaining > 0) & (score == diagonal + tl.where(is_equal, _MATCH_SCORE, 1))
        # Otherwise the draft lacks this reference token.
        advances = (
            is_paired | (remaining == 0) | (score == tl.load(cell + stride, has_next_row, other=0))
        )
        remaining -= tl.where(advances, is_paired.to(tl.int32), 1)
        position += advances.to(tl.int32)
        tl.store(keep_labels + first_row + position, (is_paired & is_equal).to(tl.int32), advances)
        _store_next_token(
            next_tokens + first_row + position, targets_end, remaining, boundary_id, advances
        )


@triton.jit
def _store_next_token(
    pointer: tl.tensor,
    targets_end: tl.tensor,
    remaining: tl.tensor,
    boundary_id: int,
    mask: tl.tensor,
) -> None:
    token = tl.load(targets_end - remaining, remaining > 0, other=0)
    tl.store(pointer, tl.where(remaining > 0, token, boundary_id), mask)


def _get_scan_settings() -> dict[str, int]:
    return {"BLOCK": SCAN_BLOCK} | get_launch_options(max(1, SCAN_BLOCK // 32))


def compute_emissions(
    hidden: Tensor,
    weight: Tensor,
    forced_symbols: Tensor | None,
    slot_offsets: Tensor,
    targets: Tensor,
    target_offsets: Tensor,
    blank_id: int,
    emissions: Tensor,
) -> None:
    ctc_emissions_kernel[(len(slot_offsets) - 1, _EMISSION_PROGRAMS)](
        *(
            hidden,
            weight,
            forced_symbols,
            slot_offsets,
            targets,
            target_offsets,
            blank_id,
            emissions,
        ),
        emissions.shape[1],
        VOCAB_SIZE=len(weight),
        WIDTH=weight.shape[1],
        TILE_SIZE=TILE_SIZE,
        BLOCK_K=16 if hidden.dtype == torch.float32 else 64,  # float32 would spill with more.
        maxnreg=_MAX_REGISTERS["emissions"],
        **get_launch_options(4),
    )


def compute_occupancy(
    emissions: Tensor,
    slot_offsets: Tensor,
    targets: Tensor,
    target_offsets: Tensor,
    *outputs: Tensor,
) -> None:
    (row_count, stride), sentence_count = emissions.shape, len(slot_offsets) - 1
    scores = emissions.new_empty((2 * row_count, stride), dtype=torch.float64)
    totals = scores.new_full((sentence_count,), reference.LOG_ZERO)
    inputs = emissions, slot_offsets, targets, target_offsets, scores, totals
    ctc_path_sums_kernel[(sentence_count, 2)](*inputs, stride, **_get_scan_settings())
    row_indices = torch.arange(row_count, dtype=torch.int32, device=emissions.device)
    row_sentences = torch.searchsorted(slot_offsets, row_indices, right=True, out_int32=True) - 1
    ctc_occupancy_kernel[(row_count,)](
        *inputs,
        row_sentences,
        *outputs,
        sentence_count,
        stride,
        TILE_SIZE=TILE_SIZE,
        **get_launch_options(1),
    )


def compute_gradient(logits: Tensor, occupancy: Tensor, *args: Tensor | int) -> None:
    ctc_gradient_kernel[(len(logits),)](
        logits,
        occupancy,
        *args,
        occupancy.shape[1],
        SCAN_BLOCK=SCAN_BLOCK,
        maxnreg=_MAX_REGISTERS["gradient"],
        **get_vocab_settings(logits.shape[1]),
    )


def find_best_path(emissions: Tensor, slot_offsets: Tensor, *args: Tensor | int) -> None:
    buffers = (torch.empty_like(emissions, dtype=dtype) for dtype in (torch.float64, torch.int8))
    ctc_best_path_kernel[(len(slot_offsets) - 1,)](
        emissions, slot_offsets, *args, *buffers, emissions.shape[1], **_get_scan_settings()
    )


def find_best_symbols(logits: Tensor, *args: Tensor | int) -> None:
    ctc_best_symbols_kernel[(len(logits),)](logits, *args, **get_vocab_settings(logits.shape[1]))


def collapse_symbols(symbols: Tensor, slot_offsets: Tensor, *args: Tensor | int) -> None:
    ctc_collapse_kernel[(len(slot_offsets) - 1,)](
        symbols, slot_offsets, *args, **_get_scan_settings()
    )


def label_drafts(
    tokens: Tensor,
    draft_offsets: Tensor,
    lengths: Tensor,
    targets: Tensor,
    target_offsets: Tensor,
    max_length: int,
    *args: Tensor | int,
) -> None:
    scores = tokens.new_empty((len(tokens), max_length + 1))
    ctc_label_drafts_kernel[(len(lengths),)](
        *(tokens, draft_offsets, lengths, targets, target_offsets, max_length + 1, *args, scores),
        **_get_scan_settings(),
    )
