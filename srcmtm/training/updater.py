"""One update: the forward and backward passes, the all-reduce, and the optimizer step."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.trees import map_tree
from srcmtm.data.batch import Batch
from srcmtm.model.torch_transformer import TorchTransformer
from srcmtm.runtime.cuda.capture import CudaGraph
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.objectives.method import TrainingMethod
from srcmtm.training.objectives.trainable import find_parameters
from srcmtm.training.optimizer import Optimizer
from srcmtm.training.reduction import GradientReducer
from srcmtm.training.settings import Settings
from srcmtm.training.weights import FlatWeights
from srcmtm_kernels.attention import is_capturable


class UpdateMetrics(NamedTuple):
    """The metrics of one update, summed over all ranks."""

    totals: dict[str, float]
    stop_requests: float
    gradient_norm: float

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.gradient_norm)


class PendingMetrics:
    """An asynchronous copy of the metrics to the host. Only `read` waits for the device."""

    def __init__(self, names: tuple[str, ...], values: Tensor) -> None:
        self._names, self._values = names, values.to("cpu", non_blocking=True)
        self._event = torch.cuda.current_stream().record_event() if values.is_cuda else None

    def read(self) -> UpdateMetrics:
        if self._event:
            self._event.synchronize()
        *totals, stop_requests, norm = self._values.tolist()
        return UpdateMetrics(dict(zip(self._names, totals, strict=True)), stop_requests, norm)


class Updater:
    def __init__(
        self,
        model: TorchTransformer,
        method: TrainingMethod,
        settings: Settings,
        group: ProcessGroup,
        dtype: torch.dtype,
    ) -> None:
        self._names = method.metric_names
        self._find_parameters = partial(find_parameters, method.objective, model, group.device)
        self._extra_parameters = extra = self._find_parameters()
        # The last metric counts the ranks that request a stop.
        self.weights = FlatWeights(model, group.device, dtype, len(self._names) + 1, extra)
        if extra:  # Each rank may have drawn other initial values.
            values = group.run_on_rank_zero(
                lambda: [p.detach().cpu().clone() for p in extra.values()]
            )
            for parameter, value in zip(extra.values(), values, strict=True):
                parameter.detach().copy_(value)
        self._reducer = GradientReducer(self.weights, group)
        if group.is_distributed and not method.is_custom:  # A subclass may add backward passes.
            self._reducer.enable_overlap(model)
        self.optimizer = Optimizer(self.weights, settings.optimizer, dtype == torch.float16)
        self.uses_cuda_graph = (
            group.device.type == "cuda"
            and settings.training.cuda_graphs
            and method.objective.replayable
            and is_capturable(model.token_embedding, model.config.width // model.config.heads)
        )
        # A bound method would put the graph in a reference cycle, and the garbage collector
        # could then destroy it during the capture of another graph.
        scale = self.optimizer.loss_scale
        eager = partial(_compute_gradient, model, method, self.weights, self._reducer, scale)
        self.compute_gradient = eager
        # The whole update is one graph, so no replay overwrites activations before their backward.
        self._run_passes = CudaGraph(eager, group.device) if self.uses_cuda_graph else eager

    def update(
        self, batch: Batch, learning_rate: float, should_stop: Callable[[], bool] = bool
    ) -> PendingMetrics:
        self._run_passes(batch)
        if should_stop():
            self.weights.metrics[-1].fill_(1)
        self._reducer.finish_reduction()
        norm = self.optimizer.step(learning_rate)
        return PendingMetrics(self._names, torch.cat([self.weights.metrics, norm[None]]))

    def reject_new_parameters(self) -> None:
        for name in self._find_parameters().keys() - self._extra_parameters.keys():
            raise SrcmtmError(
                f"{name} was created during an update, so it would not be trained: "
                "create it in __init__ or create_modules"
            )


def _compute_gradient(
    model: TorchTransformer,
    method: TrainingMethod,
    flat: FlatWeights,
    reducer: GradientReducer,
    scale: Tensor,
    batch: Batch,
) -> None:
    """Writes this rank's gradient, multiplied by `scale`, and its metrics to the flat buffer."""
    flat.reduction_buffer.zero_()
    reducer.remaining_encoder_passes = len(batch.micro_batches)
    batch = map_tree(lambda tensor: tensor.to(scale.device, non_blocking=True), batch, Tensor)
    metrics = dict(zip(method.metric_names, flat.metrics[:-1], strict=True))
    method.accumulate_gradients(model, batch, (scale / batch.predicted_total).squeeze(), metrics)
