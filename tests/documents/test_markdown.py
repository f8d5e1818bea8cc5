import html

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from srcmtm import SrcmtmError, translate_document
from tests.support.documents import FakeTranslator, LookupTranslator, replace_dog

PARSER = MarkdownIt().enable(["table", "strikethrough"])  # Independent of the adapter's parser.
PAGE = """\
---
title: A dog
author: A cat
---
# A dog #

A dog
=====

> 1. A *dog* and a __dog__,
>    a [dog](cat.html 'A "cat"') or a ~~dog~~\\
>    \\*dog\\* `cat` <b class=cat>dog</b> <https://cat.example> ![A dog](cat.png)[^cat]
>
>    <div>
>    A dog
>    </div>

- [x] A dog in snake_case, $cat$ and https://example.org/~a_b_

| dog | a \\| dog |
|:----|---------:|
| 1.  | [dog][cat] [cat] |

```cat
cat
```

    cat

<!-- cat -->

!!! cat
    A dog

:::cat
A dog
{% cat %}
:::

<div translate="no">
cat

A *cat*

</div>

[cat]: /cat
[^cat]: A dog.
"""


def translate_markdown(page, translator):
    return translate_document(translator, page, "markdown")


def render_html(page):
    return PARSER.render(page).split()


def test_only_the_words_change_and_in_one_batch():
    translator = FakeTranslator(replace_dog)
    assert translate_markdown(PAGE, translator) == replace_dog(PAGE)
    (batch,) = translator.batches
    assert batch.count("A dog") == 1
    assert translate_markdown(
        PAGE, FakeTranslator(lambda text: text.replace("cat", "Katze"))
    ) == PAGE.replace(" [cat] |", " [Katze][cat] |")


@pytest.mark.parametrize("saved", [PAGE.encode("utf-8-sig"), PAGE.replace("\n", "\r\n").encode()])
def test_bom_and_crlf_are_accepted(saved):
    assert translate_markdown(saved, FakeTranslator(replace_dog)) == replace_dog(PAGE)


def test_shortcut_link_keeps_its_target():
    page = "[dog], *[dog][]* ![dog]\n\n[dog]: /a\n"
    assert translate_markdown(page, FakeTranslator(replace_dog)) == (
        "[Hündin][dog], *[Hündin][dog]* ![Hündin][dog]\n\n[dog]: /a\n"
    )


@pytest.mark.parametrize(
    ("page", "translation", "expected"),
    [
        ("_a_ b", "<0>Hunde</0>hütte", "*Hunde*hütte"),
        ("**a** b", "x<0> y </0>z", "x **y** z"),
        ("**a** b", "犬<0>「猫」</0>犬", "犬<strong>「猫」</strong>犬"),
        ("[a](u) b", "x!<0>y</0>", "x\\![y](u)"),
    ],
)
def test_emphasis_and_links_parse_between_any_characters(page, translation, expected):
    assert translate_markdown(page, LookupTranslator({"<0>a</0> b": translation})) == expected


words = st.sampled_from(["dog", "a dog", "é", "1.", "\\*", "&amp;", "&lt;b", "a_b", "`c`", "<br>"])
inlines = st.recursive(
    words,
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            ["*{}*", "__{}__", "[{}](/u)", "![{}](/u)", "<i>{}</i>", "{} {}", "{}\n{}"]
        ),
        inner,
        inner,
    ),
    max_leaves=6,
)
blocks = st.recursive(
    st.builds(str.format, st.sampled_from(["a {}", "# a {}", "h|h\n-|-\na {}|dog"]), inlines),
    lambda inner: st.one_of(
        inner.map(lambda block: "> " + block.replace("\n", "\n> ")),
        inner.map(lambda block: "- " + block.replace("\n", "\n  ")),
        st.builds("{}\n\n{}".format, inner, inner),
    ),
    max_leaves=4,
)


@settings(max_examples=200)
@given(blocks)
@example("a ![![dog](/u)](/u)")
def test_round_trip_preserves_the_rendered_html(page):
    assert translate_markdown(page, FakeTranslator()) == page
    assert render_html(translate_markdown(page, FakeTranslator(replace_dog))) == render_html(
        replace_dog(page)
    )


symbols = st.lists(st.sampled_from([*"\\`*_[]()<>&#!|~$-+=:. 1a", "&amp;", "<b>", "[r]", "---"]))


