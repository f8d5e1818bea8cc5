import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm.common.errors import SrcmtmError
from srcmtm.serving import batching
from srcmtm.serving.batching import BatchOptions, RequestBatcher
from tests.support.servers import TIMEOUT_SECONDS, UppercaseTranslator


def translate_concurrently(translator, requests):
    async def run():
        batcher = RequestBatcher(translator, {})
        coroutines = [batcher.try_translate(texts, options) for texts, options in requests]
        return await asyncio.wait_for(
            asyncio.gather(*coroutines, return_exceptions=True), TIMEOUT_SECONDS
        )

    return asyncio.run(run())


@pytest.mark.parametrize(("worker_count", "sizes"), [(1, [16]), (2, [8, 8]), (3, [4, 6, 6])])
def test_concurrent_requests_are_divided_evenly_among_workers(worker_count, sizes):
    translator = UppercaseTranslator(worker_count)
    translate_concurrently(translator, [([f"text {n}"], BatchOptions()) for n in range(16)])
    assert sorted(map(len, translator.batches)) == sizes


@pytest.mark.parametrize(("client_count", "size"), [(16, 8), (1, 1)])
def test_workers_wait_only_for_returning_clients(monkeypatch, client_count, size):
    monkeypatch.setattr(batching, "WAIT_SECONDS", 2 * TIMEOUT_SECONDS)

    async def run_client(batcher, index):
        while len(translator.batches) < 20:
            await batcher.try_translate(["a"], BatchOptions())
            await asyncio.sleep(0.001 * (index % 4))

    async def run():
        batcher = RequestBatcher(translator, {})
        tasks = [asyncio.ensure_future(run_client(batcher, index)) for index in range(client_count)]
        await asyncio.wait(tasks, timeout=TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED)

    translator = UppercaseTranslator(worker_count=2)
    asyncio.run(run())
    assert list(map(len, translator.batches[:20])) == [size] * 20


TEXTS = st.lists(st.sampled_from(["", "a", "dog", "long " * 90, "bad", "crash"]), max_size=3)
OPTIONS = st.builds(BatchOptions, st.sampled_from(["text", "html"]), st.sampled_from([1, 3]))


@given(
    st.lists(st.tuples(TEXTS, st.sampled_from([1, 2, 100]), OPTIONS), max_size=6), st.integers(1, 3)
)
def test_result_is_independent_of_concurrent_requests(requests, worker_count):
    requests = [(texts * copies, options) for texts, copies, options in requests]
    results = translate_concurrently(UppercaseTranslator(worker_count), requests)
    for (texts, options), result in zip(requests, results, strict=True):
        if "crash" in texts:
            assert isinstance(result, KeyError)
            continue
        for text, nbest in zip(texts, result, strict=True):
            if text == "bad":
                assert isinstance(nbest, SrcmtmError)
            else:
                assert (nbest[0], len(nbest)) == (text.upper(), min(options.nbest, len(text) or 1))


def test_batch_has_one_markup_option():
    translator = UppercaseTranslator()
    translate_concurrently(
        translator, [([markup], BatchOptions(markup)) for markup in ("text", "html") * 2]
    )
    assert translator.batches == [["text"] * 2, ["html"] * 2]
    assert translator.options == [{"markup": "text"}, {"markup": "html"}]


@pytest.mark.parametrize("large", [["wait " * 100_000], ["wait"] * 100_000])
def test_smaller_requests_overtake_a_large_one(large):
    async def run():
        batcher = RequestBatcher(translator := UppercaseTranslator(), {})
        pending = asyncio.ensure_future(batcher.try_translate(large, BatchOptions()))
        await asyncio.sleep(0)
        for smaller in ("a" * 20_000, "a" * 3000, "a"):
            assert await batcher.try_translate([smaller], BatchOptions()) == [[smaller.upper()]]
        assert not pending.done()
        translator.gate.set()
        assert len(await pending) == len(large)

    asyncio.run(run())


def test_remaining_texts_of_a_failed_request_are_skipped():
    translator = UppercaseTranslator()
    (result,) = translate_concurrently(translator, [(["crash"] + ["dog"] * 10_000, BatchOptions())])
    assert isinstance(result, KeyError) and sum(map(len, translator.batches)) < 1000


def test_panic_does_not_terminate_a_worker():
    class Panic(BaseException):
        pass

    class PanickingTranslator(UppercaseTranslator):
        def try_translate(self, texts, **options):
            if "panic" in texts:
                raise Panic
            return super().try_translate(texts, **options)

    first, second = translate_concurrently(
        PanickingTranslator(), [(["panic"], BatchOptions()), (["a"], BatchOptions())]
    )
    assert isinstance(first, Panic) and second == [["A"]]
