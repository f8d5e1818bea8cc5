"""The gradient's all-reduce, overlapped with the last backward pass of an update."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from srcmtm.model.transformer import Stream
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.weights import FlatWeights


class GradientReducer:
    """Sums `weights.reduction_buffer` over all ranks.

    An update ends with the encoder's backward for its last micro-batch. When that reaches a layer's
    output, the matrices of all later layers and of the decoder have their final gradients. So each
    layer's output starts the reduction of one bucket. On a GPU it only records an event, which a
    side stream waits for: NCCL is never captured in a CUDA graph.
    """

    def __init__(self, weights: FlatWeights, group: ProcessGroup) -> None:
        self._weights, self._group = weights, group
        self._remainder = [weights.reduction_buffer]
        self._events: list[tuple[torch.cuda.Event, Tensor]] = []
        self._pending_waits: list[Callable[[], None]] = []
        self.remaining_encoder_passes = 0
        """Set it to the micro-batch count before each update."""

    def enable_overlap(self, model: Any) -> None:
        buffer, end = self._weights.reduction_buffer, self._weights.matrix_size
        layers, is_cuda = model.encoder.layers, self._group.device.type == "cuda"
        self._stream = torch.cuda.Stream(self._group.device, priority=-1) if is_cuda else None
        layers[0].self_attention.register_forward_pre_hook(self._count_encoder_pass)
        for index in reversed(range(len(layers))):
            prefix = f"encoder.layers.{index + 1}." if index + 1 < len(layers) else "decoder."
            start = self._weights.get_offset(prefix)
            on_ready: Callable[[], None] = partial(self._start_reduction, buffer[start:end])
            if is_cuda:
                event = torch.cuda.Event(external=True)  # Each replay of a graph records it.
                self._events.append((event, buffer[start:end]))
                on_ready = event.record
            layers[index].feed_forward.register_forward_hook(partial(self._watch_output, on_ready))
            end = start
        self._remainder = [buffer[:end], buffer[self._weights.matrix_size :]]

    def finish_reduction(self) -> None:
        if self._events and self._stream:
            with torch.cuda.stream(self._stream):
                for event, bucket in self._events:
                    self._stream.wait_event(event)
                    self._group.all_reduce(bucket)
            torch.cuda.current_stream().wait_stream(self._stream)
        while self._pending_waits:
            self._pending_waits.pop(0)()
        for bucket in self._remainder:
            self._group.all_reduce(bucket)

    def _count_encoder_pass(self, *_: Any) -> None:
        self.remaining_encoder_passes -= 1

    def _watch_output(self, on_ready: Callable[[], None], _: Any, __: Any, output: Stream) -> None:
        if self.remaining_encoder_passes == 0 and output.normed.requires_grad:
            output.normed.register_hook(lambda _: on_ready())

    def _start_reduction(self, bucket: Tensor) -> None:
        self._pending_waits.append(self._group.start_all_reduce(bucket))
