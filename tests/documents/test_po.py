import gettext
import io
import subprocess

import polib
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from srcmtm import SrcmtmError, translate_document
from tests.support.documents import FakeTranslator, LookupTranslator, replace_dog

TEMPLATE = r"""# A comment
#, fuzzy
msgid ""
msgstr ""
"Project-Id-Version: dogs 1\n"
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

#. For a dog
#: a b.c:1
#, c-format
msgid ""
"%s sees a \"dog\".\n"
"\033[1m100%%\a\n"
msgstr ""

#, fuzzy
#~ msgid "An old dog"
#~ msgstr "Ein alter Hund"

#no space
#| msgid "A cat"
msgctxt "menu"
msgid "A dog"
msgstr ""

msgid "A dog"
msgstr "Ein\x20Hund"

#, c-format
msgid "One dog"
msgid_plural "%d dogs"
msgstr[0] ""
msgstr[1] ""

# The end
"""


def translate_po(catalog, translator):
    return translate_document(translator, catalog, "po")


def compile_catalog(catalog):
    """Includes the fuzzy messages, which msgfmt would otherwise not check."""
    command = ["msgfmt", "--check", "--use-fuzzy", "--output-file=-", "-"]
    result = subprocess.run(command, input=catalog.encode(), capture_output=True)
    assert result.returncode == 0, result.stderr.decode() + catalog
    return gettext.GNUTranslations(io.BytesIO(result.stdout))


def format_entry(msgid, flag):
    return f'#, {flag}\nmsgid "{polib.escape(msgid)}"\nmsgstr ""\n'


def test_template_is_filled_in_and_other_lines_are_unchanged():
    translator = FakeTranslator(replace_dog)
    result = translate_po(TEMPLATE, translator)
    catalog = compile_catalog(result)
    message = '%s sees a "dog".\n\033[1m100%%\a\n'
    assert catalog.gettext(message) == replace_dog(message)
    assert catalog.pgettext("menu", "A dog") == "A Hündin"
    assert catalog.gettext("A dog") == "Ein Hund"
    assert (catalog.info()["language"], len(translator.batches)) == ("de", 1)
    assert '#no space\n#, fuzzy\n#| msgid "A cat"\nmsgctxt' in result
    assert result.count("#, fuzzy, c-format\n") == 2
    assert '\n\nmsgid "A dog"\nmsgstr "Ein\\x20Hund"\n' in result
    lines = iter(result.split("\n"))
    assert all(line in lines for line in TEMPLATE.split("\n") if line[:2] in ("# ", "#:", "#~"))
    assert translate_po(result, FakeTranslator(str.upper)) == result


@pytest.mark.parametrize(
    ("language", "one", "twenty_one"),
    [
        ("de", "One Hündin", "%d Hündins"),
        ("pt-BR", "One Hündin", "%d Hündins"),
        ("ar", "One Hündin", "%d Hündins"),
        ("ru", "%d Hündins", "%d Hündins"),
        ("zh-Hant", "%d Hündins", "%d Hündins"),
    ],
)
def test_plural_forms_follow_the_language(language, one, twenty_one):
    catalog = compile_catalog(translate_po(TEMPLATE, FakeTranslator(replace_dog, language)))
    assert [catalog.ngettext("One dog", "", n) for n in (1, 21)] == [one, twenty_one]


def test_existing_plural_rule_and_forms_are_kept():
    rule = "nplurals=3; plural=n%10==1 ? 0 : n==2 ? 1 : 2;"
    source = (
        f'msgid ""\nmsgstr "Language: de\\nPlural-Forms: {rule}\\n"\n\n'
        'msgid "%d dog"\nmsgid_plural "%d dogs"\nmsgstr[0] ""\nmsgstr[1] "two"\n'
    )
    catalog = compile_catalog(translate_po(source, FakeTranslator(replace_dog)))
    forms = [catalog.ngettext("%d dog", "", n) for n in (21, 2, 5)]
    assert forms == ["%d Hündin", "two", "%d Hündins"]


DIRECTIVES = {
    "c": ["%s", "%-5lu", "%.*s", "%%", "% d", "%<PRIu64>", "%'d"],
    "python": ["%(a)s", "%(b c).2f", "%%"],
    "python-brace": ["{a}", "{0}", "{b:>5}", "{{"],
    "gcc-internal": ["%qs", "%<", "%>", "%q+D", "%wd"],
    "java": ["{0}", "{1,number}", "''"],
    "csharp": ["{0}", "{1:N}", "}}"],
    "scheme": ["~A", "~%", "~5D"],
    "ruby": ["%{a}", "%<b>d"],
    "php": ["%s", "%'*9d"],
    "boost": ["%1%", "%2%"],
    "qt": ["%1", "%L2"],
    "sh": ["$a", "${b}"],
}


@pytest.mark.parametrize("language", DIRECTIVES)
@settings(max_examples=12)
@given(data=st.data())
def test_msgfmt_accepts_any_model_output(language, data):
    directives = data.draw(st.lists(st.sampled_from(DIRECTIVES[language]), max_size=4))
    message = " ".join(["dog", *directives])
    symbols = "{}'~ s\"\\" + "%" * (language != "qt")
    words = data.draw(st.text(symbols, min_size=1, max_size=5))
    order = data.draw(st.permutations([f"{{{index}}}" for index in range(len(directives))]))
    source, translator = format_entry(message, f"{language}-format"), FakeTranslator()
    assert polib.pofile(translate_po(source, translator))[0].msgstr == message
    reordering = LookupTranslator({translator.batches[0][0]: " ".join([*order, words])})
    result = translate_po(source, reordering)
    assert "#, fuzzy" in result
    compile_catalog(result)


