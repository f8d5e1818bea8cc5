"""An encoder's word similarities as factors in the emission probabilities.

    emission(f | e) = t(f | e) ^ _LEXICAL_EXPONENT · p(e | f)

p is a softmax of f's similarities to the other sentence's words. The HMM adds what the encoder
lacks: the jumps, and the corpus's own terms. The constants were tuned on every other gold line of
XL-WA's en-es, en-nl and en-ru.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from srcmtm.alignment.bitext import Bitext, EncodedText
from srcmtm.alignment.parameters import AlignmentModel, LanguageParameters

type Sentences = list[list[str]]
type SimilarityFunction = Callable[[Sentences, Sentences], Iterable[np.ndarray]]
_LEXICAL_EXPONENT = 0.45
_JUMP_EXPONENT = 0.6
_INVERSE_TEMPERATURE = 60
_NULL_FACTOR = 1e-6
_MIN_FACTOR = 1e-11
_BLOCK_WORDS = 1 << 14  # Bounds the memory of word vectors and factors.


class EmissionWeights(NamedTuple):
    """Each pair has [target words, NULL and source words] factors, then the reverse direction's."""

    factors: np.ndarray
    offsets: np.ndarray  # Into `factors`, for each pair from `first_pair`.
    first_pair: int
    lexical_exponent: float = _LEXICAL_EXPONENT
    jump_exponent: float = _JUMP_EXPONENT


def iter_emission_weights(
    model: AlignmentModel, bitext: Bitext, compute_similarities: SimilarityFunction
) -> Iterator[tuple[int, int, EmissionWeights]]:
    """Yields (begin, end, weights) for consecutive ranges of pairs."""
    spellings = list(map(_choose_spellings, bitext, model.languages))
    sizes = bitext.source.lengths + bitext.target.lengths + 1
    starts = np.flatnonzero(np.diff(np.cumsum(sizes) // _BLOCK_WORDS, prepend=-1)).tolist()
    for begin, end in pairwise([*starts, bitext.pair_count]):
        sources, targets = (
            [words[text.word_ids[a:b]].tolist() for a, b in pairwise(text.offsets[begin : end + 1])]
            for text, words in zip(bitext, spellings, strict=True)
        )
        factors = list(map(_compute_factors, compute_similarities(sources, targets)))
        offsets = np.cumsum([0, *map(len, factors)])
        yield begin, end, EmissionWeights(np.concatenate(factors), offsets, begin)


def _choose_spellings(text: EncodedText, language: LanguageParameters) -> np.ndarray:
    """Returns each word's most frequent spelling in the training corpus, or else in `text`."""
    known, groups = language.spellings.group_by_word(), text.get_spellings().group_by_word()
    model_ids = language.get_form_ids(text.vocabulary)[:, 0].tolist()
    return np.array(
        [known.get(model_id, groups[n])[0][0] for n, model_id in enumerate(model_ids)], object
    )


def _compute_factors(similarities: np.ndarray) -> np.ndarray:
    weights = np.exp(_INVERSE_TEMPERATURE * similarities)
    directions = (
        np.insert(rows / rows.sum(1, keepdims=True) + _MIN_FACTOR, 0, _NULL_FACTOR, axis=1)
        for rows in (weights.T, weights)
    )
    return np.concatenate([rows.ravel() for rows in directions], dtype=np.float32)
