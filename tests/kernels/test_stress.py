"""Races and index overflows, which need many repeats or a large tensor. Reduced without a GPU."""

import numpy as np
import pytest
import torch

from srcmtm_kernels.add_norm import add_norm
from srcmtm_kernels.attention import attention
from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.feed_forward import feed_forward
from srcmtm_kernels.review_loss import review_loss
from srcmtm_kernels.rng import Dropout
from srcmtm_kernels.vocabulary_head import token_loss
from tests.support.backends import randint

WIDTH = 64


def run_every_op(packed, lengths, first_row=0):
    """The rows' output, the losses, and the gradients of the input and of each weight."""
    generator, device = torch.Generator().manual_seed(0), packed.device
    matrices = [
        (torch.randn(shape, generator=generator) / 8).to(packed)
        for shape in ((256, WIDTH), (WIDTH, 256), (32, WIDTH))
    ]
    vectors = [
        torch.randn(size, generator=generator).to(device) for size in (WIDTH, WIDTH, 256, WIDTH, 1)
    ]
    leaves = [tensor.detach().requires_grad_() for tensor in (packed, *matrices, *vectors)]
    (
        packed,
        up_projection,
        down_projection,
        token_embedding,
        norm_weight,
        norm_bias,
        bias,
        head,
        head_bias,
    ) = leaves
    keys = torch.arange(first_row, first_row + len(packed), dtype=torch.int32, device=device)
    attended = attention(
        packed, None, Layout.from_lengths(lengths, lengths, lengths % 2 == 1).to(device), 2
    )
    _, normed = add_norm(attended, None, None, norm_weight, norm_bias, Dropout(0.1, keys, 0))
    out = feed_forward(normed, up_projection, bias, down_projection, "gelu")
    loss, draft = token_loss(out, token_embedding, keys % 32, 0.1)
    loss = loss + review_loss(out, head, head_bias, draft, keys % 32)[0]
    return out.detach(), *torch.autograd.grad(loss, leaves), loss.detach()


def test_repeated_runs_are_bitwise_equal(target):
    repeats, sentences = (200, 500) if target.device == "cuda" else (2, 2)
    lengths = randint(90, sentences).numpy().astype(np.int64) + 1
    packed = torch.randn(lengths.sum(), 3 * WIDTH).to(target.device, target.dtype)
    first = run_every_op(packed, lengths)
    for _ in range(repeats - 1):
        assert all(
            torch.equal(*pair) for pair in zip(run_every_op(packed, lengths), first, strict=True)
        )


@pytest.mark.real_gpu
def test_rows_beyond_2_to_the_31_elements_are_correct(no_fallback):
    if torch.cuda.mem_get_info()[0] < 50e9:
        pytest.skip("needs 50 GB of GPU memory")
    lengths = np.full(2**31 // (3 * WIDTH * 31) + 100, 31)
    packed = torch.randn(lengths.sum(), 3 * WIDTH, device="cuda", dtype=torch.bfloat16)
    last = len(packed) - 50 * 31
    full_batch = run_every_op(packed, lengths)
    last_rows = run_every_op(packed[last:], lengths[:50], last)
    for actual, expected in zip(full_batch[:2], last_rows[:2], strict=True):
        assert (actual[last:] - expected).float().norm() < 0.05 * expected.float().norm()
