"""token_loss in plain PyTorch."""

from torch import Tensor
from torch.nn import functional

from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.rng import to_uniform


def token_loss(
    hidden: Tensor,
    weight: Tensor,
    gold: Tensor,
    smoothing: float,
    keys: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    logits, labels = upcast_tensor(hidden @ weight.T), gold.long().clamp(min=-1)
    if bias is not None:
        logits = logits + bias.detach()
    loss = functional.cross_entropy(
        logits, labels, ignore_index=-1, reduction="sum", label_smoothing=smoothing
    )
    if keys is None:
        return loss, logits.argmax(1).int()
    is_below_sample = logits.detach().softmax(1).cumsum(1) <= to_uniform(keys)[:, None]
    return loss, is_below_sample.sum(1).clamp(max=len(weight) - 1).int()
