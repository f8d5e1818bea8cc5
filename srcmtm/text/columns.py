"""Finds a table's header row, and its source and target columns."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

lazy from babel import Locale, localedata

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.languages import Languages, find_closest_tags, get_base_language, standardize_tag

type _Rows = Sequence[Sequence[str]]

_MAX_HEADER_INDEX = 10
_METADATA = 2  # A role, like 0 for the source and 1 for the target.
_ROLES = {
    word: role
    for role, words in enumerate(
        (
            "source src original input default msgid",
            "target tgt trg translation translated reference output msgstr",
            "key context comment comments note notes remarks description definition status",
        )
    )
    for word in words.split()
}
_FILLER_WORDS = {"text", "sentence", "segment", "string", "term"}
_WORD_OR_CODE = re.compile(
    "(?i)am|an|as|be|he|hi|i[nst]|my|no|or|so|to|cat|fin|her|may|per|run|sun"
)
_TAG = re.compile("[a-z]{2,3}(-[a-z0-9]{2,4}){0,2}")
_IDENTIFIER = re.compile(r"[!-~]*?(?:[\d_/.:][!-~]+|\d)")


class Heading(NamedTuple):
    text: str
    role: int | None = None
    tag: str = ""


def find_header(rows: _Rows, languages: Languages) -> tuple[int, list[Heading]]:
    """Returns the header's index and headings, or no headings. Of adjacent headers, the last."""
    header: tuple[int, list[Heading]] = 0, []
    is_top = True
    for index, cells in enumerate(rows[:_MAX_HEADER_INDEX]):
        headings = [_parse_heading(cell.strip(), languages) for cell in cells]
        if _is_header(headings, languages, is_top):
            header = index, headings
        elif header[1]:
            break
        is_top &= sum(bool(heading.text) for heading in headings) < 2
    return header


def choose_columns(
    headings: Sequence[Heading], rows: _Rows, width: int, languages: Languages, has_notes: bool
) -> list[int]:
    """An error's message continues a sentence that starts with the file's name."""
    counts = [0] * width  # Of distinct texts, so that a column of a few labels has a low count.
    for index, cell in {(i, cell.strip()) for row in rows for i, cell in enumerate(row[:width])}:
        counts[index] += any(map(str.isalpha, cell)) and not _IDENTIFIER.fullmatch(cell[:200])
    max_count = max(counts)
    text_columns = [index for index, count in enumerate(counts) if 2 * count > max_count]
    if headings:
        return _choose_by_headings(headings, text_columns or range(width), languages)
    if has_notes:
        return text_columns[:2] if len(text_columns) > 1 and not counts[0] else [0, 1]
    if width == 2 and (counts[0] or not counts[1]):
        return [0, 1]
    if len(text_columns) != 2:
        raise SrcmtmError(f"has {width} columns, and {len(text_columns)} of them look like text")
    return text_columns


def _choose_by_headings(
    headings: Sequence[Heading], text_columns: Sequence[int], languages: Languages
) -> list[int]:
    named = {index: heading for index, heading in enumerate(headings) if _is_named(heading)}
    for index, heading in list(named.items()):
        # `id` and `no` are also the codes of Indonesian and Norwegian.
        is_first_of_many = index == 0 and len(named) > 2 and heading.tag not in languages
        if heading.text.lower() in ("id", "no") and (is_first_of_many or index not in text_columns):
            del named[index]
    tags = {index: heading.tag for index, heading in named.items() if heading.tag}
    unnamed = [i for i in text_columns if headings[i].role is None and not headings[i].tag]
    candidates = []
    for side, requested in enumerate(languages):
        closest = find_closest_tags(tags.values(), requested, any_region=True)
        matching = [index for index, tag in tags.items() if tag in closest]
        by_role = [index for index, heading in named.items() if heading.role == side]
        if requested:
            by_role = [index for index in by_role if index in matching or index not in tags]
        by_both = [index for index in matching if index in by_role]
        candidates.append(by_both or matching or by_role)
    free = [i for i in tags if named[i].role is None and not any(i in c for c in candidates)]
    if len(named) < 2:
        free = sorted(free + unnamed)
    elif not candidates[0]:  # An unnamed column before the languages may be the source.
        free = [index for index in unnamed if free and index < free[0]] + free
    summary = ", ".join(heading.text[:30] for heading in headings[:20] if heading.text)
    missing_sides = [side for side in (0, 1) if not candidates[side]]
    for side in missing_sides:
        if languages[side] and (len(named) > 1 or not unnamed):
            raise SrcmtmError(f"has no column in {languages[side]} (its header is {summary})")
        if len(free) == len(missing_sides):
            candidates[side] = [free[missing_sides.index(side)]]
    if list(map(len, candidates)) != [1, 1] or candidates[0] == candidates[1]:
        raise SrcmtmError(f"has no unique source and target column (its header is {summary})")
    return candidates[0] + candidates[1]


