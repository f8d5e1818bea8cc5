"""A sweep of the decoding kernels' launch settings, at the sizes of `base`. Needs a GPU.

Each figure is one launch's time within a CUDA graph. The settings `None` are the defaults.
"""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

from benchmarks.workload import DEVICE, DTYPE, ON_GPU, sample_lengths
from srcmtm.runtime.cuda.capture import CudaGraph
from srcmtm_kernels.add_norm import add_norm
from srcmtm_kernels.attention import attention
from srcmtm_kernels.attention import gpu as attention_kernels
from srcmtm_kernels.attention.kv_cache import update_kv_cache
from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.deferred import materialize_tensor
from srcmtm_kernels.feed_forward import gpu as feed_forward_kernels
from srcmtm_kernels.gpu_tiles import TileConfig
from srcmtm_kernels.linear import linear
from srcmtm_kernels.small_linear import gpu as linear_kernels
from srcmtm_kernels.topk_tokens import gpu as topk_kernels
from srcmtm_kernels.topk_tokens import topk_tokens

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
WIDTH, HEADS, VOCABULARY = 512, 8, 32064
COLD_BYTES = 80e6
"""Weights of this total size exceed the L2 cache, as a model's do."""
LARGE_TILES = [
    (128, 128, 64, 4, 3, True),
    (128, 128, 64, 8, 2, True),
    (128, 128, 32, 8, 4, True),
    (128, 256, 64, 8, 3, True),
    (256, 128, 64, 8, 2, True),
    (64, 256, 64, 4, 2, True),
    (64, 128, 64, 4, 3, True),
]
SMALL_TILES = [
    (16, 64, 128, 4, 3, False),
    (16, 128, 64, 4, 4, False),
    (16, 256, 64, 4, 3, False),
    (64, 128, 64, 4, 3, True),
    (128, 128, 64, 8, 3, False),
    (128, 256, 64, 8, 2, True),
]


def sweep_settings(*values):
    return pytest.mark.parametrize("settings", [None, *values], ids=str)


def create_matrices(row_count, column_count, count=None):
    count = count or round(COLD_BYTES / (2 * row_count * column_count))
    return (torch.randn(count, row_count, column_count, device=DEVICE) / 8).to(DTYPE).unbind()


@pytest.fixture
def time_launches(benchmark, record_metric, monkeypatch, settings):
    """Times `workloads`: by name, a list of functions that each launch the kernel once.

    `override` is the module, the name of its function that selects settings, and their type.
    """

    def run(override, workloads):
        module, name, convert = override
        if isinstance(settings, str):
            monkeypatch.setenv("SRCMTM_PLAIN", settings)
        elif settings:
            monkeypatch.setattr(module, name, lambda *_: convert(settings))
        for label, launches in workloads.items():
            graph = CudaGraph(partial(run_launches, launches), DEVICE)
            with torch.inference_mode():
                graph(())
            times = [time_replay(graph) for _ in range(9)]
            record_metric(f"{label}, µs", 1000 * np.median(times) / len(launches))

    return lambda *args: benchmark.pedantic(run, args)


def run_launches(launches, _):
    for launch in launches:
        materialize_tensor(launch())


def time_replay(graph):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # Hides the latency of the next launch.
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def make_namer(*names):
    return lambda values: dict(zip(names, values, strict=True))


def project_normed(x, vector, weight):
    return linear(add_norm(x, vector, x, vector, vector)[1], weight)


@sweep_settings(
    "small",
    "overlap",
    *((16, n, 512, warps, warps, 3) for n in (8, 16, 32) for warps in (4, 8)),
    (8, 16, 512, 4, 4, 3),
    (16, 16, 512, 1, 4, 3),
    (16, 32, 512, 1, 4, 3),
    (16, 32, 512, 1, 8, 3),
    (16, 64, 512, 1, 8, 1),
    (32, 32, 256, 1, 4, 4),
    (32, 64, 512, 1, 8, 1),
    (64, 16, 256, 1, 4, 4),
    (64, 32, 128, 1, 4, 6),
    (8, 8, 512, 4, 4, 4),
    (8, 32, 512, 4, 4, 3),
    (32, 16, 512, 8, 8, 3),
    (32, 16, 256, 4, 4, 4),
    (32, 32, 256, 4, 4, 4),
)
@pytest.mark.parametrize("shape", ["up", "output", "down"])
def test_small_linear(time_launches, settings, shape):
    n, k = {"up": (2048, WIDTH), "output": (WIDTH, WIDTH), "down": (WIDTH, 2048)}[shape]
    if shape == "up" and isinstance(settings, tuple) and settings[2] < k:
        pytest.skip("the norm needs whole rows")
    weights, vector, workloads = create_matrices(n, k), torch.ones(k, device=DEVICE), {}
    for row_count in (8, 128, 256):
        (x,) = create_matrices(row_count, k, 1)
        multiply = partial(project_normed, x, vector) if shape == "up" else partial(linear, x)
        workloads[f"{row_count} rows"] = [partial(multiply, weight) for weight in weights]
    namer = make_namer("BLOCK_M", "BLOCK_N", "BLOCK_K", "SPLIT_K", "num_warps", "num_stages")
    time_launches((linear_kernels, "get_settings", namer), workloads)


