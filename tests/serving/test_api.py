"""The routes, as LibreTranslate's clients use them."""

import json
from urllib.error import HTTPError
from urllib.parse import urlencode

import pytest
from hypothesis import given
from hypothesis import strategies as st
from libretranslatepy import LibreTranslateAPI

from srcmtm.serving import downloads
from tests.support.servers import PAIR, UppercaseTranslator, run_server, wait_until

ENGLISH, GERMAN = "The children are playing in the street.", "Die Kinder spielen auf der Straße."
FRENCH = "Un chien court dans le parc."
JSON, FORM = "application/json", "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data; boundary=edge"
PART = b'--edge\r\nContent-Disposition: form-data; name="q"\r\n\r\n'


@pytest.fixture(scope="module")
def client():
    with run_server(UppercaseTranslator()) as client:
        yield client


def test_libretranslate_client_is_compatible(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with run_server(UppercaseTranslator(), api_key="schlüssel") as client:
        api = LibreTranslateAPI(client.url, "schlüssel")
        assert api.translate("Zoë & a + b\n\nc", "en", "de") == "ZOË & A + B\n\nC"
        assert api.translate(ENGLISH, "auto", "de") == ENGLISH.upper()
        assert [entry["language"] for entry in api.detect(GERMAN)] == ["de", "en"]
        assert api.languages() == [
            {"code": "en", "name": "English", "targets": ["de"]},
            {"code": "de", "name": "German", "targets": []},
        ]
        for key, text, status in (("wrong", "a", 403), (None, "a", 400), (None, "a" * 10**7, 413)):
            with pytest.raises(HTTPError) as error:
                LibreTranslateAPI(client.url, key).translate(text, "en", "de")
            assert error.value.code == status and json.load(error.value)["error"]


@given(st.text(min_size=1).filter(lambda text: "bad" not in text))
def test_all_request_encodings_give_the_same_response(client, text):
    form = urlencode({"q": text, **PAIR})
    responses = [
        client.translate(text),
        client.send("POST", "/translate", form, {"Content-Type": FORM}),
        client.send("POST", f"/translate?{form}"),
        client.post_multipart("/translate", q=text, **PAIR),
    ]
    assert [response.json for response in responses] == [{"translatedText": text.upper()}] * 4


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        (FORM, "q=Zoë&source=en&target=de"),
        (f"{JSON}; charset=UTF-8", '\ufeff{"q": "Zoë", "source": "en", "target": "de"}'),
        (JSON, '{"q": "Zoë", "source": "EN-us", "target": "de_AT", "format": null, "secret": 1}'),
    ],
)
def test_bom_and_regional_codes_are_accepted(client, content_type, body):
    response = client.send("POST", "/translate", body.encode(), {"Content-Type": content_type})
    assert response.json == {"translatedText": "ZOË"}


def test_list_request_gives_a_list_response(client):
    assert client.translate(["a", "", "b\nc"]).json == {"translatedText": ["A", "", "B\nC"]}
    assert client.translate(["a"]).json == {"translatedText": ["A"]}
    repeated = client.send("POST", "/translate", "q=a&q=b&source=en&target=de")
    assert repeated.json == {"translatedText": ["A", "B"]}


def test_alternatives_are_returned_up_to_the_limit(client):
    assert client.translate("abcd", alternatives="2").json == {
        "translatedText": "ABCD",
        "alternatives": ["ABCD!", "ABCD!!"],
    }
    assert client.translate(["a", "a\n\nbc"], alternatives=2).json == {
        "translatedText": ["A", "A\n\nBC"],
        "alternatives": [[], ["A\n\nBC!"]],
    }
    assert len(client.translate("a" * 50, alternatives=10**6).json["alternatives"]) == 10


def test_auto_source_keeps_text_in_the_target_language(client):
    response = client.translate([ENGLISH, GERMAN, "Hand", ENGLISH * 50], source="auto").json
    assert response["translatedText"] == [ENGLISH.upper(), GERMAN, "HAND", ENGLISH.upper() * 50]
    assert [entry["language"] for entry in response["detectedLanguage"]] == ["en", "de", "en", "en"]
    single = client.translate(ENGLISH, source="auto").json["detectedLanguage"]
    assert single["language"] == "en" and 90 < single["confidence"] <= 100
    assert client.translate(GERMAN, source="de").json == {"translatedText": GERMAN}


