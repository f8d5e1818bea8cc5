"""The fast path for plain sentences, which need no protection, splitting or restoration."""

import re
from collections.abc import Sequence

from srcmtm.markup.segment import SegmentBuilder
from srcmtm.text.sentences import split_sentences

_LETTER = r"[^\W\d_²³¹¼-¾\u2070-\u2bff\u3190-\u33ff]"
_CLOSING = r"""[)"”’“'.,;:!?。]"""
_PLAIN = re.compile(
    rf"""(?! \(?\w\) | \(?[\d.]++[ )] | (?:im|ex)port[ ] ) (?= .*?{_LETTER}{{2}} )
    (?: [a-zA-Z ]++ | ,(?<=\w,)[ ] | {_LETTER}++ | ['’，、-](?<={_LETTER}.)(?={_LETTER})
    | (?<=\w) (?: [)"”’“',]++(?![^ ]) | [.!?]\Z | (?P<stop>{_CLOSING}++)(?![^ ]) )
    | (?<![^ ]) [("“‘„']++(?=\w) | (?<=\S[ ])[-–—](?=[ ]\S)
    | (?<![^ ("“‘„])[0-9]++(?:[.,:][0-9][0-9]?)?+(?![\w-]|[ ]\d) )*+ (?<![ :])""",
    re.VERBOSE,
)
"""It consumes many words in a step, and checks each other character against its neighbours."""
_EXCLUDED = (
    "  ",
    "..",
    ":)",
    ";)",
    "yy",
    "YY",
    "MM",
    "EEE",
    "LLL",
    "ddd",
    "-dd",
    "-DD",
    "-mm",
    "-ss",
)
"""Parts of date patterns, ellipses and emoticons, which `_PLAIN` accepts."""
_VERIFIED = re.compile(r"[\d#-&*<>@\[-`{-~§](?:[.,:'’]?\d)*")
"""A number, or a character of syntax. It starts with one set, which the search skips to quickly."""


def is_plain_line(line: str, builder: SegmentBuilder) -> bool:
    """True only if `line` is one segment whose source is `line`, unless it has too many tokens."""
    return bool(
        line[:1] != " "
        and not builder.tokenizer.reads_subwords
        and (match := _PLAIN.fullmatch(line))
        and not any(map(line.__contains__, _EXCLUDED))
        and builder.reads_verbatim(line)
        and not (match["stop"] and split_sentences(line, builder.metadata.source_language)[1:])
    )


def has_syntax_or_digits(output: str) -> bool:
    return bool(_VERIFIED.search(output))


def find_unverified_outputs(sources: Sequence[str], outputs: Sequence[str]) -> list[int]:
    """Returns the indices of the plain `sources` whose output needs `Restorer`."""
    pairs = zip(map(_VERIFIED.findall, sources), map(_VERIFIED.findall, outputs), strict=True)
    return [index for index, (expected, actual) in enumerate(pairs) if expected != actual]
