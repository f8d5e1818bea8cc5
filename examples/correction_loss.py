"""The correction loss of CMLMC (Huang, Perez and Volkovs 2022), and a search that uses it.

Mask-Predict trains on correct context, but decodes from its own words. Here the decoder also
learns to correct observed words that are its own first guesses. The paper takes both losses from
one pass, and changes the position embeddings too. This example adds a pass, and keeps the model.

srcmtm train --objective examples.correction_loss:CorrectionLoss --config CONFIG.toml --out RUN
srcmtm translate --model RUN --search examples.correction_loss:CorrectingSearch --iterations 4
"""

from dataclasses import replace
from typing import override

import torch
from torch import Tensor

from srcmtm import Objective, PaperMaskPredict, Prediction


class CorrectionLoss(Objective):
    loss_names = ("correction_loss",)
    replacement_probability = 0.3

    @override
    def compute_extra_losses(self, prediction: Prediction) -> dict[str, Tensor]:
        sentences = prediction.sentences
        assert sentences
        # 1. Predict every word from a fully masked target, as the first iteration of decoding does.
        with torch.no_grad():
            first_pass = sentences.decode(torch.full_like(sentences.tokens, sentences.mask_id))
            _, guesses = self.word_loss(first_pass)

        # 2. Replace some observed words. The row seeds make this independent of the rank count.
        uniform = (first_pass.rng_seeds & 0xFFFF) / 0x10000
        is_observed = sentences.tokens == sentences.gold  # False at masks and at padding.
        is_replaced = is_observed & (uniform < self.replacement_probability)
        second_pass = sentences.decode(torch.where(is_replaced, guesses, sentences.tokens))

        # 3. Predict the reference at those positions. A gold word of -1 adds no loss.
        gold = torch.where(is_replaced, sentences.gold, -1)
        loss, _ = self.word_loss(replace(second_pass, gold=gold))
        return {"correction_loss": loss}


class CorrectingSearch(PaperMaskPredict):
    """Each iteration may also change the words that it did not mask."""

    updates_observed = True
