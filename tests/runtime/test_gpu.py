"""Every search on a GPU, eagerly and as graphs, compared with the CPU."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from srcmtm import Request, Translator
from srcmtm.model.folder import SavedModel
from srcmtm.runtime.cuda import graphs
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.search import mask_predict
from srcmtm.search.beam_search import BeamSearch
from srcmtm.search.draft_review import DraftReviewSearch
from srcmtm.search.mask_predict import MaskPredictSearch
from srcmtm.text.lines import read_lines
from srcmtm_kernels.backend import force_backend
from tests.runtime.test_traced import MARIAN_SETTINGS, T5_SETTINGS
from tests.support.runtimes import build_runtime, create_decoding_model, get_tokens

SEARCHES = [
    ("trained", {}),
    ("trained", {"iterations": 3, "length_beam": 5}),
    ("trained", {"threshold": 0.6, "iterations": 3}),
    ("teacher", {"beam": 1}),
    ("teacher", {"beam": 3}),
    ("drafter", {}),
    ("drafter", {"reviews": 0}),
    ("drafter", {"reviews": 5, "blank_penalty": -4}),
]


def translate_batches(translator, lines, options):
    batches = [[line] for line in lines[:2]] + [[*lines[2:7], "A dog sees {0} here."]]
    return [
        (hypothesis.text, [hypothesis.score, *(word.confidence for word in hypothesis.words)])
        for batch in batches
        for result in translator.translate_detailed(batch, shortlist=False, split=False, **options)
        for hypothesis in result.hypotheses
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "options"), SEARCHES)
def test_tokens_and_confidences_match_cpu(request, corpus, model, options):
    directory, lines = request.getfixturevalue(model), read_lines(corpus / "test.en")
    on_cpu = translate_batches(
        Translator.load(directory, device="cpu", precision="fp32"), lines, options
    )
    expected = [(text, pytest.approx(scores, abs=1e-3)) for text, scores in on_cpu]
    graph_translator = Translator.load(directory, device="cuda", precision="fp32")
    assert translate_batches(graph_translator, lines, options) == expected
    assert translate_batches(graph_translator, lines, options) == expected
    assert {
        loop_graphs.first.capture_count for loop_graphs in graph_translator.runtime.graphs.values()
    } == {1}
    eager = Translator(SavedModel.load(directory), graph_translator.device, "fp32", graphs=False)
    assert translate_batches(eager, lines, options) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", ["trained", "teacher", "drafter"])
def test_half_precision_changes_few_lines(request, corpus, model, precision):
    directory, lines = request.getfixturevalue(model), read_lines(corpus / "test.en")[:10]
    exact = Translator.load(directory, device="cpu", precision="fp32").translate(
        lines, shortlist=False
    )
    rounded = Translator.load(directory, device="cuda", precision=precision).translate(lines)
    assert sum(a == b for a, b in zip(exact, rounded, strict=True)) >= 8


@pytest.mark.gpu
def test_concurrent_translators_do_not_corrupt_graphs(trained, drafter, corpus):
    lines = [*read_lines(corpus / "test.en")[:3], Request("A dog sees.", terms=["Katze"])]

    def translate(translator, count):
        return translator.translate(lines[-count:], shortlist=False)

    on_cpu, on_gpu = (
        [Translator.load(model, device=device, precision="fp32") for model in (trained, drafter)]
        * 4
        for device in ("cpu", "cuda")
    )
    counts = [1, 1, 4, 4, 2, 2, 1, 1]
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(translate, on_gpu, counts))
    assert actual == [translate(*pair) for pair in zip(on_cpu, counts, strict=True)]


@pytest.mark.gpu
def test_deleted_translator_frees_graphs_without_gc(drafter):
    translator = Translator.load(drafter, device="cuda", precision="fp32")
    translator.translate(["A dog sees."], reviews=9, blank_penalty=-9)
    alive = [weakref.ref(loop_graphs.first) for loop_graphs in translator.runtime.graphs.values()]
    gc.disable()
    del translator
    surviving = [graph() for graph in alive]
    gc.enable()
    assert alive and not any(surviving)


@pytest.mark.parametrize(("model", "options"), [("trained", {"iterations": 4}), ("drafter", {})])
def test_one_sentence_takes_two_copies_to_device(request, simulated_gpu, model, options):
    translator = Translator.load(request.getfixturevalue(model), device="cuda", precision="fp32")
    translator.translate(["The dog sees the cat."], **options)
    with simulated_gpu.count_operations() as counts:
        translator.translate(["The dog sees the cat."], **options)
    assert (counts.copies_to_device, counts.replays, counts.captures) == (2, 2, 0)


def test_large_batch_is_remasked_on_device(simulated_gpu, trained, corpus, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPH_ROWS", 8)
    remask, devices = mask_predict.remask, []
    monkeypatch.setattr(
        mask_predict,
        "remask",
        lambda *arguments: devices.append(arguments[0].tokens.is_cuda) or remask(*arguments),
    )
    translator = Translator.load(trained, device="cuda", precision="fp32")
    with simulated_gpu.count_operations() as counts:
        translator.translate(read_lines(corpus / "test.en"), iterations=4)
    assert (devices, counts.replays) == ([True] * 4, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("beam", [1, 3])
def test_large_batch_of_beam_search_matches_cpu(teacher, corpus, monkeypatch, beam):
    """The second batch outgrows the shared buffers, and its graphs shrink as sentences finish."""
    monkeypatch.setattr(graphs, "MAX_GRAPH_ROWS", 64)
    on_cpu, on_gpu = (Translator.load(teacher, device=d, precision="fp32") for d in ("cpu", "cuda"))
    lines = read_lines(corpus / "test.en")
    for batch in (lines[:1], lines[:40], lines[:1], lines[1:41]):
        assert on_gpu.translate(batch, beam=beam) == on_cpu.translate(
            batch, beam=beam, shortlist=False
        )


def test_large_greedy_batch_waits_once_in_8_steps(simulated_gpu, teacher, corpus, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPH_ROWS", 64)
    runtime = Translator.load(teacher, device="cuda", precision="fp32").runtime
    sources = runtime.tokenizer.encode(read_lines(corpus / "test.en")[:20])
    step_count = 1 + max(
        len(tokens) for (tokens,) in get_tokens(BeamSearch(1).search(runtime, sources))
    )
    with simulated_gpu.count_operations() as encoder_counts:
        runtime.encode(sources)
    with simulated_gpu.count_operations() as counts:
        BeamSearch(1).search(runtime, sources)
    assert counts.waits - encoder_counts.waits <= 1 + -(-step_count // 8)
    assert counts.launches - encoder_counts.launches <= 4 + step_count // 2


@pytest.mark.kernels
@pytest.mark.parametrize(
    "search", [MaskPredictSearch(2, 2), BeamSearch(2), DraftReviewSearch(extends=False)]
)
def test_gpu_kernels_match_traced_search(gpu_device, no_fallback, search):
    model, batch = (
        create_decoding_model(encoder_layers=1, decoder_layers=2, max_length=4),
        [[1, 2], [3]],
    )
    expected = get_tokens(search.search(build_runtime(model, slot_ratio=1.5), batch))
    with force_backend("gpu"):
        runtime = build_runtime(model, "eager", device=gpu_device, slot_ratio=1.5)
        assert get_tokens(search.search(runtime, batch)) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [T5_SETTINGS, MARIAN_SETTINGS], ids=["t5", "marian"])
def test_pretrained_architectures_run_as_graphs(no_fallback, settings):
    model, batch, search = create_decoding_model(**settings), [[1, 2, 3, 4], [5]], BeamSearch(2)
    runtime = build_runtime(model, "graphs", device="cuda")
    expected = get_tokens(search.search(build_runtime(model), batch))
    assert get_tokens(search.search(runtime, batch)) == expected
    assert len(runtime.graphs) == 2


@pytest.mark.kernels
@pytest.mark.parametrize("settings", [T5_SETTINGS, MARIAN_SETTINGS], ids=["t5", "marian"])
def test_fused_16_bit_kernels_match_traced_log_probs(gpu_device, no_fallback, settings):
    def score_targets(runtime):
        source = runtime.encode([[1, 2, 3], [4]])
        return force_decode(runtime, source, [[5, 6], [7, 8, 9]], causal=True).best_log_probs

    model = create_decoding_model(encoder_layers=1, decoder_layers=2, **settings)
    expected = score_targets(build_runtime(model))
    for weight in model.parameters():
        weight.data = weight.half() if weight.ndim == 2 else weight.data
    with force_backend("gpu"):
        actual = score_targets(build_runtime(model, "eager", device=gpu_device))
    assert actual == pytest.approx(expected, abs=0.02)
