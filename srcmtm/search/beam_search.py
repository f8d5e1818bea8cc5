"""Beam search, left to right, with a KV cache. A beam of 1 is greedy search."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import numpy as np

from srcmtm.model.folder import SavedModel
from srcmtm.model.packing import Ints, Packed
from srcmtm.runtime.network import Network
from srcmtm.runtime.runtime import EncoderOutput, Loop, Runtime
from srcmtm.runtime.search_state import compute_bounds, to_int32
from srcmtm.search.interface import (
    Hypotheses,
    OutputDetails,
    Search,
    SearchResults,
    TokenHypothesis,
)
from srcmtm.search.left_to_right import compute_max_lengths, score_causally
from srcmtm.search.options import SearchOptions
from srcmtm_kernels.beam_step import BeamParams, BeamState, beam_step
from srcmtm_kernels.candidates import Array, Candidates


class _BeamLoopState(NamedTuple):
    candidates: Candidates
    beams: BeamState
    prefix_starts: Array | None = None
    prefix_ends: Array | None = None
    """The rows before the first open row, if tokens are forced."""


@dataclass(frozen=True)
class _BeamLoop(Loop):
    beam: int
    boundary_id: int
    has_prefix: bool
    is_single_row: bool = True

    steps_per_graph = 4

    def start(self, network: Network, state: _BeamLoopState) -> None:
        if self.has_prefix:  # Caches the prefix's rows.
            bounds: dict[str, Array] = {"starts": state.prefix_starts, "ends": state.prefix_ends}
            first_rows = state.candidates._replace(**bounds)
            network.decode(first_rows, causal=True, cached=True, single_row=self.is_single_row)
        self._advance(network, state, self.beam + 1)

    def step(self, network: Network, state: _BeamLoopState) -> None:
        # One extra token, since one may be the end token. Greedy search stops there, so needs none.
        self._advance(network, state, self.beam + (self.beam > 1))

    def _advance(self, network: Network, state: _BeamLoopState, top_k: int) -> None:
        output = network.decode(state.candidates, causal=True, cached=True, single_row=True)
        predictions = network.predict(output, top_k, allowed=((self.boundary_id, 0.0),))
        beam_step(*state[:2], predictions, BeamParams(self.beam, top_k, self.boundary_id))


@dataclass(frozen=True)
class BeamSearch(Search):
    beam: int = 5
    shortlist: bool = False
    details: OutputDetails = OutputDetails()  # noqa: RUF009

    tuning_grid: ClassVar[dict[str, tuple[float, ...]]] = {}

    @classmethod
    def from_options(
        cls, options: SearchOptions, saved: SavedModel, details: OutputDetails
    ) -> Search:
        options.reject_options("a left-to-right search", "reviews", "blank_penalty")
        is_greedy = options.search == "greedy"
        if is_greedy and options.beam != 1:
            options.reject_options("greedy search", "beam")
        beam = max(1 if is_greedy else options.beam or cls.beam, details.nbest)
        return cls(beam, is_greedy if options.shortlist is None else options.shortlist, details)

    @staticmethod
    def get_dev_options(iterations: int, length_beam: int) -> dict[str, Any]:
        return {"beam": 1}

    @property
    def rows_per_token(self) -> float:  # type: ignore[override]
        return self.beam

    def search(self, runtime: Runtime, sources: Sequence[list[int]]) -> Sequence[Hypotheses]:
        source = runtime.encode(sources, shortlist=self.shortlist)
        boundary_id, prefix = runtime.tokenizer.boundary_id, runtime.tokenizer.target_prefix
        max_lengths = compute_max_lengths(source, runtime.saved.config.max_length)
        state = _build_state(source, max_lengths, self.beam, boundary_id)
        if prefix:
            starts, ends = state.candidates.starts.copy(), state.candidates.ends.copy()
            state = state._replace(prefix_starts=starts, prefix_ends=ends)
            _force_first_token(state.candidates, *prefix)
        runtime.run(_BeamLoop(self.beam, boundary_id, bool(prefix)), source, state)
        ranked = _rank_hypotheses(state, self.beam, len(prefix))
        if not self.details.confidences:
            return ranked
        best = [list(islice(hypotheses, 2 * self.details.nbest)) for hypotheses in ranked]
        indices = [index for index, hypotheses in enumerate(best) for _ in hypotheses]
        targets = [hypothesis.tokens for hypotheses in best for hypothesis in hypotheses]
        scores = iter(score_causally(runtime, source, targets, indices) if targets else ())
        return [[h._replace(log_probs=next(scores).log_probs[:-1]) for h in top] for top in best]


def continue_greedily(
    runtime: Runtime,
    source: EncoderOutput,
    prefixes: Sequence[list[int]],
    indices: Sequence[int],
    token_count: int,
) -> list[list[int]]:
    """Returns the `token_count` tokens after each prefix, or fewer that end with the end token.

    `indices` has the index of each prefix's source.
    """
    boundary_id = runtime.tokenizer.boundary_id
    prefixes = [runtime.tokenizer.target_prefix + prefix for prefix in prefixes]
    lengths = to_int32(list(map(len, prefixes)))
    max_lengths = np.minimum(lengths + token_count, runtime.saved.config.max_length)
    state = _build_state(source, max_lengths, 1, boundary_id)
    candidates, *_ = state = state._replace(prefix_starts=0 * lengths, prefix_ends=lengths)
    candidates.sources[:], candidates.starts[:], candidates.ends[:] = indices, lengths, lengths + 1
    for offset, prefix in zip(candidates.offsets + 1, prefixes, strict=True):
        candidates.tokens[offset : offset + len(prefix)] = prefix
    runtime.run(_BeamLoop(1, boundary_id, has_prefix=True, is_single_row=False), source, state)
    bounds = zip(
        candidates.offsets + lengths + 1, candidates.offsets + max_lengths + 1, strict=True
    )
    rows = [candidates.tokens[start:end].tolist() for start, end in bounds]
    return [row[: [*row, boundary_id].index(boundary_id) + 1] for row in rows]


def _build_state(
    source: EncoderOutput, max_lengths: Ints, beam: int, end_id: int
) -> _BeamLoopState:
    max_lengths = to_int32(max_lengths.repeat(beam))
    bounds = compute_bounds(max_lengths + 1)
    indices = np.arange(len(max_lengths), dtype=np.int32)
    row_count = bounds[-1] + 1  # The last row is padding.
    starts, finished_counts = np.zeros((2, len(max_lengths)), np.int32)
    candidates = Candidates(
        np.full(row_count, end_id, np.int32),
        bounds[:-1],
        starts,
        to_int32(indices % beam == 0),
        indices // beam,
        source.offsets,
        np.zeros(row_count, np.int32) if beam > 1 else None,
    )
    scores = np.zeros(row_count, np.float32), np.full(row_count, -np.inf, np.float32)
    return _BeamLoopState(candidates, BeamState(*scores, finished_counts, max_lengths))


def _force_first_token(candidates: Candidates, token: int) -> None:
    """NLLB and M2M-100 continue from the target's language token."""
    candidates.tokens[candidates.offsets + 1] = token
    candidates.starts[:] = candidates.ends
    candidates.ends[:] *= 2
    if candidates.parent_rows is not None:
        candidates.parent_rows[candidates.offsets + 1] = candidates.offsets


