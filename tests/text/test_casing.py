import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm.text.casing import truecase_sentence
from srcmtm.text.tokenizer import Tokenizer

SENTENCES = [
    "The dog's owner runs in the park with Anna Smith.",
    "Today I visit the NATO office in Paris.",
    "Meet Anna Smith",
    "Thank you, Mr Smith.",
    "Dog",
]
TOKENIZER = Tokenizer.train(SENTENCES, 500)


@pytest.mark.parametrize("sentence", SENTENCES)
@pytest.mark.parametrize("recase", [str, str.upper])
def test_truecasing_restores_upper_case_and_keeps_normal_case(sentence, recase):
    assert truecase_sentence(recase(sentence), TOKENIZER, "en") == sentence


@pytest.mark.parametrize(
    "title", [SENTENCES[0].title(), "The Dog's Owner Runs in the Park with Anna Smith."]
)
def test_truecasing_restores_title_case(title):
    assert truecase_sentence(title, TOKENIZER, "en") == SENTENCES[0]


@given(st.text("ABİẞΣǅ1'. \ufffc"))
def test_truecasing_changes_only_letter_case(text):
    recased = truecase_sentence(text, TOKENIZER, "de")
    assert len(recased) == len(text)
    assert recased.casefold() == text.casefold()


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [("The NATO runs in the PARK.", "The NATO runs in the park."), ("请插入USB", "请插入USB")],
)
def test_upper_case_word_changes_only_if_the_corpus_has_it_in_lower_case(sentence, expected):
    assert truecase_sentence(sentence, TOKENIZER, "en") == expected
