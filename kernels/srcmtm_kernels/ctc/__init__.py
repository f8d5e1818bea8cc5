"""The draft's slots in training: their CTC loss, their best alignment, and the draft's labels."""

from typing import Any

import torch
from torch import Tensor

from srcmtm_kernels.arguments import check_tensor, make_contiguous
from srcmtm_kernels.backend import CPU_VECTOR_WIDTH, select_backend
from srcmtm_kernels.ctc import reference
from srcmtm_kernels.ctc.structures import (
    IGNORED,
    DraftLabels,
    PackedDrafts,
    PackedReferences,
    SlotPredictions,
)
from srcmtm_kernels.head_chunks import (
    DECODING_CHUNK_ROWS,
    TRAINING_CHUNK_ROWS,
    compute_head_gradients,
    iter_row_chunks,
    scale_head_gradients,
)


def ctc_loss(
    hidden: Tensor,
    weight: Tensor,
    slot_offsets: Tensor,
    references: PackedReferences,
    blank_id: int,
    forced_symbols: Tensor | None = None,
) -> Tensor:
    """The CTC loss of the logits hidden @ weight.T, summed over the sentences.

    Where `forced_symbols` is not negative, only alignments with that symbol in that slot count.
    Padding rows, and sentences that have no alignment, add no loss and no gradient.
    """
    check_tensor("forced_symbols", forced_symbols, hidden.shape[:1], torch.int32, hidden)
    inputs = hidden, weight, slot_offsets, references, blank_id
    backend, kernels = _select_head_backend(*inputs)
    if kernels is None:
        return reference.ctc_loss(*inputs, forced_symbols)
    return _CtcLossFunction.apply(*inputs, forced_symbols, TRAINING_CHUNK_ROWS[backend], kernels)


@torch.no_grad()
def predict_slots(
    hidden: Tensor,
    weight: Tensor,
    slot_offsets: Tensor,
    references: PackedReferences,
    blank_id: int,
) -> SlotPredictions:
    """Each reference's most probable alignment to its slots, and each slot's best symbol."""
    inputs = hidden, weight, slot_offsets, references, blank_id
    backend, kernels = _select_head_backend(*inputs)
    if kernels is None:
        return reference.predict_slots(*inputs)
    emissions, targets = _compute_emissions(*inputs, None, kernels)
    aligned = slot_offsets.new_full((len(hidden),), IGNORED)
    kernels.find_best_path(emissions, *targets, blank_id, aligned)
    tokens, margins = torch.empty_like(aligned), emissions.new_empty(len(hidden))
    for rows in iter_row_chunks(len(hidden), DECODING_CHUNK_ROWS[backend]):
        kernels.find_best_symbols(hidden[rows] @ weight.T, blank_id, tokens[rows], margins[rows])
    return SlotPredictions(aligned, tokens, margins, blank_id)


def collapse_symbols(
    symbols: Tensor,
    slot_offsets: Tensor,
    draft_offsets: Tensor,
    row_count: int,
    blank_id: int,
    boundary_id: int,
) -> PackedDrafts:
    """Merges repeats, drops blanks and negative symbols, and truncates each draft to its capacity.

    The result has `row_count` tokens. Those after the last of `draft_offsets` are boundaries.
    """
    _check_int_vector("symbols", symbols, symbols)
    count = _count_sentences(symbols, slot_offsets=slot_offsets, draft_offsets=draft_offsets)
    inputs, kernels = (symbols, slot_offsets, draft_offsets), _select_integer_kernels(symbols)
    if kernels is None:
        return reference.collapse_symbols(*inputs, row_count, blank_id, boundary_id)
    tokens, lengths = symbols.new_full((row_count,), boundary_id), symbols.new_empty(count)
    kernels.collapse_symbols(*map(make_contiguous, inputs), blank_id, tokens, lengths)
    return PackedDrafts(tokens, draft_offsets, lengths)


