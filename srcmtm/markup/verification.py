"""The checks that compare the translation of a segment with its source."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from srcmtm.common.errors import SrcmtmError

type CheckName = Literal["tokens", "tags", "numbers", "syntax", "words", "parsing"]


class FailedCheck(NamedTuple):
    check: CheckName
    source: str
    """The segment, which stays untranslated."""
    detail: str


class VerificationError(SrcmtmError):
    """Some segments of a line failed. `text` is its translation, with those segments unchanged."""

    text: str
    failures: Sequence[FailedCheck]

    @classmethod
    def from_failures(cls, text: str, failures: Sequence[FailedCheck]) -> VerificationError:
        first = failures[0]
        error = cls(f"{first.source[:60]!r} stays untranslated: {first.detail}")
        error.text, error.failures = text, failures
        return error


def get_output_text(result: str | SrcmtmError) -> str:
    """Returns the text of a result of `try_translate`, or "" if it has none."""
    if isinstance(result, VerificationError):
        return result.text
    return result if isinstance(result, str) else ""
