"""Protected spans are copied unchanged, and the model reads whole words, one sentence at a time."""

import re
from collections import Counter
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from srcmtm import SrcmtmError, Translator
from srcmtm.markup.verification import get_output_text
from tests.support.copying import CopySearch, replace_metadata

LONG_LINE = "The old teacher visits the friendly children"

# ⟦ and ⟧ delimit each sentence. The text outside them must not change.
TEMPLATES = [
    "<td>⟦a building⟧</td><td>⟦a small child⟧</td>",
    "<h1>⟦Two dogs⟧</h1><p>⟦A man sits.⟧</p>",
    "⟦A dog runs⟧<br>⟦A man sits⟧",
    "<ul><li>⟦a dog⟧ <li>⟦a cat⟧</ul>",
    "<a>⟦Dogs⟧</a><a>⟦Cats⟧</a>",
    "<video controls>⟦A dog runs.⟧</video>",
    '<a title="a > b">⟦A dog runs.⟧</a>',
    "<!-- intro <b> -->⟦A dog runs.⟧<![endif]><?php echo 1 ?>",
    "<!DOCTYPE html><P>⟦A dog runs.⟧</P>",
    '<p\n class="x">⟦A dog runs.⟧</p>',
    "&lt; ⟦A dog runs.⟧&nbsp;",
    "<script>if (a<b) dog('</b>')</script>⟦A dog runs.⟧<style>p { a: b }</style>",
    '<p translate="no">A <b>cat</b></p>⟦A dog runs.⟧<pre>a  cat</pre>',
    '<li class="a notranslate">A cat<li>⟦A dog runs.⟧',
    '<img src="a.png"> ⟦A dog runs.⟧ <i class="icon"></i>',
    "\n\n⟦A dog runs.⟧\n",
    "⟦A dog runs.⟧\r\n    ⟦A man sits.⟧\n\n\t- ⟦a child⟧ \n",
    "  -a, --all    ⟦see the cat⟧\n",
    "⟦a building⟧\n⟦a small child⟧",
    r"⟦A dog runs.⟧\n⟦A man sits.⟧",
    "{n, select, a {⟦the dog⟧} other {⟦the cat⟧}}",
    "1. ⟦A dog runs.⟧",
    "(b) ⟦A dog runs.⟧",
    "## ⟦A dog runs.⟧",
    "%s: ⟦A dog runs.⟧ https://example.org",
    "⟦A dog runs.⟧ 😀 ⟦A man sits.⟧👩‍👩‍👧",
    "\u200f⟦A dog runs.⟧",
    "\x1b[1m⟦A dog runs.⟧\x1b[0m\x01",
]
WITHOUT_WORDS = ["17", "3.14", "12:30", "2031-04-09", "42%", "€20", "* * * …", "<LEN> <mask>", "%%"]
WITHOUT_WORDS += ["00:01:15,200 --> 00:01:18,900", "{0}: <br/> https://example.org", "v1.2.3", "\n"]
PLACEHOLDERS = [
    *("<file>", "<0/>", '<x id="1"/>', '<img alt="a b">', "<code>a <b>dog</b></code>", "`a <b>`"),
    *('<span translate="no">black dog</span>', "{0}/{1}", "'%s'", "(%d)", "%dkm", "%dx%d", "%.*s"),
    *("%1", "%1$s", "%(n)05.2f", "%lld", "%@", "%HOME%", "$name", "${x}", "$(x)", "{ $name }"),
    *("{n, number}", "{name}", "{}", "{0:>{w}}", "{{ user.name }}", "{% now %}", "%{count}"),
    *("o'neil@example.org", "jörg@example.org", "https://example.org/a?x[]=1", "example.org/dogs"),
    *("https://example.org/wiki/犬", "HTTPS://EXAMPLE.ORG", "https://a.org/a?b=1&amp;c=(2)"),
    *("www.a.org/b", "git://a.org/x", "http://%s/x", "/usr/bin", r"C:\new\a.txt", "a/notes.txt"),
    *("--dry-run", "snake_case", "main()", "@anna", "#dogs", "x86", "2031-04-09", "R&D"),
    *("_open_file", "U+01BA"),
]
# Maps a text to the model's input for it.
MODEL_INPUTS = {
    "<b>T</b>wo dogs run.": "Two dogs run.",
    "A skate<wbr>board.": "A skateboard.",
    'Two <a href="#">dog</a>s run.': "Two dogs run.",
    "A <0>dog</0> <!-- x --> runs.": "A dog runs.",
    'A <a\n href="x">dog</a> runs.': "A dog runs.",
    "A&nbsp;dog &lt; a caf&eacute;&#39;s cat.": "A dog a café's cat.",
    "A man &amp; a dog.": "A man & a dog.",
    "A dog in the pa\xadrk.": "A dog in the park.",
    "A dog😀runs \u200ein the **big park**.": "A dog runs in the big park.",
    "A dog<sup>1</sup> pays €20, 50%% or -3.": "A dog pays 20, 50 or 3.",
    "E_xit the file%s now": "Exit the file now",
    "A man sees (www.a.org/b), then {0}.": "A man sees 23, then 24.",
    "A man has 23 {0}.": "A man has 23 24.",
    "See <the old dog> or { a set }.": "See the old dog or a set.",
    "A man sits\n  on a bench.": "A man sits on a bench.",
    f"{LONG_LINE}\nand the cat": f"{LONG_LINE} and the cat",
    "The dog :tada: sees": "The dog sees",
    "The dog: %s": "The dog",
    "The dog sees...": "The dog sees",
    "THE DOG SEES THE CAT.": "The dog sees the cat.",
    "The Dog Sees The Cat": "The dog sees the cat",
    "The DOG sees the cat.": "The dog sees the cat.",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_each_block_is_translated_separately(any_translator, template):
    chunks = re.split("[⟦⟧]", template)
    (text,) = any_translator.translate(["".join(chunks)])
    chunks[1::2] = any_translator.translate(chunks[1::2])
    assert text == "".join(chunks)


@pytest.mark.parametrize("name", ["title", "iframe", "noframes", "noembed", "xmp", "plaintext"])
def test_tags_in_raw_text_elements_do_not_reach_the_model(student, name):
    search, line = CopySearch(), f'<{name} id="a"><p>A <a href="x">dog</a> runs.</p></{name}>'
    assert student.translate([line], search=search, markup="html") == [line]
    assert search.texts == ["A dog runs."]


@pytest.mark.parametrize("name", ["title", "textarea", "iframe", "noframes", "noembed", "xmp"])
def test_tags_after_an_unclosed_raw_text_element_do_not_reach_the_model(student, name):
    search, line = CopySearch(), f'The <{name}> sees <a href="x">the dog</a>.'
    assert student.translate([line], search=search) == [line]
    assert search.texts == ["The 23 sees the dog."]


def test_line_without_words_is_copied(any_translator):
    assert any_translator.translate(WITHOUT_WORDS) == WITHOUT_WORDS


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_model_reads_a_number_for_a_placeholder(student, placeholder):
    search, line = (
        CopySearch(lambda text: text.replace("man", "Mann")),
        f"A man sees {placeholder}.",
    )
    assert student.translate([line], search=search) == [f"A Mann sees {placeholder}."]
    assert search.texts == ["A man sees 23."]


def test_placeholder_is_restored_as_a_separate_word(any_translator):
    texts = any_translator.translate(
        [f"The man sees {placeholder} in the garden." for placeholder in PLACEHOLDERS]
    )
    for placeholder, text in zip(PLACEHOLDERS, texts, strict=True):
        assert len(re.findall(rf"(?<!\S){re.escape(placeholder)}(?!\w)", text)) == 1, text
        assert not re.search(r"\d", text.replace(placeholder, ""))


@pytest.mark.parametrize("line", MODEL_INPUTS)
def test_model_reads_whole_words(student, line):
    search = CopySearch()
    (text,) = student.translate([line], search=search)
    assert search.texts == [MODEL_INPUTS[line]]
    assert text == line.replace("\xad", "").replace("&eacute;&#39;", "é'")


def test_removed_spans_are_restored(any_translator):
    def count_symbols(text):
        return Counter(
            re.findall(r"</?(?:[ab0]|wbr|sup)\b|&(?:lt|amp|nbsp);|[😀\u200e*€%\n]|\{0\}", text)
        )

    texts = any_translator.translate(MODEL_INPUTS)
    assert list(map(count_symbols, texts)) == list(map(count_symbols, MODEL_INPUTS))


def test_letter_case_and_hyphenation_do_not_change_the_words(any_translator):
    plain = "The dog sees the old man."
    lines = [plain, plain.title(), plain.replace("dog", "d\xadog"), plain.upper()]
    first, *variants = any_translator.translate(lines)
    assert variants == [first, first, first.upper()]


def test_name_in_a_title_keeps_its_spelling(student):
    search = CopySearch(lambda text: text.replace("sees", "sieht"))
    (text,) = student.translate(["The Old Dog Sees The Cat Of McNab Via USB"], search=search)
    assert text.startswith("The old dog sieht the cat ")
    assert text.endswith(" McNab Via USB")


def test_only_the_words_of_an_icu_message_change(any_translator):
    line = "{n, plural, offset:1 =0 {no dog} one {# dog} other {{g, select, other {# dogs}}}}"
    (text,) = any_translator.translate([line])
    words, counted = "[^{}#]+", "[^{}#]*#[^{}#]*"
    pattern = re.escape(line).replace(r"no\ dog", words)
    assert re.fullmatch(re.sub(r"\\#\\ dogs?", counted, pattern), text)
    assert "dog" not in text


@pytest.mark.parametrize("number", ["365", "3.14", "1,200", "12:30", "98765432", "٣٦٥"])
def test_digits_of_a_number_are_preserved(any_translator, number):
    (text,) = any_translator.translate([f"A man has {number} dogs."])
    assert re.findall(r"\d(?:\S*\d)?", text) == [number.replace("1,200", "1.200")]


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("A man has 365 dogs.", "Ein Mann hat 3 3 35 Hunde.", "Ein Mann hat 365 Hunde."),
        ("A man has 365 dogs.", "Ein Mann hat 3 365 365 Hunde.", "Ein Mann hat 365 Hunde."),
        ("The man sees 365 dogs.", "Der Mann sieht Hunde.", "Der Mann sieht 365 Hunde."),
        ("It is 3.14 or 1,200.", "Es ist 3,14 oder 1 200.", "Es ist 3,14 oder 1.200."),
        ("It is 3.14.", "Es ist 314.", "Es ist 3.14."),
        ("He has twenty of 365.", "Er hat 20 von 365.", "Er hat 20 von 365."),
        ("The 3rd dog.", "Der dritte Hund.", "Der dritte Hund."),
        ("He runs at 3:30 p.m. now.", "Er rennt um 15:30 Uhr.", "Er rennt um 15:30 Uhr."),
        ("He runs at 3 pm now.", "Er rennt um 15 Uhr.", "Er rennt um 15 Uhr."),
        ("He runs at 3 am now.", "Er rennt um 15 Uhr.", "Er rennt um 3 Uhr."),
        ("He pays $20 now.", "Er zahlt jetzt 20.", "Er zahlt jetzt $20."),
        ("He sees $name.", "Er sieht 23er.", "Er sieht $name er."),
        ("From %s to %d.", "Bis 24 von 23.", "Bis %s von %d."),
        ("From {a} to {b}.", "Bis 24 von 23.", "Bis {b} von {a}."),
        ("The dog: %s", "Der Hund.", "Der Hund: %s"),
    ],
)
def test_corrupted_numbers_and_placeholders_are_repaired(student, source, output, expected):
    assert student.translate([source], search=CopySearch(lambda _: output)) == [expected]


