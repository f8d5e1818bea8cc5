"""Each source subword's likely translations, for the decoder's shortlist and for placing markup."""

from typing import NamedTuple, Self

import numpy as np

from srcmtm.common.validation import Arrays, check_layout, check_no_zero_run, check_range, require

TRANSLATION_COUNT = 64
FREQUENT_COUNT = 192
_LEVELS_PER_OCTAVE, _ZERO_LEVEL = 16, 255
_LEVEL_PROBABILITIES = np.append(2 ** (-np.arange(_ZERO_LEVEL) / _LEVELS_PER_OCTAVE), 0)


class Lexicon(NamedTuple):
    translations: np.ndarray
    """[vocabulary, TRANSLATION_COUNT], most probable first, padded with the row's source id."""
    probabilities: np.ndarray
    frequent: np.ndarray
    """Target subwords that are on every shortlist."""

    @classmethod
    def from_counts(
        cls, sources: np.ndarray, targets: np.ndarray, counts: np.ndarray, frequencies: np.ndarray
    ) -> Self:
        """Takes pairs of subwords with their `counts`, and the target subwords' `frequencies`."""
        size = len(frequencies)
        order = np.lexsort((targets, -counts, sources))
        sources, targets, counts = sources[order], targets[order], counts[order]
        normalized = counts / np.maximum(np.bincount(sources, counts, size)[sources], 1e-30)
        ranks = np.arange(len(sources)) - np.searchsorted(sources, sources)
        kept = ranks < TRANSLATION_COUNT - 1  # One padding entry lets the decoder copy the subword.
        translations, probabilities = _create_padding(size)
        translations[sources[kept], ranks[kept]] = targets[kept]
        probabilities[sources[kept], ranks[kept]] = normalized[kept]
        frequent = np.argsort(-frequencies, kind="stable")[:FREQUENT_COUNT]
        return cls(translations, probabilities, frequent.astype(np.int32))

    def to_compact(self) -> dict[str, np.ndarray]:
        """The export format: no padding, and one byte for each probability, accurate to 2.2%."""
        size = len(self.translations)
        is_used = (self.translations != np.arange(size)[:, None]) | (self.probabilities > 0)
        counts = (is_used * np.arange(1, TRANSLATION_COUNT + 1, dtype=np.uint8)).max(1)
        kept = np.arange(TRANSLATION_COUNT) < counts[:, None]
        levels = -_LEVELS_PER_OCTAVE * np.log2(self.probabilities[kept].clip(1e-30), dtype=float)
        return {
            "counts": counts,
            "translations": self.translations[kept].astype(np.min_scalar_type(size - 1)),
            "levels": np.rint(levels).clip(0, _ZERO_LEVEL).astype(np.uint8),
            "frequent": self.frequent,
        }

    @classmethod
    def from_compact(cls, arrays: Arrays, vocabulary_size: int) -> Self:
        """Raises ValueError if the shapes or dtypes of `arrays` are inconsistent."""
        check_layout(arrays, {"counts": (vocabulary_size,)}, np.uint8)
        kept = np.arange(TRANSLATION_COUNT) < arrays["counts"][:, None]
        shape = (int(arrays["counts"].sum()),)
        check_layout(arrays, {"translations": shape}, np.min_scalar_type(vocabulary_size - 1).type)
        check_layout(arrays, {"levels": shape}, np.uint8)
        translations, probabilities = _create_padding(vocabulary_size)
        translations[kept] = arrays["translations"]
        probabilities[kept] = _LEVEL_PROBABILITIES.astype(np.float32)[arrays["levels"]]
        return cls(translations, probabilities, arrays["frequent"])

    def quantize(self) -> Self:
        """Rounds the probabilities as an export does."""
        return self.from_compact(self.to_compact(), len(self.translations))

    def validate(self, vocabulary_size: int) -> None:
        """Raises ValueError. The decoder indexes with these ids without a bounds check."""
        arrays, shape = self._asdict(), (vocabulary_size, TRANSLATION_COUNT)
        check_layout(arrays, {"translations": shape, "frequent": (self.frequent.size,)}, np.int32)
        check_layout(arrays, {"probabilities": shape}, np.float32)
        for name in ("translations", "frequent"):
            check_range(name, arrays[name], 0, vocabulary_size - 1)
        check_range("probabilities", self.probabilities, 0, 1)
        require(self.frequent.size, "frequent is empty")
        check_no_zero_run("frequent", self.frequent)
        check_no_zero_run("translations", self.translations[1:])  # Row 0 is padded with id 0.

    def merge(self, other: Lexicon) -> Self:
        """For fine-tuning, whose corpus may cover only a small part of the vocabulary."""
        size = len(self.translations)
        targets = np.hstack([self.translations, other.translations])
        pairs, indices = np.unique(np.arange(size)[:, None] * size + targets, return_inverse=True)
        weights = np.hstack([self.probabilities, other.probabilities])
        counts = np.bincount(indices.ravel(), weights.ravel())
        merged = self.from_counts(pairs // size, pairs % size, counts, np.zeros(size))
        return merged._replace(frequent=np.union1d(self.frequent, other.frequent))

    def get_probabilities(self, source: list[int], target: list[int]) -> np.ndarray:
        """[source subwords, target subwords]"""
        matches = self.translations[source][:, :, None] == np.array(target, np.int32)
        return (matches * self.probabilities[source][:, :, None]).sum(1)


def _create_padding(size: int) -> tuple[np.ndarray, np.ndarray]:
    source_ids = np.arange(size, dtype=np.int32).repeat(TRANSLATION_COUNT).reshape(size, -1)
    return source_ids, np.zeros(source_ids.shape, np.float32)
