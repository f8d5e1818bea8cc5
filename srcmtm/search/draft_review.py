"""Draft and review: one bidirectional pass drafts into slots, and causal passes edit the draft."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np

from srcmtm.common.trees import map_tree
from srcmtm.model.folder import SavedModel
from srcmtm.model.packing import Ints, Packed, compute_positions
from srcmtm.model.slots import count_slots, map_slots_to_source_rows
from srcmtm.runtime.network import Network
from srcmtm.runtime.runtime import EncoderOutput, Loop, Runtime
from srcmtm.runtime.search_state import compute_bounds, to_int32
from srcmtm.search.beam_search import BeamSearch
from srcmtm.search.interface import (
    Hypotheses,
    Iteration,
    OutputDetails,
    ReviewProbabilities,
    Search,
    SearchResults,
    TokenHypothesis,
)
from srcmtm.search.left_to_right import CausalScores, compute_max_lengths, score_causally
from srcmtm.search.lexical_constraints import (
    LexicalConstraints,
    build_constrained_drafts,
    split_words,
)
from srcmtm.search.options import SearchOptions
from srcmtm_kernels.candidates import Array, Candidates
from srcmtm_kernels.edit import CollapseParams, DraftState, EditParams, collapse_slots, edit_drafts

_MASK_PREDICT_OPTIONS = "iterations", "length_beam", "threshold", "review_weight", "length_bonus"


class _DraftReviewState(NamedTuple):
    candidates: Candidates
    drafts: DraftState
    source_rows: Array


@dataclass(frozen=True)
class _DraftReviewLoop(Loop):
    collapse_params: CollapseParams
    edit_params: EditParams
    blank_penalty: float
    steps_per_graph: int

    def start(self, network: Network, state: _DraftReviewState) -> None:
        output = network.decode(state.candidates, source_rows=state.source_rows)
        allowed = ((self.collapse_params.blank_id, -self.blank_penalty),)
        predictions = network.predict(output, allowed=allowed)
        collapse_slots(state.candidates, state.drafts, predictions, self.collapse_params)

    def step(self, network: Network, state: _DraftReviewState) -> None:
        output = network.decode(state.candidates, causal=True, cached=True)
        allowed = ((self.edit_params.boundary_id, 0.0),)
        predictions = network.predict(output, allowed=allowed, score_next=True)
        predictions = predictions._replace(keep_logits=network.compute_keep_logits(output))
        edit_drafts(state.candidates, state.drafts, predictions, self.edit_params)


@dataclass(frozen=True)
class DraftReviewSearch(Search):
    reviews: int = 2
    extends: bool = True
    """Whether a draft that is too short gets more reviews, until the model predicts its end."""
    blank_penalty: float = 0.0
    margin: float = 2.0
    later_log_prob: float = -1.5
    replace_below: float = 0.3
    """The keep probability below which a rejected token is replaced."""
    shortlist: bool = True
    details: OutputDetails = OutputDetails()  # noqa: RUF009

    supports_constraints = True
    rows_per_token = 1.5
    tuning_grid: ClassVar = {"blank_penalty": (0.0, 0.5, 1.0, 1.5, 2.0)}
    """The reviewer was trained on drafts with penalties up to 2."""

    @classmethod
    def from_options(
        cls, options: SearchOptions, saved: SavedModel, details: OutputDetails
    ) -> Search:
        model = "a draft-and-review model"
        options.reject_options(model, *_MASK_PREDICT_OPTIONS, searches=("thorough", "plain"))
        if options.search == "greedy" or options.beam:
            return BeamSearch.from_options(options, saved, details)
        overrides = options.get_overrides("reviews", "blank_penalty", "shortlist")
        default = cls(extends=options.reviews is None, blank_penalty=saved.metadata.blank_penalty)
        return replace(default, details=details, **overrides)

    @staticmethod
    def get_dev_options(iterations: int, length_beam: int) -> dict[str, Any]:
        return {"reviews": 2, "blank_penalty": 1.0}

    @staticmethod
    def review(
        runtime: Runtime, source: EncoderOutput, targets: Sequence[list[int]]
    ) -> list[ReviewProbabilities]:
        """A token that should be kept either comes next, or comes after a missing token."""
        reviews = []
        for scores in score_causally(runtime, source, targets, range(len(targets))):
            keep = np.exp([*scores.keep_log_probs, 0.0])
            missing = np.maximum(keep - np.exp(scores.log_probs), 0)
            reviews.append(ReviewProbabilities(keep[:-1].tolist(), missing.tolist()))
        return reviews

    def search(self, runtime: Runtime, sources: Sequence[list[int]]) -> Sequence[Hypotheses]:
        source = runtime.encode(sources, shortlist=self.shortlist)
        edited = self._decode(runtime, source, _count_slots(runtime, source))
        # Editing gives one hypothesis, which may be empty. Beam search supplies alternatives.
        lengths = edited.best.lengths.tolist()
        indices = [i for i, length in enumerate(lengths) if self.details.nbest > 1 or not length]
        if not indices:
            return edited
        beam_search = BeamSearch(self.details.nbest, self.shortlist, self.details)
        ranked, results = list(edited), beam_search.search(runtime, [sources[i] for i in indices])
        for index, alternatives in zip(indices, results, strict=True):
            ranked[index] = sorted([*ranked[index], *alternatives], key=lambda h: -h.score)
        return ranked

    def search_constrained(
        self,
        runtime: Runtime,
        sources: Sequence[list[int]],
        constraints: Sequence[LexicalConstraints],
    ) -> Sequence[Hypotheses]:
        source = runtime.encode(sources, shortlist=self.shortlist)
        extra = [constraint.count_extra_tokens(runtime.tokenizer) for constraint in constraints]
        minimums = [constraint.token_count + 2 for constraint in constraints]
        slots = np.maximum(_count_slots(runtime, source) + extra, minimums)
        slots = np.minimum(slots, runtime.saved.config.max_length)
        return self._decode(runtime, source, slots, constraints)

    def _decode(
        self,
        runtime: Runtime,
        source: EncoderOutput,
        slots: Ints,
        constraints: Sequence[LexicalConstraints] = (),
    ) -> SearchResults:
        drafts = []
        if constraints:
            drafts = build_constrained_drafts(runtime, source, constraints, slots[:, None].tolist())

        def run_search(search: DraftReviewSearch) -> tuple[SearchResults, np.ndarray]:
            state = search._build_state(runtime, source, slots)
            for index, draft in enumerate(drafts):
                start = state.candidates.offsets[index]
                state.candidates.tokens[start : start + len(draft)] = draft
                state.drafts.constrained[start + len(draft)] = constraints[index].anchored_end
            runtime.run(search._build_loop(runtime), source, state)
            return _extract_results(state, bool(drafts)), state.drafts.reviews_done

        results, review_counts = run_search(self)
        if not (constraints or self.details.history or self.details.confidences):
            return results
        best = [*hypotheses for hypotheses in results]
        for index, constraint in enumerate(constraints):
            best[index] = _restore_words(best[index], constraint, runtime)
        if self.details.history:  # Repeats the search, stopping after each pass.
            truncated = (replace(self, reviews=n, extends=False) for n in range(max(review_counts)))
            earlier = [[*top for top in run_search(search)[0]] for search in truncated]
            for index, count in enumerate(review_counts):
                versions = [run[index].tokens for run in (*earlier[:count], best)]
                scores = score_causally(runtime, source, versions, [index] * len(versions))
                best[index] = best[index]._replace(history=_build_history(versions, scores))
        if self.details.confidences:  # No review pass has scored the last edits.
            scores = score_causally(runtime, source, [h.tokens for h in best], range(len(best)))
            best = [_add_confidences(h, s.log_probs) for h, s in zip(best, scores, strict=True)]
        return SearchResults.from_hypotheses([[hypothesis] for hypothesis in best])

    def _build_loop(self, runtime: Runtime) -> _DraftReviewLoop:
        ids, logit = runtime.tokenizer, math.log(self.replace_below / (1 - self.replace_below))
        collapse = CollapseParams(ids.mask_id, ids.blank_id, ids.boundary_id, self.extends)
        edit = EditParams(ids.boundary_id, self.margin, self.later_log_prob, logit, self.extends)
        return _DraftReviewLoop(collapse, edit, self.blank_penalty, min(self.reviews, 2))

    def _build_state(
        self, runtime: Runtime, source: EncoderOutput, slots: Ints
    ) -> _DraftReviewState:
        max_lengths = compute_max_lengths(source, runtime.saved.config.max_length)
        sizes = source.lengths, source.offsets, slots, np.maximum(max_lengths, slots)
        if len(slots) > 1:
            return _create_state(runtime.tokenizer.mask_id, self.reviews, *sizes)
        keys = [tuple(array.tolist()) for array in sizes]
        state = _create_cached_state(runtime.tokenizer.mask_id, self.reviews, *keys)
        return map_tree(np.ndarray.copy, state, np.ndarray)


def _create_state(mask_id: int, reviews: int, *sizes: Any) -> _DraftReviewState:
    source_lengths, source_offsets, slots, max_lengths = (to_int32(array) for array in sizes)
    bounds, indices = compute_bounds(max_lengths + 2), np.arange(len(slots), dtype=np.int32)
    tokens = np.full(bounds[-1], mask_id, np.int32)
    starts, reviews_done = np.zeros((2, len(slots)), np.int32)
    constrained, scratch, source_rows = np.zeros((3, len(tokens)), np.int32)
    slot_rows = compute_positions(slots) + bounds[:-1].repeat(slots)
    source_rows[slot_rows] = map_slots_to_source_rows(source_lengths, slots)
    return _DraftReviewState(
        Candidates(tokens, bounds[:-1], starts, slots, indices, source_offsets),
        DraftState(constrained, max_lengths, starts + reviews, reviews_done, scratch),
        source_rows,
    )


_create_cached_state = lru_cache(256)(_create_state)
"""For one sentence, where the fixed cost of 40 numpy calls would be a large part of the latency."""


def _count_slots(runtime: Runtime, source: EncoderOutput) -> Ints:
    saved = runtime.saved
    return count_slots(source.lengths, saved.metadata.slot_ratio, saved.config.max_length)


def _extract_results(state: _DraftReviewState, has_constraints: bool) -> SearchResults:
    tokens, constrained = state.candidates.tokens, state.drafts.constrained
    starts, lengths = state.candidates.offsets + 1, np.maximum(state.candidates.ends - 1, 0)

    def get_hypotheses(index: int) -> Hypotheses:
        rows = slice(starts[index], starts[index] + lengths[index])
        flags = constrained[rows].tolist() if has_constraints else []
        return [TokenHypothesis(tokens[rows].tolist(), (), 0.0, flags)]

    return SearchResults(Packed.from_ranges(tokens, starts, lengths), get_hypotheses)


def _restore_words(
    hypothesis: TokenHypothesis, constraints: LexicalConstraints, runtime: Runtime
) -> TokenHypothesis:
    """Restores a loss of over 2 words: a reviewer may delete a clause after an unknown word."""
    trimmed = hypothesis.trim_ends(constraints)  # The words outside an anchor count as lost.
    tokens, flags = list(trimmed.tokens), list(trimmed.constrained)
    tokenizer, max_length = runtime.tokenizer, runtime.saved.config.max_length
    word_counts = [sum(map(tokenizer.starts_word, t)) for t in (constraints.unconstrained, tokens)]
    if word_counts[0] <= word_counts[1] + 2:
        return hypothesis
    old, new = split_words(constraints.unconstrained, tokenizer), split_words(tokens, tokenizer)
    fixed = [constraints.anchored_start, *flags, constraints.anchored_end]
    for _, i, i_end, j, j_end in reversed(SequenceMatcher(None, old, new, False).get_opcodes()):
        lost, offset = [*word for word in old[i + j_end - j : i_end]], sum(map(len, new[:j_end]))
        if len(tokens) + len(lost) <= max_length and not all(fixed[offset : offset + 2]):
            tokens[offset:offset], flags[offset:offset] = lost, [False] * len(lost)
    return hypothesis._replace(tokens=tokens, constrained=flags)


def _add_confidences(hypothesis: TokenHypothesis, log_probs: list[float]) -> TokenHypothesis:
    for position in np.flatnonzero(hypothesis.constrained):
        log_probs[position] = 0.0
    return hypothesis._replace(log_probs=log_probs[:-1], score=sum(log_probs) / len(log_probs))


def _build_history(versions: list[list[int]], scores: list[CausalScores]) -> list[Iteration]:
    history, previous = [], list[int]()
    for tokens, (log_probs, _) in zip(versions, scores, strict=True):
        is_new = [True] * len(tokens)
        for _, start, size in SequenceMatcher(None, previous, tokens, False).get_matching_blocks():
            is_new[start : start + size] = [False] * size
        history.append(Iteration(tokens, is_new, log_probs[:-1]))
        previous = tokens
    return history
