"""Each format through a real Translator."""

import subprocess
import sys

import pytest

from srcmtm import SrcmtmError, Translator, translate_document
from srcmtm.documents.formats import MAX_DOCUMENT_SIZE, get_format
from tests.support.copying import CopySearch

SOURCE, TARGET = "The dog sees the cat.", "Der Hund sieht die Katze."


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained)


def test_html_text_is_translated_and_code_is_not(translator):
    page = (
        '<!DOCTYPE html>\n<title>@</title><script>a < "The dog"</script><!-- The dog -->\n'
        '<table><tr><td title="@" class="The dog">@<td>17</table><p translate="no">The dog</p>\n'
    )
    result = translate_document(translator, page.replace("@", SOURCE), "html")
    assert result == page.replace("@", TARGET)


def test_markdown_text_is_translated_and_code_is_not(translator):
    page = "# @\n\n> - **@**\n\n| [@](a) | `The dog` |\n|-|-|\n| ![@](b) | 17 |\n\n    The dog\n"
    result = translate_document(translator, page.replace("@", SOURCE), "markdown")
    assert result == page.replace("@", TARGET)


def test_po_message_keeps_its_layout_and_directives(translator):
    source = f'#, c-format\nmsgid "\\n  {SOURCE}\\n%-5lu\\n"\nmsgstr ""\n'
    result = translate_document(translator, source, "po")
    assert result.endswith(f'msgstr ""\n"\\n"\n"  {TARGET}\\n"\n"%-5lu\\n"\n')


def test_xliff_target_keeps_its_inline_elements(translator):
    content = '<pc id="1">@</pc> <ph id="2"/>'
    source = f"<source>{content.replace('@', SOURCE)}</source>"
    document = f'<xliff version="2.0"><file><unit><segment>{source}</segment></unit></file></xliff>'
    result = translate_document(translator, document, "xliff")
    assert f"{source}<target>{content.replace('@', TARGET)}</target>" in result


def test_page_may_be_larger_than_a_line(translator):
    page = f"<script>{'a' * 300_000}</script><p>@" * 4
    result = translate_document(translator, page.replace("@", SOURCE), "html")
    assert result == page.replace("@", TARGET)


@pytest.mark.parametrize(
    ("document", "format", "options", "message"),
    [
        ("a", "docx", {}, "one of html, markdown, po, xliff"),
        ("a", "html", {"markup": "text"}, "markup does not apply"),
        (None, "html", {}, "larger than the limit"),
    ],
)
def test_invalid_arguments_are_rejected(translator, document, format, options, message):
    with pytest.raises(SrcmtmError, match=message):
        translate_document(
            translator, document or b"a" * (MAX_DOCUMENT_SIZE + 1), format, **options
        )


def test_format_is_chosen_by_suffix():
    names = ["a.HTML", "a.b/README.md.gz", "de.pot", "a.sdlxliff", "a.md.txt", "a.gz", "-"]
    assert list(map(get_format, names)) == ["html", "markdown", "po", "xliff", None, None, None]


def test_no_format_imports_torch_and_the_command_imports_no_format():
    script = """
import sys, srcmtm.cli.app
assert not {"lxml", "polib", "pyromark", "babel"} & sys.modules.keys()
from srcmtm.documents import html, json, markdown, po, subtitles, xliff
assert not {"torch", "babel"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("format", "document"),
    [
        ("html", "<h1>A &lt; dog</h1><p>A <b>big\n  dog</b> sees <code>a</code>.<br>It runs."),
        ("markdown", "> A *big\n> dog*[^1] sees `a` or [a cat](b).\n\n[^1]: A \\* dog\n"),
    ],
)
def test_copying_search_reproduces_the_document(translator, format, document):
    assert translate_document(translator, document, format, search=CopySearch()) == document


@pytest.mark.parametrize("format", ["html", "markdown"])
@pytest.mark.parametrize("broken", ['<div class="a>The dog</div>', "<!-- The dog"])
def test_markup_that_cannot_be_parsed_stays_and_is_reported(translator, format, broken):
    with pytest.raises(SrcmtmError, match="\nline 3: ") as raised:
        translate_document(translator, f"<p>{SOURCE}</p>\n\n<p>{broken}\n", format)
    assert raised.value.document == f"<p>{TARGET}</p>\n\n<p>{broken}\n"


@pytest.mark.parametrize(
    ("format", "template"),
    [
        ("json", '{"a": "@", "date": "MMM d, yyyy"}'),
        ("srt", "1\n00:00:01,000 --> 00:00:02,000\n<i>@</i>\n"),
        ("vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n<v Anna>@\n"),
        ("markdown", '!!! note "@"\n\n    {% if a %}@{% endif %}\n\n[@]({{< ref "a.md" >}})'),
    ],
)
def test_only_prose_is_translated(translator, format, template):
    result = translate_document(translator, template.replace("@", SOURCE), format)
    assert result == template.replace("@", TARGET)


def test_date_pattern_msgid_is_copied(translator):
    result = translate_document(translator, 'msgid "MMM d, yyyy"\nmsgstr ""\n', "po")
    assert result.endswith('msgstr "MMM d, yyyy"\n')
