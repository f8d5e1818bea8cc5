"""The training loop: update, log, evaluate, save, stop."""

import logging
import os
import time
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from functools import partial

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.batch import Batch, TokenCounts
from srcmtm.training.dev_loss import DevLoss
from srcmtm.training.dev_scoring import DevScorer, EvaluationInterrupted
from srcmtm.training.metrics import (
    UPDATES_PER_ROW,
    LogCallback,
    MetricsLog,
    accumulate_metrics,
    pop_log_row,
)
from srcmtm.training.optimizer import compute_learning_rate
from srcmtm.training.preparation import PreparedRun
from srcmtm.training.selection import ModelSelector
from srcmtm.training.state import TrainState
from srcmtm.training.stopping import StopCondition
from srcmtm.training.updater import PendingMetrics
from srcmtm.training.writer import CheckpointWriter, copy_to_host

MAX_CONSECUTIVE_SKIPS = 25
_log = logging.getLogger("srcmtm")


class TrainingLoop:
    """Every decision that the ranks must agree on depends only on all-reduced values."""

    def __init__(
        self,
        state: TrainState,
        prepared: PreparedRun,
        stop: StopCondition,
        callback: LogCallback | None,
    ) -> None:
        self._callback, self._dev_loss = callback, DevLoss(state, prepared)
        self._state, self._settings, self._stop = state, prepared.settings, stop
        self._progress, self._group, self._run = state.progress, state.group, state.run
        # On a CPU, a writer thread would compete with the compute threads.
        self._writer = CheckpointWriter(in_background=state.group.device.type != "cpu")
        scorer = DevScorer(prepared, state.group, state.dtype, stop.is_signalled)
        self._selector = ModelSelector(state, scorer, self._settings.dev.average, self._writer)
        self._has_checkpoint = state.run.checkpoint.exists()
        self._pending: list[tuple[PendingMetrics, TokenCounts]] = []
        self._previous_metrics: PendingMetrics | None = None
        self._consecutive_skips = 0
        self._last_save_time = self._last_flush_time = time.monotonic()

    def run(self) -> bool:
        """Returns whether training finished. If not, the same command resumes it."""
        progress = self._progress
        is_limit_raised = progress.finished_limit < self._state.max_updates
        if progress.finished_at == progress.update and is_limit_raised:
            progress.evaluations_since_best = 0  # Early stopping restarts.
        with self._stop.handle_signals():
            with closing(self._writer):
                is_trained = self._is_done() and progress.evaluated == progress.update
                finished = self._ensure_final_model() if is_trained else self._train()
            # torchrun ends all ranks when one exits, so each waits until the files are written.
            self._group.all_gather(None)
        _log.info(self._describe_exit(finished))
        return finished

    def _train(self) -> bool:
        with ExitStack() as stack:
            if self._group.is_rank_zero:
                tensorboard = self._settings.training.tensorboard
                self._metrics_log = MetricsLog(self._state, tensorboard, self._callback)
                stack.callback(self._metrics_log.close)
            batches = stack.enter_context(closing(self._state.iter_batches()))
            with suppress(EvaluationInterrupted):
                self._selector.resume()
                should_stop = False
                self._run_periodic_tasks()  # A signal may have interrupted them before a resume.
                while not (self._is_done() or should_stop):
                    should_stop = self._update(*next(batches))
                    self._run_periodic_tasks()
                if self._is_done():
                    return True
            self._save_checkpoint()
            if self._progress.unlogged:
                self._write_log_row()  # After the checkpoint, so a resumed run removes the row.
            with suppress(EvaluationInterrupted):
                self._selector.save_interim_model()
        return False

    def _ensure_final_model(self) -> bool:
        """Saves the final model if it is missing, or if a lowered limit has just ended the run."""
        progress = self._progress
        if not (self._selector.load_saved_model() and progress.finished_at == progress.update):
            try:
                self._selector.save_final_model()
            except EvaluationInterrupted:
                return False
            self._submit_checkpoint()
        return True

    def _is_done(self) -> bool:
        stops_early = 0 < self._settings.dev.patience <= self._progress.evaluations_since_best
        return stops_early or self._progress.update >= self._state.max_updates

    def _describe_exit(self, finished: bool) -> str:
        update = self._progress.update
        if not finished:
            message = f"stopped after update {update}; the same command resumes"
            if "TORCHELASTIC_RUN_ID" in os.environ:
                message += ". torchrun will report this stop as a failure, and exit with code 1"
            return message
        flag = "--max-updates" if self._settings.training.max_updates else "--max-epochs"
        if update >= self._state.max_updates:
            return f"finished at update {update}; raise {flag} to go on"
        return (
            f"stopped early at update {update}: dev BLEU has not improved in "
            f"{self._progress.evaluations_since_best} evaluations (dev.patience = "
            f"{self._settings.dev.patience}); raise dev.patience or {flag} to go on"
        )

    @property
    def _learning_rate(self) -> float:
        update, max_updates = self._progress.update, self._state.max_updates
        return compute_learning_rate(self._settings.optimizer, update, max_updates)

    def _update(self, batch: Batch, counts: TokenCounts) -> bool:
        """Returns whether any rank has requested a stop."""
        self._progress.update += 1
        self._progress.tokens += counts.tokens
        latest = self._state.updater.update(batch, self._learning_rate, self._stop.is_met)
        if self._previous_metrics is None:
            self._state.updater.reject_new_parameters()
        self._pending.append((latest, counts))
        # On a GPU, the host enqueues the next update before it reads the metrics of this one.
        readable = self._previous_metrics if self._group.device.type == "cuda" else latest
        self._previous_metrics = latest
        if readable is None:
            return False
        metrics = readable.read()
        self._consecutive_skips = self._consecutive_skips + 1 if metrics.skipped else 0
        if self._consecutive_skips >= MAX_CONSECUTIVE_SKIPS:
            raise SrcmtmError(
                f"the gradient was not finite in {MAX_CONSECUTIVE_SKIPS} updates in a row, up to "
                f"update {self._progress.update}: lower optimizer.learning_rate, "
                "or change --precision"
            )
        return metrics.stop_requests > 0

    def _run_periodic_tasks(self) -> None:
        update, training = self._progress.update, self._settings.training
        is_evaluation_due = update % self._settings.dev.every == 0 or self._is_done()
        if is_evaluation_due and self._progress.evaluated < update:
            self._evaluate()
        elif self._pending:
            if update % UPDATES_PER_ROW == 0:
                self._write_log_row()
            is_timer_due = 0 < 60 * training.save_minutes <= time.monotonic() - self._last_save_time
            if is_timer_due or (training.save_every and update % training.save_every == 0):
                self._save_checkpoint()

    def _evaluate(self) -> None:
        progress = self._progress
        self._flush_metrics()
        if not self._has_checkpoint:
            self._save_checkpoint()  # A run with a model but no checkpoint cannot be resumed.
        previous = progress.best, progress.evaluated, progress.evaluations_since_best
        scores = {"dev_loss": self._dev_loss.compute(self._stop.is_signalled)}
        scores["dev_bleu"] = self._selector.evaluate()
        if self._is_done():
            try:
                scores["model_bleu"] = self._selector.save_final_model()
            except EvaluationInterrupted:
                progress.best, progress.evaluated, progress.evaluations_since_best = previous
                raise
        self._write_log_row(**scores)
        self._save_checkpoint()

    def _flush_metrics(self) -> None:
        """Waits for the device, and adds the pending metrics and the elapsed time to `progress`."""
        if not self._pending:
            return
        for metrics, counts in self._pending:
            accumulate_metrics(self._progress, metrics.read(), counts)
        self._pending.clear()
        now = time.monotonic()
        self._progress.seconds += now - self._last_flush_time
        self._last_flush_time = now

    def _write_log_row(self, **scores: float | None) -> None:
        self._flush_metrics()
        row = pop_log_row(self._progress, self._state.method)
        if self._group.is_rank_zero:
            self._metrics_log.write({**row, "learning_rate": self._learning_rate, **scores})

    def _save_checkpoint(self) -> None:
        self._flush_metrics()
        if self._group.is_rank_zero:
            self._progress.log_bytes = self._run.log.stat().st_size
        self._submit_checkpoint()
        self._has_checkpoint, self._last_save_time = True, time.monotonic()

    def _submit_checkpoint(self) -> None:
        if self._group.is_rank_zero:
            tensors = copy_to_host(self._state.updater.optimizer.get_state())
            self._writer.submit(partial(self._run.save, tensors, deepcopy(self._progress)))
