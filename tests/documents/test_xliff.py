import html

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from srcmtm import SrcmtmError, translate_document
from tests.support.documents import FakeTranslator, LookupTranslator, replace_dog

DECLARATION = '<?xml version="1.0" encoding="UTF-8"?>\n'
NEW = '<target state="needs-review-translation" state-qualifier="mt-suggestion">'
NEW_SEGMENT = '<segment state="translated" subState="srcmtm:needs-review">'


def make_v1_document(body, language=""):
    return (
        f'{DECLARATION}<!-- dog --><xliff xmlns="urn:oasis:names:tc:xliff:document:1.2" '
        f'version="1.2"><file source-language="en"{language}><body>{body}</body></file></xliff>\n'
    )


def make_v2_document(body, language=""):
    return (
        f'{DECLARATION}<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.1" '
        f'srcLang="en"{language}><file id="f">{body}</file></xliff>\n'
    )


def translate_xliff(document, translator):
    return translate_document(translator, document, "xliff")


def make_segments(first, second):
    return f'<mrk mtype="seg" mid="1">{first}</mrk> <mrk mtype="seg" mid="2">{second}</mrk>'


SOURCE = "<source>A dog</source>"
SENTENCES = f"{SOURCE}<seg-source>{make_segments('A dog.', 'No dog.')}</seg-source>"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            f"\n  {SOURCE}\n  <note>dog</note>\n",
            f"\n  {SOURCE}\n  {NEW}A Hündin</target>\n  <note>dog</note>\n",
        ),
        (f"{SOURCE}<target/>", f"{SOURCE}{NEW}A Hündin</target>"),
        (f'{SOURCE}<target state="new">A dog</target>', f"{SOURCE}{NEW}A Hündin</target>"),
        (f'{SOURCE}<target state="new">Ein Hund</target>', None),
        (f"{SOURCE}<target>A dog</target>", None),
        (f"{SOURCE}<target><![CDATA[<Hund>]]></target>", None),
        (SENTENCES, f"{SENTENCES}{NEW}{make_segments('A Hündin.', 'No Hündin.')}</target>"),
        (
            f"{SENTENCES}<target>{make_segments('Hund.', '')}</target>",
            f"{SENTENCES}{NEW}{make_segments('Hund.', 'No Hündin.')}</target>",
        ),
        (f"{SENTENCES}<target>Hund.</target>", None),
    ],
)
def test_version_1_translates_only_untranslated_targets(before, after):
    document = make_v1_document(f"<trans-unit>{before}</trans-unit>")
    expected = make_v1_document(
        f"<trans-unit>{after or before}</trans-unit>", ' target-language="de"'
    )
    assert translate_xliff(document, FakeTranslator(replace_dog)) == expected
    assert translate_xliff(expected, FakeTranslator(str.upper)) == expected


def test_version_2_translates_only_untranslated_segments():
    unchanged = (
        f"<unit><segment>{SOURCE}<target>Hund</target></segment><ignorable>{SOURCE}</ignorable>"
        f'</unit><group translate="no"><unit><segment>{SOURCE}</segment></unit>'
    )
    document = make_v2_document(
        f'{unchanged}<unit translate="yes"><segment>{SOURCE}</segment></unit></group>'
    )
    expected = make_v2_document(
        f'{unchanged}<unit translate="yes">{NEW_SEGMENT}{SOURCE}<target>A Hündin</target></segment>'
        "</unit></group>",
        ' trgLang="de"',
    )
    assert translate_xliff(document, FakeTranslator(replace_dog)) == expected
    utf_16 = document.replace("UTF-8", "UTF-16")
    assert translate_xliff(utf_16.encode("utf-16"), FakeTranslator(replace_dog)) == expected
    assert translate_xliff(utf_16, FakeTranslator(replace_dog)) == expected


def translate_content(content, translator):
    document = make_v2_document(f"<unit><segment><source>{content}</source></segment></unit>")
    return translate_xliff(document, translator).partition("<target>")[2].partition("</target>")[0]


contents = st.recursive(
    st.sampled_from(
        [
            *("dog", " a\n", "&lt;0&gt;", "&amp;", '<x id="1"/>', "<!--cat-->", '<ec id="9"/>'),
            *("<ph>cat<sub>cat</sub></ph>", '<mrk translate="no">cat</mrk>', '<bx id="8"/>'),
            '<sm id="m" translate="no"/>cat<em startRef="m"/>',
        ]
    ),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                *("{}{}", '<g id="g">{}{}</g>', '<pc id="p">{}</pc>{}'),
                '<bpt id="b">cat</bpt>{}<ept id="b">cat</ept>{}',
                '<sc id="s"/>{}{}<ec startRef="s"/>',
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=8,
).map("dog{}".format)


@given(contents)
def test_inline_elements_are_restored_and_only_words_change(content):
    assert translate_content(content, FakeTranslator()) == content
    translator = FakeTranslator(lambda text: replace_dog(text).replace("cat", "Katze"))
    assert translate_content(content, translator) == replace_dog(content)


def test_codes_move_with_their_words():
    content = '<bx id="1"/>a<ex id="1"/> <g id="2">b <x id="3"/></g>'
    translator = LookupTranslator({"<0>a</0> <2>b <3/></2>": "<2><3/> B</2> <0>A</0>"})
    assert (
        translate_content(content, translator)
        == '<g id="2"><x id="3"/> B</g> <bx id="1"/>A<ex id="1"/>'
    )
    with pytest.raises(SrcmtmError, match=r"line 2: .*not nested"):
        translate_content(
            content, LookupTranslator({"<0>a</0> <2>b <3/></2>": "<0><2></0><3/></2>"})
        )


