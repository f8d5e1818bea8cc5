"""Runs loops as CUDA graphs, wherever launches would cost more than arithmetic.

That is a small batch, or a left-to-right search of any size. Arrays are padded to a few sizes, so
that a few graphs serve all batches.
"""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any, override

import numpy as np
import torch
from torch import Tensor

from srcmtm.model.folder import SavedModel
from srcmtm.runtime.cuda.capture import CudaGraph
from srcmtm.runtime.network import LoadedModel, Network
from srcmtm.runtime.runtime import EncoderOutput, Loop, Runtime, to_numpy
from srcmtm.runtime.search_state import FlatState
from srcmtm_kernels.candidates import Array, Candidates

MAX_GRAPH_ROWS = 4096
"""A larger batch gains more by skipping finished candidates than it loses by synchronizing."""
_MAX_CACHED_GRAPHS = 128
_STEPS_PER_WAIT = 8


class GraphRuntime(Runtime):
    def __init__(self, saved: SavedModel, model: LoadedModel, precision: str) -> None:
        super().__init__(saved, model, precision)
        self.graphs: dict[tuple[Any, ...], _LoopGraphs] = {}
        self._lock, self._stream = threading.Lock(), torch.cuda.current_stream(self.device)
        self._allocate_buffers(MAX_GRAPH_ROWS, MAX_GRAPH_ROWS)

    @override
    def run(
        self, loop: Loop, source: EncoderOutput | None, state: Any, read_back: bool = True
    ) -> list[Array]:
        source_states, candidates = source.states if source else (), state.candidates
        is_large = len(candidates.tokens) >= MAX_GRAPH_ROWS
        if (is_large or len(source_states) > 1) and not loop.is_single_row:
            return super().run(loop, source, state, read_back)
        flat = FlatState(state, _get_padded_size)
        with self.release_python_lock(), self._lock, torch.inference_mode():
            self._load_sources(source_states, len(candidates.tokens))
            graphs = self._get_graphs(loop, flat)
            results = graphs.first(flat.array)
            if is_large:
                graphs.finish_large_batch(candidates)
            while read_back:
                flat.read_back(to_numpy(graphs.first.static_inputs))
                if not (loop.steps_per_graph and (candidates.starts < candidates.ends).any()):
                    break
                graphs.resume()
            return [result.clone() for result in results or ()]  # The next replay overwrites them.

    def _allocate_buffers(self, source_row_count: int, cache_row_count: int) -> None:
        """All graphs share one buffer of source states, and one KV cache."""
        config, allocate = self.saved.config, self.model.transformer.token_embedding.new_empty
        self.graphs.clear()
        self._sources = self._kv_cache = allocate(0)  # Frees the old buffers first.
        self._kv_cache = allocate((config.decoder_layers, cache_row_count, 2 * config.width))
        self._sources = allocate((source_row_count, (1 + 2 * config.decoder_layers) * config.width))

    def _load_sources(self, states: Sequence[Tensor], cache_row_count: int) -> None:
        if (stream := torch.cuda.current_stream(self.device)) != self._stream:
            stream.wait_stream(self._stream)
            self._stream = stream
        if not states:
            return
        needed = len(states[0]), cache_row_count
        capacities = len(self._sources), self._kv_cache.shape[1] if len(self._sources) else 0
        if needed[0] > capacities[0] or needed[1] > capacities[1]:
            # The headroom lets the next batches of a file keep their graphs.
            self._allocate_buffers(*map(max, capacities, (size + size // 4 for size in needed)))
        torch.cat(list(states), 1, out=self._sources[: needed[0]])

    def _get_graphs(self, loop: Loop, flat: FlatState) -> _LoopGraphs:
        key = loop, flat.shapes
        if not (graphs := self.graphs.pop(key, None)):
            network = Network(self.model, [self._sources], has_static_shapes=True)
            network.kv_buffers = list(self._kv_cache)
            graphs = _LoopGraphs(loop, network, flat, self.device)
        self.graphs[key] = graphs  # The least recently used comes first.
        if len(self.graphs) > _MAX_CACHED_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        return graphs


class _LoopGraphs:
    """`first` starts the loop. The other graphs resume it, each for a maximum count of rows."""

    def __init__(self, loop: Loop, network: Network, flat: FlatState, device: torch.device) -> None:
        self._loop, self._flat = loop, flat
        self._run = partial(_run_steps, loop, network, flat)
        self.first = CudaGraph(partial(self._run, True, 0), device)
        self._later: dict[int, CudaGraph] = {}

    def resume(self, max_rows: int = 0) -> None:
        buffer = self.first.static_inputs
        if max_rows in self._later:
            self._later[max_rows].replay()
        else:
            run = partial(self._run, False, max_rows, buffer)
            (graph := CudaGraph(lambda _: run(), buffer.device))(())
            self._later[max_rows] = graph

    def finish_large_batch(self, candidates: Candidates) -> None:
        """Reads only which candidates are open, and computes no rows for finished sources."""
        on_device = self._flat.create_views(self.first.static_inputs).candidates
        sources = candidates.sources
        row_count = len(sources)
        while row_count:
            for _ in range(-(-_STEPS_PER_WAIT // self._loop.steps_per_graph)):
                self.resume(_round_up_rows(row_count))
            is_open = to_numpy(on_device.starts < on_device.ends)[: len(sources)]
            # A beam can refill, so an open source counts with all its candidates.
            row_count = int(np.isin(sources, sources[is_open]).sum())


def _run_steps(
    loop: Loop, network: Network, flat: FlatState, is_first: bool, max_rows: int, buffer: Tensor
) -> Sequence[Array] | None:
    state, network.max_rows = flat.create_views(buffer), max_rows
    results = loop.start(network, state) if is_first else None
    # A large batch takes its steps with less padding, in the later graphs.
    if not is_first or len(state.candidates.tokens) <= MAX_GRAPH_ROWS:
        for _ in range(loop.steps_per_graph):
            loop.step(network, state)
    return results


def _get_padded_size(size: int) -> int:
    """A power of two that is greater than `size`."""
    return max(8, 1 << size.bit_length())


def _round_up_rows(count: int) -> int:
    """16, 64, 256, 512, 1024, 1536, 2048, 3072, 4096, 6144 and so on."""
    size = _get_padded_size(count - 1)
    if size <= 256:
        return next(limit for limit in (16, 64, 256) if size <= limit)
    return size * 3 // 4 if 1024 < count <= size * 3 // 4 else size
