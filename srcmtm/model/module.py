"""The base class of the model's layers. It needs no torch, so that an export runs without it.

A module only declares its weights. `bind_weights` supplies arrays for tracing, and
torch_transformer.py converts the module to an `nn.Module`.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from srcmtm.common.serialization import to_stored_key


class WeightSpec(NamedTuple):
    shape: tuple[int, ...]
    fill_value: float | None
    """None leaves the weight uninitialized."""


def declare_matrix(row_count: int, column_count: int) -> Any:
    return WeightSpec((row_count, column_count), None)


def declare_vector(size: int, fill_value: float = 0.0) -> Any:
    return WeightSpec((size,), fill_value)


class Module:
    """An attribute may be a declared weight, a module, a list of modules or a plain value."""

    forward: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)


def get_weight_shapes(model: Module) -> dict[str, tuple[int, ...]]:
    """The shapes of the declared weights, by stored key."""
    return {key: getattr(owner, name).shape for key, owner, name in _iter_specs(model)}


def bind_weights(model: Module, stored_weights: Mapping[str, Any]) -> None:
    for key, owner, name in _iter_specs(model):
        setattr(owner, name, stored_weights[key])


def _iter_specs(node: Module | list[Any], prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yields the stored key, the owning module and the attribute name of each `WeightSpec`."""
    for name, value in enumerate(node) if isinstance(node, list) else vars(node).items():
        if isinstance(value, Module | list):
            yield from _iter_specs(value, f"{prefix}{name}.")
        elif isinstance(value, WeightSpec):
            yield to_stored_key(f"{prefix}{name}"), node, str(name)
