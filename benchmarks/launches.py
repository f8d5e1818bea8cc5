"""Counts a GPU's launches and memory traffic on `meta` tensors.

A launch moves each of its operands once, and an operand that it updates twice. That ignores the
cache, and any operand that a kernel needs only in part.
"""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from srcmtm_kernels.backend import force_backend

UPDATED_IN_PLACE = {"gradient", "logits", "matrix"}
"""Parameters of Triton kernels that are both read and written."""
_ACCUMULATED = {"d_key", "d_value", "first", "second", "third"}
RARELY_READ = {"attention_backward_kernel": "out"}
"""Read only for a sentence that is longer than a tile."""
_PRODUCTS = {"mm", "addmm", "addmm_", "_addmm_activation"}
_OVERWRITES = {"copy_", "fill_", "zero_"}


class LaunchCounter(TorchDispatchMode):
    """Launches and bytes, by kernel."""

    def __init__(self):
        super().__init__()
        self.counts, self.bytes = Counter(), Counter()

    def record_launch(self, name, operands):
        tensors = [value for value in tree_leaves(operands) if isinstance(value, torch.Tensor)]
        self.counts[name] += 1
        self.bytes[name] += sum(tensor.nbytes for tensor in tensors)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if not (op.is_view or "empty" in name or name == "_unsafe_view"):
            read = args[1:] if name in _OVERWRITES else args
            self.record_launch("cuBLAS" if name in _PRODUCTS else "other PyTorch", [read, result])
        return result


@contextmanager
def count_launches():
    """Runs the GPU's code on `meta` tensors. Triton kernels are counted, and not compiled."""
    launches = LaunchCounter()

    def run(kernel, *arguments, **_):
        op = kernel.fn.__module__.split(".")[1]
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        named.pop(RARELY_READ.get(kernel.fn.__name__), None)
        updated_names = UPDATED_IN_PLACE | (_ACCUMULATED if named.get("ACCUMULATE") else set())
        updated = [value for name, value in named.items() if name in updated_names]
        # A tensor descriptor counts as its `base` tensor.
        operands = [getattr(value, "base", value) for value in (*named.values(), *updated)]
        launches.record_launch(op, operands)

    with pytest.MonkeyPatch.context() as patch, force_backend("gpu"), launches:
        patch.setattr(triton.JITFunction, "run", run)
        yield launches
