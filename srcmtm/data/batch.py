"""One rank's share of an update, and the inputs that every objective needs. Runs on the host."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from torch import Tensor

from srcmtm.data.noise import RngStream, derive_token_seeds
from srcmtm.data.order import split_evenly
from srcmtm.data.shapes import DynamicShapes
from srcmtm.data.store import CorpusSide
from srcmtm.model import packing
from srcmtm.model.packing import Ints, Packed, PaddedLengths
from srcmtm.model.transformer import OutputRows, Rows
from srcmtm.text.tokenizer import Tokenizer
from srcmtm_kernels.attention import Layouts
from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.rng import derive_key


class MicroBatch(NamedTuple):
    source: Packed
    target: Packed
    rng_seeds: Ints  # One per sentence. They depend on the update, but not on how it is split.
    prediction_counts: Ints  # The number of tokens to predict in each sentence.
    target_corpus: CorpusSide  # The distribution of random replacement tokens.


class EncoderInput(NamedTuple):
    rows: Rows
    layout: Layout


class DecoderPass(NamedTuple):
    layout: Layout
    source_layout: Layouts
    output_rows: OutputRows | None = None

    @classmethod
    def from_groups(
        cls,
        shapes: DynamicShapes,
        name: str,
        groups: Sequence[tuple[PaddedLengths, PaddedLengths, bool]],
    ) -> Self:
        """A group is (target lengths, source lengths, is_causal). Their rows are concatenated."""
        queries = np.concatenate([target.queries for target, _, _ in groups])
        source_keys = np.concatenate([source.keys for _, source, _ in groups])
        layout = build_self_layout(shapes, name, [(target, causal) for target, _, causal in groups])
        return cls(layout, shapes.build_layout(f"{name} cross", queries, source_keys))


class Batch(NamedTuple):
    micro_batches: tuple[Any, ...]  # The inputs that `InputBuilder.build_inputs` returns.
    passes: tuple[DecoderPass, ...]
    predicted_total: Tensor  # Summed over all micro-batches and ranks.


class TokenCounts(NamedTuple):
    """Totals of one update over all ranks. Checkpoints store their sums under these names."""

    tokens: int
    masked: int  # The tokens to predict.


class InputBuilder(Protocol):
    """The methods of an objective that run on the host."""

    def count_predictions(self, target_lengths: Ints, rng_seeds: Ints) -> Ints: ...

    def build_inputs(
        self, micro_batches: Sequence[MicroBatch], shapes: DynamicShapes
    ) -> tuple[Sequence[Any], Sequence[DecoderPass]]: ...


class Batcher(NamedTuple):
    source: CorpusSide
    target: CorpusSide
    method: InputBuilder
    shapes: DynamicShapes
    seed: int
    micro_batch_count: int
    rank: int = 0
    world_size: int = 1

    def build_batch(self, update: int, indices: Ints) -> tuple[Batch, TokenCounts]:
        """`indices` lists the sentences of the whole update, over all ranks."""
        lengths = self.target.get_lengths(indices)
        seeds = derive_key(derive_key(derive_key(0, self.seed), update), indices)
        # Every rank computes every count, so the loss normalizer needs no communication.
        predicted = self.method.count_predictions(lengths, seeds)
        bounds = split_evenly(lengths, self.world_size * self.micro_batch_count)
        micro_batches, start = [], self.rank * self.micro_batch_count
        for index in range(start, start + self.micro_batch_count):
            span = slice(bounds[index], bounds[index + 1])
            source, target = (s.gather_sentences(indices[span]) for s in (self.source, self.target))
            micro_batch = MicroBatch(source, target, seeds[span], predicted[span], self.target)
            micro_batches.append(micro_batch)
        inputs, passes = self.method.build_inputs(micro_batches, self.shapes)
        counts = TokenCounts(int(lengths.sum()), int(predicted.sum()))
        return Batch(tuple(inputs), tuple(passes), packing.to_int32_tensor([counts.masked])), counts


def build_self_layout(
    shapes: DynamicShapes, name: str, groups: Sequence[tuple[PaddedLengths, bool]]
) -> Layout:
    """The self-attention layout of `groups`, each of which is (lengths, is_causal)."""
    queries = np.concatenate([lengths.queries for lengths, _ in groups])
    keys = np.concatenate([lengths.keys for lengths, _ in groups])
    causal = np.concatenate([np.full(len(lengths.keys), flag) for lengths, flag in groups])
    return shapes.build_layout(f"{name} self", queries, keys, causal)


def build_encoder_input(
    micro_batch: MicroBatch, tokenizer: Tokenizer, shapes: DynamicShapes
) -> tuple[EncoderInput, PaddedLengths]:
    """Adds <LEN>, or a pretrained model's prompt, to each source. Also returns the lengths."""
    source = reduce(Packed.prepend_token, reversed(tokenizer.source_prefix), micro_batch.source)
    source = reduce(Packed.append_token, tokenizer.source_suffix, source)
    lengths = shapes.pad_lengths("source", source.lengths)
    seeds = derive_key(derive_token_seeds(micro_batch.rng_seeds, source.lengths), RngStream.ENCODE)
    rows = pad_rows(source, seeds, int(lengths.queries.sum()))
    return EncoderInput(rows, shapes.build_layout("encoder", *lengths)), lengths


def pad_rows(sentences: Packed, rng_seeds: Ints, row_count: int) -> Rows:
    columns = sentences.tokens, packing.compute_positions(sentences.lengths), rng_seeds
    return Rows(*(packing.pad_to_tensor(column, row_count, 0) for column in columns))
