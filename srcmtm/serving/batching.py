"""Dynamic batching of the texts of concurrent requests.

Requests of a similar size share a queue with dedicated threads. The operating system divides the
CPU between the queues, so a request never waits behind a much larger one.
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from srcmtm.common.cancellation import cancellation_check, raise_if_cancelled
from srcmtm.common.errors import SrcmtmError
lazy from srcmtm.translation.translator import Translator

_FIRST_QUEUE_CHARACTERS = 2048  # Each later queue takes requests that are 8 times as large.
_MAX_BATCH_TEXTS = 256
WAIT_SECONDS = 0.002  # How long after a batch an idle thread waits for the next one to fill.

type NBest = list[str]  # The translations of one text, best first.
type _Results = list[NBest | SrcmtmError]  # One for each text.
type _Batch = list[tuple[_PendingRequest, slice]]
type _BatchResults = list[_Results | BaseException]  # One for each entry of a _Batch.


class BatchOptions(NamedTuple):
    """The options that a request selects. All texts of a batch have the same ones."""

    markup: str = "text"
    nbest: int = 1


class _PendingRequest:
    def __init__(self, texts: Sequence[str], options: BatchOptions) -> None:
        self.texts, self.options = texts, options
        self.started_count = self.finished_count = 0
        self.results: list[Any] = [None] * len(texts)
        self.future: asyncio.Future[_Results] = asyncio.get_running_loop().create_future()

    def set_results(self, span: slice, results: _Results | BaseException) -> None:
        if self.future.done():
            return
        if isinstance(results, BaseException):
            return self.future.set_exception(results)
        self.results[span] = results
        self.finished_count += len(results)
        if self.finished_count == len(self.texts):
            self.future.set_result(self.results)


class RequestBatcher:
    """Must be called from the event loop's thread."""

    def __init__(self, translator: Translator, decoding: dict[str, Any]) -> None:
        self._translator, self._decoding, runtime = translator, decoding, translator.runtime
        arguments = self._run_batch, runtime.worker_count, runtime.disable_intra_op_threads
        self._queues = defaultdict[int, _BatchQueue](partial(_BatchQueue, *arguments))

    async def try_translate(self, texts: Sequence[str], options: BatchOptions) -> _Results:
        """The result for a text that cannot be translated is its error."""
        if not texts:
            return []
        size = (sum(map(len, texts)) + len(texts)) * options.nbest
        queue = self._queues[((size // _FIRST_QUEUE_CHARACTERS).bit_length() + 2) // 3]
        queue.add(request := _PendingRequest(texts, options))
        return await request.future

    def _run_batch(self, batch: _Batch) -> _BatchResults:
        """If the batch fails or a request is cancelled, each request is retried separately."""
        texts = [text for request, span in batch for text in request.texts[span]]
        try:
            cancellation_check.set(lambda: any(request.future.done() for request, _ in batch))
            raise_if_cancelled()
            results = iter(self._translate(texts, *batch[0][0].options))
        except BaseException as error:  # A panic in a Rust library is not an Exception.
            return [error] if len(batch) == 1 else [self._run_batch([entry])[0] for entry in batch]
        finally:
            cancellation_check.set(bool)  # Releases the batch's texts.
        return [list(islice(results, span.stop - span.start)) for _, span in batch]

    def _translate(self, texts: list[str], markup: str, nbest: int) -> _Results:
        options = {**self._decoding, "markup": markup}
        if nbest == 1:
            outputs = self._translator.try_translate(texts, **options)
            return [output if isinstance(output, SrcmtmError) else [output] for output in outputs]
        return [
            SrcmtmError(result.error)
            if result.error
            else [hypothesis.text for hypothesis in result.hypotheses] or [result.text]
            for result in self._translator.translate_detailed(texts, nbest=nbest, **options)
        ]


class _BatchQueue:
    """Divides the texts of all active clients evenly among `worker_count` threads.

    A client that just got a response is likely to send another request. A thread that did not wait
    for it would get batches of about half the size, which cost more per text.
    """

    def __init__(
        self, run: Callable[[_Batch], _BatchResults], worker_count: int, initializer: Callable
    ) -> None:
        self._run, self._worker_count, self._idle_count = run, worker_count, worker_count
        self._pool = ThreadPoolExecutor(worker_count, initializer=initializer)
        self._loop = asyncio.get_running_loop()
        self._requests: list[_PendingRequest] = []  # With unstarted texts, oldest first.
        self._running_texts = 0
        self._expected_texts = 0  # Recently completed, and not yet followed by new ones.
        self._is_start_scheduled = False
        self._wait_timer: asyncio.TimerHandle | None = None

    def add(self, request: _PendingRequest) -> None:
        self._requests.append(request)
        self._expected_texts = max(0, self._expected_texts - len(request.texts))
        if self._idle_count and not self._is_start_scheduled:
            self._is_start_scheduled = True  # More may arrive in this iteration of the event loop.
            self._loop.call_soon(self._start_batches)

    def _start_batches(self) -> None:
        self._is_start_scheduled = False
        while self._idle_count and (batch := self._take_batch()):
            self._idle_count -= 1
            self._pool.submit(self._run_in_worker, batch)

    def _run_in_worker(self, batch: _Batch) -> None:
        self._loop.call_soon_threadsafe(self._finish_batch, batch, self._run(batch))

    def _take_batch(self) -> _Batch:
        """Uses the oldest request's options. Returns [] if more texts are expected."""
        requests = [request for request in self._requests if not request.future.done()]
        queued_texts = sum(len(request.texts) - request.started_count for request in requests)
        active_texts = self._running_texts + queued_texts + self._expected_texts
        capacity = min(math.ceil(active_texts / self._worker_count), _MAX_BATCH_TEXTS)
        if self._expected_texts and queued_texts < capacity:
            return []
        batch = []
        for request in requests:
            if capacity and request.options == requests[0].options:
                count = min(capacity, len(request.texts) - request.started_count)
                batch.append((request, slice(request.started_count, request.started_count + count)))
                request.started_count += count
                self._running_texts += count
                capacity -= count
        self._requests = [item for item in requests if item.started_count < len(item.texts)]
        return batch

    def _finish_batch(self, batch: _Batch, batch_results: _BatchResults) -> None:
        self._idle_count += 1
        for (request, span), results in zip(batch, batch_results, strict=True):
            self._running_texts -= span.stop - span.start
            request.set_results(span, results)
            if request.finished_count == len(request.texts):
                self._expected_texts += request.finished_count
        if self._wait_timer:
            self._wait_timer.cancel()
        self._wait_timer = self._loop.call_later(WAIT_SECONDS, self._stop_waiting)
        self._start_batches()

    def _stop_waiting(self) -> None:
        self._expected_texts = 0
        self._start_batches()
