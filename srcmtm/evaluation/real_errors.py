"""Measures how well the reviewer detects the errors of a real translation.

Labels come from a diff against the reference, so a valid word that it lacks counts as an error.
"""

import re
from difflib import SequenceMatcher

import numpy as np
from sacrebleu import sentence_chrf

from srcmtm.evaluation.error_detection import compute_auc
from srcmtm.evaluation.scores import Lines
from srcmtm.translation.translator import Translator


def label_errors(words: Lines, reference: Lines) -> tuple[list[bool], list[bool]]:
    """Returns whether each word is wrong, and whether a word is missing at each of the gaps."""
    is_wrong, is_missing = [False] * len(words), [False] * (len(words) + 1)
    a, b = ([re.sub(r"\W", "", word).casefold() for word in side] for side in (words, reference))
    for opcode, start, end, _, _ in SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        is_wrong[start:end] = [opcode != "equal"] * (end - start)
        is_missing[start] |= opcode == "insert"
    return is_wrong, is_missing


def evaluate_real_errors(
    translator: Translator, sources: Lines, outputs: Lines, references: Lines
) -> dict[str, float | None]:
    """Returns the AUC for wrong and missing words, and the correlation of the score with chrF."""
    words: list[tuple[float, bool]] = []
    gaps: list[tuple[float, bool]] = []
    sentences = []
    reviews = translator.review(sources, outputs), translator.review(sources, references)
    for output, reference in zip(*reviews, strict=True):
        if not (output.words and reference.words):
            continue
        sides = ([word.word for word in review.words] for review in (output, reference))
        is_wrong, is_missing = label_errors(*sides)
        words += zip((word.keep for word in output.words), is_wrong, strict=True)
        probabilities = [*(word.missing_before for word in output.words), output.missing_at_end]
        rows = zip(probabilities, is_missing, strict=True)
        gaps += [(-probability, label) for probability, label in rows if probability is not None]
        chrf = sentence_chrf(output.translation, [reference.translation])
        sentences.append((output.score, chrf.score))
    columns = np.array(sentences).reshape(-1, 2).T
    has_variance = len(sentences) > 1 and columns.std(1).all()
    return {
        "wrong words": _compute_labelled_auc(words),
        "missing words": _compute_labelled_auc(gaps),
        "sentence score": float(np.corrcoef(columns)[0, 1]) if has_variance else None,
    }


def _compute_labelled_auc(rows: list[tuple[float, bool]]) -> float | None:
    scores, labels = np.array(rows).reshape(-1, 2).T
    return compute_auc(scores, labels > 0)
