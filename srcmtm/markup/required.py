"""Ensuring that a translation has each placeholder, number and glossary term of its source once.

1. Search the model's text for each required item.
2. A missing number replaces digits that the source does not have.
3. Any other missing item replaces its aligned words, or else is inserted.
4. Directives, tags and numbers that the model invented are removed.
"""

import re
from collections.abc import Container, Iterator, Sequence

from srcmtm.markup.numbers import NUMBER
from srcmtm.markup.options import TextOptions
from srcmtm.markup.output import Fragment, OutputBuffer
from srcmtm.markup.plain import has_syntax_or_digits
from srcmtm.markup.segment import AFTER, BEFORE, Required, Segment
from srcmtm.markup.soft_alignment import Bounds, find_best_boundary, find_best_run
from srcmtm.markup.words import is_whole_words

_GROUPED_NUMBER = re.compile(rf"{NUMBER.pattern}(?: \d{{3}}(?!\d)(?:[.,]\d+)?)*")
_THOUSANDS_SEPARATOR = re.compile(r"\D(?=\d{3}(?!\d))")
_ORDINAL_SUFFIX = re.compile(r"(?:st|nd|rd|th|re|[eè][a-z]{0,2}|[oaºª])\b")
_AFTERNOON = re.compile(r"(?P<hour>\d\d?)(?:[:.](?P<minutes>\d\d))? ?p\.? ?m\b", re.IGNORECASE)
_INVENTED_SYNTAX = r"%\d*\$?[a-zA-Z]{1,2}\b|\{\\?\w*\}|\\[nrt]\b", r"[][{}*`]"
_INVENTED_TAGS = r"</?\w+/?>", "[<>]"
MAX_SPELLED_NUMBER = 20
_MIN_SHARE, _MIN_NUMBER_SHARE = 0.1, 0.5
"""A word with a lower share translates other source words, so it is not replaced."""
_MIN_SPELLED_LIKELIHOOD = 0.08
_MIN_COMPONENT_LENGTH = 3


def restore_required(output: OutputBuffer, user_texts: Sequence[str], options: TextOptions) -> None:
    """Fills `output.fragments`. Occurrences of `user_texts` are not modified."""
    fixed, missing, numbers = list[Fragment](), list[Required](), list[Required]()
    for text in user_texts:
        fixed += [*_find_occurrences(output.text, text, fixed)][:1]
    for item in output.segment.required:
        if _is_number(item):
            numbers.append(item)
        elif fragment := _find_aligned_occurrence(output, item, fixed):
            fixed.append(fragment.assign(item, fragment.text if item.is_term else item.text))
        else:
            missing.append(item)
    if numbers:
        missing += _match_numbers(output, numbers, fixed)
    if options.protect:
        _remove_invented(output, fixed, keeps_tags=options.markup == "html")
    digits = [item for item in numbers if item.text != item.expected and item.end - item.start == 1]
    output.split_text(fixed, into_words=bool(missing or digits or output.segment.anchors))
    for item in missing:
        if item.text:
            _replace_or_insert(output, item)
    for item in digits:
        _remove_spelled_duplicate(output, item)


def find_missing_numbers(output: OutputBuffer) -> list[str]:
    present = {fragment.required for fragment in output.fragments}
    missing = (item for item in output.segment.required if item not in present)
    return [
        item.text
        for item in missing
        if not (
            item.is_term or item.span_index is not None or _can_be_spelled(item, output.segment)
        )
    ]


def _remove_invented(output: OutputBuffer, fixed: list[Fragment], keeps_tags: bool) -> None:
    """Adds empty fragments to `fixed`. `keeps_tags` is for a text that will be escaped."""
    if not has_syntax_or_digits(output.text):
        return
    for pattern in (*_INVENTED_SYNTAX, *(() if keeps_tags else _INVENTED_TAGS), NUMBER):
        for match in re.finditer(pattern, output.text):
            if not (_has_overlap(*match.span(), fixed) or _translates_words(output, match[0])):
                fixed.append(Fragment("", "", *match.span(), is_fixed=True))


def _translates_words(output: OutputBuffer, text: str) -> bool:
    """Whether `text` is a number that the source may spell out, or that is in its own text."""
    if not text[0].isdecimal():
        return False
    if normalize_number(text) in map(normalize_number, NUMBER.findall(output.segment.source)):
        return True
    is_small = text.isdecimal() and len(text) <= 2 and int(text) <= MAX_SPELLED_NUMBER
    return is_small or output.has_number_word


