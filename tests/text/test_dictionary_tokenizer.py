from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import SrcmtmError, Translator, export, load_settings, train
from srcmtm.model.folder import load_tokenizer
from srcmtm.text.dictionary_tokenizer import DictionaryTokenizer
from srcmtm.text.lines import encode_lines, normalize_line, read_lines
from tests.support.copying import CopySearch
from tests.support.runs import MINIMAL_SETTINGS


def cut_line(line, style):
    """Cuts each word into subwords of 3 characters."""
    words = [[word[n : n + 3] for n in range(0, len(word), 3)] for word in line.split()]
    return " ".join("@@ ".join(word) if style == "@@" else "▁" + " ".join(word) for word in words)


def make_dictionary(lines):
    counts = Counter(" ".join(lines).split())
    return encode_lines(f"{piece} {count}" for piece, count in counts.most_common())


@pytest.fixture(scope="module", params=["@@", "▁"])
def style(request):
    return request.param


@pytest.fixture(scope="module")
def translator(style, corpus, tmp_path_factory):
    directory, all_lines = tmp_path_factory.mktemp("subwords"), []
    for side in ("en", "de"):
        lines = [cut_line(line, style) for line in read_lines(corpus / f"train.{side}")]
        (directory / f"train.{side}").write_bytes(encode_lines(lines))
        all_lines += lines
    (directory / "dict.txt").write_bytes(
        make_dictionary([*all_lines, cut_line("&quot; 1,500 . @-@", style)])
    )
    paths = {"data.src": "train.en", "data.tgt": "train.de", "data.tokenizer": "dict.txt"}
    changes = MINIMAL_SETTINGS | {key: directory / name for key, name in paths.items()}
    train(load_settings("tiny", overrides=changes), directory / "run")
    export(directory / "run", directory / "export")
    return Translator.load(directory / "export")


@given(text=st.text("abcé犬<> "))
def test_unknown_subwords_survive_a_round_trip(style, text):
    tokenizer = DictionaryTokenizer(make_dictionary([cut_line("abca b cab", style), "<unk>"]))
    for line in (text, cut_line(text, style)):
        assert tokenizer.decode(tokenizer.encode_line(line)) == normalize_line(text)


def test_output_is_merged(translator, style, corpus):
    lines = [cut_line(line, style) for line in read_lines(corpus / "train.en")[:5]]
    assert all(text and style not in text for text in translator.translate(lines))


def test_model_reads_exactly_the_given_subwords(translator, style):
    text, search = "The dog . The &quot; 1,500 @-@ dog .", CopySearch()
    line = cut_line(text, style)
    assert translator.translate([line], search=search) == [text]
    assert [[*map(translator.tokenizer.get_piece, ids)] for ids in search.sources] == [line.split()]
    (result,) = translator.translate_detailed([line], search=search)
    assert [word.word for word in result.hypotheses[0].words] == text.split()


def test_word_with_unknown_characters_is_copied(translator, style):
    search = CopySearch()
    assert translator.translate([cut_line("The Łódź dog", style)], search=search) == [
        "The Łódź dog"
    ]
    assert "Ł" not in search.texts[0]


def test_invalid_dictionary_line_is_reported(tmp_path):
    (tmp_path / "dict.txt").write_text("a 2\nb\n")
    with pytest.raises(SrcmtmError, match="line 2 is not a subword and its count"):
        load_tokenizer(tmp_path / "dict.txt")
