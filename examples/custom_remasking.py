"""Mask-Predict with a custom rule, which re-masks low-probability tokens and their neighbours.

python examples/custom_remasking.py RUN < test.en
"""

import math
import sys
from typing import override

from torch import Tensor
from torch.nn import functional

from srcmtm import PaperMaskPredict, Translator


class MaskNeighbours(PaperMaskPredict):
    @override
    def to_mask(self, log_probs: Tensor, t: int) -> Tensor:
        uncertain = (log_probs < math.log(0.5)).float()
        dilated = functional.max_pool1d(uncertain[None], kernel_size=3, stride=1, padding=1)[0]
        positions = dilated.nonzero()[:, 0]
        # Each iteration masks fewer tokens, so the masked ones have more context.
        return positions[log_probs[positions].argsort()][: len(super().to_mask(log_probs, t))]


if __name__ == "__main__":
    translator = Translator.load(sys.argv[1])
    search = MaskNeighbours(iterations=6, length_beam=3)
    print(*translator.translate(sys.stdin.read().split("\n")[:-1], search=search), sep="\n")
