"""A draft-and-review model against the autoregressive baseline: 2 threads, int8, text to text.

The baseline is the usual choice for speed: a student with one decoder layer, run greedily in
CTranslate2. It also runs in srcmtm, which separates the method's effect from the engine's.
"""

import itertools
import timeit
from functools import partial

import pytest
import torch

from benchmarks.workload import make_translation_workload
from srcmtm import Translator
from srcmtm.evaluation.scores import compute_bleu, compute_chrf
from srcmtm.model.folder import SavedModel
from srcmtm.text.lines import read_parallel

ctranslate = pytest.importorskip("benchmarks.ctranslate", reason="needs ctranslate2")
MODES = ["one at a time", "a file"]


def split_batches(lines, mode):
    return [lines] if mode == "a file" else [[line] for line in lines]


def make_workload(translate, lines, mode):
    return make_translation_workload(translate, split_batches(lines, mode))


def select_fastest_peer(saved, directory, sample, mode, record_metric, beam=1):
    """CTranslate2 with the threads, batch size and shortlist that do best on the sample."""
    ctranslate.export_model(saved, directory)
    loaded = {
        name: ctranslate.CTranslate2Peer(directory, saved.tokenizer, *threads)
        for name, threads in ctranslate.THREAD_SETTINGS.items()
    }
    torch.set_num_threads(2)  # After CTranslate2, which sets the same OpenMP thread count.
    sizes, seconds = (8, 16, 32, 64, 128) if mode == "a file" else (1,), {}
    for threads, batch_size, shortlist in itertools.product(loaded, sizes, (False, True)):
        translate = partial(
            loaded[threads].translate, beam=beam, batch_size=batch_size, shortlist=shortlist
        )
        elapsed = min(timeit.repeat(make_workload(translate, sample, mode), number=1, repeat=2))
        seconds[elapsed] = f"{threads}{', shortlist' * shortlist}", batch_size, translate
    settings, batch_size, translate = seconds[min(seconds)]
    record_metric(f"CTranslate2, beam {beam}: {settings}, batches of", batch_size)
    return translate


@pytest.fixture(scope="module")
def translator(require_option):
    return Translator.load(require_option("model"), device="cpu")


@pytest.mark.parametrize("mode", MODES)
def test_speed_against_autoregressive_baseline(
    compare_rates, record_metric, require_option, translator, tmp_path, mode
):
    sources, references = read_parallel(require_option("text"), require_option("ref"))
    timed, sample = (sources, sources[:500]) if mode == "a file" else (sources[::3], sources[::20])
    baseline = Translator.load(require_option("baseline"), device="cpu")
    peers = {
        "the baseline in CTranslate2": select_fastest_peer(
            baseline.saved, tmp_path, sample, mode, record_metric
        ),
        "the baseline in srcmtm": partial(baseline.translate, search="greedy"),
        "srcmtm's greedy search": partial(translator.translate, search="greedy"),
    }
    workloads = {name: make_workload(translate, timed, mode) for name, translate in peers.items()}
    rates = compare_rates(
        "sentences", make_workload(translator.translate, timed, mode), workloads, 9, 1
    )
    greedy = rates["srcmtm's greedy search"] / rates["the baseline in CTranslate2"]
    record_metric("greedy search, times as fast as the baseline in CTranslate2", greedy)
    for name, translate in {"srcmtm": translator.translate, **peers}.items():
        output = [line for batch in split_batches(sources, mode) for line in translate(batch)]
        record_metric(f"BLEU, {name}", compute_bleu(output, references).value)
        record_metric(f"chrF, {name}", compute_chrf(output, references).value)


@pytest.mark.parametrize("mode", MODES)
def test_speed_against_teacher(
    compare_rates, record_metric, require_option, translator, tmp_path, mode
):
    sources, references = read_parallel(require_option("text"), require_option("ref"))
    timed, sample = (sources, sources[::5]) if mode == "a file" else (sources[::5], sources[::50])
    peer = select_fastest_peer(
        SavedModel.load(require_option("teacher")), tmp_path, sample, mode, record_metric, beam=5
    )
    name = "the teacher in CTranslate2, beam 5"
    workloads = {name: make_workload(peer, timed, mode)}
    compare_rates("sentences", make_workload(translator.translate, timed, mode), workloads, 3, 1)
    record_metric(f"BLEU, {name}", compute_bleu(peer(sources), references).value)
