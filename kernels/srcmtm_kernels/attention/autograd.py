"""Connects the attention kernels to autograd."""

from itertools import accumulate, pairwise, starmap
from typing import Any

import torch
from torch import Tensor

from srcmtm_kernels.attention.layout import Layout, split_qkv
from srcmtm_kernels.gradients import get_grad_buffer


class AttentionFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layouts: list[Layout],
        head_count: int,
        position_bias: Tensor | None,
        backend: str,
        kernels: Any,
        query: Tensor,
        *key_values: Tensor | None,
    ) -> Tensor:
        out = query.new_empty(split_qkv(query, key_values[0])[0].shape)
        offsets = accumulate((len(layout.spans) for layout in layouts), initial=0)
        # The GPU kernels use tiles, and their backward also needs `out` and the log-sum-exps.
        kernel_layouts = [layout if backend == "gpu" else layout.sentences for layout in layouts]
        ctx.batches = list(zip(starmap(slice, pairwise(offsets)), kernel_layouts, strict=True))
        ctx.options = {} if position_bias is None else {"position_bias": position_bias.detach()}
        ctx.log_sums = [
            kernels.forward(
                *split_qkv(query[rows], key_value), layout, head_count, out[rows], **ctx.options
            )
            for (rows, layout), key_value in zip(ctx.batches, key_values, strict=True)
        ]
        ctx.save_for_backward(query, None if ctx.log_sums[0] is None else out, *key_values)
        ctx.head_count, ctx.kernels = head_count, kernels
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        query, out, *key_values = ctx.saved_tensors
        d_out, d_query, d_key_values = d_out.contiguous(), query.new_empty(query.shape), []
        for (rows, layout), key_value, log_sums in zip(
            ctx.batches, key_values, ctx.log_sums, strict=True
        ):
            gpu_args, grad, d_key_value = [], None, None
            if out is not None:
                grad = None if key_value is None else get_grad_buffer(key_value, query.dtype)
                gpu_args = [out[rows], log_sums, grad is not None]
            if key_value is not None and grad is None:
                d_key_value = key_value.new_empty(key_value.shape)
            qkv = split_qkv(query[rows], key_value)
            d_qkv = split_qkv(d_query[rows], d_key_value if grad is None else grad)
            ctx.kernels.backward(
                *qkv, layout, ctx.head_count, d_out[rows], *d_qkv, *gpu_args, **ctx.options
            )
            d_key_values.append(d_key_value)
        return None, None, None, None, None, d_query, *d_key_values
