"""srcmtm train"""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from srcmtm.cli.training_flags import EXIT_UNFINISHED, add_training_flags, parse_training_flags
lazy from srcmtm.training.presets import load_settings, parse_assignment
lazy from srcmtm.training.trainer import train


@add_training_flags
def run_command(
    flags: dict[str, Any],
    out: Annotated[Path, Option(help="The run directory. Repeat the command to resume.")],
    objective: Annotated[
        str | None,
        Option(
            help="self-review (the default), mask-predict, autoregressive, draft-review, "
            "or a subclass of Objective as package.module:Class."
        ),
    ] = None,
) -> None:
    """Train one model on raw parallel text: by default, the paper's.

    \b
    Example:
      srcmtm train --src train.en --tgt train.de \\
        --dev-src dev.en --dev-tgt dev.de --out run
      srcmtm train --input memory.tmx --out run
    """
    flags["objective.subclass" if objective and ":" in objective else "objective.name"] = objective
    preset, config, overrides = parse_training_flags(flags, parse_assignment)
    if objective:  # Replaces the subclass that --config names.
        overrides = {"objective.subclass": "", "objective.subclass_attributes": ""} | overrides
    settings = load_settings(preset, config, overrides)
    result = train(settings, out)  # Imports torch, so the settings are checked first.
    if not result.finished:
        raise Exit(EXIT_UNFINISHED)
    logging.getLogger("srcmtm").info(f"the model is in {result.model}")
