"""Augments training pairs with variants that resemble the text that users translate."""

import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from srcmtm.alignment.aligner import Aligner
from srcmtm.alignment.links import Link
from srcmtm.building.words import UNSPACED, WORD, create_bitext, tokenize_lines
from srcmtm.data.corpus import ParallelLines
from srcmtm.text.marks import Term, mark_terms

PROBABILITIES = {
    "title_case": 0.06,
    "upper_case": 0.02,
    "lower_case": 0.01,
    "no_period": 0.02,
    "emoji": 0.01,
    "single_word": 0.03,
    "number": 0.04,
    "placeholder": 0.01,
    "terms": 0.08,
}
"""The probability that a pair gets a variant of each kind, in addition to the original."""

_LENGTH_FACTORS = {"title_case": 1.8, "upper_case": 3.3, "terms": 1.4}
"""In subwords. No variant may exceed the corpus's lengths, which set the model's trained length."""
_PERIODS = ".。।۔"
_EMOJI = (*range(0x1F300, 0x1F650), *range(0x1F680, 0x1F6C6), *range(0x2600, 0x2700))
_PLACEHOLDERS = ("{0}", "{1}", "{}", "{name}", "{count}", "%s", "%d", "%1", "%1$s", "$name")
_NUMBER_FORMATS = ("#", "##", "##", "##", "###", "####", "#####", "#.#", "#.##", "##:##", "##%")
_MAX_PHRASE_WORDS = 4
_FIRST_LETTER = re.compile(r"(?<!\S)\w")

type Pair = tuple[str, str]


class PhrasePair(NamedTuple):
    """Character spans of a source and of its target that translate each other."""

    source: tuple[int, int]
    target: tuple[int, int]