def test_positional_placeholder_in_a_tag_keeps_its_order(student):
    line, search = '<a href="%s">The dog</a> of %d', CopySearch(lambda _: "23 der Hund")
    (text,) = student.translate([line], search=search)
    assert re.findall("%.|</a>", text) == ["%s", "</a>", "%d"]


@pytest.mark.parametrize("model", ["trained", "drafter"])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("The <b>dog</b> sees the cat.", "Der <b>Hund</b> sieht die Katze."),
        ("<p>The dog sees <i>the cat</i>.</p>", "<p>Der Hund sieht <i>die Katze</i>.</p>"),
        ("<b><i>The dog</i> sees</b> the cat.", "<b><i>Der Hund</i> sieht</b> die Katze."),
        ("The dog can <0>see</0> the <1>cat</1>.", "Der Hund kann die <1>Katze</1> <0>sehen</0>."),
        ("<b>T</b>he dog sees the <a>cat</a>s.", "<b>Der</b> Hund sieht die <a>Katzen</a>."),
        ("The dog 😀 sees\n  the [cat].", "Der Hund 😀 sieht\n  die [Katze]."),
        ("<b>1. The dog</b> sees the cat.", "<b>1. Der Hund</b> sieht die Katze."),
    ],
)
def test_tags_and_symbols_follow_their_words(request, model, source, expected):
    assert Translator.load(request.getfixturevalue(model)).translate([source]) == [expected]


