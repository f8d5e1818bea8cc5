"""The public interface of word alignment."""

import importlib.util
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import groupby, product
from operator import itemgetter
from pathlib import Path
from typing import Any, Self

import numpy as np

from srcmtm.alignment.bitext import Bitext
from srcmtm.alignment.corpus_pass import LookupTables, build_vocabularies, iter_pair_ranges
from srcmtm.alignment.links import LINK_DTYPE, Alignment, LinkBatch
from srcmtm.alignment.methods import get_method
from srcmtm.alignment.options import LinkOptions
from srcmtm.alignment.parameters import AlignmentModel, kernels
from srcmtm.alignment.scoring import PairScorer
from srcmtm.alignment.similarity import EmissionWeights, iter_emission_weights
from srcmtm.alignment.storage import load_model, save_model
from srcmtm.alignment.training import ProgressCallback, train_model
from srcmtm.common.errors import SrcmtmError
lazy from srcmtm.pretrained.word_encoder import WordEncoder  # The only import that leads to torch.

type EncoderName = str | os.PathLike[str] | None
_MIN_LEXICON_PROBABILITY = 1e-4


class Aligner:
    """A trained alignment model. `align` is thread-safe. `threads=0` uses every core."""

    def __init__(
        self, model: AlignmentModel, threads: int = 0, encoder: WordEncoder | None = None
    ) -> None:
        self.model = replace(model, encoder_name=encoder.name) if encoder else model
        self._threads, self._encoder = _resolve_thread_count(threads), encoder

    @classmethod
    def train(
        cls,
        sources: Iterable[str],
        targets: Iterable[str],
        *,
        method: str = "joint",
        threads: int = 0,
        encoder: EncoderName = None,
        device: str = "auto",
    ) -> Self:
        """`sources` and `targets` are tokenised sentences. `device` runs the `encoder`."""
        get_method(method)  # Validates the name before the corpus is read.
        word_encoder = load_encoder(encoder, device, threads)
        bitext = Bitext.from_lines(sources, targets)
        return cls.train_on_bitext(bitext, method, threads, encoder=word_encoder)

    @classmethod
    def train_on_bitext(
        cls,
        bitext: Bitext,
        method: str,
        threads: int,
        on_progress: ProgressCallback = bool,
        encoder: WordEncoder | None = None,
    ) -> Self:
        if not np.any((bitext.source.lengths > 0) & (bitext.target.lengths > 0)):
            raise SrcmtmError("there is nothing to train on: no pair has words on both sides")
        definition, threads = get_method(method, bitext.pair_count), _resolve_thread_count(threads)
        return cls(train_model(method, definition, bitext, threads, on_progress), threads, encoder)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        threads: int = 0,
        encoder: EncoderName = None,
        device: str = "auto",
    ) -> Self:
        """`encoder` replaces the one that the model was saved with, if any."""
        model = load_model(Path(path))
        return cls(model, threads, load_encoder(encoder or model.encoder_name, device, threads))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Overwrites an alignment model at `path`, but no other kind of file."""
        save_model(self.model, Path(path))

    def align(
        self, sources: Iterable[str], targets: Iterable[str], **options: Any
    ) -> list[Alignment]:
        """`options` are the fields of LinkOptions."""
        bitext = Bitext.from_lines(sources, targets)
        batches = self.iter_links(bitext, LinkOptions.from_keywords(**options))
        return [alignment for batch in batches for alignment in batch.iter_alignments()]

    def iter_links(self, bitext: Bitext, options: LinkOptions) -> Iterator[LinkBatch]:
        method, vocabularies = self.model.method, build_vocabularies(self.model, bitext)
        corpus_pass = self._lookup.build_pass(bitext, vocabularies, method.stages[-1])
        decoding = options.resolve(method.symmetrize)
        scorer = PairScorer(self.model, bitext, vocabularies)
        for begin, end, weights in self._iter_ranges(bitext):
            links, link_counts, log_likelihoods = kernels.align(corpus_pass, *decoding, begin, end)
            if weights:  # Scores use the unweighted likelihoods.
                weighted_pass = corpus_pass.apply_weights(weights)
                links, link_counts, _ = kernels.align(weighted_pass, *decoding, begin, end)
            compute_scores = partial(scorer.compute_scores, log_likelihoods, begin, end)
            yield LinkBatch(np.frombuffer(links, LINK_DTYPE), link_counts, compute_scores)

    def lexical_table(self) -> Iterator[tuple[str, str, float]]:
        """Yields (target, source, p(target | source)), in descending order for each source.

        Words are spelt as in the corpus. Each spelling of a source word gets all of the word's
        translations, and a target word's probability is divided among its spellings.
        """
        sources, targets, counts = self.model.tables[0]
        probabilities = counts[:, 0] / np.maximum(self._lookup.totals[0][0][sources], 1e-30)
        kept_rows = np.flatnonzero(probabilities >= _MIN_LEXICON_PROBABILITY).tolist()
        source_spellings = self.model.source.spellings.group_by_word()
        target_spellings = self.model.target.spellings.group_by_word()
        for word_id, rows in groupby(kept_rows, sources.item):
            entries = [
                (target, probabilities.item(row) * fraction)
                for row in rows
                for target, fraction in target_spellings[targets.item(row)]
            ]
            entries.sort(key=itemgetter(1), reverse=True)
            for (source, _), (target, probability) in product(source_spellings[word_id], entries):
                if probability >= _MIN_LEXICON_PROBABILITY and source.strip() and target.strip():
                    yield target, source, probability

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """The native tables cannot be pickled, and are rebuilt on first use."""
        return type(self), (self.model, self._threads, self._encoder)

    def _iter_ranges(self, bitext: Bitext) -> Iterator[tuple[int, int, EmissionWeights | None]]:
        if self._encoder:
            return iter_emission_weights(self.model, bitext, self._encoder.compute_similarities)
        return ((begin, end, None) for begin, end in iter_pair_ranges(bitext, self._threads))

    @cached_property
    def _lookup(self) -> LookupTables:
        return LookupTables(self.model, self._threads)


def load_encoder(name: EncoderName, device: str, threads: int) -> WordEncoder | None:
    if name is not None and not importlib.util.find_spec("transformers"):
        raise SrcmtmError("an encoder needs transformers: pip install 'srcmtm[encoder]'")
    return None if name is None else WordEncoder(name, device, threads)


def _resolve_thread_count(threads: int) -> int:
    if not (isinstance(threads, int | np.integer) and 0 <= threads <= 4096):
        raise SrcmtmError(f"threads must be from 0 to 4096, not {threads!r}")
    return threads or len(os.sched_getaffinity(0))
