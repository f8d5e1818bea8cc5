"""Mask-Predict (Ghazvininejad et al. 2019): predict the masked tokens and the target length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from srcmtm.common.errors import SrcmtmError
from srcmtm.data.batch import (
    Batch,
    DecoderPass,
    EncoderInput,
    MicroBatch,
    build_encoder_input,
    pad_rows,
)
from srcmtm.data.noise import (
    IGNORED,
    RngStream,
    derive_token_seeds,
    draw_uniform,
    select_lowest_scores,
)
from srcmtm.data.shapes import DynamicShapes
from srcmtm.model.packing import Ints, Packed, PaddedLengths, pad_to_tensor
from srcmtm.model.transformer import OutputRows, Rows, Transformer
from srcmtm.training.objectives.method import (
    EncoderActivations,
    Metrics,
    TrainingMethod,
    run_backward,
)
from srcmtm.training.objectives.objective import Prediction, Sentences
from srcmtm_kernels.offsets import compute_offsets
from srcmtm_kernels.rng import derive_key


class MaskPredictInputs(NamedTuple):
    source: EncoderInput
    length_rows: Tensor
    """The indices of the encoder's <LEN> rows."""
    lengths: Tensor
    target: Rows
    """The decoder input, with <mask> at `masked_rows`."""
    masked_rows: Tensor
    masked_gold: Tensor
    draft_seeds: Tensor
    custom: tuple[Tensor, DecoderPass] | None = None
    """For a subclass of `Objective`: the gold token of every row, and the layouts."""


class MaskedBatch(NamedTuple):
    """A masked micro-batch, with the host arrays from which its layouts are built."""

    inputs: MaskPredictInputs
    token_seeds: Ints
    masked_rows: Ints
    source_lengths: PaddedLengths
    target_lengths: PaddedLengths
    masked_counts: PaddedLengths

    def build_output_rows(self, shapes: DynamicShapes) -> OutputRows:
        """Only the masked rows reach the vocabulary head."""
        layout = shapes.build_layout("masked", self.masked_counts.queries, self.source_lengths.keys)
        return OutputRows(self.inputs.masked_rows, layout)


