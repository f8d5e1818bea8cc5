"""The processes of a torchrun job. Without torchrun there is one, and collectives are no-ops."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from srcmtm.common.devices import choose_device
from srcmtm.common.errors import SrcmtmError

GRADIENT_TIMEOUT = timedelta(minutes=10)  # One rank may be compiling kernels, or saving.
OBJECT_TIMEOUT = timedelta(hours=6)  # The other ranks wait while rank 0 tokenizes a corpus.
# Neither gloo nor NCCL has an exception class for a lost connection.
_DISCONNECT_MESSAGES = ("gloo/transport", "by peer", "ncclRemoteError", "remote process exited")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    is_distributed: bool = False
    object_group: Any = None
    """A gloo group, so that a rank that waits for another's object holds no NCCL collective."""
    prefetch_group: Any = None
    """Another one for the prefetch thread, since a group's collectives must keep one order."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> None:
        self._run_collective(distributed.all_reduce, tensor)

    def start_all_reduce(self, tensor: Tensor) -> Callable[[], None]:
        """Returns a function that waits for the result."""
        work = self._run_collective(partial(distributed.all_reduce, async_op=True), tensor)
        return partial(self._run_collective, work.wait)

    def all_gather[T](self, value: T, group: Any = None) -> list[T]:
        values, group = [value] * self.world_size, group or self.object_group
        self._run_collective(distributed.all_gather_object, values, value, group)
        return values

    def all_gather_for_prefetch[T](self, value: T) -> list[T]:
        return self.all_gather(value, self.prefetch_group)

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Runs `function` on rank 0, and broadcasts its result or its exception."""
        result: Any
        try:
            result = function() if self.is_rank_zero else None
        except (SrcmtmError, OSError) as error:
            result = error
        result = self.all_gather(result)[0]
        if isinstance(result, Exception):
            raise result
        return result

    def _run_collective(self, collective: Callable[..., object], *arguments: object) -> Any:
        if not self.is_distributed:
            return None
        try:
            return collective(*arguments)
        except RuntimeError as error:
            is_remote = isinstance(error, distributed.DistNetworkError | distributed.DistStoreError)
            if is_remote or any(message in str(error) for message in _DISCONNECT_MESSAGES):
                raise _make_error("lost contact with another rank", error) from None
            raise  # A failure of this rank, such as running out of memory.


@contextmanager
def join_process_group(device_name: str) -> Iterator[ProcessGroup]:
    """Joins the job that the environment describes, and makes this rank's GPU the current one."""
    is_distributed = "RANK" in os.environ and "WORLD_SIZE" in os.environ
    device = choose_device(device_name, _get_int_variable("LOCAL_RANK") if is_distributed else 0)
    is_cuda = device.type == "cuda"
    with torch.cuda.device(device) if is_cuda else nullcontext():
        if not is_distributed:
            yield ProcessGroup(device)
            return
        if owns_group := not distributed.is_initialized():
            _init_process_group(device)
        has_failed, groups = True, []
        try:
            if rank := distributed.get_rank():
                logging.getLogger("srcmtm").setLevel(logging.ERROR)
            groups = [
                distributed.new_group(backend="gloo", timeout=timeout)
                for timeout in (OBJECT_TIMEOUT, GRADIENT_TIMEOUT)
            ]
            yield ProcessGroup(device, rank, distributed.get_world_size(), True, *groups)
            has_failed = False
        finally:
            # gloo's threads must end before Python does. NCCL would wait for a dead rank.
            if owns_group and not (has_failed and is_cuda):
                distributed.destroy_process_group()
            else:
                for group in groups:
                    distributed.destroy_process_group(group)


def _init_process_group(device: torch.device) -> None:
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise SrcmtmError(
                f"RANK and WORLD_SIZE are set, but {name} is not: start the job with torchrun, "
                "or unset RANK to train in one process"
            )
    rank, world_size, port = map(_get_int_variable, ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    if rank >= world_size:
        raise SrcmtmError(f"RANK must be below WORLD_SIZE, which is {world_size}, not {rank}")
    backend, device_id = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    try:
        distributed.init_process_group(backend, timeout=GRADIENT_TIMEOUT, device_id=device_id)
    except (distributed.DistError, ValueError) as error:
        address = f"{os.environ['MASTER_ADDR']}:{port}"
        raise _make_error(f"cannot join the job at {address}", error) from None


def _get_int_variable(name: str) -> int:
    text = os.environ.get(name, "0")
    if not text.strip().isdecimal():
        raise SrcmtmError(f"{name} must be a non-negative integer, not {text!r}")
    return int(text)


def _make_error(message: str, cause: Exception) -> SrcmtmError:
    return SrcmtmError(f"{message}: {cause}".partition("\n")[0])
