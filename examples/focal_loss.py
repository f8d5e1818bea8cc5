"""Training with a custom objective: focal loss on the masked words.

python examples/focal_loss.py CONFIG.toml RUN
"""

import sys
from typing import override

from torch import Tensor
from torch.nn import functional

from srcmtm import Objective, Prediction, load_settings, train
from srcmtm.training.settings import ObjectiveSettings


class FocalLoss(Objective):
    """Weights each word by (1 - p)^γ. The length loss and the review are unchanged."""

    def __init__(self, settings: ObjectiveSettings, gamma: float = 2.0) -> None:
        super().__init__(settings)
        self.gamma = gamma

    @override
    def word_loss(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        logits = prediction.logits()
        # Padding rows have the gold word -1, and therefore a loss of 0.
        losses = functional.cross_entropy(
            logits, prediction.gold.long(), ignore_index=-1, reduction="none"
        )
        weights = (1 - (-losses).exp()) ** self.gamma
        return (weights * losses).sum(), logits.argmax(1)


if __name__ == "__main__":
    settings = load_settings(config=sys.argv[1])
    print(train(settings, sys.argv[2], FocalLoss(settings.objective)))
