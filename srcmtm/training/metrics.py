"""Training metrics, written to RUN/log.jsonl, to stderr and optionally to TensorBoard."""

import json
from collections.abc import Callable
from importlib import import_module
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.progress import ProgressLogger
from srcmtm.data.batch import TokenCounts
from srcmtm.training.checkpoint import TrainingProgress
from srcmtm.training.objectives.method import TrainingMethod
from srcmtm.training.state import TrainState
from srcmtm.training.updater import UpdateMetrics

UPDATES_PER_ROW = 10
type LogCallback = Callable[[dict[str, Any]], object]


def accumulate_metrics(
    progress: TrainingProgress, metrics: UpdateMetrics, counts: TokenCounts
) -> None:
    if metrics.skipped:
        progress.skipped += 1
        return
    values = metrics.totals | counts._asdict()
    for name, value in (values | {"gradient_norm": metrics.gradient_norm, "updates": 1}).items():
        progress.unlogged[name] = progress.unlogged.get(name, 0) + value


def pop_log_row(progress: TrainingProgress, method: TrainingMethod) -> dict[str, Any]:
    """Consumes `unlogged`. Losses are per predicted token, or null if every update was skipped."""
    totals, progress.unlogged = progress.unlogged, {}
    row: dict[str, Any] = {"update": progress.update, "loss": None}
    if totals:
        names = (name for name in method.metric_names if name.endswith("_loss"))
        losses = {name: totals[name] / totals["masked"] for name in names}
        row |= {"loss": sum(losses.values()), **losses}
        row["review_accuracy"] = method.compute_review_accuracy(totals)
        row["gradient_norm"] = totals["gradient_norm"] / totals["updates"]
    return row | {
        "tokens": progress.tokens,
        "seconds": progress.seconds,
        "skipped": progress.skipped,
    }


def import_summary_writer() -> Any:
    try:
        return import_module("torch.utils.tensorboard").SummaryWriter
    except ImportError:
        message = "training.tensorboard needs the package: pip install tensorboard"
        raise SrcmtmError(message) from None


class MetricsLog:
    """Removes the rows that were written after the checkpoint, since their updates run again."""

    def __init__(self, state: TrainState, tensorboard: bool, callback: LogCallback | None) -> None:
        run, progress, self._callback = state.run, state.progress, callback
        self._file = run.log.open("ab", buffering=0)
        self._file.truncate(min(progress.log_bytes, run.log.stat().st_size))
        self._board, self._initial_tokens = None, progress.tokens
        if tensorboard:
            self._board = import_summary_writer()(run.tensorboard, purge_step=progress.update + 1)
        self._console = ProgressLogger("update", state.max_updates, console=True)
        self._console.skip(progress.update)

    def write(self, row: dict[str, Any]) -> None:
        self._file.write(json.dumps(row).encode() + b"\n")
        for name, value in row.items():
            if self._board and value is not None and name != "update":
                self._board.add_scalar(name, value, row["update"])
        loss = "skipped" if row["loss"] is None else f"{row['loss']:.3f}"
        throughput = (row["tokens"] - self._initial_tokens) / self._console.elapsed_seconds
        update_count = row["update"] - self._console.count
        self._console.advance(update_count, f"loss {loss}", f"{throughput:,.0f} tokens/s")
        if self._callback:
            self._callback(row)

    def close(self) -> None:
        self._console.close()
        self._file.close()
        if self._board:
            self._board.close()
