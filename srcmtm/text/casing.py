"""Truecasing: converts upper case and title case to the casing of the training corpus."""

import re
from collections.abc import Container

from srcmtm.text.languages import get_base_language
from srcmtm.text.tokenizer import Tokenizer

_WORD = re.compile(r"(?:(?<=\w)['’]|(?<!\w))[^\W\d_]++(?!\w)")
_UPPER_CASE_RUN = re.compile(r"[A-ZÀ-ÞΑ-ΩА-Я]{3,}")
_MAX_MINOR_WORD_LENGTH = 4  # Title case may leave a word such as `with` in lower case.
_LONG_LOWER_CASE_WORD = re.compile(rf" [a-z]\S{{{_MAX_MINOR_WORD_LENGTH}}}")


def truecase_sentence(
    sentence: str, tokenizer: Tokenizer, language: str, unseen_ids: Container[int] = ()
) -> str:
    """Recases a sentence in upper or title case, or its upper-case words. Preserves the length.

    Each word gets the spelling with the fewest subwords, which is the one that the corpus had.
    `unseen_ids` are the subwords that occurred only in the corpus's other language.
    """
    if not (is_upper_case(sentence) or _is_title_case(sentence, tokenizer)):
        return _UPPER_CASE_RUN.sub(lambda match: _truecase_word(match, tokenizer), sentence)
    code = get_base_language(language)
    first_start = next((match.start() for match in _WORD.finditer(sentence)), 0)

    def rank(spelling: str) -> tuple[int, ...]:
        # The vocabulary is shared, so ties go to lower case unless the language capitalises nouns.
        is_foreign = tokenizer.encode_line(spelling)[0] in unseen_ids
        return is_foreign, *_compute_cost(spelling, tokenizer)[: 2 if code in ("de", "lb") else 1]

    def recase(match: re.Match[str]) -> str:
        word = match[0]
        if not (word.isupper() or word.istitle() or word.islower()):
            return word  # Such as iPhone.
        if match.start() == first_start or (word, code) == ("I", "en"):
            spellings = [word.capitalize(), word]
        elif word[0].isalpha():
            spellings = [word.lower(), word.capitalize(), word]
        else:
            spellings = [word.lower()]  # The clitic of DOG'S.
        return min((new for new in spellings if len(new) == len(word)), key=rank, default=word)

    return _WORD.sub(recase, sentence)


def find_original_spellings(sentence: str, recased: str, tokenizer: Tokenizer) -> dict[str, str]:
    """Maps the lower case of each recased word that may be a name or acronym to its original."""
    pairs = ((match[0], recased[slice(*match.span())]) for match in _WORD.finditer(sentence))
    return {
        old.lower(): old
        for old, new in pairs
        if old != new and len(old) > 2 and (old.isupper() or _compute_cost(new, tokenizer)[0] > 1)
    }


def is_upper_case(sentence: str) -> bool:
    """False for `I` alone, and for a Chinese sentence that contains `USB`."""
    if not sentence.isupper():
        return False
    return sum(map(str.isupper, sentence)) > max(1, sum(map(str.isalpha, sentence)) // 2)


def _truecase_word(match: re.Match[str], tokenizer: Tokenizer) -> str:
    """Changes only a word that is frequent in lower case and rare in upper case."""
    word, (start, end), sentence = match[0], match.span(), match.string
    if sentence[start - 1 : start].isalnum() or sentence[end : end + 1].isalnum():
        return word
    new = word.lower() if start else word.capitalize()
    return new if len(tokenizer.encode_line(new)) == 1 < len(tokenizer.encode_line(word)) else word


def _is_title_case(sentence: str, tokenizer: Tokenizer) -> bool:
    """To exclude lists of names, half of the capitalised words must usually be in lower case."""
    if _LONG_LOWER_CASE_WORD.search(sentence):  # Decides most sentences without a loop.
        return False
    words = sentence.split()[1:]
    capitalised = [word for word in words if word[0].isupper()]
    minor = [word for word in words if word[0].isalpha() and not word[0].isupper()]
    if len(capitalised) <= len(minor) or any(len(word) > _MAX_MINOR_WORD_LENGTH for word in minor):
        return False
    unusual_count = sum(
        _compute_cost(word.lower(), tokenizer) < _compute_cost(word, tokenizer)
        for word in capitalised
    )
    return 2 * unusual_count >= len(capitalised) and (unusual_count > 1 or not minor)


def _compute_cost(spelling: str, tokenizer: Tokenizer) -> tuple[int, int]:
    """Returns the subword count and the highest id. Rarer subwords have higher ids."""
    ids = tokenizer.encode_line(spelling)
    return len(ids), max(ids)
