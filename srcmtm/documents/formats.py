"""Choosing a document's format, and translating it. Each adapter is imported on first use."""

import importlib
import re
from pathlib import PurePath
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.lines import COMPRESSION_SUFFIXES
lazy from srcmtm.documents.document import Document, Languages
lazy from srcmtm.translation.translator import Translator

MAX_DOCUMENT_SIZE = 32 << 20
"""In bytes, or in characters for a string."""
FORMAT_BY_SUFFIX = {
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    **dict.fromkeys([".md", ".markdown"], "markdown"),
    **dict.fromkeys([".po", ".pot"], "po"),
    **dict.fromkeys([".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"], "xliff"),
    **{f".{name}": name for name in ("json", "arb", "srt", "vtt")},
}
FORMATS = tuple(dict.fromkeys(FORMAT_BY_SUFFIX.values()))
_ADAPTER_BY_FORMAT = {"arb": "json", "srt": "subtitles", "vtt": "subtitles"}

_TOOLKIT = "convert it to PO with {} (pip install translate-toolkit)".format
_OKAPI = "convert it to XLIFF with Okapi's `tikal -x`"
_ADVICE_BY_SUFFIXES = {
    "xml": f"{_OKAPI}, or for Android strings {_TOOLKIT('android2po')}",
    "docx xlsx pptx idml dita svg tmx stringsdict": _OKAPI,
    "odt ods odp": _TOOLKIT("odf2po"),
    "yaml yml": _TOOLKIT("yaml2po"),
    "properties": _TOOLKIT("prop2po"),
    "strings": _TOOLKIT("prop2po --personality=strings-utf8"),
    "resx resw": _TOOLKIT("resx2po"),
    "ftl": _TOOLKIT("fluent2po"),
    "adoc asciidoc": _TOOLKIT("asciidoc2po"),
    **{name: _TOOLKIT(f"{name}2po") for name in ("ini", "toml", "php", "dtd")},
    "xcstrings": "export it as XLIFF with `xcodebuild -exportLocalizations`",
    "mo": "convert it to PO with msgunfmt",
    "csv tsv": "save the column to translate as a text file",
    "rst tex latex rtf epub org ipynb": "convert it to Markdown with pandoc",
    "pdf doc xls ppt": "save it as HTML or as a text file",
    "ass ssa sbv ttml dfxp": "convert it to SRT, as `ffmpeg -i FILE out.srt` does",
    "jsonl ndjson": "give --format jsonl for a file of requests",
    "jsonc json5 js mjs jsx tsx vue": "save its messages as JSON",
    "mdx rmd qmd": "give --input-format markdown, and check the code in the result",
}
_SIGNATURES = {
    "html": r"(?is:\A(?:\s|<\?.*?>|<!--.*?-->)*+<(?:!doctype html|html|head|body)[\s>])"
    r"|^\s*+<(?:script|style)\b[^<>\n]*+>\s*?$",
    "xliff": r"(?s:\A(?:\s|<[?!].*?>)*+<xliff\b)",
    "xml": r"\A\s*+<(?:\?xml|!DOCTYPE|resources|tmx|svg)\s?.*>",
    "vtt": r"\AWEBVTT\b",
    "srt": r"\A\s*+\d++\s++\d+:\d+:\d+[,.]\d+ *-->",
    "po": r'^msgid[ \t]*".*\n(?:\s*+(?:"|msgid_plural).*\n)*+\s*+msgstr',
    "json": r'\A\s*+(?:\[\s*+)?\{\s*+"[^"\n]*+"\s*+:|\A\s*+\[\s*+"[^"\n]*+"\s*+[,\]]\s*?(?:$|")',
    "markdown": r"\A(?:---|\+\+\+)\s++[\w-]+ ?[:=]|\A#{1,3} \w.*\n\r?\n|^```\w*\r?$",
    "yaml": r"\A(?:---\s*\n)?[\w-]+:\r?\n +[\w-]+:\s",
    "tex": r"^\\documentclass\b",
    "rtf": r"\A\{\\rtf",
    "ass": r"\A\[Script Info\]",
}
_SIGNATURE_LENGTH = 4096


def get_format(name: str | PurePath) -> str | None:
    """Returns the format for a file's suffix, which a compression suffix may follow."""
    return FORMAT_BY_SUFFIX.get(get_suffix(name))


def check_text_name(name: str | PurePath) -> None:
    """Rejects a file whose suffix names a structured format that has no adapter."""
    _reject_unsupported(get_suffix(name)[1:], f"{name} is")


def check_text_content(lines: list[str], name: str) -> None:
    """Rejects the first `lines` of a text if they have the signature of a structured format."""
    head = "\n".join(lines)[:_SIGNATURE_LENGTH]
    for file_format, signature in _SIGNATURES.items():
        if re.search(signature, head, re.M):
            _reject_unsupported(file_format, f"{name} looks like")
            alternative = ", --format jsonl for requests" * (file_format == "json")
            raise SrcmtmError(
                f"{name} looks like {file_format}, not like lines of text: give --input-format "
                f"{file_format}{alternative}, or --input-format text to translate each line"
            )


def _reject_unsupported(suffix: str, subject: str) -> None:
    for suffixes, advice in _ADVICE_BY_SUFFIXES.items():
        if suffix in suffixes.split():
            raise SrcmtmError(
                f"{subject} a .{suffix} file, a format that srcmtm does not translate: {advice}. "
                "--input-format text translates each line as prose"
            )


def get_suffix(name: str | PurePath) -> str:
    path = PurePath(str(name).lower())
    return (path.with_suffix("") if path.suffix in COMPRESSION_SUFFIXES else path).suffix


def parse_document(
    document: str | bytes, format: str, target_language: str = "", source_language: str = ""
) -> Document:
    """Bytes are read as UTF-8, unless the document declares another encoding."""
    if not isinstance(document, str | bytes):
        raise TypeError("expected the document's content, as a string or as bytes")
    if format not in FORMATS:
        raise SrcmtmError(f"the format must be one of {', '.join(FORMATS)}, not {format!r}")
    if len(document) > MAX_DOCUMENT_SIZE:
        raise SrcmtmError(f"the document is larger than the limit of {MAX_DOCUMENT_SIZE:,} bytes")
    adapter = importlib.import_module(f"srcmtm.documents.{_ADAPTER_BY_FORMAT.get(format, format)}")
    return getattr(adapter, f"parse_{format}")(
        document, Languages(source_language, target_language)
    )


def parse_for_translator(
    translator: Translator, document: str | bytes, format: str, markup: str
) -> Document:
    if markup != "auto":
        raise SrcmtmError("markup does not apply to a document, whose format decides it")
    metadata = translator.metadata
    return parse_document(document, format, metadata.target_language, metadata.source_language)


def translate_document(
    translator: Translator, document: str | bytes, format: str, **options: Any
) -> str:
    """Translates the content of a file in one of FORMATS, in one batch.

    The keywords are those of `Translator.translate`. Save the result as UTF-8.
    """
    parsed = parse_for_translator(translator, document, format, options.pop("markup", "auto"))
    return parsed.render(translator.try_translate(parsed.requests, markup=parsed.markup, **options))
