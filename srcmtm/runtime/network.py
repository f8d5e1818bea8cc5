"""The model's interface for searches. The same calls run eagerly, traced, or in a CUDA graph."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
lazy import torch

from srcmtm.model.transformer import OutputRows, Rows, Transformer
from srcmtm.text.tokenizer import Tokenizer
from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.attention.kv_cache import update_kv_cache
from srcmtm_kernels.candidates import Array, Candidates, Predictions, Shortlists
from srcmtm_kernels.gather_rows import gather_rows
from srcmtm_kernels.select_rows import RowSelection, SelectParams, select_rows
from srcmtm_kernels.topk_tokens import topk_tokens
from srcmtm_kernels.tracer import Proxy

type AllowedTokens = tuple[tuple[int, float], ...]
"""The control tokens that the model may predict, each with its logit bias."""


class LoadedModel:
    def __init__(
        self, transformer: Transformer, tokenizer: Tokenizer, device: torch.device
    ) -> None:
        self.transformer, self.tokenizer, self.device = transformer, tokenizer, device
        self._banned_ids = tokenizer.get_banned_ids()
        self._biases: dict[AllowedTokens, Array] = {}

    def get_logit_bias(self, allowed: AllowedTokens) -> Array:
        """-inf for the tokens that a translation must not contain."""
        if allowed not in self._biases:
            bias = np.zeros(self.tokenizer.size, np.float32)
            bias[self._banned_ids] = -np.inf
            for token, value in allowed:
                bias[token] = value
            if (model_bias := self.transformer.logit_bias) is not None:
                bias += np.array(model_bias.tolist(), np.float32)
            if not isinstance(self.transformer.review_bias, np.ndarray):
                bias = self.transformer.review_bias.new_tensor(bias)
            self._biases.setdefault(allowed, bias)
        return self._biases[allowed]


class DecoderOutput(NamedTuple):
    """Covers the masked rows in Mask-Predict, and all open rows in other searches."""

    hidden: Array
    bounds: Array
    buffer_rows: Array
    next_tokens: Array


class Network:
    """The model, with one batch's encoded sources and its KV cache.

    With `has_static_shapes`, passes are padded to the token buffer's size. Its last row is padding.
    """

    def __init__(
        self,
        model: LoadedModel,
        source_states: Sequence[Array] = (),
        shortlists: Shortlists | None = None,
        has_static_shapes: bool = False,
    ) -> None:
        self._model, self._transformer = model, model.transformer
        self.source_states, self.shortlists = source_states, shortlists
        self._has_static_shapes = has_static_shapes
        self.kv_buffers: list[Array] = []
        self.max_rows = 0
        """If positive, no pass has more open rows, and passes are padded only to this size."""

    def encode(self, sources: Candidates, predict_lengths: bool) -> list[Array]:
        """Returns the source states, followed by the length logits if `predict_lengths`."""
        rows = self._select_rows(sources, SelectParams())
        encoded = self._transformer.encode(Rows(rows.tokens, rows.positions), rows.layout)
        states = [encoded, *self._transformer.project_memory(encoded)]
        if self._has_static_shapes:  # One matrix passes from graph to graph in one copy.
            states = [torch.cat(states, 1)]
        if predict_lengths:
            states.append(self._transformer.compute_length_logits(encoded, sources.offsets))
        return states

    def decode(
        self,
        candidates: Candidates,
        *,
        causal: bool = False,
        cached: bool = False,
        single_row: bool = False,
        source_rows: Array | None = None,
        cross_queries: list[Array] | None = None,
    ) -> DecoderOutput:
        """One pass over the open rows. A slot also reads the encoder output at `source_rows`."""
        encoded, *memory = self._split_states()
        params = SelectParams(causal, cached, single_row, self._model.tokenizer.mask_id)
        rows = self._select_rows(candidates, params)
        masked_only = candidates.masked_counts is not None
        # A padded pass would save no work by dropping rows before its last layer ends.
        drops_rows = masked_only and not self._has_static_shapes
        buffers = self._get_kv_buffers(candidates.tokens) if cached else []
        key_rows = None if candidates.parent_rows is None else rows.cache_rows
        hidden = self._transformer.decode(
            Rows(rows.tokens, rows.positions),
            rows.layout,
            memory,
            rows.source_layout,
            OutputRows(rows.masked_rows, rows.masked_source_layout) if drops_rows else None,
            [partial(update_kv_cache, buffer, rows.buffer_rows, key_rows) for buffer in buffers],
            None if source_rows is None else gather_rows(encoded, source_rows[rows.buffer_rows]),
            cross_queries,
        )
        if masked_only:
            hidden = hidden if drops_rows else gather_rows(hidden, rows.masked_rows)
            bounds = rows.masked_source_layout.sentences
            return DecoderOutput(hidden, bounds, rows.masked_buffer_rows, None)
        return DecoderOutput(hidden, rows.layout.sentences, rows.buffer_rows, rows.next_tokens)

    def predict(
        self,
        output: DecoderOutput,
        k: int = 1,
        allowed: AllowedTokens = (),
        score_next: bool = False,
    ) -> Predictions:
        """Eq. 5: each row's `k` most probable tokens."""
        head = self._transformer.token_embedding, self._model.get_logit_bias(allowed)
        scored_tokens = output.next_tokens if score_next else None
        top = topk_tokens(output.hidden, *head, k, scored_tokens, self.shortlists)
        return Predictions(output.bounds, output.buffer_rows, *top)

    def score_tokens(self, output: DecoderOutput, tokens: Array) -> Array:
        """The log-probabilities of `tokens` over the whole vocabulary, ignoring the shortlists."""
        head = self._transformer.token_embedding, self._model.get_logit_bias(())
        return topk_tokens(output.hidden, *head, 1, tokens)[2]

    def compute_keep_logits(self, output: DecoderOutput) -> Array:
        """Eq. 6 before the sigmoid, [rows, 1]."""
        head, bias = self._transformer.review_head, self._transformer.review_bias
        return upcast_tensor(output.hidden) @ head[:, None] + bias

    def has_open_rows(self, candidates: Candidates) -> bool:
        """Always True in a trace or a graph, where a pass without open rows is a no-op."""
        if self._has_static_shapes or isinstance(candidates.tokens, Proxy):
            return True
        return bool((candidates.starts < candidates.ends).any())

    def _select_rows(self, candidates: Candidates, params: SelectParams) -> RowSelection:
        if self._has_static_shapes:
            params = params._replace(padding_row=len(candidates.tokens) - 1)
        has_source = self.source_states and not isinstance(candidates.tokens, Proxy)
        source_row_count = len(self.source_states[0]) if has_source else 0
        return select_rows(candidates, params, source_row_count, self.max_rows)

    def _split_states(self) -> Sequence[Array]:
        if len(self.source_states) > 1:
            return self.source_states
        config = self._transformer.config
        widths = [config.width] + [2 * config.width] * config.decoder_layers
        return self.source_states[0].split(widths, 1)

    def _get_kv_buffers(self, tokens: Array) -> list[Array]:
        """Each layer's keys and values, with a row for each row of `tokens`."""
        config = self._transformer.config
        while len(self.kv_buffers) < config.decoder_layers:
            self.kv_buffers.append(
                tokens.tracer.create_proxy("buffer_rows", 2 * config.width, is_persistent=True)
                if isinstance(tokens, Proxy)
                else self._transformer.token_embedding.new_empty((len(tokens), 2 * config.width))
            )
        return self.kv_buffers
