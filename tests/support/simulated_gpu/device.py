"""The simulation's state: each tensor's device, each thread's context, and the work queue."""

import threading
from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

HOST = -1
"""The device index of host memory, as in `Tensor.get_device`."""


@dataclass(eq=False)
class OperationCounts:
    launches: int = 0
    """Host launches, each of one kernel or one graph."""
    kernels: int = 0
    """Launched alone or within a graph."""
    replays: int = 0
    captures: int = 0
    copies_to_device: int = 0
    copies_to_host: int = 0
    waits: int = 0


class _ThreadState(threading.local):
    device = 0
    stream = None
    """None for the default stream."""
    capture = None
    factory_device = None
    """The device index for the result of the running factory function."""
    last_device = HOST
    is_on_device = False


thread = _ThreadState()


@contextmanager
def override_thread_state(**values):
    previous = {name: getattr(thread, name) for name in values}
    vars(thread).update(values)
    try:
        yield
    finally:
        vars(thread).update(previous)


@contextmanager
def device_context():
    """Suspends the simulation, so that device tensors act as plain CPU tensors."""
    with override_thread_state(is_on_device=True), _disable_current_modes(), torch.no_grad():
        yield


def get_device_index(tensor):
    return getattr(tensor.untyped_storage(), "simulated_device", HOST)


def set_device_index(tensor, device_index):
    tensor.untyped_storage().simulated_device = device_index


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "simulated_pin")


def mark_pinned(tensor):
    tensor.untyped_storage().simulated_pin = True
    return tensor


def parse_device_index(device):
    """Accepts what torch accepts: a device, a name, an index, or None for the current device."""
    if device is None or isinstance(device, int):
        return thread.device if device is None else device
    device = torch.device(device)
    return parse_device_index(device.index) if device.type == "cuda" else HOST


def collect_tensors(values):
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, tuple | list):
        return [tensor for value in values for tensor in collect_tensors(value)]
    return []


def poison_tensor(tensor):
    """Fills `tensor` with values that corrupt any result."""
    if tensor.is_floating_point():
        tensor.fill_(torch.nan)
    else:
        tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max // 2)


class _WorkQueue:
    """Models all streams as one. Work runs immediately, but completes only when the host waits."""

    def __init__(self):
        self.counters = []
        self.captures = []
        self.deferred_errors = []
        """Errors from contexts that cannot raise, such as a destructor."""
        self.forbids_sync = False
        self.enqueued_count = self._finished_count = 0
        self._callbacks = deque()
        self._lock = threading.RLock()

    def increment_counts(self, **increments):
        with self._lock:
            for counts in self.counters:
                for name, increment in increments.items():
                    vars(counts)[name] += increment

    def enqueue(self, callback=None, **increments):
        """`callback` is called once the host has waited for this work."""
        with self._lock:
            self.enqueued_count += 1
            self.increment_counts(**increments)
            if callback:
                self._callbacks.append((self.enqueued_count, callback))

    def wait(self, operation):
        if self.forbids_sync:
            raise RuntimeError(f"{operation} is a synchronizing CUDA operation")
        self.enqueue()
        self.wait_until(self.enqueued_count, operation)

    def wait_until(self, position, operation):
        check_not_capturing(operation)
        with self._lock:
            if position > self._finished_count:
                self._finished_count = position
                self.increment_counts(waits=1)
            while self._callbacks and self._callbacks[0][0] <= position:
                with device_context(), torch.inference_mode():
                    self._callbacks.popleft()[1]()

    def raise_deferred_errors(self):
        deferred_errors, self.deferred_errors = self.deferred_errors, []
        if deferred_errors:
            raise RuntimeError("; ".join(deferred_errors))

    def shut_down(self):
        vars(thread).clear()
        self.captures.clear()
        self.forbids_sync = False
        self.wait_until(self.enqueued_count, "the end of the simulation")
        self.raise_deferred_errors()


queue = _WorkQueue()


def check_not_capturing(operation):
    if thread.capture:
        raise RuntimeError(f"{operation} is not permitted during a capture")
