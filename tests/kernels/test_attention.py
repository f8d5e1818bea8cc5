import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from srcmtm_kernels.attention import attention
from srcmtm_kernels.attention.layout import TILE_SIZE, Layout
from srcmtm_kernels.backend import force_backend
from tests.support.backends import assert_accurate, randn

SELF_CASES = {
    "one token": ([1], [True]),
    "mixed masks in a tile": ([1, 7, 13, 2, 30, 11, 17], [0, 1, 0, 1, 1, 0, 1]),
    "exactly a tile": ([64, 3], [1, 0]),
    "longer than a tile": ([5, 70, 67], [0, 1, 0]),
}
CROSS_CASES = {
    "short": ([1, 9, 20, 14], [6, 1, 33, 15]),
    "long queries": ([75, 4], [9, 3]),
    "long keys": ([3, 6], [2, 70]),
    "padding": ([5, 0, 11, 0], [4, 0, 0, 9]),
}
sentence_lists = st.lists(
    st.tuples(st.integers(0, 90), st.integers(0, 90), st.booleans()), min_size=1, max_size=12
)


@pytest.mark.parametrize("case", SELF_CASES)
def test_self_attention_matches_float64(target, case):
    lengths, causal = SELF_CASES[case]
    layout = Layout.from_lengths(lengths, lengths, causal).to(target.device)
    inputs = [randn(sum(lengths), 3 * 32)]
    if case == "one token":  # Its queries and keys have no gradient, so there is no relative error.
        packed = inputs[0].to(target.device, target.dtype)
        assert torch.equal(attention(packed, None, layout, 2), packed[:, 64:])
    assert_accurate(lambda packed: attention(packed, None, layout, 2), inputs, target)


@pytest.mark.parametrize("max_distance", [3, 40])
def test_position_bias_matches_float64(target, max_distance):
    lengths, causal = SELF_CASES["longer than a tile"]
    layout = Layout.from_lengths(lengths, lengths, causal).to(target.device)
    bias, inputs = randn(2 * (2 * max_distance + 1)).to(target.device), [randn(sum(lengths), 96)]
    assert_accurate(lambda packed: attention(packed, None, layout, 2, bias), inputs, target)


@pytest.mark.parametrize("case", CROSS_CASES)
def test_cross_attention_matches_float64(target, case):
    queries, keys = CROSS_CASES[case]
    layout = Layout.from_lengths(queries, keys).to(target.device)
    inputs = [randn(sum(queries), 64), randn(sum(keys), 128)]
    assert_accurate(lambda q, kv: attention(q, kv, layout, 1), inputs, target)


def test_batches_with_separate_keys_match_separate_calls(target):
    layouts = (
        Layout.from_lengths([9, 20], [6, 33]).to(target.device),
        Layout.from_lengths([4], [7]).to(target.device),
    )
    inputs = [randn(33, 64), randn(39, 128), randn(7, 128)]
    assert_accurate(lambda q, *kv: attention(q, kv, layouts, 1), inputs, target)
    query, *key_values = (tensor.to(target.device, target.dtype) for tensor in inputs)
    batches = zip(query.split([29, 4]), key_values, layouts, strict=True)
    separate = [attention(*batch, 1) for batch in batches]
    assert torch.equal(attention(query, tuple(key_values), layouts, 1), torch.cat(separate))


def test_two_backward_passes_accumulate_the_shared_key_gradient(target):
    layout = Layout.from_lengths([9, 3, 0], [6, 70, 5]).to(target.device)
    query, wide_matrix, upstream = (
        randn(*shape).to(target.device, target.dtype) for shape in ((12, 64), (81, 256), (12, 64))
    )
    key_value = wide_matrix[:, 128:].requires_grad_()
    key_value.grad_dtype = None
    attention(query, key_value, layout, 1).backward(upstream)
    once = key_value.grad.clone()
    attention(query, key_value, layout, 1).backward(2 * upstream)
    rounding = 4 * torch.finfo(target.dtype).eps
    assert (key_value.grad - 3 * once).float().norm() <= rounding * once.float().norm()


@pytest.mark.parametrize("size", [32, 128])
def test_strided_input_matches_float64(target, size):
    layout = Layout.from_lengths([9, 4], [5, 12]).to(target.device)
    inputs = [randn(26, size + 5), randn(2 * size, 17)]
    assert_accurate(lambda q, kv: attention(q[::2, 3:-2], kv.T, layout, 1), inputs, target)


def test_large_scores_stay_finite(target):
    layout = Layout.from_lengths([20], [20], True).to(target.device)
    packed = (30 * randn(20, 48)).to(target.device, target.dtype)
    assert attention(packed, None, layout, 1).isfinite().all()


def test_reference_matches_sdpa_per_sentence():
    lengths, causal = SELF_CASES["mixed masks in a tile"]
    packed = randn(sum(lengths), 3 * 24).double()
    with force_backend("reference"):
        result = attention(packed, None, Layout.from_lengths(lengths, lengths, causal), 3)
    for rows, actual, flag in zip(
        packed.split(lengths), result.split(lengths), causal, strict=True
    ):
        q, k, v = rows.view(len(rows), 3, 3, 8).permute(1, 2, 0, 3)
        expected = functional.scaled_dot_product_attention(q, k, v, is_causal=bool(flag))
        torch.testing.assert_close(actual, expected.transpose(0, 1).flatten(1))


@given(sentence_lists)
def test_cpu_kernel_matches_reference_for_any_lengths(sentences):
    queries, keys, causal = zip((1, 1, False), *sentences, strict=True)
    layout = Layout.from_lengths(queries, keys, causal)
    inputs = [randn(sum(queries), 32).requires_grad_(), randn(sum(keys), 64).requires_grad_()]
    results = []
    for backend in ("cpu", "reference"):
        with force_backend(backend):
            out = attention(*inputs, layout, 2)
            results.append([out, *torch.autograd.grad(out, inputs, randn(*out.shape, seed=1))])
    torch.testing.assert_close(*results, atol=3e-5, rtol=1e-4)


@given(sentence_lists)
def test_tiles_cover_all_rows_with_whole_sentences(sentences):
    layout = Layout.from_lengths(*zip(*sentences, strict=True))
    tiles, bounds = layout.tiles.numpy(), layout.sentences[:, :4].numpy()
    assert np.array_equal(tiles[1:, [0, 2]], tiles[:-1, [1, 3]])
    assert list(tiles[0, [0, 2]]) == [0, 0]
    assert np.array_equal(tiles[-1, [1, 3]], bounds[-1, [1, 3]])
    for tile in tiles.tolist():
        fits = tile[1] - tile[0] <= TILE_SIZE and tile[3] - tile[2] <= TILE_SIZE
        assert fits or tile in bounds.tolist()


def test_short_sentences_share_a_tile():
    assert len(Layout.from_lengths([16] * 8, [16] * 8).tiles) == 2


def test_layout_of_another_batch_is_rejected():
    with pytest.raises(ValueError, match="query must be"):
        attention(randn(9, 48), None, Layout.from_lengths([10], [10]), 1)
