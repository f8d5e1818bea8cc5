"""The interface between the trainer and an objective, and the steps that objectives share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.batch import Batch, DecoderPass, EncoderInput, MicroBatch
from srcmtm.data.shapes import DynamicShapes
from srcmtm.model.config import ModelMetadata
from srcmtm.model.packing import Ints, PaddedLengths
from srcmtm.model.transformer import Rows, Transformer
from srcmtm.text.tokenizer import Tokenizer
from srcmtm.training.objectives.objective import Objective, Prediction, Sentences
from srcmtm_kernels.attention.layout import Layout

type Metrics = Mapping[str, Tensor]
"""A scalar accumulator on the device for each name in `TrainingMethod.metric_names`."""


class MethodSetup(NamedTuple):
    tokenizer: Tokenizer
    max_length: int
    source_lengths: Ints
    target_lengths: Ints
    initial_metadata: ModelMetadata | None = None


class TrainingMethod(ABC):
    """The noise, the decoder passes and the heads of one value of `--objective`.

    `count_predictions` and `build_inputs` run on the host, and draw only from the seeds that they
    receive. `accumulate_gradients` reads no tensor's value, so a CUDA graph can replay it.
    """

    metric_names: tuple[str, ...] = ("word_loss", "length_loss", "review_loss", "review_hits")
    """Summed over all ranks. The log has those that end in `_loss`, and their total."""
    memory_factor = 1.0
    """The activation memory per target token, relative to self-review."""

    def __init__(self, objective: Objective, setup: MethodSetup) -> None:
        self.objective, self.settings = objective, objective.settings
        self.tokenizer = setup.tokenizer
        self.is_custom = type(objective) is not Objective
        for name in objective.loss_names:
            if not name.endswith("_loss") or name in (*self.metric_names, "dev_loss"):
                raise SrcmtmError(
                    f"loss_names must be a tuple of new names that end in _loss: {name}"
                )
            self.metric_names += (name,)

    @abstractmethod
    def get_metadata(self) -> dict[str, Any]:
        """Returns the fields of `ModelMetadata` that select and configure the search."""

    def count_predictions(self, target_lengths: Ints, rng_seeds: Ints) -> Ints:
        """Returns the prediction count of each sentence. Their total divides the losses."""
        return target_lengths + 1  # Every token, and the end of the sentence.

    @abstractmethod
    def build_inputs(
        self, micro_batches: Sequence[MicroBatch], shapes: DynamicShapes
    ) -> tuple[Sequence[Any], Sequence[DecoderPass]]:
        """Returns each micro-batch's tensors and each pass's layouts, padded by `shapes`."""

    @abstractmethod
    def accumulate_gradients(
        self, model: Transformer, batch: Batch, scale: Tensor, metrics: Metrics
    ) -> None:
        """Adds the gradient of `scale` times the loss to `.grad`, and the losses to `metrics`."""

    def compute_review_accuracy(self, totals: Mapping[str, float]) -> float | None:
        """`totals` has `metric_names` and `tokens`. Returns None if there is no review."""
        return None

    def sum_word_losses(self, prediction: Prediction, metrics: Metrics) -> tuple[Tensor, Tensor]:
        """Returns the word loss plus the extra losses, and the draft. Adds each to `metrics`."""
        total, tokens = self.objective.word_loss(prediction)
        metrics["word_loss"].add_(total.detach())
        losses, names = self.objective.compute_extra_losses(prediction), self.objective.loss_names
        if losses.keys() != {*names} or any(loss.ndim for loss in losses.values()):
            raise SrcmtmError(
                f"{type(self.objective).__name__}.compute_extra_losses must return one scalar for "
                f"each of loss_names, which is {names}, but its keys are {tuple(losses)}"
            )
        for name, loss in losses.items():
            metrics[name].add_(loss.detach())
            total = total + loss
        return total, tokens

    def build_custom_pass(
        self, shapes: DynamicShapes, target: PaddedLengths, source: PaddedLengths, causal: bool
    ) -> DecoderPass | None:
        """Returns the layouts for `Sentences`, which only a subclass of `Objective` gets."""
        groups = [(target, source, causal)]
        return DecoderPass.from_groups(shapes, "custom", groups) if self.is_custom else None

    def create_sentences(
        self,
        model: Transformer,
        encoded: tuple[Tensor, list[Tensor]],
        target: Rows,
        gold: Tensor,
        layouts: DecoderPass,
    ) -> Sentences:
        """`encoded` has the encoder's states and the decoder's memory."""
        (states, memory), (layout, cross, _) = encoded, layouts
        assert isinstance(cross, Layout)

        def decode(tokens: Tensor) -> Prediction:
            assert target.rng_seeds is not None
            hidden = model.decode(target._replace(tokens=tokens.int()), layout, memory, cross)
            head, bias = model.token_embedding, model.logit_bias
            sentences = self.create_sentences(model, encoded, target, gold, layouts)
            return Prediction(hidden, head, gold, target.rng_seeds, bias, sentences)

        target_bounds, source_bounds = cross.sentences[:-2, :4].long().chunk(2, dim=1)
        mask_id = self.tokenizer.mask_id
        return Sentences(states, source_bounds, target_bounds, target.tokens, gold, mask_id, decode)


def run_backward(loss: Tensor, scale: Tensor) -> None:
    """Does nothing for the dev loss, which is computed without gradients."""
    if torch.is_grad_enabled():
        loss.backward(scale)


class EncoderActivations:
    """A micro-batch's encoder output, whose backward is deferred until after its decoder passes."""

    def __init__(self, model: Transformer, source: EncoderInput) -> None:
        self.states = model.encode(source.rows, source.layout)
        self._projected = model.project_memory(self.states)
        # Leaf tensors, which accumulate the gradients of several decoder passes.
        self.memory = [layer.detach().requires_grad_() for layer in self._projected]
        for layer in self.memory:
            layer.grad_dtype = None  # Lets the attention kernel accumulate into `.grad`.
        self._detached_states: Tensor | None = None

    def get_leaves(self) -> tuple[Tensor, list[Tensor]]:
        """Returns the states and the memory, for a loss whose backward precedes the encoder's."""
        if self._detached_states is None:
            self._detached_states = self.states.detach().requires_grad_()
        return self._detached_states, self.memory

    def backward(self, *extra_outputs: tuple[Tensor, Tensor]) -> None:
        """`extra_outputs` are other tensors computed from `states`, each with its gradient."""
        if not torch.is_grad_enabled():
            return
        gradients = [layer.grad for layer in self.memory]
        pairs = [*extra_outputs, *zip(self._projected, gradients, strict=True)]
        if self._detached_states is not None and self._detached_states.grad is not None:
            pairs.append((self.states, self._detached_states.grad))
        torch.autograd.backward([output for output, _ in pairs], [grad for _, grad in pairs])