def test_model_output_is_escaped_only_for_html(student):
    search, line = CopySearch(lambda text: f"{text} <i> & x"), "<p>\n <b>A dog</b> &lt;\n</p>"
    expected = "<p>\n <b>A dog &lt;i&gt; &amp; x</b> &lt;\n</p>"
    (detailed,) = student.translate_detailed([line], search=search, markup="html")
    assert student.translate([line], search=search, markup="html") == [detailed.text] == [expected]
    assert student.translate(["A dog"], search=search, markup="text") == ["A dog & x"]


def test_white_space_is_normalized_unless_markup_is_text(student):
    line = " A dog:\tA\xa0cat  "
    assert student.translate([line], search=CopySearch()) == ["A dog: A cat"]
    assert student.translate([line], search=CopySearch(), markup="text") == [line]


def test_spans_are_found_in_a_source_without_spaces(student):
    search, line = CopySearch(), "有%d个<b>文件</b>在https://a.org/x。请写给me@a.org"
    chinese = replace_metadata(student, source_language="zh", target_language="zh")
    assert chinese.translate([line], search=search) == [line]
    assert search.texts == ["有23个文件在24。", "请写给23"]


def test_custom_placeholder_pattern_is_protected(student):
    search, lines = CopySearch(), ["The [[big dog]] sees", "The dog sees ACME"]
    assert student.translate(lines, search=search, placeholder=r"\[\[.*?\]\]|ACME|z*") == lines
    assert search.texts == ["The 23 sees", "The dog sees 23"]
    with pytest.raises(SrcmtmError, match="placeholder must be a regular expression"):
        student.translate([], placeholder="(")


