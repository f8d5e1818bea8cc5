"""A translation is repaired where that is safe. Otherwise the segment keeps its source."""

import pickle

import pytest

from srcmtm import SrcmtmError
from srcmtm.markup import restoration
from srcmtm.markup.verification import VerificationError
from tests.support.copying import CopySearch, replace_metadata


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("A dog runs.", "Ein %s Hund {0} <b>läuft</b>.", "Ein Hund läuft."),
        ("A dog runs.", "Ein [Hund] läuft\\n.", "Ein Hund läuft."),
        ("The dog sees the cat.", "Der Hund sieht 1999 die Katze.", "Der Hund sieht die Katze."),
        ("A dog sees {a}.", "Ein Hund sieht {23}.", "Ein Hund sieht {a}."),
        ("The dog sees <3 cats.", "Der Hund sieht Katzen.", "Der Hund sieht <3 Katzen."),
        ("The dog sees 5kg.", "Der Hund sieht kg.", "Der Hund sieht 5 kg."),
        ("It is five percent.", "Es sind 5 % & mehr.", "Es sind 5 % & mehr."),
    ],
)
def test_output_is_repaired(student, source, output, expected):
    search = CopySearch(lambda _: output)
    assert student.translate([source], search=search) == [expected]
    assert student.translate_detailed([source], search=search)[0].text == expected


def test_symbol_and_word_do_not_form_a_tag(student):
    (text,) = student.translate(
        ["The dog <«sees» it"], search=CopySearch(lambda _: "Hund sieht es")
    )
    assert "< " in text


@pytest.mark.parametrize(
    ("output", "check"), [("Ein \\helfen.", "syntax"), ("Ein a_b.", "syntax"), ("%s", "words")]
)
def test_failed_segment_keeps_its_source(student, output, check):
    search = CopySearch(lambda text: output if "dog" in text else "Eine Katze.")
    lines = ["A cat.", "A cat. A <b>dog</b>."]
    first, error = student.try_translate(lines, search=search)
    error = pickle.loads(pickle.dumps(error))
    assert (first, error.text) == ("Eine Katze.", "Eine Katze. A <b>dog</b>.")
    assert [failure[:2] for failure in error.failures] == [(check, "A <b>dog</b>.")]
    detailed = student.translate_detailed(lines, search=search)[1]
    assert (detailed.text, detailed.error) == (error.text, str(error))
    with pytest.raises(SrcmtmError, match=r"line 2: .* stays untranslated"):
        student.translate(lines, search=search)


def test_plain_line_is_verified_only_with_protection(student):
    search = CopySearch(lambda _: "Ein a_b {0}.")
    assert isinstance(student.try_translate(["A dog."], search=search)[0], VerificationError)
    assert student.translate(["A dog."], search=search, protect=False) == ["Ein a_b {0}."]


@pytest.mark.parametrize(
    ("repair", "source", "check"),
    [("restore_anchors", "A 😀 dog.", "tokens"), ("restore_order", "From %s to %d.", "tags")],
)
def test_faulty_restoration_is_detected(student, monkeypatch, repair, source, check):
    monkeypatch.setattr(restoration, repair, lambda _: None)
    search = CopySearch(lambda text: " ".join(reversed(text.split())))
    (error,) = student.try_translate([source], search=search)
    assert (error.text, [failure.check for failure in error.failures]) == (source, [check])


@pytest.mark.parametrize("markup", ["auto", "html"])
@pytest.mark.parametrize(
    "rest", ['<a href="a.html>A cat</a> runs.', "<!-- A cat", '<a href="a>A cat</a> <a href="b">']
)
def test_unparseable_markup_is_copied_and_reported(student, rest, markup):
    (error,) = student.try_translate(
        [f"A dog. {rest}"], search=CopySearch(str.upper), markup=markup
    )
    assert error.text == f"A DOG. {rest}"
    assert [failure[:2] for failure in error.failures] == [("parsing", rest)]


@pytest.mark.parametrize(
    ("languages", "number", "expected"),
    [
        ("en de", "1,500", "1.500"),
        ("en de", "$1,234,567.50", "$1.234.567,50"),
        ("en de", "1.500", "1,500"),
        ("en de", "1,00,000", "100.000"),
        ("en fr", "1,500", "1\u202f500"),
        ("en hi", "1,500,000", "15,00,000"),
        ("de en", "1.500,25", "1,500.25"),
        ("fr en", "1 500,5", "1,500.5"),
        *(("en de", text, text) for text in ["1500", "3.11", "1,2,3", "`1,500`", "version 1.500"]),
        *(("de en", text, text) for text in ["192.168.100.200", "1.200.3", "v1.500", "12:30.500"]),
    ],
)
def test_grouped_number_has_the_target_format(student, languages, number, expected):
    source, target = languages.split()
    translator = replace_metadata(student, source_language=source, target_language=target)
    lines = [f"A man has {number} dogs.", f"<td>{number}</td>"]
    expected_lines = [line.replace(number, expected) for line in lines]
    assert translator.translate(lines, search=CopySearch()) == expected_lines
