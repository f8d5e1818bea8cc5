"""srcmtm review"""

import json
import re
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option
lazy from rich.console import Console
lazy from rich.text import Text

from srcmtm.cli import options
from srcmtm.common.errors import SrcmtmError
from srcmtm.text.lines import read_parallel
lazy from srcmtm.translation.review import ReviewedTranslation

_BLOCK_LINES = 1000
_MISSING_THRESHOLD = 0.5
_STYLES = ((0.25, "bold red"), (0.5, "yellow"))  # By the upper bound of a word's keep probability.


def run_command(
    model: options.Model,
    src: Annotated[Path, Option(help="The source text.")],
    tgt: Annotated[Path, Option(help="Its translation, from any source.")],
    output_format: Annotated[
        options.OutputFormat | None,
        Option("--format", help="By default coloured text on a terminal, else JSONL."),
    ] = None,
    glossary: Annotated[
        list[str] | None, Option(help="Terms that the translation must use. Repeatable.")
    ] = None,
    src_lang: options.Language = None,
    tgt_lang: options.Language = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
) -> None:
    """Score a translation, and find its wrong and missing words.

    \b
    Example:
      srcmtm review --model run --src test.en --tgt output.de
    """
    sources, targets = read_parallel(src, tgt)
    translator = options.load_translator(model, device, precision, threads, src_lang, tgt_lang)
    as_text, errors = output_format == "text" if output_format else sys.stdout.isatty(), []
    for start in range(0, len(sources), _BLOCK_LINES):
        block = slice(start, start + _BLOCK_LINES)
        reviews = translator.review(sources[block], targets[block], glossary=glossary)
        errors += [(i, review.error) for i, review in enumerate(reviews, start + 1) if review.error]
        if as_text:
            Console(soft_wrap=True).print(*map(_highlight_errors, reviews), sep="\n")
        else:
            options.print_lines(json.dumps(asdict(row), ensure_ascii=False) for row in reviews)
    if errors:
        line_number, cause = errors[0]
        raise SrcmtmError(f"{len(errors)} lines were not reviewed. Line {line_number} is {cause}")


def _highlight_errors(review: ReviewedTranslation) -> Text:
    # Control characters in a user's text must not reach the terminal.
    text = Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", review.translation))
    for word in review.words:
        style = next((style for bound, style in _STYLES if word.keep < bound), "")
        text.stylize(style, word.start, word.end)
    gaps = [(word.start, word.missing_before) for word in review.words]
    for offset, probability in reversed([*gaps, (len(text), review.missing_at_end)]):
        if (probability or 0) > _MISSING_THRESHOLD:
            text = text[:offset] + Text("‸", "bold red") + text[offset:]
    return text
