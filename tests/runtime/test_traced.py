"""Traced programs, compared with the same passes run eagerly."""

import copy
import importlib
import pickle
import weakref
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from srcmtm.model.transformer import FeedForward
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.runtime.search_state import to_int32
from srcmtm.search.beam_search import BeamSearch
from srcmtm.search.draft_review import DraftReviewSearch
from srcmtm.search.interface import OutputDetails
from srcmtm.search.mask_predict import MaskPredictSearch
from srcmtm_kernels.backend import force_backend
from srcmtm_kernels.int8 import Int8Matrix
from srcmtm_kernels.program import WeightPacker
from srcmtm_kernels.tracer import LinearWeights
from tests.support.backends import INSTRUCTION_SETS
from tests.support.runtimes import build_runtime, create_decoding_model, get_tokens

TOLERANCES = {"fp32": 2e-6, "bf16": 1e-2, "int8": 5e-2}
ODD_SIZES = {"width": 96, "feed_forward": 176, "max_length": 41}
"""Not multiples of the packed panel width or of the vector width."""
T5_SETTINGS = {"rms_norm": True, "norm_epsilon": 1e-2, "relative_distance": 20, "max_length": 40}
MARIAN_SETTINGS = {
    "norm": "post",
    "activation": "swish",
    "embedding_norm": False,
    "query_bias": True,
    "max_length": 40,
}
SEARCHES = [MaskPredictSearch(3, 2), BeamSearch(1), BeamSearch(3), DraftReviewSearch()]
SHORTLIST_SEARCHES = [
    MaskPredictSearch(3, 2, shortlist=True),
    BeamSearch(1, True),
    BeamSearch(2, True),
    DraftReviewSearch(),
]


def make_random_sentences(count, max_length=40, seed=0):
    generator = np.random.default_rng(seed)
    sizes = generator.integers(1, max_length + 1, count)
    return [generator.integers(0, 60, size).tolist() for size in sizes]


def collect_results(runtime, sources):
    """Two targets for each source, but none for the second."""
    indices = [n for n in range(len(sources)) for _ in range(2) if n != 1]
    source, targets = (
        runtime.encode(sources, lengths=True),
        make_random_sentences(len(indices), seed=1),
    )
    outputs = [
        force_decode(runtime, source, targets, indices, causal=c, hidden=True)
        for c in (False, True)
    ]
    arrays = [array for output in outputs for array in (output.hidden, *output[2:])]
    return outputs[0].best_tokens, [source.length_logits, *arrays]


@pytest.fixture
def set_thread_count():
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    "changes",
    [
        ODD_SIZES,
        {"norm": "post", "activation": "gelu", "max_length": 40},
        T5_SETTINGS,
        MARIAN_SETTINGS,
    ],
)
def test_traced_passes_match_float64(caplog, instructions, precision, changes):
    model, sources = create_decoding_model(decoder_layers=2, **changes), make_random_sentences(9)
    kernels = importlib.import_module(f"srcmtm_kernels._cpu_{instructions}").program
    tokens, actual = collect_results(
        build_runtime(model, precision=precision, kernels=kernels), sources
    )
    with force_backend("reference"):
        expected_tokens, exact = collect_results(
            build_runtime(copy.deepcopy(model).double(), "eager"), sources
        )
    assert "runs eagerly" not in caplog.text
    assert np.mean(tokens == expected_tokens) >= 1 - 3 * TOLERANCES[precision]
    for actual_array, expected in zip(actual, exact, strict=True):
        scale = max(np.linalg.norm(expected), expected.size**0.5)
        assert np.linalg.norm(actual_array - expected) <= TOLERANCES[precision] * scale


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("beam", [1, 3])
@pytest.mark.parametrize("changes", [T5_SETTINGS, MARIAN_SETTINGS])
def test_cached_search_matches_reference(instructions, beam, changes):
    model, sources = create_decoding_model(**changes), make_random_sentences(4)
    kernels = importlib.import_module(f"srcmtm_kernels._cpu_{instructions}").program
    search = BeamSearch(beam).search
    actual = [next(ranked) for ranked in search(build_runtime(model, kernels=kernels), sources)]
    with force_backend("reference"):
        expected = [next(ranked) for ranked in search(build_runtime(model, "eager"), sources)]
    assert get_tokens([actual]) == get_tokens([expected])
    assert [h.score for h in actual] == pytest.approx([h.score for h in expected], abs=1e-5)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("bias", [-100.0, -1.5, 0.0, 100.0])
