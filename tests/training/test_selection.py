"""Which weights a run saves as its model. Dev BLEU is mocked, keyed by the weights."""

import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file

from srcmtm import SrcmtmError, train
from srcmtm.evaluation.scores import Score, compute_bleu, create_bleu_scorer
from srcmtm.model.folder import SavedModel
from srcmtm.training import dev_scoring
from srcmtm.training.dev_scoring import DevScorer
from tests.support.runs import (
    FIXED_SCHEDULE,
    make_settings,
    read_checkpoint,
    read_files,
    read_log_rows,
)

OVERRIDES = FIXED_SCHEDULE | {"dev.every": 2, "dev.average": 2, "training.max_updates": 6}
TIME_LIMIT = {"training.max_minutes": 1e-9}
"""Stops after one update."""


@pytest.fixture
def queue_bleu(monkeypatch):
    """Queues the dev BLEU of each new model. Scoring a model again returns its cached value."""
    queue, cache = [], {}

    def get_score(_, model):
        if model.fingerprint not in cache:
            cache[model.fingerprint] = queue.pop(0)
        return Score("BLEU", cache[model.fingerprint], "")

    monkeypatch.setattr(DevScorer, "score", get_score)
    monkeypatch.setattr(DevScorer, "tune", lambda *_: {"length_bonus": 0.8})
    yield lambda *values: queue.extend(values)
    assert not queue


@pytest.fixture
def run_training(corpus, tmp_path):
    return lambda *changes: train(
        make_settings(
            corpus, OVERRIDES | {name: v for layer in changes for name, v in layer.items()}
        ),
        tmp_path,
    )


def limit_updates(updates):
    return {"training.max_updates": updates}


def assert_model_is_average(out, updates):
    snapshots = [load_file(out / f"checkpoints/weights-{update}.safetensors") for update in updates]
    for name, weight in SavedModel.load(out).weights.items():
        torch.testing.assert_close(
            weight, torch.stack([snapshot[name] for snapshot in snapshots]).mean(0)
        )


@pytest.mark.parametrize(("average_bleu", "expected_updates"), [(8, [2]), (10, [2, 4])])
def test_final_model_is_best_snapshot_or_average(
    run_training, tmp_path, queue_bleu, average_bleu, expected_updates
):
    queue_bleu(9, 7, 3, average_bleu)
    run_training()
    snapshot_names = sorted(path.name for path in tmp_path.glob("checkpoints/weights-*"))
    assert snapshot_names == ["weights-2.safetensors", "weights-4.safetensors"]
    assert_model_is_average(tmp_path, expected_updates)
    assert read_log_rows(tmp_path)[-1]["model_bleu"] == max(9, average_bleu)
    assert SavedModel.load(tmp_path).metadata.length_bonus == 0.8


@pytest.mark.parametrize(("scores", "expected"), [([1, 2, 3, 3.1, 2], 1.2), ([5, 5, 5, 5, 5], 0)])
def test_tuning_selects_best_value(run_training, tmp_path, monkeypatch, scores, expected):
    values = iter([9, *scores])
    monkeypatch.setattr(
        dev_scoring, "create_bleu_scorer", lambda *_: lambda _: Score("", next(values), "")
    )
    run_training(limit_updates(2))
    assert SavedModel.load(tmp_path).metadata.length_bonus == expected


def test_cached_references_give_the_same_bleu():
    references = ["一只狗在公园里跑。", "一个男人坐在长椅上。"]
    scorer = create_bleu_scorer(references, "zh")
    for hypotheses in (["一只狗在公园跑。", "一个男人坐着。"], references):
        assert scorer(hypotheses) == compute_bleu(hypotheses, references, "zh")


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_finished_run_rebuilds_its_model(run_training, tmp_path, damage):
    run_training()
    before, log = read_files(tmp_path / "model"), read_log_rows(tmp_path)
    if damage == "missing":
        shutil.rmtree(tmp_path / "model")
    else:
        (tmp_path / "model" / "model.safetensors").write_bytes(b"")
    assert run_training().finished
    assert (read_files(tmp_path / "model"), read_log_rows(tmp_path)) == (before, log)