class MaskPredictMethod(TrainingMethod):
    def get_metadata(self) -> dict[str, Any]:
        return {"decoding": "mask-predict", "reviews": False}

    def count_predictions(self, target_lengths: Ints, rng_seeds: Ints) -> Ints:
        uniform = draw_uniform(rng_seeds, RngStream.MASK_COUNT)
        counts = np.asarray(self.objective.masked_counts(target_lengths.copy(), uniform))
        prefix = f"{type(self.objective).__name__}.masked_counts must return"
        if counts.dtype.kind not in "iu" or counts.shape != target_lengths.shape:
            raise SrcmtmError(
                f"{prefix} one integer for each of {len(uniform)} sentences, "
                f"not {counts.dtype} values of shape {counts.shape}"
            )
        if len(invalid := np.flatnonzero((counts < 1) | (counts > target_lengths))):
            raise SrcmtmError(
                f"{prefix} from 1 to a sentence's length, "
                f"not {counts[invalid[0]]} for a length of {target_lengths[invalid[0]]}"
            )
        return counts.astype(np.int64)

    def build_inputs(
        self, micro_batches: Sequence[MicroBatch], shapes: DynamicShapes
    ) -> tuple[Sequence[Any], Sequence[DecoderPass]]:
        batches, passes = [self.mask_targets(pairs, shapes) for pairs in micro_batches], []
        for batch in batches:
            group = batch.target_lengths, batch.source_lengths, False
            layouts = DecoderPass.from_groups(shapes, "single", [group])
            passes.append(layouts._replace(output_rows=batch.build_output_rows(shapes)))
        return [batch.inputs for batch in batches], passes

    def mask_targets(self, pairs: MicroBatch, shapes: DynamicShapes) -> MaskedBatch:
        target, counts = pairs.target, pairs.prediction_counts
        seeds = derive_token_seeds(pairs.rng_seeds, target.lengths)
        masked = select_lowest_scores(self._get_mask_scores(target, seeds), target.lengths, counts)
        observed = Packed(target.tokens.copy(), target.lengths)
        observed.tokens[masked] = self.tokenizer.mask_id

        source, source_lengths = build_encoder_input(pairs, self.tokenizer, shapes)
        target_lengths = shapes.pad_lengths("target", target.lengths)
        masked_counts = shapes.pad_lengths("masked", counts)
        row_count = int(target_lengths.queries.sum())
        masked_count = int(masked_counts.queries.sum())
        sentence_count = shapes.pad_sentence_count(len(target.lengths))
        length_rows = compute_offsets(pairs.source.lengths + 1)[:-1]
        inputs = MaskPredictInputs(
            source=source,
            length_rows=pad_to_tensor(length_rows, sentence_count, len(source.rows.tokens) - 1),
            lengths=pad_to_tensor(target.lengths, sentence_count, 0),
            target=pad_rows(observed, derive_key(seeds, RngStream.PREDICT), row_count),
            masked_rows=pad_to_tensor(masked, masked_count, row_count - 1),
            masked_gold=pad_to_tensor(target.tokens[masked], masked_count, IGNORED),
            draft_seeds=pad_to_tensor(derive_key(seeds[masked], RngStream.DRAFT), masked_count, 0),
        )
        if layouts := self.build_custom_pass(shapes, target_lengths, source_lengths, False):
            gold = pad_to_tensor(target.tokens, row_count, IGNORED)
            inputs = inputs._replace(custom=(gold, layouts))
        return MaskedBatch(inputs, seeds, masked, source_lengths, target_lengths, masked_counts)

    def accumulate_gradients(
        self, model: Transformer, batch: Batch, scale: Tensor, metrics: Metrics
    ) -> None:
        for inputs, (layout, cross, outputs) in zip(batch.micro_batches, batch.passes, strict=True):
            encoder = EncoderActivations(model, inputs.source)
            hidden = model.decode(inputs.target, layout, encoder.memory, cross, outputs)
            run_backward(self.compute_word_loss(model, inputs, encoder, hidden, metrics)[0], scale)
            length_loss = self.compute_length_loss(model, inputs, encoder.states, metrics)
            encoder.backward((length_loss, scale))

    def compute_word_loss(
        self,
        model: Transformer,
        inputs: MaskPredictInputs,
        encoder: EncoderActivations,
        hidden: Tensor,
        metrics: Metrics,
    ) -> tuple[Tensor, Tensor]:
        labels = inputs.masked_gold, inputs.draft_seeds
        sentences = self.get_sentences(model, inputs, encoder)
        prediction = Prediction(
            hidden, model.token_embedding, *labels, sentences=sentences, rows=inputs.masked_rows
        )
        return self.sum_word_losses(prediction, metrics)

    def get_sentences(
        self, model: Transformer, inputs: MaskPredictInputs, encoder: EncoderActivations
    ) -> Sentences | None:
        if inputs.custom is None:
            return None
        return self.create_sentences(model, encoder.get_leaves(), inputs.target, *inputs.custom)

    def compute_length_loss(
        self, model: Transformer, inputs: MaskPredictInputs, states: Tensor, metrics: Metrics
    ) -> Tensor:
        logits = model.compute_length_logits(states, inputs.length_rows)
        loss = self.objective.length_loss(logits, inputs.lengths)
        metrics["length_loss"].add_(loss.detach())
        return loss

    def _get_mask_scores(self, target: Packed, token_seeds: Ints) -> np.ndarray:
        uniform = draw_uniform(token_seeds, RngStream.MASK_CHOICE)
        if not len(uniform):  # Subclasses need not handle an empty micro-batch.
            return uniform
        words, lengths = target.tokens.copy(), target.lengths.copy()
        scores = np.asarray(self.objective.mask_scores(words, lengths, uniform))
        if scores.dtype.kind not in "biuf" or scores.shape != words.shape or np.isnan(scores).any():
            raise SrcmtmError(
                f"{type(self.objective).__name__}.mask_scores must return one number, never NaN, "
                f"for each of {len(words)} words"
            )
        return scores
