"""Trees of nested tuples and named tuples. Any other value, including None, is a leaf."""

from collections.abc import Callable, Iterable
from typing import Any

from srcmtm_kernels.tracer import flatten_tree

__all__ = ["flatten_tree", "map_tree", "unflatten_tree"]


def map_tree(function: Callable[[Any], Any], tree: Any, leaf_type: type = object) -> Any:
    """Applies `function` to the leaves of `leaf_type`, and keeps the other leaves."""
    if isinstance(tree, tuple):
        children = [map_tree(function, child, leaf_type) for child in tree]
        return getattr(type(tree), "_make", tuple)(children)
    return function(tree) if isinstance(tree, leaf_type) else tree


def unflatten_tree(template: Any, leaves: Iterable[Any]) -> Any:
    """The inverse of `flatten_tree`: the structure of `template`, filled with `leaves`."""
    remaining = iter(leaves)
    return map_tree(lambda _: next(remaining), template)
