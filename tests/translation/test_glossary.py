import gzip
import os
import re

import pytest

from srcmtm import Glossary, SrcmtmError, Translator
from srcmtm.text.lines import read_lines
from srcmtm.text.marks import Term, encode_with_terms
from tests.support.copying import CopySearch, replace_metadata
from tests.support.runs import run_cli

SOURCE = "The dog sees the cat."
NOUNS = {"dog": "Hund", "cat": "Katze", "king": "König", "horse": "Pferd", "aunt": "Tante"}


@pytest.fixture(scope="module")
def translator(drafter):
    return Translator.load(drafter)


def test_term_replaces_only_its_aligned_word(any_translator, corpus):
    correct = total = 0
    for noun, translation in NOUNS.items():
        sources = [line for line in read_lines(corpus / "large.en")[:300] if line.count(noun) == 1]
        sources = [line for line in sources if re.search(rf"\b{noun}\b", line)]
        baseline = any_translator.translate(sources)
        with_glossary = any_translator.translate(sources, glossary={noun: "Zorbel"})
        for before, after in zip(baseline, with_glossary, strict=True):
            assert after.count("Zorbel") == 1
            expected, count = re.subn(rf"\b{translation}\b", "Zorbel", before)
            correct, total = correct + (count == 1 and after == expected), total + (count == 1)
    assert correct >= 0.95 * total > 20


@pytest.mark.parametrize(
    ("source", "terms", "expected"),
    [
        (SOURCE, {"dog": "Hund"}, "Der Hund sieht die Katze."),
        (SOURCE, {"dog": "Katze", "cat": "Hund"}, "Der Katze sieht die Hund."),
        (SOURCE, {"the dog": "ein Köter", "dog": "x"}, "Ein Köter sieht die Katze."),
        (SOURCE.upper(), {"dog": "Köter"}, "DER KÖTER SIEHT DIE KATZE."),
        ("The <b>dog</b> sees the cat.", {"dog": "R&D"}, "Der <b>R&amp;D</b> sieht die Katze."),
        ("<td>Dog</td><td>dog!</td>", {"dog": "Köter"}, "<td>Köter</td><td>Köter!</td>"),
        ("<code>dog</code> {dog} dog.org", {"dog": "Köter"}, "<code>dog</code> {dog} dog.org"),
        ("C++", {"C++": "Cpp", "C": "x"}, "Cpp"),
    ],
)
def test_terms_respect_case_tags_and_protected_spans(translator, source, terms, expected):
    (detailed,) = translator.translate_detailed([source], glossary=terms, markup="html")
    assert translator.translate([source], glossary=terms, markup="html") == [expected]
    assert detailed.text == expected


def test_term_replaces_only_its_component_of_a_compound(translator):
    search = CopySearch(lambda _: "Der Gartenlehrer.")
    texts = translator.translate(
        ["The garden teacher."], search=search, glossary={"teacher": "Uhu"}
    )
    assert texts == ["Der Garten-Uhu."]


def test_mark_terms_encodes_terms_in_the_source(student, drafter):
    marked = encode_with_terms(student.tokenizer, SOURCE, [Term(4, 7, "Köter")])
    for output in ("Der Köter sieht die Katze.", "Der Hund sieht die Katze."):
        search = CopySearch(lambda _, output=output: output)
        texts = student.translate(
            [SOURCE], search=search, glossary={"dog": "Köter"}, mark_terms=True
        )
        assert texts == ["Der Köter sieht die Katze."]
        assert search.sources == [marked]
    student.translate([SOURCE], search=search, glossary={"dog": "Köter"})
    assert search.sources[-1] == student.tokenizer.encode_line(SOURCE)
    with pytest.raises(SrcmtmError, match="trained on marks"):
        Translator.load(drafter).translate([SOURCE], mark_terms=True)


def test_no_space_is_inserted_in_a_target_without_spaces(translator):
    japanese = replace_metadata(translator, target_language="ja")
    search = CopySearch(lambda _: "犬が見る")
    (text,) = japanese.translate(["Dogs see"], search=search, glossary={"dogs": "ワンコ"})
    assert re.fullmatch(r"ワンコ\S*る", text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog, hotdogs, a Dog's dogma.", ["dog", "Dog"]),
        ("Apple or apple", ["Apple", "apple"]),
        ("Hot Dog, hot dog, HOT DOG", ["Hot Dog", "hot dog", "HOT DOG"]),
        ("IT, it, It, USB stick, usb stick", ["IT", "USB stick"]),
        ("ice cream, ice creams, nice ice", ["ice cream", "ice", "ice"]),
        ("İ DOG", ["DOG"]),
        ("我的公园很大dog", ["公园", "dog"]),
        ("कमी कम", ["कम"]),
    ],
)
def test_matching_is_by_whole_words(text, expected):
    terms = "dog", "Apple", "ice", "ice cream", "公园", "कम", "Hot dog", "IT", "USB Stick"
    glossary = Glossary(dict.fromkeys(terms, "x"))
    assert [text[start:end] for start, end, _ in glossary.find_terms(text)] == expected


