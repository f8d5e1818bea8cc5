"""Adapting a pretrained model and a corpus to each other, before the first update."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from srcmtm.common.serialization import to_stored_key
from srcmtm.data.corpus import ParallelLines
from srcmtm.markup.pairs import protect_pair
from srcmtm.markup.segment import SegmentBuilder
from srcmtm.model.folder import SavedModel
from srcmtm.text.mapped_tokenizer import UNKNOWN_PIECE, MappedTokenizer
from srcmtm.text.tokenizer import Tokenizer

_NOISE_SCALE = 0.1
"""Relative to the spread of the embeddings. A short run could not separate equal rows."""


def extend_tokenizer(tokenizer: Tokenizer, chunks: Iterable[ParallelLines]) -> MappedTokenizer:
    """Adds a piece for each character of `chunks` that `tokenizer` cannot spell."""
    assert isinstance(tokenizer, MappedTokenizer)
    characters = set[str](), set[str]()
    for chunk in chunks:
        for side, lines in zip(characters, chunk, strict=True):
            side.update(*lines)
    extended = tokenizer.add_characters(*characters)
    if count := extended.piece_count - tokenizer.piece_count:
        logging.getLogger("srcmtm").info(f"added {count:,} characters to the vocabulary")
    return extended


def protect_pairs(model: SavedModel | None, pairs: ParallelLines) -> ParallelLines:
    """A pretrained model learns the text as it is in translation. Other models learn it raw."""
    if not (model and model.tokenizer.is_pretrained):
        return pairs
    builder = SegmentBuilder(model, mark_terms=False)
    protected = [protect_pair(*pair, builder) for pair in zip(*pairs, strict=True)]
    return [source for source, _ in protected], [target for _, target in protected]


def extend_embedding(model: SavedModel, tokenizer: Tokenizer) -> SavedModel:
    """Returns `model` with the rows for `tokenizer`, which is a result of `extend_tokenizer`."""
    assert isinstance(model.tokenizer, MappedTokenizer) and isinstance(tokenizer, MappedTokenizer)
    old, new = model.tokenizer.vocabulary, tokenizer.vocabulary
    start, weights = old.source_start, dict(model.weights)
    # The target's ids and then the source's. With a joint vocabulary, the first span is empty.
    spans = slice(start), slice(start, len(old.pieces))
    sides = new.pieces[: new.source_start], new.pieces[new.source_start :]
    for key in weights.keys() & map(to_stored_key, ("token_embedding", "logit_bias")):
        rows, generator = list[Tensor](), torch.Generator().manual_seed(0)
        for span, pieces in zip(spans, sides, strict=True):
            known = weights[key][span]
            rows += known, *_create_rows(known, pieces, generator)
        # Rows of zeros would compete in the softmax, since most of T5's logits are negative.
        mean = weights[key][: len(old.pieces)].mean(0, keepdim=True)
        weights[key] = torch.cat([*rows, *[mean] * (tokenizer.size - tokenizer.piece_count)])
    return replace(model, tokenizer=tokenizer, weights=weights)


def _create_rows(known: Tensor, pieces: Sequence[str], generator: torch.Generator) -> list[Tensor]:
    """A new row starts near the unknown piece's, which stood for its character in pretraining.

    A missing ASCII character is syntax, which the model should not write. It starts near the mean.
    """
    if not (characters := pieces[len(known) :]):
        return []
    unknown, mean = known[pieces.index(UNKNOWN_PIECE)], known.mean(0)
    rows = torch.stack([mean if character.isascii() else unknown for character in characters])
    return [rows + _NOISE_SCALE * known.std(0) * torch.randn(rows.shape, generator=generator)]
