"""Draft and review: collapses slots into a draft, and applies a review's edits to it."""

from typing import NamedTuple

from srcmtm_kernels.candidates import Array, Candidates, Predictions
from srcmtm_kernels.search_op import run_search_op

MAX_DELETION_LENGTH = 3


class DraftState(NamedTuple):
    """A draft of n tokens is stored as boundary, tokens, boundary. Its `ends` is n + 1."""

    constrained: Array
    """For each row: 1 for a token that no edit may change, or insert a token before."""
    max_lengths: Array
    """Each draft's maximum token count. Its capacity is that plus 2 boundary tokens."""
    reviews_left: Array
    reviews_done: Array
    scratch: Array
    """Has the size of `constrained`."""


class CollapseParams(NamedTuple):
    mask_id: int
    blank_id: int
    boundary_id: int
    can_extend: bool
    """Whether a draft that filled all its slots is reviewed until it has no rejected token."""


class EditParams(NamedTuple):
    boundary_id: int
    margin: float
    """A token is rejected if its log-probability is more than this below the best token's."""
    later_log_prob: float
    """After the first edit, the best token's log-probability must exceed this for an edit."""
    replace_below: float
    """A rejected token is replaced if its keep logit is below this."""
    can_extend: bool
    """Whether a review that rejects the end of a draft adds one to `reviews_left`."""


def collapse_slots(
    candidates: Candidates, state: DraftState, predictions: Predictions, params: CollapseParams
) -> None:
    """Converts each candidate's slots to a draft, which is active if it has reviews left.

    A slot that holds a token other than the mask is constrained. `state.constrained` at the row
    after the last slot says whether the end is.
    """
    run_search_op("collapse_slots", "edit", candidates, state, predictions, params)


def edit_drafts(
    candidates: Candidates, state: DraftState, predictions: Predictions, params: EditParams
) -> None:
    """Applies all edits of one review. The rows from the first edit onward stay active."""
    run_search_op("edit_drafts", "edit", candidates, state, predictions, params)
