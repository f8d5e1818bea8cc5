"""Compares models, and writes the results as JSON and as one self-contained HTML page."""

import json
import logging
import os
import re
from collections.abc import Callable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import jinja2

from srcmtm.alignment.bitext import MAX_SENTENCE_TOKENS, Bitext
from srcmtm.alignment.statistics import measure_diversity
from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import OutputFile
from srcmtm.evaluation.plots import plot_bleu
from srcmtm.evaluation.scores import compute_p_value, compute_repetition_rate, create_bleu_metric
from srcmtm.evaluation.seeds import group_seeds
from srcmtm.evaluation.study import STUDY_CLASSES, ModelStudy, Options
from srcmtm.text.languages import get_path_language
from srcmtm.text.lines import check_parallel, encode_lines, read_file_blocks
from srcmtm.text.subwords import merge_subwords
from srcmtm.translation.translator import Translator

_HTML_FILE, _JSON_FILE = "report.html", "report.json"
_TRANSLATIONS_DIRECTORY = "translations"
_MAX_ALIGNED_PAIRS = 200_000


def compare_models(
    paths: Sequence[Path],
    load_translator: Callable[[Path], Translator],
    sources: list[str],
    references: list[str],
    length_beam: int = 5,
    example_line: int | None = None,
    dev_bleu: float | None = None,
    iterations: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Significance is tested against the first model. `example_line` counts from 1."""
    references, counts = [*map(merge_subwords, references)], sorted({*(iterations or (1, 4, 10))})
    if example_line is None:
        by_length = sorted(range(len(sources)), key=lambda index: len(sources[index]))
        example_line = 1 + by_length[len(sources) * 2 // 3]
    if not 1 <= example_line <= len(sources):
        raise SrcmtmError(f"--example must be a line from 1 to {len(sources)}, not {example_line}")
    source, reference = sources[example_line - 1], references[example_line - 1]
    studies = []
    for translator in map(load_translator, paths):  # Rejects an invalid model before any work.
        study_class = STUDY_CLASSES.get(translator.metadata.decoding, ModelStudy)
        studies.append(study_class(translator, sources, references, length_beam, counts))
    models, baseline = list[dict[str, Any]](), studies[0]
    for name, path, study in zip(_get_display_names(paths), paths, studies, strict=True):
        logging.getLogger("srcmtm").info(f"measuring {name}")
        quality = [
            study.measure_quality(decoding, options)
            | {"p_value": _test_significance(baseline, study, options)}
            for decoding, options in study.get_decodings().items()
        ]
        training = study.measure_training(_get_run_directory(path))
        model = {"name": name, "quality": quality, "training": training}
        models.append(model | {"by_length": study.measure_by_length()})
        models[-1] |= study.measure_refinement(source)
    return {
        "sentences": len(sources),
        "length_beam": length_beam,
        "iterations": counts,
        "hardware": f"{baseline.translator.device}, {baseline.translator.precision}",
        "speed_baseline": _add_speed_ups(models),
        "dev_bleu_target": _add_flops_to_target(models, dev_bleu),
        "reference_repeats": compute_repetition_rate(references, baseline.language).value,
        "example": {"line": example_line, "source": source, "reference": reference},
        "models": models,
        "seed_groups": group_seeds(models, list(map(_get_run_directory, paths))),
    }


def compare_corpora(source_path: Path, target_paths: Sequence[Path]) -> list[dict[str, Any]]:
    """Measures the diversity of each translation of a training corpus, on its first pairs."""
    sources, *translations = map(_read_tokenized, (source_path, *target_paths))
    for path, lines in zip(target_paths, translations, strict=True):
        check_parallel(source_path, len(sources), path, len(lines))
    return [
        {"name": name, **measure_diversity(Bitext.from_lines(sources, lines))}
        for name, lines in zip(_get_display_names(target_paths), translations, strict=True)
    ]


def check_report_directory(directory: Path, input_paths: Sequence[Path | None] = ()) -> None:
    """Raises if `directory` cannot be created, or if the report would replace a user's file."""
    existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise SrcmtmError(f"--out {directory}: {existing} is a file, or a read-only directory")
    if existing == directory:
        for name in (_JSON_FILE, _HTML_FILE):
            OutputFile(directory / name, name).check(input_paths)


def write_report(results: dict[str, Any], directory: Path) -> Path:
    check_report_directory(directory)
    models, loader = results["models"], jinja2.PackageLoader("srcmtm.evaluation", ".")
    curves = {row["name"]: row["training"]["dev_curve"] for row in models if row["training"]}
    by_length = {row["name"]: row["by_length"] for row in models}
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    page = environment.get_template(_HTML_FILE).render(
        results,
        dev_plot=plot_bleu(curves, "flops", "training FLOPs", "dev BLEU") if curves else "",
        length_plot=plot_bleu(by_length, "words", "words in the reference", "BLEU"),
    )
    translations = _extract_translations(models)
    (directory / _TRANSLATIONS_DIRECTORY).mkdir(parents=True, exist_ok=True)
    contents = {_JSON_FILE: json.dumps(results, indent=1, ensure_ascii=False), _HTML_FILE: page}
    for name, text in contents.items():
        OutputFile(directory / name, name).write(text.encode())
    for name, lines in translations.items():
        OutputFile(directory / name, "report translation").write(encode_lines(lines))
    return directory / _HTML_FILE


def _extract_translations(models: list[dict[str, Any]]) -> dict[str, list[str]]:
    """Replaces each row's `translations` with `translation_file`, and returns them by that path."""
    translations = {}
    for index, model in enumerate(models, 1):
        for row in model["quality"]:
            if "translations" in row:
                stem = re.sub(r"\W+", "-", f"{index} {model['name'][-50:]} {row['decoding']}")
                row["translation_file"] = path = f"{_TRANSLATIONS_DIRECTORY}/{stem}.txt"
                translations[path] = row.pop("translations")
    return translations


def _read_tokenized(path: Path) -> list[str]:
    lines = list(islice(chain.from_iterable(read_file_blocks(path)), _MAX_ALIGNED_PAIRS))
    tokenize = create_bleu_metric(get_path_language(path), text=lines).tokenizer
    return [
        " ".join(tokenize(merge_subwords(line)).split()[:MAX_SENTENCE_TOKENS]) for line in lines
    ]


def _get_run_directory(path: Path) -> Path:
    path = path.resolve()
    return path.parent if path.name == "model" else path


def _get_display_names(paths: Sequence[Path]) -> list[str]:
    """Removes the common prefix of `paths`, and numbers any duplicates."""
    paths = list(map(_get_run_directory, paths))
    prefix = os.path.commonpath([path.parent for path in paths])
    names = [str(path.relative_to(prefix)) for path in paths]
    return [f"{name} ({i})" if names.count(name) > 1 else name for i, name in enumerate(names, 1)]


def _test_significance(baseline: ModelStudy, study: ModelStudy, options: Options) -> float | None:
    """Compares with the baseline's row of the same options without review, or else its best row."""
    if study is baseline:
        return None
    matching = options | {"review_weight": 0.0} if "review_weight" in options else options
    if matching not in baseline.get_decodings().values():
        matching = baseline.get_best_options()
    outputs = baseline.translate_sources(matching), study.translate_sources(options)
    return compute_p_value(*outputs, study.references, study.language)


def _add_speed_ups(models: list[dict[str, Any]]) -> str:
    """Returns the baseline's name: beam search as in the paper, or else the slowest row."""
    rows = [(model["name"], row) for model in models for row in model["quality"]]
    slowest = max(rows, key=lambda item: item[1]["milliseconds"])
    name, baseline = next((item for item in rows if item[1]["decoding"] == "beam 5"), slowest)
    for _, row in rows:
        row["speed_up"] = baseline["milliseconds"] / row["milliseconds"]
    return f"{name}, {baseline['decoding']}"


def _add_flops_to_target(models: list[dict[str, Any]], target: float | None) -> float | None:
    """Returns `target`, which by default is the highest dev BLEU that every run reached."""
    runs = [model["training"] for model in models if model["training"]]
    if target is None:
        curves = filter(None, (run["dev_curve"] for run in runs))
        target = min((max(point["bleu"] for point in curve) for curve in curves), default=None)
    for run in runs:
        reached = (point["flops"] for point in run["dev_curve"] if point["bleu"] >= target)
        run["flops_to_target"] = next(reached, None)
    return target
