"""Replaying a function as one CUDA graph."""

import functools
import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from srcmtm.runtime.cuda.staging import StagingBuffer, compute_signature

_lock = threading.Lock()
"""Held to capture, replay or destroy a graph. Any of these could break another thread's capture."""
_graph_pools: dict[torch.cuda.CUDAGraph, _GraphPool] = {}
"""Keeps every graph alive, so that the garbage collector never destroys one."""
_dropped: list[torch.cuda.CUDAGraph] = []
"""Graphs that wait for the lock, to be destroyed."""


class CudaGraph:
    """Calls `function` on a device copy of the inputs, and recaptures if their signature changes.

    The inputs are a tree of numpy arrays and tensors. Those on the host are sent in one copy.
    `function` may modify `static_inputs`. Its result is valid until this graph runs again.
    Each graph serves one thread at a time, and `function` must not call another graph.
    """

    def __init__(self, function: Callable[[Any], Any], device: torch.device) -> None:
        self._function, self._device = function, device
        self._graph: torch.cuda.CUDAGraph | None = None
        self.capture_count = 0

    def __call__(self, inputs: Any) -> Any:
        if self._graph is None or compute_signature(inputs) != self._staging.signature:
            return self._capture(inputs)
        stream = torch.cuda.current_stream(self._device)
        self._staging.fill(inputs, stream)
        return self._replay_on(stream)

    def __del__(self) -> None:
        self._drop_graph()

    @property
    def static_inputs(self) -> Any:
        return self._staging.static_inputs

    def replay(self) -> Any:
        """Runs again on `static_inputs`, as the last run left them."""
        return self._replay_on(torch.cuda.current_stream(self._device))

    def _replay_on(self, stream: torch.cuda.Stream) -> Any:
        assert self._graph is not None, "replay() requires an earlier call"
        with _lock:
            self._pool.wait_for_replays(stream)
            self._graph.replay()
        _destroy_dropped()
        return self._result

    def _capture(self, inputs: Any) -> Any:
        self._drop_graph()
        is_training = torch.is_grad_enabled()
        if is_training:
            free_unused_memory()  # An earlier trainer's graph may hold most of it.
        try:
            with _lock, torch.cuda.device(self._device):
                self._staging = StagingBuffer(inputs, self._device)
                stream = torch.cuda.current_stream()
                self._staging.fill(inputs, stream)
                # Training gets a private pool, so that its memory is freed with its graph.
                create_pool = _GraphPool if is_training else _get_shared_pool
                self._pool = create_pool(stream.device)
                # This warm-up compiles the kernels and computes the result: a capture executes
                # nothing. Autograd records streams, so training warms up on the capture stream.
                with _switch_stream(self._pool.stream if is_training else stream):
                    result = self._function(self.static_inputs)
                    result = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), result)
                with self._pool.capture() as graph:
                    _copy_tensors(self._function(self.static_inputs), result)
                self._graph, self._result = graph, result
        finally:
            _destroy_dropped()
        self.capture_count += 1
        return result

    def _drop_graph(self) -> None:
        """The garbage collector may call this at any time, in any thread."""
        if self._graph is not None:
            _dropped.append(self._graph)
            self._graph = None
            _destroy_dropped()


def free_unused_memory() -> None:
    """Releases the memory of dropped graphs, and the allocator's cache."""
    gc.collect()
    with _lock:
        torch.cuda.empty_cache()
    _destroy_dropped()


class _GraphPool:
    """Scratch memory that graphs share, and the one stream on which they are captured.

    Inputs and results lie outside the pool, so its graphs may replay in any order, though not
    concurrently. cuBLAS keeps a workspace for each stream, which torch 2.13 frees when any graph
    of that stream is destroyed. That is harmless only if the workspace lies in the pool, so only
    captures may run on a shared pool's stream.
    """

    def __init__(self, device: torch.device, priority: int = 0) -> None:
        self.stream = torch.cuda.Stream(device, priority)
        self._last_used_on = torch.cuda.current_stream(device)

    def wait_for_replays(self, stream: torch.cuda.Stream) -> None:
        """Makes `stream` wait for the replays that are queued on another stream."""
        if stream != self._last_used_on:
            stream.wait_stream(self._last_used_on)
            self._last_used_on = stream

    @contextmanager
    def capture(self) -> Iterator[torch.cuda.CUDAGraph]:
        """As `torch.cuda.graph`, which would synchronise the whole device."""
        torch.cuda.empty_cache()  # The allocator cannot free its cache during a capture.
        graph = torch.cuda.CUDAGraph()
        # A pool's id is valid only while one of its graphs lives.
        pool_id = next((other.pool() for other, pool in _graph_pools.items() if pool is self), None)
        with _switch_stream(self.stream):
            # All graphs share the generator's state, which must not become an inference tensor.
            with torch.inference_mode(False):
                # thread_local lets other threads continue to allocate and synchronize.
                graph.capture_begin(pool=pool_id, capture_error_mode="thread_local")
            try:
                yield graph
            except BaseException:
                with suppress(RuntimeError):  # The first exception has the cause.
                    graph.capture_end()
                graph.reset()  # Now, under the lock: the traceback keeps the object alive.
                raise
            graph.capture_end()
        _graph_pools[graph] = self


@functools.cache
def _get_shared_pool(device: torch.device) -> _GraphPool:
    # torch assigns 32 streams of each priority round-robin. Other code rarely uses priority -1.
    return _GraphPool(device, priority=-1)


def _destroy_dropped() -> None:
    """If the lock is taken, its holder calls this again."""
    while _dropped and _lock.acquire(blocking=False):
        try:
            while _dropped:
                del _graph_pools[_dropped[-1]]
                _dropped.pop().reset()
        finally:
            _lock.release()


@contextmanager
def _switch_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Work in the block follows the current stream's earlier work, and precedes its later work."""
    previous = torch.cuda.current_stream()
    stream.wait_stream(previous)
    with torch.cuda.stream(stream):
        yield
    previous.wait_stream(stream)


def _copy_tensors(sources: Any, targets: Any) -> None:
    for source, target in zip(tree_leaves(sources), tree_leaves(targets), strict=True):
        if isinstance(target, Tensor):
            target.copy_(source.detach())
