"""The keywords of `Translator.translate`, which are also flags. This module imports no torch."""

from dataclasses import fields
from typing import Any

from srcmtm.common.schema import make_unknown_name_error
from srcmtm.markup.options import TextOptions
from srcmtm.search.options import SearchOptions

OPTION_FIELDS = (*fields(SearchOptions), *fields(TextOptions))
TEXT_OPTION_NAMES = frozenset(field.name for field in fields(TextOptions))


def parse_options(**keywords: Any) -> tuple[SearchOptions, TextOptions]:
    known_names = [field.name for field in OPTION_FIELDS]
    if unknown_names := [name for name in keywords if name not in known_names]:
        raise make_unknown_name_error("option", unknown_names[0], known_names)
    text_keywords = {name: keywords.pop(name) for name in TEXT_OPTION_NAMES & keywords.keys()}
    return SearchOptions(**keywords), TextOptions(**text_keywords)
