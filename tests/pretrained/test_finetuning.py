"""Fine-tuning a pretrained model on a small memory."""

import pytest
import torch

from srcmtm import SrcmtmError, Translator, build, load_settings
from srcmtm.common.serialization import to_stored_key
from srcmtm.pretrained.loading import load_model
from srcmtm.text.lines import read_parallel
from srcmtm.training.finetuning import extend_embedding, extend_tokenizer, protect_pairs


def load_extended(directory, pairs):
    model = load_model(directory, "en", "de")
    return model, extend_embedding(model, extend_tokenizer(model.tokenizer, [pairs]))


@pytest.mark.parametrize("family", ["opus-mt-separate", "t5", "t5-json"])
def test_added_characters_leave_other_rows_unchanged(family, get_original):
    source, target = "The dog ñ", "Der œŒ Hund"
    model, extended = load_extended(get_original(family).directory, ([source], [target]))
    tokenizer, key = extended.tokenizer, to_stored_key("token_embedding")
    assert tokenizer.piece_count == model.tokenizer.piece_count + 3
    assert tokenizer.unknown_id not in tokenizer.encode_line(source)
    (tokens,) = tokenizer.encode_targets([target])
    assert tokenizer.decode(tokens) == target
    assert set(tokens).isdisjoint(tokenizer.get_banned_ids())
    before, after = (
        saved.weights[key][saved.tokenizer.encode_line("The dog") + saved.tokenizer.source_suffix]
        for saved in (model, extended)
    )
    assert torch.equal(before, after) and len(extended.weights[key]) == tokenizer.size


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        (('no file "%s": %m', "keine Datei »%s« : %m"), ('no file "23"', "keine Datei »23«")),
        (("{a} sees {b}", "{b} wird von {a} gesehen"), ("23 sees 24", "24 wird von 23 gesehen")),
        (("a <b>dog</b> runs", "ein <b>Hund</b> rennt"), ("a dog runs", "ein Hund rennt")),
        (("the dog sees %s", "der Hund sieht"), ("the dog sees %s", "der Hund sieht")),
        (("%s", "%s"), ("%s", "%s")),
    ],
)
def test_training_text_is_protected_as_in_translation(pair, expected, get_original):
    pairs = [pair[0]], [pair[1]]
    _, model = load_extended(get_original("t5").directory, pairs)
    assert protect_pairs(model, pairs) == ([expected[0]], [expected[1]])


def test_defaults_depend_on_the_family(get_original):
    for family, learning_rate in (("t5", 1e-3), ("opus-mt", 1e-4)):
        overrides = {"training.init_model": get_original(family).directory, "training.dropout": 0.1}
        settings = load_settings(overrides=overrides)
        assert settings.optimizer.learning_rate == learning_rate
        assert (settings.objective.name, settings.training.dropout) == ("autoregressive", 0.1)


def test_build_without_student_resumes_and_scores_both_models(get_original, corpus, tmp_path):
    pairs = [*zip(*read_parallel(corpus / "train.en", corpus / "train.de"), strict=True)][:60]
    entries = (f'msgid "{source}"\nmsgstr "Œ {target}"\n' for source, target in pairs)
    (path := tmp_path / "de.po").write_text('msgid ""\nmsgstr "Language: de"\n' + "".join(entries))
    options = {"input": path, "src_lang": "en", "student": False}
    options["init_model"] = get_original("t5").directory
    limit = {"training.max_updates": 3}
    stopped = build(tmp_path / "out", **options, overrides=limit | {"training.max_minutes": 1e-9})
    outcome = build(tmp_path / "out", **options, overrides=limit)
    assert outcome.finished and not stopped.finished
    assert list(outcome.figures) == ["before", "after"] and "after" in str(outcome)
    assert not (tmp_path / "out" / "student").exists()
    assert "Œ" in Translator.load(outcome.model).tokenizer.vocabulary.pieces
    with pytest.raises(SrcmtmError, match="omit --no-student"):
        build(tmp_path / "other", **options, mono=path)
