import pytest

from srcmtm import SrcmtmError, translate_document
from tests.support.documents import FakeTranslator, LookupTranslator, replace_dog

VTT = """\
WEBVTT - A cat
Language: en

STYLE
::cue(.cat) { color: red }

NOTE A cat

cat-1
00:01.000 --> 00:02.000 align:start
<v Cat>A <c.cat>dog</c> &amp; a <00:01.500>dog.

00:03.000 --> 00:04.000

00:05.000 --> 00:06.000
- <i>A dog?</i>
- CAT: A dog!
"""


def make_srt(*texts, step=2):
    return "\n".join(
        f"{n + 1}\n00:00:{step * n:02},000 --> 00:00:{step * n + 1:02},500 X1:4\n{text}\n"
        for n, text in enumerate(texts)
    )


def test_vtt_keeps_its_blocks_settings_and_tags():
    translator = FakeTranslator(lambda text: replace_dog(text).lower().replace("a ", "A "))
    expected = replace_dog(VTT).replace("Hü", "hü").replace("; a", "; A").replace(": en", ": de")
    assert translate_document(translator, VTT, "vtt") == expected


def test_srt_is_read_as_editors_save_it():
    source = make_srt("{\\an8}A dog & a <3.", "♪ dog ♪", "17", "[dog]")
    for text in (source, source.rstrip(), source.replace("\n\n", "\n")):
        saved = text.replace("\n", "\r\n").encode("utf-8-sig")
        assert translate_document(FakeTranslator(replace_dog), saved, "srt") == replace_dog(text)


@pytest.mark.parametrize(
    ("cues", "sentence", "translation", "expected"),
    [
        (["aa bb\ncc dd."], "aa bb cc dd.", "w x y z.", ["w x\ny z."]),
        (["aa bb", "Cc dd."], "aa bb Cc dd.", "w x y z.", ["w x", "y z."]),
        (["aa bb", "cc dd."], "aa bb cc dd.", "v, w x y z.", ["v,", "w x y z."]),
        (["<i>aa</i>", "<i>bb.</i>"], "aa bb.", "x y.", ["<i>x</i>", "<i>y.</i>"]),
        (
            ["a <b>b</b> c", "d e f g."],
            "a <0>b</0> c d e f g.",
            "<0>x y.</0>",
            ["<b>x</b>", "<b>y.</b>"],
        ),
        (["<i>aa\nbb.</i>"], "aa bb.", "x.", ["<i>x.</i>"]),
        (["e\u0301" * 3, "bbbbb."], "e\u0301" * 3 + " bbbbb.", "u v w x y z.", ["u v", "w x y z."]),
        (["aa", "bb."], "aa bb.", "x.", ["x.", "x."]),
        (["aa", "bb."], "aa bb.", "犬が走る。", ["犬が", "走る。"]),
    ],
)
def test_sentence_is_translated_whole_and_spread_back(cues, sentence, translation, expected):
    translator = LookupTranslator({sentence: translation})
    assert translate_document(translator, make_srt(*cues), "srt") == make_srt(*expected)
    assert translator.batches == [[sentence]]


def test_sentence_ends_at_a_full_stop_a_speaker_or_a_pause():
    translator = FakeTranslator()
    translate_document(translator, make_srt("a.\nB\n- c", "d.", step=10), "srt")
    assert translator.batches == [["a.", "B", "c", "d."]]


@pytest.mark.parametrize(
    ("format", "source", "message"),
    [
        ("srt", "A dog", "not valid srt"),
        ("srt", make_srt("a", "b").replace("02,000", "2"), "not valid srt: line 5"),
        ("vtt", make_srt("a"), "not valid vtt"),
    ],
)
def test_invalid_files_are_rejected(format, source, message):
    with pytest.raises(SrcmtmError, match=message):
        translate_document(FakeTranslator(), source, format)
