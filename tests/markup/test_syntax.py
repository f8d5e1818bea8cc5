"""Only prose reaches the model. In these texts, the words that the model reads are in ⟦ and ⟧."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from srcmtm.markup.options import TextOptions
from srcmtm.markup.plain import is_plain_line
from srcmtm.markup.segment import SegmentBuilder
from srcmtm.markup.segmentation import Segmenter
from tests.support.copying import CopySearch

TOKENS = [
    *("%count%", "%#@dogs@", ":attribute", "$t(common.dog)", '$t(dog, {"count": 2})', "%<name>s"),
    *("%count", "__count__", "|beach|", "|red beach|", ":ref:`dog-label`", "`the dog`_", "dog_"),
    *(r"\help", r"\timing", r"\d+", r"\?", r"\(n \times k\)", "$x^2 + y$", r"\cite[p.~4]{lee}"),
    *("[[Main Page]]", "[see @lee2019, p. 4; @kim2021]", "@anna@town.example", "[^note]"),
    *("<%= user.name %>", "<?= $dog ?>", '{{< ref "a dog" >}}', "{{ dog | join: ' ' }}", "#{dog}"),
    *("${dog:-a cat}", "$(ls -l)", "$HOME/$USER", "dog=cat", 'key="a dog"', "dog|cat", "C++"),
    *("std::vector", "dog->cat", "os.path.join(dog, cat)", "dogs[index]", "[OPTION]", ".gitignore"),
    *("[code]a dog[/code]", '[gallery ids="1,2"]', "dd/MM/yyyy", "_blank", "wal_level", "~/dog"),
]
TOKENS += ["%%r", r'"\n"', "a/a/a/a/a"]
ENCLOSURES = [
    *(("[b]", "[/b]"), ("[url=https://a.org]", "[/url]"), ("{b}", "{/b}"), ("[[Red bench|", "]]")),
    *(("`", " <https://example.org/book>`_"), (":ref:`", " <label>`"), ("[https://a.org ", "]")),
    *(
        ("[", '](p.md){target="_blank"}'),
        ("[", ']({{< ref "books/red.md" >}})'),
        ("![", "](a.png)"),
    ),
    *((r"\textbf{", "}"), (r"\href{https://a.org}{", "}"), (r"{\em ", "}"), ("_", "_")),
    *(("[", "][label]"), ("[", "]{.smallcaps}"), ('<x id="START_LINK"/>', '<x id="CLOSE_LINK"/>')),
]
TEXTS = [
    "<% if (user.isAdmin) { %>⟦A dog⟧<% } else { %>⟦A cat⟧<% } %>",
    "<?php if ($a > 1) { ?>⟦A dog⟧<?php } ?>",
    "{% if a %}⟦Two dogs⟧{% else %}⟦A cat⟧{% endif %}{# a note #}",
    "{{#if a}}⟦A dog⟧{{/if}} {{ if .a }}⟦A cat⟧{{ end }} @if($a) ⟦A man⟧ @endif",
    "{{< highlight go >}}return the dog{{< /highlight >}}⟦A dog⟧",
    r"\begin{itemize}\item ⟦A dog⟧ \item ⟦A cat⟧\end{itemize}",
    "import Tabs from '@theme/Tabs';",
    '=== "⟦A red car⟧"',
    ":::tip[⟦A black dog⟧]",
    "> [!NOTE] ⟦Two men⟧",
    "⟦Dog⟧\n:   ⟦A dog runs⟧",
    "&c⟦Two dogs⟧",
    "§l§6⟦Two dogs⟧",
    "{name}⟦A man⟧",
    "{name}⟦the dog⟧",
    "%s⟦dog⟧",
    r"⟦A dog⟧\n⟦the cat⟧",
    "⟦One dog⟧|⟦Two dogs⟧|[3,*] ⟦Many dogs⟧ | ⟦no dog⟧",
    "⟦boys play and⟧ <3 ⟦have fun⟧",
    "⟦A hat is⟧ $5 ⟦and a red shirt is⟧ US$10.",
    "MMM d, yyyy",
    "EEEE, MMMM d 'at' h:mm a",
    "F j, Y",
    '⟦A dog⟧ <span class="material-icons">home</span> ⟦runs⟧ <mat-icon>pets</mat-icon>',
    '⟦A dog⟧<sup><a href="#1">1</a></sup> ⟦runs⟧<a href="#2">[2]</a>.[3]',
    "⟦A⟧ <ruby>⟦dog⟧<rp>(</rp><rt>dawg</rt><rp>)</rp></ruby> ⟦runs⟧",
    "⟦A⟧ <ruby>⟦dog⟧<rt>dawg</ruby> ⟦runs⟧",
    *(f"⟦A man sees⟧ {token}, ⟦a dog⟧" for token in TOKENS),
    *(f"⟦A man sees⟧ {start}⟦the dog⟧{end} ⟦now⟧" for start, end in ENCLOSURES),
]
WORDS = ["The", "dog", "sees", "the", "cat", "and", "a", "man", "garden.", "old,"]


def find_words(text):
    return re.findall("[a-zA-Z]+", text)


def translate_nouns(text):
    return text.replace("dog", "Hund").replace("cat", "Katze").replace("man", "Mann")


def remove_delimiters(text):
    return re.sub("[⟦⟧]", "", text)


@pytest.mark.parametrize("text", TEXTS)
def test_only_prose_is_translated(student, text):
    search, prose = CopySearch(translate_nouns), re.findall("⟦(.*?)⟧", text)
    (output,) = student.translate([remove_delimiters(text)], search=search)
    assert find_words(" ".join(search.texts)) == find_words(" ".join(prose))
    assert output == re.sub("⟦(.*?)⟧", lambda match: translate_nouns(match[1]), text)


@pytest.mark.parametrize(
    "text", ["&lt;% if (dog) { %&gt;⟦A dog⟧", "&amp;c⟦Two dogs⟧", "⟦The⟧ dog-&gt;cat &amp; ⟦man⟧"]
)
def test_escaped_syntax_is_protected_in_html(student, text):
    output = student.translate(
        [remove_delimiters(text)], search=CopySearch(translate_nouns), markup="html"
    )
    assert output == [re.sub("⟦(.*?)⟧", lambda match: translate_nouns(match[1]), text)]


def test_word_with_a_mnemonic_is_translated(student):
    search = CopySearch(lambda text: text.replace("dog", "Hund"))
    assert student.translate(["A do_g runs."], search=search) == ["A _Hund runs."]


def test_ordinary_punctuation_reaches_the_model(student):
    search, line = CopySearch(), 'The well-known dog(s), i.e. "his/her" dog (see Article 6(2)).'
    student.translate([line], search=search, split=False)
    assert search.texts == [line]


def test_unpaired_tags_keep_their_order(student):
    line = 'A man <x id="START_LINK"/> sees <x id="CLOSE_LINK"/> a dog.'
    (text,) = student.translate([line], search=CopySearch(lambda _: "Ein Mann 24 sieht 23 Hund."))
    assert re.findall("<.*?>", text) == re.findall("<.*?>", line)


PHRASES = st.lists(st.sampled_from(WORDS), min_size=2, max_size=4).map(" ".join)
SPLICES = st.one_of(
    st.sampled_from(TOKENS).map(lambda token: (token, "", "")),
    st.builds(lambda pair, text: (pair[0], text, pair[1]), st.sampled_from(ENCLOSURES), PHRASES),
)


@settings(max_examples=200)
@given(parts=st.lists(st.tuples(PHRASES, SPLICES), min_size=1, max_size=4), order=st.randoms())
def test_spliced_syntax_survives_any_word_order(student, parts, order):
    def shuffle_words(text):
        return " ".join(order.sample(text.split(), len(text.split()))).upper()

    line = " ".join(f"{phrase} {''.join(splice)}" for phrase, splice in parts)
    (text,) = student.translate([line], search=(search := CopySearch(shuffle_words)))
    prose = " ".join(f"{phrase} {inner}" for phrase, (_, inner, _) in parts)
    assert find_words(" ".join(search.texts).lower()) == find_words(prose.lower())
    for _, (start, _, end) in parts:
        assert end in text[text.index(start) + len(start) :]
    assert sorted(re.sub(r"[\sA-Z]", "", text.upper())) == sorted(
        re.sub(r"[\sA-Z]", "", line.upper())
    )


CHUNKS = [
    *WORDS,
    *"  (),.:;!?\"'-–/²1",
    " ",
    " ",
    "12",
    ",500",
    "DOG",
    "yyyy",
    "é",
    "犬",
    "。",
    "x",
]


@settings(max_examples=500)
@given(chunks=st.lists(st.sampled_from(CHUNKS), max_size=8))
def test_plain_line_is_one_unchanged_segment(student, chunks):
    builder = SegmentBuilder(student.saved, mark_terms=False)
    for line in ("".join(chunks), "The dog " + "".join(chunks), " ".join(chunks)):
        if is_plain_line(line, builder):
            segments = Segmenter(builder, TextOptions(), None).split_text(line, (), ())
            assert [getattr(segment, "source", None) for segment in segments if segment] == [line]