def test_without_protection_the_model_reads_everything(student):
    search, line = CopySearch(), "A <b>{0}</b> 😀"
    assert student.translate([line], search=search, protect=False) == search.texts == [line]


SPANS = ["{0}", "{name}", "{{ user }}", "${x}", "%s", "%d", "%1$s", "%(n)05.2f", "\ufffc", "😀"]
SPANS += ["<b>", "</b>", "<br/>", '<a href="x. Y">', "https://a.org/a?b=1&c=(2)", "me@example.org"]
SPANS += ["<code>a</code>", "<!-- c -->", "&nbsp;", "&amp;", "365", "\n", "<0/>", "€"]
WORDS = ["The", "dog", "sees", "the", "cat.", "23", "Ω", "and", "DOG:", "(a", "man),"]


@settings(max_examples=60)
@given(chunks=st.lists(st.sampled_from(SPANS + WORDS), max_size=40))
def test_each_protected_span_is_restored_exactly_once(any_translator, chunks):
    line = " ".join(chunks)
    (text,) = any_translator.translate([line], glossary={"cat": "Mieze"})
    assert [text.count(span) for span in SPANS] == [chunks.count(span) for span in SPANS]
    assert re.findall("%[sd]", text) == [chunk for chunk in chunks if chunk in ("%s", "%d")]
    assert text.count("Mieze") + text.count("MIEZE") == chunks.count("cat.")
    assert any_translator.translate_detailed([line], glossary={"cat": "Mieze"})[0].text == text


CHUNKS = [*SPANS, *WORDS, *"<>&;{}%$`'\"\\/-_#.:@ \t\x01\x07\xad\u200d犬。1", "<![", "<!--", "&#"]


@settings(max_examples=300)
@given(
    text=st.lists(st.sampled_from(CHUNKS)).map("".join),
    output=st.sampled_from([str, lambda _: "x", lambda _: "4 23", lambda text: text[::-1]]),
    markup=st.sampled_from(["auto", "text", "html"]),
)
def test_symbols_are_preserved_for_any_text_and_model_output(student, text, output, markup):
    (result,) = map(
        get_output_text, student.try_translate([text], search=CopySearch(output), markup=markup)
    )
    assert all(result.count(symbol) == text.count(symbol) for symbol in "<>{}%$@😀€\x01\x07\n")


def build_element(children):
    names = st.sampled_from(["b", "i", "a", "g1", "p", "code"])
    return st.builds(lambda name, items: f"<{name}>{' '.join(items)}</{name}>", names, children)


FRAGMENTS = st.recursive(
    st.sampled_from([*WORDS, "%s", "<x/>", "😀", "&lt;", "\n"]),
    lambda inner: build_element(st.lists(inner, max_size=5)),
)


@settings(max_examples=150)
@given(children=st.lists(FRAGMENTS, max_size=6), order=st.randoms())
def test_html_stays_well_formed_in_any_word_order(student, children, order):
    def count_elements(fragment):
        return Counter(node.tag for node in ElementTree.fromstring(f"<r>{fragment}</r>").iter())

    def shuffle_words(text):
        return " ".join(order.sample(text.split(), len(text.split()))) + " <&"

    line = " ".join(children)
    (text,) = student.translate([line], search=CopySearch(shuffle_words), markup="html")
    assert count_elements(text) == count_elements(line)
    assert text.count("😀") == line.count("😀")
