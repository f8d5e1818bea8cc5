"""Tokenises raw text in any script into the words that the aligner links."""

import re
from collections.abc import Sequence

from srcmtm.alignment.bitext import Bitext

_MAX_WORDS = 200  # A prefix of this length is enough to score a longer line.
# Thai to Tibetan, Burmese, Khmer, kana and Han. Each of their characters counts as a word.
_UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_PUNCTUATION = "!-/:-@\\[-`{-~¡-¿،؟।\u2010-\u205e\u3001-\u303f\uff01-\uff0f\uff1a-\uff20"
WORD = re.compile(f"[^\\s{_PUNCTUATION}{_UNSPACED}]+|\\S")
UNSPACED = re.compile(f"[{_UNSPACED}]")


def tokenize_lines(lines: Sequence[str]) -> list[str]:
    """Separates words and punctuation marks with single spaces."""
    return [" ".join(WORD.findall(line, 0, 20 * _MAX_WORDS)[:_MAX_WORDS]) for line in lines]


def create_bitext(sources: Sequence[str], targets: Sequence[str]) -> Bitext:
    return Bitext.from_lines(tokenize_lines(sources), tokenize_lines(targets))
