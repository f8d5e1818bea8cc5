import random
import re
from itertools import pairwise

import pytest

from srcmtm import SrcmtmError
from srcmtm.building.cleaning import PairFilter
from srcmtm.data.corpus import Corpus, CorpusFiles
from srcmtm.text.lines import read_parallel


@pytest.fixture(scope="module")
def pairs(corpus):
    return list(zip(*read_parallel(corpus / "large.en", corpus / "large.de"), strict=True))[:2400]


def list_dropped_rows(pairs, directory, languages=("", "")):
    (directory / "in.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in pairs))
    with Corpus(
        CorpusFiles(bilingual=[directory / "in.tsv"], languages=languages), directory
    ) as corpus:
        pair_filter = PairFilter(corpus)
        pair_filter.drop_empty()
        pair_filter.drop_noisy(threads=1)
        pair_filter.write_dropped(directory / "dropped.tsv")
        rows = [
            line.split("\t") for line in (directory / "dropped.tsv").read_text().splitlines()[1:]
        ]
        assert (
            len(rows) == sum(pair_filter.count_dropped().values()) == len(pairs) - corpus.pair_count
        )
    assert all(tuple(row[3:]) == pairs[int(row[2]) - 1] for row in rows)
    return rows


def reverse_words(line):
    """Simulates a third language, which aligns as well as the real one."""
    return re.sub(r"\w+", lambda word: word[0][::-1] + "o", line)


def test_each_kind_of_noise_is_dropped_with_its_reason(pairs, tmp_path):
    good, unused = pairs[:2000], iter(pairs[2000:])
    noise = {
        "empty": [("A dog.", ""), ("...", "Hund")],
        "copy": [(source, source.upper()) for source, _ in good[:80]],
        "misaligned": [(next(unused)[0], next(unused)[1]) for _ in range(100)],
        "wrong language": [next(unused)[::-1] for _ in range(100)]
        + [(source, reverse_words(target)) for source, target in unused],
    }
    labelled = [(kind, pair) for kind, group in {"": good, **noise}.items() for pair in group]
    random.Random(0).shuffle(labelled)
    labelled += [("duplicate", (source.lower(), target)) for source, target in good[:80]]
    rows = list_dropped_rows([pair for _, pair in labelled], tmp_path)
    outcomes = [(labelled[int(row[2]) - 1][0], row[0]) for row in rows]
    for kind in (*noise, "duplicate"):
        assert outcomes.count((kind, kind)) >= 0.9 * sum(label == kind for label, _ in labelled)
    assert sum(not kind for kind, _ in outcomes) <= 0.03 * len(good)


def test_clean_corpus_keeps_its_pairs_and_unseen_terms(pairs, tmp_path):
    terms = [(f"gadget{n}", f"Dings{n}bums") for n in range(100, 400)]
    assert len(list_dropped_rows([*pairs, *terms], tmp_path)) <= 5


def test_pairs_that_differ_in_symbols_or_spacing_are_kept(pairs, tmp_path):
    texts = "1.5", "15", "1 5", "5", "-5", "5%", "$5", "5!", "C#", "C++", "C", ".NET", "NET", "a<b"
    distinct = [(f"Take {text}", f"Nimm {text}") for text in (*texts, "a>b", "it?", "it")]
    distinct += [("Web server", "Webserver"), ("1,000.50 EUR", "1.000,50 EUR")]
    rows = list_dropped_rows([*pairs, *distinct, ("TAKE IT .", "Nimm it!")], tmp_path)
    assert [(row[0], row[3]) for row in rows if int(row[2]) > len(pairs)] == [
        ("duplicate", "TAKE IT .")
    ]


@pytest.mark.parametrize("languages", [("en-US", "en-GB"), ("", "")])
def test_close_languages_keep_their_copies(pairs, tmp_path, languages):
    close = [(source, source.replace("dog", "hound").replace("old", "aged")) for source, _ in pairs]
    assert 2 * sum(source == target for source, target in close) > len(close)
    assert len(list_dropped_rows(close, tmp_path, languages)) <= 0.01 * len(close)


def test_shifted_or_identical_files_are_rejected(pairs, tmp_path):
    shifted = [(first[0], second[1]) for first, second in pairwise(pairs)]
    with pytest.raises(SrcmtmError, match="lines misaligned"):
        list_dropped_rows(shifted, tmp_path)
    with pytest.raises(SrcmtmError, match="same text on both sides"):
        list_dropped_rows([(source, source) for source, _ in pairs], tmp_path)
