"""The kernels that run only in inference mode on a GPU, and their deferred launches."""

import numpy as np
import pytest
import torch

from srcmtm_kernels.add_norm import add_norm
from srcmtm_kernels.attention import attention
from srcmtm_kernels.attention.kv_cache import update_kv_cache
from srcmtm_kernels.attention.layout import Layout
from srcmtm_kernels.feed_forward import feed_forward
from srcmtm_kernels.linear import linear
from tests.support.backends import GPU_TARGETS, assert_accurate, randn, to_target

pytestmark = pytest.mark.parametrize("target", GPU_TARGETS, indirect=True)


def make_norm_inputs(row_count, width, is_rms=False):
    branch, residual = randn(row_count, width), randn(row_count, width, seed=1)
    bias, norm_weight, norm_bias = (randn(width, seed=seed) for seed in range(3))
    return [branch, bias, residual, norm_weight, None if is_rms else norm_bias]


def build_layout(query_lengths, key_lengths, causal, device):
    """One sentence per tile. Under the causal mask, the last query sees the last key."""
    layout = Layout.from_lengths(query_lengths, key_lengths, causal)
    cached_counts = torch.tensor(np.subtract(key_lengths, query_lengths)).int() * causal
    layout.sentences[:, 4] += cached_counts
    layout.spans[:, 1] += cached_counts.repeat_interleave(torch.tensor(query_lengths))
    return layout._replace(tiles=layout.sentences[:, :4].contiguous()).to(device)


@pytest.mark.parametrize(
    ("activation", "row_count", "width", "inner_width"),
    [("relu", 1, 32, 1100), ("gelu", 19, 200, 40), ("swish", 3, 512, 32)],
)
def test_norm_and_feed_forward_are_accurate(target, activation, row_count, width, inner_width):
    def run_sublayer(*inputs):
        total, normed = add_norm(*inputs[:5])
        return feed_forward(normed, *inputs[5:], activation), total, normed

    weights = randn(inner_width, width) / 8, randn(inner_width), randn(24, inner_width) / 8
    inputs = make_norm_inputs(row_count, width, is_rms=activation == "swish")
    assert_accurate(run_sublayer, [*inputs, *weights], target, is_inference=True)


@pytest.mark.parametrize("query_lengths", [[1, 0, 1], [70, 0, 3]])
def test_norm_query_and_cross_attention_are_accurate(target, query_lengths):
    layout = build_layout(query_lengths, [5, 2, 40], False, target.device)

    def run_sublayer(*inputs):
        total, normed = add_norm(*inputs[:5])
        query = linear(normed, *inputs[5:7])
        return attention(query, inputs[7], layout, 2), query, total, normed

    inputs = make_norm_inputs(sum(query_lengths), 64)
    inputs += [randn(64, 64) / 8, randn(64), randn(47, 128)]
    assert_accurate(run_sublayer, inputs, target, is_inference=True)


@pytest.mark.parametrize("is_scattered", [False, True])
@pytest.mark.parametrize("query_lengths", [[1, 0, 1], [20, 0, 3]])
def test_attention_appends_to_the_cache(target, query_lengths, is_scattered):
    layout = build_layout(query_lengths, [75, 0, 3], True, target.device)
    key_rows = torch.arange(78, dtype=torch.int32, device=target.device)
    key_rows = key_rows * 5 % 78 if is_scattered else key_rows
    new_rows = key_rows[layout.spans[:, 1] - 1]

    def attend(projected, cache, position_bias):
        new = projected[:, 32:]
        key_value = update_kv_cache(cache, new_rows, key_rows if is_scattered else None, new)
        context = attention(projected[:, :32], key_value, layout, 2, position_bias)
        assert torch.equal(cache[new_rows], new)
        return context, cache

    inputs = [randn(sum(query_lengths), 96), randn(78, 64), randn(2 * 9)]
    assert_accurate(attend, inputs, target, is_inference=True)


def test_any_use_of_a_deferred_output_launches_its_kernel(target):
    x, weight = to_target(target, randn(3, 32), randn(8, 32))
    vector = torch.ones(32, device=target.device)

    def use_outputs():
        outputs = [add_norm(x, None, x, vector, vector) for _ in range(4)]
        product = linear(outputs[0][1], weight)
        early_use = outputs[0][0] + 1
        return (
            early_use,
            product.T,
            outputs[1][1][1:],
            torch.cat(outputs[2]),
            linear(outputs[3][0], weight),
        )

    with torch.inference_mode():
        actual = [tensor.clone() for tensor in use_outputs()]
    torch.testing.assert_close(actual, list(use_outputs()))
