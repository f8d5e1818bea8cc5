"""CPU inference: a traced sequence of ops runs as one C++ call on numpy arrays."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from srcmtm_kernels.int8 import Int8Matrix
from srcmtm_kernels.native import trim_heap
from srcmtm_kernels.tracer import (
    LinearWeights,
    Proxy,
    TracedBuffer,
    TracedStep,
    Tracer,
    UnsupportedOpError,
    Weight,
)


class WeightPacker:
    """Packs each weight once, as fp32, bf16 or int8, for all programs that use it.

    A program points only to copies, because torch reallocates a tensor that another process shares.
    """

    def __init__(self, kernels: Any, precision: str, width: int, has_shortlists: bool) -> None:
        self._has_shortlists = has_shortlists
        self.kernels, self.width, self._precision = kernels, width, precision
        # Keyed by `id`. Each entry references its weights, so that their ids are never reused.
        self._packed: dict[tuple[int, int], tuple[Any, LinearWeights]] = {}
        self._constants: dict[int, tuple[Int8Matrix | np.ndarray, Weight]] = {}

    def get_packed(self, weights: LinearWeights) -> Any:
        if weights.is_fp32:  # A small view, which is a new object in each trace.
            return self._pack(weights, "fp32")
        key = id(weights.weight), id(weights.bias)
        if key not in self._packed:
            self._packed[key] = self._pack(weights, self._precision), weights
        return self._packed[key][0]

    def is_sparse(self, weights: LinearWeights) -> bool:
        """Whether the matmul skips the zeros in its input."""
        return weights.follows_relu and self._precision == "int8"

    def get_constant(self, weight: Weight) -> Int8Matrix | np.ndarray:
        """The copy of a vector or of an embedding matrix."""
        if id(weight) not in self._constants:
            self._constants[id(weight)] = self._convert(weight), weight
        return self._constants[id(weight)][0]

    def _pack(self, weights: LinearWeights, precision: str) -> Any:
        bias = None if weights.bias is None else self.get_constant(weights.bias)
        matrix = self._convert(weights.weight)
        keeps_rows = weights.is_head and self._has_shortlists
        options = bias, getattr(self.kernels.Format, precision), keeps_rows
        if precision != "int8":
            return self.kernels.PackedWeights(np.ascontiguousarray(matrix), *options, None)
        matrix = Int8Matrix.quantize(matrix)
        if self.is_sparse(weights):
            packed = self.kernels.SparseWeights(matrix.values, matrix.scales)
        else:
            packed = self.kernels.PackedWeights(matrix.values, *options, matrix.scales)
        if matrix is weights.weight and not weights.is_head:  # A head is also the embeddings.
            matrix.replace_storage(packed)
            trim_heap()
        return packed

    def _convert(self, weight: Weight) -> Int8Matrix | np.ndarray:
        """Quantizes as an export does: vectors and single-row matrices stay in float32."""
        is_quantized = self._precision == "int8" and len(weight.shape) == 2 and len(weight) > 1
        return Int8Matrix.quantize(weight) if is_quantized else np.asarray(weight).copy()


def _fuse_key_gathers(steps: list[TracedStep], outputs: Sequence[Proxy]) -> list[TracedStep]:
    """Appends `key_rows` to each attention, so that beams read the KV cache without a copy."""
    args = (*outputs, *(arg for step in steps for arg in step.args))
    use_counts = Counter(arg.buffer for arg in args if isinstance(arg, Proxy))
    fused: list[TracedStep] = []
    for step in steps:
        if step.op == "attention":
            query, key, value, *rest = step.args
            key_rows = None
            match fused[-1]:
                # The gather writes the buffer once, and the attention reads it twice.
                case ("gather_rows", (Proxy(start=0) as cache, index, out)) if (
                    out.buffer is key.buffer and use_counts[out.buffer] == 3
                ):
                    key, value = (replace(x, buffer=cache.buffer) for x in (key, value))
                    key_rows = index
                    fused.pop()
            step = TracedStep("attention", (query, key, value, *rest, key_rows))
        fused.append(step)
    return fused


class Program:
    """Compiles a trace. Each buffer gets a memory slot, which is reused after its last use."""

    def __init__(
        self,
        tracer: Tracer,
        inputs: Sequence[Proxy | None],
        outputs: Sequence[Proxy],
        packer: WeightPacker,
    ) -> None:
        self._packer, self._native = packer, packer.kernels.Program(len(inputs), packer.width)
        self._slots = {x.buffer: index for index, x in enumerate(inputs) if x is not None}
        self._free_slots: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        buffers = list(dict.fromkeys(output.buffer for output in outputs))
        self._slots |= {buffer: self._allocate_slot(buffer, True) for buffer in buffers}
        self._outputs = [
            (buffers.index(out.buffer), slice(out.start, out.start + out.column_count))
            for out in outputs
        ]
        self._add_steps(_fuse_key_gathers(tracer.steps, outputs))

    def __call__(self, inputs: list[np.ndarray | None], thread_count: int = 0) -> list[np.ndarray]:
        """`inputs` starts with the arrays of `Candidates`, and is modified in place."""
        buffers = self._native.run(inputs, thread_count)
        return [buffers[index][:, columns] for index, columns in self._outputs]

    def _add_steps(self, steps: list[TracedStep]) -> None:
        last_uses = {
            arg.buffer: index
            for index, step in enumerate(steps)
            for arg in step.args
            if isinstance(arg, Proxy) and arg.buffer not in self._slots
        }
        expiring = defaultdict(list)
        for buffer, index in last_uses.items():
            if buffer.is_reusable:
                expiring[index].append(buffer)
        for index, (op, args) in enumerate(steps):
            try:
                self._add_step(op, args)
            except ValueError as error:  # The native builder validates shapes and dtypes.
                raise UnsupportedOpError(f"{op}: {error}") from error
            for buffer in expiring[index]:
                self._free_slots[buffer.row_kind, buffer.column_count].append(self._slots[buffer])

    def _add_step(self, op: str, args: tuple[Any, ...]) -> None:
        if op == "search_op":
            name, arrays, scalars = args
            self._native.search_op(name, list(map(self._to_operand, arrays)), scalars)
        elif (
            op == "gather_rows"
            and not isinstance(args[0], Proxy)
            and isinstance(matrix := self._packer.get_constant(args[0]), Int8Matrix)
        ):
            operands = map(self._to_operand, args[1:])
            self._native.gather_int8_rows(matrix.values, matrix.scales, *operands)
        elif op == "linear" and self._packer.is_sparse(args[1]):
            x, weights, _, out = args
            self._native.sparse_linear(*map(self._to_operand, (x, weights, out)))
        else:
            getattr(self._native, op)(*map(self._to_operand, args))

    def _allocate_slot(self, buffer: TracedBuffer, is_output: bool) -> int:
        row_kind = getattr(self._packer.kernels.RowKind, buffer.row_kind)
        flags = is_output, buffer.is_integer, buffer.is_contiguous
        return self._native.add_buffer(row_kind, buffer.column_count, *flags)

    def _get_slot(self, buffer: TracedBuffer) -> int:
        if buffer not in self._slots:
            free = self._free_slots[buffer.row_kind, buffer.column_count]
            can_reuse = free and buffer.is_reusable
            self._slots[buffer] = free.pop() if can_reuse else self._allocate_slot(buffer, False)
        return self._slots[buffer]

    def _to_operand(self, arg: Any) -> Any:
        kernels = self._packer.kernels
        match arg:
            case Proxy():
                layout_slot = -1 if arg.layout is None else self._get_slot(arg.layout.buffer)
                slot = self._get_slot(arg.buffer)
                return kernels.Operand(slot, arg.start, arg.column_count, layout_slot, arg.is_keys)
            case LinearWeights():
                return self._packer.get_packed(arg)
            case None:
                return kernels.Operand(-1, 0, 0, -1, False)
            case int() | float() | str():
                return arg
        slot = self._native.add_constant(self._packer.get_constant(arg))
        return kernels.Operand(slot, 0, 0, -1, False)
