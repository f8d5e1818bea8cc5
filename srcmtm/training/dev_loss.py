"""The loss on the dev set, without dropout and with the same masks at every evaluation."""

import math
from collections.abc import Callable

import numpy as np
import torch

from srcmtm.common.trees import map_tree
from srcmtm.data.order import EpochOrder
from srcmtm.data.shapes import DynamicShapes
from srcmtm.data.store import CorpusSide
from srcmtm.model.packing import Packed
from srcmtm.training.dev_scoring import EvaluationInterrupted
from srcmtm.training.finetuning import protect_pairs
from srcmtm.training.objectives import Objective, create_method
from srcmtm.training.preparation import PreparedRun
from srcmtm.training.state import TrainState
from srcmtm_kernels.offsets import compute_offsets


class _InMemorySide(CorpusSide):
    def __init__(self, sentences: list[list[int]]) -> None:
        self._tokens, lengths = Packed.from_sequences(sentences)
        self._offsets, self.token_count = compute_offsets(lengths), len(self._tokens)


class DevLoss:
    """Uses the stock objective, so runs are comparable, and a subclass's hooks see no dev text."""

    def __init__(self, state: TrainState, prepared: PreparedRun) -> None:
        settings, tokenizer = prepared.settings, state.live_model.tokenizer
        lines = protect_pairs(state.live_model, (prepared.dev_sources, prepared.dev_references))
        sides = tokenizer.encode(lines[0]), tokenizer.encode_targets(lines[1])
        pairs = [
            pair
            for pair in zip(*sides, strict=True)
            if all(0 < len(tokens) <= settings.model.max_length for tokens in pair)
        ]
        source, target = (_InMemorySide([pair[side] for pair in pairs]) for side in (0, 1))
        self._state = state
        self._method = create_method(Objective(state.method.settings), state.setup)
        self._batcher = state.batcher._replace(
            source=source, target=target, method=self._method, shapes=DynamicShapes(), seed=0
        )
        self._order = EpochOrder(target.get_lengths(), settings.training.batch_tokens, seed=0)

    def compute(self, is_signalled: Callable[[], bool]) -> float | None:
        """Every rank calls it. Returns None if no pair fits the model, or the loss overflows."""
        model, group, names = self._state.model, self._state.group, self._method.metric_names
        totals, predicted_count = torch.zeros(len(names), device=group.device), 0
        metrics, scale = dict(zip(names, totals, strict=True)), totals.new_ones(())
        dropout, model.dropout = model.dropout, 0.0
        for index in range(self._order.updates_per_epoch):
            if is_signalled():
                break
            batch, counts = self._batcher.build_batch(index, self._order.get_indices(index))
            batch = map_tree(lambda tensor: tensor.to(group.device), batch, torch.Tensor)
            with torch.no_grad():
                self._method.accumulate_gradients(model, batch, scale, metrics)
            predicted_count += counts.masked
        model.dropout = dropout
        total = sum(value.item() for name, value in metrics.items() if name.endswith("_loss"))
        total, signal_count = np.sum(group.all_gather((total, is_signalled())), axis=0).tolist()
        if signal_count:
            raise EvaluationInterrupted
        return total / predicted_count if predicted_count and math.isfinite(total) else None
