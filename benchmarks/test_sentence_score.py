"""How well the sentence score of `review` separates errors from correct translations."""

import random
import re
from functools import partial

import numpy as np
import pytest
from sacrebleu import sentence_chrf

from srcmtm import Translator
from srcmtm.evaluation.error_detection import compute_auc
from srcmtm.text.lines import read_parallel

pytestmark = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
NUMBER = re.compile(r"(?<![%\d.])\d+(?![\d$])")
MIN_AUC, MAX_ERROR_CHRF = 0.9, 40


def omit_words(rng, text, share, at_end=False):
    words = text.split()
    count = max(1, round(share * len(words)))
    start = len(words) - count if at_end else rng.randrange(len(words) - count + 1)
    return " ".join(words[:start] + words[start + count :]) if len(words) >= 4 else text


def copy_second_half(source, text):
    expected, actual = source.split(), text.split()
    mixed = actual[: len(actual) // 2] + expected[len(expected) // 2 :]
    return " ".join(mixed) if len(expected) >= 8 else text


REQUIRED_KINDS = {
    "a third omitted": lambda rng, _, text: omit_words(rng, text, 1 / 3),
    "the last third omitted": lambda rng, _, text: omit_words(rng, text, 1 / 3, at_end=True),
    "a changed number": lambda rng, _, text: NUMBER.sub(
        lambda match: str(int(match[0]) + rng.randint(1, 9)), text, count=1
    ),
    "a copy of the source": lambda _, source, __: source,
}
OTHER_KINDS = {
    "one word omitted": lambda rng, _, text: omit_words(rng, text, 0),
    "half copied": lambda _, source, text: copy_second_half(source, text),
}


@pytest.fixture(scope="module")
def translator(require_option):
    return Translator.load(require_option("model"), src_lang="en", tgt_lang="de")


@pytest.fixture(scope="module")
def pairs(require_option):
    return list(zip(*read_parallel(require_option("text"), require_option("ref")), strict=True))


def compute_scores(translator, pairs):
    return np.array([result.score or 0 for result in translator.score_pairs(pairs)])


def test_planted_errors(record_metric, translator, pairs):
    """Each kind is compared with the references of the lines that it changes."""
    correct, values = compute_scores(translator, pairs), {}
    record_metric("share of references below 0.5", (correct < 0.5).mean())
    for kind, corrupt in (REQUIRED_KINDS | OTHER_KINDS).items():
        rng = random.Random(0)
        corrupted = [(source, corrupt(rng, source, reference)) for source, reference in pairs]
        if indices := [index for index, pair in enumerate(pairs) if pair != corrupted[index]]:
            wrong = compute_scores(translator, [corrupted[index] for index in indices])
            is_error = np.repeat([False, True], len(indices))
            values[kind] = compute_auc(np.concatenate([correct[indices], wrong]), is_error)
            record_metric(f"AUC x 100, {kind} ({len(indices)} lines)", 100 * values[kind])
    assert all(auc >= MIN_AUC for kind, auc in values.items() if kind in REQUIRED_KINDS)


def test_numbers_in_place_of_directives(record_metric, translator, pairs):
    """Few messages have a number, so one replaces each `%d` and `%u`."""
    rng, correct, wrong = random.Random(0), [], []
    for source, reference in pairs:
        if re.search("%[du]", source) and re.search("%[du]", reference):
            number, fill_in = rng.randint(2, 999), partial(re.sub, "%[du]")
            correct.append((fill_in(str(number), source), fill_in(str(number), reference)))
            wrong.append((correct[-1][0], fill_in(str(number + rng.randint(1, 9)), reference)))
    if not correct:
        pytest.skip("--text has no %d or %u")
    is_error = np.repeat([False, True], len(correct))
    auc = compute_auc(compute_scores(translator, correct + wrong), is_error)
    record_metric(f"AUC x 100, a changed number ({len(correct)} lines)", 100 * auc)
    assert auc >= MIN_AUC


def test_real_errors(record_metric, translator, pairs):
    """An output counts as an error if its chrF is below MAX_ERROR_CHRF."""
    sources, references = zip(*pairs, strict=True)
    outputs = [result.text for result in translator.translate_detailed(sources)]
    scores = compute_scores(translator, list(zip(sources, outputs, strict=True)))
    rows = zip(outputs, references, strict=True)
    chrf = np.array([sentence_chrf(output, [reference]).score for output, reference in rows])
    is_error = chrf < MAX_ERROR_CHRF
    record_metric(f"AUC x 100, {is_error.sum()} real errors", 100 * compute_auc(scores, is_error))
    record_metric("correlation with chrF", np.corrcoef(scores, chrf)[0, 1])
