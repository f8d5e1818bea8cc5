"""Splitting a line into sentences, and a long sentence into chunks."""

import re
from collections.abc import Iterator

lazy import sentencex

from srcmtm.text.languages import get_base_language

_TEXT_AFTER_PUNCTUATION = re.compile(r"[^\w\s,'’\"“”():–—-]\s*\S")


def split_sentences(line: str, language: str) -> list[str]:
    if not _TEXT_AFTER_PUNCTUATION.search(line):  # Avoids importing sentencex for most lines.
        return [line]
    return list(filter(None, map(str.strip, sentencex.segment(get_base_language(language), line))))


def split_evenly(sentence: str, count: int) -> Iterator[tuple[bool, str]]:
    """Yields (follows_space, chunk) for up to `count` chunks, split at spaces where possible.

    The chunks have similar lengths, because a short remainder would lack context.
    """
    start, count = 0, min(count, len(sentence))
    for index in range(1, count + 1):
        end = len(sentence) * index // count
        if index < count and (space := sentence.rfind(" ", start + 1, end + 1)) >= 0:
            end = space
        if chunk := sentence[start:end].strip(" "):
            yield " " in sentence[max(start - 1, 0) : start + 1], chunk
        start = end
