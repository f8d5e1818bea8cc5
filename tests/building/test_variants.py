import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm.building import variants as variants_module
from srcmtm.building.recombination import recombine_lines
from srcmtm.building.variants import VariantGenerator
from srcmtm.text.lines import normalize_line, read_parallel
from srcmtm.text.marks import TERM_END, TERM_SEPARATOR, TERM_START

TERM = re.compile(f"{TERM_START}(.*?){TERM_SEPARATOR}(.*?){TERM_END}")


@pytest.fixture(scope="module")
def lines(corpus):
    return tuple(side[:1500] for side in read_parallel(corpus / "large.en", corpus / "large.de"))


@pytest.fixture(scope="module")
def variants(lines):
    return VariantGenerator(lines, seed=1, threads=1)


@pytest.fixture
def generate_variants(lines, variants, monkeypatch):
    def generate_kind(kind):
        monkeypatch.setattr(variants_module, "PROBABILITIES", {kind: 1.0})
        pairs = variants.generate_pairs(lines[0][:300], lines[1][:300])
        assert len(pairs) > 10
        return pairs

    return generate_kind


def test_case_variant_keeps_its_target(lines, generate_variants):
    targets = {source.lower()[:-1]: target[:-1] for source, target in zip(*lines, strict=True)}
    for kind, has_case in (("title_case", str.istitle), ("upper_case", str.isupper)):
        for source, target in generate_variants(kind):
            assert has_case(source)
            assert source.endswith(".") == target.endswith(".")
            assert targets[source.lower().strip(".")] == target.strip(".")


def test_single_word_variant_gets_the_aligned_word(generate_variants):
    pairs = generate_variants("single_word")
    dogs = [target for source, target in pairs if source in ("dog", "cat", "horse")]
    assert dogs
    assert set(dogs) <= {"Hund", "Katze", "Pferd"}


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [("number", r"\d+"), ("emoji", "[\u2600-\U0001ffff]"), ("placeholder", "[{%$][\\w$}]*")],
)
def test_inserted_symbols_match_on_both_sides(generate_variants, kind, pattern):
    for source, target in generate_variants(kind):
        assert re.findall(pattern, source) == re.findall(pattern, target) != []


def test_marked_term_replaces_the_original_word(lines, generate_variants):
    pairs, targets = generate_variants("terms"), dict(zip(*lines, strict=True))
    changed_count = 0
    for source, target in pairs:
        original, terms = targets[TERM.sub(r"\1", source)], TERM.findall(source)
        assert terms
        assert all(translation in target for _, translation in terms)
        changed_count += target != original
        if len(terms) == 1 and terms[0][0] == "dog" and "Hund" not in terms[0][1]:
            assert target.count("Hund") == original.count("Hund") - 1
    assert 0.4 < changed_count / len(pairs) < 0.8


LINE = st.text("ab1 .犬は😀-ß\u0301", min_size=1, max_size=12).map(normalize_line).filter(bool)


@given(st.lists(st.tuples(LINE, LINE), max_size=60))
def test_variants_of_any_text_have_two_nonempty_sides(variants, pairs):
    for source, target in variants.generate_pairs([a for a, _ in pairs], [b for _, b in pairs]):
        assert source.strip() and target.strip()


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        (["A dog is red.", "My cat is blue."], {"A dog is blue.", "My cat is red."}),
        (["犬は赤い", "猫は青い"], {"犬は青い", "猫は赤い"}),
        (["One", "Two"], set()),
    ],
)
def test_recombined_lines_join_at_a_shared_word(sources, expected):
    assert set(recombine_lines(sources, 50, seed=1)) == expected
    assert recombine_lines(sources, 50, seed=1, excluded=list(expected)) == []
