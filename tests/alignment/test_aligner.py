import subprocess
import sys
import unicodedata
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import Aligner, SrcmtmError
from srcmtm.alignment import methods
from srcmtm.alignment.bitext import Bitext
from srcmtm.alignment.links import GoldLinks, accuracy
from srcmtm.alignment.methods import METHODS
from srcmtm.alignment.options import SYMMETRIZATIONS, LinkOptions
from tests.support.aligned import make_aligned_corpus

SOURCES, TARGETS, LINKS = make_aligned_corpus(600)


def to_gold(link_sets):
    return [GoldLinks(links, links) for links in link_sets]


GOLD = to_gold(LINKS)


@pytest.fixture(scope="module")
def aligner():
    return Aligner.train(SOURCES, TARGETS, threads=1)


def align_to_sets(aligner, sources=SOURCES, targets=TARGETS, **options):
    return [set(result.links) for result in aligner.align(sources, targets, **options)]


@pytest.mark.parametrize("method", METHODS)
def test_method_is_accurate_and_invariant_to_threads_and_saving(method, tmp_path):
    single_threaded, multi_threaded = (
        Aligner.train(SOURCES, TARGETS, method=method, threads=count) for count in (1, 3)
    )
    single_threaded.save(tmp_path / "model")
    expected = single_threaded.align(SOURCES, TARGETS)
    assert accuracy((result.links for result in expected), GOLD).aer < 6
    assert multi_threaded.align(SOURCES, TARGETS) == expected
    loaded = Aligner.load(tmp_path / "model")
    assert loaded.align(SOURCES, TARGETS) == expected
    assert align_to_sets(loaded, SOURCES[:-4:-1], TARGETS[:-4:-1]) == [
        set(result.links) for result in expected[:-4:-1]
    ]
    assert np.isfinite(loaded.align(["never seen"], ["nie zuvor gesehen"])[0].score)


def test_large_corpus_schedule_is_accurate(monkeypatch):
    monkeypatch.setattr(methods, "_LARGE_CORPUS_PAIRS", 100)
    assert accuracy(align_to_sets(Aligner.train(SOURCES, TARGETS)), GOLD).aer < 6


def test_unseen_words_are_linked_by_stem_and_spelling(aligner):
    sources, targets, links = make_aligned_corpus(50, seed=1)
    inflected = [" ".join(f"{word}ъ" for word in line.split()) for line in targets]
    assert accuracy(align_to_sets(aligner, sources, inflected), to_gold(links)).aer < 8
    assert align_to_sets(aligner, ["moskva 1961 gagarin"], ["Гагарин 1961 Москва"]) == [
        {(0, 2), (1, 1), (2, 0)}
    ]


@pytest.mark.parametrize("method", METHODS)
def test_pair_of_1100_tokens_is_aligned_accurately(method):
    count = next(n for n in range(600) if len(" ".join(SOURCES[:n]).split()) >= 1100)
    long = [" ".join(side[:count]) for side in (SOURCES, TARGETS)]
    (actual,) = Aligner.train([long[0], *SOURCES], [long[1], *TARGETS], method=method).align(
        long[:1], long[1:]
    )
    starts = [np.cumsum([0] + [len(line.split()) for line in side]) for side in (SOURCES, TARGETS)]
    expected = {(i + starts[0][n], j + starts[1][n]) for n in range(count) for i, j in LINKS[n]}
    assert np.isfinite(actual.score)
    source, target = (line.split() for line in long)
    actual_words, expected_words = (
        {(source[i], target[j]) for i, j in links} for links in (actual.links, expected)
    )
    # Model 1 ignores positions, so it cannot distinguish the occurrences of a repeated word.
    if method == "ibm1":
        assert accuracy([actual_words], to_gold([expected_words])).aer < 3
    else:
        assert accuracy([actual.links], to_gold([expected])).aer < 15


