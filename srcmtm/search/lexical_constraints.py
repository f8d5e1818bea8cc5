"""Drafts that contain required phrases. An all-masked pass scores each position of each phrase."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.runtime.runtime import EncoderOutput, Runtime
from srcmtm.text.tokenizer import Tokenizer
from srcmtm_kernels.offsets import compute_offsets

type Phrase = list[int]
_MAX_LENGTH_COUNT = 6


class LexicalConstraints(NamedTuple):
    """The phrases that a translation must contain. The gap between two phrases may be empty."""

    ordered: Sequence[Phrase] = ()
    unordered: Sequence[Phrase] = ()
    anchored_start: bool = False
    """Whether the first ordered phrase starts the translation."""
    anchored_end: bool = False
    unconstrained: Sequence[int] = ()
    """The translation without constraints."""
    elided: Mapping[tuple[int, int], Phrase] = {}
    """The tokens that `shorten_words` removed, by the first and last token of their word."""

    @property
    def phrases(self) -> list[Phrase]:
        return [*self.ordered, *self.unordered]

    @property
    def token_count(self) -> int:
        return sum(map(len, self.phrases))

    def shorten_words(self, tokenizer: Tokenizer) -> LexicalConstraints:
        """Keeps only the first and last subword of each new word.

        A slot maps to a source position, so a long word would occupy its neighbours' slots.
        """
        bigrams = {bigram for phrase in self.phrases for bigram in pairwise(phrase)}
        ends = {w: (w[0], w[-1]) for w in set(self._diff_words(tokenizer)[0]) if len(w) > 2}
        counts = Counter(ends.values())
        short = {w: pair for w, pair in ends.items() if counts[pair] == 1 and pair not in bigrams}

        def shorten(phrase: Phrase) -> Phrase:
            return [token for w in split_words(phrase, tokenizer) for token in short.get(w, w)]

        ordered, unordered = list(map(shorten, self.ordered)), list(map(shorten, self.unordered))
        elided = {pair: list(word[1:-1]) for word, pair in short.items()}
        return self._replace(ordered=ordered, unordered=unordered, elided=elided)

    def count_extra_tokens(self, tokenizer: Tokenizer) -> int:
        """The tokens that the phrases add, if each new word replaces a word of one token."""
        return sum(len(word) - 1 for word in self._diff_words(tokenizer)[0])

    def propose_lengths(self, tokenizer: Tokenizer, max_length: int) -> list[int]:
        """A new word replaces at most one word, so no length omits a part of the sentence."""
        new, replaceable = self._diff_words(tokenizer)
        total = len(self.unconstrained) + sum(map(len, new))
        replaced = sorted(map(len, replaceable), reverse=True)[: len(new)]
        if not self.ordered:
            replaced = replaced[: max(1, len(replaceable) // 2)]
        minimum = max(total - sum(replaced), self.token_count)
        maximum = max(minimum + 2, total - len(replaced) + 2)
        lengths = np.linspace(minimum, maximum, _MAX_LENGTH_COUNT).round().astype(int)
        return list(dict.fromkeys(lengths.clip(1, max_length).tolist()))

    def _diff_words(self, tokenizer: Tokenizer) -> tuple[list[tuple[int, ...]], ...]:
        """The words that only the phrases have, and those that only `unconstrained` has."""
        required = Counter(w for phrase in self.phrases for w in split_words(phrase, tokenizer))
        existing = Counter(split_words(self.unconstrained, tokenizer))
        return list((required - existing).elements()), list((existing - required).elements())


def split_words(tokens: Sequence[int], tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """A punctuation mark starts a word."""
    words: list[tuple[int, ...]] = []
    for token in tokens:
        text = tokenizer.decode([token])
        if not words or tokenizer.starts_word(token) or (text and not text.isalnum()):
            words.append(())
        words[-1] += (token,)
    return words


def build_constrained_drafts(
    runtime: Runtime,
    source: EncoderOutput,
    constraints: Sequence[LexicalConstraints],
    lengths: Sequence[Sequence[int]],
) -> list[list[int]]:
    """A draft for each length of each source, with <mask> at every position outside a phrase."""
    mask_id, has_blanks = runtime.tokenizer.mask_id, runtime.saved.metadata.slot_ratio > 0
    all_scores = score_placements(runtime, source, constraints, lengths)
    return [
        _build_draft(constraint, scores, mask_id, has_blanks)
        for constraint, source_scores in zip(constraints, all_scores, strict=True)
        for scores in source_scores
    ]


class PlacementScores(NamedTuple):
    length: int
    by_start: list[np.ndarray]
    """For each of `LexicalConstraints.phrases`: its log-probability at each start position."""


def score_placements(
    runtime: Runtime,
    source: EncoderOutput,
    constraints: Sequence[LexicalConstraints],
    lengths: Sequence[Sequence[int]],
) -> list[list[PlacementScores]]:
    """Returns scores for each source and each of its `lengths`."""
    tokenizer, embed = runtime.tokenizer, runtime.get_token_embeddings
    slots = runtime.saved.metadata.slot_ratio > 0
    targets = [[tokenizer.mask_id] * length for length in chain.from_iterable(lengths)]
    indices = [index for index, source_lengths in enumerate(lengths) for _ in source_lengths]
    allowed = ((tokenizer.blank_id, 0.0),) * slots
    hidden, best_tokens, best_log_probs, *_ = force_decode(
        runtime, source, targets, indices, allowed=allowed, slots=slots, hidden=True
    )
    log_sums = (hidden * embed(best_tokens)).sum(1) - best_log_probs
    spans, all_scores = pairwise(compute_offsets(list(map(sum, lengths)))), []
    for constraint, source_lengths, (start, end) in zip(constraints, lengths, spans, strict=True):
        phrases = constraint.phrases
        # Not `@`, since the BLAS threads would contend with the runtime's.
        logits = np.einsum("rw,tw->rt", hidden[start:end], embed(list(chain(*phrases))))
        by_length = np.split(logits - log_sums[start:end, None], np.cumsum(source_lengths)[:-1])
        all_scores.append([_score_starts(log_probs, phrases) for log_probs in by_length])
    return all_scores


def _score_starts(log_probs: np.ndarray, phrases: list[Phrase]) -> PlacementScores:
    """`log_probs` is [positions, tokens of the concatenated phrases]."""
    scores = []
    for phrase, column in zip(phrases, compute_offsets(list(map(len, phrases))), strict=False):
        starts, steps = np.arange(len(log_probs) - len(phrase) + 1)[:, None], np.arange(len(phrase))
        scores.append(log_probs[starts + steps, column + steps].sum(1))
    return PlacementScores(len(log_probs), scores)


def _build_draft(
    constraints: LexicalConstraints, scores: PlacementScores, mask_id: int, has_blanks: bool
) -> list[int]:
    """Sorts the unordered phrases by their best positions, and then places all phrases jointly.

    With `has_blanks`, an anchored phrase need not occupy the outermost slots.
    """
    phrases, ordered_count = constraints.phrases, len(constraints.ordered)
    sizes, by_start = list(map(len, phrases)), [row.astype(float) for row in scores.by_start]
    if constraints.anchored_start and not has_blanks:
        by_start[0][1:] = -np.inf
    if constraints.anchored_end and not has_blanks:
        by_start[ordered_count - 1][:-1] = -np.inf
    starts = _find_best_starts(by_start[:ordered_count], sizes[:ordered_count], scores.length)
    starts += [int(row.argmax()) for row in by_start[ordered_count:]]
    centers = [start + size / 2 for start, size in zip(starts, sizes, strict=True)]
    if constraints.anchored_start:
        centers[0] = -np.inf
    if constraints.anchored_end:
        centers[ordered_count - 1] = np.inf
    order, draft = sorted(range(len(phrases)), key=centers.__getitem__), [mask_id] * scores.length
    starts = _find_best_starts([by_start[i] for i in order], [sizes[i] for i in order], len(draft))
    for index, start in zip(order, starts, strict=True):
        draft[start : start + sizes[index]] = phrases[index]
    return draft


def _find_best_starts(by_start: list[np.ndarray], sizes: list[int], length: int) -> list[int]:
    """The ascending start positions, without overlap, that have the highest total score."""
    prefix_best = np.zeros(length + 1)  # The best score of the phrases so far in n positions.
    totals = []
    for scores, size in zip(by_start, sizes, strict=True):
        totals.append(prefix_best[: len(scores)] + scores)
        prefix_best = np.concatenate([np.full(size, -np.inf), np.maximum.accumulate(totals[-1])])
    starts, end = [], length
    for total, size in zip(totals[::-1], sizes[::-1], strict=True):
        end = int(total[: end - size + 1].argmax())
        starts.append(end)
    return starts[::-1]
