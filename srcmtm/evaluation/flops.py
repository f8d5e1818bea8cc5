"""Counts the FLOPs of training. By convention, only matrix products are counted."""

from typing import NamedTuple

from srcmtm.model.config import ModelConfig

_FLOPS_PER_WEIGHT = 6  # A multiply and an add, once forward and twice backward.


class Flops(NamedTuple):
    encoder: float
    decoder: float
    reviewer: float


def count_training_flops(
    config: ModelConfig, vocabulary: int, source_rows: float, target_rows: float, head_rows: float
) -> Flops:
    """`head_rows` of the `target_rows` reach the output head, which has `vocabulary` columns."""
    projection, feed_forward = config.width**2, 2 * config.width * config.feed_forward
    encoder = config.encoder_layers * (4 * projection + feed_forward) * source_rows
    layers = config.decoder_layers * (6 * projection + feed_forward) * target_rows
    memory = config.decoder_layers * 2 * projection * source_rows
    decoder = layers + memory + config.width * vocabulary * head_rows
    return Flops(*(_FLOPS_PER_WEIGHT * count for count in (encoder, decoder, layers)))


def count_draft_review_flops(
    config: ModelConfig, vocabulary: int, source_rows: float, slot_rows: float, causal_rows: float
) -> Flops:
    """The slots also take a pass without gradient, and every causal row reaches the output head."""
    draft = count_training_flops(config, vocabulary, source_rows, slot_rows, slot_rows)
    forward_only = count_training_flops(config, vocabulary, 0, slot_rows, slot_rows).decoder / 3
    review = count_training_flops(config, vocabulary, 0, causal_rows, causal_rows).decoder
    return Flops(draft.encoder, draft.decoder + forward_only, review)
