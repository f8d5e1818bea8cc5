"""Converting the translation of a similar source to what the model would write for a segment.

The result has no tags, and has the segment's substitutes and numbers. So its revision is restored
and verified like any other hypothesis.
"""

import html
import re
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import chain, count
from typing import NamedTuple

from srcmtm.markup.options import TextOptions
from srcmtm.markup.restoration import restore_spellings
from srcmtm.markup.segment import AS_SPACE, Required, Segment, SegmentBuilder
from srcmtm.text.lines import normalize_line
from srcmtm.text.tokenizer import Tokenizer

_QUOTES = "\"'`“”„‘’‚«»‹›「」『』"
QUOTED = re.compile(r'"([^\s"]{1,80})"')
_WORD = re.compile(r"\w+")
_SYNTAX = re.compile(r"[\\<>{}\[\]*`|^$]|[%#@&]\w|\w_|://|www\.")
_FIRST_MARKER = 0xF0000  # Private-use characters stand for items, so that no search finds them.


class ConvertedDraft(NamedTuple):
    segment: Segment
    """The new source, with the draft's quotation marks and spellings to restore."""
    tokens: list[int]
    source_tokens: list[int] | None
    """Of the draft's own source, if that is known."""
    stale_indices: set[int]
    """The tokens that must not stay."""


def convert_draft(
    new: Segment, old: Segment | None, text: str, builder: SegmentBuilder, options: TextOptions
) -> ConvertedDraft | None:
    """`text` translates `old`. Returns None if its syntax or its characters cannot be restored."""
    tokenizer, template = builder.tokenizer, old or new
    pairs, items = _pair_items(template, new), _list_items(template)
    unused = (n for n in map(str, chain("4569387", count(23))) if n not in new.source)
    substitutes = {item: pairs[item].expected if item in pairs else next(unused) for item in items}
    source, markers, formatted = template.source, dict[int, str](), {}
    for item in reversed(items):
        source = source[: item.start] + substitutes[item] + source[item.end :]
    text = _remove_anchors(text, template, single_characters=False)
    for marker, item in enumerate(sorted(items, key=lambda item: -len(item.text)), _FIRST_MARKER):
        if not (match := _find_item(item, text)):
            if item.span_index is None:
                continue
            return None
        text = text[: match.start()] + chr(marker) + text[match.end() :]
        markers[marker] = substitutes[item]
        if other := pairs.get(item):
            formatted[other] = chr(marker), _copy_format(item, match, other)
    order = sorted(formatted, key=lambda item: text.index(formatted[item][0]))
    texts = {item: formatted[item][1] for item in order}
    text = _remove_anchors(text, template, single_characters=True)
    text = html.unescape(text) if options.markup == "html" else text
    if options.protect and _SYNTAX.search(text):
        return None
    text = normalize_line(text.translate(markers))
    tokens = [t for t in tokenizer.encode_targets([text])[0] if t != tokenizer.unknown_id]
    decoded = tokenizer.decode(tokens)
    words = zip(_WORD.findall(text), _WORD.findall(decoded), strict=False)
    spellings = {actual.lower(): word for word, actual in words if word != actual}
    if restore_spellings(decoded, spellings) != text or not 0 < len(tokens) < builder.max_length:
        return None
    # A number, a name or a keyword that only the old source has was copied from it.
    copies = _WORD.findall(f"{old.text} {source}") if old else re.findall(r"\d+", text)
    stale = {w for w in copies if not w.islower()} - {*_WORD.findall(f"{new.text} {new.source}")}
    source_tokens = tokenizer.encode_line(source)[: builder.max_length] if old else None
    segment = _add_restorations(new, texts, spellings)
    return ConvertedDraft(segment, tokens, source_tokens, _find_tokens(tokens, stale, tokenizer))


def replace_quotes(segment: Segment, quotes: tuple[str, str]) -> Segment:
    """Encloses in `quotes` each placeholder that has straight double quotation marks."""
    texts = {
        item: item.text[1:-1].join(quotes) if QUOTED.fullmatch(item.text) else item.text
        for item in _list_items(segment)
    }
    return _add_restorations(segment, texts, {})


def _list_items(segment: Segment) -> list[Required]:
    """The placeholders and numbers."""
    return [item for item in segment.required if not item.is_term and item.expected != "&"]


