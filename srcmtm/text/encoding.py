"""Decoding a document's bytes."""

import codecs

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.lines import decode_utf8


def decode_document(document: str | bytes, declared: str = "utf-8") -> str:
    """Removes a byte-order mark, and converts CRLF to LF, and CR too if there is no LF."""
    if isinstance(document, str):
        document = document.encode(errors="surrogatepass")
    elif not (is_utf_8(declared) or document.startswith(codecs.BOM_UTF8)):
        try:
            document = document.decode(declared).encode()
        except LookupError, ValueError:
            raise SrcmtmError(
                f"the document declares the encoding {declared}, but cannot be read in it; "
                "save as UTF-8, and declare that"
            ) from None
    text = decode_utf8(document, "the document").lstrip("\ufeff")
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


def is_utf_8(encoding: str) -> bool:
    return encoding.lower() in ("utf-8", "utf8")
