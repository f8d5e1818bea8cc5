"""Metrics of detokenised translations. BLEU and chrF come from sacreBLEU.

Every function merges subwords first, since they would inflate a score.
"""

import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.languages import correct_language_by_script, get_bleu_tokenizer, get_word_separator
from srcmtm.text.subwords import merge_subwords

type Lines = Sequence[str]

_COMPOUND_HYPHEN = re.compile(r"(\S)-(\S)")


class Score(NamedTuple):
    name: str
    value: float
    signature: str

    def __str__(self) -> str:
        return f"{self.name} {self.value:.2f} ({self.signature})"


def create_bleu_metric(
    language: str = "", tokenize: str | None = None, text: Lines = (), cache: bool = False
) -> BLEU:
    """`text` is what the metric will tokenise. Its script corrects a missing or wrong `language`.

    With `cache`, `text` is the references, and the metric stores their n-grams.
    """
    if tokenize and tokenize not in BLEU.TOKENIZERS:
        raise SrcmtmError(f"tokenize must be one of {', '.join(BLEU.TOKENIZERS)}, not {tokenize!r}")
    tokenize = tokenize or get_bleu_tokenizer(correct_language_by_script(language, text))
    try:
        return BLEU(tokenize=tokenize, force=True, references=[text] if cache else None)
    except (RuntimeError, ImportError) as error:  # A tokenizer that needs another package.
        raise SrcmtmError(" ".join(str(error).split())) from None


def compute_bleu(
    hypotheses: Lines,
    references: Lines,
    language: str = "",
    tokenize: str | None = None,
    extra_references: Sequence[Lines] = (),
) -> Score:
    """Each item of `extra_references` is another translation of the whole test set."""
    metric = create_bleu_metric(language, tokenize, references)
    return _compute_score("BLEU", metric, hypotheses, [references, *extra_references])


def create_bleu_scorer(references: Lines, language: str) -> Callable[[Lines], Score]:
    """For repeated scoring against `references`, whose n-grams are counted only once."""
    metric = create_bleu_metric(language, text=_merge_lines(references), cache=True)
    signature = str(metric.get_signature())
    return lambda lines: Score(
        "BLEU", metric.corpus_score(_merge_lines(lines), None).score, signature
    )


def compute_chrf(
    hypotheses: Lines, references: Lines, extra_references: Sequence[Lines] = ()
) -> Score:
    return _compute_score("chrF", CHRF(), hypotheses, [references, *extra_references])


def compute_repetition_rate(lines: Lines, language: str = "") -> Score:
    """Returns the percentage of words that equal the previous word, ignoring case."""
    has_spaces = get_word_separator(correct_language_by_script(language, lines))
    unit, pattern = ("words", r"\w+") if has_spaces else ("characters", r"\w")
    sentences = [re.findall(pattern, line.casefold()) for line in _merge_lines(lines)]
    count = sum(first == second for words in sentences for first, second in pairwise(words))
    return Score("repeats", 100 * count / max(sum(map(len, sentences)), 1), f"percent of {unit}")


def compute_p_value(baseline: Lines, system: Lines, references: Lines, language: str = "") -> float:
    """Tests the difference in BLEU with a paired bootstrap of 1,000 resamples."""
    metric = create_bleu_metric(language, text=references)
    return _run_paired_test(metric, [baseline, system], [references])[1]["p_value"]


def score_systems(
    systems: Sequence[Lines],
    references: Sequence[Lines],
    language: str,
    tokenize: str | None,
    compound_split: bool,
) -> list[dict[str, dict[str, Any]]]:
    """Returns each system's scores by metric. Several systems are tested against the first."""
    texts = [*map(_merge_lines, (*systems, *references))]
    labels = {
        "subwords merged": texts != [*map(list, (*systems, *references))],
        "tokenised": tokenize == "none",
        "compound-split": compound_split,
    }
    count, bleu = len(systems), create_bleu_metric(language, tokenize, references[0])
    bleu_texts = [*map(_split_compounds, texts)] if compound_split else texts
    results: list[dict[str, dict[str, Any]]] = [{} for _ in systems]
    for name, metric, inputs in (("BLEU", bleu, bleu_texts), ("chrF", CHRF(), texts)):
        tests = _run_paired_test(metric, inputs[:count], inputs[count:]) if count > 1 else [{}]
        for result, lines, test in zip(results, inputs, tests, strict=False):
            _, value, signature = _compute_score(name, metric, lines, inputs[count:])
            result[name] = {"score": value, "signature": signature, **test}
    for result, lines in zip(results, texts, strict=False):
        name, value, signature = compute_repetition_rate(lines, language)
        result[name] = {"score": value, "signature": signature}
        result["BLEU"]["signature"] += "|compound-split:yes" * compound_split
        if label := ", ".join(label for label, applies in labels.items() if applies):
            result["BLEU"]["label"] = label
    return results


def _run_paired_test(
    metric: BLEU | CHRF, systems: Sequence[Lines], references: Sequence[Lines]
) -> list[dict[str, Any]]:
    """`ci` is half the width of the 95% confidence interval around `mean`."""
    merged = list(map(_merge_lines, systems))
    named: list[tuple[str, Lines]] = [("", lines) for lines in merged]
    test = PairedTest(named, {"": metric}, _prepare_references(references), test_type="bs")
    results: Any = [*test()[1].values()][1]
    # sacreBLEU counts strictly larger differences, and would find none between equal systems.
    p_values = [
        1.0 if lines == merged[0] else result.p_value
        for lines, result in zip(merged, results, strict=True)
    ]
    return [
        {"mean": float(result.mean), "ci": float(result.ci), "p_value": p_value}
        for result, p_value in zip(results, [None, *p_values[1:]], strict=True)
    ]


def _compute_score(
    name: str, metric: BLEU | CHRF, hypotheses: Lines, references: Sequence[Lines]
) -> Score:
    value = metric.corpus_score(_merge_lines(hypotheses), _prepare_references(references)).score
    return Score(name, value, str(metric.get_signature()))


def _prepare_references(references: Sequence[Lines]) -> Sequence[Lines]:
    """A blank line is a missing reference. As an empty one it would disable the brevity penalty."""
    rows = zip(*map(_merge_lines, references), strict=True)
    masked_rows = ([line or None for line in row] if any(row) else row for row in rows)
    return list(zip(*masked_rows, strict=True))


def _merge_lines(lines: Lines) -> list[str]:
    return list(map(merge_subwords, lines))


def _split_compounds(lines: Lines) -> list[str]:
    """Makes a token of a hyphen within a word, as in published WMT14 English-German scores."""
    return [_COMPOUND_HYPHEN.sub(r"\1 ##AT##-##AT## \2", line) for line in lines]
