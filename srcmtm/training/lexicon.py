"""Training a model's lexicon by aligning the tokens of its training corpus."""

from dataclasses import replace

import numpy as np

from srcmtm.alignment.bitext import Bitext, EncodedText
from srcmtm.alignment.methods import Method, Stage, get_method
from srcmtm.alignment.training import train_model
from srcmtm.data.store import TokenStore
from srcmtm.model.lexicon import Lexicon
from srcmtm.model.packing import compute_positions
from srcmtm_kernels.offsets import compute_offsets

_MAX_TOKENS_PER_SIDE = 8_000_000
"""A larger sample costs time and memory, and changes few of the most probable translations."""
_SAMPLE_BLOCK_COUNT = 64
"""Blocks of adjacent sentences. A scattered sample would page the whole store into memory."""
_MIN_TOKENS_TO_PRUNE = 1_000_000


def train_lexicon(store: TokenStore, vocabulary_size: int, thread_count: int) -> Lexicon:
    """Uses IBM Model 1, whose flat distributions give a shortlist the high recall that it needs."""
    sides, vocabulary = (store.source, store.target), list(map(str, range(vocabulary_size)))
    token_count = max(side.token_count for side in sides)
    bounds = np.linspace(0, store.target.sentence_count, _SAMPLE_BLOCK_COUNT + 1).astype(np.int64)
    block_sizes = -(-np.diff(bounds) * min(token_count, _MAX_TOKENS_PER_SIDE) // token_count)
    indices = np.repeat(bounds[:-1], block_sizes) + compute_positions(block_sizes)
    texts = (
        EncodedText(tokens.astype(np.int32), compute_offsets(lengths), vocabulary)
        for tokens, lengths in (side.gather_sentences(indices) for side in sides)
    )
    min_count = 1 + (token_count > _MIN_TOKENS_TO_PRUNE)
    priors = replace(get_method("ibm1").priors, min_cooccurrences=min_count, prune_threshold=0.01)
    method = Method((Stage("ibm1", 2, min_posterior=0.01),), priors)
    model = train_model("ibm1", method, Bitext(*texts), thread_count)
    sources, targets, counts = model.tables[0]
    return Lexicon.from_counts(sources, targets, counts[:, 0], model.target.frequencies[:-1])
