import re

from srcmtm.text.lines import read_lines, read_parallel


def test_training_and_test_sets_are_disjoint(corpus):
    assert not set(read_lines(corpus / "test.en")) & set(read_lines(corpus / "large.en"))


def test_german_has_correct_word_order_and_agreement(corpus):
    pairs = list(zip(*read_parallel(corpus / "large.en", corpus / "large.de"), strict=True))
    rules = {
        r"^The dog has ": r"^Der Hund hat [^,]* (ge\w+|\w+ge\w+|besucht|vertraut)[,.]",
        r"^Today the (cat|woman|aunt) ": r"^Heute \w+ die (Katze|Frau|Tante) ",
        r"because .* calls ": r", weil .* anruft\.$",
        r"(help|thank|trust)\w* the \w+ (dogs|men|kings)": r"den \w+en (Hunden|Männern|Königen)",
        r"^An? (old|young|small) (horse|child) ": r"^Ein \w+es (Pferd|Kind) ",
    }
    for english, german in rules.items():
        targets = [target for source, target in pairs if re.search(english, source)]
        assert targets
        assert all(re.search(german, target) for target in targets)
