"""The markers of keyboard mnemonics in a catalog's labels, as in `Sa_ve` or `Save &As`."""

import re
from collections import Counter
from collections.abc import Iterable

_MIN_LABELS, _MAX_LABEL_WORDS = 2, 8
_UNAMBIGUOUS_LABEL = re.compile(r"(?:[A-Z]\w* )?([_&])[A-Z][a-z]")
_MARKUP = r"<[^<>]*>|\{[^{}]*\}|%[^\s%]*|\$\w+|&#?\w+;"


def detect_marker(messages: Iterable[str]) -> str:
    """Returns "_", "&" or "". One message is not enough evidence: `max_size` is no label."""
    counts = Counter(match[1] for match in map(_UNAMBIGUOUS_LABEL.match, messages) if match)
    return next((marker for marker, count in counts.most_common() if count >= _MIN_LABELS), "")


def remove_mnemonic(message: str, marker: str) -> str:
    """Removes `marker` from a label, so that the model sees whole words."""
    is_label = (
        marker
        and message.count(marker) == 1
        and message.lstrip(marker)[:1].isupper()
        and len(message.split()) <= _MAX_LABEL_WORDS
        and re.search(rf"{marker}(?![A-Z]{{2}})[^\W\d_]", re.sub(_MARKUP, " ", message))
    )
    return message.replace(marker, "") if is_label else message


def remove_mnemonics(message: str, translation: str, marker: str) -> tuple[str, str]:
    if (plain := remove_mnemonic(message, marker)) != message:
        translation = re.sub(rf" ?\({marker}\w\)|{marker}(?=\w)", "", translation, count=1)
    return plain, translation


def add_mnemonic(translation: str, message: str, marker: str) -> str:
    """Marks the same letter as in `message`, or else the first letter, or else appends one."""
    if (plain := remove_mnemonic(message, marker)) == message:
        return translation
    if translation == plain:
        return message
    letter = message[message.index(marker) + 1]
    words = re.sub(_MARKUP, lambda markup: " " * len(markup[0]), translation)
    for pattern in (rf"\b{letter}", letter, "[a-z]"):
        if match := re.search(pattern, words, re.I):
            return translation[: match.start()] + marker + translation[match.start() :]
    label = translation.rstrip(" \n.…:：")  # The convention in Chinese and Japanese.
    return f"{label}({marker}{letter.upper()}){translation[len(label) :]}"