def test_only_named_directives_are_reordered():
    source = format_entry("%s has %d", "c-format") + format_entry("%2$s has %1$d", "c-format")
    source += format_entry("%s of %d", "c-format")
    translations = {"%s has %d": "%d 5% %s", "%2$s has %1$d": "%1$d 5% %2$s"}
    translator = LookupTranslator(translations | {"%s of %d": "%2$d %1$s"})
    catalog = compile_catalog(translate_po(source, translator))
    assert catalog.gettext("%s has %d") == "%s 5%% %d"
    assert catalog.gettext("%2$s has %1$d") == "%1$d 5%% %2$s"
    assert catalog.gettext("%s of %d") == "%2$d %1$s"


@pytest.mark.parametrize("translation", ["b", "{0}s", "{0} $b", "{0} {0}"])
def test_translation_with_different_directives_is_rejected(translation):
    with pytest.raises(SrcmtmError, match=r"line 3: .*format directives") as raised:
        translate_po(format_entry("$a b", "sh-format"), LookupTranslator({"{0} b": translation}))
    assert raised.value.document.endswith(format_entry("$a b", "sh-format"))


@given(st.text('aé犬 \n\t\\"#%{0}n'))
def test_round_trip_preserves_a_message(text):
    (message,) = polib.pofile(translate_po(format_entry(f"a{text}", "no-wrap"), FakeTranslator()))
    assert message.msgstr == message.msgid == f"a{text}"


@pytest.mark.parametrize("marker", "_&")
def test_mnemonics_are_restored_on_a_letter(marker):
    labels = {
        "_Open": ("Öffnen %s", "Ö_ffnen %s"),
        "Save _As": ("Das Anders", "Das _Anders"),
        "Sa_ve": ("<v>Archiv", "<v>Archi_v"),
        "_Quit…": ("終了…", "終了(_Q)…"),
        "Clos_e": ("Close", "Clos_e"),
    }
    source = "".join(
        format_entry(label.replace("_", marker), "no-wrap") for label in [*labels, "a_b"]
    )
    translator = LookupTranslator(
        {label.replace("_", ""): plain for label, (plain, _) in labels.items()}
    )
    assert [entry.msgstr for entry in polib.pofile(translate_po(source, translator))] == [
        text.replace("_", marker) for text in [*(marked for _, marked in labels.values()), "a_b"]
    ]
    assert f"a{marker}b" in translator.batches[0]


def test_bom_crlf_and_declared_charset_are_accepted():
    source = TEMPLATE.replace("A comment", "Größe")
    expected = translate_po(source, FakeTranslator(replace_dog))
    for saved in (
        source.encode("utf-8-sig"),
        source.replace("\n", "\r\n").encode(),
        source.replace("\n", "\r").encode(),
        source.replace("CHARSET", "ISO-8859-1").encode("latin-1"),
    ):
        assert translate_po(saved, FakeTranslator(replace_dog)) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('msgid "a"\nmsgstr "b', r"syntax error \(line 2\)"),
        ('\nmsgstr "b"\n', r"syntax error \(line 2\)"),
        ('msgid "a"\n', "needs one msgstr"),
        (__file__, "not a gettext catalogue"),
        ('\nmsgid "é"\nmsgstr ""'.encode("latin-1"), "line 2: .*save as UTF-8"),
        (TEMPLATE.replace("CHARSET", "nonsense").encode(), "declares the encoding nonsense"),
        (TEMPLATE.replace("INTEGER", "2"), "Plural-Forms is not valid"),
        (TEMPLATE, "set Language or Plural-Forms"),
    ],
)
def test_invalid_catalogs_are_rejected(source, message):
    with pytest.raises(SrcmtmError, match=message):
        translate_po(source, FakeTranslator(language=""))


@pytest.mark.parametrize("field", ["Language: fr", "Language: sr@latin", "X-Source-Language: fr"])
def test_catalog_for_another_language_is_rejected(field):
    with pytest.raises(SrcmtmError, match=r"Language is \S+, but the model's"):
        translate_po(f'msgid ""\nmsgstr "{field}\\n"\n', FakeTranslator())


@pytest.mark.parametrize("language", ["de_AT", "de_DE.UTF-8@euro", "deu"])
def test_catalog_for_a_variant_of_the_target_is_accepted(language):
    source = f'msgid ""\nmsgstr "Language: {language}\\n"\n\nmsgid "dog"\nmsgstr ""\n'
    assert translate_po(source, FakeTranslator(replace_dog)).endswith('msgstr "Hündin"\n')


@pytest.mark.parametrize(
    "entry",
    ['msgid "a " "dog"\nmsgstr "" ""', 'msgid "a dog" msgstr ""', 'msgid "a dog"\nmsgstr "" # b'],
)
def test_entry_layouts_of_msgfmt_are_accepted(entry):
    catalog = compile_catalog(translate_po(entry, FakeTranslator(replace_dog)))
    assert catalog.gettext("a dog") == "a Hündin"


def test_each_domain_is_a_catalog(tmp_path):
    source = "".join(f'domain "{name}"\nmsgid "dog"\nmsgstr ""\n\n' for name in "ab")
    result = translate_po(source, FakeTranslator(replace_dog)).encode()
    subprocess.run(["msgfmt", "--use-fuzzy", "-"], input=result, cwd=tmp_path, check=True)
    for name in "ab":
        data = io.BytesIO((tmp_path / f"{name}.mo").read_bytes())
        assert gettext.GNUTranslations(data).gettext("dog") == "Hündin"
