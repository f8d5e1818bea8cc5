"""Builds batches on a background thread while the GPU computes."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

_QUEUE_DEPTH = 3


def prefetch_map[T](function: Callable[[int], T], indices: Iterable[int]) -> Generator[T]:
    """Like `map`, with up to _QUEUE_DEPTH results computed in advance."""
    pending: deque[Future[T]] = deque()
    with ThreadPoolExecutor(1) as worker:
        for index in indices:
            pending.append(worker.submit(function, index))
            if len(pending) > _QUEUE_DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
