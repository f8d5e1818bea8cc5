"""The Transformer as an `nn.Module`, for training and for eager inference."""

from functools import cache
from typing import Any

import torch
from torch import nn

from srcmtm.model.config import ModelConfig
from srcmtm.model.module import Module, WeightSpec
from srcmtm.model.transformer import Transformer


class TorchModule(Module, nn.Module):
    __call__ = nn.Module.__call__  # Runs the hooks.

    def __init__(self, definition: Module) -> None:
        nn.Module.__init__(self)
        for name, value in vars(definition).items():
            setattr(self, name, _to_torch(value))


class TorchTransformer(Transformer, TorchModule):
    """Every layer is an `nn.Module` too. The matrices are uninitialized."""

    def __init__(self, config: ModelConfig, vocabulary_size: int, dropout: float = 0.0) -> None:
        TorchModule.__init__(self, Transformer(config, vocabulary_size, dropout))


def _to_torch(value: Any) -> Any:
    match value:
        case WeightSpec(shape, fill):
            return nn.Parameter(torch.empty(shape) if fill is None else torch.full(shape, fill))
        case [Module(), *_]:
            return nn.ModuleList(map(_to_torch, value))
        case Module():
            TorchModule.__init__(layer := _allocate_layer(type(value)), value)
            return layer
    return value


def _allocate_layer(definition: type) -> TorchModule:
    return object.__new__(_derive_torch_class(definition))


@cache
def _derive_torch_class(definition: type[Module]) -> type[TorchModule]:
    def reduce(layer: TorchModule) -> tuple[Any, ...]:
        """Pickle cannot import the derived class by name, so it stores `definition`."""
        return _allocate_layer, (definition,), layer.__getstate__()

    return type(definition.__name__, (definition, TorchModule), {"__reduce__": reduce})
