"""Copies the last model to model/, and measures quality and speed on the dev set."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from srcmtm.building.context import BuildContext
from srcmtm.building.settings import STUDENT, TEACHER
from srcmtm.building.teachers import Teacher, translate_lines
from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import restore_directory
from srcmtm.evaluation.scores import compute_bleu, compute_chrf
from srcmtm.model.folder import CONFIG_FILE, SavedModel, read_config
from srcmtm.text.lines import read_parallel

_LATENCY_SENTENCES = 15
_MODEL_KEY = "installed model"
_BEFORE, _AFTER = "before", "after"


@dataclass(frozen=True)
class ModelMetrics:
    bleu: float
    chrf: float
    sentences_per_second: float  # With all lines in one call.
    milliseconds: float  # The median latency of one sentence.
    bleu_signature: str


def run_stage(context: BuildContext) -> None:
    context.record.figures = context.group.run_on_rank_zero(lambda: _save_and_measure(context))
    context.save_record()


def format_metrics(metrics: Mapping[str, ModelMetrics]) -> str:
    lines = [f"{'':8}{'BLEU':>7}{'chrF':>7}{'sentences/s':>14}{'ms for one':>13}"]
    for role, row in metrics.items():
        speeds = f"{row.sentences_per_second:14,.0f}{row.milliseconds:13.1f}"
        lines.append(f"{role:8}{row.bleu:7.1f}{row.chrf:7.1f}{speeds}")
    return "\n".join([*lines, f"BLEU is {next(iter(metrics.values())).bleu_signature}"])


def _save_and_measure(context: BuildContext) -> dict[str, dict[str, Any]]:
    directory, metrics = context.directory, context.record.figures
    saved = SavedModel.load(directory.path / context.request.final_role)
    check_model_directory(context)
    # model/ keeps any edits to its config until the model trains further.
    if _read_fingerprint(directory.model) != saved.fingerprint:
        for name in (STUDENT, _AFTER):
            metrics.pop(name, None)
        directory.write_record(context.record)
        saved.save(directory.model)
        context.record.identity[_MODEL_KEY] = saved.fingerprint
    models: dict[str, str | Path] = {TEACHER: directory.teacher, STUDENT: directory.model}
    if not context.request.build.student:
        initial = context.request.get_settings(TEACHER).training.init_model
        models = {_BEFORE: initial, _AFTER: directory.model}
    for name, path in models.items():
        if path and name not in metrics:
            is_teacher = name == TEACHER
            model = context.teacher if is_teacher else context.load_model(path, context.languages)
            metrics[name] = asdict(_measure_model(context, model))
    return {name: metrics[name] for name in models if name in metrics}


def check_model_directory(context: BuildContext) -> None:
    """Raises SrcmtmError if model/ holds a model that this build did not write."""
    directory, identity = context.directory, context.record.identity
    restore_directory(directory.model)
    fingerprint = _read_fingerprint(directory.model)
    if fingerprint in (None, identity.get(_MODEL_KEY)):
        return
    run = directory.student if context.request.build.student else directory.teacher
    if not fingerprint or fingerprint != _read_fingerprint(run / "model"):
        raise SrcmtmError(f"{directory.model} holds another model: move it elsewhere")
    identity[_MODEL_KEY] = fingerprint  # It must be recognised after the student trains further.
    directory.write_record(context.record)


def _read_fingerprint(model_directory: Path) -> str | None:
    """None for a missing or damaged model, and empty for an export or an unknown format."""
    if not (model_directory / CONFIG_FILE).is_file():
        return None
    is_known_format = False
    try:
        is_known_format = bool(read_config(model_directory / CONFIG_FILE))
        model = SavedModel.load(model_directory)
    except SrcmtmError:
        return None if is_known_format else ""
    return "" if model.is_exported else model.fingerprint


def _measure_model(context: BuildContext, model: Teacher) -> ModelMetrics:
    """Uses the model's default search. A warm-up pass compiles kernels and captures graphs."""
    sources, references = read_parallel(*context.dev_files)
    single_lines = [[line] for line in sources[:_LATENCY_SENTENCES]]
    for lines in [*single_lines, sources] if model.device.type == "cuda" else single_lines:
        translate_lines(model, lines)
    latency = statistics.median(_time_translation(model, lines)[1] for lines in single_lines)
    hypotheses, seconds = _time_translation(model, sources)
    bleu = compute_bleu(hypotheses, references, context.languages[1])
    chrf, throughput = compute_chrf(hypotheses, references), len(sources) / seconds
    return ModelMetrics(bleu.value, chrf.value, throughput, 1000 * latency, bleu.signature)


def _time_translation(model: Teacher, lines: Sequence[str]) -> tuple[list[str], float]:
    start_time = time.perf_counter()
    return translate_lines(model, lines), time.perf_counter() - start_time
