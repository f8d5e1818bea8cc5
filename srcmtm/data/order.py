"""Assigns sentences to updates, as a function of only the seed and the update index."""

import numpy as np

from srcmtm.model.packing import Ints


def split_evenly(lengths: np.ndarray, count: int) -> Ints:
    """The bounds of `count` consecutive ranges of sentences with nearly equal token counts."""
    ends = np.cumsum(lengths)
    thresholds = np.arange(1, count) * (lengths.sum() / count)
    return np.concatenate(([0], np.searchsorted(ends - lengths / 2, thresholds), [len(lengths)]))


class EpochOrder:
    """Each epoch shuffles the whole corpus and splits it into updates of equal size.

    Packed batches have no padding to save, so nothing is sorted by length.
    """

    def __init__(self, target_lengths: Ints, batch_tokens: int, seed: int) -> None:
        self._lengths, self._seed = target_lengths.astype(np.int16), seed
        self.updates_per_epoch = min(
            -(-int(target_lengths.sum()) // batch_tokens), len(target_lengths)
        )
        self._epoch = -1

    def get_indices(self, update: int) -> Ints:
        """The sentence indices of `update`, which counts from 0."""
        epoch, index = divmod(update, self.updates_per_epoch)
        if epoch != self._epoch:
            self._order = np.random.default_rng([self._seed, epoch]).permutation(len(self._lengths))
            bounds = split_evenly(self._lengths[self._order], self.updates_per_epoch)
            # A sentence that is longer than a whole batch must not leave the next one empty.
            updates = np.arange(len(bounds))
            surplus = np.maximum.accumulate(bounds - updates)
            self._bounds = np.minimum(surplus, len(self._order) - self.updates_per_epoch) + updates
            self._epoch = epoch
        return self._order[self._bounds[index] : self._bounds[index + 1]]
