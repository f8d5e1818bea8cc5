"""Tokenizes a corpus and compiles the kernels, so that the benchmarks then start at once.

python -m benchmarks.warm_up self-review|draft-review|small|decoding --runs DIR [--src F --tgt F]
"""

import argparse
import tempfile
from pathlib import Path

import pytest

from benchmarks.workload import build_base_translators, build_train_state, write_random_corpus


def warm_up_training(corpus, runs_directory, preset, objective):
    changes = {"objective.name": objective, "training.cuda_graphs": False}
    _, state = build_train_state(corpus, runs_directory, preset, changes)
    state.updater.update(next(state.iter_batches())[0], 0.0).read()


def warm_up_decoding(corpus, runs_directory):
    for translate in build_base_translators(corpus, runs_directory, pytest.MonkeyPatch()).values():
        for count in (1, 3, 8, 256, 1000):
            translate(["This is a sentence of a few words, and of a few more."] * count)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("kind", choices=["self-review", "draft-review", "small", "decoding"])
    for name in ("--runs", "--src", "--tgt"):
        parser.add_argument(name, type=lambda text: Path(text).resolve(), required=name == "--runs")
    arguments, _ = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as corpus_directory:
        corpus, runs_directory = (arguments.src, arguments.tgt), arguments.runs
        corpus = corpus if all(corpus) else write_random_corpus(Path(corpus_directory))
        if arguments.kind == "decoding":
            warm_up_decoding(corpus, runs_directory)
        elif arguments.kind == "small":
            for objective in ("self-review", "draft-review"):
                warm_up_training(corpus, runs_directory, "small", objective)
        else:
            warm_up_training(corpus, runs_directory, "base", arguments.kind)


if __name__ == "__main__":
    main()