def test_empty_side_gives_no_links_and_affects_no_other_pair(aligner):
    sources, targets = ["", SOURCES[0], " \u00a0", *SOURCES], [TARGETS[0], "", "", *TARGETS]
    results = Aligner.train(sources, targets).align(sources, targets)
    assert [(result.links, result.score) for result in results[:3]] == [([], None)] * 3
    assert [set(result.links) for result in results[3:]] == align_to_sets(aligner)


def test_only_ascii_spaces_and_tabs_separate_tokens_and_case_is_folded():
    sources = [f"é\u00a0a\u2028b\x85c\rd {line}" for line in SOURCES]
    targets = [f"x {line}" for line in TARGETS]
    expected = align_to_sets(Aligner.train(sources, targets), sources, targets)
    shifted = [{(0, 0), *((i + 1, j + 1) for i, j in links)} for links in LINKS]
    assert accuracy(expected, to_gold(shifted)).aer < 6
    variants = [
        unicodedata.normalize("NFD", f"\ufeff {line.upper()} \r").replace(" ", " \t")
        if n % 2
        else line
        for n, line in enumerate(sources)
    ]
    assert align_to_sets(Aligner.train(variants, targets), variants, targets) == expected


@pytest.mark.parametrize("method", METHODS)
@given(pairs=st.lists(st.tuples(*[st.text("ab é\t\u00a0猫", max_size=30)] * 2), max_size=4))
def test_links_are_within_sentence_bounds(method, pairs):
    sources, targets = zip(("a", "b " * 25), *pairs, strict=True)
    results = Aligner.train(sources, targets, method=method, threads=1).align(sources, targets)
    for result, *lines in zip(results, sources, targets, strict=True):
        sizes = [
            len([t for t in line.replace("\t", " ").split(" ") if t]) * bool(line.strip())
            for line in lines
        ]
        assert all(i < sizes[0] and j < sizes[1] for i, j in result.links)
        assert np.isfinite(result.score) if all(sizes) else result.score is None


def grow_links(forward, reverse, heuristic):
    """Koehn et al. 2003's heuristics, on sets."""
    links = forward & reverse

    def count_unlinked(i, j):
        return all(i != a for a, _ in links) + all(j != b for _, b in links)

    size = -1
    while size != len(links):
        size = len(links)
        for i, j in sorted(forward ^ reverse):
            if count_unlinked(i, j) and any(abs(i - a) <= 1 and abs(j - b) <= 1 for a, b in links):
                links.add((i, j))
    for link in [*sorted(forward), *sorted(reverse)] if "final" in heuristic else []:
        if count_unlinked(*link) >= (2 if heuristic.endswith("and") else 1):
            links.add(link)
    return links


@pytest.mark.parametrize("heuristic", SYMMETRIZATIONS[1:])
@pytest.mark.parametrize("threshold", [0.0, 0.2])
def test_symmetrization_matches_reference(heuristic, threshold):
    weak_aligner = Aligner.train(SOURCES[:12], TARGETS[:12], method="ibm1")
    forward, reverse = (
        align_to_sets(weak_aligner, direction=direction, threshold=threshold)
        for direction in ("forward", "reverse")
    )
    join = {"intersection": set.__and__, "union": set.__or__}.get(
        heuristic, lambda *both: grow_links(*both, heuristic)
    )
    assert align_to_sets(weak_aligner, symmetrize=heuristic, threshold=threshold) == list(
        map(join, forward, reverse, strict=True)
    )
    assert threshold or all(len({j for _, j in links}) == len(links) for links in forward)
    assert threshold or all(len({i for i, _ in links}) == len(links) for links in reverse)


def test_score_ranks_misaligned_pairs_lowest():
    targets = [*TARGETS[29::-1], *TARGETS[30:]]
    scores = [result.score for result in Aligner.train(SOURCES, targets).align(SOURCES, targets)]
    assert sum(np.argsort(scores)[:30] < 30) >= 27


