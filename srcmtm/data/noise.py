"""The random choices of training: which tokens are masked, and which are corrupted."""

from enum import IntEnum

import numpy as np

from srcmtm.data.store import CorpusSide
from srcmtm.model.packing import Ints, Packed, compute_positions
from srcmtm_kernels.rng import derive_key

IGNORED = -1
"""The token id of a padding row's target, and of a row with no injected error."""
_TOKEN_SEED_OFFSET = 6


class RngStream(IntEnum):
    """Separates the random draws for one token."""

    ENCODE = 0
    PREDICT = 1
    REVIEW = 2
    MASK_COUNT = 3
    MASK_CHOICE = 4
    DRAFT = 5
    ERROR = 6
    ERROR_WORD = 7


def derive_token_seeds(sentence_seeds: Ints, lengths: Ints) -> Ints:
    # Offset past MASK_COUNT, which is also derived from a sentence's seed.
    offsets = compute_positions(lengths) + _TOKEN_SEED_OFFSET
    return derive_key(np.repeat(sentence_seeds, lengths), offsets)


def draw_uniform(seeds: Ints, stream: RngStream) -> np.ndarray:
    return derive_key(seeds, stream) / 2**32


def select_lowest_scores(scores: np.ndarray, lengths: Ints, counts: Ints) -> Ints:
    """The rows of the counts[i] lowest scores in sentence i. The earlier row wins a tie."""
    sentence_indices = np.repeat(np.arange(len(lengths)), lengths)
    ranked = np.lexsort((scores, sentence_indices))
    return np.sort(ranked[compute_positions(lengths) < counts[sentence_indices]])


def inject_errors(target: Packed, token_seeds: Ints, rate: float, corpus: CorpusSide) -> Ints:
    """Tokens that overwrite a draft: a random token, a repeat of the previous one, or a swap.

    The model's errors are all plausible tokens. A reviewer trained only on those would learn that
    an implausible token is always correct.
    """
    errors = np.full(len(token_seeds), IGNORED)
    if not rate:
        return errors
    kind = draw_uniform(token_seeds, RngStream.ERROR) / rate
    has_previous = compute_positions(target.lengths) > 0
    replaced = np.flatnonzero(kind < 0.5)
    repeated = np.flatnonzero((kind >= 0.5) & (kind < 1) & has_previous)
    swapped = repeated[kind[repeated] >= 0.75]
    uniform = draw_uniform(token_seeds[replaced], RngStream.ERROR_WORD)
    errors[replaced] = corpus.sample_tokens(uniform)
    errors[repeated] = target.tokens[repeated - 1]
    errors[swapped - 1] = target.tokens[swapped]
    return errors
