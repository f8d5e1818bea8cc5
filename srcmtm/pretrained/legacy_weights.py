"""Reads the format of `torch.save` before PyTorch 1.6, the time of the first OPUS-MT models.

PyTorch's weights-only loader does not read it. This reader calls nothing that a file names.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, override

import torch

_DTYPES = {"FloatStorage": torch.float32, "HalfStorage": torch.float16}


class _DataUnpickler(pickle.Unpickler):
    """A storage becomes its (dtype, key), and a tensor the tuple of its constructor's arguments."""

    @override
    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: arguments
            case "torch", _ if name in _DTYPES:
                return _DTYPES[name]
        raise pickle.UnpicklingError(f"its weights refer to {module}.{name}, which is not a tensor")

    @override
    def persistent_load(self, pid: Any) -> Any:
        return pid[1:3]


def read_legacy_tensors(path: Path) -> dict[str, torch.Tensor]:
    """The file has five pickles, and then each storage's element count and bytes."""
    with path.open("rb") as file:
        *_, specs, keys = [_DataUnpickler(file).load() for _ in range(5)]
        dtypes, storages = {key: dtype for (dtype, key), *_ in specs.values()}, {}
        for key in keys:
            size = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
            if size > path.stat().st_size - file.tell():
                raise ValueError(f"{path.name} is truncated")
            storages[key] = torch.frombuffer(bytearray(file.read(size)), dtype=dtypes[key])
    return {
        name: storages[key].as_strided(shape, strides, offset)
        for name, ((_, key), offset, shape, strides, *_) in specs.items()
    }
