import pytest

from srcmtm import Translator

SOURCE, TARGET = "The dog sees the cat", "Der Hund sieht die Katze"


@pytest.fixture(scope="module", params=["trained", "drafter"])
def translator(request):
    return Translator.load(request.getfixturevalue(request.param))


@pytest.mark.parametrize(
    ("suffix", "correct", "wrong", "check"),
    [
        ("1,500.5", "1.500,5", "1.600,5", "numbers"),
        ("3", "3", "4", "numbers"),
        ("25", "25", "", "numbers"),
        ("%s %d", "%2$d %1$s", "%s %s", "placeholders"),
        ("size=%d", "Größe=%d", "size=%s", "placeholders"),
        ("{name}", "{name}", "{Name}", "placeholders"),
        ("<b>2</b>", "<b>2</b>", "2", "placeholders"),
        ("couch", "Sofas", "Couch", "terms"),
        ("NASA", "NASA", "the dog sees the cat", "untranslated"),
    ],
)
def test_failed_check_lowers_the_score(translator, suffix, correct, wrong, check):
    translations = [f"{TARGET} {text}." for text in (correct, wrong)]
    sources = [f"{SOURCE} {suffix}."] * 2
    good, bad = translator.review(sources, translations, glossary={"couch": "Sofa"})
    assert check in bad.failed_checks and {*good.failed_checks} <= {"omission"}
    assert bad.score < good.score


def test_omission_and_copy_score_below_half(translator):
    translations = [f"{TARGET}.", "Der Hund", f"{SOURCE}."]
    complete, short, copied = translator.review([f"{SOURCE}."] * 3, translations)
    assert complete.score > 0.5 > max(short.score, copied.score)
    assert (complete.failed_checks, short.failed_checks) == ([], ["omission"])


def test_lone_identifier_is_a_label(translator):
    results = translator.score_pairs([("dog_cat", "Hund_Katze"), ("dog_cat", "dog_cat")])
    assert [{*result.failed_checks} - {"omission"} for result in results] == [
        set(),
        {"untranslated"},
    ]
