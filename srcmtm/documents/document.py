"""The format-independent representation of a document."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from srcmtm.common.errors import SrcmtmError
from srcmtm.markup.verification import VerificationError, get_output_text
from srcmtm.text.languages import is_language_mismatch
from srcmtm.translation.requests import Request
lazy from srcmtm.documents.report import Assessment

LETTER = re.compile(r"[^\W\d_]")
_MAX_REPORTED_ERRORS = 20

type StructureReader = Callable[[str], Iterable[str]]
"""Parses a text, and yields all that a translation must keep, such as its tags."""


class TextUnit(NamedTuple):
    """A paragraph, a message or a table cell."""

    line_number: int
    text: str
    set_translation: Callable[[str], None]
    """Writes a translation into the document, or raises SrcmtmError and changes nothing."""
    request: Request | None = None
    """Replaces `text`, if the unit has an outdated translation as a draft."""
    annotate: Callable[[Assessment], None] | None = None


class Languages(NamedTuple):
    """The model's language tags. An unknown one is ""."""

    source: str
    target: str

    def check_declared(self, side: str, declared: str | None, name: str) -> None:
        """Rejects a document whose field `name` declares another language for `side`."""
        expected = getattr(self, side)
        if is_language_mismatch(declared or "", expected):
            raise SrcmtmError(
                f"{name} is {declared}, but the model's {side} language is {expected}: "
                f"use another model, or correct {name}"
            )


class PartlyTranslatedError(SrcmtmError):
    """Some units failed. `document` is the translation, with those units unchanged."""

    document: str


@dataclass
class Document:
    units: list[TextUnit]
    markup: str
    """The `markup` option with which to translate `segments`."""
    serialize: Callable[[], str]
    read_structure: StructureReader
    rejections: dict[int, SrcmtmError] = field(default_factory=dict)
    """After `render`: by unit index, the errors for translations that the format does not allow."""

    @cached_property
    def segments(self) -> list[str]:
        return list(dict.fromkeys(unit.text for unit in self.units))

    @property
    def requests(self) -> list[str | Request]:
        drafts = {unit.text: unit.request for unit in self.units if unit.request}
        return [drafts.get(segment, segment) for segment in self.segments]

    def render(
        self,
        translations: Sequence[str | SrcmtmError],
        assessments: Sequence[Assessment | None] = (),
    ) -> str:
        """Returns the document with one of `translations` per segment. Call it only once."""
        notes = dict(zip(self.segments, assessments, strict=False))
        source = self.serialize()
        by_segment, errors = dict(zip(self.segments, translations, strict=True)), []
        for index, unit in enumerate(self.units):
            translation = by_segment[unit.text]
            failure = translation if isinstance(translation, SrcmtmError) else None
            try:
                if not failure or (isinstance(failure, VerificationError) and not unit.request):
                    unit.set_translation(get_output_text(translation))
                    if unit.annotate and (assessment := notes.get(unit.text)):
                        unit.annotate(assessment)
            except SrcmtmError as error:
                failure = failure or self.rejections.setdefault(index, error)
            if failure:
                errors.append((unit.line_number, str(failure)))
        result = self.serialize()
        try:
            check_structure(source, result, self.read_structure)
        except SrcmtmError as error:
            raise SrcmtmError(f"no result is written, since {error}") from None
        if not errors:
            return result
        lines = ("\nline {}: {}".format(*error) for error in sorted(errors)[:_MAX_REPORTED_ERRORS])
        summary = PartlyTranslatedError(
            f"{len(errors)} of {len(self.units)} texts stay untranslated:" + "".join(lines)
        )
        summary.document = result
        raise summary


def check_structure(source: str, translation: str, read_structure: StructureReader) -> None:
    """Ignores the order of the items, since inline markup moves with its words."""
    if translation == source:
        return
    counts = Counter(read_structure(translation))
    counts.subtract(read_structure(source))
    for item, count in counts.items():
        if count:
            change = "adds" if count > 0 else "lacks"
            raise SrcmtmError(f"the translation changes the markup: it {change} {item[:80]}")


class TextEditor:
    """Replaces ranges of a text, and keeps all the rest."""

    def __init__(self, text: str) -> None:
        self.text, self._edits = text, list[tuple[int, int, str]]()
        self._offset, self._line_number = 0, 1

    def get_line_number(self, offset: int) -> int:
        """Takes time in proportion to the distance from the previous `offset`."""
        self._line_number += self.text.count("\n", self._offset, offset)
        self._line_number -= self.text.count("\n", offset, self._offset)
        self._offset = offset
        return self._line_number

    def replace(self, start: int, end: int, replacement: str) -> None:
        self._edits.append((start, end, replacement))

    def serialize(self) -> str:
        chunks, offset = list[str](), 0
        for start, end, replacement in sorted(self._edits):
            chunks += self.text[offset:start], replacement
            offset = end
        return "".join(chunks) + self.text[offset:]
