"""Builds the tokens that select the languages for each family of pretrained translators.

The family is detected from the vocabulary, since a CTranslate2 directory does not store it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

lazy import langcodes

from srcmtm.common.errors import SrcmtmError
from srcmtm.pretrained.checkpoint import read_json
from srcmtm.text.languages import find_language, get_base_language
from srcmtm.text.mapped_tokenizer import END_PIECE, Prompt, Splitter, Vocabulary

_NLLB_OR_M2M = re.compile(r"([a-z]{3}_[A-Z][a-z]{3})|__([a-z]{2,3})__")
_OPUS_MT_OR_MADLAD = re.compile(r">>(\w+)<<|<2([a-z]{2,3}(?:_[A-Z]\w+)?)>")
_LANGUAGE_FLAGS = "--src-lang", "--tgt-lang"
_ALIASES = {
    "no": "nb",
    "tl": "fil",
    "pbt": "ps",
    "quy": "qu",
    "fuv": "ff",
    "ns": "nso",
    "pob": "pt-BR",
}
"""Codes for the same written language that langcodes keeps apart."""

type Languages = tuple[str, str]


def read_fixed_languages(directory: Path) -> Languages:
    """A side is empty if the model has a group of languages, such as `mul` or `ROMANCE`."""
    options = read_json(directory / "tokenizer_config.json")
    tags = (options.get(name) for name in ("source_lang", "target_lang"))
    languages = (find_language(tag) if isinstance(tag, str) else "" for tag in tags)
    source, target = (tag if len(get_base_language(tag)) == 2 else "" for tag in languages)
    return source, target


def is_compatible(actual: Sequence[str], requested: Sequence[str]) -> bool:
    """An empty language is compatible with any."""
    pairs = filter(all, zip(actual, requested, strict=True))
    return all(_get_code(first) == _get_code(second) for first, second in pairs)


def describe_mismatch(name: object, pairs: Iterable[Sequence[str]], requested: Languages) -> str:
    *supported, direction = (f"{a or '?'} to {b or '?'}" for a, b in (*pairs, requested))
    return f"{name} translates {', '.join(supported)}, not {direction}"


def build_prompt(
    name: str, vocabulary: Vocabulary, split: Splitter, requested: Languages
) -> tuple[Prompt, Languages]:
    """Also returns the languages, completed with those that the model implies."""
    if not is_compatible(vocabulary.languages, requested):
        raise SrcmtmError(describe_mismatch(name, [vocabulary.languages], requested))
    languages = requested[0] or vocabulary.languages[0], requested[1] or vocabulary.languages[1]

    def require_language(side: int) -> str:
        if not languages[side]:
            raise SrcmtmError(f"{name} is multilingual: give {_LANGUAGE_FLAGS[side]}")
        return languages[side]

    def choose_token(tokens: Mapping[str, str], side: int) -> str:
        if token := _find_closest_token(tokens, require_language(side)):
            return token
        flag = _LANGUAGE_FLAGS[side]
        raise SrcmtmError(f"{name} lacks the language {languages[side]}: check {flag}")

    prefix, suffix, target_prefix = list[str](), [END_PIECE], list[str]()
    if tokens := _find_language_tokens(_NLLB_OR_M2M, vocabulary.controls):
        (suffix if vocabulary.language_last else prefix).append(choose_token(tokens, 0))
        target_prefix = [choose_token(tokens, 1)]
    elif tokens := _find_language_tokens(_OPUS_MT_OR_MADLAD, vocabulary.controls):
        # A model with one target language may have tokens for its variants, or only stray ones.
        if not vocabulary.languages[1] or _find_closest_token(tokens, languages[1]):
            token = choose_token(tokens, 1)
            # MADLAD's token goes through its tokenizer, and OPUS-MT's does not.
            prefix = split(token) if token[0] == "<" else [token]
    elif vocabulary.tasks:
        pair = _choose_task(name, vocabulary.tasks, (languages[0], require_language(1)))
        languages = languages[0] or pair[0], languages[1]
        prefix = split(vocabulary.tasks[" ".join(pair)].strip())
    elif vocabulary.tasks is not None:
        names = [langcodes.Language.get(require_language(side)).language_name() for side in (0, 1)]
        prefix = split(f"translate {names[0]} to {names[1]}:")
    return Prompt(prefix, suffix, target_prefix), languages


def _choose_task(name: str, tasks: Iterable[str], languages: Languages) -> list[str]:
    """T5 outputs German for a language that it was not trained on."""
    pairs = [task.split() for task in tasks]
    if not (matches := [pair for pair in pairs if is_compatible(pair, languages)]):
        raise SrcmtmError(
            f"{describe_mismatch(name, pairs, languages)}. If it was fine-tuned for your "
            "languages, remove task_specific_params from the config.json of a copy"
        )
    if len(matches) > 1 and not languages[0]:
        raise SrcmtmError(f"{name} is multilingual: give --src-lang")
    return matches[0]


def _get_code(language: str) -> str:
    code = get_base_language(language)
    return _ALIASES.get(code, code)


def _find_language_tokens(pattern: re.Pattern[str], pieces: Sequence[str]) -> dict[str, str]:
    """Maps each language token to the tag in it."""
    matches = filter(None, map(pattern.fullmatch, pieces))
    return {match[0]: match[match.lastindex or 0] for match in matches}


def _find_closest_token(tokens: Mapping[str, str], language: str) -> str:
    """Of equally close tags, an identical one wins, and then the shortest: `pt` over `pt-BR`."""
    tags = {token: _ALIASES.get(tag) or find_language(tag) or tag for token, tag in tokens.items()}

    def rank(token: str) -> tuple[int, bool, int]:
        return langcodes.tag_distance(language, tags[token]), tags[token] != language, len(token)

    matches = [token for token, tag in tags.items() if _get_code(tag) == _get_code(language)]
    return min(matches, key=rank, default="")
