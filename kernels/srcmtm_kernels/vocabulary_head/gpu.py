"""Softmax over the vocabulary in Triton, one program per row of logits."""

import triton
import triton.language as tl
from torch import Tensor

from srcmtm_kernels.gpu_rng import to_uniform
from srcmtm_kernels.gpu_rows import get_vocab_settings


@triton.jit
def _reduce_logits(
    row: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """In one read: the maximum, its first index, the sum of exp(logit - maximum), and the sum."""
    # Finite, so that a block of -inf logits gives 0 and not NaN.
    running_max = tl.full([], -1e30, tl.float32)
    argmax = tl.zeros([], tl.int32)
    total = tl.zeros([BLOCK], tl.float32)
    sums = tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB_SIZE, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(row + ids, ids < VOCAB_SIZE, other=0.0).to(tl.float32)
        sums += values
        values = tl.where(ids < VOCAB_SIZE, values, -float("inf"))
        block_max, block_argmax = tl.max(values, 0, return_indices=True)
        argmax = tl.where(
            block_max > running_max, tl.minimum(first + block_argmax, VOCAB_SIZE - 1), argmax
        )
        new_max = tl.maximum(running_max, block_max)
        total = total * tl.exp(running_max - new_max) + tl.exp(values - new_max)
        running_max = new_max
    return running_max, argmax, tl.sum(total), tl.sum(sums)


@triton.jit
def cross_entropy_kernel(
    logits: tl.tensor,
    gold: tl.tensor,
    keys: tl.tensor,
    smoothing: float,
    losses: tl.tensor,
    draft: tl.tensor,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, target = logits + index.to(tl.int64) * VOCAB_SIZE, tl.load(gold + index)
    is_valid = (target >= 0) & (target < VOCAB_SIZE)
    gold_logit = tl.load(row + target, is_valid, other=0.0).to(tl.float32)
    max_logit, token, total, logit_sum = _reduce_logits(row, VOCAB_SIZE, BLOCK)
    target_logit = (1.0 - smoothing) * gold_logit + smoothing * logit_sum / VOCAB_SIZE
    tl.store(losses + index, tl.where(is_valid, max_logit - target_logit + tl.log(total), 0.0))
    tl.debug_barrier()  # Every thread has read the gold logit before any overwrites it.

    if keys is not None:
        mass = to_uniform(tl.load(keys + index))
        token = tl.zeros([], tl.int32)
    # The row is still in the L2 cache.
    for first in range(0, VOCAB_SIZE, BLOCK):
        ids = first + tl.arange(0, BLOCK)
        values = tl.load(row + ids, ids < VOCAB_SIZE, other=-float("inf")).to(tl.float32)
        probabilities = tl.exp(values - max_logit) * (1.0 / total)
        if keys is not None:
            token += tl.sum((tl.cumsum(probabilities, 0) <= mass).to(tl.int32))
            mass -= tl.sum(probabilities)
        target_probs = tl.where(ids == target, 1.0 - smoothing, 0.0) + smoothing / VOCAB_SIZE
        tl.store(row + ids, tl.where(is_valid, probabilities - target_probs, 0.0), ids < VOCAB_SIZE)
    tl.store(draft + index, tl.minimum(token, VOCAB_SIZE - 1))


def cross_entropy(logits: Tensor, *args: Tensor | float | None) -> None:
    cross_entropy_kernel[(len(logits),)](logits, *args, **get_vocab_settings(logits.shape[1]))