def _rank_hypotheses(state: _BeamLoopState, beam: int, prefix_length: int) -> SearchResults:
    """Each source's finished hypotheses, by descending mean log-probability."""
    candidates, final_scores = state.candidates, state.beams.final_scores[:-1]
    (rows,) = (final_scores > -np.inf).nonzero()
    indices = candidates.offsets.searchsorted(rows, "right") - 1
    lengths = rows - candidates.offsets[indices]
    means = final_scores[rows] / (lengths + 1)
    order = np.lexsort((lengths, -means, indices // beam))
    rows, lengths, means = rows[order], lengths[order] - prefix_length, means[order]
    bounds = indices.searchsorted(np.arange(0, len(candidates.offsets) + 1, beam))
    # A source without a finished hypothesis reads any ending, and gets the length 0.
    firsts = np.minimum(bounds[:-1], len(rows) - 1)
    if len(rows):
        best = _backtrack(candidates, rows[firsts], lengths[firsts] * (bounds[:-1] < bounds[1:]))
    else:
        best = Packed(rows, bounds[1:])
    offsets = compute_bounds(best.lengths)

    def iter_hypotheses(index: int) -> Iterator[TokenHypothesis]:
        tokens = best.tokens[offsets[index] : offsets[index + 1]]
        for rank, ending in enumerate(range(bounds[index], bounds[index + 1])):
            if rank:
                tokens = _backtrack(candidates, rows[ending, None], lengths[ending, None]).tokens
            yield TokenHypothesis(tokens.tolist(), (), means.item(ending))

    return SearchResults(best, iter_hypotheses)


def _backtrack(candidates: Candidates, rows: np.ndarray, lengths: np.ndarray) -> Packed:
    """The tokens of the hypotheses that end at `rows`."""
    if candidates.parent_rows is None:
        return Packed.from_ranges(candidates.tokens, rows + 1 - lengths, lengths)
    path = [rows]
    for _ in range(lengths.max() - 1):
        path.append(candidates.parent_rows[path[-1]])
    is_token = np.arange(len(path), 0, -1) <= lengths[:, None]
    return Packed(candidates.tokens[np.array(path[::-1]).T[is_token]], lengths)