def test_undetectable_language_is_translated_and_other_script_is_rejected():
    with run_server(UppercaseTranslator(), ("tlh", "zh-Hans")) as client:
        assert client.translate("a", source="auto", target="zh").json == {
            "translatedText": "A",
            "detectedLanguage": {"confidence": 0, "language": "tlh"},
        }
        assert client.translate("a", source="tlh", target="zh-Hant").status == 400


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"q": ""}, "q is missing"),
        ({"q": 5}, "q must be"),
        ({"q": ["a", None]}, "q must be"),
        ({"q": ["a", "b\nc\nbad"]}, "text 2 of q, line 3: it is bad"),
        ({"source": None}, "source is missing"),
        ({"target": ["de"]}, "target must be"),
        ({"target": "fr"}, "en to fr is not supported"),
        ({"target": "\ud800 ?"}, "is not supported"),
        ({"source": "de", "target": "en"}, "this server translates en to de"),
        ({"target": "lb"}, "en to lb is not supported"),
        ({"target": "gsw"}, "en to gsw is not supported"),
        ({"source": "und"}, "und to de is not supported"),
        ({"glossary": {"dog": "Köter"}}, "there is no parameter glossary"),
        ({"alternative": 2}, "did you mean alternatives?"),
        ({"format": "pdf"}, "format must be"),
        ({"alternatives": "many"}, "alternatives must be"),
        ({"alternatives": float("inf")}, "alternatives must be"),
    ],
)
def test_invalid_parameter_error_names_it(client, overrides, message):
    response = client.translate(**{"q": "a"} | overrides)
    assert response.status == 400 and message in response.json["error"]