class VariantGenerator:
    def __init__(self, sample: ParallelLines, seed: int, threads: int) -> None:
        """`sample` trains the aligner and provides the word frequencies."""
        self._rng = random.Random(seed)
        self._aligner = Aligner.train_on_bitext(create_bitext(*sample), "joint", threads)
        self._max_length = sorted(map(len, sample[0]))[len(sample[0]) * 999 // 1000]
        self._frequencies = Counter(" ".join(tokenize_lines(sample[0])).split())
        words = dict.fromkeys(" ".join(tokenize_lines(sample[1])).split())
        self._target_words = [word for word in words if word[0].isalpha()] or ["x"]
        self._pair_transforms: dict[str, Callable[[str, str], Pair]] = {
            "title_case": self._to_title_case,
            "upper_case": lambda source, target: (source.upper(), target),
            "lower_case": lambda source, target: (source.lower(), target),
            "no_period": _strip_period,
            "emoji": self._add_emoji,
        }
        self._phrase_transforms: dict[str, Callable[[str, str, list[PhrasePair]], Pair]] = {
            "single_word": _extract_phrase,
            "number": self._insert_number,
            "placeholder": self._insert_placeholder,
            "terms": self._insert_terms,
        }

    def generate_pairs(self, sources: Sequence[str], targets: Sequence[str]) -> list[Pair]:
        weights = [*PROBABILITIES.values(), 1 - sum(PROBABILITIES.values())]
        kinds = self._rng.choices([*PROBABILITIES, ""], weights, k=len(sources))
        variants, unaligned = [], []
        for kind, source, target in zip(kinds, sources, targets, strict=True):
            if len(source) * _LENGTH_FACTORS.get(kind, 1) > self._max_length:
                continue
            if kind in self._pair_transforms:
                if (variant := self._pair_transforms[kind](source, target))[0] != source:
                    variants.append(variant)
            elif kind:
                unaligned.append((kind, source, target))
        if not unaligned:
            return variants
        _, *sides = zip(*unaligned, strict=True)
        alignments = self._aligner.align(*map(tokenize_lines, sides))
        for (kind, source, target), alignment in zip(unaligned, alignments, strict=True):
            if phrases := self._sample_phrases(source, target, alignment.links):
                variants.append(self._phrase_transforms[kind](source, target, phrases))
        return variants

    def _sample_phrases(self, source: str, target: str, links: Sequence[Link]) -> list[PhrasePair]:
        """Returns up to two disjoint phrases. Rare words are preferred, as in a glossary."""
        source_words, target_words = list(WORD.finditer(source)), list(WORD.finditer(target))
        if not (starts := sorted({i for i, _ in links if source_words[i][0][0].isalnum()})):
            return []
        weights = [(self._frequencies[source_words[i][0]] + 1) ** -0.5 for i in starts]
        phrases: list[PhrasePair] = []
        for start in self._rng.choices(starts, weights, k=2):
            is_character = bool(UNSPACED.match(source_words[start][0]))
            end = start + (is_character or self._rng.random() < 0.1)
            first, last, target_first, target_last = _find_consistent_box(links, start, end)
            if max(last - first, target_last - target_first) >= _MAX_PHRASE_WORDS:
                continue
            ends = source_words[first], source_words[last]
            target_ends = target_words[target_first], target_words[target_last]
            phrase = PhrasePair(*((a.start(), b.end()) for a, b in (ends, target_ends)))
            is_alphanumeric = all(word[0][0].isalnum() for word in (*ends, *target_ends))
            if is_alphanumeric and not any(_has_overlap(phrase, other) for other in phrases):
                phrases.append(phrase)
        return phrases

    def _to_title_case(self, source: str, target: str) -> Pair:
        if self._rng.random() < 0.3:
            source, target = _strip_period(source, target)
        return _FIRST_LETTER.sub(lambda letter: letter[0].upper(), source), target

    def _add_emoji(self, source: str, target: str) -> Pair:
        emoji = chr(self._rng.choice(_EMOJI))
        if self._rng.random() < 0.3:
            return f"{emoji} {source}", f"{emoji} {target}"
        return f"{source} {emoji}", f"{target} {emoji}"

    def _insert_number(self, source: str, target: str, phrases: list[PhrasePair]) -> Pair:
        """Replaces a phrase, as a placeholder's substitute does, or precedes it as a count."""
        template = self._rng.choice(_NUMBER_FORMATS)
        digits = re.sub("#", lambda _: str(self._rng.randrange(10)), template)
        digits = re.sub(r"^0(?=\d)", "1", digits)
        (start, _), (target_start, _) = phrases[0]
        if source[start].isdigit() or not (start and target_start) or self._rng.random() < 0.5:
            return _replace_phrase(source, target, phrases[0], digits)
        empty_phrase = PhrasePair((start, start), (target_start, target_start))
        return _replace_phrase(source, target, empty_phrase, f"{digits} ")

    def _insert_placeholder(self, source: str, target: str, phrases: list[PhrasePair]) -> Pair:
        return _replace_phrase(source, target, phrases[0], self._rng.choice(_PLACEHOLDERS))

    def _insert_terms(self, source: str, target: str, phrases: list[PhrasePair]) -> Pair:
        """Half of the terms get a random translation, or the model could ignore the marks."""
        terms, phrases = [], phrases[: self._rng.choice((1, 1, 2))]
        for span, (start, end) in sorted(phrases, key=lambda phrase: -phrase.target[0]):
            translation = target[start:end]
            if self._rng.random() < 0.5:
                translation = self._sample_term(capitalize=translation[0].isupper())
            terms.append(Term(*span, translation))
            target = target[:start] + translation + target[end:]
        return mark_terms(source, terms), target

    def _sample_term(self, capitalize: bool) -> str:
        first, second = self._rng.choices(self._target_words, k=2)
        if UNSPACED.match(first):
            return first + second
        (term,) = self._rng.choices((first, first + second.lower(), f"{first} {second}"), (8, 1, 1))
        return term[0].upper() + term[1:] if capitalize else term


def _find_consistent_box(links: Sequence[Link], first: int, last: int) -> tuple[int, int, int, int]:
    """Returns the source and target index ranges of the smallest box that no link crosses."""
    box, inside = (first, last, -1, -1), list[Link]()
    while True:
        incident = [(i, j) for i, j in links if box[0] <= i <= box[1] or box[2] <= j <= box[3]]
        if incident == inside:
            return box
        inside = incident
        sources, targets = zip(*inside, strict=True)
        box = min(sources), max(sources), min(targets), max(targets)


def _has_overlap(first: PhrasePair, second: PhrasePair) -> bool:
    return any(a[0] < b[1] and b[0] < a[1] for a, b in zip(first, second, strict=True))


def _strip_period(source: str, target: str) -> Pair:
    if source[-1] not in _PERIODS:
        return source, target
    return source.rstrip(_PERIODS + " ") or source, target.rstrip(_PERIODS + " ") or target


def _extract_phrase(source: str, target: str, phrases: list[PhrasePair]) -> Pair:
    return source[slice(*phrases[0].source)], target[slice(*phrases[0].target)]


def _replace_phrase(source: str, target: str, phrase: PhrasePair, text: str) -> Pair:
    (start, end), (target_start, target_end) = phrase
    return source[:start] + text + source[end:], target[:target_start] + text + target[target_end:]
