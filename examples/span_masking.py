"""Choosing which words to mask in training: one contiguous span in each sentence.

python examples/span_masking.py CONFIG.toml RUN
"""

import sys
from typing import override

import numpy as np

from srcmtm import Objective, load_settings, train


class SpanMasking(Objective):
    """Masks the words nearest to a random position. The mask count is unchanged."""

    @override
    def mask_scores(
        self, words: np.ndarray, lengths: np.ndarray, uniform: np.ndarray
    ) -> np.ndarray:
        distances = []
        for draws in np.split(uniform, np.cumsum(lengths)[:-1]):
            center = draws.argmin()  # Uniform over the positions of the sentence.
            distances.append(np.abs(np.arange(len(draws)) - center))
        return np.concatenate(distances)


if __name__ == "__main__":
    settings = load_settings(config=sys.argv[1])
    print(train(settings, sys.argv[2], SpanMasking(settings.objective)))
