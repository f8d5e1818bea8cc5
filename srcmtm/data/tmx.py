"""Reading pairs from a translation memory in TMX, one unit at a time."""

import io
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

lazy from lxml import etree

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.xml import XML_LANG, extract_text
from srcmtm.text.languages import Languages, find_closest_tags, find_language, get_base_language
from srcmtm.text.lines import MAX_LINE_BYTES, READ_ERRORS, normalize_line, open_binary, take_sample

_MAX_UNIT_SIZE = 4 * MAX_LINE_BYTES
_MAX_EXCESS_ERRORS = 1000  # With this many more invalid units than valid ones, reading stops.
_UNIT_BOUNDARY = re.compile(
    r"<!--.*?(?:-->|\Z)|<!\[CDATA\[.*?(?:\]\]>|\Z)|<((?:\w+:)?tu|/(?:\w+:)?body)[\s>]", re.DOTALL
)
_log = logging.getLogger("srcmtm")


class _TmxUnit(NamedTuple):
    source_language: str  # The header's srclang, or else the unit's.
    segments: dict[str, str]  # By language tag.


def read_tmx(
    path: Path, languages: Languages, keep_placeholders: bool = True
) -> tuple[Languages, Iterator[tuple[str, str]]]:
    """The languages, and a pair for each unit that has both. `de` also matches `de-AT`."""
    units = _iter_units(path, keep_placeholders)
    sample = take_sample(units, lambda unit: sum(map(len, unit.segments.values())))
    tags = list(dict.fromkeys(tag for unit in sample for tag in unit.segments))
    if not tags:
        raise SrcmtmError(f"{path} has no translation units")
    declared = Counter(unit.source_language for unit in sample if unit.source_language)
    source, target = choose_languages(
        path, languages, tags, max(declared, key=declared.__getitem__, default="")
    )
    _log.info(f"{path}: reading {source} as the source and {target} as the target")
    return (source, target), _iter_pairs(path, chain(sample, units), source, target, tags)


def choose_languages(path: Path, requested: Languages, tags: list[str], declared: str) -> Languages:
    source, target = requested
    if len(tags) == 1:
        raise SrcmtmError(f"{path} has text in one language only, {tags[0]}")
    # Regions are merged, unless they are all that differs, as from en-US to en-GB.
    is_one_language = len(set(map(get_base_language, tags))) == 1
    names: list[str] = []
    for name in dict.fromkeys(tags if is_one_language else map(_strip_region, tags)):
        if "-" not in name or not find_closest_tags([tag for tag in names if "-" in tag], name):
            names.append(name)

    def list_other_names(tag: str) -> list[str]:
        return [name for name in names if name not in find_closest_tags(names, tag)] or names

    if not source:
        candidates = list_other_names(target)
        source = (find_closest_tags(candidates, declared) or candidates)[0]
    if not target:
        target, *others = candidates = list_other_names(source)
        if others:
            raise SrcmtmError(
                f"{path} has several languages ({', '.join(candidates)}): choose with --tgt-lang"
            )
    return source, target


def _strip_region(tag: str) -> str:
    """In Chinese the region implies the script, so it is kept."""
    return tag if get_base_language(tag) == "zh" else re.sub(r"-([A-Z]{2}|\d{3})$", "", tag)


def _iter_pairs(
    path: Path, units: Iterator[_TmxUnit], source: str, target: str, tags: list[str]
) -> Iterator[tuple[str, str]]:
    pair_count = skip_count = 0
    for _, segments in units:
        first = find_tag(path, segments, source, "--src-lang")
        second = find_tag(path, segments, target, "--tgt-lang")
        if first is None or second is None or first == second:
            skip_count += 1
        else:
            pair_count += 1
            yield segments[first], segments[second]
    if not pair_count:
        raise SrcmtmError(
            f"{path} has no unit in both {source} and {target}. Its languages are "
            f"{', '.join(tags)}: choose with --src-lang and --tgt-lang"
        )
    if skip_count:
        _log.info(f"{path}: skipped {skip_count:,} units that lack {source} or {target}")


def find_tag(path: Path, segments: Collection[str], requested: str, flag: str) -> str | None:
    variants = [requested] if requested in segments else find_closest_tags(segments, requested)
    if len(variants) > 1:
        raise SrcmtmError(f"{path} has units in {' and '.join(variants)}: choose one with {flag}")
    return variants[0] if variants else None


