"""PO and XLIFF as a corpus, and TBX as a glossary."""

import gzip

import pytest

from srcmtm import SrcmtmError
from srcmtm.data.bilingual import read_bilingual
from srcmtm.data.corpus import Corpus, CorpusFiles
from srcmtm.translation.glossary import Glossary, GlossaryCache

PO = r"""#, fuzzy
msgid ""
msgstr "Language: de_AT\nContent-Type: text/plain; charset=ISO-8859-1\n"

#, c-format, fuzzy
#| msgid "Old"
msgctxt "menu"
msgid "Stale"
msgstr "Alt"

msgid "Empty"
msgstr ""

#, fuzzy
#~ msgid "Obsolete"
#~ msgstr "Veraltet"

msgid "Two\n"
"lines"
msgstr "Zwei\nZeilen &amp; mehr"

msgid "%d file"
msgid_plural "%d files"
msgstr[0] "%d Datei"
msgstr[1] "%d Dateien"

msgid "_Open"
msgstr "Ö_ffnen"

msgid "_Save"
msgstr "Speichern(_S)"
"""
XLIFF_1 = """<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file source-language="en" target-language="de"><body>
<trans-unit><source>A <g id="1">dog</g></source><target>Ein <g id="1">Hund</g></target>
  <alt-trans><source>Other</source><target>Anders</target></alt-trans></trans-unit>
<trans-unit approved="yes">
  <source>Hi<x id="b" equiv-text="&lt;br/>"/>Al <x equiv-text="{{n}}"/></source>
  <target state="needs-review-translation">Hallo <ph id="1">{{n}}</ph></target></trans-unit>
<trans-unit><source>A. B.</source>
  <seg-source><mrk mtype="seg" mid="1">A.</mrk> <mrk mtype="seg" mid="2">B.</mrk></seg-source>
  <target><mrk mtype="seg" mid="1">X.</mrk> <mrk mtype="seg" mid="2">Y.</mrk></target>
  <seg-defs><seg id="1" conf="Translated"/><seg id="2" conf="Draft"/></seg-defs></trans-unit>
<trans-unit approved="no"><source>a</source><target state="translated">b</target></trans-unit>
<trans-unit><source>a</source><target state="needs-review-translation">b</target></trans-unit>
<trans-unit><source>a</source><target state-qualifier="fuzzy-match">b</target></trans-unit>
<trans-unit><source>a</source><target/></trans-unit>
<group translate="no"><trans-unit><source>a</source><target>a</target></trans-unit></group>
</body></file></xliff>"""
XLIFF_2 = """<xliff version="2.0" srcLang="en" trgLang="de"><file>
<unit><originalData><data id="d">%s</data></originalData>
  <segment state="final"><source><pc id="1">Open</pc> <ph id="2" dataRef="d"/></source>
    <target><ph id="2" dataRef="d"/> <pc id="1">öffnen</pc></target></segment>
  <segment state="initial"><source>a</source><target>b</target></segment>
  <segment state="translated" subState="srcmtm:needs-review"><source>a</source><target>b</target>
  </segment><segment><source>a</source></segment></unit></file></xliff>"""
TBX_2 = """<martif xml:lang="en"><text><body>
<termEntry>
  <langSet xml:lang="en"><tig><term>couch</term></tig><tig><term>settee</term></tig></langSet>
  <langSet xml:lang="de"><tig><term>Couch</term></tig><ntig><termGrp><term>Sofa</term>
  <termNote type="administrativeStatus">preferredTerm-admn-sts</termNote></termGrp></ntig></langSet>
</termEntry>
<termEntry><langSet xml:lang="en"><tig><term>dog</term></tig></langSet><langSet xml:lang="de"><tig>
  <term>Köter</term><termNote type="administrativeStatus">deprecatedTerm-admn-sts</termNote>
</tig></langSet></termEntry>
<termEntry><langSet xml:lang="en"><tig><term>bank</term></tig></langSet>
  <langSet xml:lang="de"><tig><term>Ufer</term></tig></langSet></termEntry>
<termEntry><langSet xml:lang="en"><tig><term>bank</term></tig></langSet>
  <langSet xml:lang="de"><tig><term>Bank</term></tig></langSet></termEntry>
</body></text></martif>"""
TBX_3 = """<tbx xmlns="urn:iso:std:iso:30042:ed-2" xml:lang="de"><text><body><conceptEntry>
<langSec xml:lang="de-DE"><termSec><term>Liege</term></termSec></langSec>
<langSec xml:lang="en-US"><termSec><term>settee</term></termSec></langSec>
</conceptEntry></body></text></tbx>"""


