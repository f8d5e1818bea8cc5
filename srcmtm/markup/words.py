"""Word boundaries, and the interface through which segmentation finds glossary terms."""

import re
import unicodedata
from typing import Protocol

from srcmtm.text.marks import Term

UNSPACED_SCRIPTS = "\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff"
"""The character ranges of scripts that have no spaces between words."""


class TermFinder(Protocol):
    def find_terms(self, text: str) -> list[Term]: ...
    def find_terms_with_symbols(self, text: str) -> list[Term]: ...


def is_whole_words(text: str, start: int, end: int) -> bool:
    return not any(
        0 < edge < len(text) and all(map(_is_word_character, text[edge - 1 : edge + 1]))
        for edge in (start, end)
    )


def _is_word_character(character: str) -> bool:
    is_letter = character.isalnum() or unicodedata.category(character)[0] == "M"
    return is_letter and (character.isascii() or not re.match(f"[{UNSPACED_SCRIPTS}]", character))
