"""The decoder's attention to the source, which aligns words for a model without a lexicon."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from srcmtm.runtime.network import Network
from srcmtm.runtime.runtime import EncoderState, Loop, Runtime, to_numpy
from srcmtm.runtime.search_state import build_candidates
from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.candidates import Array


@dataclass(frozen=True)
class _QueryPass(Loop):
    layer_count: int

    def start(self, network: Network, state: EncoderState) -> Sequence[Array]:
        queries: list[Array] = []
        network.decode(state.candidates, causal=True, cross_queries=queries)
        return [upcast_tensor(query) for query in queries[: self.layer_count]]


def compute_cross_attention(runtime: Runtime, source: list[int], target: list[int]) -> np.ndarray:
    """[source tokens, target tokens]: the mean over the heads of the decoder's lower half.

    There a row attends to the source of its input token. Higher layers look for the next token.
    """
    tokenizer, config = runtime.tokenizer, runtime.saved.config
    layer_count, width = -(-config.decoder_layers // 2), config.width
    encoded = runtime.encode([source])
    # The columns are the encoder's output, and then each layer's keys and values.
    states = np.hstack([_to_float32(array)[: encoded.offsets[1]] for array in encoded.states])
    keys = np.stack(np.hsplit(states, states.shape[1] // width)[1 : 2 * layer_count : 2])
    tokens = np.array([tokenizer.boundary_id, *tokenizer.target_prefix, *target])
    candidates = build_candidates(tokens, np.array([len(tokens)]), np.arange(1), encoded.offsets)
    outputs = runtime.run(_QueryPass(layer_count), encoded, EncoderState(candidates), False)
    queries = np.stack(
        [to_numpy(array)[len(tokens) - len(target) : len(tokens)] for array in outputs]
    )

    def split_heads(rows: np.ndarray) -> np.ndarray:  # [layers, heads, rows, head size]
        return rows.reshape(*rows.shape[:2], config.heads, -1).swapaxes(1, 2)

    scores = split_heads(keys) @ split_heads(queries).mT / np.sqrt(width / config.heads)
    weights = np.exp(scores - scores.max(2, keepdims=True))
    weights /= weights.sum(2, keepdims=True)
    return weights.mean((0, 1))[len(tokenizer.source_prefix) :][: len(source)]


def _to_float32(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else to_numpy(upcast_tensor(array))
