"""A server with several models."""

from types import SimpleNamespace

import pytest

from srcmtm import SrcmtmError
from srcmtm.serving.languages import LanguagePair
from srcmtm.serving.models import create_batchers
from tests.support.servers import UppercaseTranslator, run_server

ENGLISH, FRENCH = "The children are playing in the street.", "Un chien court dans le parc."
GERMAN = "Die Kinder spielen auf der Straße."
PAIRS = [("en", "de"), ("fr", "de"), ("en", "pt-PT"), ("en", "pt-BR")]


@pytest.fixture(scope="module")
def client():
    translators = {
        pair: SimpleNamespace(
            runtime=UppercaseTranslator().runtime,
            try_translate=lambda texts, pair=pair, **_: [">".join(pair)] * len(texts),
        )
        for pair in PAIRS
    }
    with run_server(translators) as client:
        yield client


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        *((*pair, ">".join(pair)) for pair in PAIRS),
        ("fr-CA", "de-AT", "fr>de"),
        ("en", "pb", "en>pt-BR"),
        ("fr", "fr", "a"),
    ],
)
def test_languages_select_the_model(client, source, target, expected):
    assert client.translate("a", source=source, target=target).json == {"translatedText": expected}


def test_unsupported_pair_lists_the_served_ones(client):
    response = client.translate("a", source="fr", target="pt")
    assert response.status == 400 and "en to de, fr to de, en to pt-PT" in response.json["error"]


def test_languages_route_lists_all_targets(client):
    entries = client.send("GET", "/languages").json
    assert {entry["code"]: entry["targets"] for entry in entries if entry["targets"]} == {
        "en": ["de", "pt-PT", "pt-BR"],
        "fr": ["de"],
    }


def test_detection_selects_a_model_for_each_text(client):
    response = client.translate([FRENCH, GERMAN, ENGLISH], source="auto").json
    assert response["translatedText"] == ["fr>de", GERMAN, "en>de"]
    assert client.post("/detect", q=FRENCH).json[0] == {"confidence": 100, "language": "fr"}
    assert client.translate(FRENCH, source="auto", target="pt").status == 400
    file = "a.md", FRENCH.encode()
    upload = client.post_multipart("/translate_file", file, source="auto", target="de")
    assert client.download(upload).body.startswith(b"fr")


def test_each_glossary_applies_to_its_languages(tmp_path):
    tables = {"all": "en,de,fr\ndog,Hund,chien", "fr": "en,fr\ncat,chat", "none": "cow,Kuh"}
    tables["it"] = "en,it\ncat,gatto"
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text)
    translators = {LanguagePair("en", target): UppercaseTranslator() for target in ("de", "fr")}
    create_batchers(translators, {"glossary": [tmp_path / "all.csv", tmp_path / "fr.csv"]})
    glossaries = [translator.options[0]["glossary"] for translator in translators.values()]
    terms = [[term.translation for term in g.find_terms("a dog, a cat")] for g in glossaries]
    assert terms == [["Hund"], ["chien", "chat"]]
    for name, cause in ("none", "must name its languages"), ("it", "it.csv"):
        with pytest.raises(SrcmtmError, match=cause):
            create_batchers(translators, {"glossary": [tmp_path / f"{name}.csv"]})
