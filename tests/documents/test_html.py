import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import SrcmtmError, translate_document
from tests.support.documents import FakeTranslator, LookupTranslator, replace_dog


@pytest.mark.parametrize(
    "declaration",
    [
        "<meta charset={}>",
        '<META http-equiv="Content-Type" content="text/html; charset={}">',
        '<?xml version="1.0" encoding="{}"?>',
    ],
)
@pytest.mark.parametrize("text", ["A dog", "“A dog”"])
def test_encoding_declaration_is_updated_to_utf_8(declaration, text):
    page = f"{declaration}<p>{text}"
    for saved in (page.format("ISO-8859-1"), page.format("ISO-8859-1").encode("cp1252")):
        assert translate_document(FakeTranslator(replace_dog), saved, "html") == replace_dog(
            page.format("utf-8")
        )


@pytest.mark.parametrize("encoding", ["latin-1", "utf-16"])
def test_undeclared_encoding_is_rejected(encoding):
    with pytest.raises(SrcmtmError, match="save as UTF-8"):
        translate_document(FakeTranslator(), "<p>Café".encode(encoding), "html")


pages = st.lists(
    st.sampled_from(
        [
            *("dog", " ", "\n", "17", "&lt;", "<p>", "</p>", "<td>", "<br>", "<b>", "</b>"),
            *('<a title="cat">', "</a>", "<!--cat-->", "<code>cat</code>", "<style>cat</style>"),
            '<div translate="no"><p>cat</p></div>',
        ]
    )
).map("".join)


@given(pages)
def test_only_the_words_change(page):
    assert translate_document(FakeTranslator(), page, "html") == page
    assert translate_document(FakeTranslator(replace_dog), page, "html") == replace_dog(page)


def test_blocks_form_one_batch_and_fail_independently():
    page = "<h1>a</h1>\n<script>\nx</script><td>17<td><i>c<br>\nd</i><p>a<p>b"
    translator = LookupTranslator({"a": "A", "b": SrcmtmError("no text")})
    with pytest.raises(SrcmtmError, match="\nline 4: no text") as raised:
        translate_document(translator, page, "html")
    assert translator.batches == [["a", "<i>c<br>\nd</i>", "b"]]
    assert raised.value.document == page.replace("a", "A")


@pytest.mark.parametrize(
    "template",
    [
        '<p>A # <img src="dog.png" alt="A #"> <a title=\'#\' href="dog">#</a>',
        '<input aria-label="#" value="dog"><textarea placeholder="#">dog</textarea>',
        '<input type=submit value="#"><input type=submit name=a value="dog">',
        '<meta name="Description" content="#"><meta name="author" content="dog">',
        '<meta property="og:title" content="#"><optgroup label="#"><link title="dog">',
        '<img translate="no" alt="dog"><code><img alt="dog"></code><!-- <img alt="dog"> -->',
        '<img alt="{% dog "a" %}">',
    ],
)
def test_visible_attributes_are_translated(template):
    translator = FakeTranslator(lambda text: text.replace("A dog", "A Hündin"))
    result = translate_document(translator, template.replace("#", "A dog"), "html")
    assert result == template.replace("#", "A Hündin")


def test_attribute_translation_is_quoted():
    translator = LookupTranslator({"a": 'x "y" z\'s'})
    assert translate_document(translator, "<img alt=a title='a'>", "html") == (
        '<img alt="x &quot;y&quot; z\'s" title=\'x "y" z&#39;s\'>'
    )


def test_lang_follows_the_target():
    page = '<html lang="{0}" xml:lang={0}><p lang="{0}"><i lang="fr"></i><a hreflang="en"></a>'
    assert translate_document(FakeTranslator(), page.format("en-US"), "html") == page.format("de")


def test_option_keeps_the_value_that_the_form_submits():
    page = (
        '<select><option>\n Black  dog</option><option selected>"dog"<option value=a>dog</select>'
    )
    assert translate_document(FakeTranslator(replace_dog), page, "html") == (
        '<select><option value="Black dog">\n Black  Hündin</option>'
        '<option selected value="&quot;dog&quot;">"Hündin"<option value=a>Hündin</select>'
    )


@pytest.mark.parametrize(
    "decoy",
    ['<!-- <meta charset="iso-8859-1"> -->', '<meta name="a" content="charset=iso-8859-1">'],
)
def test_only_a_real_declaration_sets_the_encoding(decoy):
    page = f'{decoy}<meta charset="utf-8"><p>Café dog'
    assert translate_document(FakeTranslator(replace_dog), page.encode(), "html") == replace_dog(
        page
    )


@pytest.mark.parametrize("translation", ["a <drei b", "a <b>c</b>", "<!-- a -->"])
def test_translation_with_other_markup_is_rejected(translation):
    translator = LookupTranslator({"a <3 b": translation, "c": "C"})
    with pytest.raises(SrcmtmError, match="line 2: the translation changes the markup") as raised:
        translate_document(translator, "<p>c<p\n>a <3 b</p>", "html")
    assert raised.value.document == "<p>C<p\n>a <3 b</p>"


def test_result_is_parsed_again_as_a_whole():
    with pytest.raises(SrcmtmError, match=r"no result is written, since .* changes the markup"):
        translate_document(LookupTranslator({"a": "a <!-- b"}), "<p>a<p>c", "html")
