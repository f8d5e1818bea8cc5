from hypothesis import given
from hypothesis import strategies as st

from srcmtm.text.marks import MARKS, Term, encode_marked_lines, encode_with_terms, mark_terms
from srcmtm.text.tokenizer import Tokenizer

TOKENIZER = Tokenizer.train(["A red couch is here.", "Ein rotes Sofa ist hier."], 320)


def find_marks(ids):
    return [token - TOKENIZER.blank_id for token in ids if token >= TOKENIZER.piece_count]


def test_training_and_inference_encode_terms_identically():
    source, terms = "A red couch.", [Term(6, 11, "Sofa"), Term(0, 1, "Ein")]
    ids = encode_with_terms(TOKENIZER, source, terms)
    assert find_marks(ids) == [1, 2, 3] * 2
    assert TOKENIZER.decode(ids) == "A Ein red couch Sofa ."
    lines = [mark_terms(source, terms), source]
    assert encode_marked_lines(TOKENIZER, lines) == [ids, TOKENIZER.encode_line(source)]


@given(st.text("ab " + "".join(MARKS), min_size=1))
def test_text_never_encodes_to_a_mark_id(text):
    assert find_marks(TOKENIZER.encode_line(text)) == []
    assert find_marks(encode_with_terms(TOKENIZER, text, [Term(0, 1, text)])) == [1, 2, 3]
