"""The `srcmtm` command: dispatches to a subcommand, and turns errors into one line."""

import importlib
import io
import logging
import os
import stat
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import EnumType
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from srcmtm import __version__
from srcmtm.common.errors import SrcmtmError
from srcmtm_kernels.native import NotBuiltError

_SUBCOMMANDS = ["demo", "build", "train", "translate", "export", "serve", "evaluate", "review"]
_SUBCOMMANDS += "distill", "report", "align"
_create_typer = partial(
    typer.Typer, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _convert_value(flag: Any, ctx: Any, value: Any) -> Any:
    """Converts a valid scalar directly. typer would import pydantic, a third of a cold start."""
    value_type = flag.type_descriptor.annotation
    if value is None and not flag.required:
        return None
    is_scalar = value_type in (str, int, float, Path) or isinstance(value_type, EnumType)
    is_convertible = type(value) is value_type or (is_scalar and isinstance(value, str | Path))
    if is_convertible and not flag.callback:
        with suppress(ValueError):
            value = value_type(value)
            if (flag.min is None or value >= flag.min) and (flag.max is None or value <= flag.max):
                return value
    return type(flag).process_value(flag, ctx, value)  # A list, a callback or an error.


class _DirectConversion:
    def get_params(self, ctx: Any) -> list[Any]:
        flags = super().get_params(ctx)  # type: ignore[misc]
        for flag in flags:
            if hasattr(flag, "type_descriptor"):  # Absent in a typer that does not use pydantic.
                flag.process_value = partial(_convert_value, flag)
        return flags


class _Subcommand(_DirectConversion, TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Rejects a repeated flag that takes one value, since only the last would be used."""
        values, _, flags = self.make_parser(ctx).parse_args(list(args))
        names = [flag.opts[0] for flag in flags if not flag.multiple]
        assignments = values.get("assignments") or ()
        names += [f"--set {text.partition('=')[0].strip()}" for text in assignments]
        for name, count in Counter(names).items():
            if count > 1:
                ctx.fail(f"{name} is given {count} times: give it once")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """Rejects an input that is also stdout: `a >> a` would never end, and `a > a` is empty."""
        values = [
            item
            for value in ctx.params.values()
            for item in (value if isinstance(value, list | tuple) else [value])
        ]
        if self.name == "translate" and not ctx.params["paths"]:
            values.append("-")
        for value in values:
            if isinstance(value, str | Path) and _is_stdout_file(0 if str(value) == "-" else value):
                name = "the standard input" if str(value) == "-" else value
                advice = (
                    "name another file with --out"
                    if self.name == "translate"
                    else "redirect to another file"
                )
                raise SrcmtmError(
                    f"{name} is also the standard output, and would be overwritten: {advice}"
                )
        return super().invoke(ctx)


def _is_stdout_file(file: int | str | Path) -> bool:
    try:
        status = os.stat(file)  # noqa: PTH116
        return stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.fstat(1))
    except OSError, ValueError:
        return False


class _LazySubcommands(Mapping[str, Any]):
    """Imports a subcommand on lookup, so that the others do not slow its start."""

    def __getitem__(self, name: str) -> Any:
        if name not in _SUBCOMMANDS:
            raise KeyError(name)
        module, wrapper = importlib.import_module(f"srcmtm.cli.{name}"), _create_typer()
        wrapper.command(name, cls=_Subcommand)(module.run_command)
        return typer.main.get_command(wrapper)

    def __iter__(self) -> Iterator[str]:
        return iter(_SUBCOMMANDS)

    def __len__(self) -> int:
        return len(_SUBCOMMANDS)


class _LazyGroup(_DirectConversion, TyperGroup):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.commands = _LazySubcommands()  # type: ignore[assignment]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"srcmtm {__version__}")
        raise typer.Exit


app = _create_typer(cls=_LazyGroup, no_args_is_help=True)
_VERSION = typer.Option("--version", callback=_print_version, help="Show the version and exit.")


@app.callback()
def _parse_global_flags(version: Annotated[bool, _VERSION] = False) -> None:
    """Train and run non-autoregressive translation models."""


class _StderrHandler(logging.Handler):
    """Looks up sys.stderr for each record, since a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr, flush=True)


def _buffer_stdout() -> None:
    """With PYTHONUNBUFFERED, stdout is a raw file, and the rest of a short write would be lost."""
    if sys.stdout and isinstance(sys.stdout.buffer, io.RawIOBase):
        encoding, errors = sys.stdout.encoding, sys.stdout.errors
        sys.stdout = open(1, "w", buffering=1, encoding=encoding, errors=errors, closefd=False)  # noqa: SIM115


def main() -> None:
    _buffer_stdout()
    logger = logging.getLogger("srcmtm")
    logger.addHandler(_StderrHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # Their warnings, about anonymous requests and font caches, need no action from the user.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("matplotlib").setLevel(logging.ERROR)
    stdout = sys.stdout  # On a closed pipe, typer replaces it.
    try:
        try:
            app(prog_name="srcmtm")
        finally:
            print(
                end="", file=stdout, flush=True
            )  # At exit, a failed flush would print a traceback.
    except (SrcmtmError, NotBuiltError) as error:
        sys.exit(f"srcmtm: {error}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"srcmtm: this needs the package {error.name}, which is not installed. An install for "
            "translating only runs exported models; `pip install .` gives a full one"
        )
    except OSError as error:
        # Otherwise Python's last flush of a full stdout would fail again, with a traceback.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            sys.exit(1)
        prefix = f"{error.filename}: " if error.filename else ""
        sys.exit(f"srcmtm: {prefix}{error.strerror or error}")
