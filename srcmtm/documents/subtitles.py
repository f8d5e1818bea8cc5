"""SRT and WebVTT. webvtt-py parses them, and only the text of the cues is rewritten."""

import html
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any

import webvtt

from srcmtm.common.errors import SrcmtmError
from srcmtm.documents.document import LETTER, Document, Languages, TextEditor, TextUnit
from srcmtm.documents.inline import split_at_tags
from srcmtm.markup.words import UNSPACED_SCRIPTS
from srcmtm.text.encoding import decode_document
from srcmtm.text.lines import normalize_nfc

_MAX_GAP_MILLISECONDS, _MAX_SENTENCE_LINES = 3000, 12
_TIMING = re.compile(r"^(?=[ \t]*+[\d-].*-->)(?=.*\d:\d).*\n?", re.M)
_NEXT_CUE = {"srt": re.compile(r"^[ \t]*+\d++\s*+\Z", re.M), "vtt": re.compile("^\n", re.M)}
_LANGUAGE_HEADER = re.compile(r"\AWEBVTT.*\n(?:.+\n)*?Language: *(\S+)")
_TAG = r"</?[a-zA-Z][^<>\n]*+>|<[\d:.]{9,}+>|\{\\[^{}\n]*+\}"
_SPEAKER = r"[-–—]|>>|&gt;&gt;|[A-Z][A-Z .]{1,20}: |<v[ .][^<>]*+>"
_PREFIX = re.compile(rf"(?:[\s♪♫]|{_SPEAKER}|\{{\\[^{{}}]*+\}})*+")
_WRAPPED = re.compile(rf"((?:[\s♪♫]|{_SPEAKER}|{_TAG})*+)([^<{{♪♫]*+)(?:[\s♪♫]|{_TAG})*+")
_SENTENCE_END = re.compile(rf"[.!?…。！？؟।♪♫\])](?:[\s\"'”’»]|{_TAG})*+$")
_ATOM = re.compile(rf"(?:<\d+>)*+(?:[{UNSPACED_SCRIPTS}]|&\w+;|\S)(?:</\d+>)*+\s*")


@dataclass(slots=True)
class _Line:
    """`text` is at `start:end` in the file. It excludes a speaker and the outer tags."""

    cue: Any
    start: int
    end: int
    text: str
    starts_sentence: bool
    ends_sentence: bool


def _parse_subtitles(file_format: str, document: str | bytes, languages: Languages) -> Document:
    editor = TextEditor(text := decode_document(document).replace("\r", "\n"))
    cues, timings = _parse_cues(text, file_format), list(_TIMING.finditer(text))
    if len(cues) != len(timings):
        raise SrcmtmError(f"not valid {file_format}: {len(timings)} timings, but {len(cues)} cues")
    if (header := _LANGUAGE_HEADER.match(text)) and languages.target:
        editor.replace(*header.span(1), languages.target)
    lines, limits = list[_Line](), [*(timing.start() for timing in timings), len(text)]
    for cue, timing, limit in zip(cues, timings, limits[1:], strict=True):
        next_cue = _NEXT_CUE[file_format].search(text, timing.end(), limit)
        matches = re.compile(r".+").finditer(
            text, timing.end(), next_cue.start() if next_cue else limit
        )
        lines += (_read_line(cue, match) for match in matches if match[0].strip())
    units = [
        _create_unit(editor, sentence, is_escaped=file_format == "vtt")
        for sentence in _group_sentences(lines)
        if any(LETTER.search(line.text) for line in sentence)
    ]
    return Document(units, "html", editor.serialize, partial(_read_structure, file_format))


parse_srt, parse_vtt = partial(_parse_subtitles, "srt"), partial(_parse_subtitles, "vtt")


def _parse_cues(text: str, file_format: str) -> list[Any]:
    try:
        subtitles = webvtt.from_string(text, format=file_format)
    except webvtt.WebVTTError as error:
        raise SrcmtmError(f"not valid {file_format}: {error}") from None
    if subtitles.parse_issues:
        raise SrcmtmError(f"not valid {file_format}: {subtitles.parse_issues[0]}")
    return subtitles.captions


def _read_structure(file_format: str, text: str) -> Iterator[str]:
    return (f"the cue at {cue.start}" for cue in _parse_cues(text, file_format) if cue.lines)


def _read_line(cue: Any, match: re.Match[str]) -> _Line:
    line = match[0].rstrip()
    if wrapped := _WRAPPED.fullmatch(line):
        prefix, text = wrapped[1], wrapped[2].rstrip()
    else:
        prefix = _PREFIX.match(line)[0]  # type: ignore[index]
        text = line[len(prefix) :]
    start = match.start() + len(prefix)
    starts = bool(re.search(_SPEAKER + "|[♪♫]", prefix)) or text[:1] in "[("
    return _Line(
        cue,
        start,
        start + len(text),
        text,
        starts,
        not text or bool(_SENTENCE_END.search(line[-200:])),
    )


