"""What the review gains in decoding, and how well it finds another model's real errors."""

from statistics import fmean

import pytest

from srcmtm import Translator
from srcmtm.evaluation.real_errors import evaluate_real_errors
from srcmtm.evaluation.scores import compute_bleu, compute_chrf
from srcmtm.text.lines import read_parallel

pytestmark = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")
SEARCHES = {
    "the draft": {"reviews": 0},
    "one review": {"reviews": 1},
    "the default": {},
    "three reviews": {"reviews": 3},
    "greedy": {"search": "greedy"},
}


@pytest.fixture(scope="module")
def translator(require_option):
    return Translator.load(require_option("model"))


def test_quality_by_review_count(record_metric, require_option, translator):
    sources, references = read_parallel(require_option("text"), require_option("ref"))
    for name, options in SEARCHES.items():
        output = translator.translate(sources, **options)
        record_metric(f"BLEU, {name}", compute_bleu(output, references).value)
        record_metric(f"chrF, {name}", compute_chrf(output, references).value)
    results = translator.translate_detailed(sources, history=True)
    record_metric(
        "passes a sentence", fmean(len(steps) for result in results for steps in result.history)
    )


def test_detection_of_real_errors(record_metric, require_option, translator):
    sources, references = read_parallel(require_option("text"), require_option("ref"))
    output = Translator.load(require_option("weaker")).translate(sources)
    record_metric("BLEU of the weaker model", compute_bleu(output, references).value)
    for name, value in evaluate_real_errors(translator, sources, output, references).items():
        if value is not None:  # An AUC is undefined if the output has no errors.
            record_metric(name, value)
