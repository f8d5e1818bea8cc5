"""The options that control protection and segmentation. Each is a keyword and a flag."""

import re
from dataclasses import dataclass

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.schema import Section, option


@dataclass(frozen=True)
class TextOptions(Section):
    split: bool = option("Translate a line sentence by sentence (the default).", True)
    protect: bool = option("Keep placeholders, tags and URLs as they are (the default).", True)
    markup: str = option(
        "html escapes what the model writes; text keeps all white space. By default a line is "
        "cleaned, and a string with line breaks is text.",
        "auto",
        choices=("auto", "text", "html"),
    )
    placeholder: str | None = option("A regular expression for custom placeholders.")
    glossary: str | None = option("A TSV, CSV or TBX file of terms and translations. Repeatable.")
    mark_terms: bool = option("Show the glossary's terms to a student of build.", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.protect and (self.placeholder or self.markup == "html"):
            raise SrcmtmError("placeholder and markup html need protect to be on")
        try:
            re.compile(self.placeholder or "")
        except re.error as error:
            rule = f"must be a regular expression ({error})"
            raise self.make_error("placeholder", rule) from None


def normalizes_whitespace(text: str, markup: str) -> bool:
    return markup == "auto" and "\n" not in text
