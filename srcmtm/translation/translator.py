"""The public interface for translating and reviewing text."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cache, partial
from itertools import islice
from typing import Any

lazy import torch

from srcmtm.common.errors import SrcmtmError
from srcmtm.markup.options import TextOptions
from srcmtm.markup.segment import SegmentBuilder
from srcmtm.model.folder import SavedModel
from srcmtm.runtime.loading import create_runtime, load_for_inference, resolve_device
from srcmtm.search.interface import OutputDetails, Search, has_reviewer
from srcmtm.search.searches import create_search
from srcmtm.text.lines import normalize_strings
from srcmtm.translation.block import BlockDecoder, DecodedLine
from srcmtm.translation.glossary import GlossaryCache
from srcmtm.translation.line import Line, LineContext
from srcmtm.translation.options import TEXT_OPTION_NAMES, parse_options
from srcmtm.translation.requests import Request
lazy from srcmtm.markup.restoration import Restorer
lazy from srcmtm.translation.checks import PairChecker
lazy from srcmtm.translation.memory import MemoryCache
lazy from srcmtm.translation.results import Translation
lazy from srcmtm.translation.review import ReviewedTranslation, review_pairs
lazy from srcmtm.translation.scoring import SentenceScore, SentenceScorer

_MAX_CACHED_SEARCHES = 64
type Lines = Iterable[str | Request]


class Translator:
    """A loaded model. It is thread-safe.

    The `options` of its methods are the fields of `SearchOptions` and `TextOptions`. `search` may
    also be a `Search`, and `glossary` a mapping or a `Glossary`. `memory` is a `Memory`, a mapping,
    a path or a list of paths.
    """

    def __init__(
        self, saved: SavedModel, device: torch.device, precision: str = "auto", graphs: bool = True
    ) -> None:
        self.runtime = runtime = create_runtime(saved, device, precision, graphs)
        self.saved = saved = self.runtime.saved
        self.device, self._graphs = device, graphs
        self.metadata, self.tokenizer = saved.metadata, saved.tokenizer
        self.precision, self.has_reviewer = self.runtime.precision, has_reviewer(saved)
        self._glossaries = GlossaryCache()
        self._get_memories = cache(lambda: MemoryCache())
        self._get_builder = cache(partial(SegmentBuilder, saved))
        self._get_restorer = cache(lambda: Restorer(runtime))
        self._searches: dict[Any, tuple[Search, TextOptions]] = {}

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        src_lang: str | None = None,
        tgt_lang: str | None = None,
        device: str = "auto",
        precision: str = "auto",
    ) -> Translator:
        """Opens RUN/model, RUN itself, or a Hugging Face repository such as `owner/name`.

        `src_lang` and `tgt_lang` select the direction of a multilingual pretrained model.
        """
        saved = load_for_inference(model, src_lang, tgt_lang, device, precision)
        return cls(saved, resolve_device(saved, device), precision)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles a copy: multiprocessing moves a tensor's storage, which the kernels point to."""
        return type(self), (deepcopy(self.saved), self.device, self.precision, self._graphs)

    def translate(self, lines: Lines, **options: Any) -> list[str]:
        """Returns one translation per line. Raises SrcmtmError for a line that fails."""
        translations, results = [], self._translate_lines(lines, _to_text, OutputDetails(), options)
        for line_number, result in enumerate(results, 1):
            if isinstance(result, SrcmtmError):
                raise SrcmtmError(f"the input, line {line_number}: {result}")
            translations.append(result)
        return translations

    def try_translate(self, lines: Lines, **options: Any) -> list[str | SrcmtmError]:
        """Like `translate`, but returns the SrcmtmError at the index of a line that fails."""
        return list(self._translate_lines(lines, _to_text, OutputDetails(), options))

    def translate_detailed(
        self, lines: Lines, *, nbest: int = 1, history: bool = False, **options: Any
    ) -> list[Translation]:
        """Also returns scores and confidences. The result of a line that fails has `error` set."""
        if type(nbest) is not int or not 1 <= nbest <= 100:
            raise SrcmtmError(f"nbest must be from 1 to 100, not {nbest!r}")
        details = OutputDetails(nbest, confidences=True, history=bool(history))
        return list(self._translate_lines(lines, _to_translation, details, options))

    def review(
        self, sources: Iterable[str], translations: Iterable[str], *, glossary: Any = None
    ) -> list[ReviewedTranslation]:
        """Scores each translation, and gives each of its words a probability of being correct."""
        if not self.tokenizer.is_pretrained:  # Its token probabilities serve instead.
            self.require_reviewer()
        sources, translations = normalize_strings(sources), normalize_strings(translations)
        if len(sources) != len(translations):
            raise SrcmtmError(f"{len(sources)} sources and {len(translations)} translations")
        pairs = list(zip(sources, translations, strict=True))
        scores = self.score_pairs(pairs, glossary=glossary)
        reviews = self.runtime.map(partial(review_pairs, self.runtime), pairs)
        for review, score in zip(reviews, scores, strict=True):
            review.score, review.failed_checks = score
        return reviews

    def score_pairs(self, pairs: Sequence[tuple[str, str]], **options: Any) -> list[SentenceScore]:
        """Scores (source, translation). Uses only `glossary`, `markup` and `placeholder`."""
        languages = self.metadata.source_language, self.metadata.target_language
        glossary = self._glossaries.resolve(options.get("glossary"), languages)
        names = options.keys() & {"markup", "placeholder"}
        text_options = TextOptions(**{name: options[name] for name in names})
        checker = PairChecker(self._get_builder(False), text_options, glossary)
        return self.runtime.map(SentenceScorer(self.runtime, checker).score_pairs, pairs)

    def require_reviewer(self) -> None:
        if not self.has_reviewer:
            raise SrcmtmError(
                "this model cannot review: that takes one trained with --objective draft-review, "
                "or with self-review and without model.shift_review"
            )

    def _translate_lines[Result](
        self,
        lines: Lines,
        to_result: Callable[[Any, DecodedLine], Result],
        details: OutputDetails,
        keywords: dict[str, Any],
    ) -> Iterator[Result]:
        if isinstance(lines, str | bytes | Request):
            raise TypeError("expected a list of strings, not a single string")
        languages = self.metadata.source_language, self.metadata.target_language
        glossary = self._glossaries.resolve(keywords.pop("glossary", None), languages)
        if (memory := keywords.pop("memory", None)) is not None:
            memory = self._get_memories().resolve(memory).get_index(languages)
        search, options = self._resolve_options(details, keywords)
        builder = self._get_builder(options.mark_terms)
        context = LineContext(builder, self._get_restorer, options, glossary)
        decoder = BlockDecoder(self.runtime, context, search, details, memory)

        def translate_block(block: Sequence[str | Request]) -> Iterator[Result]:
            return map(to_result, block, decoder.decode_block(block))

        remaining = iter(lines)  # `batched` would allocate a whole block for a single line.
        while block := list(islice(remaining, self.runtime.max_block_lines)):
            yield from self.runtime.map(translate_block, block)

    def _resolve_options(
        self, details: OutputDetails, keywords: dict[str, Any]
    ) -> tuple[Search, TextOptions]:
        if isinstance(search := keywords.get("search"), Search):
            options, text_options = parse_options(**keywords | {"search": "auto"})
            names = keywords.keys() - {"search", *TEXT_OPTION_NAMES}
            options.reject_options("a custom search", *names)
            return search, text_options
        key = details, repr(keywords)
        if not (entry := self._searches.get(key)):
            options, text_options = parse_options(**keywords)
            search = create_search(options, self.saved, details)
            if options.review_weight:
                self.require_reviewer()
            cached = self._searches if len(self._searches) < _MAX_CACHED_SEARCHES else {}
            self._searches = cached | {key: (entry := (search, text_options))}
        return entry


def _to_text(_: Any, line: DecodedLine) -> str | SrcmtmError:
    return line.to_text() if isinstance(line, Line) else line


def _to_translation(request: Any, line: DecodedLine) -> Translation:
    if isinstance(line, Line):
        return line.to_translation()
    return Translation(getattr(request, "id", None), error=str(line))
