"""The trainable parameters of a custom objective."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from srcmtm.common.errors import SrcmtmError

PREFIX = "objective."
"""Of the parameters' names in a checkpoint."""


def find_parameters(
    objective: object, model: nn.Module, device: torch.device
) -> dict[str, nn.Parameter]:
    """Returns those in the attributes of `objective`, and moves their modules to `device`."""
    seen, parameters = set(map(id, model.parameters())), {}
    for name, value in _iter_leaves(vars(type(objective)) | vars(objective), PREFIX):
        is_module = isinstance(value, nn.Module)
        for key, tensor in value.named_parameters(name) if is_module else [(name, value)]:
            if id(tensor) in seen or not (tensor.requires_grad and tensor.is_leaf):
                continue
            if tensor.dtype != torch.float32 or not isinstance(tensor, nn.Parameter):
                raise SrcmtmError(
                    f"{key} requires a gradient, so it must be a float32 nn.Parameter"
                )
            seen.add(id(tensor))
            parameters[key] = tensor
            if is_module:
                value.to(device)  # For its buffers.
    return parameters


def _iter_leaves(values: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, nn.Module | Tensor):
            yield f"{prefix}{key}", value
        elif isinstance(value, dict | list | tuple):
            children = value if isinstance(value, dict) else dict(enumerate(value))
            yield from _iter_leaves(children, f"{prefix}{key}.")