@pytest.mark.parametrize("width", [32, 96, 320])
def test_sparse_int8_product_is_accurate_at_any_sparsity(instructions, bias, width):
    """The reference has the rounded weights, so only the rounding of these inputs is left."""
    model = create_decoding_model(width=width, heads=2, feed_forward=176, max_length=40)
    for weight in model.parameters():
        if weight.ndim == 2:
            rounded = Int8Matrix.quantize(weight.numpy())
            weight.copy_(torch.from_numpy(rounded.values * rounded.scales[:, None]))
    for layer in model.encoder.layers:
        layer.feed_forward.bias.fill_(bias)
        layer.self_attention.output.zero_()
    kernels = importlib.import_module(f"srcmtm_kernels._cpu_{instructions}").program
    actual, exact = (
        np.asarray(runtime.encode(make_random_sentences(5)).states[0])
        for runtime in (
            build_runtime(model, precision="int8", kernels=kernels),
            build_runtime(model, "eager"),
        )
    )
    assert np.linalg.norm(actual - exact) <= 0.025 * np.linalg.norm(exact)


@pytest.mark.parametrize("sources", [1, 3, 40])
@pytest.mark.parametrize(
    "sizes", [ODD_SIZES, {"width": 256, "feed_forward": 2048, "max_length": 40}]
)
def test_results_do_not_depend_on_thread_count(set_thread_count, sources, sizes):
    """Threads split the rows, a large model's weights, or the sources."""
    runtime, batch = (
        build_runtime(create_decoding_model(**sizes), slot_ratio=1.5),
        make_random_sentences(sources, 4),
    )

    def run_searches():
        return collect_results(runtime, batch), [
            get_tokens(s.search(runtime, batch)) for s in SEARCHES
        ]

    single_threaded = run_searches()
    set_thread_count(2)
    torch.testing.assert_close(run_searches(), single_threaded, atol=1e-5, rtol=0)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("search", SHORTLIST_SEARCHES)
def test_shortlist_restricts_only_its_source(search, precision, instructions):
    model = create_decoding_model(**ODD_SIZES)
    kernels = importlib.import_module(f"srcmtm_kernels._cpu_{instructions}").program
    lexicon = SimpleNamespace(translations=to_int32([range(20)] * 64), frequent=[0])
    lexicon.translations[[*range(30), 62]] %= 7
    batch = [[1, 2, 3, 4] * 6, [40, 5], [6]]
    options = {"slot_ratio": 1.5, "precision": precision, "kernels": kernels}
    shortlisted = get_tokens(search.search(build_runtime(model, lexicon=lexicon, **options), batch))
    for source, actual, count in zip(batch, shortlisted, (7, 20, 7), strict=True):
        assert [actual] == get_tokens(
            search.search(build_runtime(model, writable_count=count, **options), [source])
        )


