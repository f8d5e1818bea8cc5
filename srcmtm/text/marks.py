"""Inline terminology annotations, for a model that was trained with them.

The model reads `A <term> couch <as> Sofa </term> is red.` The three marks are reserved ids, which
`Tokenizer.encode` never returns, so no text can produce them. A training file has three Unicode
noncharacters instead, which are parsed as marks only if `data.term_marks` is set.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from srcmtm.text.tokenizer import Tokenizer

MARKS = TERM_START, TERM_SEPARATOR, TERM_END = "\ufdd0", "\ufdd1", "\ufdd2"
_MARK = re.compile(f" ?([{''.join(MARKS)}]) ?")
_MARKS_TO_SPACES = str.maketrans(dict.fromkeys(MARKS, " "))


class Term(NamedTuple):
    start: int  # The term is source[start:end].
    end: int
    translation: str


def encode_with_terms(tokenizer: Tokenizer, source: str, terms: Iterable[Term]) -> list[int]:
    """Encodes a normalized `source` for a model whose `metadata.term_marks` is true.

    The model usually, but not always, outputs each term's translation. `terms` must not overlap.
    """
    return _encode_marked_line(tokenizer, mark_terms(source, terms))


def mark_terms(source: str, terms: Iterable[Term]) -> str:
    """Returns `source` in the format of a training file."""
    source, chunks, position = source.translate(_MARKS_TO_SPACES), list[str](), 0
    for start, end, translation in sorted(terms):
        chunks += source[position:start], TERM_START, source[start:end]
        chunks += TERM_SEPARATOR, translation.translate(_MARKS_TO_SPACES), TERM_END
        position = end
    return "".join(chunks) + source[position:]


def encode_marked_lines(
    tokenizer: Tokenizer, lines: Sequence[str], threads: int = 1
) -> list[list[int]]:
    """Like `Tokenizer.encode`, for lines from `mark_terms`."""
    encoded = tokenizer.encode(["" if TERM_START in line else line for line in lines], threads)
    return [
        _encode_marked_line(tokenizer, line) if TERM_START in line else ids
        for line, ids in zip(lines, encoded, strict=True)
    ]


def _encode_marked_line(tokenizer: Tokenizer, line: str) -> list[int]:
    ids, first_id = list[int](), tokenizer.blank_id + 1
    for chunk in _MARK.split(line):
        ids += [first_id + MARKS.index(chunk)] if chunk in MARKS else tokenizer.encode_line(chunk)
    return ids
