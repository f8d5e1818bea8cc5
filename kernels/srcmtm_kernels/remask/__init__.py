"""The state update of one Mask-Predict iteration, for all candidates at once."""

import math
from typing import NamedTuple

from srcmtm_kernels.candidates import Array, Candidates, Predictions
from srcmtm_kernels.search_op import run_search_op


class RemaskState(NamedTuple):
    """The first four arrays have one entry per row, and the others one per candidate."""

    tokens: Array
    """The latest prediction, also for a row that is masked again."""
    log_probs: Array
    constrained: Array
    """1 for a token that is never masked."""
    confidences: Array
    """Scratch memory."""
    lengths: Array
    free_counts: Array
    """The count of unconstrained tokens."""
    source_range: Array
    """[candidates, 2]: the range of candidates that translate the same source."""
    priors: Array
    """Added to the sum of the candidate's log-probabilities."""
    scores: Array
    review_ends: Array
    """The length, if this and another candidate are within `review_margin` of the best; else 0."""


class RemaskParams(NamedTuple):
    """The defaults give the original Mask-Predict."""

    mask_id: int
    iterations_left: int
    iterations: int
    """At most max(1, free_count * iterations_left // iterations) tokens are masked."""
    neighbor_penalty: float = 1.0
    """Multiplies the lower log-probability of two adjacent tokens that were predicted together."""
    keep_threshold: float = math.inf
    """A token whose penalized log-probability reaches this is not masked."""
    margin: float = math.inf
    """A candidate whose score is more than this below its source's best is not masked."""
    review_margin: float = math.inf
    length_bonus: float = 0.0
    """A score is the free tokens' mean log-probability, plus this times log(relative length)."""


def remask(
    candidates: Candidates, state: RemaskState, predictions: Predictions, params: RemaskParams
) -> None:
    """Merges the predictions for the masked rows, scores the candidates, and masks again.

    The lowest-probability tokens are masked, the earlier one first in a tie. A candidate with no
    new masks is finished, and no longer changes. The op does not synchronize with the host.
    """
    run_search_op("remask", "remask", candidates, state, predictions, params)
