"""Checks that compare any translation with its source. They use no model weights."""

import html
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from srcmtm.markup.numbers import NUMBER
from srcmtm.markup.options import TextOptions
from srcmtm.markup.protection import protect_spans
from srcmtm.markup.required import MAX_SPELLED_NUMBER, normalize_number
from srcmtm.markup.segment import SegmentBuilder
from srcmtm.markup.spans import BREAK, CLOSE_TAG, MARKER, OPEN_TAG, PLACEHOLDER, SPACE
from srcmtm.text.languages import get_base_language
from srcmtm.translation.glossary import Glossary

_ARGUMENT_INDEX = re.compile(r"(?<=%)\d+\$")
_IDENTIFIER, _ASSIGNMENT = re.compile(r"[a-z]+(?:_[a-z]+)+"), re.compile(r"^\w+=(?=.)")
_SPACED_GROUP = re.compile(r"(?<=\d)\s(?=\d{3}(?!\d))")
_WORD = re.compile(r"[^\W\d_]{2,}")
_PLAIN_WORDS = re.compile(r"(?:[^\W\d_]|[ -])+")
_MIN_COPIED_WORDS = 4
_FIRST_SUBSTITUTE = 23


class CheckedPair(NamedTuple):
    source: str
    translation: str
    """Both without tags, and with a number for each placeholder, as a model reads them."""
    failed_checks: list[str]


class PairChecker(NamedTuple):
    builder: SegmentBuilder
    options: TextOptions
    glossary: Glossary | None

    def check_pair(self, *texts: str) -> CheckedPair:
        """`texts` are a source and its translation. `%2$s` counts as `%s`."""
        source, target = (_ARGUMENT_INDEX.sub("", text) for text in texts)
        if _IDENTIFIER.fullmatch(source):  # Alone in a segment, it is a label and not code.
            source, target = source.replace("_", " "), target.replace("_", " ")
        substitutes: dict[str, str] = {}
        (source_prose, source_input, expected), (prose, target_input, actual) = (
            self._split_spans(text, substitutes) for text in (source, target)
        )
        # A span such as `pg_hba.conf-Datei` extends one of the source, so substrings are counted.
        spans = {*expected, *(span for span in actual if not span[0].isalnum())}
        failures = {
            "placeholders": any(source.count(span) != target.count(span) for span in spans),
            "numbers": _has_changed_number(html.unescape(source), html.unescape(target)),
            "terms": self._lacks_term(source_prose, target),
            "untranslated": self._has_copied_words(source_prose, prose),
        }
        return CheckedPair(source_input, target_input, [*filter(failures.get, failures)])

    def _split_spans(self, text: str, substitutes: dict[str, str]) -> tuple[str, str, list[str]]:
        """Returns the prose, the model's input, and the placeholders and tags."""
        vocabulary = self.builder.tokenizer, self.builder.is_one_token
        template, texts, _ = protect_spans(text, self.options, self.glossary, *vocabulary, False)
        prose, spans = MARKER.split(template), []
        model_input = prose.copy()
        for index, span in zip(range(1, len(prose), 2), texts, strict=True):
            kind = prose[index]
            prose[index] = model_input[index] = " " * (kind in (SPACE, BREAK))
            if kind == PLACEHOLDER and _PLAIN_WORDS.fullmatch(span):  # Not in the vocabulary.
                prose[index] = model_input[index] = span
            elif kind == PLACEHOLDER and span != "&":
                number = str(_FIRST_SUBSTITUTE + len(substitutes))
                prose[index], model_input[index] = " ", substitutes.setdefault(span, number)
                spans.append(_ASSIGNMENT.sub("", span))  # The key of `size=%d` may be translated.
            elif kind in (OPEN_TAG, CLOSE_TAG):
                spans.append(span)
        return "".join(prose), " ".join("".join(model_input).split()), spans

    def _lacks_term(self, source: str, target: str) -> bool:
        """A term may be inflected, or be part of a compound."""
        terms, folded = self.glossary.find_terms(source) if self.glossary else [], target.casefold()
        return any(term.translation.casefold() not in folded for term in terms)

    def _has_copied_words(self, source: str, target: str) -> bool:
        """Whether all words are copied, or a run of lowercase words. Acronyms are ignored."""
        languages = self.builder.metadata.source_language, self.builder.metadata.target_language
        if all(languages) and len({*map(get_base_language, languages)}) == 1:
            return False
        expected, actual = ([*_iter_words(text)] for text in (source, target))
        if expected and " ".join(expected).casefold() == " ".join(actual).casefold():
            return True
        lowercase = {*filter(str.islower, expected)}
        runs = (run for is_copied, run in groupby(actual, lowercase.__contains__) if is_copied)
        return any(len([*run]) >= _MIN_COPIED_WORDS for run in runs)


def _iter_words(text: str) -> Iterator[str]:
    return (word for word in _WORD.findall(text) if not word.isupper())


def _has_changed_number(source: str, target: str) -> bool:
    """A small number may be a word on one side, unless another number replaces it."""
    expected, actual = (
        Counter(map(normalize_number, NUMBER.findall(_SPACED_GROUP.sub("", text))))
        for text in (source, target)
    )
    missing, added = expected - actual, actual - expected
    return bool(missing and added) or any(
        len(number) > 2 or int(number) > MAX_SPELLED_NUMBER for number in missing + added
    )
