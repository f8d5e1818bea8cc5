"""Dual-mask attention, forward and backward, against each PyTorch implementation."""

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
lazy from torch.nn.attention.varlen import varlen_attn

from benchmarks.ops import (
    HEADS,
    LENGTHS,
    ROWS,
    WIDTH,
    make_forward_backward,
    make_leaf,
    make_workload,
)
from benchmarks.workload import DEVICE, ON_GPU
from srcmtm.model.packing import to_int32_tensor
from srcmtm_kernels.attention import attention
from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.offsets import compute_offsets

CAUSAL = np.arange(len(LENGTHS)) >= len(LENGTHS) // 2
LAYOUT = Layout.from_lengths(LENGTHS, LENGTHS, CAUSAL).to(DEVICE)
MATRICES_MOVED = 12
"""Forward: three in and one out. Backward: those four and a gradient in, and three out."""


def make_padded_workload(attend):
    """The input is already padded, in four buckets by length."""
    inputs, masks = [], []
    for bucket in np.array_split(np.argsort(LENGTHS), 4):
        positions = np.arange(LENGTHS[bucket].max())
        future = (positions > positions[:, None]) & CAUSAL[bucket, None, None]
        invisible = future | (positions >= LENGTHS[bucket, None, None])
        masks.append(torch.from_numpy(~invisible[:, None]).to(DEVICE))
        inputs += [make_leaf(len(bucket), HEADS, len(positions), WIDTH // HEADS) for _ in "qkv"]

    def run(*tensors):
        return [attend(*tensors[3 * n : 3 * n + 3], mask) for n, mask in enumerate(masks)]

    return make_forward_backward(run, *inputs)


def attend_with_matmul(q, k, v, visible):
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v


def make_flash_workload():
    """Two launches, since a call takes one mask."""
    halves = [LENGTHS[~CAUSAL], LENGTHS[CAUSAL]]
    inputs = [make_leaf(half.sum(), HEADS, WIDTH // HEADS) for half in halves for _ in "qkv"]
    offsets = [to_int32_tensor(compute_offsets(half), DEVICE) for half in halves]
    max_length = int(LENGTHS.max())

    def run(*tensors):
        return [
            varlen_attn(
                *tensors[3 * n : 3 * n + 3],
                bounds,
                bounds,
                max_length,
                max_length,
                window_size=(-1, n - 1),
            )
            for n, bounds in enumerate(offsets)
        ]

    return make_forward_backward(run, *inputs)


def make_flex_workloads():
    """On a CPU FlexAttention has no backward, so there it is only checked."""
    start, end = (column.contiguous() for column in LAYOUT.spans.unbind(1))

    def is_visible(batch, head, query, key):
        return (start[query] <= key) & (key < end[query])

    mask = torch.compile(create_block_mask)(is_visible, None, None, ROWS, ROWS, device=DEVICE)
    attend, packed = torch.compile(flex_attention), make_leaf(ROWS, 3 * WIDTH).detach()
    inputs = [
        chunk.view(1, ROWS, HEADS, -1).transpose(1, 2).contiguous() for chunk in packed.chunk(3, 1)
    ]
    expected = attend(*inputs, block_mask=mask)[0].transpose(0, 1).flatten(1)
    torch.testing.assert_close(
        expected, attention(packed, None, LAYOUT, HEADS), atol=0.05, rtol=0.05
    )
    if not ON_GPU:
        return {}
    inputs = [tensor.requires_grad_() for tensor in inputs]
    return {
        "FlexAttention": make_forward_backward(
            lambda *tensors: [attend(*tensors, block_mask=mask)], *inputs
        )
    }


def test_attention_against_pytorch(compare_rates, record_metric, use_compile):
    run_srcmtm = make_forward_backward(
        lambda packed: [attention(packed, None, LAYOUT, HEADS)], make_leaf(ROWS, 3 * WIDTH)
    )
    source, copy = (make_leaf(ROWS, MATRICES_MOVED // 2 * WIDTH).detach() for _ in range(2))
    peers = {
        "padded SDPA": make_padded_workload(functional.scaled_dot_product_attention),
        "padded products": make_padded_workload(attend_with_matmul),
        "_copy": make_workload(lambda: copy.copy_(source)),
        **({"packed flash attention": make_flash_workload()} if ON_GPU else {}),
        **(make_flex_workloads() if use_compile else {}),
    }
    rates = compare_rates("rows", run_srcmtm, peers)
    record_metric("percent of copy bandwidth", 100 * rates["srcmtm"] / rates["_copy"])
