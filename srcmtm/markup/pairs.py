"""Protecting a sentence pair: what the model reads for the source, and what it should write."""

import re
from collections import defaultdict

from srcmtm.markup.options import TextOptions
from srcmtm.markup.segment import AS_SPACE, Segment, SegmentBuilder
from srcmtm.markup.segmentation import Segmenter

_OPTIONS = TextOptions(split=False)
_SEPARATOR = r"[\s:：.…]"
"""Its spelling depends on the language, as in `: %s` and ` : %s`."""


def protect_pair(source: str, target: str, builder: SegmentBuilder) -> tuple[str, str]:
    """Returns the pair unchanged unless it is one segment whose spans `target` has too."""
    chunks = Segmenter(builder, _OPTIONS, None).split_text(source, (), ())
    segments = [chunk for chunk in chunks if isinstance(chunk, Segment)]
    if len(segments) != 1:
        return source, target
    index = chunks.index(segment := segments[0])
    literals = ("".join(map(str, side)) for side in (chunks[:index], chunks[index + 1 :]))
    prefix, suffix = (
        f"{_SEPARATOR}*+".join(map(re.escape, re.split(f"{_SEPARATOR}+", literal)))
        for literal in literals
    )
    match = re.fullmatch(f"{prefix}(.+?){suffix}", target)
    protected = match and protect_target(segment, match[1])
    if protected and segment.is_upper_case:
        protected = protected.capitalize()
    return (segment.source, protected) if protected else (source, target)


def protect_target(segment: Segment, target: str) -> str | None:
    """The inverse of restoration. Returns None if `target` lacks a placeholder of `segment`."""
    substitutes = defaultdict[str, list[str]](list)
    for item in segment.required:
        if item.span_index is not None and item.expected != "&":
            substitutes[item.text].append(item.expected)
    for anchor in segment.anchors:
        substitutes[segment.span_texts[anchor.span_index]].append(" " * (anchor.side == AS_SPACE))

    def substitute(match: re.Match[str]) -> str:
        if not (pending := substitutes[match[0]]):
            return match[0]
        before, after = target[: match.start()][-1:], target[match.end() :][:1]
        return " " * before.isdigit() + pending.pop(0) + " " * after.isdigit()

    if texts := sorted(substitutes, key=len, reverse=True):
        target = re.sub("|".join(map(re.escape, texts)), substitute, target)
    is_complete = not any(text.strip() for pending in substitutes.values() for text in pending)
    return " ".join(target.split()) if is_complete else None
