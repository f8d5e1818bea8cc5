"""Mixed precision: float32 weights and gradients in flat buffers, and 16-bit working copies."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

_ALIGNMENT = 64


class FlatWeights:
    """Moves a model's parameters into flat buffers, so that one operation updates all of them.

    Matrices precede vectors. The model gets copies of the matrices in `dtype`, and the float32
    master vectors. Every `.grad` is a float32 view of `reduction_buffer`, which ends with
    `metric_count` values, which the gradient's all-reduce sums too. `extra_parameters` are a
    custom objective's. They follow the vectors, and are treated like them.
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        dtype: torch.dtype,
        metric_count: int,
        extra_parameters: Mapping[str, nn.Parameter] | None = None,
    ) -> None:
        extra_parameters = dict(extra_parameters or {})
        parameters = dict(sorted(model.named_parameters(), key=lambda item: -item[1].ndim))
        self._layout: dict[str, tuple[int, torch.Size]] = {}
        size = self.matrix_size = 0
        for name, parameter in (parameters | extra_parameters).items():
            self._layout[name] = size, parameter.shape
            size += -(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT
            if parameter.ndim == 2 and name in parameters:
                self.matrix_size = size
        self.master = torch.zeros(size, device=device)
        self.reduction_buffer = torch.zeros(size + metric_count, device=device)
        self.gradient, self.metrics = self.reduction_buffer.split([size, metric_count])
        for name, view in self.get_views(self.master).items():
            view.copy_(
                (extra_parameters if name in extra_parameters else parameters)[name].detach()
            )
        self._working_copy = self.master[: self.matrix_size].to(dtype)
        views = {
            name: self._get_view(self._working_copy if parameter.ndim == 2 else self.master, name)
            for name, parameter in parameters.items()
        }
        model.load_state_dict(views, assign=True)
        for name, parameter in extra_parameters.items():
            parameter.data = self._get_view(self.master, name)
        for name, parameter in (*model.named_parameters(), *extra_parameters.items()):
            parameter.grad_dtype = None
            parameter.grad = self._get_view(self.gradient, name)

    def get_views(self, buffer: Tensor) -> dict[str, Tensor]:
        """Returns one view per parameter of a `buffer` that has the layout of `master`."""
        return {name: self._get_view(buffer, name) for name in self._layout}

    def get_offset(self, prefix: str) -> int:
        """Returns the offset of the first matrix whose name starts with `prefix`."""
        return min(offset for name, (offset, _) in self._layout.items() if name.startswith(prefix))

    def update_working_copy(self) -> None:
        if self._working_copy.dtype != self.master.dtype:
            self._working_copy.copy_(self.master[: self.matrix_size])

    def _get_view(self, buffer: Tensor, name: str) -> Tensor:
        offset, shape = self._layout[name]
        return buffer[offset : offset + shape.numel()].view(shape)
