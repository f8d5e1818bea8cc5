"""Causal decoding helpers that beam search and draft and review share."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from srcmtm.model.packing import Ints
from srcmtm.runtime.forced_decoding import ForcedDecoding, force_decode
from srcmtm.runtime.runtime import EncoderOutput, Runtime


def compute_max_lengths(source: EncoderOutput, max_length: int) -> Ints:
    return np.minimum(2 * source.lengths + 10, max_length)


class CausalScores(NamedTuple):
    """One entry for each token of a target. `log_probs` has one more, for the end token."""

    log_probs: list[float]
    keep_log_probs: list[float]


def score_causally(
    runtime: Runtime, source: EncoderOutput, targets: Sequence[list[int]], indices: Sequence[int]
) -> list[CausalScores]:
    """`indices` has the index of each target's source."""
    outputs = decode_causally(runtime, source, targets, indices)
    return [CausalScores(o.next_log_probs.tolist(), o.keep_log_probs[1:].tolist()) for o in outputs]


def decode_causally(
    runtime: Runtime,
    source: EncoderOutput,
    targets: Sequence[list[int]],
    indices: Sequence[int],
    hidden: bool = False,
) -> list[ForcedDecoding]:
    """For each target, the rows that predict its tokens and its end token."""
    boundary_id, prefix = runtime.tokenizer.boundary_id, runtime.tokenizer.target_prefix
    # A target's end token is the next target's start token, so an empty target ends the batch.
    inputs = [[boundary_id, *prefix, *tokens] for tokens in (*targets, [])]
    allowed, indices = ((boundary_id, 0.0),), [*indices, indices[-1]]
    output = force_decode(
        runtime, source, inputs, indices, causal=True, allowed=allowed, hidden=hidden
    )
    bounds = pairwise(accumulate(map(len, inputs[:-1]), initial=0))
    rows = (slice(start + len(prefix), end) for start, end in bounds)
    return [ForcedDecoding._make(array[span] for array in output) for span in rows]
