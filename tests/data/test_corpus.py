"""Reading corpora: multiple files, TSV and TMX."""

import csv
import gzip
import io
import logging
import lzma
import tracemalloc
from xml.sax.saxutils import escape

import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import SrcmtmError
from srcmtm.data.corpus import Corpus, CorpusFiles
from srcmtm.data.dev_set import find_duplicates, hold_out_dev_set
from srcmtm.text.lines import normalize_line

PAIRS = [
    ("A dog runs, fast.", "Ein Hund rennt, schnell."),
    ('"Stop" is a word.', '"Halt" ist ein Wort.'),
    ("Salt & <pepper>", "Salz & <Pfeffer>"),
]


def write_and_read(path, content, languages=("", ""), columns=""):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    with Corpus(CorpusFiles([], [], [path], languages, columns), path.parent) as corpus:
        return list(zip(*corpus.read_lines(), strict=True)), corpus.languages


def make_tsv(row, header=""):
    return header + "".join(row.format(*pair, n=n) + "\n" for n, pair in enumerate(PAIRS))


def make_spreadsheet(rows, quoting, delimiter="\t"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    return "\ufeff" + text.getvalue()


def make_tmx(units, header='srclang="en-US"'):
    body = "".join(
        "<tu><prop>x</prop>"
        + "".join(f'<tuv xml:lang="{tag}"><seg>{text}</seg></tuv>' for tag, text in unit.items())
        + "</tu>\n"
        for unit in units
    )
    return f'<!DOCTYPE tmx SYSTEM "tmx14.dtd"><tmx><header {header}/><body>{body}</body></tmx>'


@pytest.mark.parametrize(
    ("content", "languages"),
    [
        (make_tsv("{0}\t{1}"), ("", "")),
        (make_tsv("{0}\t{1}\r\n"), ("", "")),
        (make_tsv("{0}\t{1}", "source\ttarget\n"), ("", "")),
        (make_tsv("{1}\t{0}", "Target text\tSource_Text\n"), ("", "")),
        (make_tsv("{0}\t{1}", "English\tGerman\n"), ("en", "de")),
        (make_tsv("{1}\t{0}", "# Exported today\nStrings\t\n\t\ntarget\tsource\n"), ("", "")),
        (make_tsv("{0}\t{1}", "Source (en-US)\tTarget (de)\n"), ("en-US", "de")),
        (make_tsv("{n}\t{0}\t{1}\tnote {n}", "id\ten\tde\tcomment\n"), ("en", "de")),
        (make_tsv("{0}\t{1}\t0.9{n}\thttps://example.org/{n}\tweb"), ("", "")),
        (make_tsv("menu.item_{n}\t{0}\t{n}\t{1}"), ("", "")),
        (make_spreadsheet([("en", "de"), *PAIRS], csv.QUOTE_MINIMAL), ("en", "de")),
        (make_spreadsheet([("src", "tgt"), *PAIRS], csv.QUOTE_ALL), ("", "")),
        (make_spreadsheet(PAIRS, csv.QUOTE_MINIMAL, ","), ("", "")),
        (make_spreadsheet([["sep=;"], ("EN", "DE"), *PAIRS], csv.QUOTE_MINIMAL, ";"), ("en", "de")),
        (make_tsv("{n}\t{0}\t{1}", "id\tsource\tde\n"), ("", "de")),
        (make_tsv("{n}\t{0}\t{1}", "No\tText\tGerman\n"), ("", "de")),
        (make_tsv("save{n}x\t{0}\t{1}", "Key\tDefault\tde\n"), ("", "de")),
        (make_tsv("{0}\t{1}", "id\ten\n"), ("id", "en")),
        (make_tsv("{1}\t{0}", "Target (de)\tSource (en)\n"), ("en", "de")),
        (make_tsv("{0}\t{1}", "Exported\tMonday\n\nSource\tTarget\nen\tde\n"), ("en", "de")),
        (make_tsv("{0}\t{1}", "English (UK)\tPortuguese (Brazil)\n"), ("en-GB", "pt-BR")),
        (make_tsv("{0}\t{1}\tsee {n}", "English\tGerman (de-AT)\tGerman notes\n"), ("en", "de-AT")),
    ],
)
def test_common_tsv_layouts_are_detected(tmp_path, content, languages):
    assert write_and_read(tmp_path / "a.tsv", content) == (PAIRS, languages)


def test_flags_select_tsv_columns(tmp_path):
    content = make_tsv("Un chien {n}\t{1}\t{0}", "fr\tde-DE\ten\n")
    assert write_and_read(tmp_path / "a.tsv", content, ("en", "de"))[0] == PAIRS
    assert write_and_read(tmp_path / "a.tsv", content, columns="3,2") == (PAIRS, ("en", "de-DE"))


def test_chosen_columns_and_languages_are_logged(tmp_path, caplog):
    content = make_tsv("k.{n}\t{0}\t{1}\tUn chien {n}", "Key\tDefault\tde\tfr\n")
    with caplog.at_level(logging.INFO, "srcmtm"):
        assert write_and_read(tmp_path / "a.tsv", content, ("en", "de"))[0] == PAIRS
    assert "column 2 as en and column 3 as de, from line 2" in caplog.text


@pytest.mark.parametrize(
    "pair", [("No", "No"), ("It", "Es"), ("cat", "kat"), ("German", "Deutsch")]
)
@pytest.mark.parametrize("languages", [("", ""), ("en", "de")])
def test_first_pair_of_words_is_not_a_header(tmp_path, pair, languages):
    content = make_tsv("{0}\t{1}", "\t".join(pair) + "\n")
    assert write_and_read(tmp_path / "a.tsv", content, languages) == ([pair, *PAIRS], languages)


def test_longest_run_of_spaces_is_read(tmp_path):
    content = " " * 1_000_000 + "a,b"  # Quadratic matching would take minutes.
    assert write_and_read(tmp_path / "a.csv", content)[0] == [("a", "b")]


def test_quoting_is_undone_wherever_it_first_appears(tmp_path):
    rows = [(f"Dog, {n}", f"Hund, {n}") for n in range(25_000)]
    rows += [('A "dog"', "Ein\nHund")] * 15_000
    pairs, _ = write_and_read(tmp_path / "a.tsv", make_spreadsheet(rows, csv.QUOTE_MINIMAL))
    assert pairs[24_999:] == [rows[24_999], *[('A "dog"', "Ein Hund")] * 15_000]


def test_moses_escapes_are_undone_once(tmp_path):
    line = "A man&apos;s dog eats &quot;fish&quot; &amp;lt; &#91;a&#124;b&#93; &copy"
    expected = """A man's dog eats "fish" &lt; [a|b] &copy"""
    assert write_and_read(tmp_path / "a.tsv", f"{line}\t{line}")[0] == [(expected, expected)]
    with Corpus(CorpusFiles([tmp_path / "a.tsv"], [tmp_path / "a.tsv"]), tmp_path) as corpus:
        assert corpus.read_lines() == ([f"{expected} {expected}"],) * 2


@given(
    st.lists(st.tuples(*[st.text('ab ",;\t\n', max_size=6)] * 2), max_size=5),
    st.sampled_from("\t,;"),
)
def test_quoted_table_round_trips(tmp_path, rows, delimiter):
    rows = [*PAIRS, *((f"x{first}", f"y{second}") for first, second in rows)]
    content = make_spreadsheet([("en", "de"), *rows], csv.QUOTE_MINIMAL, delimiter)
    pairs, _ = write_and_read(tmp_path / "a.tsv", content)
    assert pairs == [tuple(map(normalize_line, row)) for row in rows]


@pytest.mark.parametrize("encode", [str.encode, lambda text: text.encode("utf-16")])
def test_tmx_language_variants_are_merged(tmp_path, encode):
    tags = [("en-US", "de-DE"), ("EN-us", "de-AT"), ("en-GB", "DE")]
    units = [
        {target_tag: escape(target), source_tag: escape(source)}
        for (source, target), (source_tag, target_tag) in zip(PAIRS, tags, strict=True)
    ]
    content = encode(make_tmx([*units, {"en-US": "Not translated."}]))
    assert write_and_read(tmp_path / "a.tmx", content) == (PAIRS, ("en", "de"))
    assert write_and_read(tmp_path / "a.TMX.gz", gzip.compress(content), ("de", ""))[0] == [
        pair[::-1] for pair in PAIRS
    ]


def test_tmx_inline_codes_are_removed(tmp_path):
    marked = (
        '<bpt i="1">&lt;b></bpt>T<ept i="1">&lt;/b></ept>wo <hi>big<!-- c --></hi>\n dogs'
        "<ph>&lt;img alt=<sub>a picture</sub>></ph>run<ph/>."
    )
    pairs, _ = write_and_read(tmp_path / "a.tmx", make_tmx([{"en": marked, "de": "x"}]))
    assert pairs == [("Two big dogs run.", "x")]


def test_tmx_external_entities_are_not_resolved(tmp_path):
    (tmp_path / "private").write_text("private")
    doctype = f'<!DOCTYPE tmx [<!ENTITY e SYSTEM "{tmp_path}/private">]>'
    content = (
        doctype + make_tmx([{"en": "a &e;", "de": "b"}, {"en": "c", "de": "d"}]).partition(">")[2]
    )
    assert write_and_read(tmp_path / "a.tmx", content)[0] == [("c", "d")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "iso-8859-1"])
