"""Source terms with their translations."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.markup.spans import MARKER
from srcmtm.markup.words import UNSPACED_SCRIPTS, is_whole_words
from srcmtm.text.languages import Languages, get_base_language
from srcmtm.text.lines import normalize_string
from srcmtm.text.marks import Term
lazy from srcmtm.data.tbx import read_tbx
lazy from srcmtm.text.tables import read_table

type _File = str | os.PathLike[str]
_WORD = rf"[^\W{UNSPACED_SCRIPTS}]+|\S"
_SYMBOL = re.compile(r"[^\w '’-]|_")


class Glossary:
    """A term in lower or title case matches in any case. A word such as `IT` matches exactly."""

    languages: Languages = "", ""

    def __init__(self, terms: Mapping[str, str]) -> None:
        self._word = re.compile(_WORD)  # Too slow to compile at import time.
        self._translations: dict[str, str] = {}
        for term, translation in terms.items():
            try:
                self._add_term(term, translation)
            except SrcmtmError as error:
                raise SrcmtmError(f"the glossary: {error}") from None
        self._build_index()

    @classmethod
    def load(cls, path: _File | Sequence[_File], languages: Languages = ("", "")) -> Glossary:
        """Reads tables or TBX files, whose languages `languages` select. A later file overrides."""
        glossary = cls({})
        for file in _list_paths(path):
            earlier, glossary._translations = glossary._translations, {}
            languages = glossary._add_file(file, languages)
            glossary._translations = earlier | glossary._translations
        glossary._build_index()
        glossary.languages = languages
        return glossary

    def _add_file(self, path: Path, languages: Languages) -> Languages:
        is_tbx = ".tbx" in map(str.lower, path.suffixes)
        table = read_tbx(path, languages) if is_tbx else read_table(path, languages, "", True)
        for line_number, term, translation in table.pairs:
            try:
                # Under a header, a concept may have no term in one of the languages.
                if (term and translation) or not table.has_header:
                    self._add_term(term, translation)
            except SrcmtmError as error:
                raise SrcmtmError(f"{path}, line {line_number}: {error}") from None
        if not self._translations:
            raise SrcmtmError(f"{path} has no terms")
        return table.languages

    def find_terms(self, text: str) -> list[Term]:
        """Matches whole words. Of overlapping terms it takes the leftmost, then the longest."""
        lowered = _to_lower(text)
        if self._lengths.keys().isdisjoint(self._word.findall(lowered)):
            return []
        terms, offset = [], 0
        for word in self._word.finditer(lowered):
            can_match = word[0] in self._lengths and word.start() >= offset
            if can_match and (term := next(self._match_terms(word, text, lowered), None)):
                terms.append(term)
                offset = term.end
        return terms

    def find_terms_with_symbols(self, text: str) -> list[Term]:
        """Matches only terms such as `C++` and `Node.js`."""
        terms = self.find_terms(text) if self._has_symbols else []
        return [term for term in terms if _SYMBOL.search(text, term.start, term.end)]

    def _match_terms(self, first_word: re.Match[str], text: str, lowered: str) -> Iterator[Term]:
        start, look_up = first_word.start(), self._translations.get
        for length in self._lengths[first_word[0]]:
            end = start + length
            keys = text[start:end], lowered[start:end]
            translation = look_up(keys[0]) or look_up(keys[1])
            if not translation and self._recased:
                translation = self._recased.get(_fold_title(keys[0])) or self._recased.get(keys[1])
            if translation and end <= len(text) and is_whole_words(text, start, end):
                yield Term(start, end, translation)

    def _add_term(self, term: str, translation: str) -> None:
        if not (isinstance(term, str) and isinstance(translation, str)):
            raise SrcmtmError(f"terms and translations must be strings, not {(term, translation)}")
        term, translation = normalize_string(term), normalize_string(translation)
        if not (term and translation) or MARKER.search(term):
            raise SrcmtmError(f"a term or its translation is empty: {(term or translation)[:40]!r}")
        if (first := self._translations.setdefault(term, translation)) != translation:
            raise SrcmtmError(f"{term[:40]!r} has the translation {first[:40]!r} already")

    def _build_index(self) -> None:
        """Indexes term lengths by first word, so that lookup time is independent of term count."""
        index: dict[str, set[int]] = {}
        for term in self._translations:
            index.setdefault(self._word.findall(_to_lower(term))[0], set()).add(len(term))
        self._lengths = {word: sorted(lengths, reverse=True) for word, lengths in index.items()}
        self._recased = {
            _fold_title(term): translation
            for term, translation in reversed(self._translations.items())
            if not term.islower()
        }
        self._has_symbols = any(map(_SYMBOL.search, self._translations))


class GlossaryCache:
    """Caches the last glossary, so that repeated calls do not rebuild a large index."""

    _entry: tuple[object, Glossary | None] = None, None

    def resolve(self, value: object, languages: Languages) -> Glossary | None:
        """`languages` are the model's."""
        if isinstance(value, Glossary):
            for tags in zip(value.languages, languages, strict=True):
                if len(set(map(get_base_language, tags)) - {""}) > 1:
                    raise SrcmtmError(
                        f"the glossary's languages are {value.languages}, and not the model's: "
                        f"load it with Glossary.load(path, {languages})"
                    )
        if value is None or isinstance(value, Glossary):
            return value
        if not isinstance(value, Mapping):
            paths = _list_paths(value)
            value = [(path, path.stat().st_mtime_ns if path.is_file() else 0) for path in paths]
        key, glossary = self._entry
        if key != value:
            if isinstance(value, Mapping):
                key, glossary = dict(value), Glossary(value)
            else:
                key, glossary = value, Glossary.load(paths, languages)
            self._entry = key, glossary
        return glossary


def _list_paths(value: Any) -> list[Path]:
    paths = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise SrcmtmError("glossary must be a mapping, a Glossary or the path of a file, or a list")
    return list(map(Path, paths))


def _fold_title(text: str) -> str:
    """Lowers each capitalised word. Single letters, acronyms and mixed case are unchanged."""
    return re.sub(r"\w\w+", lambda word: _to_lower(word[0]) if word[0].istitle() else word[0], text)


def _to_lower(text: str) -> str:
    """Preserves the length, which `"İ".lower()` does not."""
    return text.replace("İ", "i").lower()
