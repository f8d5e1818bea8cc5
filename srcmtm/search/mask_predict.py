"""Mask-Predict with a length beam, on a packed batch. paper.py is the reference implementation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from srcmtm.model.folder import SavedModel
from srcmtm.model.packing import Ints, Packed
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.runtime.network import Network
from srcmtm.runtime.runtime import EncoderOutput, Loop, Runtime
from srcmtm.runtime.search_state import build_candidates, compute_bounds, to_int32
from srcmtm.search.interface import (
    Hypotheses,
    Iteration,
    OutputDetails,
    ReviewProbabilities,
    Search,
    SearchResults,
    TokenHypothesis,
    has_reviewer,
)
from srcmtm.search.lexical_constraints import LexicalConstraints, build_constrained_drafts
from srcmtm.search.options import SearchOptions
from srcmtm.search.repeats import remove_repeats
from srcmtm_kernels.candidates import Array, Candidates
from srcmtm_kernels.remask import RemaskParams, RemaskState, remask


class _MaskPredictState(NamedTuple):
    candidates: Candidates
    drafts: RemaskState
    keep_logits: Array
    exact_log_probs: Array
    """Over the whole vocabulary, if the search itself uses shortlists."""


@dataclass(frozen=True)
class _MaskPredictLoop(Loop):
    schedule: tuple[RemaskParams, ...]
    review: bool
    rescore: bool

    def start(self, network: Network, state: _MaskPredictState) -> None:
        candidates, drafts, keep_logits, exact_log_probs = state
        for params in self.schedule:
            if not network.has_open_rows(candidates):
                break
            output = network.decode(candidates)
            top = network.predict(output)
            if self.rescore:
                exact_log_probs[output.buffer_rows] = network.score_tokens(output, top.tokens)
            remask(candidates, drafts, top, params)
        near_best = candidates._replace(ends=drafts.review_ends, masked_counts=None)
        if self.review and network.has_open_rows(near_best):
            output = network.decode(near_best, causal=True)
            keep_logits[output.buffer_rows] = network.compute_keep_logits(output)


@dataclass(frozen=True)
class MaskPredictSearch(Search):
    """The defaults are those of the `plain` search."""

    iterations: int = 10
    length_beam: int = 5
    review_weight: float = 1.0
    threshold: float = 0.0
    """If positive, all tokens below this probability are masked, instead of a fixed count."""
    keep_threshold: float = 0.0
    """If positive, a token of this probability is never masked, so a candidate can finish early."""
    neighbor_penalty: float = 1.0
    margin: float = math.inf
    review_margin: float = math.inf
    """Only candidates whose score is within this margin of the best are reviewed."""
    length_weight: float = 0.0
    """Weight of the predicted length's log-probability in a candidate's score."""
    length_bonus: float = 0.0
    drops_repeats: bool = False
    shortlist: bool = False
    details: OutputDetails = OutputDetails()  # noqa: RUF009

    supports_constraints = True
    tuning_grid: ClassVar = {"length_bonus": (0.0, 0.4, 0.8, 1.2, 1.6)}

    @classmethod
    def from_options(
        cls, options: SearchOptions, saved: SavedModel, details: OutputDetails
    ) -> Search:
        model = "a Mask-Predict model"
        options.reject_options(model, "reviews", "blank_penalty", searches=("greedy",))
        is_exact = options.iterations or options.length_beam or options.threshold
        name = options.search if options.search != "auto" else "plain" if is_exact else "fast"
        changes = {"length_bonus": 0.0 if name == "plain" else saved.metadata.length_bonus}
        changes |= options.get_overrides("iterations", "length_beam", "threshold", "shortlist")
        changes |= options.get_overrides("review_weight", "length_bonus")
        if not has_reviewer(saved):
            changes["review_weight"] = 0.0
        search = replace(_PRESETS[name], details=details, **changes)  # type: ignore[arg-type]
        return search._disable_pruning(details.nbest) if details.nbest > 1 else search

    @staticmethod
    def get_dev_options(iterations: int, length_beam: int) -> dict[str, Any]:
        return {"iterations": iterations, "length_beam": length_beam, "review_weight": 0}

    @staticmethod
    def review(
        runtime: Runtime, source: EncoderOutput, targets: Sequence[list[int]]
    ) -> list[ReviewProbabilities]:
        output = force_decode(runtime, source, targets, causal=True)
        keep = iter(np.exp(output.keep_log_probs).tolist())
        return [ReviewProbabilities(list(islice(keep, len(target)))) for target in targets]

    @property
    def rows_per_token(self) -> float:  # type: ignore[override]
        return self.length_beam

    def search(self, runtime: Runtime, sources: Sequence[list[int]]) -> Sequence[Hypotheses]:
        source = runtime.encode(sources, lengths=True, shortlist=self.shortlist)
        order = (-source.length_logits).argsort(axis=1, kind="stable")[:, : self.length_beam]
        logits = source.length_logits[np.arange(len(order))[:, None], order]
        lengths, counts = order.ravel() + 1, np.full(len(order), order.shape[1])
        drafts = Packed(np.full(lengths.sum(), runtime.tokenizer.mask_id), lengths)
        priors = self.length_weight * (logits - logits[:, :1]).ravel()
        return self._refine(runtime, source, drafts, counts, priors)

    def search_constrained(
        self,
        runtime: Runtime,
        sources: Sequence[list[int]],
        constraints: Sequence[LexicalConstraints],
    ) -> Sequence[Hypotheses]:
        source, config = runtime.encode(sources, shortlist=self.shortlist), runtime.saved.config
        lengths = [c.propose_lengths(runtime.tokenizer, config.max_length) for c in constraints]
        drafts = build_constrained_drafts(runtime, source, constraints, lengths)
        counts, priors = np.array(list(map(len, lengths))), np.zeros(len(drafts))
        # The first iteration's scores do not show which placement of the phrases is best.
        search = self._disable_pruning(1)
        return search._refine(runtime, source, Packed.from_sequences(drafts), counts, priors)

    def _disable_pruning(self, min_beam: int) -> Self:
        beam = max(self.length_beam, min_beam)
        return replace(self, margin=math.inf, review_margin=math.inf, length_beam=beam)

    def _build_schedule(self, mask_id: int) -> tuple[RemaskParams, ...]:
        """The margin and the bonus decay, since early scores are noisy and favour short lengths."""
        total, threshold = self.iterations, self.threshold or self.keep_threshold
        return tuple(
            RemaskParams(
                mask_id,
                total if self.threshold and t < total else total - t,
                total,
                self.neighbor_penalty,
                math.log(threshold) if threshold else math.inf,
                self.margin / t**0.5,
                self.review_margin,
                self.length_bonus / t**0.5,
            )
            for t in range(1, total + 1)
        )

    def _refine(
        self, runtime: Runtime, source: EncoderOutput, drafts: Packed, counts: Ints, priors: Array
    ) -> Sequence[Hypotheses]:
        """`counts` has the number of `drafts` of each source."""
        mask_id, bounds = runtime.tokenizer.mask_id, compute_bounds(counts)
        state, snapshots = _build_state(drafts, counts, priors, source, mask_id), []
        schedule = self._build_schedule(mask_id)
        review = self.review_weight > 0 and len(priors) > len(counts)
        rescore = self.details.confidences and source.shortlists is not None
        log_probs = state.exact_log_probs if rescore else state.drafts.log_probs
        for steps in [(params,) for params in schedule] if self.details.history else [schedule]:
            was_masked = state.candidates.tokens == mask_id
            loop = _MaskPredictLoop(steps, review and steps[-1] is schedule[-1], rescore)
            runtime.run(loop, source, state)
            if self.details.history:
                snapshots.append((state.drafts.tokens.copy(), was_masked, log_probs.copy()))
        scores = state.drafts.scores
        if review:
            scores = scores + self.review_weight * _compute_review_scores(state, bounds)
        order = np.lexsort((-scores, state.candidates.sources))

        def iter_hypotheses(source_index: int) -> Iterator[TokenHypothesis]:
            for index in order[bounds[source_index] : bounds[source_index + 1]].tolist():
                start = state.candidates.offsets[index]
                rows = slice(start, start + drafts.lengths[index])
                history = [
                    Iteration(tokens[rows].tolist(), is_new[rows].tolist(), values[rows].tolist())
                    for tokens, is_new, values in snapshots
                    if is_new[rows].any()
                ]
                best, score = state.drafts.tokens[rows].tolist(), scores.item(index)
                constrained = state.drafts.constrained[rows].tolist()
                yield TokenHypothesis(best, log_probs[rows].tolist(), score, constrained, history)

        firsts = order[bounds[:-1]]
        ranges = state.candidates.offsets[firsts], drafts.lengths[firsts]
        ranked = SearchResults(Packed.from_ranges(state.drafts.tokens, *ranges), iter_hypotheses)
        if self.drops_repeats:
            return remove_repeats(runtime, source, ranked, self.details.nbest)
        return ranked


def _build_state(
    drafts: Packed, counts: Ints, priors: np.ndarray, source: EncoderOutput, mask_id: int
) -> _MaskPredictState:
    (tokens, lengths), sources = drafts, np.arange(len(counts)).repeat(counts)
    candidates = build_candidates(tokens, lengths, sources, source.offsets)
    free_counts = np.add.reduceat(tokens == mask_id, candidates.offsets, dtype=np.int32)
    log_probs, confidences, keep_logits, exact_log_probs = np.zeros((4, len(tokens)), np.float32)
    remask_state = RemaskState(
        to_int32(tokens),
        log_probs,
        to_int32(tokens != mask_id),
        confidences,
        to_int32(lengths),
        free_counts,
        compute_bounds(counts)[sources[:, None] + (0, 1)],
        priors.astype(np.float32),
        np.zeros(len(lengths), np.float32),
        np.zeros(len(lengths), np.int32),
    )
    candidates = candidates._replace(masked_counts=free_counts.copy())
    return _MaskPredictState(candidates, remask_state, keep_logits[:, None], exact_log_probs)


def _compute_review_scores(state: _MaskPredictState, bounds: np.ndarray) -> np.ndarray:
    """The reviewer's mean log-probability. An unreviewed candidate gets its source's minimum."""
    is_reviewed = state.drafts.review_ends > 0
    sums = np.add.reduceat(-np.logaddexp(0, -state.keep_logits[:, 0]), state.candidates.offsets)
    means = sums / state.drafts.lengths * is_reviewed
    minimums = np.minimum.reduceat(means, bounds[:-1])
    return np.where(is_reviewed, means, minimums[state.candidates.sources])


_THOROUGH = MaskPredictSearch(
    review_weight=0.5, neighbor_penalty=4.0, length_weight=0.3, drops_repeats=True
)
_FAST = replace(
    _THOROUGH, iterations=7, length_beam=3, keep_threshold=0.85, margin=0.14, review_margin=0.03
)
_PRESETS = {"plain": MaskPredictSearch(), "thorough": _THOROUGH, "fast": _FAST}
