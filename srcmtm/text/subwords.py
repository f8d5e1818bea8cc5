"""Text that is already cut into subwords: BPE with `@@`, or SentencePiece pieces with `▁`."""

import re

_BPE_SEPARATOR = re.compile(r"(?<=\S)@@(?: |$)")
_WORD_PIECE = re.compile(r"^▁| ▁\S")


def merge_subwords(line: str) -> str:
    """Returns any other text unchanged."""
    if "▁" in line and _WORD_PIECE.search(line):
        return " ".join(line.replace(" ", "").replace("▁", " ").split())
    return _BPE_SEPARATOR.sub("", line) if "@@" in line else line