def test_load_accepts_gzip_bom_crlf_and_comments(tmp_path):
    text = "# terms\r\n dog \tKo\u0308ter\ta note\r\n\r\n\t\r\ndog\tKöter\r\nC#\tCis"
    (tmp_path / "terms.tsv.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    terms = Glossary.load(tmp_path / "terms.tsv.gz").find_terms("dog C#")
    assert [term.translation for term in terms] == ["Köter", "Cis"]


@pytest.mark.parametrize(
    "content",
    [
        '"couch"\t"Sofa"\n"dog"\t"Köter ""Bello"""\n5" disk\tDiskette\n',
        'English\tDeutsch\ncouch\tSofa\nPets\t\ndog\tKöter "Bello"\n',
        '1\tcouch\tSofa\n2\tdog\tKöter "Bello"\n',
        'T1\tcouch\tSofa\ta note\nT2\tdog\tKöter "Bello"\tanother\n',
        'fr\tde\ten\ncanapé\tSofa\tcouch\nchien\tKöter "Bello"\tdog\nchat\t\tEnglish\n',
        'My terms\t\n\t\ncouch\tSofa\ndog\tKöter "Bello"\n',
        '# By Anna, 2026\nTerm,Translation\ncouch,Sofa\ndog,"Köter ""Bello"""\n',
        'couch;Sofa;soft, red\r\ndog;"Köter ""Bello""";\r\n',
    ],
)
def test_load_reads_spreadsheets(tmp_path, content):
    (tmp_path / "terms").write_text(content, "utf-8")
    terms = Glossary.load(tmp_path / "terms", ("en", "de")).find_terms("1 English Term couch dog")
    assert [term.translation for term in terms] == ["Sofa", 'Köter "Bello"']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a\tb\ndog,Hund", "line 2 has no tab"),
        (b"dog\tHund\rcat\tKatze\r", "end in CR alone"),
        (b"dog\t\n", "line 1: a term or its translation is empty"),
        (b"dog\ta\ndog\tb", "line 2: 'dog' has the translation 'a' already"),
        ("dog\tKöter".encode("utf-16"), "save as UTF-8"),
        (b"\n", "has no terms"),
    ],
)
def test_invalid_file_is_rejected(translator, tmp_path, content, message):
    (tmp_path / "terms.tsv").write_bytes(content)
    with pytest.raises(SrcmtmError, match=message):
        translator.translate([], glossary=tmp_path / "terms.tsv")


@pytest.mark.parametrize(
    ("glossary", "message"),
    [
        ({"dog": 1}, "must be strings"),
        ([("dog", "Hund")], "must be a mapping"),
        ("none.tsv", "cannot read"),
    ],
)
def test_invalid_glossary_is_rejected(translator, glossary, message):
    with pytest.raises(SrcmtmError, match=message):
        translator.translate([SOURCE], glossary=glossary)


def test_model_languages_select_the_columns(translator, tmp_path):
    path = tmp_path / "terms.csv"
    path.write_text("en,fr,de\ndog,chien,Köter\n", "utf-8")
    assert translator.translate(["dog"], glossary=path) == ["Köter"]
    with pytest.raises(SrcmtmError, match="and not the model's"):
        translator.translate(["dog"], glossary=Glossary.load(path, ("en", "fr")))
    path.write_text("en,fr\ndog,chien\n", "utf-8")
    with pytest.raises(SrcmtmError, match="has no column in de"):
        translator.translate(["dog"], glossary=path)


def test_modified_glossary_is_reloaded(translator, tmp_path):
    terms, path = {}, tmp_path / "terms.tsv"
    for mtime, term in enumerate(["Köter", "Wauwau"], 1):
        terms["dog"] = term
        path.write_text(f"dog\t{term}", "utf-8")
        os.utime(path, (mtime, mtime))
        for glossary in (terms, path):
            assert translator.translate(["dog"], glossary=glossary) == [term]


def test_cli_applies_glossary_and_placeholder_flags(drafter, tmp_path):
    (tmp_path / "terms.tsv").write_text("dog\tKöter\n", "utf-8")
    flags = "--glossary", tmp_path / "terms.tsv", "--placeholder", "ACME"
    result = run_cli("translate", "--model", drafter, *flags, input=f"{SOURCE}\nACME\n".encode())
    assert result.stdout.decode() == "Der Köter sieht die Katze.\nACME\n"
