"""The encoder and the shared decoder, on packed rows. S and T count source and target rows.

The same code runs on tensors and on the CPU tracer's proxies, so it calls ops, not torch functions.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

lazy import torch

from srcmtm.model.config import ModelConfig
from srcmtm.model.module import Module, declare_matrix, declare_vector
from srcmtm_kernels.add_norm import add_norm
from srcmtm_kernels.arguments import upcast_tensor
from srcmtm_kernels.attention import KeyValues, Layouts, attention
from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.feed_forward import feed_forward
from srcmtm_kernels.gather_rows import embed_tokens, gather_rows
from srcmtm_kernels.linear import apply_linears, linear
from srcmtm_kernels.rng import Dropout

type Tensor = torch.Tensor  # An alias, so that annotating a field does not import torch.
type KVCache = Callable[[Tensor], Tensor]
"""Takes a layer's keys and values for the new tokens, and returns them for all tokens so far."""


class Rows(NamedTuple):
    """Packed sentences, with one int32 for each row."""

    tokens: Tensor
    positions: Tensor
    rng_seeds: Tensor | None = None
    """The keys of each row's dropout mask. None disables dropout."""


class OutputRows(NamedTuple):
    """The rows whose output is needed. The others are dropped after the last self-attention."""

    rows: Tensor
    source_layout: Layouts


class Stream(NamedTuple):
    """The input of a sublayer."""

    residual: Tensor | None
    normed: Tensor
    dropout: Dropout | None

    def select_rows(self, rows: Tensor) -> Stream:
        residual = None if self.residual is None else gather_rows(self.residual, rows)
        dropout = self.dropout
        dropout = dropout and dropout._replace(keys=dropout.keys.index_select(0, rows))
        return Stream(residual, gather_rows(self.normed, rows), dropout)


class AddNorm(Module):
    """Adds a sublayer's output to the residual, and normalizes the sum for the next sublayer.

    Pre-LN and post-LN differ only in which of the two results becomes the next residual.
    """

    def __init__(self, config: ModelConfig, has_bias: bool = True) -> None:
        self.bias = declare_vector(config.width) if has_bias else None
        self.norm_weight = declare_vector(config.width, 1.0)
        self.norm_bias = None if config.rms_norm else declare_vector(config.width)
        self.post_norm, self.epsilon = config.norm == "post", config.norm_epsilon

    def forward(self, branch: Tensor, stream: Stream) -> Stream:
        dropout, norm = stream.dropout, (self.norm_weight, self.norm_bias)
        total, normed = add_norm(branch, self.bias, stream.residual, *norm, dropout, self.epsilon)
        next_dropout = dropout and dropout._replace(site=dropout.site + 1)
        return Stream(normed if self.post_norm else total, normed, next_dropout)


class SelfAttention(Module):
    """Only queries need a bias: softmax cancels the key's; the output bias absorbs the value's."""

    def __init__(self, config: ModelConfig) -> None:
        self.query_key_value = declare_matrix(3 * config.width, config.width)
        self.bias = declare_vector(3 * config.width) if config.query_bias else None
        self.output = declare_matrix(config.width, config.width)
        self.add_norm, self.head_count = AddNorm(config), config.heads

    def forward(
        self,
        stream: Stream,
        layout: Layout,
        cache: KVCache | None = None,
        position_bias: Tensor | None = None,
    ) -> Stream:
        projected, key_value = linear(stream.normed, self.query_key_value, self.bias), None
        if cache:
            width = len(self.output)
            projected, key_value = projected[:, :width], cache(projected[:, width:])
        context = attention(projected, key_value, layout, self.head_count, position_bias)
        return self.add_norm(linear(context, self.output), stream)


class CrossAttention(Module):
    def __init__(self, config: ModelConfig) -> None:
        self.query = declare_matrix(config.width, config.width)
        self.bias = declare_vector(config.width) if config.query_bias else None
        self.key_value = declare_matrix(2 * config.width, config.width)
        self.output = declare_matrix(config.width, config.width)
        self.add_norm, self.head_count = AddNorm(config), config.heads

    def forward(
        self,
        stream: Stream,
        memory: KeyValues,
        layout: Layouts,
        queries: list[Tensor] | None = None,
    ) -> Stream:
        query = linear(stream.normed, self.query, self.bias)
        if queries is not None:
            queries.append(query)
        context = attention(query, memory, layout, self.head_count)
        return self.add_norm(linear(context, self.output), stream)


class FeedForward(Module):
    def __init__(self, config: ModelConfig) -> None:
        self.up_projection = declare_matrix(config.feed_forward, config.width)
        self.bias = declare_vector(config.feed_forward)
        self.down_projection = declare_matrix(config.width, config.feed_forward)
        self.add_norm, self.activation = AddNorm(config), config.activation

    def forward(self, stream: Stream) -> Stream:
        weights = self.up_projection, self.bias, self.down_projection
        return self.add_norm(feed_forward(stream.normed, *weights, self.activation), stream)