def _is_number(item: Required) -> bool:
    return not item.is_term and item.expected != "&"


def _has_overlap(start: int, end: int, fixed: list[Fragment]) -> bool:
    return any(start < fragment.end and fragment.start < end for fragment in fixed)


def _find_occurrences(text: str, expected: str, fixed: list[Fragment]) -> Iterator[Fragment]:
    capitalized, start = _capitalize_term(expected), -1
    starts = [0] * (capitalized != expected and text.startswith(capitalized))
    while (start := text.find(expected, start + 1)) >= 0:
        starts.append(start)
    for start in starts:
        end = min(start + len(expected), len(text))
        if is_whole_words(text, start, end) and not _has_overlap(start, end, fixed):
            yield Fragment("", text[start:end], start, end, is_fixed=True)


def _capitalize_term(term: str) -> str:
    """For the start of a sentence. `iPhone` is not changed."""
    return term[0].title() + term[1:] if term.partition(" ")[0].islower() else term


def _find_aligned_occurrence(
    output: OutputBuffer, item: Required, fixed: list[Fragment]
) -> Fragment | None:
    """Without term marks, the model may have written the term for another source word."""
    matches = list(_find_occurrences(output.text, item.expected, fixed))
    has_marks = output.segment.has_term_marks
    if not matches or (has_marks and len(matches) == 1):
        return matches[0] if matches else None
    bounds = [(match.start, match.end) for match in matches]
    best = max(shares := output.alignment.compute_shares(item.start, item.end, bounds))
    return matches[shares.index(best)] if has_marks or best >= _MIN_SHARE / 3 else None


def _match_numbers(
    output: OutputBuffer, numbers: list[Required], fixed: list[Fragment]
) -> list[Required]:
    """Extends `fixed`, with empty fragments for corrupted digits. Returns the missing numbers."""
    pending: dict[str, list[Required]] = {}
    for item in reversed(numbers):
        pending.setdefault(normalize_number(item.expected), []).append(item)
    text, unmatched, adjacent_offsets = output.text, [], set[int]()
    for start, end in _find_numbers(text, pending):
        if _has_overlap(start, end, fixed):
            continue
        fragment = Fragment("", "", start, end, is_fixed=True)
        if items := pending.get(normalize_number(text[start:end])):
            item = items.pop()
            is_substitute = item.text != item.expected or item.is_localized
            fixed.append(fragment.assign(item, item.text if is_substitute else text[start:end]))
            adjacent_offsets |= {start - 1, end + 1}
        else:
            unmatched.append(fragment)
    missing = sorted([*items for items in pending.values()], key=lambda item: item.start)
    for fragment in unmatched:
        digits = text[fragment.start : fragment.end]
        is_adjacent = not adjacent_offsets.isdisjoint((fragment.start, fragment.end))
        if missing and not is_adjacent:
            item = missing.pop(0)
            is_converted = _is_24_hour_time(digits, item, output.segment.source)
            fixed.append(fragment.assign(item, digits if is_converted else item.text))
        elif is_adjacent or any(digits in item.expected for item in numbers):
            fixed.append(fragment)
        else:
            continue  # For example, `20` as the translation of `twenty`.
        adjacent_offsets |= {fragment.start - 1, fragment.end + 1}
    return missing


def _is_24_hour_time(digits: str, item: Required, source: str) -> bool:
    """`15:00` for `3:00 p.m.`, where restoring the source's digits would change the time."""
    if item.text != item.expected or not (time := _AFTERNOON.match(source, item.start)):
        return False
    hour, _, minutes = normalize_number(digits).partition(".")
    return (hour, minutes or "00") == (str(int(time["hour"]) + 12), time["minutes"] or "00")


def _find_numbers(text: str, expected: Container[str]) -> Iterator[Bounds]:
    """`10 000` is one number if `expected` has it, and otherwise two."""
    for match in _GROUPED_NUMBER.finditer(text):
        if " " in match[0] and normalize_number(match[0]) not in expected:
            yield from (group.span() for group in NUMBER.finditer(text, *match.span()))
        else:
            yield match.span()


def normalize_number(number: str) -> str:
    """The result does not depend on the language's digits and separators."""
    if number.isascii() and number.isdigit():
        return number
    ungrouped = _THOUSANDS_SEPARATOR.sub("", number)
    return "".join(str(int(character)) if character.isdecimal() else "." for character in ungrouped)