def read_pairs(path, content, languages=("", "")):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    languages, pairs = read_bilingual(path, languages)
    return languages, list(pairs)


def test_po_gives_only_approved_entries(tmp_path):
    path = tmp_path / "de.po.gz"
    languages, pairs = read_pairs(path, gzip.compress(PO.encode("latin-1")), ("en", ""))
    assert languages == ("en", "de-AT")
    assert pairs == [
        ("Two\nlines", "Zwei\nZeilen &amp; mehr"),
        ("%d file", "%d Datei"),
        ("%d files", "%d Dateien"),
        ("Open", "Öffnen"),
        ("Save", "Speichern"),
    ]
    with Corpus(CorpusFiles(bilingual=[path]), tmp_path) as corpus:
        assert [side[0] for side in corpus.read_lines()] == ["Two lines", "Zwei Zeilen &amp; mehr"]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("nplurals=1; plural=0;", [("files", "0")]),
        ("nplurals=3; plural=n==0 ? 0 : n==1 ? 1 : 2;", [("file", "1"), ("files", "2")]),
    ],
)
def test_plural_forms_follow_the_header(rule, expected, tmp_path):
    forms = "".join(f'msgstr[{index}] "{index}"\n' for index in range(3))
    text = f'msgid ""\nmsgstr "Plural-Forms: {rule}"\n\nmsgid "file"\nmsgid_plural "files"\n{forms}'
    assert read_pairs(tmp_path / "a.po", text)[1] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (XLIFF_1, [("A dog", "Ein Hund"), ("Hi Al {{n}}", "Hallo {{n}}"), ("A.", "X.")]),
        (XLIFF_2, [("Open %s", "%s öffnen")]),
    ],
    ids=["1.2", "2.0"],
)
def test_xliff_gives_only_approved_segments(text, expected, tmp_path):
    assert read_pairs(tmp_path / "a.xlf", text) == (("en", "de"), expected)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.po", PO, "a.po: its target language is de_AT, not fr"),
        ("a.xliff", XLIFF_1, "its target language is de, not fr"),
        ("a.po", 'msgid "a"\nmsgstr ""\n', "a.po has no approved translations"),
        ("a.po", 'msgid "a"\nnonsense', r"a.po: .* \(line 2\)"),
        ("a.xlf", "<xliff>", "a.xlf: not well-formed XML"),
    ],
    ids=["po language", "xliff language", "empty", "po syntax", "xliff syntax"],
)
def test_unusable_catalog_is_rejected(name, text, message, tmp_path):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(SrcmtmError, match=message):
        Corpus(CorpusFiles(bilingual=[path], languages=("en", "fr")), tmp_path)


def find_translations(glossary):
    return [term.translation for term in glossary.find_terms("couch, settee, dog, bank, cat")]


def test_tbx_gives_preferred_unambiguous_terms(tmp_path, caplog):
    (path := tmp_path / "terms.tbx").write_text(TBX_2)
    assert find_translations(Glossary.load(path)) == ["Sofa", "Sofa"]
    assert "skipped 1 ambiguous terms" in caplog.text
    with pytest.raises(SrcmtmError, match="no term in en and fr"):
        Glossary.load(path, ("en", "fr"))


def test_later_glossary_overrides_earlier_one(tmp_path):
    files = {"a.tbx": TBX_2, "b.tsv": "cat\tKatze\n", "c.tbx": TBX_3}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    glossary = GlossaryCache().resolve([tmp_path / name for name in files], ("en", "de"))
    assert find_translations(glossary) == ["Sofa", "Liege", "Katze"]
