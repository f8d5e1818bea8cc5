"""Reinserting tags, symbols and line breaks into a translation, next to their aligned words."""

import re
from collections.abc import Iterable, Sequence

from srcmtm.markup.output import Fragment, OutputBuffer
from srcmtm.markup.segment import AFTER, AS_SPACE, BEFORE, BETWEEN, Anchor, Segment
from srcmtm.markup.soft_alignment import find_best_boundary, find_best_run
from srcmtm.markup.spans import CLOSE_TAG, OPEN_TAG
from srcmtm.markup.syntax import is_positional

_LEFT, _MIDDLE, _RIGHT = range(3)
"""Between two fragments, an anchor attaches to the left one, to neither, or to the right one."""
_WORD_OR_SYMBOL = re.compile(r"\w+|\S")

type Position = tuple[int, int]
"""(index of the following fragment, attachment)."""


def restore_anchors(output: OutputBuffer) -> None:
    fragments, span_texts = output.fragments, output.segment.span_texts
    positions = _locate_anchors(output)
    by_gap: dict[int, list[tuple[int, Anchor]]] = {}
    for anchor in sorted(output.segment.anchors, key=lambda anchor: positions[anchor.span_index]):
        gap, attachment = positions[anchor.span_index]
        by_gap.setdefault(gap, []).append((attachment, anchor))
    for gap in sorted(by_gap, reverse=True):
        space = fragments[gap].space if gap < len(fragments) else ""
        added, follows_break = [], False
        for attachment, (span_index, _, side) in by_gap[gap]:
            added.append(Fragment("", span_texts[span_index], is_fixed=True, span_index=span_index))
            if side == BETWEEN:
                added[-1].space, space = "" if follows_break else " ", " "
            elif side == AS_SPACE:
                space = ""
            elif attachment == _RIGHT:
                added[-1].space, space = space, ""
            follows_break = side == AS_SPACE
        if gap < len(fragments):
            fragments[gap].space = space
        fragments[gap:gap] = added


def _locate_anchors(output: OutputBuffer) -> dict[int, Position]:
    """A tag pair encloses only words of its parent that no sibling has, so that nesting holds."""
    anchors, count = _balance_tags(output.segment), len(output.fragments)
    end_offsets, positions, parents = _match_tags(anchors), {}, [-1] * count
    stack: list[tuple[int, range, Position]] = [(-1, range(count), (count, _LEFT))]
    for index, anchor in enumerate(anchors):
        parent, scope, scope_end = stack[-1]
        if anchor.side == CLOSE_TAG:
            positions[anchor.span_index] = stack.pop()[2]
        elif not scope:
            positions[anchor.span_index] = scope_end
            stack += [(index, range(0), scope_end)] * (anchor.side == OPEN_TAG)
        elif anchor.side == OPEN_TAG:
            available = [word for word in scope if parents[word] == parent]
            run = _find_enclosed_run(output, anchor.offset, end_offsets[index], available)
            if anchor.span_index < 0 and run:
                run = range(scope.start, run.stop)
            parents[run.start : run.stop] = [index] * len(run)
            positions[anchor.span_index] = (run.start, _RIGHT) if run else scope_end
            stack.append((index, run, (run.stop, _LEFT) if run else scope_end))
        else:
            positions[anchor.span_index] = _locate_symbol(output, anchor, scope)
    return positions


def _balance_tags(segment: Segment) -> list[Anchor]:
    """Adds a counterpart with span_index -1 for each tag that is paired in another sentence."""
    depth = min_depth = 0
    for anchor in segment.anchors:
        depth += (anchor.side == OPEN_TAG) - (anchor.side == CLOSE_TAG)
        min_depth = min(min_depth, depth)
    opening, closing = Anchor(-1, 0, OPEN_TAG), Anchor(-1, len(segment.source), CLOSE_TAG)
    return [*[opening] * -min_depth, *segment.anchors, *[closing] * (depth - min_depth)]


