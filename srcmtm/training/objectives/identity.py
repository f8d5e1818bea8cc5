"""Serializing an objective's parameters, so that a run resumes only with equal values."""

import hashlib
from collections.abc import Mapping, Set
from functools import partial
from inspect import getclosurevars, signature
from numbers import Real
from types import FunctionType
from typing import Any

import numpy as np
from torch import Tensor, nn

_SCALAR_TYPES = (bool, str, type(None))


def describe_value(value: Any) -> str:
    """Returns text that is equal in every process: it has no memory address and no set order."""
    if isinstance(value, _SCALAR_TYPES):
        return repr(value)
    if isinstance(value, Real):
        return repr(float(value)).removesuffix(".0")
    if isinstance(value, nn.Parameter) and value.requires_grad:  # The checkpoint has its values.
        return f"parameter {[*value.shape]}"
    if isinstance(value, Tensor):
        return describe_value(value.detach().cpu().double().numpy())
    if isinstance(value, np.ndarray | np.generic):
        if value.size == 1 or value.dtype == object:
            return describe_value(value.tolist())
        return f"array {hashlib.sha256(value.tobytes()).hexdigest()[:12]}"
    if isinstance(value, Mapping):
        names = {key: key if isinstance(key, str) else describe_value(key) for key in value}
        return f"({', '.join(sorted(f'{names[k]}={describe_value(value[k])}' for k in value))})"
    if isinstance(value, Set):
        return f"{{{', '.join(sorted(map(describe_value, value)))}}}"
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(map(describe_value, value))}]"
    if isinstance(value, partial):
        return describe_value(value.func) + describe_value([value.args, value.keywords])
    if isinstance(value, FunctionType):
        defaults = {name: p.default for name, p in signature(value).parameters.items()}
        variables = _filter_scalars({**getclosurevars(value).nonlocals, **defaults})
        return value.__qualname__ + describe_value(variables)
    if name := getattr(value, "__qualname__", None):  # A class, a method or a built-in function.
        return str(name)
    attributes = _filter_scalars(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        attributes |= value.state_dict(keep_vars=True)
    return type(value).__qualname__ + describe_value(attributes)


def _filter_scalars(fields: Mapping[Any, Any]) -> dict[Any, Any]:
    """Does not recurse: a field such as a logger references most of the program."""
    return {k: value for k, value in fields.items() if isinstance(value, (*_SCALAR_TYPES, Real))}
