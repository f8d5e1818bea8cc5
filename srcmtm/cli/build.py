"""srcmtm build"""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from srcmtm.cli import options
from srcmtm.cli.training_flags import EXIT_UNFINISHED, add_training_flags, parse_training_flags
lazy from srcmtm.building.builder import run_build
lazy from srcmtm.building.settings import BuildRequest, parse_build_assignment


@add_training_flags
def run_command(
    flags: dict[str, Any],
    out: Annotated[Path, Option(help="The build directory. Repeat the command to resume.")],
    mono: Annotated[
        list[Path] | None, Option(help="More source text, without translations. Repeatable.")
    ] = None,
    teacher: Annotated[
        str | None, Option(help="A teacher: a srcmtm, Hugging Face or CTranslate2 model.")
    ] = None,
    clean: Annotated[
        bool | None,
        Option(help="Drop duplicates, copies and bad pairs (the default).", show_default=False),
    ] = None,
    student: Annotated[
        bool | None,
        Option(help="Distil a student (the default), or keep the first model.", show_default=False),
    ] = None,
    objective: Annotated[str | None, Option(help="The student's; draft-review by default.")] = None,
) -> None:
    """Make the best fast model from a corpus: clean it, train a teacher, and distil a student.

    \b
    Example:
      srcmtm build --src train.en --tgt train.de --out en-de
      srcmtm build --input memory.tmx --mono more.en --out en-de
      srcmtm build --teacher Helsinki-NLP/opus-mt-en-de --mono text.en --out en-de
      srcmtm build --init-model google-t5/t5-small --input de.po --no-student --out en-de
    """
    flags |= {"build.mono": mono, "build.teacher": teacher, "build.clean": clean}
    flags |= {"build.student": student, "objective.name": objective}
    request = BuildRequest(*parse_training_flags(flags, parse_build_assignment))
    outcome = run_build(request, out)  # Imports torch, so the settings are checked first.
    if not outcome.finished:
        raise Exit(EXIT_UNFINISHED)
    if os.environ.get("RANK", "0") == "0":
        options.print_lines([str(outcome)])
    logging.getLogger("srcmtm").info(f"the model is in {outcome.model}")