@pytest.mark.parametrize(
    ("content_type", "body", "message"),
    [
        (JSON, b"{", "not valid JSON"),
        (JSON, b"[" * 100_000, "not valid JSON"),
        (JSON, b'["a"]', "JSON object"),
        (JSON, '{"q": "a"}'.encode("utf-16"), "UTF-8"),
        (FORM, b'{"q": "a"}', "Content-Type: application/json"),
        (FORM, b"q=M%E4nner", "UTF-8"),
        (FORM, b"q=a&" * 10_000, "as JSON"),
        (MULTIPART, PART + b"M\xe4nner\r\n--edge--\r\n", "UTF-8"),
        (MULTIPART, PART + b"cut off", "its end is missing"),
        (MULTIPART, b"no parts", "not valid multipart"),
        ("multipart/form-data", PART, "not valid multipart"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_body_error_states_the_cause(client, content_type, body, message):
    response = client.send("POST", "/translate", body, {"Content-Type": content_type})
    assert response.status == 400 and message in response.json["error"]


VALUES = st.recursive(
    st.none() | st.floats() | st.text() | st.sampled_from(["en", "de", "auto", "html", "x-a", 2]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=1),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from(["q", *PAIR, "format", "alternatives"]), VALUES))
def test_arbitrary_parameters_cause_no_server_error(client, overrides):
    response = client.translate(**{"q": "a"} | overrides)
    assert {200: "translatedText", 400: "error"}[response.status] in response.json


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/translate", 405), ("GET", "/download_file/a.txt", 404), ("POST", "/suggest", 403)],
)
def test_http_errors_are_json(client, method, path, status):
    response = client.send(method, path)
    assert response.status == status and response.json["error"]


def test_frontend_settings_match_the_server():
    with run_server(UppercaseTranslator(), max_bytes=4096) as client:
        settings = client.send("GET", "/frontend/settings").json
        assert settings["language"]["target"] == {"code": "de", "name": "German"}
        assert not settings["keyRequired"]
        assert {".txt", ".html", ".md", ".po"} <= {*settings["supportedFilesFormat"]}
        assert client.translate("😀" * settings["charLimit"]).status == 200


def test_text_file_is_translated_by_line(client):
    file = "../my Zoë.TXT", "\ufeffa dog\r\n\r\nZoe\u0308".encode()
    response = client.download(
        client.post_multipart("/translate_file", file, source="auto", target="de")
    )
    assert response.body.decode() == "A DOG\n\nZOË\n"
    assert (
        response.headers["Content-Disposition"] == "attachment; filename*=UTF-8''.._my_Zo%C3%AB.TXT"
    )


def test_text_file_keeps_indents_and_tabs(client):
    text = "  a dog\n\tb\tc  \n"
    response = client.post_multipart("/translate_file", ("a.txt", text.encode()), **PAIR)
    assert client.download(response).body.decode() == text.upper()


@pytest.mark.parametrize(
    ("text", "language"),
    [(FRENCH, "fr"), ("El perro corre en el parque.", "es"), ("Собака быстро бежит домой.", "ru")],
)
def test_auto_source_rejects_a_third_language(client, text, language):
    pair = {"source": "auto", "target": "de"}
    responses = {
        "q": client.translate(f'<p class="first">{text}</p>', format="html", **pair),
        "text 2 of q": client.translate([ENGLISH, text], **pair),
        "the file": client.post_multipart("/translate_file", ("a.md", text.encode()), **pair),
    }
    for name, response in responses.items():
        assert response.status == 400
        assert response.json["error"].startswith(f"{name} is detected as {language},")
    assert client.post("/detect", q=text).json[0]["language"] == language


@pytest.mark.parametrize(
    ("served", "name", "accepted", "rejected"),
    [
        ("zh-Hant", "Chinese (Traditional)", ["zt", "ZT", "zh-TW"], ["zh", "ja"]),
        ("pt-BR", "Portuguese (Brazil)", ["pb", "pt", "pt_br"], ["gl"]),
        ("no", "Norwegian", ["nb"], ["da"]),
        ("sr", "Serbian", ["sr-Cyrl"], ["sr-Latn"]),
        ("he", "Hebrew", ["iw"], ["yi"]),
    ],
)
def test_language_codes_and_names(served, name, accepted, rejected):
    with run_server(UppercaseTranslator(), ("en", served)) as client:
        assert client.send("GET", "/languages").json[1]["name"] == name
        for code in accepted + rejected:
            status = client.translate("a", source="AUTO", target=code).status
            assert status == (200 if code in accepted else 400), code


def test_locale_file_keeps_its_keys(client):
    response = client.post_multipart("/translate_file", ("a.json", b'{"a": "a dog"}'), **PAIR)
    assert client.download(response).body == b'{"a": "A DOG"}'


def test_partly_translated_file_is_an_error_with_a_download(client):
    response = client.post_multipart("/translate_file", ("a.md", b"# a dog\n\nbad\n"), **PAIR)
    assert response.status == 400 and "line 3: it is bad" in response.json["error"]
    assert client.download(response).body == b"# A DOG\n\nbad\n"


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (None, "must be one file"),
        (("a.docx", b"a"), "must end in"),
        (("a.txt", b"a\nM\xe4nner"), "line 2: not UTF-8"),
        (("a.xlf", b"<xliff"), "XML"),
        (("a.xlf", b'<xliff version="2.0" srcLang="fr"/>'), "srcLang is fr"),
    ],
)
def test_invalid_file_error_states_the_cause(client, file, message):
    response = client.post_multipart("/translate_file", file, **PAIR)
    assert response.status == 400 and message in response.json["error"]


def test_downloads_are_evicted_by_capacity_and_ttl(monkeypatch):
    with run_server(UppercaseTranslator(), max_bytes=400) as client:
        responses = [
            client.post_multipart("/translate_file", ("a.txt", b"a"), **PAIR) for _ in range(60)
        ]
        assert [client.download(responses[n]).status for n in (0, 30, -1)] == [404, 200, 200]
        monkeypatch.setattr(downloads, "TTL_SECONDS", 0.01)
        expiring = client.post_multipart("/translate_file", ("a.txt", b"a"), **PAIR)
        wait_until(lambda: client.download(expiring).status == 404)


def test_cors_allows_only_the_listed_origins(client):
    preflight = {"Origin": "https://shop.example", "Access-Control-Request-Method": "POST"}
    header = "Access-Control-Allow-Origin"
    assert header not in client.send("OPTIONS", "/translate", headers=preflight).headers
    with run_server(UppercaseTranslator(), origins=[preflight["Origin"]]) as cors_client:
        for method in ("OPTIONS", "POST"):
            assert (
                cors_client.send(method, "/translate", None, preflight).headers[header]
                == preflight["Origin"]
            )