def _group_sentences(lines: list[_Line]) -> Iterator[list[_Line]]:
    # Without punctuation, as in lyrics, only a capital letter shows where a sentence starts.
    is_punctuated = 5 * sum(line.ends_sentence for line in lines) >= len(lines)
    sentence = lines[:1]
    for previous, line in pairwise(lines):
        is_continued = bool(previous.text) and not line.starts_sentence
        if not line.text[:1].islower():
            is_continued &= not previous.ends_sentence and (
                is_punctuated or line.cue is previous.cue
            )
        if line.cue is not previous.cue:
            gap = line.cue.start_in_milliseconds - previous.cue.end_in_milliseconds
            has_timestamps = re.search(r"<\d+:", previous.text + line.text)  # They fit one cue.
            is_continued &= abs(gap) <= _MAX_GAP_MILLISECONDS and not has_timestamps
        if not is_continued or len(sentence) == _MAX_SENTENCE_LINES:
            yield sentence
            sentence = []
        sentence.append(line)
    yield sentence


def _create_unit(editor: TextEditor, lines: list[_Line], is_escaped: bool) -> TextUnit:
    chunks = re.split(f"({_TAG})", " ".join(line.text for line in lines))
    chunks[1::2], tags = _number_tags(chunks[1::2])
    chunks[::2] = [
        html.escape(html.unescape(text) if is_escaped else text, quote=False)
        for text in chunks[::2]
    ]
    source = "".join(chunks)

    def set_translation(translation: str) -> None:
        split_at_tags(translation, source, tags)
        if translation == source:
            return
        cues = [list(group) for _, group in groupby(lines, lambda line: id(line.cue))]
        texts = _split_by_weights(
            translation, [sum(len(normalize_nfc(line.text)) for line in cue) for cue in cues]
        )
        texts += texts[-1:] * (len(cues) - len(texts))  # Too few words: the last stays on screen.
        for cue, text in zip(cues, _balance_tags(texts), strict=True):
            rows = _split_by_weights(text, [len(normalize_nfc(line.text)) for line in cue])
            for line, row in zip(cue, rows, strict=False):
                pieces = re.split(r"(</?\d+>)", row)
                pieces[1::2] = map(tags.__getitem__, pieces[1::2])
                pieces[::2] = map(str if is_escaped else html.unescape, pieces[::2])
                editor.replace(line.start, line.end, "".join(pieces))
            for previous, line in pairwise(
                cue[len(rows) - 1 :]
            ):  # An empty line would end the cue.
                between = editor.text[previous.end : line.start].replace("\n", "")
                editor.replace(previous.end, line.end, between)

    return TextUnit(editor.get_line_number(lines[0].start), source, set_translation)


def _number_tags(tags: list[str]) -> tuple[list[str], dict[str, str]]:
    """Returns each tag's numbered form, and the mapping back. An unpaired tag is an empty pair."""
    numbered, originals, stack = list[str](), dict[str, str](), list[tuple[str, int]]()
    for index, tag in enumerate(tags):
        name = re.split(r"[\s.>]", tag.lower())[0]
        if stack and name == stack[-1][0].replace("<", "</"):
            opening_index = stack.pop()[1]
            numbered[opening_index] = f"<{opening_index}>"
            numbered.append(f"</{opening_index}>")
            originals[numbered[-1]] = tag
        else:
            stack += [(name, index)] * (tag[0] == "<" and tag[1].isalpha())
            numbered.append(f"<{index}></{index}>")
            originals |= {f"<{index}>": tag, f"</{index}>": ""}
    return numbered, originals


def _split_by_weights(text: str, weights: Sequence[int]) -> list[str]:
    """Returns one piece per weight, in proportion to it, or fewer if `text` has too few words."""
    matches = _ATOM.finditer(text := " ".join(text.split()))
    cuts = [
        first.end()
        for first, second in pairwise(matches)
        if first[0][-1] == " "
        or re.fullmatch(f"[^a-zA-Z]*[{UNSPACED_SCRIPTS}]", first[0] + second[0])
    ]
    offsets, low, count = [0], 0, min(len(weights) - 1, len(cuts))
    for index, weight in enumerate(accumulate(weights[:count])):
        ideal, high = len(text) * weight / sum(weights), len(cuts) - count + index + 1
        nearest = bisect_left(cuts, ideal, low, high)
        low = 1 + min(
            range(max(low, nearest - 2), min(high, nearest + 2)),
            key=lambda n: (
                abs(cuts[n] - ideal) - 6 * (text[: cuts[n]].rstrip()[-1] in ",;:.!?、。，")
            ),
        )
        offsets.append(cuts[low - 1])
    return [text[start:end].strip() for start, end in pairwise([*offsets, len(text)])]


def _balance_tags(texts: list[str]) -> Iterator[str]:
    """Closes each open tag at the end of its cue, and opens it again in the next."""
    stack: list[str] = []
    for text in texts:
        opening = "".join(f"<{tag_id}>" for tag_id in stack)
        for slash, tag_id in re.findall(r"<(/?)(\d+)>", text):
            stack = [other for other in stack if other != tag_id] + [tag_id] * (not slash)
        yield opening + text + "".join(f"</{tag_id}>" for tag_id in reversed(stack))
