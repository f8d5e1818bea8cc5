"""Self-review (Xie et al. 2020): Mask-Predict, and a causal pass that classifies the draft tokens.

The review reads the decoder's predictions, so one pass cannot both predict and review a sentence.
It can predict and review different sentences, because the weights are constant within an update.
So n micro-batches take n + 1 decoder passes:

    pass 1      predict(1)
    pass i      predict(i), bidirectional, and review(i - 1), causal
    pass n + 1  review(n)

paper.py has the same loss in plain PyTorch.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from srcmtm.data.batch import Batch, DecoderPass, MicroBatch, build_self_layout
from srcmtm.data.noise import IGNORED, RngStream, inject_errors
from srcmtm.data.shapes import DynamicShapes
from srcmtm.model.packing import pad_to_tensor
from srcmtm.model.transformer import OutputRows, Rows, Transformer
from srcmtm.training.objectives.mask_predict import (
    MaskedBatch,
    MaskPredictInputs,
    MaskPredictMethod,
)
from srcmtm.training.objectives.method import EncoderActivations, Metrics, run_backward
from srcmtm.training.objectives.objective import ReviewOutput
from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.rng import derive_key


class SelfReviewInputs(NamedTuple):
    masked: MaskPredictInputs
    gold: Tensor
    review_seeds: Tensor
    injected_errors: Tensor
    """Tokens that overwrite the draft, or IGNORED."""


class _ActiveBatch:
    """A micro-batch between its encoder's forward and backward passes."""

    draft: Tensor

    def __init__(self, model: Transformer, inputs: SelfReviewInputs) -> None:
        self.inputs, self.encoder = inputs, EncoderActivations(model, inputs.masked.source)


