"""The server's language pairs: matching of language codes, and language detection."""

import asyncio
import functools
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from typing import Any, NamedTuple

import langcodes
from babel import Locale
from py3langid.langid import MODEL_FILE, LanguageIdentifier

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.languages import get_base_language

_AUTO = "auto"
_LIBRETRANSLATE_CODES = {"zt": "zh-Hant", "pb": "pt-BR"}
_MAX_CODE_LENGTH = 35
_MAX_INLINE_CHARACTERS = 1000  # Detection on more would block the event loop.
_MAX_SAMPLE_CHARACTERS = 10_000
_TEXTS_PER_THREAD_CALL = 64  # A cancelled request stops between calls.
_MIN_PROBABILITY = 0.9  # To report a text as being in a language other than a source language.
_NOT_A_LANGUAGE = "zxx"
_TAG = re.compile("<[^<>]*>")


class Detection(NamedTuple):
    language: str
    probability: float

    def to_json(self) -> dict[str, Any]:
        return {"confidence": round(100 * self.probability, 0), "language": self.language}


class LanguagePair(NamedTuple):
    source: str
    target: str

    def __str__(self) -> str:
        return f"{self.source} to {self.target}"


class LanguageRouter:
    def __init__(self, pairs: Iterable[LanguagePair]) -> None:
        self.pairs = list(pairs)
        self.languages = list(dict.fromkeys(code for pair in self.pairs for code in pair))

    def find_pairs(self, source: str, target: str) -> list[LanguagePair]:
        """Best first, and none if `source` is the same language as `target`. Raises otherwise."""
        pairs = [
            pair
            for pair in self.pairs
            if _matches(target, pair.target) and (is_auto(source) or _matches(source, pair.source))
        ]
        if pairs[1:]:
            pairs.sort(key=lambda pair: _compute_distance(source, pair.source))
            pairs.sort(key=lambda pair: _compute_distance(target, pair.target))
        if pairs or any(_matches(source, c) and _matches(target, c) for c in self.languages):
            return pairs
        raise self._make_error(f"{source[:_MAX_CODE_LENGTH]} to {target[:_MAX_CODE_LENGTH]}")

    async def detect(
        self, texts: Sequence[str], name: str, pairs: list[LanguagePair]
    ) -> list[tuple[Detection, LanguagePair]]:
        """Resolves source=auto among `pairs`. An ambiguous text is a source, and others raise."""
        rankings = await rank_languages(texts, [*(pair.source for pair in pairs), pairs[0].target])
        detections = []
        for index, ranking in enumerate(rankings, 1):
            sources, (target, *others) = ranking[: len(pairs)], ranking[len(pairs) :]
            if others:
                subject = f"text {index} of {name}" if len(texts) > 1 else name
                raise self._make_error(f"{subject} is detected as {others[0].language}, which")
            source, pair = max(zip(sources, pairs, strict=True), key=lambda row: row[0].probability)
            detections.append((target if target.probability >= _MIN_PROBABILITY else source, pair))
        return detections

    def _make_error(self, subject: str) -> SrcmtmError:
        served = ", ".join(map(str, self.pairs))
        return SrcmtmError(f"{subject} is not supported: this server translates {served}")


async def rank_languages(texts: Sequence[str], languages: list[str]) -> list[list[Detection]]:
    """For each text: each of `languages`, and then another language if the text is in one."""
    rank_text = functools.partial(_rank_text, languages, list(map(get_base_language, languages)))
    size = sum(map(len, texts)) + len(texts)
    if size <= _MAX_INLINE_CHARACTERS and _load_identifier().done():
        return list(map(rank_text, texts))
    rankings: list[list[Detection]] = []
    for block in batched(texts, _TEXTS_PER_THREAD_CALL):
        rankings += await asyncio.to_thread(list, map(rank_text, block))
    return rankings


def _rank_text(languages: list[str], base_codes: list[str], text: str) -> list[Detection]:
    ranking = _load_identifier().result().rank(_TAG.sub(" ", text)[:_MAX_SAMPLE_CHARACTERS])
    probabilities, (best, best_probability) = dict(ranking), ranking[0]
    if len({*base_codes} & probabilities.keys()) < 2:  # It cannot distinguish them.
        return [Detection(code, 0) for code in languages]
    values = [probabilities.pop(code, 0) for code in base_codes]  # A second region gets 0.
    # A short text often ranks another language first, but with a small margin. A text that is
    # ambiguous among other languages is still not in `languages`.
    threshold = _MIN_PROBABILITY if best_probability > 0.5 else 0.999
    if best != _NOT_A_LANGUAGE and best_probability > threshold * (best_probability + sum(values)):
        languages, values = [*languages, best], [*values, best_probability]
    total = sum(values) or 1
    return [Detection(code, value / total) for code, value in zip(languages, values, strict=True)]


def is_auto(source: str) -> bool:
    return source.lower() == _AUTO


def describe_language(code: str) -> dict[str, str]:
    english, (language, *subtags) = Locale("en"), code.split("-")
    details = [english.scripts.get(tag) or english.territories.get(tag, tag) for tag in subtags]
    suffix = f" ({', '.join(details)})" if details else ""
    return {"code": code, "name": english.languages.get(language, language) + suffix}


@functools.cache
def _load_identifier() -> Future[LanguageIdentifier]:
    """Starts to load the model on the first call: it is large, and many servers never need it."""
    load = functools.partial(LanguageIdentifier.from_model_file, MODEL_FILE, norm_probs=True)
    return ThreadPoolExecutor(1).submit(load)


def _matches(tag: str, served: str) -> bool:
    return tag == served or (len(tag) <= _MAX_CODE_LENGTH and _is_variant(tag, served))


@functools.lru_cache(256)
def _compute_distance(tag: str, served: str) -> int:
    """Chooses between the regions of one language. `tag` is `auto`, or matches `served`."""
    if is_auto(tag) or tag == served:
        return -1
    return langcodes.tag_distance(_LIBRETRANSLATE_CODES.get(tag.lower(), tag), served)


@functools.lru_cache(256)
def _is_variant(tag: str, served: str) -> bool:
    tag = _LIBRETRANSLATE_CODES.get(tag.lower(), tag)
    if not langcodes.tag_is_valid(tag) or not langcodes.Language.get(tag).language:
        return False
    first, second = (langcodes.Language.get(code).maximize() for code in (tag, served))
    # The distance is 1 from `nb` to `no`, and 8 from `lb` to `de`, which its speakers understand.
    distance = langcodes.tag_distance(str(first.language), str(second.language))
    return distance <= 1 and first.script == second.script
