"""The runtime interface, which runs a search's passes eagerly. Subclasses override `run`."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple
lazy from concurrent.futures import ThreadPoolExecutor

import numpy as np
lazy import torch

from srcmtm.common.serialization import to_stored_key
from srcmtm.model.folder import SavedModel
from srcmtm.model.packing import Ints
from srcmtm.runtime.network import LoadedModel, Network
from srcmtm.runtime.search_state import FlatState, compute_bounds, to_int32
from srcmtm_kernels.candidates import Array, Candidates, Shortlists

_NO_LOGITS = np.zeros((0, 0), np.float32)
_GPU_THREAD_COUNT = 3
"""One thread prepares a batch and one finishes a batch, while the device runs a third."""


class Loop:
    """The decoder passes of a search, as calls of a `Network` and of ops that update its state.

    A loop must be hashable, since a runtime caches its trace or its graph. Its state is a named
    tuple of arrays, whose first field is `candidates`.
    """

    steps_per_graph = 0
    """The number of steps that one CUDA graph holds. With 0, `step` is never called."""
    is_single_row = False
    """Whether no pass has more than one active row for each candidate."""

    def start(self, network: Network, state: Any) -> Sequence[Array] | None:
        raise NotImplementedError

    def step(self, network: Network, state: Any) -> None:
        """Follows `start`, and is repeated while a candidate is open."""


class EncoderState(NamedTuple):
    candidates: Candidates


class EncoderOutput(NamedTuple):
    """A batch of sources, encoded once for all decoder passes."""

    states: Sequence[Array]
    lengths: Ints
    """Excluding <LEN>, or a pretrained model's prompt."""
    offsets: np.ndarray
    length_logits: np.ndarray
    """[sources, lengths], where column i is the logit of length i + 1. Empty unless requested."""
    shortlists: Shortlists | None


@dataclass(frozen=True)
class _EncoderPass(Loop):
    predict_lengths: bool

    def start(self, network: Network, state: EncoderState) -> Sequence[Array]:
        return network.encode(state.candidates, self.predict_lengths)


