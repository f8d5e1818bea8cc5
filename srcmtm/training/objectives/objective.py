"""The losses and the masking that a user can replace, by subclassing `Objective`."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from srcmtm.common.extensions import check_overrides
from srcmtm.data.noise import IGNORED
from srcmtm.model.packing import Ints
from srcmtm.model.transformer import Transformer
from srcmtm.training.objectives.identity import describe_value
from srcmtm.training.settings import ObjectiveSettings
from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.review_loss import review_loss
from srcmtm_kernels.vocabulary_head import token_loss


@dataclass(frozen=True)
class Sentences:
    """A micro-batch's packed sentences. Padding adds empty sentences, and rows after the last."""

    encoder_states: Tensor
    """H_enc, [source rows, width]. Each source begins with <LEN>."""
    source_bounds: Tensor
    """[sentences, 2]: the start and the end of each sentence's rows."""
    target_bounds: Tensor
    tokens: Tensor
    """The decoder's input, [target rows]."""
    gold: Tensor
    mask_id: int
    decode: Callable[[Tensor], Prediction]
    """Runs the decoder on other `tokens`, and returns its output at every target row."""

    @property
    def indices(self) -> Tensor:
        """The sentence of each target row. Padding rows have the last one, which is empty."""
        rows = torch.arange(len(self.tokens), device=self.tokens.device)
        return torch.searchsorted(self.target_bounds[:-1, 1].long().contiguous(), rows, right=True)


@dataclass(frozen=True)
class Prediction:
    """The decoder's output at the words to predict. Padding rows have a gold word of -1."""

    hidden: Tensor
    """H_dec, [rows, width]."""
    head: Tensor
    """W1, [vocabulary, width]."""
    gold: Tensor
    rng_seeds: Tensor
    """One random int32 for each row, independent of how the update is split."""
    bias: Tensor | None = None
    """The constant logit bias of a pretrained model."""
    sentences: Sentences | None = None
    """Always set for a subclass of `Objective`."""
    rows: Tensor | None = None
    """The index of each row in `sentences.tokens`, or None if they are the same rows."""

    @property
    def sentence_indices(self) -> Tensor:
        assert self.sentences
        indices = self.sentences.indices
        return indices if self.rows is None else indices.index_select(0, self.rows)

    def logits(self) -> Tensor:
        """Eq. 5 before the softmax: [rows, vocabulary], in float32."""
        logits = upcast_tensor(self.hidden @ self.head.T)
        return logits if self.bias is None else logits + self.bias.detach()


@dataclass(frozen=True)
class ReviewOutput:
    """The reviewer's output at every word of a draft. Padding rows have a gold word of -1."""

    hidden: Tensor
    """H_rev of Eq. 7, [rows, width]."""
    head: Tensor
    """W2, [width]."""
    bias: Tensor
    draft: Tensor
    gold: Tensor
    sentences: Sentences | None = None

    def logits(self) -> Tensor:
        """Eq. 6 before the sigmoid: [rows], in float32."""
        return upcast_tensor(self.hidden) @ self.head + self.bias


class Objective:
    """The terms of Eq. 10. `settings.name` selects the method that calls them.

    Each loss is a sum over rows. The trainer divides by the predicted words of the whole update,
    so that the result does not depend on how the update is split.
    """

    loss_names: tuple[str, ...] = ()
    """The keys that `compute_extra_losses` returns. Each ends in `_loss`, and is logged."""
    created_attributes: frozenset[str] = frozenset()
    """The names that `create_modules` added, which do not identify a run."""

    def __init__(self, settings: ObjectiveSettings) -> None:
        check_overrides(type(self))
        self.settings = settings
        # A subclass may branch on a tensor's values, which a CUDA graph would not replay.
        self.replayable = type(self) is Objective

    def create_modules(self, model: Transformer) -> None:
        """Called before training, with a seeded RNG. Modules in attributes are then trained."""

    def masked_counts(self, lengths: Ints, uniform: np.ndarray) -> Ints:
        """Returns the mask count of each sentence. `uniform` has one draw from [0, 1) for each."""
        return 1 + (uniform * lengths).astype(np.int64)

    def mask_scores(self, words: Ints, lengths: Ints, uniform: np.ndarray) -> np.ndarray:
        """Returns a score for each word. The lowest-scoring words of each sentence are masked.

        `words` has the concatenated target sentences, and `uniform` has one draw for each word.
        """
        return uniform

    def word_loss(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """L_dec of Eq. 2 and 5, and the draft word ŷ for each row."""
        seeds = prediction.rng_seeds if self.settings.draft == "sample" else None
        inputs = prediction.hidden, prediction.head, prediction.gold
        return token_loss(*inputs, self.settings.label_smoothing, seeds, prediction.bias)

    def compute_extra_losses(self, prediction: Prediction) -> dict[str, Tensor]:
        """Returns further terms of the loss, by the names in `loss_names`."""
        return {}

    def length_loss(self, logits: Tensor, lengths: Tensor) -> Tensor:
        """L_len of Eq. 9. Column i is the logit of length i + 1, and padding has length 0."""
        classes = lengths.long() - 1
        loss = functional.cross_entropy(logits, classes, ignore_index=IGNORED, reduction="sum")
        return self.settings.length_weight * loss

    def review_loss(self, review: ReviewOutput) -> tuple[Tensor, Tensor]:
        """L_rev of Eq. 6 and 8, and the count of correctly classified words."""
        loss, hits = review_loss(review.hidden, review.head, review.bias, review.draft, review.gold)
        return self.settings.review_weight * loss, hits

    def parameters(self) -> dict[str, Any]:
        """Returns what must not change on resume: by default, the attributes of a subclass."""
        attributes: dict[str, Any] = {}
        for cls in reversed([cls for cls in type(self).__mro__ if cls is not Objective]):
            attributes |= {
                name: value
                for name, value in vars(cls).items()
                if not (name.startswith("__") or inspect.isroutine(value))
                and not inspect.isdatadescriptor(value)
            }
        attributes |= vars(self)
        excluded = {"settings", "replayable", "created_attributes", *self.created_attributes}
        return {name: attributes[name] for name in attributes.keys() - excluded}

    def get_identity(self, run_settings: ObjectiveSettings) -> dict[str, str]:
        """Returns the entries that run.json must store in addition to `run_settings`."""
        changed_settings = {
            f"settings.{name}": value
            for name, value in asdict(self.settings).items()
            if value != getattr(run_settings, name) and not name.startswith("subclass")
        }
        return {
            "objective.class": type(self).__qualname__,
            "objective.parameters": describe_value(changed_settings | self.parameters()),
        }
