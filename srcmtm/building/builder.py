"""`build`: plans the stages that turn a corpus into a fast model, and runs them in order."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from srcmtm.building.context import BuildContext, BuildStopped
from srcmtm.building.directory import BuildDirectory
from srcmtm.building.settings import ROLES, STUDENT, TEACHER, BuildRequest
from srcmtm.building.stages import corpus, distillation, evaluation, recombination, student, teacher
from srcmtm.common.devices import set_thread_count
from srcmtm.common.progress import format_duration
from srcmtm.training.distributed import join_process_group
from srcmtm.training.stopping import StopCondition
from srcmtm.training.trainer import check_optional_packages

type File = str | os.PathLike[str]
_log = logging.getLogger("srcmtm")


@dataclass(frozen=True)
class BuildOutcome:
    model: Path
    finished: bool
    """False after a signal or `training.max_minutes`. The same call then resumes."""
    figures: Mapping[str, evaluation.ModelMetrics]
    """The dev set metrics of the `teacher` and the `student`, or else `before` and `after`."""
    seconds: Mapping[str, float]
    """The duration of each stage."""
    heading: str = ""

    def __str__(self) -> str:
        return f"{self.heading}\n{evaluation.format_metrics(self.figures)}" if self.figures else ""


class BuildStage(NamedTuple):
    name: str  # A key in build.json.
    description: str
    run: Callable[[BuildContext], None]


def build(
    out: File,
    *,
    src: File | Sequence[File] | None = None,
    tgt: File | Sequence[File] | None = None,
    input: File | Sequence[File] | None = None,
    mono: File | Sequence[File] | None = None,
    dev_src: File | None = None,
    dev_tgt: File | None = None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
    teacher: File | None = None,
    init_model: File | None = None,
    student: bool | None = None,
    preset: str | None = None,
    config: File | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> BuildOutcome:
    """Builds a model in `out`, or resumes the build there. Under torchrun, every rank calls it.

    The keywords are the flags of `srcmtm build`. `overrides` takes any setting by its dotted name.
    """
    settings: dict[str, Any] = {"data.src": src, "data.tgt": tgt, "data.input": input}
    settings |= {"data.dev_src": dev_src, "data.dev_tgt": dev_tgt}
    settings |= {"data.src_lang": src_lang, "data.tgt_lang": tgt_lang}
    settings |= {"build.mono": mono, "build.teacher": teacher}
    settings |= {"training.init_model": init_model, "build.student": student}
    settings = {name: value for name, value in settings.items() if value is not None}
    return run_build(BuildRequest(preset, config, {**(overrides or {}), **settings}), Path(out))


def run_build(request: BuildRequest, output_directory: Path) -> BuildOutcome:
    training, directory = request.shared.training, BuildDirectory(output_directory)
    stop_condition = StopCondition(training.max_minutes)
    set_thread_count(training.threads)
    for role in ROLES:
        check_optional_packages(request.get_settings(role))
    with join_process_group(training.device) as group, ExitStack() as stack:
        group.run_on_rank_zero(lambda: corpus.get_input_files(request))
        group.run_on_rank_zero(lambda: stack.enter_context(directory.lock()))
        context = BuildContext(request, directory, group, stop_condition)
        group.run_on_rank_zero(lambda: evaluation.check_model_directory(context))
        try:
            _run_stages(context, _plan_stages(request))
        except BuildStopped:
            _log.info("the build is not finished; the same command resumes it")
            return BuildOutcome(directory.model, False, {}, context.record.seconds)
    record, summary = context.record, context.corpus
    metrics = {role: evaluation.ModelMetrics(**values) for role, values in record.figures.items()}
    suffix = "" if summary.has_references else ", against the teacher's translations"
    heading = f"On {summary.dev_pairs:,} dev sentences that this build did not train on{suffix}:"
    return BuildOutcome(directory.model, True, metrics, record.seconds, heading)


def _plan_stages(request: BuildRequest) -> list[BuildStage]:
    settings, objective = request.build, request.get_settings(STUDENT).objective.name
    stages = [("corpus", f"read{' and clean' * settings.clean} the corpus", corpus.run_stage)]
    if not settings.teacher:
        initial = request.get_settings(TEACHER).training.init_model
        description = f"train a left-to-right {'teacher' if settings.student else 'model'}"
        description = f"fine-tune {initial}" if initial else description
        stages.append(("teacher", description, teacher.run_stage))
    if not settings.student:
        stages.append(("figures", "measure the model", evaluation.run_stage))
        return [BuildStage(*stage) for stage in stages]
    description = f"translate the source text with {settings.teacher or 'the teacher'}"
    stages.append(("distillation", description, distillation.run_stage))
    if settings.recombine == "always" or (settings.recombine == "auto" and not settings.mono):
        description = "add recombined sources, if the corpus is small"
        stages.append(("recombination", description, recombination.run_stage))
    stages.append(("student", f"train and tune a {objective} student", student.run_stage))
    stages.append(("figures", "measure the teacher and the student", evaluation.run_stage))
    return [BuildStage(*stage) for stage in stages]


def _run_stages(context: BuildContext, stages: Sequence[BuildStage]) -> None:
    record, group = context.record, context.group
    _log.info(f"building {context.directory.model} on {group.world_size} × {group.device.type}:")
    for index, stage in enumerate(stages, 1):
        _log.info(f"  {index}. {stage.description}{' (done)' * (stage.name in record.finished)}")
    for index, stage in enumerate(stages, 1):
        if stage.name not in record.finished:
            _log.info(f"\nstage {index} of {len(stages)}: {stage.description}")
        with context.record_stage(stage.name):
            stage.run(context)
    durations = (f"{stage.name} {format_duration(record.seconds[stage.name])}" for stage in stages)
    total_duration = format_duration(sum(record.seconds.values()))
    _log.info(f"\nthe build took {total_duration}: {', '.join(durations)}")
