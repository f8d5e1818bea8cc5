"""A left-to-right model: the decoder reads the boundary token and the target, causally masked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from srcmtm.data.batch import (
    Batch,
    DecoderPass,
    EncoderInput,
    MicroBatch,
    build_encoder_input,
    pad_rows,
)
from srcmtm.data.noise import IGNORED, RngStream, derive_token_seeds
from srcmtm.data.shapes import DynamicShapes
from srcmtm.model.packing import pad_to_tensor
from srcmtm.model.transformer import Rows, Transformer
from srcmtm.training.objectives.method import (
    EncoderActivations,
    Metrics,
    TrainingMethod,
    run_backward,
)
from srcmtm.training.objectives.objective import Prediction
from srcmtm_kernels.rng import derive_key


class AutoregressiveInputs(NamedTuple):
    source: EncoderInput
    target: Rows
    next_tokens: Tensor
    draft_seeds: Tensor


class AutoregressiveMethod(TrainingMethod):
    def get_metadata(self) -> dict[str, Any]:
        return {"decoding": "beam-search", "reviews": False}

    def build_inputs(
        self, micro_batches: Sequence[MicroBatch], shapes: DynamicShapes
    ) -> tuple[list[AutoregressiveInputs], list[DecoderPass]]:
        inputs, passes, boundary_id = [], [], self.tokenizer.boundary_id
        for pairs in micro_batches:
            source, source_lengths = build_encoder_input(pairs, self.tokenizer, shapes)
            shifted, gold = pairs.target, pairs.target.append_token(boundary_id)
            for token in reversed(self.tokenizer.target_prefix):  # It is given, not predicted.
                shifted, gold = shifted.prepend_token(token), gold.prepend_token(IGNORED)
            shifted = shifted.prepend_token(boundary_id)
            lengths = shapes.pad_lengths("target", shifted.lengths)
            seeds = derive_token_seeds(pairs.rng_seeds, shifted.lengths)
            size = int(lengths.queries.sum())
            target = pad_rows(shifted, derive_key(seeds, RngStream.PREDICT), size)
            next_tokens = pad_to_tensor(gold.tokens, size, IGNORED)
            draft_seeds = pad_to_tensor(derive_key(seeds, RngStream.DRAFT), size, 0)
            inputs.append(AutoregressiveInputs(source, target, next_tokens, draft_seeds))
            passes += [DecoderPass.from_groups(shapes, "causal", [(lengths, source_lengths, True)])]
        return inputs, passes

    def accumulate_gradients(
        self, model: Transformer, batch: Batch, scale: Tensor, metrics: Metrics
    ) -> None:
        for inputs, layouts in zip(batch.micro_batches, batch.passes, strict=True):
            encoder, sentences = EncoderActivations(model, inputs.source), None
            hidden = model.decode(inputs.target, layouts[0], encoder.memory, layouts[1])
            if self.is_custom:
                target = inputs.target, inputs.next_tokens
                sentences = self.create_sentences(model, encoder.get_leaves(), *target, layouts)
            labels, head = (inputs.next_tokens, inputs.draft_seeds), model.token_embedding
            prediction = Prediction(hidden, head, *labels, model.logit_bias, sentences)
            run_backward(self.sum_word_losses(prediction, metrics)[0], scale)
            encoder.backward()
