"""Translating a file or a pipe: a whole document, lines of text, or JSONL requests."""

import fcntl
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import OutputFile
from srcmtm.documents import formats
from srcmtm.markup.verification import get_output_text
from srcmtm.text.lines import (
    MAX_LINE_BYTES,
    compress_for_path,
    encode_lines,
    read_at_most,
    read_blocks_or_errors,
)
lazy from srcmtm.documents.cache import SegmentCache
lazy from srcmtm.documents.document import Document, PartlyTranslatedError
lazy from srcmtm.documents.report import Assessment, Report, SegmentResult, translate_and_assess
lazy from srcmtm.translation.requests import Request, parse_request
lazy from srcmtm.translation.results import Translation
lazy from srcmtm.translation.translator import Translator

_FIRST_BLOCK_LINES = 8
_REQUEST_START = re.compile(r'\s*\{\s*"')
_JSON_START = re.compile(r'\s*+(?:[\[{]\s*+$|\[\s*+\{\s*+(?:"|$)|\[\s*+".*"\s*+[\],]\s*+$)')
_JSON_CONTINUATION = re.compile(r'[\s\]}"]')
_NOT_JSONL_MESSAGE = (
    "this is a JSON array or indented JSON: give one object on each line, as `jq -c '.[]'` does"
)

type Blocks = Iterator[list[str] | SrcmtmError]  # An error represents one line.
type Writer = Callable[[bytes], object]


def choose_format(path: Path, input_format: str | None, is_jsonl: bool) -> str | None:
    """Returns a document format, "text" or "jsonl"; or None if the content decides."""
    file_format = input_format or formats.get_format(path)
    if is_jsonl and not input_format and {".json", ".jsonl", ".ndjson"} & {*path.suffixes}:
        return None
    if not file_format:
        formats.check_text_name(path)
    if is_jsonl and file_format in formats.FORMATS:
        raise SrcmtmError(f"--format jsonl is for lines of text, not for {file_format} documents")
    return file_format


@dataclass
class StreamTranslator:
    translator: Translator
    options: dict[str, Any]
    """The keywords of `Translator.translate`, or if `is_jsonl`, of `translate_detailed`."""
    is_jsonl: bool = False
    report: Report | None = None
    cache: SegmentCache | None = None

    def translate_to_file(
        self, stream: BinaryIO, name: str, file_format: str | None, output: OutputFile
    ) -> str | None:
        """Like `translate_stream`. An exception leaves `output` as it was."""
        with output.open() as file:
            failure = self.translate_stream(
                stream,
                name,
                file_format,
                lambda data: file.write(compress_for_path(output.path, data)),
            )
        return failure

    def translate_stream(
        self, stream: BinaryIO, name: str, file_format: str | None, write: Writer
    ) -> str | None:
        """Returns an error message if the output is complete, but some of its texts failed."""
        if file_format in formats.FORMATS:
            return self._translate_document(stream, name, file_format, write)
        max_size = self.translator.runtime.max_block_lines
        if self.is_jsonl:
            return self._translate_requests(
                _iter_blocks(stream, name, False, max_size), file_format, write
            )
        is_checked = not file_format and self.options.get("markup") != "html"
        return self._translate_lines(_iter_blocks(stream, name, is_checked, max_size), name, write)

    def _translate_document(
        self, stream: BinaryIO, name: str, file_format: str, write: Writer
    ) -> str | None:
        content = read_at_most(stream, formats.MAX_DOCUMENT_SIZE + 1, name)
        markup, failure = self.options.get("markup", "auto"), None
        try:
            document = formats.parse_for_translator(self.translator, content, file_format, markup)
            results = self._translate_segments(document.requests, markup=document.markup)
            assessments = [result.assessment for result in results] if self.report else ()
            text = document.render([result.output for result in results], assessments)
        except PartlyTranslatedError as error:
            text, failure = error.document, f"{name}: {error}"
        except SrcmtmError as error:
            raise SrcmtmError(f"{name}: {error}") from None
        write(text.encode())
        if self.report:
            self.report.add_segments(name, _list_unit_results(document, results))
        return failure

    def _translate_segments(
        self, requests: Sequence[str | Request], **overrides: str
    ) -> list[SegmentResult]:
        translate = partial(self._run_model, self.options | overrides)
        return (
            self.cache.translate_missing(requests, translate) if self.cache else translate(requests)
        )

    def _run_model(
        self, options: dict[str, Any], requests: Sequence[str | Request]
    ) -> list[SegmentResult]:
        if self.report:
            return translate_and_assess(self.translator, requests, **options)
        return list(map(SegmentResult, self.translator.try_translate(requests, **options)))

    def _translate_block(
        self, block: list[str] | SrcmtmError, name: str, first_line_number: int
    ) -> Sequence[str | SrcmtmError]:
        if isinstance(block, SrcmtmError):
            sources, results = [""], [SegmentResult(block)]
        elif self.report or self.cache:
            sources, results = block, self._translate_segments(block)
        else:
            return self.translator.try_translate(block, **self.options)
        if self.report:
            self.report.add_segments(name, zip(count(first_line_number), sources, results))
        return [result.output for result in results]

    def _translate_lines(self, blocks: Blocks, name: str, write: Writer) -> str | None:
        line_count = error_count = 0
        for block in blocks:
            results = self._translate_block(block, name, line_count + 1)
            for line_number, result in enumerate(results, line_count + 1):
                if isinstance(result, SrcmtmError):
                    logging.getLogger("srcmtm").error(
                        f"srcmtm: {name}, line {line_number}: {result}"
                    )
                    error_count += 1
            write(encode_lines(map(get_output_text, results)))
            line_count += len(results)
        if error_count:
            return f"{error_count} of {line_count} lines failed; their output is incomplete"
        return None

    def _translate_requests(
        self, blocks: Blocks, input_format: str | None, write: Writer
    ) -> str | None:
        parser, error_count = _RequestParser(input_format), 0
        for block in blocks:
            rows = (
                map(parser.parse_line, block) if isinstance(block, list) else [(Request(""), block)]
            )
            requests, errors = zip(*rows, strict=True)
            translations = self.translator.translate_detailed(requests, **self.options)
            results = [
                Translation(translation.id, error=str(error)) if error else translation
                for translation, error in zip(translations, errors, strict=True)
            ]
            error_count += sum(bool(result.error) for result in results)
            lines = (json.dumps(result, default=vars, ensure_ascii=False) for result in results)
            # An id may hold a lone surrogate, which only an escape can represent.
            write("\n".join([*lines, ""]).encode(errors="backslashreplace"))
        if error_count:
            cause = _NOT_JSONL_MESSAGE if parser.has_other_json else "see their `error` fields"
            return f"{error_count} requests failed; {cause}"
        return None