def build_decoding_layout(query_lengths, key_lengths):
    layout = Layout.from_lengths(query_lengths, key_lengths)
    return layout._replace(tiles=layout.sentences[:, :4].contiguous()).to(DEVICE)


@sweep_settings(
    *((16, n, warps, 1, 1) for n, warps in ((16, 1), (32, 1), (32, 2), (32, 4), (64, 2))),
    *((16, n, warps, 1, 2) for n, warps in ((16, 1), (32, 1), (32, 2), (64, 4))),
    *(
        (32, 32, 2, 1, 2),
        (32, 32, 1, 1, 1),
        (64, 32, 4, 1, 2),
        (64, 64, 4, 1, 1),
        (16, 32, 4, 4, 2),
    ),
)
@pytest.mark.parametrize("keys", ["cached", "source"])
def test_attention(time_launches, keys):
    workloads = {}
    for count, is_step in itertools.product((5, 1500), (True, False)):
        lengths = sample_lengths(10**5)[:count] * 7 // 5
        layout = build_decoding_layout(np.minimum(lengths, 1) if is_step else lengths, lengths)
        (projected,) = create_matrices(len(layout.spans), 3 * WIDTH, 1)
        (key_value,) = create_matrices(layout.key_count, 2 * WIDTH, 1)
        if keys == "cached":
            key_value = update_kv_cache(key_value, None, None, projected[:, WIDTH:])
        launch = partial(attention, projected[:, :WIDTH], key_value, layout, HEADS)
        workloads[f"{count} sentences, {'one query' if is_step else 'all queries'}"] = [launch] * 20
    namer = make_namer("BLOCK_M", "BLOCK_N", "num_warps", "splits", "num_stages")
    time_launches((attention_kernels, "get_decode_settings", namer), workloads)


@sweep_settings("query", (16, 32, 4, 4, 1), (16, 32, 8, 4, 2), (16, 64, 8, 4, 1))
def test_attention_with_projection(time_launches):
    weights, vector = create_matrices(WIDTH, WIDTH), torch.ones(WIDTH, device=DEVICE)

    def attend(x, key_value, layout, weight):
        return attention(project_normed(x, vector, weight), key_value, layout, HEADS)

    workloads = {}
    for lengths in ([1], [44], [28] * 5):
        layout = build_decoding_layout(lengths, [28] * len(lengths))
        inputs = (
            *create_matrices(sum(lengths), WIDTH, 1),
            *create_matrices(layout.key_count, 1024, 1),
        )
        workloads[f"{sum(lengths)} rows"] = [partial(attend, *inputs, layout, w) for w in weights]
    namer = make_namer("BLOCK_M", "BLOCK_N", "num_warps", "splits", "num_stages")
    time_launches((attention_kernels, "get_decode_settings", namer), workloads)


@sweep_settings("head", *LARGE_TILES, *SMALL_TILES)
@pytest.mark.parametrize("k", [1, 5])
def test_output_layer(time_launches, settings, k):
    weights, bias = create_matrices(VOCABULARY, WIDTH, 3), torch.zeros(VOCABULARY, device=DEVICE)
    workloads = {}
    for row_count in (8, 128, 256) if settings in SMALL_TILES else (8, 128, 256, 4096):
        (x,) = create_matrices(row_count, WIDTH, 1)
        workloads[f"{row_count} rows"] = [partial(topk_tokens, x, w, bias, k) for w in weights]
    time_launches((topk_kernels, "select_config", TileConfig._make), workloads)


@sweep_settings(*LARGE_TILES)
def test_linear_relu(time_launches):
    (weight,), bias = create_matrices(2048, WIDTH, 1), torch.zeros(2048, device=DEVICE)
    kernel, workloads = feed_forward_kernels.linear_relu_forward, {}
    for row_count in (2048, 65536):
        launch = partial(kernel, *create_matrices(row_count, WIDTH, 1), weight, bias, False)
        workloads[f"{row_count} rows"] = [launch] * 5
    time_launches((feed_forward_kernels, "select_large_config", TileConfig._make), workloads)