class Runtime:
    _chunk_size_range = 1000, 2000
    """The minimum and maximum number of lines that a thread of `map` takes at a time."""

    def __init__(self, saved: SavedModel, model: LoadedModel, precision: str) -> None:
        self.saved, self.model, self.precision = saved, model, precision
        self.tokenizer, self.device = saved.tokenizer, model.device
        # On a CPU, the keys and values of a batch's sources must fit in the cache.
        self.max_batch_rows = 65536 if self.device.type == "cuda" else 4096
        self.max_block_lines = self.max_batch_rows  # For one call of `map`, which starts threads.
        self._local = threading.local()

    def encode(
        self, sources: Sequence[Sequence[int]], *, lengths: bool = False, shortlist: bool = False
    ) -> EncoderOutput:
        """With `lengths`, also predicts the target lengths, up to `metadata.longest_target`."""
        prefix, suffix = self.tokenizer.source_prefix, self.tokenizer.source_suffix
        sizes = np.array([len(source) + len(prefix) + len(suffix) for source in sources])
        ids = chain.from_iterable([*prefix, *source, *suffix] for source in sources)
        tokens, offsets = np.fromiter(ids, np.int32), compute_bounds(sizes)
        indices, starts = np.arange(len(sizes), dtype=np.int32), np.zeros(len(sizes), np.int32)
        candidates = Candidates(tokens, offsets[:-1], starts, to_int32(sizes), indices, offsets)
        state = EncoderState(candidates)
        states, logits = self.run(_EncoderPass(lengths), None, state, read_back=False), _NO_LOGITS
        if lengths:
            self._wait_for_device()
            logits = to_numpy(states.pop())[: len(sizes), : self.saved.metadata.longest_target]
        shortlists = self._build_shortlists(tokens, offsets) if shortlist else None
        return EncoderOutput(states, sizes - len(prefix + suffix), offsets, logits, shortlists)

    def run(
        self, loop: Loop, source: EncoderOutput | None, state: Any, read_back: bool = True
    ) -> list[Array]:
        """Updates `state` in place. Returns the result of `loop.start`, still on the device."""
        source_states = [torch.as_tensor(array) for array in source.states] if source else []
        network, flat = Network(self.model, source_states), FlatState(state)
        buffer, is_cuda = torch.from_numpy(flat.array), self.device.type == "cuda"
        with torch.inference_mode(), torch.cuda.device(self.device) if is_cuda else nullcontext():
            buffer = buffer.pin_memory() if is_cuda else buffer
            buffer = buffer.to(self.device, non_blocking=is_cuda)
            device_state = flat.create_views(buffer)
            self._wait_for_device()
            results = loop.start(network, device_state)
            if read_back:
                self._wait_for_device()
            while loop.steps_per_graph and network.has_open_rows(device_state.candidates):
                loop.step(network, device_state)
                self._wait_for_device()
        if read_back:
            flat.read_back(to_numpy(buffer))
        return list(results or ())

    def map[T, R](
        self, function: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]
    ) -> list[R]:
        """Applies `function`, which uses this runtime, to `items`.

        Threads take chunks of them, so that one's text processing overlaps another's search.
        """
        minimum, maximum = self._get_chunk_size_range(len(items))
        thread_count = self._count_threads(len(items))
        if thread_count == 1:
            return list(function(items))
        chunks, start = [], 0
        while remaining := len(items) - start:  # The chunks shrink, so the threads finish together.
            size = min(max(remaining // (2 * thread_count), minimum), maximum)
            chunks.append(items[start : start + size if remaining - size > size // 2 else None])
            start += len(chunks[-1])
        # One thread at a time runs Python. Threads that switch the GIL at each call of numpy, torch
        # or SentencePiece are slow, and form a convoy in which all wait for it together.
        python_lock = threading.Lock()

        def process_chunk(chunk: Sequence[T]) -> list[R]:
            self._local.python_lock = python_lock
            with python_lock:
                return list(function(chunk))

        with ThreadPoolExecutor(thread_count, initializer=self.disable_intra_op_threads) as pool:
            return [*results for results in pool.map(process_chunk, chunks)]

    def release_python_lock(self) -> AbstractContextManager[None]:
        """Lets another thread of `map` run Python, during a call that releases the GIL."""
        return _release_lock(self._local) if "python_lock" in vars(self._local) else nullcontext()

    def get_token_embeddings(self, tokens: Any = slice(None)) -> np.ndarray:
        """Rows of W1 of Eq. 5. By default all of them, [vocabulary, width]."""
        return to_numpy(self.saved.weights[to_stored_key("token_embedding")][tokens])

    def use_threads(self, threads: int) -> None:
        """Sets the number of CPU threads, for the whole process."""
        torch.set_num_threads(threads)

    @property
    def worker_count(self) -> int:
        """The number of threads that saturate the device, if intra-op threads are disabled."""
        return 1

    def disable_intra_op_threads(self) -> None:
        """Makes the calling thread run its ops single-threaded."""

    def _get_chunk_size_range(self, item_count: int) -> tuple[int, int]:
        return self._chunk_size_range

    def _count_threads(self, item_count: int) -> int:
        is_pipelined = self.device.type == "cuda" and item_count >= 2 * self._chunk_size_range[0]
        return _GPU_THREAD_COUNT if is_pipelined else 1

    def _wait_for_device(self) -> None:
        """Precedes a read of a device value, which would block all threads of `map`."""
        if self.device.type == "cuda" and "python_lock" in vars(self._local):
            event = torch.cuda.Event()
            event.record(torch.cuda.current_stream(self.device))
            with self.release_python_lock():
                event.synchronize()

    def _build_shortlists(self, tokens: np.ndarray, offsets: np.ndarray) -> Shortlists | None:
        return None


@contextmanager
def _release_lock(local: threading.local) -> Iterator[None]:
    (lock := vars(local).pop("python_lock")).release()
    try:
        yield
    finally:
        lock.acquire()
        local.python_lock = lock


def to_numpy(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()
