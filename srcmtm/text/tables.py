"""Reads pairs from delimited text, as corpora, glossaries and spreadsheets write it."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.columns import choose_columns, find_header
from srcmtm.text.languages import Languages
from srcmtm.text.lines import MAX_LINE_BYTES, normalize_line, read_file_blocks, take_sample

type _Row = tuple[int, list[str]]  # (line number, cells)

_DELIMITERS = {"\t": "tab", ";": "semicolon", ",": "comma"}
_DELIMITER_SAMPLE_LINES = 200
# JSON, XML and `source ||| target` lines may have a constant number of commas too.
_OTHER_FORMAT = re.compile(r'\s*+(?:\{\s*"|\[\s*[\[{"]|<\?xml|<tmx|.*\|\|\|)')
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]|"")*+)(?:"(?![^\t\n])|\Z)')


class TablePair(NamedTuple):
    line_number: int
    source: str
    target: str


class Table(NamedTuple):
    languages: Languages  # The requested ones, or else the header's.
    has_header: bool
    pairs: Iterator[TablePair]


def read_table(
    path: Path, languages: Languages = ("", ""), columns: str = "", is_glossary: bool = False
) -> Table:
    """`languages` select among the header's. `columns`, such as `2,3`, is 1-based and overrides.

    A glossary may have `#` comments, and notes after the translation.
    """
    blocks = read_file_blocks(path, lambda line: line.removeprefix("\ufeff").removesuffix("\r"))
    lines: Iterator[str] = chain.from_iterable(blocks)
    first_lines = take_sample(lines, len)
    delimiter = _detect_delimiter(path, first_lines)
    rows: Iterator[_Row] = (
        row
        for row in _iter_rows(path, chain(first_lines, lines), delimiter, is_glossary)
        if any(map(str.strip, row[1])) and not (is_glossary and _is_comment(row[1], delimiter))
    )
    if not (sample := take_sample(rows, lambda row: sum(map(len, row[1])) + len(row[1]))):
        return Table(languages, False, iter(()))
    header_index, headings = find_header([cells for _, cells in sample], languages)
    start = header_index if headings else _count_title_rows(sample, is_glossary)
    width, body = len(sample[start][1]), sample[start + bool(headings) :]
    _check_width(path, sample[start], delimiter, 2)
    try:
        source, target = (
            [int(column) - 1 for column in columns.split(",")]
            if columns
            else choose_columns(headings, [row[1] for row in body], width, languages, is_glossary)
        )
    except SrcmtmError as error:
        remedy = "choose with --src-lang and --tgt-lang, or as in --columns 1,2"
        if is_glossary:
            remedy = "a header row must name the model's source and target language, once each"
        raise SrcmtmError(f"{path} {error}: {remedy}") from None
    min_width = max(source, target) + 1
    _check_width(path, sample[start], delimiter, min_width)
    if headings:
        languages = languages[0] or headings[source].tag, languages[1] or headings[target].tag
    if body and (not is_glossary or start or (source, target) != (0, 1)):
        logging.getLogger("srcmtm").info(
            f"{path}: reading column {source + 1} as {languages[0] or 'the source'} and column "
            f"{target + 1} as {languages[1] or 'the target'}, from line {body[0][0]}"
        )
    max_width = MAX_LINE_BYTES if is_glossary and delimiter == "\t" else width

    def iter_pairs() -> Iterator[TablePair]:
        for row in chain(body, rows):
            line_number, cells = row
            if is_glossary and headings and len(cells) > 1:  # Empty last cells may be omitted.
                cells += [""] * (min_width - len(cells))
            _check_width(path, row, delimiter, min_width)
            if any(map(str.strip, cells[max_width:])):
                raise SrcmtmError(
                    f"{path}, line {line_number}: {len(cells)} columns, where the first row has "
                    f"{width}. Is there an unquoted {_DELIMITERS[delimiter]} inside a cell?"
                )
            yield TablePair(
                line_number, normalize_line(cells[source]), normalize_line(cells[target])
            )

    return Table(languages, bool(headings), iter_pairs())


def _check_width(path: Path, row: _Row, delimiter: str, min_width: int) -> None:
    line_number, cells = row
    if len(cells) < min_width:
        missing = f"{_DELIMITERS[delimiter]} between source and target"
        missing = missing if len(cells) == 1 else f"column {min_width}"
        raise SrcmtmError(f"{path}, line {line_number} has no {missing}")


def _is_comment(cells: list[str], delimiter: str) -> bool:
    """A row such as `#tag,#Tag` is a pair."""
    first = cells[0].lstrip()
    return first.startswith("#") if len(cells) == 1 else first[:2] == "# " and delimiter != "\t"


def _count_title_rows(rows: list[_Row], is_glossary: bool) -> int:
    """A title has one cell. A corpus keeps a row with an empty side, which training counts."""
    cell_counts = (
        sum(bool(cell.strip()) or not is_glossary for cell in cells) for _, cells in rows[:10]
    )
    return next((index for index, count in enumerate(cell_counts) if count > 1), 0)


def _detect_delimiter(path: Path, lines: Iterable[str]) -> str:
    """A tab is rare in text, so it takes precedence. Other delimiters need a constant count."""
    rows = (line for line in lines if line.strip() and not line.startswith("# "))
    text = "\n".join(islice(rows, _DELIMITER_SAMPLE_LINES))
    unquoted = re.sub('"[^"]*"', "", text).split("\n")

    def count_uniform_rows(delimiter: str) -> int:
        counts = Counter(line.count(delimiter) for line in unquoted if delimiter in line)
        return max(counts.values(), default=0)

    semicolons, commas = map(count_uniform_rows, ";,")
    tabs = sum("\t" in line for line in text.split("\n"))
    if max(semicolons, commas) < max(2 * tabs, 1) or _OTHER_FORMAT.match(text):
        return "\t"
    if semicolons == commas:
        raise SrcmtmError(
            f"{path} has both commas and semicolons between its columns: add a header row, such "
            "as source;target"
        )
    return ";" if semicolons > commas else ","


def _iter_rows(
    path: Path, lines: Iterator[str], delimiter: str, is_glossary: bool
) -> Iterator[_Row]:
    """The lines from the first quotation mark on determine whether the file uses quoting."""
    line_count, has_bare_comma = 0, False
    for line in lines:
        if '"' in line:
            break
        line_count, has_bare_comma = line_count + 1, has_bare_comma or "," in line
        yield line_count, line.split(delimiter)
    else:
        return
    sample = [line, *take_sample(lines, len)]
    is_quoted = delimiter != "\t" or _is_quoted("\n".join(sample), has_bare_comma, is_glossary)
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    reader = csv.reader(
        (line.replace("\r", " ") + "\n" for line in chain(sample, lines)),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=delimiter != "\t",
        strict=True,
    )
    line_number = line_count + 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = line_count + reader.line_num + 1
    except csv.Error as error:
        raise SrcmtmError(f"{path}, line {line_number}: bad quoting ({error})") from None


def _is_quoted(text: str, has_bare_comma: bool, is_glossary: bool) -> bool:
    """Spreadsheets put quotation marks around some cells. In a plain TSV corpus they are text."""
    # The sample may end inside a cell, which is no evidence either way.
    cells = [match[1] for match in _QUOTED_CELL.finditer(text) if match.end(1) < match.end()]
    rest = _QUOTED_CELL.sub("", text)
    if not cells or re.search(r'(?<![^\t\n])"', rest):
        return False
    if is_glossary or any('"' in cell for cell in cells):
        return True
    has_separator = any("\t" in cell or "\n" in cell for cell in cells)
    return '"' not in rest and (has_separator or not (has_bare_comma or "," in rest))