def _list_unit_results(
    document: Document, results: list[SegmentResult]
) -> list[tuple[int, str, SegmentResult]]:
    by_segment = dict(zip(document.segments, results, strict=True))
    rows = [(unit.line_number, unit.text, by_segment[unit.text]) for unit in document.units]
    for index, error in document.rejections.items():
        rows[index] = *rows[index][:2], SegmentResult(error, Assessment(failed_checks=["format"]))
    return sorted(rows, key=lambda row: row[0])


def _iter_blocks(stream: BinaryIO, name: str, checks_content: bool, max_size: int) -> Blocks:
    """Blocks start small for low latency, and grow until they saturate the device."""
    size = _FIRST_BLOCK_LINES
    with suppress(OSError, AttributeError):  # A pipe's default 64 kB is too few lines for a GPU.
        fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, MAX_LINE_BYTES)
    for block in read_blocks_or_errors(
        stream, name, lambda line: line.lstrip("\ufeff").removesuffix("\r")
    ):
        if isinstance(block, SrcmtmError):
            yield block
            continue
        if checks_content and size == _FIRST_BLOCK_LINES:
            formats.check_text_content(block, name)
        while block:
            yield block[:size]
            block, size = block[size:], min(8 * size, max_size)


class _RequestParser:
    """Distinguishes requests, plain text, and the lines of a multi-line JSON value."""

    def __init__(self, input_format: str | None) -> None:
        self._format = input_format
        self._is_inside_json = self.has_other_json = False

    def parse_line(self, line: str) -> tuple[Request, str | None]:
        if self._format == "text" or not (stripped := line.strip()):
            return Request(line), None
        was_inside, self._is_inside_json = self._is_inside_json, False
        if _JSON_START.match(line) or (was_inside and _JSON_CONTINUATION.match(line)):
            self._is_inside_json, self.has_other_json = was_inside or stripped[-1] != "]", True
            return Request(""), _NOT_JSONL_MESSAGE
        if not (self._format or _REQUEST_START.match(line)):
            return Request(line), None
        request, error = parse_request(line)
        self._is_inside_json = bool(error) and stripped[-1] in ",[{"
        return request, error
