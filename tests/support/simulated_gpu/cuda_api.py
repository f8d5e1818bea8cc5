"""`torch.cuda`: devices, streams, events and graphs."""

import functools
import itertools
import weakref
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.support.simulated_gpu.device import (
    HOST,
    check_not_capturing,
    collect_tensors,
    device_context,
    get_device_index,
    override_thread_state,
    parse_device_index,
    poison_tensor,
    queue,
    thread,
)

_H100 = SimpleNamespace(
    name="simulated GPU", major=9, minor=0, total_memory=80 * 2**30, multi_processor_count=132
)
_pool_ids = itertools.count()
_pools = weakref.WeakValueDictionary()


class SimulatedStream:
    cuda_stream = 0

    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", parse_device_index(device))

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass

    def record_event(self, event=None):
        event = event or SimulatedEvent()
        event.record(self)
        return event

    def synchronize(self):
        queue.wait("synchronizing a stream")


class SimulatedEvent:
    def __init__(self, **_):
        self._position = 0

    def record(self, stream=None):
        self._position = queue.enqueued_count

    def synchronize(self):
        queue.wait_until(self._position, "waiting for an event")


class _MemoryPool:
    def __init__(self):
        self.id = next(_pool_ids)
        _pools[self.id] = self
        self.outputs = []
        """The results of the last replay, which another graph's replay overwrites."""


class SimulatedGraph:
    def __init__(self):
        self._steps, self._outputs, self._pool = [], [], None

    def __del__(self):
        self.reset()

    def reset(self):
        if self._pool and queue.captures:
            queue.deferred_errors.append("a graph was destroyed during a capture")
        self._steps, self._pool = [], None

    def pool(self):
        return 0, self._pool.id

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if queue.captures:
            raise RuntimeError("only one capture may be in progress in a process")
        if thread.stream in (None, _get_default_stream(thread.device)):
            raise RuntimeError("graphs must be captured on a non-default stream")
        if pool and pool[1] not in _pools:
            raise RuntimeError("the pool was freed with its last graph")
        self._pool = _pools[pool[1]] if pool else _MemoryPool()
        self._device_index, self._saved_storages = thread.stream.device.index, {}
        thread.capture = self
        queue.captures.append(self)
        queue.increment_counts(captures=1)

    def save_storages(self, written, device_index):
        """Each captured operation runs to get its shapes. `capture_end` restores `written`."""
        if device_index != self._device_index:
            raise RuntimeError(
                f"work on cuda:{device_index} in a capture on cuda:{self._device_index}"
            )
        for storage in map(Tensor.untyped_storage, written):
            if id(storage) not in self._saved_storages:
                self._saved_storages[id(storage)] = storage, storage.clone()

    def record(self, function, args, kwargs, results):
        args, kwargs, results = tree_map_only(Tensor, _capture_argument, (args, kwargs, results))
        self._steps.append((function, args, kwargs, results))
        self._outputs += results.values()

    def capture_end(self):
        thread.capture = None
        queue.captures.remove(self)
        with device_context(), torch.inference_mode():
            for storage, contents in self._saved_storages.values():
                storage.copy_(contents)
            for tensor in self._outputs:
                poison_tensor(tensor)
        del self._saved_storages
        queue.raise_deferred_errors()

    def replay(self):
        check_not_capturing("a replay")
        queue.enqueue(launches=1, replays=1, kernels=len(self._steps))
        with device_context(), torch.inference_mode():
            if self._pool.outputs is not self._outputs:
                for tensor in self._pool.outputs:
                    poison_tensor(tensor)
                self._pool.outputs = self._outputs
            for function, args, kwargs, results in self._steps:
                values = collect_tensors(function(*args, **kwargs))
                for index, result in results.items():
                    result.copy_(values[index])


def _capture_argument(tensor):
    """A graph keeps the address of a device tensor, and the value of a host scalar."""
    return tensor.clone() if get_device_index(tensor) == HOST else tensor.data


@contextmanager
def _capture_graph(graph, pool=None, stream=None, **options):
    _synchronize()
    with _use_stream(stream or SimulatedStream()):
        graph.capture_begin(pool, **options)
        try:
            yield
        finally:
            graph.capture_end()


@functools.cache
def _get_default_stream(device_index):
    return SimulatedStream(device_index)


def _get_current_stream(device=None):
    device_index = parse_device_index(device)
    is_switched = thread.stream and thread.stream.device.index == device_index
    return thread.stream if is_switched else _get_default_stream(device_index)


def _use_stream(stream):
    return override_thread_state(stream=stream, device=stream.device.index)


def _use_device(device):
    device_index = parse_device_index(device)
    return override_thread_state(device=thread.device if device_index == HOST else device_index)


def _synchronize(device=None):
    if queue.captures:
        raise RuntimeError("synchronizing the device is not permitted during any thread's capture")
    queue.wait_until(queue.enqueued_count, "synchronizing the device")


def _set_sync_debug_mode(mode):
    queue.forbids_sync = mode in ("error", 2)


def install_patches(patch):
    for name, value in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "get_device_properties": lambda device=None: _H100,  # Also gives the name and capability.
        "is_bf16_supported": lambda *_, **__: True,
        "current_device": lambda: thread.device,
        "set_device": lambda device: setattr(thread, "device", parse_device_index(device)),
        "device": _use_device,
        "device_of": lambda tensor: _use_device(tensor.device),
        "mem_get_info": lambda device=None: (_H100.total_memory, _H100.total_memory),
        "memory_reserved": lambda device=None: 0,
        "memory_allocated": lambda device=None: 0,
        "max_memory_allocated": lambda device=None: 0,
        "reset_peak_memory_stats": lambda device=None: None,
        "empty_cache": lambda: check_not_capturing("emptying the cache"),
        "synchronize": _synchronize,
        "set_sync_debug_mode": _set_sync_debug_mode,
        "Stream": SimulatedStream,
        "Event": SimulatedEvent,
        "stream": _use_stream,
        "current_stream": _get_current_stream,
        "CUDAGraph": SimulatedGraph,
        "graph": _capture_graph,
        "is_current_stream_capturing": lambda: thread.capture is not None,
    }.items():
        patch.setattr(torch.cuda, name, value)
