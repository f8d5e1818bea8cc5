"""One step of beam search, for all sources at once."""

from typing import NamedTuple

from srcmtm_kernels.candidates import Array, Candidates, Predictions
from srcmtm_kernels.search_op import run_search_op


class BeamState(NamedTuple):
    """Each source has `beam_size` candidates. A row is written once, and links to its parent."""

    scores: Array
    """For each row: the log-probability of the hypothesis whose last token it is."""
    final_scores: Array
    """For each row: that score including the boundary, if a hypothesis ends there; else -inf."""
    finished_counts: Array
    """Stored at each source's first candidate. A source is done when it reaches `beam_size`."""
    max_lengths: Array


class BeamParams(NamedTuple):
    beam_size: int
    top_k: int
    """The count of predicted tokens per row."""
    boundary_id: int


def beam_step(
    candidates: Candidates, state: BeamState, predictions: Predictions, params: BeamParams
) -> None:
    """Finishes the hypotheses whose end is among the best continuations, and extends the rest.

    No hypothesis ends before its first token. The last row of each array is scratch memory.
    """
    run_search_op("beam_step", "beam_step", candidates, state, predictions, params)
