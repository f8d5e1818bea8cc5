import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import SrcmtmError, Translator
from srcmtm.model.folder import SavedModel
from srcmtm.text.lines import normalize_line, read_lines
from srcmtm.translation.review import tokenize_words
from tests.support.runs import ENVIRONMENT, run_cli

SOURCE = "The dog sees the cat."
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=10)


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained, precision="fp32")


def test_repeated_word_scores_low_and_earlier_words_are_unaffected(translator):
    lines = ["Der Hund sieht die Katze.", "Der Hund sieht sieht die Katze."]
    correct, repeated = (
        [w.keep for w in line.words] for line in translator.review([SOURCE] * 2, lines)
    )
    assert repeated[3] < 0.5 < min(correct)
    assert repeated[:3] == pytest.approx(correct[:3], abs=1e-5)


@pytest.fixture(scope="module")
def draft_reviewer(drafter):
    return Translator.load(drafter, precision="fp32")


def test_draft_and_review_finds_a_missing_word_and_scores_the_sentence(draft_reviewer, translator):
    lines = ["Der Hund sieht die Katze.", "Der Hund die Katze.", "Der Hund sieht", ""]
    correct, gapped, short, empty = draft_reviewer.review([SOURCE] * 4, lines)
    assert max(correct.missing_at_end, *(word.missing_before for word in correct.words)) < 0.5
    assert [word.missing_before > 0.5 for word in gapped.words] == [False, False, True, False]
    assert short.missing_at_end > 0.5
    assert correct.score > max(gapped.score, short.score) > empty.score == 0
    assert translator.review([SOURCE], lines[1:2])[0].missing_at_end is None


@pytest.mark.parametrize("model", ["translator", "draft_reviewer"])
@given(source=texts, translation=texts)
def test_every_word_gets_its_span_and_a_probability(request, model, source, translation):
    (line,) = request.getfixturevalue(model).review([source], [translation])
    assert 0 <= line.score <= 1
    assert [word.word for word in line.words] == normalize_line(translation).split()
    assert all(line.translation[w.start : w.end] == w.word and 0 <= w.keep <= 1 for w in line.words)


def test_language_without_spaces_is_split_by_piece(translator):
    line = "猫が好き Hund"
    words = tokenize_words(line, translator.tokenizer, by_piece=True)
    assert [line[word.start : word.end] for word in words] == [*"猫が好き", "Hund"]
    assert [[*word.tokens for word in words]] == translator.tokenizer.encode([line])


def test_models_without_a_reviewer_are_rejected(teacher, trained, tmp_path):
    saved = SavedModel.load(trained)
    replace(saved, config=replace(saved.config, shift_review=True)).save(tmp_path / "shifted")
    for directory in (teacher, tmp_path / "shifted"):
        with pytest.raises(SrcmtmError, match="cannot review"):
            Translator.load(directory).review(["a"], ["b"])


def test_cli_reports_long_lines_and_highlights_errors(trained, tmp_path):
    (tmp_path / "src").write_text(f"{SOURCE}\n" * 4)
    (tmp_path / "tgt").write_text("Hund " * 60 + "\n\nDer Hund sieht sieht\n[red]\x1b[2J\n")
    arguments = "review", "--model", trained, "--src", tmp_path / "src", "--tgt", tmp_path / "tgt"
    result = run_cli(*arguments)
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(len(row["words"]), bool(row["error"])) for row in rows] == [
        (0, True),
        (0, False),
        (4, False),
        (1, False),
    ]
    assert result.returncode == 1
    assert b"Line 1 is longer than" in result.stderr
    environment = ENVIRONMENT | {"FORCE_COLOR": "1", "TERM": "xterm"}
    output = run_cli(*arguments, "--format=text", env=environment).stdout.decode().split("\n")
    assert output[2].endswith("\x1b[1;31msieht\x1b[0m")
    assert "[red]?[2J" in output[3]


def test_decoding_uses_the_reviewer_only_if_the_model_has_one(translator, corpus):
    lines = read_lines(corpus / "test.en")
    plain = translator.translate(lines, iterations=1, review_weight=0)
    assert translator.translate(lines, iterations=1) != plain
    metadata = replace(translator.metadata, reviews=False)
    translator = Translator(replace(translator.saved, metadata=metadata), translator.device, "fp32")
    assert translator.translate(lines, iterations=1) == plain
    with pytest.raises(SrcmtmError, match="cannot review"):
        translator.translate(lines, review_weight=1)
