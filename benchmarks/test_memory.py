"""Translating `--text` with `--src` and `--tgt` as the memory, and lookups in a large memory."""

import random
import re
import statistics
import time
from itertools import cycle, islice

from srcmtm import Memory, Translator
from srcmtm.evaluation.scores import compute_bleu
from srcmtm.markup.verification import get_output_text
from srcmtm.text.lines import read_parallel

LANGUAGES, CLOSE_SIMILARITY, LARGE_PAIR_COUNT = ("en", "de"), 0.7, 1_000_000


def find_words(text):
    return set(re.findall(r"[^\W\d_]{3,}", text.lower()))


def compute_share(word_sets, outputs):
    """The percentage of the words that are in their line's output."""
    pairs = zip(word_sets, map(find_words, outputs), strict=True)
    return 100 * sum(len(a & b) for a, b in pairs) / sum(map(len, word_sets))


def test_quality(require_option, benchmark, record_metric):
    """A new word is only in the reference, and a stale word is only in the close match."""
    translator = Translator.load("google-t5/t5-small", src_lang="en", tgt_lang="de", device="cpu")
    translator.runtime.use_threads(1)
    sources, targets = read_parallel(require_option("src"), require_option("tgt"))
    lines, references = read_parallel(require_option("text"), require_option("ref"))
    memory = Memory(dict(zip(sources, targets, strict=True)))
    matches = map(memory.get_index(LANGUAGES).find_match, lines)
    word_pairs = [
        (find_words(reference), find_words(match.target))
        if match and match.similarity > CLOSE_SIMILARITY
        else (set(), set())
        for match, reference in zip(matches, references, strict=True)
    ]

    def measure(name, **options):
        start_time = time.process_time()
        outputs = list(map(get_output_text, translator.try_translate(lines, **options)))
        record_metric(f"{name}, CPU seconds", time.process_time() - start_time)
        record_metric(f"{name}, BLEU", compute_bleu(outputs, references, "de")[1])
        record_metric(
            f"{name}, new words, %", compute_share([a - b for a, b in word_pairs], outputs)
        )
        record_metric(
            f"{name}, stale words, %", compute_share([b - a for a, b in word_pairs], outputs)
        )

    measure("no memory")
    benchmark.pedantic(measure, ("memory",), {"memory": memory})


def test_lookup(require_option, benchmark, record_metric, tmp_path, monkeypatch):
    """The sources are the corpus's, repeated with a quarter of their words replaced."""
    monkeypatch.setenv("SRCMTM_CACHE", str(tmp_path))
    pairs = list(zip(*read_parallel(require_option("src"), require_option("tgt")), strict=True))
    generator, vocabulary = random.Random(0), [*source.split() for source, _ in pairs]

    def replace_words(text):
        words = text.split()
        for index in range(generator.randrange(4), len(words), 4):
            words[index] = generator.choice(vocabulary)
        return " ".join(words)

    with (path := tmp_path / "memory.tsv").open("w") as file:
        for number, (source, target) in enumerate(islice(cycle(pairs), LARGE_PAIR_COUNT)):
            print(f"{replace_words(source)} {number}\t{target}".replace('"', "'"), file=file)
    for name in ("indexing", "opening the cached index"):
        start_time = time.process_time()
        index = Memory.load(path).get_index(LANGUAGES)
        record_metric(f"{name}, CPU seconds", time.process_time() - start_time)
    durations, hit_count = [], 0

    def look_up_sample():
        nonlocal hit_count
        for source, target in generator.sample(pairs, 1000):
            start_time = time.process_time()
            match = index.find_match(source)
            durations.append(1000 * (time.process_time() - start_time))
            hit_count += bool(match and match.target == target.replace('"', "'"))

    benchmark.pedantic(look_up_sample)
    record_metric("lookup, mean CPU ms", statistics.mean(durations))
    record_metric("lookup, 99th percentile CPU ms", statistics.quantiles(durations, n=100)[-1])
    record_metric("matches that derive from the query, %", 100 * hit_count / len(durations))
