"""A linear layer for decoding a few rows on a GPU, where each launch costs more than its work.

One kernel runs the preceding add_norm, the matmul, the bias and the activation.
"""

from typing import Any, NamedTuple

lazy import torch

from srcmtm_kernels.backend import (
    AMPERE,
    get_compute_capability,
    is_fusion_disabled,
    is_gpu,
    select_backend,
)
lazy from srcmtm_kernels.deferred import defer_launch, materialize_tensor, take_launch

type Tensor = torch.Tensor  # An alias, so that annotating a field does not import torch.
MAX_ROWS, MAX_NORM_WIDTH = 256, 1024


class NormArgs(NamedTuple):
    """The arguments of add_norm's `forward` kernel."""

    branch: Tensor
    bias: Tensor | None
    residual: Tensor | None
    norm_weight: Tensor
    norm_bias: Tensor | None
    keys: None
    site: int
    rate: float
    epsilon: float
    total: Tensor
    normed: Tensor


class LinearArgs(NamedTuple):
    """out = activation(x @ weight.T + bias). `x` is the output of `norm`, if that is not None."""

    x: Tensor
    norm: NormArgs | None
    weight: Tensor
    bias: Tensor | None
    activation: str
    out: Tensor


def is_small_batch(x: Tensor) -> bool:
    """float32 is left to cuBLAS, since it cannot use tensor cores."""
    return (
        is_gpu(x)
        and torch.is_inference_mode_enabled()
        and x.dtype in (torch.bfloat16, torch.float16)
        and len(x.shape) == 2
        and 0 < len(x) <= MAX_ROWS
        and get_compute_capability(x) >= AMPERE
        and not is_fusion_disabled("small")
        and select_backend("small_linear", x)[0] == "gpu"
    )


def defer_add_norm(kernel: Any, inputs: list[Any], epsilon: float) -> tuple[Tensor, Tensor]:
    """`inputs` are the five tensors of `add_norm`, and `kernel` is its `forward` kernel."""
    outputs = torch.empty_like(inputs[0]), torch.empty_like(inputs[0])
    args = NormArgs._make([*inputs, None, 0, 0.0, epsilon, *outputs])
    total, normed = defer_launch(kernel, args, *outputs)
    return total, normed


def small_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none"
) -> Tensor:
    """The launch is deferred too, since cross-attention can compute its own queries."""
    if weight.shape[1:] != x.shape[1:] or (weight.dtype, weight.device) != (x.dtype, x.device):
        raise ValueError(f"weight must be {x.dtype} with {x.shape[1]} columns on {x.device}")
    out = weight.new_empty((len(x), len(weight)))
    args = LinearArgs(x, None, weight.contiguous(), bias, activation, out)
    return defer_launch(_launch_linear, args, out)[0]


def take_linear(out: Tensor) -> tuple[Tensor, LinearArgs | None]:
    """As `take_launch`, for a deferred `small_linear` that is square and has no activation."""
    out, args = take_launch(out, LinearArgs)
    if args and (args.activation != "none" or args.x.shape != out.shape):
        _launch_linear(*args)
        return out, None
    return out, args and _fuse_norm(args)


def _fuse_norm(args: LinearArgs) -> LinearArgs:
    """Takes over the launch that computes `args.x`, if that is a deferred add_norm."""
    if args.x.shape[1] > MAX_NORM_WIDTH:
        return args._replace(x=materialize_tensor(args.x).contiguous())
    x, norm = take_launch(args.x, NormArgs)
    return args._replace(x=x.contiguous(), norm=norm)


def _launch_linear(*args: Any) -> None:
    kernels = select_backend("small_linear", args[-1])[1]
    kernels.small_linear(*_fuse_norm(LinearArgs(*args)))