class Layer(Module):
    def __init__(self, config: ModelConfig, is_decoder: bool) -> None:
        self.self_attention = SelfAttention(config)
        if is_decoder:
            self.cross_attention = CrossAttention(config)
        self.feed_forward = FeedForward(config)


class Stack(Module):
    def __init__(self, config: ModelConfig, layer_count: int, is_decoder: bool) -> None:
        position_count = config.max_length + config.extra_positions
        self.position_embedding = declare_matrix(position_count, config.width)
        bias_count = config.heads * (2 * config.relative_distance + 1)
        self.position_bias = declare_vector(bias_count) if config.relative_distance else None
        self.add_norm = AddNorm(config, has_bias=False) if config.embedding_norm else None
        self.layers = [Layer(config, is_decoder) for _ in range(layer_count)]


class Transformer(Module):
    """Matrices may have 16 bits, and vectors stay float32. `TorchTransformer` allocates them."""

    def __init__(self, config: ModelConfig, vocabulary_size: int, dropout: float = 0.0) -> None:
        self.config, self.dropout = config, dropout
        self.token_embedding = declare_matrix(vocabulary_size, config.width)  # tied with W1
        self.logit_bias = declare_vector(vocabulary_size) if config.logit_bias else None
        self.embedding_scale = math.sqrt(config.width) if config.initialization == "scaled" else 1.0
        self.encoder = Stack(config, config.encoder_layers, is_decoder=False)
        self.decoder = Stack(config, config.decoder_layers, is_decoder=True)
        self.length_head = declare_matrix(config.max_length, config.width)
        self.length_bias = declare_vector(config.max_length)
        self.review_head, self.review_bias = declare_vector(config.width), declare_vector(1)  # W2

    def encode(self, source: Rows, layout: Layout) -> Tensor:
        """H_enc, [S, width]. Each source begins with <LEN>."""
        stream = self._embed(self.encoder, source)
        for layer in self.encoder.layers:
            stream = layer.self_attention(stream, layout, None, self.encoder.position_bias)
            stream = layer.feed_forward(stream)
        return stream.normed

    def project_memory(self, encoded: Tensor) -> list[Tensor]:
        """Each decoder layer's keys and values of the source, [S, 2 * width]."""
        weights = [layer.cross_attention.key_value for layer in self.decoder.layers]
        return apply_linears(encoded, weights)

    def compute_length_logits(self, encoded: Tensor, first_rows: Tensor) -> Tensor:
        """[sentences, max_length], where column i is the logit of length i + 1."""
        logits = gather_rows(encoded, first_rows) @ self.length_head.T
        return upcast_tensor(logits) + self.length_bias

    def decode(
        self,
        target: Rows,
        layout: Layout,
        memory: Sequence[KeyValues],
        source_layout: Layouts,
        output_rows: OutputRows | None = None,
        caches: Sequence[KVCache] = (),
        source_states: Tensor | None = None,
        cross_queries: list[Tensor] | None = None,
    ) -> Tensor:
        """H_dec for a bidirectional sentence of `layout`, H_rev for a causal one.

        [T, width], or one row for each of `output_rows`. `source_states`, [T, width], are added to
        the embeddings, which gives a draft's slots the encoder output. The rows may come from
        several batches, with a tuple for each layer's `memory` and for `source_layout`.
        Each layer appends its queries of the source to `cross_queries`.
        """
        stream = self._embed(self.decoder, target, source_states)
        for index, layer in enumerate(self.decoder.layers):
            cache = caches[index] if caches else None
            stream = layer.self_attention(stream, layout, cache, self.decoder.position_bias)
            if output_rows and index == len(memory) - 1:
                stream = stream.select_rows(output_rows.rows)
                source_layout = output_rows.source_layout
            stream = layer.cross_attention(stream, memory[index], source_layout, cross_queries)
            stream = layer.feed_forward(stream)
        return stream.normed

    def build_review_input(self, draft: Tensor, positions: Tensor, boundary_id: int) -> Tensor:
        """With `shift_review`, the reviewer sees tokens 1..t-1 as in Eq. 6; otherwise 1..t."""
        if not self.config.shift_review:
            return draft
        return draft.roll(1).masked_fill(positions == 0, boundary_id)

    def _embed(self, stack: Stack, rows: Rows, addend: Tensor | None = None) -> Stream:
        tokens, positions, seeds = rows
        embedded = embed_tokens(
            self.token_embedding, tokens, stack.position_embedding, positions, self.embedding_scale
        )
        if addend is not None:
            embedded = embedded + addend
        dropout = Dropout(self.dropout, seeds, 0) if self.dropout and seeds is not None else None
        if not stack.add_norm:
            return Stream(embedded, embedded, dropout)
        return stack.add_norm(embedded, Stream(None, embedded, dropout))
