"""Column sums in plain PyTorch."""

from collections.abc import Sequence

from torch import Tensor


def write_sums(
    partials: Tensor, sizes: Sequence[int], outputs: Sequence[Tensor | None], accumulate: bool
) -> None:
    column_sums = partials[:, : sum(sizes)].sum(0).split(list(sizes))
    for out, sums in zip(outputs, column_sums, strict=True):
        if out is not None:
            out.copy_(out + sums if accumulate else sums)
