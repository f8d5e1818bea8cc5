"""The report of a run: each segment's origin, score and failed checks."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from srcmtm.common.errors import SrcmtmError
from srcmtm.markup.verification import get_output_text
from srcmtm.translation.requests import Request
lazy from srcmtm.translation.translator import Translator

_REVIEW_THRESHOLD = 0.5


class Assessment(NamedTuple):
    """Field names are also JSON keys."""

    origin: str = "model"
    similarity: float | None = None
    score: float | None = 0.0
    failed_checks: Sequence[str] = ()

    @property
    def needs_review(self) -> bool:
        """A person has approved an exact match, so the model's opinion of it does not count."""
        if self.origin == "memory":
            return bool({*self.failed_checks} - {"omission", "untranslated"})
        return bool(self.failed_checks) or (self.score or 0) < _REVIEW_THRESHOLD

    def format_note(self) -> str:
        fields = self._asdict() | {"failed_checks": ",".join(self.failed_checks) or None}
        return " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)


class SegmentResult(NamedTuple):
    output: str | SrcmtmError
    assessment: Assessment | None = None


def translate_and_assess(
    translator: Translator, requests: Sequence[str | Request], **options: Any
) -> list[SegmentResult]:
    translations = translator.translate_detailed(requests, **options)
    rows = list(zip(requests, translations, strict=True))
    # Only `try_translate` returns the failed checks of a segment as data.
    errors = iter(translator.try_translate([r for r, result in rows if result.error], **options))
    pairs = [(r if isinstance(r, str) else r.text, t.text) for r, t in rows if not t.error]
    scores, results = iter(translator.score_pairs(pairs, **options)), []
    score: float | None
    for translation in translations:
        if translation.error:
            output, score = next(errors), 0.0
            checks = [failure.check for failure in getattr(output, "failures", ())] or ["error"]
        else:
            output, (score, checks) = translation.text, next(scores)
        similarity, score = (value and round(value, 3) for value in (translation.similarity, score))
        assessment = Assessment(translation.origin, similarity, score, [*dict.fromkeys(checks)])
        results.append(SegmentResult(output, assessment))
    return results


class Report:
    """Writes a line of JSON for each segment."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._write, self._origins, self._review_count = write, Counter[str](), 0

    def add_segments(self, name: str, rows: Iterable[tuple[int, str, SegmentResult]]) -> None:
        """Each of `rows` has a line number, a source and its result."""
        for line_number, source, (output, assessment) in rows:
            if isinstance(output, str) and not source.strip():
                continue
            assessment = assessment or Assessment(failed_checks=["error"])
            row = {"file": name, "line": line_number, **assessment._asdict()}
            row |= {"needs_review": assessment.needs_review, "source": source}
            row |= {"translation": get_output_text(output)}
            row |= {"error": None if isinstance(output, str) else str(output)}
            self._write(
                f"{json.dumps(row, ensure_ascii=False)}\n".encode(errors="backslashreplace")
            )
            self._origins[assessment.origin] += 1
            self._review_count += assessment.needs_review

    def format_summary(self) -> str:
        counts = self._origins
        return (
            f"segments: {counts['memory']:,} from the memory, {counts['draft']:,} from a draft, "
            f"{counts['model']:,} from the model; {self._review_count:,} need review"
        )
