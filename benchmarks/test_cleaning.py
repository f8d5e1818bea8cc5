"""What `build` drops from a real corpus, with and without injected faults."""

import random
from collections import Counter
from itertools import chain, islice

from srcmtm.building.cleaning import PairFilter
from srcmtm.data.corpus import Corpus, CorpusFiles
from srcmtm.text.lines import read_file_blocks

PAIR_COUNT = 40_000
FAULT_FRACTION = 0.05


def read_first_pairs(files, count):
    sides = (chain.from_iterable(read_file_blocks(path)) for path in files)
    return list(islice(zip(*sides, strict=True), count))


def filter_pairs(pairs, directory):
    (directory / "pairs.tsv").write_text(
        "".join(f"{source}\t{target}\n" for source, target in pairs)
    )
    with Corpus(CorpusFiles(bilingual=[directory / "pairs.tsv"]), directory) as corpus:
        pair_filter = PairFilter(corpus)
        pair_filter.drop_empty()
        pair_filter.drop_noisy(0)
    return pair_filter


def test_drop_rate_on_injected_faults(benchmark, record_metric, require_option, tmp_path):
    """No sentence of a faulty pair occurs in a valid one, except for the duplicates."""
    count = int(FAULT_FRACTION * PAIR_COUNT)
    real = iter(read_first_pairs((require_option("src"), require_option("tgt")), 2 * PAIR_COUNT))
    foreign = read_first_pairs(require_option("foreign"), 2 * count)
    faults = {
        "copy": [(source, source) for source, _ in islice(real, count)],
        "misaligned": [(next(real)[0], next(real)[1]) for _ in range(count)],
        "swapped sides": [pair[::-1] for pair in islice(real, count)],
        "translation into a third language": foreign[:count],
        "unrelated line of a third language": [(next(real)[0], t) for _, t in foreign[count:]],
    }
    valid_pairs = list(islice(real, PAIR_COUNT - count * (len(faults) + 1)))
    labelled = [
        (kind, pair) for kind, group in {"good": valid_pairs, **faults}.items() for pair in group
    ]
    random.Random(0).shuffle(labelled)
    labelled += [("duplicate", pair) for pair in random.Random(1).sample(valid_pairs, count)]
    kinds, pairs = zip(*labelled, strict=True)

    pair_filter = benchmark.pedantic(filter_pairs, (pairs, tmp_path), rounds=1)
    drop_counts = Counter(
        kind for kind, reason in zip(kinds, pair_filter.reasons, strict=True) if reason
    )
    for kind, total in sorted(Counter(kinds).items()):
        record_metric(f"percent dropped: {kind}", 100 * drop_counts[kind] / total)


def test_drop_rate_on_unmodified_corpus(benchmark, record_metric, require_option, tmp_path):
    pairs = read_first_pairs((require_option("src"), require_option("tgt")), PAIR_COUNT)
    pair_filter = benchmark.pedantic(filter_pairs, (pairs, tmp_path), rounds=1)
    for reason, count in pair_filter.count_dropped().items():
        record_metric(f"percent dropped: {reason}", 100 * count / len(pairs))
