"""Splitting a stream of sentences into batches for inference."""

from collections.abc import Callable, Iterable, Iterator

from srcmtm.common.cancellation import raise_if_cancelled
from srcmtm.runtime.runtime import Runtime


def iter_batches[T](
    items: Iterable[T], count_rows: Callable[[T], float], runtime: Runtime
) -> Iterator[list[T]]:
    """Keeps the input order: packed batches gain nothing from sorting by length."""
    batch: list[T] = []
    batch_rows = 0.0
    for item in items:
        item_rows = count_rows(item)
        if batch and batch_rows + item_rows > runtime.max_batch_rows:
            yield batch
            raise_if_cancelled()
            batch, batch_rows = [], 0
        batch.append(item)
        batch_rows += item_rows
    if batch:
        yield batch
