"""The launches, the memory traffic and the host's time on a GPU. Needs no GPU."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks.launches import count_launches
from benchmarks.workload import ON_GPU, build_base_translators, sample_lengths
from srcmtm import Objective, load_settings
from srcmtm.common.trees import map_tree
from srcmtm.data.batch import Batcher
from srcmtm.data.shapes import FixedShapes
from srcmtm.model.packing import Packed
from srcmtm.model.torch_transformer import TorchTransformer
from srcmtm.runtime.cuda import graphs
from srcmtm.runtime.runtime import Runtime
from srcmtm.runtime.search_state import FlatState
from srcmtm.search.draft_review import DraftReviewSearch
from srcmtm.text.lines import read_lines
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.objectives import create_method
from srcmtm.training.objectives.method import MethodSetup
from srcmtm.training.updater import Updater
lazy from tests.support.simulated_gpu import SimulatedGpu

META = torch.device("meta")
NARROW = {"width": 32, "heads": 2, "feed_forward": 32}
"""With the layers of `base`, which alone decide the launches."""
SENTENCE = "The committee will vote on the report tomorrow, as the members agreed last week."


class LengthOnlyCorpusSide:
    """One language of a corpus, of which only the lengths matter."""

    def __init__(self, lengths):
        self.get_lengths = lengths.__getitem__

    def gather_sentences(self, indices):
        lengths = self.get_lengths(indices)
        return Packed(np.zeros(lengths.sum(), np.int64), lengths)

    def sample_tokens(self, uniform):
        return np.zeros(len(uniform), np.int64)


@pytest.mark.parametrize(("preset", "token_count"), [("small", 4096), ("base", 98_304)])
def test_launches_per_update(benchmark, record_metric, preset, token_count):
    """Source and target are equally long. The optimizer's step is left out."""
    settings, lengths = load_settings(preset), sample_lengths(token_count)
    ids = SimpleNamespace(
        mask_id=1, boundary_id=3, source_prefix=[2], source_suffix=[], target_prefix=[]
    )
    setup = MethodSetup(ids, settings.model.max_length, lengths, lengths)
    method = create_method(Objective(settings.objective), setup)
    side = LengthOnlyCorpusSide(lengths)
    batcher = Batcher(side, side, method, FixedShapes(), 0, settings.training.micro_batches)
    batch, _ = benchmark.pedantic(batcher.build_batch, (0, np.arange(len(lengths))), rounds=9)
    record_metric("host time for the batch, ms", 1000 * benchmark.stats["median"])

    with META:
        vocabulary_size = settings.model.vocabulary + 64
        model = TorchTransformer(settings.model, vocabulary_size, settings.training.dropout)
    updater = Updater(model, method, settings, ProcessGroup(META), torch.bfloat16)
    batch = map_tree(lambda tensor: tensor.to(META), batch, torch.Tensor)
    with count_launches() as launches:
        updater.compute_gradient(batch)
    for name, size in launches.bytes.most_common():
        record_metric(f"{name}: launches", launches.counts[name])
        record_metric(f"{name}: GB", size / 1e9)
    record_metric("launches", launches.counts.total())
    record_metric("GB", launches.bytes.total() / 1e9)


def count_sentence_operations(gpu, searches, lines):
    metrics = {}
    for name, translate in searches.items():
        translate([SENTENCE])
        with gpu.count_operations() as counts:
            translate([SENTENCE])
        metrics[f"{name}: launches"] = counts.kernels
        metrics[f"{name}: copies to the device"] = counts.copies_to_device
        metrics[f"{name}: copies to the host"] = counts.copies_to_host
    # The last graph resumes the search, so it holds only steps.
    runtime = searches["greedy"].func.__self__.runtime
    (loop, _), loop_graphs = runtime.graphs.popitem()
    with gpu.count_operations() as counts, torch.inference_mode():
        loop_graphs.resume()
    return metrics | {"a greedy step: launches": counts.kernels / loop.steps_per_graph}


def count_file_operations(gpu, searches, lines):
    searches["greedy"](lines)
    with gpu.count_operations() as counts:
        searches["greedy"](lines)
    return {
        "launches from Python": counts.launches,
        "graphs": counts.replays,
        "waits": counts.waits,
    }


def run_simulation(count, corpus, runs_directory, lines):
    with SimulatedGpu() as gpu, pytest.MonkeyPatch.context() as monkeypatch:
        return count(
            gpu, build_base_translators(corpus, runs_directory, monkeypatch, **NARROW), lines
        )


@pytest.mark.skipif(ON_GPU, reason="test_base_decoding.py counts the real launches")
@pytest.mark.parametrize(
    "count", [count_sentence_operations, count_file_operations], ids=["a sentence", "a greedy file"]
)
def test_decoding_launches(
    request, record_metric, benchmark, corpus, runs_directory, monkeypatch, count
):
    """On the simulated GPU, whose interpreter needs a separate process. A graph has 4 steps."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    lines = read_lines(request.config.getoption("text") or corpus[0])[:3000]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        metrics = benchmark.pedantic(
            pool.submit(run_simulation, count, corpus, runs_directory, lines).result
        )
    for name, value in metrics.items():
        record_metric(name, value)


def test_host_time_per_sentence(record_metric, benchmark, corpus, runs_directory, monkeypatch):
    """All that draft and review does on the host, from tokens to tokens, except torch's calls."""

    def run_on_host(loop, source, state, read_back=True):
        flat = FlatState(state, graphs._get_padded_size)
        if read_back:
            flat.read_back(flat.array)
        return []

    searches = build_base_translators(corpus, runs_directory, monkeypatch, **NARROW)
    translator = searches["draft and review"].func.__self__
    runtime = Runtime(translator.saved, translator.runtime.model, "fp32")
    monkeypatch.setattr(runtime, "run", run_on_host)
    benchmark(DraftReviewSearch().search, runtime, translator.tokenizer.encode([SENTENCE]))
    record_metric("host time, ms", 1000 * benchmark.stats["median"])
