"""Translating with a memory's matches, and with the drafts of requests."""

import pytest

from srcmtm import Request, SrcmtmError, TokenHypothesis, Translator
from srcmtm.search.beam_search import BeamSearch
from tests.support.pretrained import LANGUAGES

SOURCE, TARGET = (
    "A child sees the bird behind a castle.",
    "Ein Kind sieht den Vogel hinter einem Schloss.",
)
NEW_SOURCE = "A child sees the dog behind a castle."


@pytest.fixture(scope="module", params=["teacher", "drafter"])
def translator(request):
    return Translator.load(request.getfixturevalue(request.param))


def translate_line(translator, line, memory=None, **options):
    (result,) = translator.translate_detailed([line], memory=memory, **options)
    assert translator.translate([line], memory=memory, **options) == [result.text]
    return result


def test_exact_match_is_returned_unchanged(translator):
    result = translate_line(translator, f"{SOURCE}\n", {SOURCE: "Ünïcode\xa0» 1 <b>"})
    assert (result.text, result.origin, result.similarity) == ("Ünïcode\xa0» 1 <b>\n", "memory", 1)


def test_distant_match_is_ignored(translator):
    line = "Perhaps the horses have thanked the doctor."
    result = translate_line(translator, line, {SOURCE: TARGET})
    assert result == translate_line(translator, line)
    assert (result.origin, result.similarity) == ("model", None)


def test_changed_word_is_rewritten_and_approved_wording_stays(translator):
    result = translate_line(translator, NEW_SOURCE, {SOURCE: TARGET.replace(".", "!")})
    assert (result.text, result.origin) == (
        "Ein Kind sieht den Hund hinter einem Schloss!",
        "draft",
    )
    assert 0.8 < result.similarity < 0.9


@pytest.mark.parametrize("draft_source", [SOURCE, None])
def test_request_supplies_a_draft(translator, draft_source):
    result = translate_line(
        translator, Request(NEW_SOURCE, draft=TARGET, draft_source=draft_source)
    )
    assert (result.text, result.origin) == (TARGET.replace("Vogel", "Hund"), "draft")
    assert (result.similarity is None) == (draft_source is None)


@pytest.mark.parametrize(
    ("source", "target", "line", "expected"),
    [
        ('A dog sees "%s".', "»%s« erblickt er.", 'A dog sees "{0}".', "»{0}« erblickt er."),
        ("He sees 1.5 cats.", "1,5 Miezen.", "He sees 2.75 cats.", "2,75 Miezen."),
        ("He sees {a} and {b}.", "{b} und {a}.", "He sees {c} and {b}.", "{b} und {c}."),
        ("A dog sees it: %s", "Wauwau: %s", "A dog sees it", "Wauwau"),
        ('He sees 3 cats: "%s"', "3 Miezen : »%s«", 'He sees 4 cats: "%s"', "4 Miezen : »%s«"),
    ],
)
def test_placeholders_and_numbers_are_replaced(any_translator, source, target, line, expected):
    result = translate_line(any_translator, line, {source: target})
    assert (result.text, result.origin) == (expected, "draft")


@pytest.mark.parametrize("stale", ["17", "{name}", "https://example.com/a", "<b>7</b>"])
@pytest.mark.parametrize("is_in_source", [True, False])
def test_stale_item_never_survives(translator, stale, is_in_source):
    draft_source = SOURCE.replace("the bird", f"the bird {stale}") if is_in_source else None
    draft = TARGET.replace("Vogel", f"Vogel {stale}")
    result = translate_line(translator, Request(SOURCE, draft=draft, draft_source=draft_source))
    assert result.text == TARGET


def test_placeholder_that_the_match_moves_into_its_sentence_never_survives(translator):
    result = translate_line(translator, "A dog sees it: %d", {"A dog sees it: %s": "Er %s sieht"})
    assert result == translate_line(translator, "A dog sees it: %d")


def test_placeholders_get_the_quotation_marks_of_the_memory(translator):
    line = 'The aunt calls "{0}": "{1}"'
    expected = translate_line(translator, line).text.replace('"{', "„{").replace('}"', "}“")
    assert translate_line(translator, line, {'Open "%s"': "„%s“ öffnen"}).text == expected
    assert expected.count("„") == 2


def test_tags_and_glossary_terms_are_restored(translator):
    line = NEW_SOURCE.replace("castle", "<i>castle</i>")
    memory = {SOURCE.replace("child", "<b>child</b>"): TARGET.replace("Kind", "<b>Kind</b>")}
    result = translate_line(translator, line, memory, glossary={"dog": "Dackel"})
    assert result.text == "Ein Kind sieht den Dackel hinter einem <i>Schloss</i>."
    assert result.origin == "draft"


def test_each_sentence_has_its_own_match(any_translator):
    memory = {SOURCE: "Eins & zwei.", "A sheep finds it. The aunt calls.": "Drei. Vier."}
    result = translate_line(any_translator, f"{SOURCE} The aunt calls.", memory, markup="html")
    assert result.text.startswith("Eins &amp; zwei. ")
    result = translate_line(any_translator, "The aunt calls. A sheep finds it.", memory)
    assert (result.text, result.origin) == ("Vier. Drei.", "memory")


@pytest.mark.parametrize("family", ["nllb", "t5"])
def test_pretrained_model_keeps_characters_that_it_cannot_spell(family, get_original):
    translator = Translator.load(get_original(family).directory, **LANGUAGES)
    memory = {"A dog sees 3 cats.": "Ein Hund sieht 3 Œuvres."}
    assert translator.translate(["A dog sees 4 cats."], memory=memory) == [
        "Ein Hund sieht 4 Œuvres."
    ]


@pytest.mark.parametrize("is_discarded", [False, True])
def test_rewritten_word_gets_the_spelling_of_the_draft(get_original, monkeypatch, is_discarded):
    translator = Translator.load(get_original("t5").directory, **LANGUAGES)
    hypothesis = TokenHypothesis(translator.tokenizer.encode_targets(["Ein Hund sieht uvres."])[0])
    revised = TokenHypothesis([]) if is_discarded else hypothesis
    monkeypatch.setattr("srcmtm.translation.drafts.revise_drafts", lambda *_: [revised])
    monkeypatch.setattr(BeamSearch, "search", lambda *_: [[hypothesis]])
    result = translate_line(
        translator, "A dog sees cats.", {"A man sees cats.": "Er sieht Œuvres."}
    )
    assert result.text == "Ein Hund sieht Œuvres."


def test_invalid_draft_is_an_error(translator):
    with pytest.raises(SrcmtmError, match="draft and draft_source must be strings"):
        translator.translate([Request(SOURCE, draft=3)])
