"""Draft and review: one decoder writes a draft into slots, and learns to edit its drafts.

Each micro-batch takes two decoder passes:

1. Over empty slots, without gradient. This gives a draft, and the best alignment of the reference
   to the slots.
2. Under both attention masks. The slots, with part of the alignment revealed, take the CTC loss.
   The causal rows read the reference or the draft. Each learns the next reference token, and in a
   draft also whether to keep its input token.

The length of a draft is known only on the device. So each sentence gets a fixed count of causal
rows, and a longer draft is truncated. Under the causal mask, neither truncation nor padding
changes the other rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from srcmtm.data.batch import (
    Batch,
    DecoderPass,
    EncoderInput,
    MicroBatch,
    build_encoder_input,
    build_self_layout,
    pad_rows,
)
from srcmtm.data.noise import IGNORED, RngStream, derive_token_seeds, draw_uniform
from srcmtm.data.shapes import DynamicShapes
from srcmtm.model.packing import Ints, Packed, PaddedLengths, compute_positions, pad_to_tensor
from srcmtm.model.slots import compute_slot_ratio, count_slots, map_slots_to_source_rows
from srcmtm.model.transformer import Rows, Transformer
from srcmtm.training.objectives.method import MethodSetup, Metrics, TrainingMethod, run_backward
from srcmtm.training.objectives.objective import Objective, Prediction, ReviewOutput
from srcmtm_kernels import ctc
from srcmtm_kernels.gather_rows import gather_rows
from srcmtm_kernels.offsets import compute_offsets
from srcmtm_kernels.rng import derive_key

GLANCING_PROBABILITY = 0.7
"""Per sentence (Qian et al. 2021). Without glancing, all slots stay empty, as in decoding."""
REVEALS_PER_ERROR = 0.4
"""With glancing, the expected count of revealed slots for each mispredicted slot."""
MAX_BLANK_PENALTY = 2.0
"""Each draft uses a random penalty, since the penalty for decoding is tuned after training."""
EXTRA_DRAFT_ROWS = 2
"""By how many tokens a draft may exceed its reference."""
_INT32_MAX = 2**31 - 1


class SlotInputs(NamedTuple):
    empty: Rows
    offsets: Tensor
    sentence_indices: Tensor
    source_rows: Tensor
    reveal_thresholds: Tensor
    """A slot is revealed if the count of mispredicted slots in its sentence exceeds this."""
    blank_penalties: Tensor
    injected_errors: Tensor
    """A random token or the blank that overwrites a draft token, or IGNORED."""


class CausalInputs(NamedTuple):
    reference: Rows
    """The boundary token and the reference, or IGNORED in the rows of a draft."""
    next_tokens: Tensor
    offsets: Tensor


class DraftReviewInputs(NamedTuple):
    source: EncoderInput
    references: ctc.PackedReferences
    slots: SlotInputs
    causal: CausalInputs
    custom_pass: DecoderPass | None = None


class DraftReviewMethod(TrainingMethod):
    metric_names = ("draft_loss", "word_loss", "review_loss", "review_hits", "reviewed")

    def __init__(self, objective: Objective, setup: MethodSetup) -> None:
        super().__init__(objective, setup)
        self.max_length = setup.max_length
        self.slot_ratio = (
            self.settings.slot_ratio
            or (setup.initial_metadata.slot_ratio if setup.initial_metadata else 0.0)
            or compute_slot_ratio(setup.source_lengths, setup.target_lengths)
        )
        slot_counts = count_slots(setup.source_lengths, self.slot_ratio, self.max_length)
        self.slots_per_token = float(slot_counts.sum() / setup.target_lengths.sum())
        self.memory_factor = (self.slots_per_token + 1) / 2

    def get_metadata(self) -> dict[str, Any]:
        return {"decoding": "draft-review", "reviews": True, "slot_ratio": self.slot_ratio}

    def compute_review_accuracy(self, totals: Mapping[str, float]) -> float | None:
        return totals["review_hits"] / totals["reviewed"] if totals["reviewed"] else None

    def build_inputs(
        self, micro_batches: Sequence[MicroBatch], shapes: DynamicShapes
    ) -> tuple[list[DraftReviewInputs], list[DecoderPass]]:
        inputs, passes = [], []
        for pairs in micro_batches:
            source, source_lengths = build_encoder_input(pairs, self.tokenizer, shapes)
            counts = count_slots(pairs.source.lengths, self.slot_ratio, self.max_length)
            # A pair that does not fit its slots trains only the causal rows, on its reference.
            counts[counts < _count_required_slots(pairs.target)] = 0
            uses_draft = draw_uniform(pairs.rng_seeds, RngStream.REVIEW) < self.settings.draft_share
            slots, slot_lengths = self._build_slots(pairs, counts, shapes)
            causal, causal_lengths = self._build_causal(pairs, uses_draft & (counts > 0), shapes)
            references = _pack_references(pairs.target, shapes)
            custom_pass = self.build_custom_pass(shapes, causal_lengths, source_lengths, True)
            inputs.append(DraftReviewInputs(source, references, slots, causal, custom_pass))
            keys = source_lengths.keys
            slot_cross = shapes.build_layout("slots cross", slot_lengths.queries, keys)
            causal_cross = shapes.build_layout("causal cross", causal_lengths.queries, keys)
            groups = [(slot_lengths, False), (causal_lengths, True)]
            passes += [
                DecoderPass(build_self_layout(shapes, "draft", groups[:1]), slot_cross),
                DecoderPass(build_self_layout(shapes, "both", groups), (slot_cross, causal_cross)),
            ]
        return inputs, passes

    def _build_slots(
        self, pairs: MicroBatch, counts: Ints, shapes: DynamicShapes
    ) -> tuple[SlotInputs, PaddedLengths]:
        lengths = shapes.pad_lengths("slots", counts)
        size, seeds = int(lengths.queries.sum()), derive_token_seeds(pairs.rng_seeds, counts)
        empty = Packed(np.full(len(seeds), self.tokenizer.mask_id), counts)
        glances = draw_uniform(pairs.rng_seeds, RngStream.MASK_COUNT) < GLANCING_PROBABILITY
        thresholds = draw_uniform(seeds, RngStream.MASK_CHOICE) * counts.repeat(counts)
        thresholds = np.where(glances.repeat(counts), thresholds / REVEALS_PER_ERROR, _INT32_MAX)
        penalties = MAX_BLANK_PENALTY * draw_uniform(pairs.rng_seeds, RngStream.DRAFT)
        penalties = np.pad(penalties.repeat(counts), (0, size - len(seeds)))
        source_rows = map_slots_to_source_rows(pairs.source.lengths, counts)
        slots = SlotInputs(
            empty=pad_rows(empty, derive_key(seeds, RngStream.PREDICT), size),
            offsets=_pad_offsets(counts, shapes),
            sentence_indices=pad_to_tensor(np.arange(len(counts)).repeat(counts), size, 0),
            source_rows=pad_to_tensor(source_rows, size, 0),
            reveal_thresholds=pad_to_tensor(thresholds, size, _INT32_MAX),
            blank_penalties=torch.from_numpy(penalties.astype(np.float32)),
            injected_errors=pad_to_tensor(self._sample_errors(pairs, seeds), size, IGNORED),
        )
        return slots, lengths

    def _sample_errors(self, pairs: MicroBatch, seeds: Ints) -> Ints:
        """A model's errors are all plausible tokens, but those of a user's translation are not."""
        rate, uniform = self.settings.planted_errors, draw_uniform(seeds, RngStream.ERROR)
        errors = np.where(uniform < rate, self.tokenizer.blank_id, IGNORED)
        replaced = np.flatnonzero(uniform < rate / 2)
        token_draws = draw_uniform(seeds[replaced], RngStream.ERROR_WORD)
        errors[replaced] = pairs.target_corpus.sample_tokens(token_draws)
        return errors

    def _build_causal(
        self, pairs: MicroBatch, uses_draft: np.ndarray, shapes: DynamicShapes
    ) -> tuple[CausalInputs, PaddedLengths]:
        target, boundary_id = pairs.target, self.tokenizer.boundary_id
        counts = np.minimum(target.lengths + EXTRA_DRAFT_ROWS * uses_draft, self.max_length) + 1
        lengths = shapes.pad_lengths("causal", counts)
        size, seeds = int(lengths.queries.sum()), derive_token_seeds(pairs.rng_seeds, counts)
        tokens, next_tokens = np.full((2, len(seeds)), IGNORED)
        row_mask, token_mask = ~uses_draft.repeat(counts), ~uses_draft.repeat(target.lengths + 1)
        tokens[row_mask] = target.prepend_token(boundary_id).tokens[token_mask]
        next_tokens[row_mask] = target.append_token(boundary_id).tokens[token_mask]
        reference = pad_rows(Packed(tokens, counts), derive_key(seeds, RngStream.REVIEW), size)
        offsets = _pad_offsets(counts, shapes)
        return CausalInputs(reference, pad_to_tensor(next_tokens, size, IGNORED), offsets), lengths

    def accumulate_gradients(
        self, model: Transformer, batch: Batch, scale: Tensor, metrics: Metrics
    ) -> None:
        for index, inputs in enumerate(batch.micro_batches):
            passes = batch.passes[2 * index : 2 * index + 2]
            run_backward(self._compute_loss(model, inputs, passes, metrics), scale)

    def _compute_loss(
        self,
        model: Transformer,
        inputs: DraftReviewInputs,
        passes: Sequence[DecoderPass],
        metrics: Metrics,
    ) -> Tensor:
        slots, head, blank_id = inputs.slots, model.token_embedding, self.tokenizer.blank_id
        encoded = model.encode(*inputs.source)
        memory, states = model.project_memory(encoded), gather_rows(encoded, slots.source_rows)
        with torch.no_grad():
            layout, cross, _ = passes[0]
            hidden = model.decode(slots.empty, layout, memory, cross, source_states=states)
            predictions = ctc.predict_slots(
                hidden, head, slots.offsets, inputs.references, blank_id
            )
            revealed = _reveal_slots(slots, predictions)
            causal, labels = self._build_review_rows(inputs, predictions)

        filled = slots.empty._replace(tokens=revealed.where(revealed >= 0, slots.empty.tokens))
        rows = Rows._make(torch.cat([*pair]) for pair in zip(filled, causal, strict=True))  # type: ignore[list-item]
        (layout, cross, _), memories = passes[1], [(layer, layer) for layer in memory]
        states = functional.pad(states, (0, 0, 0, len(causal.tokens)))
        hidden = model.decode(rows, layout, memories, cross, source_states=states)
        drafted, reviewed = hidden.split([len(revealed), len(causal.tokens)])
        draft_loss = ctc.ctc_loss(
            drafted, head, slots.offsets, inputs.references, blank_id, revealed
        )
        assert causal.rng_seeds is not None
        sentences = inputs.custom_pass and self.create_sentences(
            model, (encoded, memory), causal, labels.next_tokens, inputs.custom_pass
        )
        prediction = Prediction(
            reviewed, head, labels.next_tokens, causal.rng_seeds, None, sentences
        )
        word_loss, _ = self.sum_word_losses(prediction, metrics)
        # The gold token is the blank where a draft token must be deleted.
        gold = causal.tokens.where(labels.keep_labels > 0, blank_id)
        gold = gold.where(labels.keep_labels >= 0, IGNORED)
        review_head = model.review_head, model.review_bias
        review = ReviewOutput(reviewed, *review_head, causal.tokens, gold, sentences)
        review_loss, correct_count = self.objective.review_loss(review)
        values = {
            "draft_loss": draft_loss,
            "review_loss": review_loss,
            "review_hits": correct_count,
        }
        for name, value in (values | {"reviewed": (gold >= 0).sum()}).items():
            metrics[name].add_(value.detach())
        return draft_loss + word_loss + review_loss

    def _build_review_rows(
        self, inputs: DraftReviewInputs, predictions: ctc.SlotPredictions
    ) -> tuple[Rows, ctc.DraftLabels]:
        slots, (reference, next_tokens, offsets) = inputs.slots, inputs.causal
        blank_id, boundary_id = self.tokenizer.blank_id, self.tokenizer.boundary_id
        symbols, errors = predictions.argmax(slots.blank_penalties), slots.injected_errors
        symbols = errors.where((errors >= 0) & (symbols != blank_id), symbols)
        drafts = ctc.collapse_symbols(
            symbols, slots.offsets, offsets, len(next_tokens), blank_id, boundary_id
        )
        keep_labels, draft_next_tokens = ctc.label_drafts(drafts, inputs.references, boundary_id)
        is_draft = reference.tokens == IGNORED
        rows = reference._replace(tokens=drafts.tokens.where(is_draft, reference.tokens))
        next_tokens = draft_next_tokens.where(is_draft, next_tokens)
        return rows, ctc.DraftLabels(keep_labels.where(is_draft, IGNORED), next_tokens)


def _reveal_slots(slots: SlotInputs, predictions: ctc.SlotPredictions) -> Tensor:
    """Returns the aligned symbol of each revealed slot, and IGNORED for the other slots."""
    is_error = predictions.argmax() != predictions.aligned
    error_counts = functional.pad(is_error.cumsum(0), (1, 0)).index_select(0, slots.offsets).diff()
    is_revealed = error_counts.index_select(0, slots.sentence_indices) > slots.reveal_thresholds
    return predictions.aligned.where(is_revealed, IGNORED)


def _count_required_slots(target: Packed) -> Ints:
    """CTC needs one slot per token, and one for the blank between two equal tokens."""
    repeats = (target.tokens == np.roll(target.tokens, 1)) & (compute_positions(target.lengths) > 0)
    return target.lengths + np.diff(compute_offsets(repeats)[compute_offsets(target.lengths)])


def _pack_references(target: Packed, shapes: DynamicShapes) -> ctc.PackedReferences:
    tokens = pad_to_tensor(target.tokens, shapes.pad_size("references", len(target.tokens) + 1), 0)
    max_length = shapes.pad_size("longest reference", int(target.lengths.max(initial=1)))
    return ctc.PackedReferences(tokens, _pad_offsets(target.lengths, shapes), max_length)


def _pad_offsets(lengths: Ints, shapes: DynamicShapes) -> Tensor:
    size = shapes.pad_sentence_count(len(lengths)) + 1
    return pad_to_tensor(compute_offsets(lengths), size, int(lengths.sum()))