@given(st.text('<>&/;0g"]a', min_size=1))
def test_model_output_is_escaped(text):
    assert translate_content("dog", LookupTranslator({"dog": text})) == html.escape(
        text, quote=False
    )


def test_invalid_documents_are_rejected(tmp_path):
    (entity_file := tmp_path / "entity.txt").write_text("dog")
    external = f'<!DOCTYPE xliff [<!ENTITY a SYSTEM "{entity_file.as_uri()}">]><xliff>&a;</xliff>'
    for document, message in {"<xliff>\n<a>": "line 2", "<tmx/>": "<tmx>", external: "XML"}.items():
        with pytest.raises(SrcmtmError, match=message):
            translate_xliff(document, FakeTranslator())


def test_document_without_a_namespace_is_translated():
    document = f'<xliff version="1.1"><file><trans-unit>{SOURCE}</trans-unit></file></xliff>'
    root = etree.fromstring(translate_xliff(document, FakeTranslator(replace_dog)).encode())
    assert root.findtext("file/trans-unit/target") == "A Hündin"


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (make_v1_document("", ' target-language="fr"'), "target-language is fr"),
        (make_v1_document("").replace('"en"', '"fr-CA"'), "source-language is fr-CA"),
        (make_v2_document("", ' trgLang="fr"'), "trgLang is fr"),
        (make_v2_document("").replace('"en"', '"fr"'), "srcLang is fr"),
    ],
)
def test_document_for_another_language_is_rejected(document, message):
    with pytest.raises(SrcmtmError, match=message):
        translate_xliff(document, FakeTranslator())


@pytest.mark.parametrize(
    ("attribute", "contents"),
    [
        ("", ['@ <sm id="1" translate="no"/>dog', '<pc id="2">dog<em startRef="1"/> @</pc>']),
        ("", ['<mrk translate="no">dog <mrk translate="yes">@</mrk> dog</mrk> @']),
        (' translate="no"', ['dog <mrk translate="yes">@</mrk> dog']),
        (' translate="no"', ['dog <sm id="1" translate="yes"/>@<em startRef="1"/> dog']),
    ],
)
def test_innermost_translate_attribute_decides(attribute, contents):
    segments = "".join(f"<segment><source>{content}</source></segment>" for content in contents)
    document = make_v2_document(f"<unit{attribute}>{segments.replace('@', 'dog')}</unit>")
    targets = translate_xliff(document, FakeTranslator(replace_dog)).split("<target>")[1:]
    assert [target.partition("</target>")[0] for target in targets] == [
        content.replace("@", "Hündin") for content in contents
    ]


@pytest.mark.parametrize(
    ("first", "second", "segment", "translation", "expected"),
    [
        ('<x id="START_LINK_1"/>', '<x id="CLOSE_LINK"/>', "<0>a</0>", "b <0>A</0>", "b {0}A{1}"),
        ('<x id="1"/>', '<ph id="2"/>', "<0/>a<1/>", "<1/>A<0/>", "{0}A{1}"),
        ('<it id="1"/>', '<ex id="2"/>', "<0></0>a<1></1>", "<1></1>A<0></0>", "{0}A{1}"),
        (
            "<ph>{a}</ph>",
            "<ph>%2$s</ph>",
            '<img id="0">a<img id="1">',
            '<img id="1">A<img id="0">',
            "{1}A{0}",
        ),
    ],
)
def test_only_variables_change_their_order(first, second, segment, translation, expected):
    result = translate_content(f"{first}a{second}", LookupTranslator({segment: translation}))
    assert result == expected.format(first, second)


@pytest.mark.parametrize(
    ("limit", "qualifier"),
    [
        ('maxwidth="8" size-unit="char"', "mt-suggestion"),
        ('maxwidth="7" size-unit="char"', "rejected-length"),
        ('maxbytes="8"', "rejected-length"),
    ],
)
def test_target_past_its_limit_is_marked(limit, qualifier):
    document = make_v1_document(f"<group {limit}><trans-unit>{SOURCE}</trans-unit></group>")
    result = translate_xliff(document, FakeTranslator(replace_dog))
    assert f'"needs-review-translation" state-qualifier="{qualifier}">A Hündin' in result


def test_sdlxliff_keeps_its_sources_and_locked_segments():
    unit = (
        f'<trans-unit xmlns:sdl="urn:sdl">{SENTENCES}{{}}</target>'
        '<sdl:seg-defs><sdl:seg id="1"/><sdl:seg id="2" locked="true"/></sdl:seg-defs></trans-unit>'
    )
    document = make_v1_document(unit.format(f"<target>{make_segments('', '')}"))
    expected = unit.format(NEW + make_segments("A Hündin.", "").replace('"2"></mrk>', '"2"/>'))
    assert expected in translate_xliff(document, FakeTranslator(replace_dog))


@pytest.mark.parametrize("depth", [251, 5000])
def test_nesting_limit_is_256_elements(depth):
    content = "<g>" * 250 + "dog" + "</g>" * 250
    assert translate_content(content, FakeTranslator(replace_dog)) == replace_dog(content)
    with pytest.raises(SrcmtmError, match="more than 256 levels"):
        translate_content("<g>" * depth + "<x/>" + "</g>" * depth, FakeTranslator())