def _replace_or_insert(output: OutputBuffer, item: Required) -> None:
    run = _find_spelled_number(output, item) if _is_number(item) else range(0)
    segment = output.segment
    if _can_be_spelled(item, segment) and (run or _ORDINAL_SUFFIX.match(segment.source, item.end)):
        return  # The lexicon rarely has the word for an ordinal, such as `3rd`.
    if not run:
        shares = output.compute_shares(item.start, item.end)
        run = find_best_run(shares, output.find_replaceable_words())
        min_share = _MIN_NUMBER_SHARE if _is_number(item) else _MIN_SHARE
        if not any(shares[index] >= min_share for index in run):
            _insert_item(output, item)
            return
    first, last, text = output.fragments[run[0]], output.fragments[run[-1]], item.text
    if item.is_term:
        text = _complete_compound(output, item, first.text, last.text)
        if run[0] == 0 and first.text[0].isupper():
            text = _capitalize_term(text)
    replacement = Fragment(first.space, "", first.start, last.end).assign(item, text)
    output.fragments[run.start : run.stop] = [replacement]


def _find_spelled_number(output: OutputBuffer, number: Required) -> range:
    indices = output.find_replaceable_words()
    bounds = [(output.fragments[index].start, output.fragments[index].end) for index in indices]
    likelihoods = output.alignment.compute_likelihoods(number.start, number.end, bounds)
    if max(likelihoods, default=0) < _MIN_SPELLED_LIKELIHOOD:
        return range(0)
    index = indices[likelihoods.index(max(likelihoods))]
    return range(index, index + 1)


def _remove_spelled_duplicate(output: OutputBuffer, substitute: Required) -> None:
    """The model may write both `vier` and `4`. The word stays if the source has `four` too."""
    context = (0, substitute.start), (substitute.end, len(output.segment.source))
    for word in (output.fragments[index] for index in _find_spelled_number(output, substitute)):
        bounds, compute = [(word.start, word.end)], output.alignment.compute_likelihoods
        if all(compute(a, b, bounds)[0] < _MIN_SPELLED_LIKELIHOOD for a, b in context if a < b):
            word.text, word.is_fixed = "", True


def _can_be_spelled(item: Required, segment: Segment) -> bool:
    """Next to a symbol, a word could be syntax: `<three`, `$five`."""
    text, edges = item.text, ((item.start, BEFORE), (item.end, AFTER))
    if any((anchor.offset, anchor.side) in edges for anchor in segment.anchors):
        return False
    is_literal = not item.is_term and item.span_index is None and text == item.expected
    return is_literal and text.isdecimal() and len(text) <= 2 and int(text) <= MAX_SPELLED_NUMBER


def _insert_item(output: OutputBuffer, item: Required) -> None:
    fragments, separator, count = output.fragments, output.word_separator, len(output.fragments)
    boundaries = [n for n in range(count) if fragments[n].space or not n or not separator]
    end = count - (count > 1 and not fragments[-1].text[-1:].isalnum())
    if not item.start:
        index = 0
    elif not any(map(str.isalnum, output.segment.source[item.end :])):
        index = end
    else:
        index = find_best_boundary(output.compute_shares(0, item.start), [*boundaries, end])
    if count > 1:  # A partial translation may have to start or end the output.
        index = min(max(index, fragments[0].is_user_text), count - fragments[-1].is_user_text)
    if not index and fragments:
        fragments[0].space = separator
    offset = fragments[index - 1].end if index else 0
    fragments.insert(index, Fragment(separator, "", offset, offset).assign(item, item.text))


def _complete_compound(output: OutputBuffer, term: Required, first: str, last: str) -> str:
    """For the term `player`, keeps the component `Tennis` of the replaced word `Tennisspieler`."""
    minimum, prefix, suffix = _MIN_COMPONENT_LENGTH, "", ""
    if max(len(first), len(last)) <= 2 * minimum:
        return term.text
    for word in output.alignment.translate_context(term.start, term.end):
        if len(word) > minimum and word.isalpha():
            if first.lower().startswith(word.lower()) and len(first) - len(word) >= minimum:
                prefix = max(prefix, first[: len(word)], key=len)
            elif last.lower().endswith(word.lower()) and len(last) - len(word) >= minimum:
                suffix = max(suffix, word, key=len)
    return "-".join(filter(None, [prefix, term.text, "" if prefix else suffix]))
