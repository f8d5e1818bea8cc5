"""Accumulation into a leaf's `.grad` inside a kernel, which saves autograd's separate addition.

A leaf opts in with `grad_dtype = None`. Its hooks then do not run, and `torch.autograd.grad`
cannot return its gradient.
"""

lazy import torch
lazy from torch import Tensor


def get_grad_buffer(leaf: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
    """`leaf.grad`, if a kernel may add to it and it has `dtype`; otherwise None."""
    if not (leaf.is_leaf and leaf.requires_grad and leaf.grad_dtype is None):
        return None
    grad = leaf.grad
    if grad is None or not grad.is_contiguous() or dtype not in (None, grad.dtype):
        return None
    return grad