def _split_units(path: Path) -> Iterator[tuple[str, str]]:
    """Yields (text, encoding) for the prolog, each unit, and the rest from `</body>` on.

    Latin-1 passes bytes through, so that the parser applies the declared encoding.
    """
    stream: Any = open_binary(path)
    with stream:
        try:
            encoding = json.detect_encoding(stream.peek(4)[:4])  # XML has the same rules.
            is_wide, pending = not encoding.startswith("utf-8"), ""
            text = io.TextIOWrapper(stream, encoding if is_wide else "latin-1", newline="")
            while chunk := text.read(MAX_LINE_BYTES):
                pending, start = pending + chunk, 0
                for match in _UNIT_BOUNDARY.finditer(pending, 1):
                    if match[1]:
                        yield pending[start : match.start()], "utf-8" if is_wide else "latin-1"
                        start = match.start()
                if len(pending := pending[start:]) > _MAX_UNIT_SIZE:
                    cause = f"it has {_MAX_UNIT_SIZE:,} characters without a <tu> tag"
                    raise SrcmtmError(f"{path} is not valid TMX: {cause}")
            yield pending, "utf-8" if is_wide else "latin-1"
        except (*READ_ERRORS, UnicodeError) as error:
            raise SrcmtmError(f"{path} is truncated or damaged: {error}") from None


def _iter_units(path: Path, keep_placeholders: bool) -> Iterator[_TmxUnit]:
    """An XML error is fatal to a parser, so a new one continues after an invalid unit."""
    pieces = _split_units(path)
    prolog, encoding = next(pieces)

    def create_parser() -> tuple[Any, str]:
        # An external entity could name another file. libxml2 bounds the expansion of the others.
        override = "utf-8" if encoding == "utf-8" else None
        parser = etree.XMLPullParser(
            tag=("{*}header", "{*}tu"), resolve_entities="internal", encoding=override
        )
        parser.feed(prolog.encode(encoding))
        tags = [element.get("srclang", "") for _, element in parser.read_events()]
        return parser, normalize_tag(tags[0]) if tags else ""

    valid_count = error_count = 0
    line_number, first_error = prolog.count("\n") + 1, ""
    try:
        parser, declared = create_parser()
        piece, _ = next(pieces, ("", ""))
        for next_piece, _ in pieces:
            try:
                parser.feed(piece.encode(encoding))
                unit = _read_unit(parser, declared, keep_placeholders)
            except (etree.XMLSyntaxError, SrcmtmError) as error:
                cause = str(error).partition(", line")[0].strip()
                first_error = first_error or f"line {line_number}: {cause}"
                error_count, (parser, _) = error_count + 1, create_parser()
                if error_count > valid_count + _MAX_EXCESS_ERRORS:
                    break
            else:
                valid_count += 1
                yield unit
            line_number, piece = line_number + piece.count("\n"), next_piece
        if error_count > valid_count:
            raise SrcmtmError(f"most units of {path} are invalid. The first is on {first_error}")
        parser.feed(piece.encode(encoding))
        parser.close()
    except etree.XMLSyntaxError as error:
        raise SrcmtmError(f"{path} is not valid TMX: {error.msg}") from None
    if error_count:
        _log.warning(f"{path}: skipped {error_count:,} invalid units, the first on {first_error}")


def _read_unit(parser: Any, declared: str, keep_placeholders: bool) -> _TmxUnit:
    if errors := parser.feed_error_log.filter_from_errors():  # An undefined entity is not fatal.
        raise SrcmtmError(errors[0].message)
    if not (elements := [element for _, element in parser.read_events()]):
        raise SrcmtmError("the unit is not closed")
    unit, segments = elements[0], {}
    for variant in unit.iterchildren("{*}tuv"):
        tag, segment = variant.get(XML_LANG) or variant.get("lang"), variant.find("{*}seg")
        if not tag or segment is None:
            continue
        text = extract_text(segment, keep_placeholders)
        if len(text.encode()) > MAX_LINE_BYTES:
            raise SrcmtmError(f"a segment is longer than the limit of {MAX_LINE_BYTES:,} bytes")
        segments[normalize_tag(tag)] = normalize_line(text)
    while unit.getprevious() is not None and unit.getparent() is not None:
        del unit.getparent()[0]
    return _TmxUnit(declared or normalize_tag(unit.get("srclang", "")), segments)


@lru_cache(256)
def normalize_tag(tag: str) -> str:
    return "" if tag.lower() == "*all*" else find_language(tag) or tag
