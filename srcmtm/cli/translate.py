"""srcmtm translate"""

import logging
import sys
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from srcmtm import __version__
from srcmtm.cli import options
from srcmtm.cli.options import OutputFormat
from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import OutputFile
from srcmtm.documents.formats import FORMATS
from srcmtm.text.lines import open_binary
lazy from srcmtm.documents.cache import hash_settings
lazy from srcmtm.documents.directories import find_inputs, translate_files
lazy from srcmtm.documents.report import Report
lazy from srcmtm.documents.streams import StreamTranslator, choose_format

InputFormat = StrEnum("InputFormat", ["text", "jsonl", *FORMATS])  # type: ignore[misc]


@options.add_decoding_flags
def run_command(
    decoding: dict[str, Any],
    model: options.Model,
    paths: Annotated[
        list[str] | None, Argument(help="Text files, documents or directories. By default stdin.")
    ] = None,
    out: Annotated[str | None, Option(help="The file or directory to write, not stdout.")] = None,
    report: Annotated[
        Path | None, Option(help="Write each segment's origin, score and failed checks, as JSONL.")
    ] = None,
    output_format: Annotated[
        OutputFormat, Option("--format", help="jsonl adds scores, and accepts requests.")
    ] = OutputFormat.TEXT,
    input_format: Annotated[
        InputFormat | None,
        Option(help='By default, by suffix. With --format jsonl, {" starts a request.'),
    ] = None,
    nbest: Annotated[int, Option(min=1, max=100, help="Hypotheses for each line, in jsonl.")] = 1,
    history: Annotated[bool, Option("--history", help="Each iteration's draft, in jsonl.")] = False,
    src_lang: options.Language = None,
    tgt_lang: options.Language = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
) -> None:
    """Translate text line by line, or a document, a locale file or subtitles.

    \b
    Example:
      srcmtm translate --model run < test.en > test.de
      srcmtm translate --model run index.html --out index.de.html
      srcmtm translate --model run docs --out docs/de --report report.jsonl
    """
    file, *others = files = [Path(path) for path in paths or ["-"]]
    is_jsonl, is_stdin = output_format == OutputFormat.JSONL, file == Path("-")
    if not is_jsonl and (nbest > 1 or history or input_format == "jsonl"):
        raise SrcmtmError("--nbest, --history and --input-format jsonl need --format jsonl")
    has_directory = (
        bool(others) or file.is_dir() or (out and (out[-1] == "/" or Path(out).is_dir()))
    )
    if is_jsonl and (report or has_directory):
        raise SrcmtmError("--format jsonl is for one input, with no --report or output directory")
    output, out_path, format_name = None, Path(out or "-"), input_format and str(input_format)
    if not has_directory:
        file_format = choose_format(file, format_name, is_jsonl)
        if out_path != Path("-"):
            (output := OutputFile(out_path, "translation")).check([None if is_stdin else file])
    elif is_stdin or out_path == Path("-"):
        raise SrcmtmError("several files or a directory need --out DIR, which cannot take stdin")
    else:
        inputs = find_inputs(files, out_path, format_name)
        out_path.mkdir(parents=True, exist_ok=True)  # The report may be in it.
        files = [*inputs.values(), *(out_path / name for name in inputs)]
    with ExitStack() as stack:
        if not has_directory:
            stream = sys.stdin.buffer if is_stdin else stack.enter_context(open_binary(file))
        reporter = None
        if report:
            (report_file := OutputFile(report, "report")).check([*files, out_path])
            reporter = Report(stack.enter_context(report_file.open()).write)
        translator = options.load_translator(model, device, precision, threads, src_lang, tgt_lang)
        translator.translate([], **decoding)  # Otherwise a bad option would fail each line.
        details = {"nbest": nbest, "history": history} if is_jsonl else {}
        stream_translator = StreamTranslator(translator, decoding | details, is_jsonl, reporter)
        name = "standard input" if is_stdin else str(file)
        if has_directory:
            settings = hash_settings(translator, decoding, __version__)
            failure = translate_files(stream_translator, inputs, out_path, format_name, settings)
        elif output:
            failure = stream_translator.translate_to_file(stream, name, file_format, output)
        else:
            failure = stream_translator.translate_stream(stream, name, file_format, _write_stdout)
    if reporter:
        logging.getLogger("srcmtm").info(reporter.format_summary())
    if failure:
        raise SrcmtmError(failure)


def _write_stdout(data: bytes) -> None:
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
