import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import SrcmtmError, translate_document
from tests.support.documents import FakeTranslator, LookupTranslator, replace_dog


@pytest.mark.parametrize(
    ("format", "template"),
    [
        ("json", '{\n\t"dog" : "A #",\n\t"dog": {"a": ["#", 1.50, null, "caf\\u00e9"]} }'),
        ("json", '{"$schema": "dog", "@metadata": {"authors": ["dog"]}, "a": "\\"#\\"\\n"}\n'),
        ("json", '{"a": {"message": "#", "description": "dog", "placeholders": {"b": "dog"}}}'),
        ("json", '[{"id": "dog", "defaultMessage": "#", "description": "dog"}]'),
        ("json", '{"a": "#", "b": {"message": "#", "description": "#"}}'),
        ("arb", '{"a": "A # {0}", "@a": {"description": "dog"}}'),
    ],
)
def test_only_messages_change(format, template):
    result = translate_document(FakeTranslator(replace_dog), template.replace("#", "dog"), format)
    assert result == template.replace("#", "Hündin")


@pytest.mark.parametrize(("key", "expected"), [("@@locale", "pt_BR"), ("locale", "pt-BR")])
def test_locale_follows_the_target(key, expected):
    source = json.dumps({key: "en_US", "language": "A dog"})
    result = translate_document(FakeTranslator(replace_dog, "pt-BR"), source, "arb")
    assert json.loads(result) == {key: expected, "language": "A Hündin"}


@given(st.text(min_size=1))
def test_model_output_is_escaped(text):
    result = translate_document(LookupTranslator({"b": text}), '{"a": "b"}', "json")
    assert json.loads(result) == {"a": text}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('{\n"a": "b",\n}', "line 2: not valid JSON"),
        ('{"text": "a"}\n{"text": "b"}', "give --format jsonl"),
        ('{"@@locale": "fr"}', "@@locale is fr, but the model's source language is en"),
        pytest.param("[" * 257 + "]" * 257, "more than 256 levels", id="deep"),
        pytest.param("[" * 200_000, "more than 256 levels", id="deeper"),
    ],
)
def test_invalid_files_are_rejected(source, message):
    with pytest.raises(SrcmtmError, match=message):
        translate_document(FakeTranslator(), source, "arb")
