"""What the Translator's features cost, and the command's start-up and memory."""

import random
import re
import subprocess
import sys
from collections import Counter
from functools import partial
from itertools import cycle, islice

import pytest

from benchmarks.processes import COMMAND, measure_process
from srcmtm import Aligner, Glossary, Request, Translator
from srcmtm.evaluation.scores import compute_bleu
from srcmtm.text.lines import encode_lines, read_lines, read_parallel

WORD = re.compile(r"\w+(?:[-']\w+)*|\S")
TERM = "Zorbel"


def add_terms(source, reference, rng):
    words = sorted(re.findall(r"\w{4,}", reference))
    return Request(source, terms=rng.sample(words, min(2, len(words))))


def add_partial(source, reference, _):
    words = reference.split()
    return Request(
        source, [" ".join(words[:2]), None, words[max(2, len(words) // 2) :][:1][0], None]
    )


def add_tags(source, _, rng):
    words = source.split()
    tagged_index = rng.randrange(len(words))
    return " ".join(f"<b>{word}</b>" if n == tagged_index else word for n, word in enumerate(words))


def add_placeholder(source, *_):
    return re.sub(r"(?=\.?$)", " for {0}", source, count=1)


@pytest.mark.parametrize("add_constraint", [add_terms, add_partial, add_tags, add_placeholder])
def test_constrained_decoding(compare_rates, record_metric, require_option, add_constraint):
    """Terms and partial translations come from the references, so they can only help BLEU."""
    sources, references = read_parallel(require_option("text"), require_option("ref"))
    rng = random.Random(0)
    translator = Translator.load(require_option("model"))
    requests = [add_constraint(*pair, rng) for pair in zip(sources, references, strict=True)]
    peers = {"unconstrained": lambda: len(translator.translate(sources))}
    compare_rates("sentences", lambda: len(translator.translate(requests)), peers, 2, 1)
    stripped = [
        re.sub(r"</?b>|( \w+)? ?\{0\}", "", line) for line in translator.translate(requests)
    ]
    record_metric("BLEU", compute_bleu(stripped, references).value)
    record_metric(
        "BLEU, unconstrained", compute_bleu(translator.translate(sources), references).value
    )


def test_glossary_speed(compare_rates, require_option):
    """On lines that have a term, with 100,000 more entries that match nothing."""
    sources = read_lines(require_option("text"))
    translator = Translator.load(require_option("model"))
    longest = [max(re.findall(r"\w+", source), key=len).lower() for source in sources]
    terms = dict.fromkeys(longest[:: len(longest) // 100 + 1], TERM)
    small, large = Glossary(terms), Glossary(terms | {f"a word{n}": TERM for n in range(100_000)})
    sources = [source for source in sources if small.find_terms(source)]
    peers = {
        "unconstrained": lambda: len(translator.translate(sources)),
        "100 terms": lambda: len(translator.translate(sources, glossary=small)),
    }
    compare_rates(
        "sentences", lambda: len(translator.translate(sources, glossary=large)), peers, 3, 1
    )


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_glossary_accuracy(record_metric, require_option):
    """A word aligner, which the Translator does not use, identifies the model's original word."""
    sources = read_lines(require_option("text"))
    translator = Translator.load(require_option("model"))
    unconstrained, counts = translator.translate(sources), Counter()
    corpus = read_parallel(require_option("src"), require_option("tgt"))
    for source, text, word, target_word in iter_linked_words(sources, unconstrained, corpus):
        (glossed,) = translator.translate([source], glossary={word[0]: TERM})
        (tagged,) = translator.translate([replace_match(word, f"<b>{word[0]}</b>")])
        before, after = (Counter(WORD.findall(line)) for line in (text, glossed))
        counts["sentences"] += 1
        counts["% with the term"] += TERM in glossed
        original = target_word[0]
        counts["% without the model's original word"] += after[original] < before[original]
        counts["% with no other change"] += glossed == replace_match(target_word, TERM)
        expected = replace_match(target_word, f"<b>{original}</b>")
        counts["% with a tag around the same word"] += tagged == expected
    record_metric("sentences", total := counts.pop("sentences"))
    for name, count in counts.items():
        record_metric(name, 100 * count / total)


def iter_linked_words(sources, targets, corpus):
    """For each pair: a less common word that occurs once, and the only word linked to it."""
    sides = [[" ".join(WORD.findall(line)) for line in side] for side in (sources, targets)]
    corpus_sides = ([" ".join(WORD.findall(line)) for line in side] for side in corpus)
    aligner = Aligner.train(
        *(lines + side for lines, side in zip(corpus_sides, sides, strict=True))
    )
    common = dict(Counter(" ".join(sides[0]).lower().split()).most_common(25))
    rng = random.Random(0)
    for source, target, alignment in zip(sources, targets, aligner.align(*sides), strict=True):
        words, target_words = list(WORD.finditer(source)), list(WORD.finditer(target))
        rows, columns = (Counter(link[side] for link in alignment.links) for side in (0, 1))
        pairs = [
            (words[i], target_words[j])
            for i, j in alignment.links
            if rows[i] == columns[j] == source.lower().count(word := words[i][0].lower()) == 1
            if len(word) > 3 and word.isalpha() and word not in common
        ]
        if pairs:
            yield source, target, *rng.choice(pairs)


def replace_match(match, text):
    return match.string[: match.start()] + text + match.string[match.end() :]


def test_shortlist_speed_and_bleu(compare_rates, record_metric, require_option):
    sources, references = read_parallel(require_option("text"), require_option("ref"))
    translate = partial(Translator.load(require_option("model")).translate, sources)
    peers = {"the whole vocabulary": lambda: len(translate(shortlist=False))}
    compare_rates("sentences", lambda: len(translate(shortlist=True)), peers, 3, 1)
    for shortlist in (True, False):
        record_metric(
            f"BLEU, shortlist {shortlist}",
            compute_bleu(translate(shortlist=shortlist), references).value,
        )


def test_time_to_first_line(compare_rates, record_metric, require_option):
    def wait_for_first_line(command):
        with (
            require_option("text").open("rb") as text,
            subprocess.Popen(command, stdin=text, stdout=subprocess.PIPE) as process,
        ):
            assert process.stdout.readline()
            process.kill()
        return 1

    import_torch = [sys.executable, "-uc", "import torch; print()"]
    peer = {"import torch": lambda: wait_for_first_line(import_torch)}
    command = [*COMMAND, "translate", "--model", require_option("model")]
    rates = compare_rates("starts", lambda: wait_for_first_line(command), peer, 7, 1)
    record_metric(
        "seconds more than importing torch", 1 / rates["srcmtm"] - 1 / rates["import torch"]
    )


@pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
def test_memory_over_a_million_lines(record_metric, require_option, tmp_path):
    """Two words of each line, which keeps the run to minutes."""
    lines = [" ".join(line.split()[1:3]) for line in read_lines(require_option("text"))]
    for count in (200_000, 1_000_000):
        (tmp_path / "lines").write_bytes(encode_lines(islice(cycle(lines), count)))
        with (tmp_path / "lines").open("rb") as text:
            usage = measure_process(
                [*COMMAND, "translate", "--model", require_option("model")], stdin=text
            )
        record_metric(f"peak MB, {count:,} lines", usage.megabytes)
