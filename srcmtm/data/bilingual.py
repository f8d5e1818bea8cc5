"""Reading the pairs of a file that has both languages: a table, TMX, PO or XLIFF."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.languages import Languages, find_language, is_language_mismatch
from srcmtm.text.lines import COMPRESSION_SUFFIXES, read_file
lazy from srcmtm.data.po import read_po
lazy from srcmtm.data.tmx import read_tmx
lazy from srcmtm.data.xliff import read_xliff
lazy from srcmtm.text.tables import read_table

type Pair = tuple[str, str]
type _SectionReader = Callable[[bytes], Iterable[tuple[Languages, list[Pair]]]]

_SIDES = "source", "target"
_XLIFF_SUFFIXES = ".xlf", ".xliff", ".sdlxliff", ".mqxliff", ".mxliff"


def detect_format(path: Path) -> str:
    """Returns `po`, `xliff`, `tmx` or `table`."""
    suffixes = [s for s in map(str.lower, path.suffixes) if s not in COMPRESSION_SUFFIXES]
    if suffixes and suffixes[-1] in (".po", ".pot", *_XLIFF_SUFFIXES):
        return "xliff" if suffixes[-1] in _XLIFF_SUFFIXES else "po"
    return "tmx" if {".tmx", ".xml"} & {*suffixes} else "table"


def read_bilingual(
    path: Path, languages: Languages, columns: str = "", keep_placeholders: bool = True
) -> tuple[Languages, Iterator[Pair]]:
    """Returns `languages`, completed with the file's. PO and XLIFF keep their white space."""
    match detect_format(path):
        case "tmx":
            return read_tmx(path, languages, keep_placeholders)
        case "po":
            return _read_catalog(path, languages, read_po)
        case "xliff":
            return _read_catalog(path, languages, read_xliff)
    languages, _, rows = read_table(path, languages, columns)
    return languages, ((source, target) for _, source, target in rows)


def _read_catalog(
    path: Path, languages: Languages, read_sections: _SectionReader
) -> tuple[Languages, Iterator[Pair]]:
    content, pairs = read_file(path), list[Pair]()
    try:
        for declared, section in read_sections(content):
            for side, actual, expected in zip(_SIDES, declared, languages, strict=True):
                if is_language_mismatch(actual, expected):
                    raise SrcmtmError(f"its {side} language is {actual}, not {expected}")
            source, target = map(find_language, declared)
            languages = languages[0] or source, languages[1] or target
            pairs += (pair for pair in section if all(map(str.strip, pair)))
    except SrcmtmError as error:
        raise SrcmtmError(f"{path}: {error}") from None
    return languages, iter(pairs)
