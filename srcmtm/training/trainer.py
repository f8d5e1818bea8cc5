"""`train`: from raw parallel text to a model directory."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from srcmtm.common.devices import choose_device, is_out_of_memory, set_thread_count
from srcmtm.common.errors import SrcmtmError
from srcmtm.training.distributed import join_process_group
from srcmtm.training.loop import TrainingLoop
from srcmtm.training.metrics import LogCallback, import_summary_writer
from srcmtm.training.objectives import Objective, create_objective, record_objective
from srcmtm.training.optimizer import import_apex_adam
from srcmtm.training.preparation import PreparedRun, prepare_run
from srcmtm.training.run_directory import RunDirectory
from srcmtm.training.settings import Settings
from srcmtm.training.state import TrainState
from srcmtm.training.stopping import StopCondition
from srcmtm_kernels.backend import keep_freed_memory


@dataclass(frozen=True)
class TrainResult:
    model: Path
    updates: int
    finished: bool
    """False after a signal or `training.max_minutes`. The same call then resumes."""


def check_optional_packages(settings: Settings) -> None:
    if settings.optimizer.name == "apex":
        import_apex_adam(choose_device(settings.training.device))
    if settings.training.tensorboard:
        import_summary_writer()


def train(
    settings: Settings,
    out: str | os.PathLike[str],
    objective: Objective | None = None,
    callback: LogCallback | None = None,
) -> TrainResult:
    """Trains into `out`, or resumes the run there. Under torchrun, every rank calls it.

    Rank 0 calls `callback` with each row of the log.
    """
    stop, run = StopCondition(settings.training.max_minutes), RunDirectory(Path(out))
    objective = objective or create_objective(settings)
    settings = record_objective(settings, objective)
    set_thread_count(settings.training.threads)
    check_optional_packages(settings)
    with join_process_group(settings.training.device) as group, ExitStack() as stack:

        def lock_and_prepare() -> tuple[Settings | None, PreparedRun]:
            stack.enter_context(run.lock())
            identity = objective.get_identity(settings.objective)
            return run.load_previous_settings(), prepare_run(settings, run, identity)

        previous, prepared = group.run_on_rank_zero(lock_and_prepare)
        if group.device.type == "cpu":
            keep_freed_memory()
        advice = "the model itself does not fit; choose a smaller --preset or model.width"
        try:
            state = TrainState(prepared.settings, objective, run, group)
            advice = (
                f"raise --micro-batches above {state.batcher.micro_batch_count}, which leaves the "
                "result the same, and repeat the command"
            )
            if previous and not state.progress.finished_limit:  # The checkpoint does not have it.
                epoch_size = state.order.updates_per_epoch
                state.progress.finished_limit = previous.training.get_max_updates(epoch_size)
            state.log_summary()
            finished = TrainingLoop(state, prepared, stop, callback).run()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise SrcmtmError(f"out of memory on {group.device}: {advice}") from None
    return TrainResult(run.model, state.progress.update, finished)
