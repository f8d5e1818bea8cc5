"""srcmtm evaluate"""

import json
import logging
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from srcmtm.cli import options
from srcmtm.common.errors import SrcmtmError
from srcmtm.markup.verification import VerificationError, get_output_text
from srcmtm.text.lines import read_test_set
lazy from srcmtm.evaluation import scores
lazy from srcmtm.search.interface import OutputDetails
lazy from srcmtm.search.searches import create_search
lazy from srcmtm.text.languages import get_path_language, parse_language
lazy from srcmtm.translation.options import parse_options
lazy from srcmtm.translation.translator import Translator


@options.add_decoding_flags
def run_command(
    decoding: dict[str, Any],
    ref: Annotated[list[Path], Option(help="The reference translations; repeat it for several.")],
    model: Annotated[str | None, Option(help="A model to translate --src with.")] = None,
    src: Annotated[Path | None, Option(help="The source text.")] = None,
    hyp: Annotated[
        list[Path] | None, Option(help="Or any system's translations; repeat it to compare them.")
    ] = None,
    tokenize: Annotated[str | None, Option(help="For BLEU; by default, by language.")] = None,
    compound_split: Annotated[
        bool, Option("--compound-split", help="With --tokenize none, split words at hyphens.")
    ] = False,
    src_lang: options.Language = None,
    tgt_lang: Annotated[str | None, Option(help="By default, from the model or --ref.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
) -> None:
    """Print BLEU, chrF and the percentage of repeated words.

    \b
    Example:
      srcmtm evaluate --model run --src test.en --ref test.de
      srcmtm evaluate --hyp output.de --ref first.de --ref second.de
      srcmtm evaluate --hyp baseline.de --hyp output.de --ref test.de
    """
    requested_language = tgt_lang and parse_language(tgt_lang, "--tgt-lang")
    language = next(filter(None, map(get_path_language, ref)), "")
    scores.create_bleu_metric(tokenize=tokenize)  # Rejects an unknown name before any work.
    if compound_split and tokenize != "none":
        raise SrcmtmError("--compound-split is for tokenised text, and needs --tokenize none")
    settings = {}
    if hyp and not (model or src):
        test_sets = [read_test_set(path, *ref) for path in hyp]
        systems, references = [lines for lines, *_ in test_sets], [*test_sets[0][1:]]
    elif model and src and not hyp:
        sources, *references = read_test_set(src, *ref)
        translator = options.load_translator(model, device, precision, threads, src_lang, tgt_lang)
        systems = [_get_hypotheses(translator.try_translate(sources, **decoding))]
        settings = _describe_decoding(translator, decoding)
        language = translator.metadata.target_language or language
    else:
        raise SrcmtmError("give either --model and --src, or --hyp")
    language = requested_language or language
    results = scores.score_systems(systems, references, language, tokenize, compound_split)
    if hyp and len(hyp) > 1:
        named = list(zip(map(str, hyp), results, strict=True))
        output: dict[str, Any] = {"systems": [{"name": name} | result for name, result in named]}
        lines = [f"{name}: {line}" for name, result in named for line in _format_scores(result)]
    else:
        output, lines = results[0] | settings, _format_scores(results[0])
    options.print_lines([json.dumps(output)] if as_json else lines)


def _format_scores(result: dict[str, dict[str, Any]]) -> list[str]:
    return [
        str(scores.Score(name, row["score"], row["signature"]))
        + (f" [{row['label']}]" if "label" in row else "")
        + (f", 95% CI {row['mean']:.2f} ± {row['ci']:.2f}" if "ci" in row else "")
        + (f", p = {row['p_value']:.4f}" if row.get("p_value") else "")
        for name, row in result.items()
    ]


def _describe_decoding(translator: Translator, decoding: dict[str, Any]) -> dict[str, Any]:
    """Includes the options that the search chose by default. JSON has no infinite number."""
    keywords = {k: v for k, v in decoding.items() if k not in ("glossary", "memory")}
    search_options, text_options = parse_options(**keywords)
    search = create_search(search_options, translator.saved, OutputDetails())
    values = {
        name: value
        for name, value in (vars(text_options) | decoding | vars(search)).items()
        if isinstance(value, str | int | list)
        or (isinstance(value, float) and math.isfinite(value))
    }
    return {"search": type(search).__name__, "options": values, "precision": translator.precision}


def _get_hypotheses(results: list[str | SrcmtmError]) -> list[str]:
    """A line that fails verification is scored as `translate` prints it."""
    for line_number, result in enumerate(results, 1):
        if isinstance(result, VerificationError):
            logging.getLogger("srcmtm").warning(f"srcmtm: --src, line {line_number}: {result}")
        elif isinstance(result, SrcmtmError):
            raise SrcmtmError(f"the input, line {line_number}: {result}")
    return list(map(get_output_text, results))
