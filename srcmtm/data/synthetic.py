"""A synthetic English-German corpus for the demo and the tests.

The sentences mean little, but the grammar is German's: articles and adjectives agree in gender,
number and case, verbs with their subjects; the finite verb comes second, or last in a subordinate
clause; participles, infinitives and separable prefixes go to the end.
"""

import random
from pathlib import Path
from typing import NamedTuple

from srcmtm.text.lines import encode_lines


class Noun(NamedTuple):
    english: str
    english_plural: str
    german: str
    german_plural: str
    gender: str


class Verb(NamedTuple):
    english: str
    english_singular: str
    english_participle: str
    infinitive: str
    singular: str
    participle: str
    case: str
    prefix: str = ""


def _parse_rows(text: str) -> list[list[str]]:
    return [row.split() for row in text.split(",")]


_ANIMATE_NOUNS = [
    Noun(*row)
    for row in _parse_rows(
        """man men Mann Männer m, woman women Frau Frauen f, child children Kind Kinder n,
        dog dogs Hund Hunde m, cat cats Katze Katzen f, horse horses Pferd Pferde n,
        teacher teachers Lehrer Lehrer m, sister sisters Schwester Schwestern f,
        girl girls Mädchen Mädchen n, doctor doctors Arzt Ärzte m, aunt aunts Tante Tanten f,
        sheep sheep Schaf Schafe n, bird birds Vogel Vögel m, mouse mice Maus Mäuse f,
        king kings König Könige m, daughter daughters Tochter Töchter f"""
    )
]
_LOCATION_NOUNS = [
    Noun(*row)
    for row in _parse_rows(
        """garden gardens Garten Gärten m, church churches Kirche Kirchen f,
        house houses Haus Häuser n, tree trees Baum Bäume m, school schools Schule Schulen f,
        castle castles Schloss Schlösser n, bridge bridges Brücke Brücken f"""
    )
]
_VERBS = [
    Verb(*row)
    for row in _parse_rows(
        """see sees seen sehen sieht gesehen acc, find finds found finden findet gefunden acc,
        hear hears heard hören hört gehört acc, paint paints painted malen malt gemalt acc,
        visit visits visited besuchen besucht besucht acc,
        feed feeds fed füttern füttert gefüttert acc,
        help helps helped helfen hilft geholfen dat, thank thanks thanked danken dankt gedankt dat,
        trust trusts trusted vertrauen vertraut vertraut dat,
        call calls called rufen ruft angerufen acc an,
        invite invites invited laden lädt eingeladen acc ein,
        wake wakes woken wecken weckt aufgeweckt acc auf"""
    )
]
_ADJECTIVES = _parse_rows(
    "old alt, young jung, small klein, big groß, quiet ruhig, friendly freundlich, pretty hübsch"
)
_PREPOSITIONS = _parse_rows("behind hinter, beside neben, under unter")
_ADVERBS = _parse_rows("today heute, sometimes manchmal, now jetzt, perhaps vielleicht")
_CONJUNCTIONS = _parse_rows("because weil, although obwohl, while während, if wenn")
_MODALS = _parse_rows("can kann können, must muss müssen, may darf dürfen")

# By case, then masculine, feminine, neuter and plural.
_DEFINITE = {"nom": "der die das die", "acc": "den die das die", "dat": "dem der dem den"}
_INDEFINITE = {"nom": "ein eine ein", "acc": "einen eine ein", "dat": "einem einer einem"}
_WEAK_ENDINGS = {"nom": "e e e en", "acc": "en e e en", "dat": "en en en en"}
_MIXED_ENDINGS = {"nom": "er e es", "acc": "en e es", "dat": "en en en"}


class NounPhrase(NamedTuple):
    english: str
    german: str
    plural: bool


class Clause(NamedTuple):
    english: str
    subject: str
    finite: str
    middle: str
    prefix: str  # Separated from the finite verb in a main clause.
    non_finite: str


