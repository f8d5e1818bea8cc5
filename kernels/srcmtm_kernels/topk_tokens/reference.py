"""topk_tokens in plain PyTorch."""

import torch
from torch import Tensor

from srcmtm_kernels.arguments import upcast_tensor


def compute_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """In float32: the rounding error of 16-bit logits exceeds a search's margins."""
    if hidden.is_cuda and hidden.dtype != torch.float32:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    return hidden.float() @ weight.float().T


def topk_tokens(
    hidden: Tensor, weight: Tensor, bias: Tensor, k: int, scored_tokens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    log_probs = (upcast_tensor(hidden) @ upcast_tensor(weight).T + bias).log_softmax(1).float()
    top_log_probs, tokens = log_probs.topk(k) if k > 1 else log_probs.max(1, keepdim=True)
    if scored_tokens is None:
        return tokens.int(), top_log_probs, None
    return tokens.int(), top_log_probs, log_probs.gather(1, scored_tokens.long()[:, None])[:, 0]
