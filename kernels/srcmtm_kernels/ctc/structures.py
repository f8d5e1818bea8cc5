"""The arguments and results of the CTC ops. All indices are int32.

Sentence i has the rows offsets[i] to offsets[i + 1]. Rows after the last offset are padding, and a
padding sentence has no rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

IGNORED = -1
"""Marks a slot that is not forced, and a row that has no label."""


class PackedReferences(NamedTuple):
    """The concatenated reference translations. They contain no blank and no boundary."""

    tokens: Tensor
    offsets: Tensor
    max_length: int
    """Determines the size of the work buffers. A longer reference is ignored."""


class SlotPredictions(NamedTuple):
    """One value per slot."""

    aligned: Tensor
    """The symbols of the reference's best alignment; IGNORED if it has no alignment."""
    tokens: Tensor
    """The most probable symbol other than the blank. The lowest id wins a tie."""
    blank_margins: Tensor
    """The blank's logit minus that token's, in float32."""
    blank_id: int

    def argmax(self, blank_penalty: float | Tensor = 0.0) -> Tensor:
        """The most probable symbols, after subtracting `blank_penalty` from the blank's logit."""
        return torch.where(self.blank_margins > blank_penalty, self.blank_id, self.tokens)


class PackedDrafts(NamedTuple):
    """Each sentence has a fixed range of rows: a boundary, its draft, and boundaries as padding."""

    tokens: Tensor
    offsets: Tensor
    lengths: Tensor
    """Each draft's token count, without boundaries."""


class DraftLabels(NamedTuple):
    """One label per row of `PackedDrafts.tokens`. Rows after a draft's end are IGNORED."""

    keep_labels: Tensor
    """1 if the row's token matches a reference token, and otherwise 0. IGNORED at the boundary."""
    next_tokens: Tensor
    """The reference token that should follow the row, or the boundary if none is left."""
