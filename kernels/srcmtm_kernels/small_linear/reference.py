"""small_linear in plain PyTorch."""

from torch import Tensor

from srcmtm_kernels.add_norm.reference import add_norm
from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.feed_forward.reference import ACTIVATIONS
from srcmtm_kernels.small_linear import NormArgs


def small_linear(
    x: Tensor,
    norm: NormArgs | None,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    out: Tensor,
) -> None:
    if norm:
        norm.total[:], norm.normed[:] = add_norm(*norm[:5], epsilon=norm.epsilon)
    product = upcast_tensor(x) @ upcast_tensor(weight).T + (0 if bias is None else bias)
    out[:] = product if activation == "none" else ACTIVATIONS[activation](product)
