"""An untrained `base` model, with every system forced to translations as long as their sources.

Mask-Predict has T = 10 and ℓ = 5. workload.py says how draft and review is forced.
"""

import itertools
import time
import timeit
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
lazy import transformers

from benchmarks.profiling import print_profile
from benchmarks.torch_baseline import pad_sentences
from benchmarks.workload import (
    DEVICE,
    DTYPE,
    ON_GPU,
    build_base_translators,
    make_translation_workload,
)
from srcmtm.model.packing import Packed
from srcmtm.text.lines import read_lines

SEARCHES = "draft and review", "Mask-Predict", "greedy", "beam 4"
FILE_LINES = 3000 if ON_GPU else 16


class MarianPeer:
    """Beam 4 in transformers, at the same size, in batches sorted by length."""

    def __init__(self, saved):
        config, self._tokenizer = saved.config, saved.tokenizer
        sizes = {
            "layers": config.decoder_layers,
            "attention_heads": config.heads,
            "ffn_dim": config.feed_forward,
        }
        ids = dict.fromkeys(
            ("pad_token_id", "eos_token_id", "decoder_start_token_id"), saved.tokenizer.boundary_id
        )
        settings = transformers.MarianConfig(
            vocab_size=saved.tokenizer.size,
            d_model=config.width,
            activation_function="relu",
            forced_eos_token_id=None,
            **{
                f"{side}_{name}": size
                for side in ("encoder", "decoder")
                for name, size in sizes.items()
            },
            **ids,
        )
        self._model = transformers.MarianMTModel(settings).to(DEVICE, DTYPE).eval()

    def translate(self, lines):
        sources, translations = sorted(self._tokenizer.encode(lines), key=len), []
        size = 512 if ON_GPU else 8
        for start in range(0, len(sources), size):
            batch = Packed.from_sequences(sources[start : start + size])
            (tokens, padding), length = pad_sentences(batch, DEVICE), round(np.mean(batch.lengths))
            with torch.inference_mode():
                output = self._model.generate(
                    tokens,
                    attention_mask=~padding,
                    num_beams=4,
                    min_new_tokens=length,
                    max_new_tokens=length,
                )
            translations += map(self._tokenizer.decode, output.tolist())
        return translations


@pytest.fixture(scope="module")
def searches(corpus, runs_directory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield build_base_translators(corpus, runs_directory, monkeypatch)


@pytest.fixture(scope="module")
def lines(request, corpus):
    text = request.config.getoption("text") or corpus[0]
    return [line for line in read_lines(text) if line][:FILE_LINES]


def measure_length_ratio(translate, lines):
    """Shows whether the lengths were really forced."""
    tokenizer = translate.func.__self__.tokenizer
    with patch.object(tokenizer, "decode_packed", wraps=tokenizer.decode_packed) as decode:
        translate(lines)
    target_count = sum(len(call.args[0]) for call in decode.call_args_list)
    return target_count / sum(map(len, tokenizer.encode(lines)))


def sample_by_length(lines, count):
    """Batches of one line each, with lengths that are typical of all lines."""
    step = len(lines) // count
    return [[line] for line in sorted(lines, key=len)[step // 2 :: step]]


@pytest.mark.parametrize("search", SEARCHES)
def test_sentence_latency(compare_rates, record_metric, searches, lines, search):
    translate, batches = searches[search], sample_by_length(lines, 50 if ON_GPU else 2)
    workload, start_time = make_translation_workload(translate, batches), time.perf_counter()
    workload()
    record_metric("first time, with the captures, s", time.perf_counter() - start_time)
    rates = compare_rates("sentences", workload, {}, 3, 0)
    record_metric("ms a sentence", 1000 / rates["srcmtm"])
    if ON_GPU:
        batches = sample_by_length(lines, 10)
        workload = make_translation_workload(translate, batches)
        workload()
        record_metric("the GPU's busy time, ms", print_profile(workload, len(batches)))


@pytest.mark.parametrize("search", SEARCHES)
def test_file_throughput(compare_rates, record_metric, searches, lines, search):
    translate = make_translation_workload(searches[search], [lines])
    record_metric(
        "target tokens for each source token", measure_length_ratio(searches[search], lines)
    )
    rates = compare_rates("sentences", translate, {}, 5, 1)
    if ON_GPU:
        record_metric("the GPU's busy time, ms", busy_time := print_profile(translate, 1))
        record_metric("its share, %", busy_time * rates["srcmtm"] / len(lines) / 10)


@pytest.mark.parametrize("mode", ["one sentence", "a file"])
def test_speed_against_transformers(compare_rates, record_metric, searches, lines, mode):
    pytest.importorskip("transformers")
    batches = [lines] if mode == "a file" else sample_by_length(lines, 10 if ON_GPU else 2)
    saved, beam = searches["greedy"].func.__self__.saved, "beam 4 in transformers"
    peers = {
        beam: MarianPeer(saved).translate,
        "srcmtm's Mask-Predict": searches["Mask-Predict"],
        "srcmtm's beam 4": searches["beam 4"],
    }
    workloads = {
        name: make_translation_workload(translate, batches) for name, translate in peers.items()
    }
    workload = make_translation_workload(searches["draft and review"], batches)
    rates = compare_rates("sentences", workload, workloads, 2, 1)
    for name in ("srcmtm's Mask-Predict", "srcmtm's beam 4"):
        record_metric(f"{name}, times as fast as {beam}", rates[name] / rates[beam])
    record_metric("tokens a sentence", np.mean(list(map(len, saved.tokenizer.encode(lines)))))


@pytest.fixture(scope="module")
def ctranslate_peers(searches, tmp_path_factory):
    """By count of CUDA streams: the same weights in fp16. It needs cuBLAS 12."""
    ctranslate = pytest.importorskip("benchmarks.ctranslate", reason="needs ctranslate2")
    saved = searches["greedy"].func.__self__.saved
    directory = ctranslate.export_model(saved, tmp_path_factory.mktemp("peer"), "float16")
    create_peer = partial(ctranslate.CTranslate2Peer, directory, saved.tokenizer)
    return {count: create_peer(count, 1, "cuda") for count in (1, 2, 4)}


@pytest.mark.skipif(not ON_GPU, reason="test_ctranslate.py has the CPU's comparison")
@pytest.mark.parametrize("mode", ["one sentence", "a file"])
@pytest.mark.parametrize(("search", "beam"), [("greedy", 1), ("beam 4", 4)])
def test_speed_against_ctranslate(
    compare_rates, record_metric, searches, ctranslate_peers, lines, search, beam, mode
):
    batches = [lines] if mode == "a file" else sample_by_length(lines, 10)
    grid = itertools.product(ctranslate_peers, (250, 500, 1000)) if mode == "a file" else [(1, 1)]
    peers = {
        (streams, size): make_translation_workload(
            ctranslate_peers[streams].translate_to_source_length,
            batches,
            beam=beam,
            batch_size=size,
        )
        for streams, size in grid
    }
    streams, size = min(peers, key=lambda key: min(timeit.repeat(peers[key], number=1, repeat=2)))
    record_metric(f"CTranslate2: {streams} streams, batches of", size)
    workload = make_translation_workload(searches[search], batches)
    compare_rates("sentences", workload, {"CTranslate2 in fp16": peers[streams, size]}, 3, 1)
