"""Preparing each served model, with the glossaries and the memories for its language pair."""

import logging
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.serving.batching import RequestBatcher
from srcmtm.serving.languages import LanguagePair
from srcmtm.text.languages import Languages
from srcmtm.translation.glossary import Glossary
lazy from srcmtm.data.bilingual import read_bilingual
lazy from srcmtm.translation.memory import Memory
lazy from srcmtm.translation.translator import Translator

type _LanguageReader = Callable[[Path, Languages], Languages]

_LANGUAGE_READERS: dict[str, _LanguageReader] = {
    "glossary": lambda path, languages: Glossary.load(path, languages).languages,
    "memory": lambda path, languages: read_bilingual(path, languages)[0],
}


def create_batchers(
    translators: Mapping[LanguagePair, Translator], decoding: dict[str, Any]
) -> dict[LanguagePair, RequestBatcher]:
    """Reads the files now. Otherwise a later change to one could fail every request."""
    shared = {name: value for name, value in decoding.items() if name not in _LANGUAGE_READERS}
    options = {pair: dict(shared) for pair in translators}
    for name, read_languages in _LANGUAGE_READERS.items():
        for path in map(Path, decoding.get(name, ())):
            for pair in _find_pairs(path, read_languages, translators):
                options[pair].setdefault(name, []).append(path)
    for pair, values in options.items():
        if "glossary" in values:
            values["glossary"] = Glossary.load(values["glossary"], pair)
        if "memory" in values:
            values["memory"] = Memory.load(*values["memory"])
        translators[pair].try_translate(["A test."], **values)  # Checks the options, and warms up.
    return {pair: RequestBatcher(translators[pair], values) for pair, values in options.items()}


def _find_pairs(
    path: Path, read_languages: _LanguageReader, pairs: Collection[LanguagePair]
) -> Collection[LanguagePair]:
    """Returns those of `pairs` whose languages the file has."""
    if len(pairs) == 1:
        return pairs
    is_declared, errors = True, {}
    with suppress(SrcmtmError):  # A file of several languages needs a pair to select from.
        is_declared = bool(read_languages(path, ("", ""))[1])
    if not is_declared:
        raise SrcmtmError(f"with several models, {path} must name its languages, as in a header")
    for pair in pairs:
        try:
            read_languages(path, pair)
        except SrcmtmError as error:
            errors[pair] = error
    if not (matching := [pair for pair in pairs if pair not in errors]):
        raise next(iter(errors.values()))
    logging.getLogger("srcmtm").info(f"{path} applies to {', '.join(map(str, matching))}")
    return matching
