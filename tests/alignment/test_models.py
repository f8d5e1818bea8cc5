"""Each model's kernels against an enumeration of all alignments, written from the definitions."""

import importlib
import math
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from srcmtm.alignment.bitext import Bitext
from srcmtm.alignment.corpus_pass import LookupTables, build_vocabularies
from srcmtm.alignment.links import LINK_DTYPE
from srcmtm.alignment.methods import METHODS, Method, Priors, Stage
from srcmtm.alignment.parameters import DISTORTION_COUNT, kernels
from srcmtm.alignment.training import AlignmentTrainer, train_model
from tests.support.aligned import make_aligned_corpus
from tests.support.backends import INSTRUCTION_SETS

PRIORS = Priors(backoff_weights=(1.0,), class_count=3)
seeds = st.integers(0, 1000)


class RandomPair:
    """One pair under random parameters. Positions count from 1, and 0 is NULL or the start."""

    def __init__(
        self, stage, source_length, target_length, seed, instruction_set=INSTRUCTION_SETS[0]
    ):
        rng, self.stage = np.random.default_rng(seed), stage
        self.kernels = importlib.import_module(f"srcmtm_kernels._cpu_{instruction_set}").alignment
        self.size = source_length, target_length
        sides = ([" ".join(map(str, rng.integers(0, 6, size)))] for size in self.size)
        bitext = Bitext.from_lines(*sides)
        model = AlignmentTrainer("test", Method((stage,), PRIORS), bitext, 1).model

        def randomize(array):
            return None if array is None else (rng.random(array.shape) ** 2 + 0.02).astype("f4")

        pairs = model.tables[0] = model.tables[0]._replace(values=randomize(model.tables[0].values))
        for language in (model.source, model.target):
            language.position_model = language.position_model._make(
                map(randomize, language.position_model.extend_for_stage(stage))
            )
        bigrams = np.argwhere(rng.random((6, 6, 6)) < 0.3 * bool(stage.min_bigram_count))
        self.bigrams = np.c_[bigrams, rng.integers(1, 5, len(bigrams))].tolist()
        model.source.phrase_bigrams = np.array(self.bigrams, np.int32).reshape(-1, 4)
        corpus_pass = LookupTables(model, 1).build_pass(
            bitext, build_vocabularies(model, bitext), stage
        )
        self.corpus_pass = corpus_pass._replace(tables=[self.kernels.PairTable(pairs, 7, True, 1)])
        source, target = corpus_pass[:2]
        self.words, self.position_model = [None, *source.text.word_ids], source.position_model
        self.target_words = [None, *target.text.word_ids]
        self.classes = [-1, *source.lexical.class_ids[source.text.word_ids]]
        self.target_classes = [None, *target.lexical.class_ids[target.text.word_ids]]
        counts = dict(
            zip(zip(pairs.sources, pairs.targets, strict=True), pairs.values[:, 0], strict=True)
        )
        self.t = {}
        for j, f in enumerate(target.text.word_ids, 1):
            self.t[j, 0] = float(target.lexical.null_probabilities[f])
            for i, e in enumerate(source.text.word_ids, 1):
                total = sum(count for (word, _), count in counts.items() if word == e)
                self.t[j, i] = float(counts[e, f] + np.mean(target.text.word_ids == f)) / float(
                    total + 1
                )

    def run_kernels(self):
        """The forward direction's log-likelihood, posteriors and best path."""
        actual = [
            self.kernels.align(self.corpus_pass, "forward", threshold, 0, 1)
            for threshold in (0, -1)
        ]
        posteriors, best = (np.frombuffer(links, LINK_DTYPE).tolist() for links, _, _ in actual)
        path = {j + 1: i + 1 for i, j, _ in best}
        path = tuple(path.get(j, 0) for j in range(1, self.size[1] + 1))
        return actual[0][2][0, 0], {(j + 1, i + 1): p for i, j, p in posteriors}, path

    def iter_paths(self):
        return product(range(self.size[0] + 1), repeat=self.size[1])

    def compute_lexical_probability(self, path):
        return math.prod(self.t[j, i] for j, i in enumerate(path, 1))

    def compute_jump_probability(self, start, end):
        row = self.position_model.jumps[self.classes[start]].tolist()
        jumps = range(1 - start, self.size[0] + 2 - start)
        weights = [row[jump + 7 if abs(jump) <= 7 else 15] for jump in jumps]
        return weights[end - 1] / sum(weights)

    def compute_bigram_probability(self, j, i):
        context = [self.target_words[j - 1], self.words[i]]
        counts = {word: count for *key, word, count in self.bigrams if key == context}
        type_count = len(counts) or 1
        numerator = counts.get(self.target_words[j], 0) + type_count * self.t[j, i]
        return numerator / (sum(counts.values()) + type_count)

    def iter_segmentation_probabilities(self, path):
        """The probability of each segmentation of `path` into phrases."""
        null, max_length = self.stage.null_probability, self.stage.max_phrase_length
        for cuts in product([True, False], repeat=len(path) - 1):
            phrases = [
                path[a:b]
                for a, b in pairwise([0, *(n for n, cut in enumerate(cuts, 1) if cut), None])
            ]
            if any(len(set(p)) > 1 or len(p) > (max_length if p[0] else 1) for p in phrases):
                continue
            probability, position = self.compute_lexical_probability(path), 0
            for j, (i, is_cut) in enumerate(zip(path[1:], cuts, strict=True), 2):
                probability *= 1 if is_cut else self.compute_bigram_probability(j, i) / self.t[j, i]
            for i, *rest in phrases:
                length = (
                    float(self.position_model.phrase_lengths[self.words[i], len(rest)]) if i else 0
                )
                probability *= (
                    (1 - null) * self.compute_jump_probability(position, i) * length if i else null
                )
                position = i or position
            yield probability * self.compute_jump_probability(position, self.size[0] + 1)

    def compute_fertility_probability(self, path):
        (source_length, target_length), p1 = self.size, self.stage.spurious_probability
        spurious = path.count(0)
        probability = (
            math.comb(target_length - spurious, spurious)
            * p1**spurious
            * (1 - p1) ** (target_length - 2 * spurious)
        )
        classes = len(self.position_model.jumps)
        previous, centre = classes - 1, 0
        for i in range(1, source_length + 1):
            cept = [j for j, source in enumerate(path, 1) if source == i]
            probability *= float(self.position_model.fertilities[self.words[i], len(cept)])
            if self.stage.model == "ibm3":
                probability *= math.factorial(len(cept))
                moves = [
                    (0, j - math.floor((i - 0.5) * target_length / source_length + 1e-9) - 1)
                    for j in cept
                ]
            else:
                moves = [
                    (1 + (1 + previous) * classes + self.target_classes[j], j - centre)
                    for j in cept[:1]
                ]
                moves += [(1 + self.target_classes[j], j - last) for last, j in pairwise(cept)]
            probability *= math.prod(
                float(self.position_model.distortions[row, move + DISTORTION_COUNT // 2])
                for row, move in moves
            )
            if cept:
                previous, centre = self.classes[i], math.ceil(sum(cept) / len(cept))
        return probability * self.compute_lexical_probability(path)

    def list_neighbours(self, path):
        """By every move, and then by every swap, in the order of the kernel's gains."""
        indices = range(len(path))
        moved = [(*path[:j], i, *path[j + 1 :]) for j in indices for i in range(self.size[0] + 1)]
        return moved + [
            tuple(path[other if n == j else j if n == other else n] for n in indices)
            for j in indices
            for other in indices
        ]


def assert_marginals(actual, probabilities, tolerance):
    total, expected = sum(probabilities.values()), defaultdict(float)
    for path, probability in probabilities.items():
        for link in enumerate(path, 1):
            expected[link] += probability / total
    assert actual[0] == pytest.approx(math.log(total), abs=tolerance)
    links = [link for link in expected if link[1]]
    assert [actual[1].get(link, 0) for link in links] == pytest.approx(
        [expected[link] for link in links], abs=tolerance
    )


@settings(max_examples=10)
@given(st.integers(1, 4), st.integers(1, 4), seeds)
def test_model_1_matches_enumeration(source_length, target_length, seed):
    pair = RandomPair(Stage("ibm1", 1), source_length, target_length, seed)
    probabilities = {
        path: pair.compute_lexical_probability(path) / (source_length + 1) ** target_length
        for path in pair.iter_paths()
    }
    actual = pair.run_kernels()
    assert_marginals(actual, probabilities, 1e-5)
    assert probabilities[actual[2]] == pytest.approx(max(probabilities.values()), rel=1e-5)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
@pytest.mark.parametrize(("max_phrase_length", "min_bigram_count"), [(1, 0), (3, 0), (3, 1)])
@settings(max_examples=8)
@given(size=st.tuples(st.integers(1, 3), st.integers(1, 5)), seed=seeds)
@example(size=(19, 2), seed=1)  # Long jumps, and more than one vector.
@example(size=(10, 3), seed=2)
def test_hmm_and_word_to_phrase_hmm_match_enumeration(
    instruction_set, max_phrase_length, min_bigram_count, size, seed
):
    stage = Stage("hmm", 1, max_phrase_length=max_phrase_length, min_bigram_count=min_bigram_count)
    pair = RandomPair(stage, *size, seed, instruction_set)
    segmentations = {
        path: list(pair.iter_segmentation_probabilities(path)) for path in pair.iter_paths()
    }
    actual = pair.run_kernels()
    assert_marginals(actual, {path: sum(values) for path, values in segmentations.items()}, 2e-5)
    assert max(segmentations[actual[2]]) == pytest.approx(
        max(map(max, segmentations.values())), rel=1e-5
    )


def test_expected_counts_equal_log_likelihood_gradients():
    pair = RandomPair(Stage("hmm", 1, max_phrase_length=3), 11, 6, seed=3)
    baseline = pair.kernels.accumulate_counts(pair.corpus_pass, 0, 1)[0, 0]
    counts, position_model = pair.corpus_pass.source.counts, pair.corpus_pass.source.position_model
    taken, available = np.hsplit(counts.jumps / kernels.COUNT_UNIT, 2)
    gradients = taken - available * position_model.jumps, counts.phrase_lengths / kernels.COUNT_UNIT
    for array, gradient in zip(position_model, gradients, strict=False):
        for index in np.ndindex(array.shape):
            array[index] *= 1.01
            after = pair.kernels.align(pair.corpus_pass, "forward", 0, 0, 1)[2][0, 0]
            array[index] /= 1.01
            assert (after - baseline) / math.log(1.01) == pytest.approx(gradient[index], abs=0.02)


@pytest.mark.parametrize("model", ["ibm3", "ibm4"])
@given(st.integers(1, 5), st.integers(1, 7), seeds)
def test_move_and_swap_gains_match_recomputation(model, source_length, target_length, seed):
    pair = RandomPair(Stage(model, 1, spurious_probability=0.2), source_length, target_length, seed)
    path = tuple(
        np.random.default_rng(seed).integers(seed % 2, source_length + 1, target_length).tolist()
    )
    path = path if 2 * path.count(0) <= target_length else tuple(i or 1 for i in path)
    gains = kernels.compute_gains(pair.corpus_pass, 0, path)
    for neighbour, gain in zip(pair.list_neighbours(path), gains, strict=True):
        if 2 * neighbour.count(0) <= target_length:
            assert gain == pytest.approx(
                pair.compute_fertility_probability(neighbour)
                / pair.compute_fertility_probability(path),
                rel=1e-4,
            )


@pytest.mark.parametrize("model", ["ibm3", "ibm4"])
def test_hill_climbing_reaches_a_local_maximum_and_sums_its_neighbours(model):
    global_maxima = 0
    for seed in range(30):
        pair = RandomPair(Stage(model, 1, spurious_probability=0.2), 3, 2 + seed % 3, seed)
        actual, probabilities = (
            pair.run_kernels(),
            {path: pair.compute_fertility_probability(path) for path in pair.iter_paths()},
        )
        neighbourhood = {path: probabilities[path] for path in pair.list_neighbours(actual[2])}
        assert probabilities[actual[2]] == pytest.approx(max(neighbourhood.values()), rel=1e-3)
        assert_marginals(actual, neighbourhood, 5e-3)
        global_maxima += probabilities[actual[2]] > 0.999 * max(probabilities.values())
    assert global_maxima >= 15


@pytest.mark.parametrize(
    "stage", [Stage("ibm1", 8), Stage("hmm", 8), Stage("hmm", 8, max_phrase_length=3)]
)
@settings(max_examples=4)
@given(seed=seeds)
def test_plain_em_never_lowers_the_likelihood(stage, seed):
    method = Method((replace(stage, min_posterior=0.0),), Priors(class_count=4))
    trainer = AlignmentTrainer(
        "plain", method, Bitext.from_lines(*make_aligned_corpus(40, seed)[:2]), 1
    )
    # The first phrase lengths are weights, not yet probabilities.
    gains = np.diff(list(trainer.iterate())[stage.max_phrase_length > 1 :], axis=0)
    assert gains.min() > -1e-3
    assert gains[0].min() > 1


def test_phrase_bigrams_are_the_words_that_one_source_word_emits():
    sources, targets, _ = make_aligned_corpus(300)
    model = train_model(
        "phrases", METHODS["word-to-phrase"], Bitext.from_lines(sources, targets), 1
    )
    bigrams, words = model.source.phrase_bigrams.tolist(), model.target.words
    assert bigrams == sorted(bigrams) != []
    for previous, _, word, count in bigrams:
        assert words[previous] == "да" + words[word]
        assert 2 <= count <= " ".join(targets).count(words[previous])


def test_agreement_steps_reduce_the_gap_between_directions():
    bitext = Bitext.from_lines(*make_aligned_corpus(60)[:2])
    model, gaps = train_model("hmm", METHODS["hmm"], bitext, 1), []
    for steps in (0, 1, 5):
        stage = Stage("hmm", 1, "agreement", agreement_steps=steps)
        corpus_pass, gap = (
            LookupTables(model, 1).build_pass(bitext, build_vocabularies(model, bitext), stage),
            defaultdict(float),
        )
        for direction, sign in (("forward", 1), ("reverse", -1)):
            links, counts, _ = kernels.align(corpus_pass, direction, 0, 0, 60)
            for pair, (i, j, posterior) in zip(
                np.arange(60).repeat(counts), np.frombuffer(links, LINK_DTYPE).tolist(), strict=True
            ):
                gap[pair, i, j] += sign * posterior
        gaps.append(np.abs(list(gap.values())).sum())
    assert gaps[0] > gaps[1] > gaps[2]
