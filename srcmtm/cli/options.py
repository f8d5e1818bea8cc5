"""Flags and helpers that several subcommands share."""

import functools
import gc
import sys
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, cast

from typer import Option

from srcmtm.text.lines import encode_lines
lazy from srcmtm.translation.options import OPTION_FIELDS, parse_options
lazy from srcmtm.translation.translator import Translator
lazy from srcmtm_kernels.backend import keep_freed_memory

type Command = Callable[..., None]

Model = Annotated[str, Option(help="A model, run or build directory, or a Hugging Face id.")]
Language = Annotated[str | None, Option(help="For a multilingual pretrained model.")]
Device = Annotated[str | None, Option(help="auto (the default), cpu, cuda or cuda:N.")]
Precision = Annotated[
    str | None, Option(help="auto (the default), fp32, bf16, fp16 or, to translate on a CPU, int8.")
]
Threads = Annotated[int | None, Option(min=1, max=1024, help="CPU threads.")]


class OutputFormat(StrEnum):
    TEXT = "text"
    JSONL = "jsonl"


def drop_none(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def add_flags(
    command: Command, annotations: Mapping[str, Any], check: Callable[..., object] = dict
) -> Command:
    """Replaces the first parameter of `command` with one flag per key of `annotations`.

    That parameter receives the values that were given, by key, after `check(**values)`. A flag is
    named after the last component of its dotted key.
    """
    flags = {
        key: Parameter(key.split(".")[-1], Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        for key, hint in annotations.items()
    }

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        values = drop_none(**{key: arguments.pop(flag.name) for key, flag in flags.items()})
        check(**values)
        command(values, **arguments)

    _, *parameters = *signature(command).parameters.values(), *flags.values()
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {flag.name: flag.annotation for flag in parameters}
    return run_command


def add_decoding_flags(command: Command) -> Command:
    """Adds a flag per search option and text option. They are checked before any model loads."""
    annotations = {}
    for field in OPTION_FIELDS:
        option = Option(help=field.metadata["help"], show_default=False)
        hint = list[str] if field.name == "glossary" else cast(type, field.type)
        annotations[field.name] = Annotated[hint | None, option]
    option = Option(help="Approved translations: TMX, PO, XLIFF or a table. Repeat it for several.")
    annotations["memory"] = Annotated[list[str] | None, option]
    return add_flags(command, annotations, _check_options)


def _check_options(glossary: object = None, memory: object = None, **keywords: Any) -> None:
    """The files are read later, with the model's languages."""
    parse_options(**keywords)


def print_lines(lines: Iterable[str]) -> None:
    """Writes UTF-8 to stdout in any locale, and flushes it."""
    sys.stdout.buffer.write(encode_lines(lines))
    sys.stdout.buffer.flush()


def load_translator(
    model: Path | str,
    device: str | None,
    precision: str | None,
    threads: int | None,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
) -> Translator:
    keywords = drop_none(device=device, precision=precision, src_lang=src_lang, tgt_lang=tgt_lang)
    translator = Translator.load(model, **keywords)
    if threads:
        translator.runtime.use_threads(threads)
    keep_freed_memory()
    gc.freeze()  # Otherwise each full collection would traverse all of torch's objects.
    return translator