def _pair_items(old: Segment, new: Segment) -> dict[Required, Required]:
    """Maps items of `old` to those of `new`: by their context, by their text, then by order."""
    (old_words, old_items), (new_words, new_items) = _split_source(old), _split_source(new)
    pairs = {}
    for a, b, size in SequenceMatcher(None, old_words, new_words, False).get_matching_blocks():
        for n in range(size):
            if a + n in old_items and b + n in new_items:
                pairs[old_items.pop(a + n)] = new_items.pop(b + n)
    for get_key in (lambda item: item.text), (lambda item: item.span_index is None):
        for item in [item for item in old_items.values() if item not in pairs]:
            if indices := [n for n, other in new_items.items() if get_key(other) == get_key(item)]:
                pairs[item] = new_items.pop(indices[0])
    return pairs


def _split_source(segment: Segment) -> tuple[list[str], dict[int, Required]]:
    """Returns the words, and the items by their index among them."""
    words, items, offset = list[str](), dict[int, Required](), 0
    for item in _list_items(segment):
        words += segment.source[offset : item.start].split()
        items[len(words)], offset = item, item.end
        words.append(item.text)
    return words + segment.source[offset:].split(), items


def _find_item(item: Required, text: str) -> re.Match[str] | None:
    """For a placeholder, the groups are its opening and its closing quotation mark, if any."""
    if item.span_index is None:
        digits = re.sub(r"\D", r"\\D?", item.text)
        return re.search(rf"(?<!\d)(?<!\d[.,]){digits}(?![.,]?\d)", text)
    core = item.text.strip(_QUOTES) or item.text
    start, end = r"(?<!\w)" * core[0].isalnum(), r"(?!\w)" * core[-1].isalnum()
    pattern = start + re.escape(core) + end
    if core != item.text:  # Otherwise the model reads and writes the quotation marks.
        pattern = rf"([{_QUOTES}])?{pattern}(?(1)([{_QUOTES}]))"
    return re.search(pattern, text, re.ASCII)


def _remove_anchors(text: str, source: Segment, single_characters: bool) -> str:
    """A tag may contain the text of an item, and an item may contain a symbol."""
    for anchor in source.anchors:
        span = source.span_texts[anchor.span_index]
        if span.strip() and (len(span) == 1) == single_characters:
            text = text.replace(span, " " * (anchor.side == AS_SPACE), 1)
    return text


def _find_tokens(tokens: list[int], words: set[str], tokenizer: Tokenizer) -> set[int]:
    """Returns the indices of the tokens that spell one of `words`."""
    spans = [
        match.span() for match in _WORD.finditer(tokenizer.decode(tokens)) if match[0] in words
    ]
    ends = [len(tokenizer.decode(tokens[: n + 1])) for n in range(len(tokens) if spans else 0)]
    return {index for index, end in enumerate(ends) if any(a < end <= b for a, b in spans)}


def _copy_format(old: Required, match: re.Match[str], new: Required) -> str:
    """Returns the text of `new`, with the separators or quotes that `old` has in `match`."""
    if old.span_index is None and new.span_index is None and not new.is_localized:
        separators = [re.findall(r"\D", number) for number in (new.text, match[0])]
        is_comparable = separators[0] == re.findall(r"\D", old.text) and len(separators[1]) == len(
            separators[0]
        )
        return (
            new.text.translate(str.maketrans(*map("".join, separators)))
            if is_comparable
            else new.text
        )
    core = new.text.strip(_QUOTES)
    has_same_quotes = old.text.replace(old.text.strip(_QUOTES), core) == new.text
    return core.join(match.groups("")) if has_same_quotes and match.groups() else new.text


def _add_restorations(
    segment: Segment, texts: dict[Required, str], spellings: dict[str, str]
) -> Segment:
    """`texts` are in the draft's order, which decides between items that share a substitute."""
    span_texts = {item.span_index: text for item, text in texts.items()}
    unmatched = [item for item in segment.required if item not in texts]
    return replace(
        segment,
        span_texts=[span_texts.get(index, text) for index, text in enumerate(segment.span_texts)],
        required=[item._replace(text=text) for item, text in texts.items()] + unmatched,
        spellings=spellings | (segment.spellings or {}),
        template=segment.template or (segment.source if spellings else ""),
    )