@pytest.mark.parametrize(
    "search",
    [MaskPredictSearch(1, 1, shortlist=True), BeamSearch(1, True), DraftReviewSearch(0, False)],
)
def test_confidences_are_not_renormalized_over_shortlist(search):
    model, search = (
        create_decoding_model(),
        replace(search, details=OutputDetails(confidences=True)),
    )
    ((expected,),) = search.search(build_runtime(model, slot_ratio=1.5), [[1, 2, 3]])
    lexicon = SimpleNamespace(translations=to_int32([expected.tokens] * 64), frequent=[])
    ((actual,),) = search.search(build_runtime(model, lexicon=lexicon, slot_ratio=1.5), [[1, 2, 3]])
    assert actual.tokens == expected.tokens
    assert actual.log_probs == pytest.approx(expected.log_probs, abs=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_program_copies_model_weights(precision):
    """Sending a translator to another process moves them to shared memory, and frees the old."""
    runtime, sources = (
        build_runtime(create_decoding_model(), precision=precision),
        make_random_sentences(3, 9),
    )
    before = runtime.encode(sources, lengths=True).length_logits
    for weight in runtime.model.transformer.parameters():
        weight.fill_(torch.nan)
    assert np.array_equal(runtime.encode(sources, lengths=True).length_logits, before)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("follows_relu", [False, True])
def test_int8_matrix_keeps_its_values_after_packing(instructions, follows_relu):
    kernels = importlib.import_module(f"srcmtm_kernels._cpu_{instructions}").program
    matrix = Int8Matrix.quantize(np.random.default_rng(0).normal(size=(176, 48)))
    expected, original = matrix.values.copy(), weakref.ref(matrix.values)
    WeightPacker(kernels, "int8", 48, False).get_packed(
        LinearWeights(matrix, follows_relu=follows_relu)
    )
    assert original() is None
    assert np.array_equal(matrix.values, expected)
    assert np.array_equal(pickle.loads(pickle.dumps(matrix)).values, expected)


@pytest.mark.parametrize("instructions", INSTRUCTION_SETS)
@pytest.mark.parametrize("sign", [-1.0, 1.0])
@pytest.mark.parametrize("period", [1, 2, 16])
def test_int8_sums_do_not_overflow_at_extreme_values(instructions, sign, period):
    """The products have the largest weight and one sign. One pair in `period` is nonzero."""
    model = create_decoding_model(width=512, encoder_layers=1, decoder_layers=1)
    is_used = torch.arange(512) // 2 % period == 0
    last_norm = model.encoder.layers[0].feed_forward.add_norm
    last_norm.norm_weight.zero_(), last_norm.norm_bias.copy_(is_used)
    model.decoder.layers[0].cross_attention.key_value.copy_(sign * is_used)
    kernels = importlib.import_module(f"srcmtm_kernels._cpu_{instructions}").program
    memory = build_runtime(model, precision="int8", kernels=kernels).encode([[1] * 7]).states[1]
    np.testing.assert_allclose(memory, sign * 512 / period, rtol=0.04)


def test_map_sorts_the_lines_of_a_wide_model_and_restores_their_order():
    runtime = build_runtime(create_decoding_model(width=512, encoder_layers=1, decoder_layers=1))
    results = runtime.map(enumerate, ["bb", "a", None, "cccc"])
    assert results == [(1, "bb"), (2, "a"), (3, None), (0, "cccc")]


def test_out_of_range_index_is_rejected():
    runtime = build_runtime(create_decoding_model(), precision="int8")
    for sources in ([[64]], [[-1]], [[1] * 21]):
        with pytest.raises(ValueError, match="out of range"):
            runtime.encode(sources)


@pytest.mark.parametrize(
    "operation", [lambda x: x * 1.0, torch.tanh, lambda x: x + 1, lambda x: x.double().float()]
)
def test_unsupported_op_falls_back_to_eager_with_one_warning(monkeypatch, caplog, operation):
    forward = FeedForward.forward
    monkeypatch.setattr(
        FeedForward,
        "forward",
        lambda self, s: forward(self, s._replace(normed=operation(s.normed))),
    )
    model, batch = create_decoding_model(), make_random_sentences(3, 5)
    traced, eager = (build_runtime(model, kind, slot_ratio=1.5) for kind in ("traced", "eager"))
    for search in SEARCHES:
        assert get_tokens(search.search(traced, batch)) == get_tokens(search.search(eager, batch))
    assert ["runs eagerly" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("error_type", [TypeError, AttributeError, ValueError])
def test_bug_in_model_is_not_treated_as_unsupported_op(monkeypatch, caplog, error_type):
    def raise_error(*_):
        raise error_type("bug")

    monkeypatch.setattr(FeedForward, "forward", raise_error)
    with pytest.raises(error_type, match="bug"):
        build_runtime(create_decoding_model()).encode([[1]])
    assert not caplog.messages
