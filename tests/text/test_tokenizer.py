import io

import pytest
import sentencepiece
from hypothesis import example, given
from hypothesis import strategies as st

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.lines import normalize_line
from srcmtm.text.tokenizer import Tokenizer

CORPUS = ["A dog <mask> runs.", "Ein <unk> Hund <LEN> <0x41> läuft. \ufffd"] * 5


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.train(CORPUS, 8000)


def test_small_corpus_gives_a_smaller_vocabulary(tokenizer):
    assert 256 < tokenizer.piece_count < 500
    assert tokenizer.size % 64 == 0


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\0")))
@example(text="10² ™ ＡＢ！ 😀 ▁a▁ <mask> <LEN> <unk> <0x41> <s>")
def test_encode_and_decode_round_trip(tokenizer, text):
    (ids,) = tokenizer.encode([normalize_line(text)])
    assert tokenizer.decode(ids) == normalize_line(text)
    assert all(0 < token < tokenizer.piece_count for token in ids)


@given(data=st.data())
def test_allowed_ids_decode_to_one_normalized_line(tokenizer, data):
    allowed_ids = sorted(set(range(tokenizer.size)) - set(tokenizer.get_banned_ids()))
    text = tokenizer.decode(data.draw(st.lists(st.sampled_from(allowed_ids), max_size=30)))
    assert text == normalize_line(text)
    assert not {"\ufffd", "\0", "\n", "⁇"} & set(text)
    assert max(allowed_ids) < tokenizer.mask_id


def test_corpus_with_more_characters_than_pieces_round_trips():
    lines = ["".join(chr(0x4E00 + 20 * row + column) for column in range(20)) for row in range(100)]
    tokenizer = Tokenizer.train(lines, 400)
    assert tokenizer.piece_count <= 400
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(lines)] == lines


def test_external_sentencepiece_model_is_supported():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a dog runs"] * 9), model_writer=model, vocab_size=12, minloglevel=2
    )
    tokenizer = Tokenizer(model.getvalue())
    assert tokenizer.decode(tokenizer.encode(["a dog"])[0]) == "a dog"
    assert tokenizer.get_banned_ids()[:4] == [0, 1, 2, 12]  # <unk>, <s>, </s> and <mask>


@pytest.mark.parametrize("suffix", [" ▅", "▅", " word" * 1000], ids=["mark", "attached", "long"])
def test_training_uses_lines_that_sentencepiece_skips(suffix):
    lines = [f"the dog runs {index}{suffix}" for index in range(20)]
    tokenizer = Tokenizer.train(lines, 400)
    assert len(tokenizer.encode_line("the dog runs")) == 3
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(lines)] == lines


def test_vocabulary_is_independent_of_thread_count():
    single_threaded, multi_threaded = (
        Tokenizer.train(CORPUS, 400, threads) for threads in (1, 1025)
    )
    assert single_threaded.encode(CORPUS) == multi_threaded.encode(CORPUS, 1025)


def test_corpus_of_reserved_symbols_is_rejected():
    with pytest.raises(SrcmtmError, match="no words"):
        Tokenizer.train(["▅", "▅ ▁"], 400)
