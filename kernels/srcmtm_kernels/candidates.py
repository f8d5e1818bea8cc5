"""The arrays that all search ops share.

A candidate whose entries are all 0 is padding, and no op modifies it.
"""

from typing import Any, NamedTuple

type Array = Any
"""int32 or float32: a numpy array on the host, a tensor on a device, or a Proxy during tracing."""


class Candidates(NamedTuple):
    """Translations in progress. Each has a fixed range of rows in `tokens` and in the KV cache.

    The positions from `starts` up to `ends` are active: the next decoder pass computes them. A
    candidate without active positions is finished. The candidates of one source are adjacent.
    """

    tokens: Array
    offsets: Array
    """Each candidate's first row."""
    starts: Array
    ends: Array
    sources: Array
    """The batch index of each candidate's source."""
    source_offsets: Array
    """Each source's first row in the encoder output, followed by the total row count."""
    parent_rows: Array | None = None
    """In beam search: for each row, the row of the preceding token."""
    masked_counts: Array | None = None
    """In Mask-Predict: each candidate's count of mask tokens."""


class Predictions(NamedTuple):
    """The output of a decoder pass for its packed rows."""

    bounds: Array
    """[candidates, 5]: the first two columns are each candidate's range of packed rows."""
    buffer_rows: Array
    """Each packed row's index in `Candidates.tokens`."""
    tokens: Array
    """[rows, k]: the most probable tokens, best first."""
    log_probs: Array
    next_log_probs: Array | None = None
    """The log-probability of the token that follows each row in its candidate."""
    keep_logits: Array | None = None
    """The review logit of each row's input token: Eq. 6 before the sigmoid."""


class Shortlists(NamedTuple):
    """For each source, the sorted token ids that its translation may use."""

    tokens: Array
    offsets: Array
