"""Measures how well a model detects errors that were injected into reference translations."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch

from srcmtm.model.packing import Packed
from srcmtm.runtime.batching import iter_batches
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.translation.translator import Translator
from srcmtm_kernels.offsets import compute_offsets

_ERROR_KINDS = ("replaced", "repeated", "swapped")


class CorruptedReference(NamedTuple):
    kind: str
    source: str
    words: list[str]
    is_error: list[bool]


def inject_errors(
    sources: Sequence[str], references: Sequence[str]
) -> Iterator[CorruptedReference]:
    """Injects one error per reference, cycling through the kinds."""
    rng, all_words = random.Random(0), [word for line in references for word in line.split()]
    for line_index, (source, reference) in enumerate(zip(sources, references, strict=True)):
        words, kind = reference.split(), _ERROR_KINDS[line_index % len(_ERROR_KINDS)]
        if len(words) < 3:
            continue
        index = rng.randrange(len(words) - 2)  # The last word's period would reveal the error.
        errors = {index}
        if kind == "replaced":
            words[index] = rng.choice(all_words).rstrip(".") or words[index]
        elif kind == "repeated":
            words.insert(index, words[index])
            errors = {index + 1}
        else:
            words[index : index + 2] = words[index + 1], words[index]
            errors = {index, index + 1}
        if words != reference.split():
            yield CorruptedReference(kind, source, words, [i in errors for i in range(len(words))])


def compute_auc(scores: np.ndarray, is_error: np.ndarray) -> float | None:
    """Returns the probability that an error scores below a correct item. A tie counts as half."""
    correct = np.sort(scores[~is_error])
    if not (len(correct) and is_error.any()):
        return None
    ranks = [np.searchsorted(correct, scores[is_error], side).mean() for side in ("left", "right")]
    return float(1 - sum(ranks) / 2 / len(correct))


def evaluate_injected_errors(
    translator: Translator, sources: Sequence[str], references: Sequence[str]
) -> dict[str, dict[str, float | None]]:
    """Returns the AUC by error kind, for Mask-Predict's probabilities and for the reviewer."""
    tokenizer, max_length = translator.tokenizer, translator.saved.config.max_length
    cases = [
        case
        for case in inject_errors(sources, references)
        if max(map(len, tokenizer.encode([case.source, " ".join(case.words)]))) <= max_length
        and all(tokenizer.encode(case.words))
    ]
    scores = {}
    if translator.metadata.decoding == "mask-predict":
        scores["decoder"] = np.array(_score_masked_words(translator, cases))
    if translator.has_reviewer:
        scores["reviewer"] = np.array(_score_reviewed_words(translator, cases))
    is_error = np.array([flag for case in cases for flag in case.is_error], bool)
    kinds = np.array([case.kind for case in cases for _ in case.words], str)
    masks = {kind: kinds == kind for kind in _ERROR_KINDS} | {"all": np.ones_like(is_error)}
    return {
        scorer: {kind: compute_auc(values[mask], is_error[mask]) for kind, mask in masks.items()}
        for scorer, values in scores.items()
    }


def _score_reviewed_words(translator: Translator, cases: list[CorruptedReference]) -> list[float]:
    targets = [" ".join(case.words) for case in cases]
    reviews = translator.review([case.source for case in cases], targets)
    return [
        min(word.keep for word in review.words if start <= word.start < end)
        for case, review in zip(cases, reviews, strict=True)
        for start, end in pairwise(compute_offsets([len(word) + 1 for word in case.words]).tolist())
    ]


def _score_masked_words(translator: Translator, cases: list[CorruptedReference]) -> list[float]:
    """Masks each word in turn, and returns the minimum log-probability of its tokens."""
    runtime, tokenizer = translator.runtime, translator.tokenizer
    embeddings, mask_id = torch.from_numpy(runtime.get_token_embeddings()), tokenizer.mask_id
    scores: list[float] = []
    for batch in iter_batches(cases, lambda case: 1.5 * len(case.words) ** 2, runtime):
        sentences = [tokenizer.encode(case.words) for case in batch]
        inputs = [
            [mask_id if i == masked else token for i, word in enumerate(words) for token in word]
            for words in sentences
            for masked in range(len(words))
        ]
        targets = Packed.from_sequences(list(chain.from_iterable(sentences)))
        source = runtime.encode(tokenizer.encode([case.source for case in batch]))
        source_indices = [index for index, words in enumerate(sentences) for _ in words]
        hidden = force_decode(runtime, source, inputs, source_indices, hidden=True).hidden
        is_masked = Packed.from_sequences(inputs).tokens == mask_id
        logits = torch.from_numpy(hidden[is_masked]) @ embeddings.T
        log_probs = logits.log_softmax(1).numpy()[np.arange(len(logits)), targets.tokens]
        scores += np.minimum.reduceat(log_probs, compute_offsets(targets.lengths)[:-1]).tolist()
    return scores