def _generate_noun_phrase(rng: random.Random, nouns: list[Noun], case: str) -> NounPhrase:
    noun = rng.choice(nouns)
    # "the sheep" would be ambiguous in number.
    plural = rng.random() < 0.3 and noun.english != noun.english_plural
    definite = plural or rng.random() < 0.6
    column = 3 if plural else "mfn".index(noun.gender)
    english, german = [noun.english_plural if plural else noun.english], [noun.german]
    if plural:
        takes_n = case == "dat" and not noun.german_plural.endswith("n")
        german = [noun.german_plural + "n" * takes_n]
    if rng.random() < 0.4:
        adjective, stem = rng.choice(_ADJECTIVES)
        english.insert(0, adjective)
        endings = _WEAK_ENDINGS if definite else _MIXED_ENDINGS
        german.insert(0, stem + endings[case].split()[column])
    english.insert(0, "the" if definite else "an" if english[0][0] in "aeiou" else "a")
    german.insert(0, (_DEFINITE if definite else _INDEFINITE)[case].split()[column])
    return NounPhrase(" ".join(english), " ".join(german), plural)


def _generate_clause(rng: random.Random) -> Clause:
    verb = rng.choice(_VERBS)
    subject = _generate_noun_phrase(rng, _ANIMATE_NOUNS, "nom")
    patient = _generate_noun_phrase(rng, _ANIMATE_NOUNS, verb.case)
    rest, middle = patient.english, patient.german
    if rng.random() < 0.25:
        english, german = rng.choice(_PREPOSITIONS)
        location = _generate_noun_phrase(rng, _LOCATION_NOUNS, "dat")
        rest += f" {english} {location.english}"
        middle += f" {german} {location.german}"
    plural, form, prefix, non_finite = subject.plural, rng.random(), "", ""
    if form < 0.5:
        verbs = verb.english if plural else verb.english_singular
        finite, prefix = verb.infinitive if plural else verb.singular, verb.prefix
    elif form < 0.75:
        verbs = f"{'have' if plural else 'has'} {verb.english_participle}"
        finite, non_finite = "haben" if plural else "hat", verb.participle
    else:
        modal, *forms = rng.choice(_MODALS)
        verbs = f"{modal} {verb.english}"
        finite, non_finite = forms[plural], verb.prefix + verb.infinitive
    english = f"{subject.english} {verbs} {rest}"
    return Clause(english, subject.german, finite, middle, prefix, non_finite)


def _format_sentence(words: str) -> str:
    text = " ".join(words.split()).replace(" ,", ",")
    return f"{text[0].upper()}{text[1:]}."


def _generate_pair(rng: random.Random) -> tuple[str, str]:
    main = _generate_clause(rng)
    english, opening = main.english, f"{main.subject} {main.finite}"
    if rng.random() < 0.3:
        adverb, translation = rng.choice(_ADVERBS)
        english, opening = f"{adverb} {english}", f"{translation} {main.finite} {main.subject}"
    german = f"{opening} {main.middle} {main.prefix} {main.non_finite}"
    if rng.random() < 0.3:
        (conjunction, translation), clause = rng.choice(_CONJUNCTIONS), _generate_clause(rng)
        english += f" {conjunction} {clause.english}"
        verbs = f"{clause.non_finite} {clause.prefix}{clause.finite}"
        german += f" , {translation} {clause.subject} {clause.middle} {verbs}"
    return _format_sentence(english), _format_sentence(german)


def write_corpus(output_directory: Path, sizes: dict[str, int], seed: int = 0) -> None:
    """Writes NAME.en and NAME.de for each name in `sizes`. No sentence occurs twice."""
    rng, seen = random.Random(seed), set()
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, size in sizes.items():
        pairs: list[tuple[str, str]] = []
        while len(pairs) < size:
            pair = _generate_pair(rng)
            if pair[0] not in seen:
                seen.add(pair[0])
                pairs.append(pair)
        for language, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            (output_directory / f"{name}.{language}").write_bytes(encode_lines(lines))
