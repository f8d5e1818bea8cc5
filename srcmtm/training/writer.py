"""Writing a run's files in a background thread while the GPU trains."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

_MAX_PENDING = 3
"""The snapshot, model and checkpoint of one evaluation. Each task holds a copy of the weights."""


class CheckpointWriter:
    """Runs tasks in submission order. After a task fails, later tasks are skipped."""

    def __init__(self, in_background: bool) -> None:
        self._executor = ThreadPoolExecutor(1, "srcmtm-writer") if in_background else None
        self._pending: deque[Future[None]] = deque()
        self._has_failed = False

    def submit(self, task: Callable[[], object]) -> None:
        """An exception in `task` is raised by this call or by a later one."""
        if self._executor is None:
            task()
            return
        while self._pending and (self._pending[0].done() or len(self._pending) >= _MAX_PENDING):
            self._pending.popleft().result()
        self._pending.append(self._executor.submit(self._run_task, task))

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown()
        self.wait()

    def _run_task(self, task: Callable[[], object]) -> None:
        if not self._has_failed:
            self._has_failed = True
            task()
            self._has_failed = False


def copy_to_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Always copies. From a GPU it copies into pinned memory, with one synchronization."""
    copies = {k: tensor.to("cpu", non_blocking=True, copy=True) for k, tensor in tensors.items()}
    if any(tensor.is_cuda for tensor in tensors.values()):
        torch.cuda.current_stream().record_event().synchronize()
    return copies
