"""The feed-forward block in plain PyTorch."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from srcmtm_kernels.arguments import upcast_tensor

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "swish": functional.silu,
}


def feed_forward(
    x: Tensor, up_projection: Tensor, bias: Tensor, down_projection: Tensor, activation: str
) -> Tensor:
    activated = ACTIVATIONS[activation](x @ up_projection.T + bias)
    return activated.to(x.dtype) @ down_projection.T


def linear_relu_forward(
    x: Tensor, weight: Tensor, bias: Tensor, saves_mask: bool
) -> tuple[Tensor, Tensor | None]:
    """The activations, and the ReLU mask in a format that is private to each backend."""
    activated = functional.relu(upcast_tensor(x) @ upcast_tensor(weight).T + bias).to(x.dtype)
    return activated, activated > 0 if saves_mask else None


def linear_relu_backward(
    d_out: Tensor, down_projection: Tensor, relu_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradient of the ReLU's input, and its partial column sums."""
    d_inner = (upcast_tensor(d_out) @ upcast_tensor(down_projection)) * relu_mask
    return d_inner.to(d_out.dtype), d_inner.sum(0, keepdim=True)
