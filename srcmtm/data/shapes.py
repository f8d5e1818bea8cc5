"""The sizes to which the tensors of a batch are padded."""

from collections import defaultdict
from collections.abc import Callable
from typing import override

import numpy as np

from srcmtm.model.packing import Ints, PaddedLengths
from srcmtm_kernels.attention.layout import Layout

_MAX_TARGET_HEADROOM = 96  # The length of a long sentence.


class DynamicShapes:
    """Pads to the next multiple of 16, which lets oneDNN reuse its generated code.

    Sizes depend only on the batch, so a resumed run rounds exactly like an uninterrupted one.
    """

    def pad_size(self, name: str, size: int) -> int:
        return -(-size // 16) * 16

    def pad_sentence_count(self, count: int) -> int:
        return self.pad_size("sentences", count + 1)

    def pad_lengths(self, name: str, lengths: Ints) -> PaddedLengths:
        """Adds at least one padding row, which the padding of row indices points to."""
        row_count = self.pad_size(name, int(lengths.sum()) + 1)
        return PaddedLengths.from_lengths(lengths, self.pad_sentence_count(len(lengths)), row_count)

    def build_layout(
        self, name: str, queries: Ints, keys: Ints, causal: np.ndarray | bool = False
    ) -> Layout:
        layout = Layout.from_lengths(queries, keys, causal)
        return layout.pad_tiles(self.pad_size(f"{name} tiles", len(layout.tiles)))


class FixedShapes(DynamicShapes):
    """Pads each tensor to a fixed capacity, so that an update replays as a CUDA graph.

    Sizes vary by a few percent between batches. A capacity that is exceeded is raised, with
    headroom, which happens a few times early in a run.
    """

    def __init__(self) -> None:
        self._capacities: defaultdict[str, int] = defaultdict(int)

    @override
    def pad_size(self, name: str, size: int) -> int:
        if size > self._capacities[name]:
            headroom = int(3 * size**0.5)
            if name == "target":  # Batches are split by this size, so it varies by one sentence.
                headroom = min(headroom, _MAX_TARGET_HEADROOM)
            self._capacities[name] = super().pad_size(name, size + headroom)
        return self._capacities[name]

    def build_on_all_ranks[T](
        self, build: Callable[[], T], all_gather: Callable[[dict[str, int]], list[dict[str, int]]]
    ) -> T:
        """Calls `build` until no rank raises a capacity, so that all recapture at one update."""
        while True:
            previous, result = dict(self._capacities), build()
            for capacities in all_gather(dict(self._capacities)):
                for name, capacity in capacities.items():
                    self._capacities[name] = max(self._capacities[name], capacity)
            if self._capacities == previous:
                return result