@settings(max_examples=300)
@given(
    st.sampled_from(
        ["{}", "# {}", "- {}", "> a\n> {}", "a|b\n-|-\n{}|c", "[{}](/u)", "**{}** * _"]
    ),
    symbols.map("".join).map(str.strip).filter(bool),
)
def test_model_output_is_escaped(template, text):
    page = template.format("dog") + "\n\n[r]: /r\n"
    translator = FakeTranslator(lambda chunk: chunk.replace("dog", html.escape(text, quote=False)))
    expected = PARSER.render(page).replace("dog", html.escape(text, quote=False))
    assert render_html(translate_markdown(page, translator)) == expected.split()


def test_failed_unit_is_unchanged_and_reported():
    translator = LookupTranslator({"a": SrcmtmError("no text"), "<0>b</0>": "B", "c": "C"})
    with pytest.raises(SrcmtmError, match=r"line 1: no text\nline 3: .*inline markup") as raised:
        translate_markdown("a\n\n*b*\n\nc\n", translator)
    assert raised.value.document == "a\n\n*b*\n\nC\n"


def test_deep_nesting_is_rejected():
    with pytest.raises(SrcmtmError, match="nested more than"):
        translate_markdown(">" * 5000 + " a", FakeTranslator())


@pytest.mark.parametrize(
    "template",
    [
        '[@]({{< ref "dog/a b.md" >}}) and {{< icon dog >}} @',
        "{{< highlight go >}}\ndog := 1\n\n*dog*\n{{< /highlight >}}\n\n@",
        "{% highlight ruby %}\ndog\n{% endhighlight %}\n@",
        '{{< figure\n  src="dog"\n>}}\n@\n',
        "{% if dog %}@{% else %}{{ dog | a_b }} @{% endif %} <% if (dog < 1) { %>@<% } %>",
        "import dog from 'theme/dog';\nimport {\n  dog,\n} from 'a';\n\n@",
        "export const dog = {\n  a: 1,\n};\n\n@\n\nimport @ from home",
        '=== "dog"\n\n    @\n\n    ```\n    dog\n    ```\n\n=== "dog"\n    @\n    @\n',
        '!!! dog "@"\n\n    @\n\n    ???+ dog\n\n        - @\n\n@\n\n    dog\n',
        ":::dog[@]{.dog}\n@\n:::\n\n::: dog @\n@\n:::\n\n::: {.dog}\n",
        "> [!dog] @\n> @\n\n> [!NOTE]\n> @\n",
        '[@](dog.md){target="_dog"} ![@](dog){ width=dog } *@*{.dog}\n{: .dog}\n\n# @ {#dog}',
        "@\n:   @\n    @\n\n    @\n\n: @\n",
        "@\n\n---\n@\n\n@: @\n---\n",
        "---\n@\n\n---\n",
        "A hat is $5 and @ is US$10.\n\n$dog$ @",
        "@ \\(dog \\times k\\) \\[dog^2 + 1\\] `{{` @ `}}`",
        '[@](dog "@") ![@](dog "@") <img alt="@" src="{{ dog }}">\n\n<div title="@">\n@\n</div>',
        '---\ntitle: @ # dog\nslug: dog\ndescription: "@"\na:\n  title: dog\n---\n@',
        '+++\ntitle = "@"\nslug = "dog"\n[a]\ntitle = "dog"\n+++\n@',
    ],
)
def test_generator_syntax_stays_and_visible_text_is_translated(template):
    result = translate_markdown(template.replace("@", "A dog"), FakeTranslator(replace_dog))
    assert result == template.replace("@", "A Hündin")


def test_front_matter_stays_valid():
    page = "---\ntitle: a\ndescription: >-\n  b\n  c\nlang: en\n---\n"
    translator = LookupTranslator({"a": "x: y &amp; z", "b c": "no"})
    expected = '---\ntitle: "x: y & z"\ndescription: "no"\nlang: de\n---\n'
    assert translate_markdown(page, translator) == expected


def test_linked_heading_keeps_its_anchor():
    page = (
        "[a](#a-dogs-é) [b](#dog-1) [c](#c)\n\n# {}A *dog's* É\n# dog\n\n{}dog\n---\n# dog {{#c}}"
    )
    expected = replace_dog(page).replace("#a-Hündins", "#a-dogs").replace("#Hündin", "#dog")
    assert translate_markdown(page.format("", ""), FakeTranslator(replace_dog)) == expected.format(
        '<a id="a-dogs-é"></a>', '<a id="dog-1"></a>'
    )


def test_nesting_limit_is_100_elements():
    assert translate_markdown(">" * 99 + "dog", FakeTranslator(replace_dog)).endswith(">Hündin")
    with pytest.raises(SrcmtmError, match="more than 100 levels"):
        translate_markdown(">" * 100 + "dog", FakeTranslator())
