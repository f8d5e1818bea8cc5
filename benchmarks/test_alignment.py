"""Whole processes on 2 threads, both directions. Give --aligned SOURCE TARGET GOLD for each set."""

import os
import sys
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from benchmarks.processes import COMMAND, measure_process
from srcmtm import Aligner
from srcmtm.alignment.bitext import Bitext
from srcmtm.alignment.links import accuracy, read_gold
from srcmtm.alignment.methods import METHODS
from srcmtm.evaluation.error_detection import compute_auc
from srcmtm.pretrained.word_encoder import WordEncoder
from srcmtm.text.lines import encode_lines, read_lines

_MAX_THOT_PAIRS = 20_000
_ENCODER, _ENCODER_PAIRS = "google-bert/bert-base-multilingual-cased", 100


def pytest_generate_tests(metafunc):
    if "files" in metafunc.fixturenames:
        datasets = metafunc.config.getoption("aligned")
        metafunc.parametrize(
            "files", datasets, ids=[f"{t.parent.name}/{t.name}"[-24:] for _, t, _ in datasets]
        )


class AlignerRunner:
    def __init__(self, files, directory):
        self.source, self.target = directory / "source", directory / "target"
        self._output_path = directory / "links"
        for original, copy in zip(files, (self.source, self.target), strict=False):
            lines = read_lines(original)
            copy.write_bytes(encode_lines(lines))
        self.pair_count, self._gold, self.usages = len(lines), read_gold(files[2]), {}

    def make_workload(self, name, command, is_scored=True):
        def run():
            with self._output_path.open("wb") as output:
                self.usages[name] = measure_process(
                    command, output, env=os.environ | {"OMP_NUM_THREADS": "2"}
                )
            if is_scored:
                self._output_path.rename(self._output_path.with_name(name))
            return self.pair_count

        return run

    def make_srcmtm_workload(self, method):
        flags = ["--src", self.source, "--tgt", self.target, "--method", method, "--threads", 2]
        return self.make_workload(method, [*COMMAND, "align", *flags])

    def compute_aer(self, name):
        lines = read_lines(self._output_path.with_name(name))[: len(self._gold)]
        links = ([tuple(map(int, link.split("-"))) for link in line.split()] for line in lines)
        return accuracy(links, self._gold).aer


def test_speed_against_eflomal(compare_rates, record_metric, files, tmp_path):
    """eflomal writes each direction's links, and does not symmetrize them."""
    pytest.importorskip("eflomal")
    runner, script = AlignerRunner(files, tmp_path), Path(sys.executable).with_name("eflomal-align")
    command = [script, "-s", runner.source, "-t", runner.target, "--overwrite"]
    command += ["-f", tmp_path / "forward", "-r", tmp_path / "reverse"]
    peers = {"eflomal": runner.make_workload("eflomal", command, is_scored=False)}
    compare_rates("pairs", runner.make_srcmtm_workload("joint"), peers, 1, 0)
    record_metric("AER", runner.compute_aer("joint"))
    for name, usage in runner.usages.items():
        record_metric(f"{name}, seconds", usage.seconds)
        record_metric(f"{name}, peak MB", usage.megabytes)


@pytest.mark.parametrize("method", list(METHODS)[1:])
def test_speed_and_aer_by_method(compare_rates, record_metric, files, tmp_path, method):
    runner, peers = AlignerRunner(files, tmp_path), {}
    if method in ("hmm", "ibm4") and runner.pair_count <= _MAX_THOT_PAIRS:
        pytest.importorskip("thot")
        script = Path(__file__).with_name("thot_aligner.py")
        peers["Thot"] = runner.make_workload(
            "Thot", [sys.executable, script, method, runner.source, runner.target]
        )
    compare_rates("pairs", runner.make_srcmtm_workload(method), peers, 1, 0)
    for name in runner.usages:
        record_metric(f"AER, {name}", runner.compute_aer(name))


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_time_by_corpus_size(record_metric, require_option, tmp_path):
    sides = read_lines(require_option("src")), read_lines(require_option("tgt"))
    for quarters in (1, 2, 4):
        pair_count = len(sides[0]) * quarters // 4
        for name, lines in zip("st", sides, strict=True):
            (tmp_path / name).write_bytes(encode_lines(lines[:pair_count]))
        usage = measure_process(
            [*COMMAND, "align", "--src", tmp_path / "s", "--tgt", tmp_path / "t", "--threads", 2]
        )
        record_metric(f"{pair_count:,} pairs, seconds", usage.seconds)
        record_metric(f"{pair_count:,} pairs, peak MB", usage.megabytes)


@pytest.mark.parametrize("token_count", [200, 400, 800])
def test_long_pairs_against_hmm(compare_rates, token_count):
    """The HMM's cost is the product of a pair's lengths, so this ratio should not fall."""
    rng = np.random.default_rng(0)
    sides = [
        [" ".join(f"{side}{word}" for word in rng.integers(20, size=token_count)) for _ in range(3)]
        for side in "st"
    ]

    def make_training_workload(method):
        return lambda: len(Aligner.train(*sides, method=method, threads=1).align(*sides))

    compare_rates(
        "pairs", make_training_workload("ibm4"), {"hmm": make_training_workload("hmm")}, 1, 0
    )


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_score_auc_on_planted_faults(record_metric, require_option):
    pairs = list(
        zip(*(read_lines(require_option(side))[:4000] for side in ("src", "tgt")), strict=True)
    )
    count = 150
    planted = {
        "misaligned": [(pairs[n][0], pairs[(n + count // 2) % count][1]) for n in range(count)],
        "copied": [(pair[n % 2],) * 2 for n, pair in enumerate(pairs[count : 2 * count])],
        "swapped": [pair[::-1] for pair in pairs[2 * count : 3 * count]],
    }
    sides = list(zip(*chain(*planted.values(), pairs[3 * count :]), strict=True))
    scores = np.array([alignment.score for alignment in Aligner.train(*sides).align(*sides)], float)
    for index, fault in enumerate(planted):
        subset = np.concatenate([scores[index * count : (index + 1) * count], scores[3 * count :]])
        auc = compute_auc(subset, np.arange(len(subset)) < count)
        record_metric(f"AUC in percent, {fault}", 100 * auc)


def test_encoder_against_simalign(compare_rates, record_metric, files):
    """Training is timed, and loading the encoder is not. SimAlign uses its fastest matching."""
    peer = pytest.importorskip("simalign").SentenceAligner(_ENCODER, matching_methods="a")
    encoder, gold, links = WordEncoder(_ENCODER, "cpu", 2), read_gold(files[2]), {}
    sides = [read_lines(path)[:_ENCODER_PAIRS] for path in files[:2]]

    def run_simalign():
        links["SimAlign"] = [pair["inter"] for pair in map(peer.get_word_aligns, *sides)]
        return len(sides[0])

    def run_srcmtm():
        aligner = Aligner.train_on_bitext(Bitext.from_lines(*sides), "joint", 2, encoder=encoder)
        links["srcmtm"] = [alignment.links for alignment in aligner.align(*sides)]
        return len(sides[0])

    compare_rates("pairs", run_srcmtm, {"SimAlign": run_simalign}, 1, 0)
    for name, predicted_links in links.items():
        record_metric(f"AER, {name}", accuracy(predicted_links, gold).aer)
