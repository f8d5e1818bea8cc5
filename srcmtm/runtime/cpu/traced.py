"""On a CPU, a loop is traced once, and then runs as one C++ call for each batch."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast, override

import numpy as np

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.trees import flatten_tree, map_tree
from srcmtm.model.folder import SavedModel
from srcmtm.model.int8 import Int8Weights
from srcmtm.model.module import bind_weights
from srcmtm.model.transformer import Transformer
from srcmtm.runtime.network import LoadedModel, Network
from srcmtm.runtime.runtime import EncoderOutput, Loop, Runtime, to_numpy
from srcmtm.runtime.search_state import to_int32
from srcmtm_kernels.candidates import Array, Shortlists
from srcmtm_kernels.program import Program, WeightPacker
from srcmtm_kernels.tracer import Tracer, UnsupportedOpError

_MAX_CACHED_PROGRAMS = 256
_MIN_UNCACHED_WIDTH = 512
"""From this model width, the weights exceed the cache, and each pass reads them from memory."""
_log = logging.getLogger("srcmtm")


class _CpuDevice(str):
    """Substitutes for `torch.device("cpu")` without importing torch, which accepts any `str`."""

    type = "cpu"


CPU: Any = _CpuDevice("cpu")


class TracedRuntime(Runtime):
    _chunk_size_range = 16, 32  # The keys and values of more lines would not fit in a core's cache.

    def __init__(self, saved: SavedModel, model: LoadedModel, precision: str, kernels: Any) -> None:
        super().__init__(saved, model, precision)
        self._kernels = kernels
        self._packer = WeightPacker(kernels, precision, saved.config.width, bool(saved.lexicon))
        self._is_wide = saved.config.width >= _MIN_UNCACHED_WIDTH
        self._programs: dict[tuple[Any, ...], Program | None] = {}
        frequent = saved.lexicon.frequent if saved.lexicon else ()
        self._common_ids = to_int32(
            [*frequent, self.tokenizer.boundary_id, self.tokenizer.blank_id]
        )

    @override
    def run(
        self, loop: Loop, source: EncoderOutput | None, state: Any, read_back: bool = True
    ) -> list[Array]:
        tree = (state, tuple(source.states), source.shortlists) if source else (state, (), None)
        inputs = flatten_tree(tree)
        key = loop, len(inputs)
        try:
            program = self._programs[key]
        except KeyError:
            if len(self._programs) >= _MAX_CACHED_PROGRAMS:
                self._programs = {}
            program = self._programs[key] = self._trace(loop, tree)
        with self.release_python_lock():
            if not program:
                return list(map(to_numpy, super().run(loop, source, state, read_back)))
            return program(inputs, getattr(self._local, "thread_count", 0))

    @override
    def map[T, R](
        self, function: Callable[[Sequence[T]], Iterable[R]], items: Sequence[T]
    ) -> list[R]:
        """Sorts a wide model's lines by length, so that few passes run for only a few lines."""
        if not self._is_wide:
            return super().map(function, items)
        order = np.argsort([-len(x) if isinstance(x, str) else 0 for x in items], stable=True)
        results = super().map(function, [items[index] for index in order.tolist()])
        return [results[index] for index in order.argsort()]

    @override
    def get_token_embeddings(self, tokens: Any = slice(None)) -> np.ndarray:
        return self._packer.get_constant(self.model.transformer.token_embedding)[tokens]

    @property
    def worker_count(self) -> int:
        return self._kernels.get_thread_count()

    @override
    def disable_intra_op_threads(self) -> None:
        self._local.thread_count = 1

    @override
    def _get_chunk_size_range(self, item_count: int) -> tuple[int, int]:
        """Larger chunks amortize reading a wide model's weights."""
        minimum, maximum = self._chunk_size_range
        if not self._is_wide:
            return minimum, maximum
        return min(max(item_count // (2 * self.worker_count), minimum), maximum), 2 * maximum

    @override
    def _count_threads(self, item_count: int) -> int:
        thread_count = getattr(self._local, "thread_count", self.worker_count)
        return thread_count if item_count >= 2 * thread_count * self._chunk_size_range[0] else 1

    @override
    def _build_shortlists(self, tokens: np.ndarray, offsets: np.ndarray) -> Shortlists | None:
        if not (lexicon := self.saved.lexicon):
            return None
        arguments = lexicon.translations, self._common_ids, tokens, offsets
        return Shortlists(*self._kernels.build_shortlists(*arguments))

    def _trace(self, loop: Loop, tree: tuple[Any, ...]) -> Program | None:
        tracer = Tracer()
        state, source_states, shortlists = proxies = map_tree(tracer.create_input, tree, np.ndarray)
        network = Network(self.model, source_states, shortlists)
        try:
            outputs = loop.start(network, state) or ()
            if loop.steps_per_graph:
                tracer.record("begin_loop")
                loop.step(network, state)
            return Program(tracer, flatten_tree(proxies), outputs, self._packer)
        except UnsupportedOpError as error:
            self._report_unsupported_op(error)
            return None

    def _report_unsupported_op(self, error: UnsupportedOpError) -> None:
        if None not in self._programs.values():
            _log.warning(
                "this model uses an op that the CPU tracer lacks, so it runs eagerly in fp32, "
                f"which is slower ({error})"
            )


class ExportedRuntime(TracedRuntime):
    """Runs an exported model without torch, and therefore has no eager fallback."""

    def __init__(self, saved: SavedModel, precision: str, kernels: Any) -> None:
        transformer = Transformer(saved.config, saved.tokenizer.size)
        bind_weights(transformer, cast(Int8Weights, saved.weights).arrays)
        super().__init__(saved, LoadedModel(transformer, saved.tokenizer, CPU), precision, kernels)

    @override
    def use_threads(self, threads: int) -> None:
        self._kernels.set_thread_count(threads)

    @override
    def _report_unsupported_op(self, error: UnsupportedOpError) -> None:
        raise SrcmtmError(f"an exported model cannot use an op that the CPU tracer lacks ({error})")
