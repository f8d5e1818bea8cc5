"""Subclasses that tests import by name."""

import torch
from torch import nn
from torch.nn import functional

from srcmtm import Objective


class BagOfWords(Objective):
    """Predicts each word from its source's <LEN> state, with parameters of each supported kind."""

    loss_names = ("bag_loss",)

    def __init__(self, settings, weight=1.0):
        super().__init__(settings)
        self.weight, self.gain = weight, [nn.Parameter(torch.rand(()))]  # `gain` is a stored key.

    def create_modules(self, model):
        self.head = nn.Linear(model.config.width, len(model.token_embedding))

    def compute_extra_losses(self, prediction):
        sentences = prediction.sentences
        rows = sentences.source_bounds[prediction.sentence_indices, 0]
        logits = self.gain[0] * self.head(sentences.encoder_states[rows].to(self.head.weight.dtype))
        gold = prediction.gold.long()
        loss = functional.cross_entropy(logits, gold, ignore_index=-1, reduction="sum")
        return {"bag_loss": self.weight * loss}
