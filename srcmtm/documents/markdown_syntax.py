"""The syntax that site generators add to Markdown, which a CommonMark parser would misread.

`mask_syntax` replaces it with filler bytes, so offsets in the result are valid in the original.
"""

import re

TEMPLATE = "\x7f"
"""Replaces code in a sentence or in a link's address. The parser reads it as a word."""
COMMAND = "\x1a"
"""Replaces syntax that is no part of a sentence. Other text on its line is a title."""
ATTRIBUTE_LIST = r"\{(?::| *[.#][a-zA-Z]| *[\w-]+=)[^{}\n`]{0,500}\}"

_BLOCK_NAME = "(?:highlight|codeblock|code|comment|mermaid|math|katex|chart|goat)"
_BLOCK_TAG = r"\{(?:\{[<%]|%-?) *"
_LINE_START = r"^[ \t>]*+"
_NOT_END = r"(?!\n[ \t]*\n|\{[{%]|<%)[^`]"
_SYNTAX = re.compile(
    "|".join(
        [
            # A shortcode around code.
            rf"{_LINE_START}(?P<code>{_BLOCK_TAG}(?P<name>{_BLOCK_NAME})\s"
            rf"(?s:(?!{_BLOCK_TAG}(?P=name)\s).)*?"
            rf"{_BLOCK_TAG}(?:/ *|end)(?P=name)\b[^{{}}\n]*\}}+)",
            r"""^(?P<module>(?:import (?:['"]|(?:[\w* ,]|\{[\w\s,]*\})+? from ['"])"""
            r"|export (?:(?:const|let|var) \w+ *=|default \w+[;(\n]|function \w+ *\(|\{))"
            r".*(?:\n(?![ \t]*(?:```|~~~)).+)*)",
            rf'{_LINE_START}(?P<box>(?:!!!|\?\?\?\+?) \w[\w -]*+"?)(?:.*(?P<box_end>" *$))?',
            rf'{_LINE_START}(?P<tab>===[!+]{{0,2}} ".*)',
            rf"{_LINE_START}(?P<definition>:)(?=[ \t]+\S)",
            rf"{_LINE_START}(?P<fence>(?::::+|///+) ?[\w.-]*+(?:\[| \|)?)"
            r"[^\n\]{]*+(?P<fence_end>(?:\]|\{(?![{%])).*)?",
            rf"{_LINE_START}(?P<line>\[TOC\] *$|-+8<-+ .*|\[![\w-]+\](?![(\[])[+-]?)",
            rf"(?<!\S)(?P<attributes>{ATTRIBUTE_LIST}) *$",
            rf"(?P<template>\{{\{{\{{?(?:{_NOT_END})*?\}}\}}\}}?|\{{%(?:{_NOT_END})*?%\}}"
            rf"|<%(?:{_NOT_END})*?%>|\{{/\*[^`\n]{{0,500}}?\*/\}}|(?<=[)\]`*_]){ATTRIBUTE_LIST}"
            r"|(?<!\\)\\\([^`\n]{1,500}?\\\)|(?<!\\)\\\[(?=[^\]]{0,500}?[\\^=].[^\]])[^`]{1,500}?\\\])",
        ]
    ).encode(),
    re.M,
)
_PRICE = re.compile(r"\\.|\$[^\s$][^$]{0,500}+(?<!\s)\$(?!\d)|(\$)(?=[^\s$][^$]{0,500}+\$\d)")


def mask_syntax(text: str) -> str:
    return _SYNTAX.sub(_mask_match, replace_price_signs(text, "%").encode()).decode()


def replace_price_signs(text: str, replacement: str) -> str:
    """As in pandoc, a `$` before a digit ends no formula, so `$5 or US$10` is prose."""
    return _PRICE.sub(lambda match: replacement if match[1] else match[0], text)


def _mask_match(match: re.Match[bytes]) -> bytes:
    masked = bytearray(match[0])
    for name, value in match.groupdict().items():
        if value and name != "name":
            filler = (TEMPLATE if name == "template" else COMMAND).encode() * len(value)
            if name in ("box", "tab"):  # Their indented body parses as that of a list item.
                filler = b"-   " + filler[4:]
            start = match.start(name) - match.start()
            masked[start : start + len(value)] = b"-" if name == "definition" else filler
    return bytes(masked)