def test_raised_limit_keeps_final_model_until_bleu_improves(run_training, tmp_path, queue_bleu):
    queue_bleu(9, 7, 3, 12)
    run_training()
    finished = read_files(tmp_path / "model")
    queue_bleu(11, 10, 10.5, 11, 11.5)  # Updates 7 to 10, and the average of 10 and 8.
    for _ in range(4):
        run_training(limit_updates(10), TIME_LIMIT)
        assert read_files(tmp_path / "model") == finished
    assert read_log_rows(tmp_path)[-1]["model_bleu"] == 12
    shutil.rmtree(tmp_path / "model")
    run_training(limit_updates(10))
    assert read_files(tmp_path / "model") == finished
    queue_bleu(13, 1)
    run_training(limit_updates(12))
    assert_model_is_average(tmp_path, [12])
    assert len(list(tmp_path.glob("checkpoints/weights-*"))) == 2


def test_interim_model_is_kept_until_bleu_improves(run_training, tmp_path, queue_bleu):
    queue_bleu(5, 9, 7)
    for _ in range(3):
        run_training(TIME_LIMIT)
    at_third_update = read_checkpoint(tmp_path)["weights/words"]
    run_training(TIME_LIMIT)
    assert torch.equal(SavedModel.load(tmp_path).weights["words"], at_third_update)


def test_better_snapshot_inherits_tuned_options(run_training, tmp_path, queue_bleu):
    queue_bleu(9)
    run_training(limit_updates(2))
    queue_bleu(10)
    with pytest.raises(IndexError):  # The empty queue simulates a crash at update 6.
        run_training(limit_updates(100))
    assert_model_is_average(tmp_path, [4])
    assert SavedModel.load(tmp_path).metadata.length_bonus == 0.8


def test_lowered_limit_saves_final_model(run_training, tmp_path, queue_bleu):
    queue_bleu(9, 1, 7, 10)
    for _ in range(4):
        run_training(TIME_LIMIT)
    assert run_training(limit_updates(4)).finished
    assert_model_is_average(tmp_path, [2, 4])


@pytest.mark.parametrize(
    ("raised_limit", "scores", "updates"),
    [({"dev.patience": 3}, [0], 6), (limit_updates(21), [0, 0], 7)],
)
def test_early_stopping_logs_reason_and_is_resumable(
    run_training, queue_bleu, caplog, raised_limit, scores, updates
):
    early_stopping = {"dev.every": 1, "dev.patience": 2} | limit_updates(20)
    queue_bleu(1, 0, 5, 4, 3, 0)
    for _ in range(2):  # The second call has no updates to run.
        caplog.clear()
        with caplog.at_level(logging.INFO):
            result = run_training(early_stopping)
        assert (result.updates, result.finished) == (5, True)
        assert "not improved in 2 evaluations (dev.patience = 2)" in caplog.text
    queue_bleu(*scores)
    assert [run_training(early_stopping, raised_limit).updates for _ in range(2)] == [
        updates,
        updates,
    ]


def test_missing_snapshot_is_rejected_before_training(run_training, tmp_path):
    run_training()
    before = read_files(tmp_path / "model")
    deleted = next(tmp_path.glob("checkpoints/weights-*"))
    deleted.unlink()
    assert run_training().finished
    with pytest.raises(SrcmtmError, match=f"{deleted.name} is missing"):
        run_training(limit_updates(10))
    assert (read_files(tmp_path / "model"), read_log_rows(tmp_path)[-1]["update"]) == (before, 6)


def test_model_of_different_run_is_not_replaced(run_training, corpus, tmp_path):
    run_training()
    other = train(make_settings(corpus, {"model.heads": 1}), tmp_path / "other").model
    shutil.copytree(other, tmp_path / "model", dirs_exist_ok=True)
    with pytest.raises(SrcmtmError, match="another run's model"):
        run_training(limit_updates(10))


def test_model_is_restored_after_interrupted_directory_swap(run_training, tmp_path):
    run_training()
    (tmp_path / "model" / "README.md").write_text("user content")
    before = read_files(tmp_path / "model")
    (tmp_path / "model").rename(tmp_path / ".model.old")
    run_training()
    assert read_files(tmp_path / "model") == before
