"""The flags that `train` and `build` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from srcmtm.cli import options

EXIT_UNFINISHED = 75  # EX_TEMPFAIL in sysexits.h: the run stopped early, and can be resumed.

_FLAGS: dict[str, tuple[Any, str]] = {
    "data.src": (list[Path], "Source text, one sentence per line. Repeat it for several corpora."),
    "data.tgt": (list[Path], "Its translations: one for each --src."),
    "data.input": (
        list[Path],
        "A TSV, CSV, TMX, PO or XLIFF file with both languages. Repeatable.",
    ),
    "data.columns": (str, "A table's source and target columns, such as 2,3, if they are unclear."),
    "data.dev_src": (Path, "Source text for model selection. By default some is held out."),
    "data.dev_tgt": (Path, "Its translations."),
    "data.dev_input": (Path, "The dev set in a format of --input."),
    "data.src_lang": (str, "By default, from the file's suffix or header."),
    "data.tgt_lang": (str, "By default, from the file's suffix or header."),
    "data.tokenizer": (Path, "A SentencePiece model, or the dict.txt of text in subwords."),
    "training.init_model": (str, "A model to fine-tune: a directory or a Hugging Face id."),
    "training.max_updates": (int, "The length of a run, in updates."),
    "training.max_epochs": (int, "The length of a run, in epochs."),
    "training.max_minutes": (float, "Save and stop after this many minutes."),
    "training.batch_tokens": (int, "Target tokens per update, over all ranks."),
    "training.micro_batches": (int, "The minimum number of micro-batches per update and rank."),
    "training.save_every": (int, "Updates between checkpoints."),
    "training.seed": (int, "Seeds the initial weights, the data order and all sampling."),
    "preset": (str, "tiny, small (the default) or base."),
    "config": (Path, "A TOML file. Flags override it."),
}
_ANNOTATIONS: dict[str, Any] = {
    **{key: Annotated[hint | None, Option(help=text)] for key, (hint, text) in _FLAGS.items()},
    "assignments": Annotated[
        list[str] | None, Option("--set", metavar="SECTION.NAME=VALUE", help="Any one setting.")
    ],
    "training.device": options.Device,
    "training.precision": options.Precision,
    "training.threads": options.Threads,
}


def add_training_flags(command: options.Command) -> options.Command:
    return options.add_flags(command, _ANNOTATIONS)


def parse_training_flags(
    flags: dict[str, Any], parse_assignment: Callable[[str], tuple[str, Any]]
) -> tuple[str | None, Path | None, dict[str, Any]]:
    """Returns the preset, the config path and the overrides. A flag takes precedence over --set."""
    overrides = dict(map(parse_assignment, flags.get("assignments", ())))
    overrides |= {key: value for key, value in flags.items() if "." in key and value is not None}
    return flags.get("preset"), flags.get("config"), overrides
