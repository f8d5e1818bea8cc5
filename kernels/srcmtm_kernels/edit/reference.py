"""Collapsing and editing in plain Python, one draft at a time."""

from typing import NamedTuple

from srcmtm_kernels.candidates import Candidates, Predictions
from srcmtm_kernels.edit import MAX_DELETION_LENGTH, CollapseParams, DraftState, EditParams


class DraftToken(NamedTuple):
    token_id: int
    is_constrained: bool = False


class TokenReview(NamedTuple):
    """The reviewer's output for one position of a draft, conditioned on the tokens before it."""

    best_token: int
    best_log_prob: float
    draft_log_prob: float
    keep_logit: float


def collapse_slots(
    candidates: Candidates, state: DraftState, predictions: Predictions, params: CollapseParams
) -> None:
    for index, offset, _, slot_count in _list_active_candidates(candidates):
        slots = candidates.tokens[offset : offset + slot_count].tolist()
        best = predictions.tokens[slice(*predictions.bounds[index, :2].tolist()), 0].tolist()
        draft, previous = [], params.blank_id
        for slot, token, next_slot in zip(slots, best, [*slots[1:], params.mask_id], strict=True):
            if slot != params.mask_id:
                draft.append(DraftToken(slot, is_constrained=True))
            elif token not in (params.blank_id, previous, next_slot):
                draft.append(DraftToken(token))
            previous = token if slot == params.mask_id else slot
        if params.can_extend and len(draft) == slot_count:
            state.reviews_left[index] = state.max_lengths[index] + 1
        draft.append(DraftToken(params.boundary_id, bool(state.constrained[offset + slot_count])))
        candidates.tokens[offset] = params.boundary_id
        _write_draft(candidates, state, index, 1, draft, first_active=0)


def apply_edits(
    draft: list[DraftToken],
    reviews: list[TokenReview],
    prefix_length: int,
    max_length: int,
    params: EditParams,
) -> tuple[list[DraftToken], int | None, bool]:
    """Returns the new draft, the index of its first edit, and whether its end was rejected.

    `draft` ends with the boundary, and follows `prefix_length` tokens that are already final.
    """
    result: list[DraftToken] = []
    first_edit, follows_edit, index, end = None, False, 0, len(draft) - 1
    while index <= end:
        token, review = draft[index], reviews[index]
        best, length = review.best_token, prefix_length + len(result)
        is_rejected = best != token.token_id and not token.is_constrained
        is_rejected &= review.draft_log_prob < review.best_log_prob - params.margin
        # After an edit, the review is conditioned on tokens that have changed.
        is_trusted = review.best_log_prob > params.later_log_prob and not follows_edit
        predicts_end = best == params.boundary_id
        is_unbounded = predicts_end and first_edit is None
        limit = end if is_unbounded else min(index + MAX_DELETION_LENGTH, end)
        match = _find_next_match(draft, index, limit, best)
        can_insert = length + end - index < max_length
        is_possible = bool(match and length) if predicts_end else can_insert or index < end
        follows_edit = is_rejected and (first_edit is None or is_trusted) and is_possible
        if follows_edit and first_edit is None:
            first_edit = len(result)
        if not follows_edit:
            result.append(token)
        elif match:  # Delete the tokens before the match.
            result.append(draft[match])
            index = match
        elif index == end:
            return [*result, DraftToken(best), token], first_edit, True
        elif review.keep_logit < params.replace_below or not can_insert:  # Replace.
            result.append(DraftToken(best))
        else:  # Insert.
            result += DraftToken(best), token
        index += 1
    return result, first_edit, False


def _find_next_match(draft: list[DraftToken], start: int, limit: int, token_id: int) -> int | None:
    """The first index of `token_id` in (start, limit], unless a constrained token precedes it."""
    for index in range(start + 1, limit + 1):
        if draft[index - 1].is_constrained:
            return None
        if draft[index].token_id == token_id:
            return index
    return None


def edit_drafts(
    candidates: Candidates, state: DraftState, predictions: Predictions, params: EditParams
) -> None:
    assert predictions.next_log_probs is not None and predictions.keep_logits is not None
    for index, offset, start, end in _list_active_candidates(candidates):
        reviewed = slice(offset + start + 1, offset + end + 1)
        tokens, constrained = candidates.tokens[reviewed], state.constrained[reviewed]
        draft = [
            DraftToken(*pair) for pair in zip(tokens.tolist(), constrained.tolist(), strict=True)
        ]
        rows = slice(*predictions.bounds[index, :2].tolist())
        # A row predicts the next token, but its keep logit refers to its input token.
        columns = (
            predictions.tokens[rows, 0].tolist(),
            predictions.log_probs[rows, 0].tolist(),
            predictions.next_log_probs[rows].tolist(),
            [*predictions.keep_logits[rows][1:, 0].tolist(), 0.0],
        )
        reviews = [TokenReview(*row) for row in zip(*columns, strict=True)]
        draft, first_edit, is_end_rejected = apply_edits(
            draft, reviews, start, int(state.max_lengths[index]), params
        )
        state.reviews_done[index] += 1
        state.reviews_left[index] -= int(not (params.can_extend and is_end_rejected))
        first_active = None if first_edit is None else start + 1 + first_edit
        _write_draft(candidates, state, index, start + 1, draft, first_active)


def _list_active_candidates(candidates: Candidates) -> list[tuple[int, int, int, int]]:
    columns = (array.tolist() for array in (candidates.offsets, candidates.starts, candidates.ends))
    rows = enumerate(zip(*columns, strict=True))
    return [(index, offset, start, end) for index, (offset, start, end) in rows if start < end]


def _write_draft(
    candidates: Candidates,
    state: DraftState,
    index: int,
    position: int,
    tokens: list[DraftToken],
    first_active: int | None,
) -> None:
    for row, token in enumerate(tokens, int(candidates.offsets[index]) + position):
        candidates.tokens[row], state.constrained[row] = token.token_id, int(token.is_constrained)
    candidates.ends[index] = end = position + len(tokens) - 1
    is_finished = first_active is None or state.reviews_left[index] <= 0
    candidates.starts[index] = end if is_finished else first_active