def _match_tags(anchors: Sequence[Anchor]) -> dict[int, int]:
    """Maps the index of each opening tag to the offset of its closing tag."""
    end_offsets, stack = {}, []
    for index, anchor in enumerate(anchors):
        if anchor.side == OPEN_TAG:
            stack.append(index)
        elif anchor.side == CLOSE_TAG:
            end_offsets[stack.pop()] = anchor.offset
    return end_offsets


def _find_enclosed_run(output: OutputBuffer, start: int, end: int, available: list[int]) -> range:
    source, fragments = output.segment.source, output.fragments
    if not start and end == len(source) and len(available) == len(fragments):
        return range(len(available))
    if any(map(str.isalnum, source[start:end])) and not source[end - 1].isalnum():
        return find_best_run(output.compute_shares(start, end), available)
    # Tags that enclose only words in the source must not enclose trailing punctuation.
    run = find_best_run(output.compute_shares(start, max(end, start + 1)), available)
    while len(run) > 1 and not ((last := fragments[run[-1]]).is_fixed or last.text[0].isalnum()):
        run = run[:-1]
    return run


def _locate_symbol(output: OutputBuffer, anchor: Anchor, scope: range) -> Position:
    source, offset, side = output.segment.source, anchor.offset, anchor.side
    if offset == len(source) and (side != AFTER or not source[-1].isalnum()):
        return scope.stop, _LEFT if side == AFTER else _MIDDLE
    if not offset and not (side == BEFORE and source[0].isdigit()):
        return scope.start, _RIGHT if side == BEFORE else _MIDDLE
    if side in (BEFORE, AFTER):
        adjacent = offset - (side == AFTER)
        word = next(match for match in _WORD_OR_SYMBOL.finditer(source) if match.end() > adjacent)
        bounds = word.span() if word[0].isascii() else (adjacent, adjacent + 1)
        run = find_best_run(output.compute_shares(*bounds), scope)
        return (run.start, _RIGHT) if side == BEFORE else (run.stop, _LEFT)
    boundaries = [n for n in scope[1:] if output.fragments[n].space or not output.word_separator]
    if not boundaries:
        return scope.stop, _MIDDLE
    return find_best_boundary(output.compute_shares(0, offset), boundaries), _MIDDLE


def restore_order(output: OutputBuffer) -> None:
    """Restores the source order of tags if their tree changed, and of positional spans."""
    spans = [fragment for fragment in output.fragments if fragment.span_index is not None]
    tags = _get_tag_sides(output.segment)
    if not has_same_tag_tree(output):
        _sort_spans([span for span in spans if span.span_index in tags], output.segment)
    if not has_positional_order(output):
        positional = [span for span in spans if is_positional(span.text)]
        is_in_tag = any(span.span_index in tags for span in positional)
        _sort_spans(spans if is_in_tag else positional, output.segment)


def has_positional_order(output: OutputBuffer) -> bool:
    spans = (fragment for fragment in output.fragments if fragment.span_index is not None)
    indices = [span.span_index or 0 for span in spans if is_positional(span.text)]
    return indices == sorted(indices)


def has_same_tag_tree(output: OutputBuffer) -> bool:
    """Siblings may change their order."""
    sides = _get_tag_sides(output.segment)

    def find_parents(indices: Iterable[int | None]) -> dict[int | None, int | None]:
        parents, stack = {}, list[int | None]([None])
        for index in indices:
            parents[index] = stack[-1]
            if sides[index] == OPEN_TAG:
                stack.append(index)
            elif len(stack) > 1:
                stack.pop()
            else:  # Its element started in an earlier sentence.
                stack[0] = index
        return parents

    actual = (fragment.span_index for fragment in output.fragments if fragment.span_index in sides)
    return find_parents(sides) == find_parents(actual)


def _get_tag_sides(segment: Segment) -> dict[int | None, str]:
    return {index: side for index, _, side in segment.anchors if side in (OPEN_TAG, CLOSE_TAG)}


def _sort_spans(spans: list[Fragment], segment: Segment) -> None:
    for span, index in zip(spans, sorted(span.span_index or 0 for span in spans), strict=True):
        span.text, span.span_index = segment.span_texts[index], index