def _is_named(heading: Heading) -> bool:
    return heading.role != _METADATA and (heading.role is not None or bool(heading.tag))


def _is_header(headings: Sequence[Heading], languages: Languages, is_top: bool) -> bool:
    """`is_top` means that only titles precede the row."""
    named = list(filter(_is_named, headings))
    if len({(heading.role, heading.tag) for heading in named}) < 2:
        return False
    words = [heading.text for heading in named if _WORD_OR_CODE.fullmatch(heading.text)]
    if len(named) > 2 or not words or any(len(heading.text) > 3 for heading in named):
        return True
    # `It Es` and `cat kat` are pairs of words, and also pairs of language codes.
    tags = [heading.tag for heading in named if heading.tag]
    if any(languages):
        return is_top and any(find_closest_tags(tags, tag, any_region=True) for tag in languages)
    is_word = named[0].text in words and (named[0].text.istitle() or len(named[0].text) == 3)
    return is_top and not is_word


def _parse_heading(cell: str, languages: Languages) -> Heading:
    """Parses headings such as `de_AT`, `Target text (de)` and `Portuguese (Brazil)`."""
    words = re.findall(r"[^\s_()\[\],-]+", cell.lower()) if len(cell) < 50 else []
    role = max((_ROLES[word] for word in words if word in _ROLES), default=None)
    if words == ["term"]:
        return Heading(cell, 0)
    words = [word for word in words if word not in _ROLES and word not in _FILLER_WORDS]
    tag = _parse_language(words, languages) if 0 < len(words) < 5 else ""
    return Heading(cell, role if tag or not words else None, tag)


def _parse_language(words: list[str], languages: Languages) -> str:
    language_codes, subtags = _load_names(languages)
    for length in range(len(words), 0, -1):
        if code := language_codes.get(" ".join(words[:length])):
            # `German (de-DE)` repeats the language.
            qualifier = " ".join(words[length + (words[length : length + 1] == [code]) :])
            words = [code, subtags.get(qualifier, qualifier)] if qualifier else [code]
            break
    text = "-".join(words).lower().replace("_", "-")
    tag = standardize_tag(text) if _TAG.fullmatch(text) else ""
    # Nearly any three letters are the code of some rare language, so those are ignored.
    return tag if len(get_base_language(tag)) == 2 else ""


@functools.lru_cache(4)
def _load_names(languages: Languages) -> tuple[dict[str, str], dict[str, str]]:
    """Maps names to codes: of languages, and of regions and scripts. In English and `languages`."""
    codes = filter(localedata.exists, (*map(get_base_language, filter(None, languages)), "en"))
    locales = list(map(Locale, codes))
    subtag_names = [names for locale in locales for names in (locale.territories, locale.scripts)]
    return (
        {name.lower(): code for locale in locales for code, name in locale.languages.items()},
        {name.lower(): code for names in subtag_names for code, name in names.items()},
    )
