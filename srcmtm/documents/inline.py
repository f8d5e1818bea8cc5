"""Numbered tags, which represent a format's inline structure while its text is translated."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import count

from srcmtm.common.errors import SrcmtmError


def iter_tag_ids(text: str) -> Iterator[int]:
    """Yields the tag numbers that do not occur literally in `text`."""
    used = {*re.findall(r'(?:</?| id=")(\d+)[/">]', text)}
    return (tag_id for tag_id in count() if str(tag_id) not in used)


def split_at_tags(translation: str, source: str, tags: Collection[str]) -> list[str]:
    """Returns text and tags alternately. Each of `tags` must occur as often as in `source`."""
    chunks = _split_text(translation, tags)
    if Counter(chunks[1::2]) != Counter(_split_text(source, tags)[1::2]):
        raise SrcmtmError("the translation does not have the inline markup of its source")
    return chunks


def _split_text(text: str, tags: Collection[str]) -> list[str]:
    lengths, chunks, offset = sorted({*map(len, tags)}), list[str](), 0
    for start in (match.start() for match in re.finditer("<", text)):
        candidates = (text[start : start + length] for length in lengths)
        if start >= offset and (tag := next(filter(tags.__contains__, candidates), "")):
            chunks += text[offset:start], tag
            offset = start + len(tag)
    return [*chunks, text[offset:]]
