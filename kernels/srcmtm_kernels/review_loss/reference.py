"""The review loss in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from srcmtm_kernels.arguments import upcast_tensor


def review_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor, draft: Tensor, gold: Tensor
) -> tuple[Tensor, Tensor]:
    logits = upcast_tensor(hidden) @ weight + bias
    keep, is_valid = draft == gold, gold >= 0
    losses = functional.binary_cross_entropy_with_logits(logits, keep.to(logits), reduction="none")
    return (losses * is_valid).sum(), (((logits > 0) == keep) & is_valid).sum().to(logits)


def scale_gradients(
    weight: Tensor, d_logits: Tensor, d_head: Tensor, d_loss: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The gradients of the hidden states and of the head, from those of the unscaled loss."""
    return torch.outer((d_logits * d_loss).to(dtype), weight.to(dtype)), d_head * d_loss