def test_tmx_entities_and_placeholders_are_read_as_written(tmp_path, encoding):
    prolog = f'<?xml version="1.0" encoding="{encoding.removesuffix("-sig")}"?>'
    prolog += '<!DOCTYPE tmx [<!ENTITY auml "&#228;">]>'
    unit = {
        "en": "Delete <ph>{0}</ph> <![CDATA[<tu> ]]>&amp;lt;",
        "de": "<ph>%s</ph> B&auml;ren lö",
    }
    content = prolog + make_tmx([unit]).partition(">")[2].replace("<body>", "<body><!-- <tu> -->")
    pairs, _ = write_and_read(tmp_path / "a.tmx", content.encode(encoding))
    assert pairs == [("Delete {0} <tu> &lt;", "%s Bären lö")]


@pytest.mark.parametrize("text", ["a&#xB;", "a\x0b", "a & b", "a <b>", "&nbsp;", "<b c='", "<?"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_invalid_tmx_unit_is_skipped_and_counted(tmp_path, caplog, text, encoding):
    valid, invalid = {"en": "a &amp; b", "de": "c"}, {"en": text, "de": "d"}
    content = make_tmx([valid, invalid, valid, valid, invalid]).encode(encoding)
    assert write_and_read(tmp_path / "a.tmx", content)[0] == [("a & b", "c")] * 3
    assert "skipped 2 invalid units, the first on line 2" in caplog.text


def test_tmx_unit_names_its_source_language(tmp_path):
    content = make_tmx([{"de": "Hund", "en": "dog"}], 'srclang="*all*"')
    content = content.replace("<tu>", '<tu srclang="en">')
    assert write_and_read(tmp_path / "a.tmx", content) == ([("dog", "Hund")], ("en", "de"))


@pytest.mark.parametrize(
    ("requested", "expected"), [("zh-Hans", "汉"), ("zh-Hant", "漢"), ("zh-CN", "汉")]
)
def test_script_matches_region(tmp_path, requested, expected):
    contents = {
        "a.tmx": make_tmx([{"en": "Han", "zh-TW": "漢", "zh-CN": "汉"}]),
        "a.tsv": "en\tChinese (Traditional)\tzh_Hans\nHan\t漢\t汉\n",
    }
    for name, content in contents.items():
        assert write_and_read(tmp_path / name, content, ("en", requested))[0] == [("Han", expected)]


def test_xml_without_units_is_rejected_in_bounded_memory(tmp_path):
    content = b"<root>" + b"<a>b</a>" * 4_000_000 + b"</root>"
    tracemalloc.start()
    with pytest.raises(SrcmtmError, match="without a <tu> tag"):
        write_and_read(tmp_path / "a.xml", content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_flag_selects_tmx_language(tmp_path):
    content = make_tmx(
        [{"en": "bus", "pt-PT": "autocarro", "pt-BR": "ônibus"}, {"en": "a", "pt-PT": "b"}]
    )
    assert write_and_read(tmp_path / "a.tmx", content, ("", "pt-BR"))[0] == [("bus", "ônibus")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "A dog.,Ein Hund.\n" * 2 + "A dog, too.,Auch\n", "line 3: 3 columns"),
        ("a.csv", "Yes, sir;Ja\n", "both commas and semicolons"),
        ("a.jsonl", '{"en": "A dog", "de": "Ein Hund"}\n', "line 1 has no tab"),
        ("a.tsv", make_tsv("{n}\t{0}"), "--columns"),
        ("a.tsv", make_tsv("k.{n}\t{0}\t{1}\t{1}", "Key\tDefault\tde\tfr\n"), "--columns"),
        ("a.tsv", make_tsv("k.{n}\t{0}\t{1}\t{1}", "Key\tMaster\tde\tfr\n"), "--columns"),
        ("a.tmx", make_tmx([{"en": "a & b", "de": "c"}]), "most units .* line 1"),
        ("a.tsv", make_tsv("{0}\t{1}") + "A dog.\n", "line 4 has no tab"),
        ("a.tsv", make_tsv("{0}\t{1}") + "A\tdog.\tEin Hund.\n", "line 4: 3 columns"),
        ("a.tsv", make_tsv("{0}\t{1}\tUn chien {n}"), "--columns"),
        ("a.tsv", make_tsv("{0}\t{1}\tx", "en\tde\tfr\n"), "--src-lang and --tgt-lang"),
        ("a.tsv", make_tsv("{0}\t{1}").encode("utf-16"), "save as UTF-8"),
        ("a.tsv", make_tsv("{0}\t{1}").replace("\n", "\r"), "end in CR alone"),
        ("a.tsv", "source\ttarget\n", "is empty"),
        (
            "a.tmx",
            make_tmx([{"en": "a", "de": "b", "fr": "c"}]),
            r"\(de, fr\): choose with --tgt-lang",
        ),
        ("a.tmx", make_tmx([{"en": "a", "zh-CN": "b", "zh-TW": "c"}]), "zh-CN, zh-TW.*--tgt-lang"),
        (
            "a.tmx",
            make_tmx([{"en": "a", "pt-PT": "b", "pt-BR": "c"}]),
            "pt-PT and pt-BR.*--tgt-lang",
        ),
        ("a.tmx", make_tmx([{"en": "a"}]), "one language only"),
        ("a.tmx", make_tmx([]), "no translation units"),
        ("a.tmx", make_tmx([{"en": "a", "de": "b"}])[:-9], "not valid TMX"),
        ("a.tmx.xz", lzma.compress(make_tmx([{"en": "a", "de": "b"}]).encode())[:-20], "truncated"),
    ],
)
def test_invalid_or_ambiguous_file_is_rejected(tmp_path, name, content, message):
    with pytest.raises(SrcmtmError, match=message):
        write_and_read(tmp_path / name, content)


def test_files_of_different_languages_are_rejected(tmp_path):
    files = CorpusFiles(["a.en", "b.de"], ["a.de", "b.en"])
    with pytest.raises(SrcmtmError, match=r"a\.en and b\.de are named as different languages"):
        Corpus(files, tmp_path)


def test_duplicates_of_dev_pairs_are_removed(tmp_path):
    rows = [(f"Dog {n} runs.", f"Hund {n} rennt.") for n in range(200)]
    rows += [(source.upper()[:-1], "Anders") for source, _ in rows]
    rows += [(f"Other {n}.", target) for n, (_, target) in enumerate(rows[:200])]
    (tmp_path / "a.tsv").write_text("".join(f"{source}\t{target}\n" for source, target in rows))
    with Corpus(CorpusFiles(bilingual=[tmp_path / "a.tsv"]), tmp_path) as corpus:
        dev = hold_out_dev_set(corpus)
        corpus.keep_mask &= ~find_duplicates(dev, corpus)
        sources, targets = corpus.read_lines()
    assert len(set(dev[0])) == 20
    assert len(sources) > 500
    assert not {line.lower().strip(".") for line in sources} & {s.lower()[:-1] for s in dev[0]}
    assert not set(targets) & set(dev[1])
