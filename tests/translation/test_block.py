from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from srcmtm import Request, Search, TokenHypothesis, Translator
from srcmtm.runtime.runtime import Runtime
from srcmtm.text.lines import read_lines
from srcmtm.translation import block
from tests.support.copying import CopySearch

WORDS = [
    "the",
    "dog",
    "sees",
    "a",
    "cat",
    "sleeps",
    "Anna",
    "bark",
    "it's",
    "e-mail",
    "über",
    "7",
    "23",
    "1,5",
    "2016",
]
RARE_WORDS = [
    *[
        "DOG",
        "USB",
        "iPhone",
        "Mr.",
        "x86",
        "a.de",
        "{0}",
        "%s",
        "<b>",
        "&",
        "-",
        "–",
        "(the",
        "cat)",
        '"a',
        'dog"',
        "1.",
        "...",
        ":",
        ";",
        "?",
        "€",
        "狗。",
        "▁",
    ],
    *("", "\t", "\n", "\0", "\ufeff", "\u212b", "e\u0301", "Ω" * 30),
]
LINES = st.builds(
    lambda words, rare, index, end: " ".join([*words[:index], *rare, *words[index:]]) + end,
    st.lists(st.sampled_from(WORDS), max_size=6),
    st.lists(st.sampled_from(RARE_WORDS), max_size=1),
    st.integers(0, 6),
    st.sampled_from(["", ".", "?", " "]),
)
TRANSFORMS = [
    lambda text: text.replace("dog", "Hund") + " so",
    lambda text: " ".join(word for word in text.split() if word.isalpha()),
    lambda text: text.replace("23", "32") + " <5",
    lambda text: "",
]
OPTIONS = [
    {},
    {"markup": "html"},
    {"markup": "text"},
    {"protect": False},
    {"split": False},
    {"placeholder": "cat"},
    {"glossary": {"cat": "Mieze"}},
]


@settings(max_examples=150)
@given(
    lines=st.lists(LINES | st.builds(Request, LINES), max_size=20),
    transform=st.sampled_from(TRANSFORMS),
    options=st.sampled_from(OPTIONS),
)
def test_plain_path_matches_full_path(student, lines, transform, options):
    def translate():
        search = CopySearch(transform)
        results = student.try_translate(lines, search=search, **options)
        return list(map(repr, results)), sorted(search.sources)

    actual = translate()
    with patch.object(block, "is_plain_line", return_value=False):
        assert actual == translate()


def test_plain_lines_create_no_line_objects(student):
    lines = ["The dog sees Anna.", Request("A cat sees 23 dogs.", id=1), "A dog sees {0}."]
    with patch.object(block, "validate_request", wraps=block.validate_request) as validate:
        translations = student.translate(lines, search=CopySearch())
    assert translations == [lines[0], lines[1].text, lines[2]]
    assert [call.args[0] for call in validate.call_args_list] == [lines[2]]


def test_empty_best_hypothesis_is_replaced_by_the_next(student):
    class EmptyFirstSearch(Search):
        def search(self, runtime, sources):
            return [iter([TokenHypothesis([]), TokenHypothesis(source)]) for source in sources]

    lines = ["The dog sees.", "A dog sees {0}."]
    assert student.translate(lines, search=EmptyFirstSearch()) == lines


def test_packed_tokens_match_first_hypotheses_across_batches(any_translator, corpus, monkeypatch):
    lines = read_lines(corpus / "test.en")[:30]
    expected = [result.text for result in any_translator.translate_detailed(lines)]
    monkeypatch.setattr(any_translator.runtime, "max_batch_rows", 100)
    assert any_translator.translate(lines) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("model", ["trained", "teacher", "drafter"])
def test_overlapping_batches_match_cpu(request, corpus, monkeypatch, model, graphs):
    directory = request.getfixturevalue(model)
    lines = [*read_lines(corpus / "test.en")[:7], "A dog sees {0} here."]
    on_cpu = Translator.load(directory, device="cpu", precision="fp32")
    loaded = Translator.load(directory, device="cuda", precision="fp32")
    on_gpu = Translator(loaded.saved, loaded.device, "fp32", graphs)
    monkeypatch.setattr(Runtime, "_chunk_size_range", (2, 2))
    with patch.object(on_gpu.runtime, "encode", wraps=on_gpu.runtime.encode) as encode:
        assert on_gpu.translate(lines) == on_cpu.translate(lines, shortlist=False)
    assert encode.call_count == 4
