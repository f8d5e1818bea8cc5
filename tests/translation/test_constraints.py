"""Partial translations and required terms."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import Request, SrcmtmError, Translator
from srcmtm.text.lines import read_lines, read_parallel

SOURCE = "The dog sees the cat."
phrases = st.sampled_from(
    ["Hund", "die Katze", "Xylophon", "猫", "C++", "23", "a b c", "é!", "<mask>"]
)


@pytest.fixture(scope="module", params=["trained", "drafter"])
def translator(request):
    return Translator.load(request.getfixturevalue(request.param), precision="fp32")


def has_word(text, term):
    return bool(re.search(rf"(?<!\w){re.escape(term)}(?!\w)", text))


def matches_partial(text, partial):
    patterns = ("(.*)" if phrase is None else re.escape(phrase) for phrase in partial)
    return bool(re.fullmatch(" ?".join(patterns), text))


@given(partial=st.lists(st.none() | phrases, min_size=1, max_size=5), nbest=st.sampled_from([1, 3]))
def test_partial_translation_is_kept_exactly(translator, partial, nbest):
    (result,) = translator.translate_detailed([Request(SOURCE, partial)], nbest=nbest)
    for hypothesis in result.hypotheses:
        assert matches_partial(hypothesis.text, partial)
        assert all(has_word(hypothesis.text, phrase) for phrase in partial if phrase)


def test_gaps_are_filled_to_the_correct_length(translator, corpus):
    sources, references = read_parallel(corpus / "test.en", corpus / "test.de")
    partials = [
        [w[0], None, w[len(w) // 2], None, "."] for w in (line[:-1].split() for line in references)
    ]
    unconstrained = translator.translate(sources)
    constrained = translator.translate(map(Request, sources, partials, strict=True))
    correct = [
        sum(map(str.__eq__, lines, references, strict=True))
        for lines in (unconstrained, constrained)
    ]
    assert correct[1] >= correct[0] - 2 > 5
    assert all(map(matches_partial, constrained, partials, strict=True))


@given(
    terms=st.lists(phrases, max_size=3), sentences=st.integers(1, 3), nbest=st.sampled_from([1, 3])
)
def test_every_term_appears(translator, terms, sentences, nbest):
    request = Request(" ".join([SOURCE] * sentences), terms=terms)
    (result,) = translator.translate_detailed([request], nbest=nbest)
    assert result.hypotheses
    assert all(
        has_word(hypothesis.text, term) for hypothesis in result.hypotheses for term in terms
    )


def test_satisfied_term_does_not_change_the_translation(translator):
    unconstrained, constrained = translator.translate([SOURCE, Request(SOURCE, terms=["Katze"])])
    assert unconstrained == constrained == "Der Hund sieht die Katze."


def test_terms_and_placeholders_fill_the_gaps_of_a_partial(translator):
    request = Request("The dog sees {0} and {1}.", ["Ein {1}", None, "!"], ["Xylophon"])
    (text,) = translator.translate([request])
    assert matches_partial(text, request.partial)
    assert [text.count(phrase) for phrase in ("{0}", "{1}", "Xylophon")] == [1, 1, 1]
    assert not re.search(r"\d\d", text)


def test_constraint_never_makes_a_short_candidate_win(translator, corpus):
    sources = read_parallel(corpus / "test.en", corpus / "test.de")[0][:12]
    lengths = [len(text.split()) for text in translator.translate(sources)]
    for constraint in ({"terms": ["Ruhemöbel"]}, {"partial": [None, "Ruhemöbel", None]}):
        texts = translator.translate([Request(source, **constraint) for source in sources])
        assert all(has_word(text, "Ruhemöbel") for text in texts)
        assert all(len(text.split()) >= n - 2 for text, n in zip(texts, lengths, strict=True))


@pytest.mark.parametrize("term", ["Ruhemöbel", "das Xylophon"])
def test_draft_review_drops_no_clause_after_an_unknown_term(drafter, corpus, term):
    translator, sources = Translator.load(drafter), read_lines(corpus / "large.en")[:200]
    texts = translator.translate([Request(source, terms=[term]) for source in sources])
    for text, unconstrained in zip(texts, translator.translate(sources), strict=True):
        assert has_word(text, term)
        assert len(text.split()) >= len(unconstrained.split()) - 2, text


def test_long_term_is_complete_in_history_and_has_confidence_1(translator):
    (result,) = translator.translate_detailed([Request(SOURCE, terms=["Ruhemöbel"])], history=True)
    words = {word.word: word.confidence for word in result.hypotheses[0].words}
    pieces = map(translator.tokenizer.get_piece, translator.tokenizer.encode_line("Ruhemöbel"))
    assert " ".join(pieces) in " ".join(result.history[0][-1].pieces)
    assert words.get("Ruhemöbel", 1) == 1 > min(words.values())
    assert has_word(result.text, "Ruhemöbel")


def test_partial_takes_precedence_over_the_glossary(translator):
    glossary, whole = {"dog": "Köter"}, "Ein Hund sieht sie."
    assert translator.translate([Request(SOURCE, [whole])], glossary=glossary) == [whole]
    (text,) = translator.translate([Request(SOURCE, [None, "die Katze."])], glossary=glossary)
    assert text == "Der Köter sieht die Katze."


def test_partial_is_joined_without_spaces_in_japanese(translator):
    metadata = replace(translator.metadata, target_language="ja")
    japanese = Translator(replace(translator.saved, metadata=metadata), torch.device("cpu"))
    (result,) = japanese.translate_detailed([Request(SOURCE, ["猫が", "好き"])])
    assert (
        [word.word for word in result.hypotheses[0].words] == list(result.text) == list("猫が好き")
    )


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        (Request(SOURCE, terms="Hund"), "terms must be a list"),
        (Request(SOURCE, ["a", 3]), "partial must be a list"),
        (Request(SOURCE, terms=["Ω" * 99]), "max_length is 48"),
        (Request(SOURCE * 30, ["a", None]), "at most 48 tokens"),
        (Request(SOURCE, ["Hund"], ["Katze"]), "no gap for 'Katze'"),
        (Request("The {0}.", ["Hund"]), "no gap for '{0}'"),
        (Request("", terms=["Hund"]), "no text"),
        (Request(SOURCE, terms=["\0"]), "not UTF-8"),
    ],
)
def test_invalid_request_does_not_affect_the_others(translator, invalid, message):
    failed, valid = translator.translate_detailed([replace(invalid, id=7), SOURCE])
    assert (failed.id, failed.text, valid.error) == (7, "", None)
    assert message in failed.error
    with pytest.raises(SrcmtmError, match="line 2"):
        translator.translate([SOURCE, invalid])


def test_autoregressive_model_rejects_constraints(teacher):
    with pytest.raises(SrcmtmError, match="autoregressive"):
        Translator.load(teacher).translate([Request(SOURCE, terms=["Hund"])])
