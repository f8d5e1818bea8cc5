"""One decoder pass over fixed targets, for scoring outside a search's loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from srcmtm.model.packing import Packed
from srcmtm.model.slots import map_slots_to_source_rows
from srcmtm.runtime.network import AllowedTokens, Network
from srcmtm.runtime.runtime import EncoderOutput, Loop, Runtime, to_numpy
from srcmtm.runtime.search_state import build_candidates, to_int32
from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.candidates import Array, Candidates


class ForcedDecoding(NamedTuple):
    """One row for each token of the concatenated targets. No shortlist applies."""

    hidden: np.ndarray
    best_tokens: np.ndarray
    best_log_probs: np.ndarray
    next_log_probs: np.ndarray
    """The log-probability of the next target token."""
    keep_log_probs: np.ndarray
    """The logarithm of Eq. 6."""


class _ForcedState(NamedTuple):
    candidates: Candidates
    source_rows: Array | None


@dataclass(frozen=True)
class _ForcedPass(Loop):
    causal: bool
    allowed: AllowedTokens
    uses_slots: bool
    """Only a cache key: a pass with slots needs a separate trace and CUDA graph."""
    returns_hidden: bool

    def start(self, network: Network, state: _ForcedState) -> Sequence[Array]:
        output = network.decode(state.candidates, causal=self.causal, source_rows=state.source_rows)
        predictions = network.predict(output, allowed=self.allowed, score_next=True)
        hidden = [upcast_tensor(output.hidden)] * self.returns_hidden
        return [*predictions[2:5], network.compute_keep_logits(output), *hidden]


def force_decode(
    runtime: Runtime,
    source: EncoderOutput,
    targets: Sequence[Sequence[int]],
    source_indices: Sequence[int] | None = None,
    *,
    causal: bool = False,
    allowed: AllowedTokens = (),
    slots: bool = False,
    hidden: bool = False,
) -> ForcedDecoding:
    """`source_indices` has each target's source, in ascending order. The default is 0, 1, 2, ..."""
    tokens, lengths = Packed.from_sequences(targets)
    indices = np.arange(len(lengths)) if source_indices is None else np.array(source_indices)
    source_rows = to_int32(map_slots_to_source_rows(source.lengths, lengths)) if slots else None
    state = _ForcedState(build_candidates(tokens, lengths, indices, source.offsets), source_rows)
    loop, source = _ForcedPass(causal, allowed, slots, hidden), source._replace(shortlists=None)
    outputs = [to_numpy(array)[: len(tokens)] for array in runtime.run(loop, source, state, False)]
    best_tokens, best, following, keep = (array.ravel() for array in outputs[:4])
    return ForcedDecoding(outputs[-1], best_tokens, best, following, -np.logaddexp(0, -keep))
