import logging
from pathlib import Path

import pytest
import torch

from srcmtm import Translator, load_settings, train
from srcmtm.evaluation.scores import compute_bleu
from srcmtm.model.folder import SavedModel
from srcmtm.text.lines import read_parallel
from srcmtm.training import memory
from tests.support.runs import make_overrides, make_settings, read_log_rows

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("fixture_name", ["trained", "teacher"])
def test_small_model_learns_to_translate(request, corpus, fixture_name):
    trained = request.getfixturevalue(fixture_name)
    sources, references = read_parallel(corpus / "test.en", corpus / "test.de")
    assert compute_bleu(Translator.load(trained).translate(sources), references).value > 40


def test_log_has_one_row_per_ten_updates_with_consistent_metrics(trained):
    rows = read_log_rows(trained)
    assert [row["update"] for row in rows] == list(range(10, 1201, 10))
    last = rows[-1]
    assert last["loss"] == pytest.approx(
        last["word_loss"] + last["length_loss"] + last["review_loss"]
    )
    assert last["loss"] < rows[0]["loss"] / 2
    assert last["tokens"] == pytest.approx(1200 * 512, rel=0.02)
    assert last["seconds"] > rows[0]["seconds"] > 0
    assert 0.8 < last["review_accuracy"] <= 1
    assert last["model_bleu"] >= last["dev_bleu"] > 0


def test_mask_predict_has_no_review(corpus, tmp_path):
    train(make_settings(corpus, {"objective.name": "mask-predict"}), tmp_path)
    assert (
        read_log_rows(tmp_path)[0]["review_loss"],
        read_log_rows(tmp_path)[0]["review_accuracy"],
    ) == (0, None)
    assert not SavedModel.load(tmp_path).metadata.reviews


def test_fine_tuning_starts_from_initial_model(trained, corpus, tmp_path):
    changes = {
        "training.init_model": trained,
        "optimizer.learning_rate": 1e-4,
        "training.dropout": 0,
    }
    train(make_settings(corpus, changes), tmp_path)
    assert read_log_rows(tmp_path)[0]["loss"] < 1.5 * read_log_rows(trained)[-1]["loss"]
    tuned, initial = SavedModel.load(tmp_path), SavedModel.load(trained)
    assert (tuned.config, tuned.tokenizer.fingerprint) == (
        initial.config,
        initial.tokenizer.fingerprint,
    )
    assert not torch.equal(tuned.weights["words"], initial.weights["words"])


def test_configured_tokenizer_is_used(trained, corpus, tmp_path):
    tokenizer_path = trained / "model" / "tokenizer.model"
    train(make_settings(corpus, {"data.tokenizer": tokenizer_path}), tmp_path)
    assert (tmp_path / "model" / "tokenizer.model").read_bytes() == tokenizer_path.read_bytes()


def test_micro_batch_count_depends_on_available_memory(corpus, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(memory, "get_available_bytes", lambda _: 600_000)
    with caplog.at_level(logging.INFO):
        train(make_settings(corpus, {"training.precision": "fp32"}), tmp_path)
    assert "micro-batches an update: 5" in caplog.text


def test_tensorboard_losses_match_log(corpus, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(make_settings(corpus, {"training.tensorboard": True}), tmp_path)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx(
        [r["loss"] for r in read_log_rows(tmp_path)]
    )


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "recipes").glob("*.toml")), ids=lambda path: path.stem
)
def test_each_recipe_trains_at_a_small_size(corpus, tmp_path, recipe):
    train(
        load_settings(
            config=recipe, overrides=make_overrides(corpus, {"training.max_updates": 30})
        ),
        tmp_path,
    )
    losses = [row["word_loss"] for row in read_log_rows(tmp_path)]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("name", ["self-review", "autoregressive", "draft-review"])
def test_callback_gets_each_log_row_and_the_dev_loss_falls(corpus, tmp_path, name):
    rows, settings = [], make_settings(corpus, {"objective.name": name, "dev.every": 6})
    train(settings, tmp_path, callback=rows.append)
    assert rows == read_log_rows(tmp_path)
    first, last = (row for row in rows if "dev_loss" in row)
    assert first["dev_loss"] > last["dev_loss"] == pytest.approx(last["loss"], rel=0.2)


def test_dev_loss_of_constant_weights_is_constant(corpus, tmp_path):
    train(make_settings(corpus, {"optimizer.learning_rate": 0, "dev.every": 4}), tmp_path)
    losses = [row["dev_loss"] for row in read_log_rows(tmp_path) if "dev_loss" in row]
    assert losses == [losses[0]] * 3