def label_drafts(
    drafts: PackedDrafts, references: PackedReferences, boundary_id: int
) -> DraftLabels:
    """Aligns each draft to its reference by the longest common subsequence with the fewest edits.

    Between two matches, draft tokens substitute for reference tokens from the left. So the next
    token after a substitution is the one after the substituted reference token.
    """
    tokens = drafts.tokens
    _check_int_vector("drafts.tokens", tokens, tokens)
    _check_int_vector("references.tokens", references.tokens, tokens)
    count = _count_sentences(
        tokens, draft_offsets=drafts.offsets, reference_offsets=references.offsets
    )
    check_tensor("drafts.lengths", drafts.lengths, (count,), torch.int32, tokens)
    kernels = _select_integer_kernels(tokens)
    if kernels is None:
        return reference.label_drafts(drafts, references, boundary_id)
    labels = DraftLabels(*(tokens.new_full(tokens.shape, IGNORED) for _ in range(2)))
    inputs = map(make_contiguous, (*drafts, references.tokens, references.offsets))
    kernels.label_drafts(*inputs, references.max_length, boundary_id, *labels)
    return labels


def _check_int_vector(name: str, vector: Tensor, like: Tensor) -> None:
    check_tensor(name, vector, (vector.numel(),), torch.int32, like)


def _count_sentences(like: Tensor, **offsets: Tensor) -> int:
    """Raises ValueError unless all `offsets` have the same length."""
    count = max(1, *(tensor.numel() for tensor in offsets.values()))
    for name, tensor in offsets.items():
        check_tensor(name, tensor, (count,), torch.int32, like)
    return count - 1


def _select_head_backend(
    hidden: Tensor,
    weight: Tensor,
    slot_offsets: Tensor,
    references: PackedReferences,
    blank_id: int,
) -> tuple[str, Any]:
    check_tensor("weight", weight, (len(weight), *hidden.shape[1:]), hidden.dtype, hidden)
    _check_int_vector("references.tokens", references.tokens, hidden)
    _count_sentences(hidden, slot_offsets=slot_offsets, reference_offsets=references.offsets)
    if not 0 <= blank_id < len(weight):
        raise ValueError(f"blank_id {blank_id} is outside the vocabulary of size {len(weight)}")
    fits_cpu = not any(size % CPU_VECTOR_WIDTH for size in weight.shape)
    return select_backend("ctc", hidden, fits_cpu=fits_cpu)


def _select_integer_kernels(like: Tensor) -> Any:
    """`select_backend` needs a floating-point tensor, and these ops have none."""
    return select_backend("ctc", like.new_empty(0, dtype=torch.float32))[1]


def _compute_emissions(
    hidden: Tensor,
    weight: Tensor,
    slot_offsets: Tensor,
    references: PackedReferences,
    blank_id: int,
    forced_symbols: Tensor | None,
    kernels: Any,
) -> tuple[Tensor, list[Tensor]]:
    """Each slot's logits for its reference's tokens and the blank; and the kernels' indices."""
    targets = [x.contiguous() for x in (slot_offsets, references.tokens, references.offsets)]
    emissions = hidden.new_empty((len(hidden), references.max_length + 1), dtype=torch.float32)
    inputs = map(make_contiguous, (hidden, weight, forced_symbols))
    kernels.compute_emissions(*inputs, *targets, blank_id, emissions)
    return emissions, targets


class _CtcLossFunction(torch.autograd.Function):
    """A logit's gradient is its probability minus its occupancy: its posterior over alignments.

    Every alignment visits each slot once, so the softmax normalizer cancels in the occupancy. The
    forward-backward algorithm therefore runs first, on the few logits that it needs. The full
    logits are then computed once, in chunks that may split sentences.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        slot_offsets: Tensor,
        references: PackedReferences,
        blank_id: int,
        forced_symbols: Tensor | None,
        chunk_rows: int,
        kernels: Any,
    ) -> Tensor:
        emissions, targets = _compute_emissions(
            hidden, weight, slot_offsets, references, blank_id, forced_symbols, kernels
        )
        occupancy, losses = torch.empty_like(emissions), emissions.new_zeros(len(hidden))
        sentence_ids = slot_offsets.new_full((len(hidden),), IGNORED)
        # For each slot of a sentence that has an alignment, this writes the sentence's index, and
        # -log(sum over alignments) / slot count as the loss.
        kernels.compute_occupancy(emissions, *targets, occupancy, sentence_ids, losses)

        def differentiate(logits: Tensor, rows: slice) -> None:
            # This also adds each slot's log-normalizer to its loss.
            kernels.compute_gradient(
                logits, occupancy[rows], sentence_ids[rows], *targets[1:], blank_id, losses[rows]
            )

        gradients = compute_head_gradients(hidden, weight, chunk_rows, differentiate)
        ctx.save_for_backward(*gradients, weight)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return *scale_head_gradients(ctx.saved_tensors, d_loss), *[None] * 6
