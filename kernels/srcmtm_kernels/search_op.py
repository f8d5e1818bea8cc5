"""The dispatch that the wrappers of all search ops share."""

import importlib
from typing import Any

lazy import torch

from srcmtm_kernels.backend import select_backend
from srcmtm_kernels.candidates import Candidates
from srcmtm_kernels.tracer import Proxy, flatten_tree


def run_search_op(name: str, package: str, candidates: Candidates, *args: Any) -> None:
    """Runs the function `name` of the op in `package`.

    Every backend takes the same nested tuples, and modifies their arrays in place.
    """
    tokens = candidates.tokens
    if isinstance(tokens, Proxy):
        return tokens.tracer.record_search_op(name, (candidates, *args))
    for leaf in flatten_tree((candidates, *args)):
        if isinstance(leaf, torch.Tensor) and not (
            leaf.device == tokens.device and leaf.is_contiguous() and leaf.element_size() == 4
        ):
            raise ValueError(f"{name} requires contiguous int32 or float32 tensors on one device")
    kernels = select_backend(package, tokens.view(torch.float32))[1]
    module = kernels or importlib.import_module(f"srcmtm_kernels.{package}.reference")
    getattr(module, name)(candidates, *args)
