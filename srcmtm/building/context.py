"""The state and the operations that the stages of a build share."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

from srcmtm.building.directory import BuildDirectory, CorpusSummary, FilePair, get_file_pair
from srcmtm.building.schedule import Planner
from srcmtm.building.settings import BuildRequest
from srcmtm.building.teachers import Teacher, load_teacher
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.run_directory import RunDirectory
from srcmtm.training.stopping import StopCondition
from srcmtm.training.trainer import train

_log = logging.getLogger("srcmtm")


class BuildStopped(Exception):
    """A signal or `training.max_minutes` stopped the build, and its progress is saved."""


class BuildContext:
    """Every rank calls each method and holds the same record. Rank 0 writes the record."""

    def __init__(
        self,
        request: BuildRequest,
        directory: BuildDirectory,
        group: ProcessGroup,
        stop_condition: StopCondition,
    ) -> None:
        self.request, self.directory, self.group = request, directory, group
        self.stop_condition, self.seed = stop_condition, request.shared.training.seed
        self.record = group.run_on_rank_zero(directory.read_record)
        self.planner = Planner(request, group.world_size if group.device.type == "cuda" else 0)
        self.thread_count = request.shared.training.threads or len(os.sched_getaffinity(0))

    @property
    def corpus(self) -> CorpusSummary:
        return CorpusSummary(**self.record.corpus)

    @property
    def languages(self) -> tuple[str, str]:
        return self.corpus.source_language, self.corpus.target_language

    @property
    def dev_files(self) -> FilePair:
        """Without references, the targets are the teacher's translations."""
        sources, references = get_file_pair(self.directory.data, "dev")
        translations = self.directory.distilled / "dev.tgt"
        return sources, references if self.corpus.has_references else translations

    @cached_property
    def teacher(self) -> Teacher:
        return self.load_model(self.request.build.teacher or self.directory.teacher, self.languages)

    def load_model(self, model: str | Path, languages: tuple[str, str]) -> Teacher:
        """Uses the device's default precision: --precision applies only to training."""
        return load_teacher(model, languages, str(self.group.device))

    def save_record(self) -> None:
        self.group.run_on_rank_zero(lambda: self.directory.write_record(self.record))

    @contextmanager
    def record_stage(self, name: str) -> Iterator[None]:
        """Accumulates the stage's duration until it finishes for the first time."""
        start_time, record = time.monotonic(), self.record
        was_finished, is_stopped = name in record.finished, False
        try:
            yield
        except BuildStopped:
            is_stopped = True
        if not was_finished:
            record.seconds[name] = record.seconds.get(name, 0) + time.monotonic() - start_time
            record.finished += [] if is_stopped else [name]
            self.save_record()
        if is_stopped:
            raise BuildStopped

    def train_model(
        self,
        role: str,
        create_plan: Callable[[], dict[str, Any]],
        training_files: Sequence[FilePair],
        fixed: Mapping[str, Any],
    ) -> None:
        """Trains the teacher or the student. A run that has progress keeps its stored plan."""
        run, plans = RunDirectory(self.directory.path / role), self.record.plans
        if role not in plans or not self.group.run_on_rank_zero(run.has_progress):
            plans[role] = self.group.run_on_rank_zero(create_plan)
            self.save_record()
        fixed = {
            "data.src": [sources for sources, _ in training_files],
            "data.tgt": [targets for _, targets in training_files],
            "data.dev_src": self.dev_files[0],
            "data.dev_tgt": self.dev_files[1],
            "data.src_lang": self.languages[0],
            "data.tgt_lang": self.languages[1],
            **dict.fromkeys(("data.input", "data.dev_input", "data.columns"), ""),
            "training.max_minutes": self.stop_condition.get_remaining_minutes(),
            **fixed,
        }
        with nullcontext() if role == self.request.final_role else _suppress_limit_hint():
            if not train(self.request.get_settings(role, plans[role], fixed), run.path).finished:
                raise BuildStopped


@contextmanager
def _suppress_limit_hint() -> Iterator[None]:
    """A finished run logs which limit to raise. In a build, only the last model's can rise."""

    def truncate_message(record: logging.LogRecord) -> bool:
        record.msg = str(record.msg).partition("; raise ")[0]
        return True

    _log.addFilter(truncate_message)
    try:
        yield
    finally:
        _log.removeFilter(truncate_message)