@pytest.mark.parametrize("method", ["joint", "hmm"])
@pytest.mark.parametrize("is_seen", [True, False], ids=["trained on", "new"])
def test_copies_and_swapped_pairs_score_like_misaligned_pairs(method, is_seen):
    pairs = list(zip(SOURCES, TARGETS, strict=True))
    corrupted = [
        [(source, source) for source, _ in pairs[:20]],
        [(target, target.upper()) for _, target in pairs[20:40]],
        [(source, source.partition(" ")[2]) for source, _ in pairs[40:60]],
        [(target, source) for source, target in pairs[60:80]],
        [(f"third language {n}", f"third language {n}") for n in range(20)],
        list(zip(SOURCES[80:100], TARGETS[99:79:-1], strict=True)),
    ]
    sides = list(zip(*chain(*corrupted, pairs[100:]), strict=True))
    trained = Aligner.train(*(sides if is_seen else (SOURCES, TARGETS)), method=method)
    scores = np.array([result.score for result in trained.align(*sides)])
    for group in scores[:120].reshape(6, 20):
        assert np.mean(group[:, None] < scores[120:]) >= 0.95


def test_score_is_independent_of_the_batch(aligner):
    sources, targets = [TARGETS[0], "", "a b", SOURCES[1]], [SOURCES[0], "", "A B", TARGETS[1]]
    (batch,) = aligner.iter_links(Bitext.from_lines(sources, targets), LinkOptions())
    assert batch.compute_scores().is_wrong_language.tolist() == [True, False, False, False]
    assert batch.compute_scores().is_copy.tolist() == [False, False, True, False]
    separate = [aligner.align([s], [t])[0] for s, t in zip(sources, targets, strict=True)]
    assert list(batch.iter_alignments()) == separate


def test_lexical_table_uses_corpus_spellings(tmp_path):
    sources = ["the street", "The house", "a street", "a house", "the Street"] * 4
    targets = ["die Straße", "Das Haus", "eine Straße", "ein Haus", "die STRASSE"] * 4
    Aligner.train(sources, targets).save(tmp_path / "model")
    table = {
        (s, t): probability
        for t, s, probability in Aligner.load(tmp_path / "model").lexical_table()
    }
    assert {source for source, _ in table} == set(" ".join(sources).split())
    assert {target for _, target in table} == set(" ".join(targets).split())
    for source in ("street", "Street"):
        assert table[source, "Straße"] == pytest.approx(2 / 3, abs=0.02)
        assert table[source, "STRASSE"] == pytest.approx(1 / 3, abs=0.02)


def test_accuracy_matches_worked_example():
    gold = GoldLinks({(0, 0), (1, 1)}, {(0, 0), (1, 1), (2, 2)})
    actual = accuracy([[(0, 0), (2, 2), (3, 3)], [(9, 9)]], [gold])
    assert actual == pytest.approx((100 - 100 * 3 / 5, 100 * 2 / 3, 50))


def test_invalid_argument_error_names_it(aligner, tmp_path):
    path = tmp_path / "model"
    path.write_text("a corpus")
    for call, message in (
        (lambda: aligner.save(path), "is not an unmodified srcmtm alignment model"),
        (lambda: aligner.save(tmp_path), "must be a plain file"),
        (lambda: aligner.align(["a"], ["b"], treshold=0.2), "did you mean threshold"),
        (lambda: Aligner.train(["a"], ["b"], threads="2"), "threads must be"),
        (lambda: aligner.align(["a"], []), "1 lines"),
        (lambda: aligner.align(["a", "a " * 2001], ["b"] * 2), "line 2: more than the limit"),
        (lambda: aligner.align(["a"], ["b"], direction="up"), "direction must be"),
        (lambda: Aligner.train(["a"], ["b"], method="ibm2"), "method must be"),
        (lambda: Aligner.train(["a", ""], ["", "b"]), "nothing to train on"),
    ):
        with pytest.raises(SrcmtmError, match=message):
            call()
    assert aligner.align([], []) == []


def test_alignment_does_not_import_torch():
    program = "import sys, srcmtm.cli.app; srcmtm.Aligner.train(['a'], ['b']).align(['a'], ['b'])"
    program += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"False\n"