class SelfReviewMethod(MaskPredictMethod):
    def get_metadata(self) -> dict[str, Any]:
        return {"decoding": "mask-predict", "reviews": True}

    def compute_review_accuracy(self, totals: Mapping[str, float]) -> float:
        return totals["review_hits"] / totals["tokens"]

    def build_inputs(
        self, micro_batches: Sequence[MicroBatch], shapes: DynamicShapes
    ) -> tuple[list[SelfReviewInputs], list[DecoderPass]]:
        batches = [self.mask_targets(pairs, shapes) for pairs in micro_batches]
        inputs = [self._extend_inputs(micro_batches[i], batch) for i, batch in enumerate(batches)]
        return inputs, self.build_passes(batches, shapes)

    def build_passes(self, batches: list[MaskedBatch], shapes: DynamicShapes) -> list[DecoderPass]:
        # The prediction and the review of a micro-batch share one cross-attention layout.
        cross = [
            shapes.build_layout("cross", batch.target_lengths.queries, batch.source_lengths.keys)
            for batch in batches
        ]
        first = build_self_layout(shapes, "single", [(batches[0].target_lengths, False)])
        passes = [DecoderPass(first, cross[0], batches[0].build_output_rows(shapes))]
        for i in range(1, len(batches)):
            layouts = cross[i], cross[i - 1]
            passes.append(_build_mixed_pass(batches[i], batches[i - 1], layouts, shapes))
        last = build_self_layout(shapes, "single", [(batches[-1].target_lengths, True)])
        return [*passes, DecoderPass(last, cross[-1])]

    def _extend_inputs(self, pairs: MicroBatch, batch: MaskedBatch) -> SelfReviewInputs:
        row_count, rate = len(batch.inputs.target.tokens), self.settings.planted_errors
        errors = inject_errors(pairs.target, batch.token_seeds, rate, pairs.target_corpus)
        errors[batch.masked_rows] = IGNORED  # The model's predictions are always reviewed.
        return SelfReviewInputs(
            batch.inputs,
            pad_to_tensor(pairs.target.tokens, row_count, IGNORED),
            pad_to_tensor(derive_key(batch.token_seeds, RngStream.REVIEW), row_count, 0),
            pad_to_tensor(errors, row_count, IGNORED),
        )

    def accumulate_gradients(
        self, model: Transformer, batch: Batch, scale: Tensor, metrics: Metrics
    ) -> None:
        reviewed = None
        for inputs, layouts in zip([*batch.micro_batches, None], batch.passes, strict=True):
            predicted = _ActiveBatch(model, inputs) if inputs else None
            run_backward(
                self._run_decoder_pass(model, predicted, reviewed, layouts, metrics), scale
            )
            if reviewed:
                states = reviewed.encoder.states
                loss = self.compute_length_loss(model, reviewed.inputs.masked, states, metrics)
                reviewed.encoder.backward((loss, scale))
            reviewed = predicted

    def _run_decoder_pass(
        self,
        model: Transformer,
        predicted: _ActiveBatch | None,
        reviewed: _ActiveBatch | None,
        layouts: DecoderPass,
        metrics: Metrics,
    ) -> Tensor:
        groups = [(predicted.inputs.masked.target, predicted.encoder.memory)] if predicted else []
        if reviewed:
            groups.append(self._build_review_group(model, reviewed))
        row_groups, memories = zip(*groups, strict=True)
        rows = Rows(*map(_concatenate, zip(*row_groups, strict=True)))
        memory = list(zip(*memories, strict=True))
        layout, cross, output_rows = layouts
        hidden = model.decode(rows, layout, memory, cross, output_rows)
        if predicted and reviewed:
            sizes = [len(predicted.inputs.masked.masked_rows), len(reviewed.draft)]
            first, second = hidden.split(sizes)
            loss = self._predict_draft(model, predicted, first, metrics)
            return loss + self._review_draft(model, reviewed, second, metrics)
        if predicted:
            return self._predict_draft(model, predicted, hidden, metrics)
        assert reviewed
        return self._review_draft(model, reviewed, hidden, metrics)

    def _build_review_group(
        self, model: Transformer, batch: _ActiveBatch
    ) -> tuple[Rows, list[Tensor]]:
        positions, memory = batch.inputs.masked.target.positions, batch.encoder.memory
        tokens = model.build_review_input(batch.draft, positions, self.tokenizer.boundary_id)
        if self.settings.detach_encoder:
            memory = model.project_memory(batch.encoder.states.detach())
        return Rows(tokens, positions, batch.inputs.review_seeds), memory

    def _predict_draft(
        self, model: Transformer, batch: _ActiveBatch, hidden: Tensor, metrics: Metrics
    ) -> Tensor:
        masked, errors = batch.inputs.masked, batch.inputs.injected_errors
        loss, tokens = self.compute_word_loss(model, masked, batch.encoder, hidden, metrics)
        draft = masked.target.tokens.scatter(0, masked.masked_rows.long(), tokens.int())
        batch.draft = torch.where(errors == IGNORED, draft, errors)
        return loss

    def _review_draft(
        self, model: Transformer, batch: _ActiveBatch, hidden: Tensor, metrics: Metrics
    ) -> Tensor:
        head = model.review_head, model.review_bias
        sentences = self.get_sentences(model, batch.inputs.masked, batch.encoder)
        review = ReviewOutput(hidden, *head, batch.draft, batch.inputs.gold, sentences)
        loss, correct_count = self.objective.review_loss(review)
        metrics["review_loss"].add_(loss.detach())
        metrics["review_hits"].add_(correct_count)
        return loss


def _build_mixed_pass(
    predicted: MaskedBatch,
    reviewed: MaskedBatch,
    cross: tuple[Layout, Layout],
    shapes: DynamicShapes,
) -> DecoderPass:
    """Predicted rows precede reviewed rows. The output has the masked and the reviewed rows."""
    groups = [(predicted.target_lengths, False), (reviewed.target_lengths, True)]
    start, count = len(predicted.inputs.target.tokens), len(reviewed.inputs.target.tokens)
    masked = predicted.build_output_rows(shapes)
    assert isinstance(masked.source_layout, Layout)
    rows = torch.cat([masked.rows, torch.arange(start, start + count, dtype=torch.int32)])
    output_rows = OutputRows(rows, (masked.source_layout, cross[1]))
    return DecoderPass(build_self_layout(shapes, "mixed", groups), cross, output_rows)


def _concatenate(tensors: tuple[Tensor, ...]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
