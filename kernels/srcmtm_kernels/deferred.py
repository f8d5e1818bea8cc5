"""Postpones a kernel's launch, so that the next op can fuse it. The model needs no change for that.

The outputs are `DeferredTensor`s. An op that can run the launch inside its own kernel calls
`take_launch`. Any other use of an output runs the launch first.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map


class DeferredTensor(Tensor):
    plain: Tensor
    pending: list[tuple[Callable[..., None], Any]]
    """The kernel and its arguments, until they are launched. All its outputs share the list."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(materialize_tensor, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __len__(self) -> int:
        return len(self.plain)


for _name in ("shape", "dtype", "device", "is_cuda"):  # Validation must not cause the launch.
    setattr(DeferredTensor, _name, property(attrgetter(f"plain.{_name}")))


def defer_launch(kernel: Callable[..., None], args: Any, *outputs: Tensor) -> list[Tensor]:
    """Returns the `outputs` of `kernel(*args)`. `args` is a named tuple."""
    pending, results = [(kernel, args)], list[Tensor]()
    for output in outputs:
        result = Tensor._make_subclass(DeferredTensor, output)
        result.plain, result.pending = output, pending
        results.append(result)
    return results


def materialize_tensor(value: Any) -> Any:
    if not isinstance(value, DeferredTensor):
        return value
    if value.pending:
        kernel, args = value.pending.pop()
        kernel(*args)
    return value.plain


def take_launch[Args](tensor: Tensor, args_type: type[Args]) -> tuple[Tensor, Args | None]:
    """Returns `tensor` as a plain tensor, and the arguments with which the caller must compute it.

    They are None unless a launch of `args_type` is pending, with `tensor` as its last argument.
    """
    if isinstance(tensor, DeferredTensor) and tensor.pending:
        _, args = tensor.pending[0]
        if args[-1] is tensor.plain and isinstance(args, args_type):
            tensor.pending.clear()
            return tensor.plain, args
    return materialize_tensor(tensor), None
