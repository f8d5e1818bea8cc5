import shutil
from dataclasses import replace

import pytest
import torch

from srcmtm import Objective, SrcmtmError, Translator, load_settings, train
from srcmtm.common.serialization import FileFormat
from tests.support.runs import (
    FIXED_SCHEDULE,
    assert_same_run,
    make_settings,
    read_checkpoint,
    read_files,
    read_log_rows,
)


def test_saved_config_reproduces_run(corpus, tmp_path):
    train(make_settings(corpus, {"training.seed": 5}), tmp_path / "first")
    train(load_settings(config=tmp_path / "first" / "config.toml"), tmp_path / "second")
    assert_same_run(tmp_path / "first", tmp_path / "second")


def test_moved_run_resumes_with_raised_limit(corpus, tmp_path):
    train(
        make_settings(corpus, FIXED_SCHEDULE | {"training.max_updates": 30}),
        tmp_path / "uninterrupted",
    )
    train(make_settings(corpus, FIXED_SCHEDULE), tmp_path / "old")
    moved = (tmp_path / "old").rename(tmp_path / "new")
    shutil.rmtree(moved / "cache")
    corpus_copy = shutil.copytree(corpus, tmp_path / "data")
    train(make_settings(corpus_copy, FIXED_SCHEDULE | {"training.max_updates": 30}), moved)
    torch.testing.assert_close(
        read_checkpoint(moved), read_checkpoint(tmp_path / "uninterrupted"), atol=0, rtol=0
    )
    assert [row["update"] for row in read_log_rows(moved)] == [10, 12, 20, 30]


def test_time_limit_saves_model_and_preserves_schedule(corpus, tmp_path):
    settings = make_settings(corpus, {"dev.every": 2, "training.max_updates": 7})
    train(settings, tmp_path / "uninterrupted")
    time_limited = replace(settings, training=replace(settings.training, max_minutes=1e-9))
    for update in range(1, 8):
        result = train(time_limited, tmp_path / "run")
        assert (result.updates, result.finished) == (update, update == 7)
        assert Translator.load(result.model).translate(["A dog."]) != [""]
    assert_same_run(tmp_path / "run", tmp_path / "uninterrupted")


def test_checkpoints_are_saved_on_a_timer(corpus, tmp_path):
    class FailAfterCheckpoint(Objective):
        def length_loss(self, logits, lengths):
            if (tmp_path / "checkpoints" / "last.safetensors").exists():
                raise InterruptedError
            return super().length_loss(logits, lengths)

    settings = make_settings(corpus, {"training.save_minutes": 1e-9})
    with pytest.raises(InterruptedError):
        train(settings, tmp_path, FailAfterCheckpoint(settings.objective))
    assert read_checkpoint(tmp_path)["steps"][0] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"training.seed": 2}, "training.seed was 1, now 2"),
        ({"model.width": 64}, "model.width was 32, now 64"),
        ({"data.src": "test.en", "data.tgt": "test.de"}, "the training text differs"),
        ({"data.dev_src": "test.en", "data.dev_tgt": "test.de"}, "the dev text differs"),
    ],
)
def test_directory_of_different_run_is_rejected(corpus, tmp_path, changes, message):
    train(make_settings(corpus), tmp_path)
    before = read_files(tmp_path)
    changes = {name: corpus / v if name.startswith("data") else v for name, v in changes.items()}
    with pytest.raises(SrcmtmError, match=f"holds another run.*{message}"):
        train(make_settings(corpus, changes), tmp_path)
    assert read_files(tmp_path) == before


def test_user_files_are_not_overwritten(trained, corpus, tmp_path):
    (tmp_path / "config.toml").write_text("user content")
    model_copy = shutil.copytree(trained / "model", tmp_path / "model_copy")
    before = read_files(tmp_path)
    for out in (tmp_path, tmp_path / "config.toml", model_copy):
        with pytest.raises(SrcmtmError, match=r"would overwrite|is a file"):
            train(make_settings(corpus), out)
    assert read_files(tmp_path) == before
    notes = (tmp_path / "config.toml").rename(tmp_path / "notes.txt")
    assert train(make_settings(corpus), tmp_path).finished
    assert notes.read_text() == "user content"


def test_different_initial_model_is_rejected(trained, teacher, corpus, tmp_path):
    train(make_settings(corpus, {"training.init_model": trained}), tmp_path)
    with pytest.raises(SrcmtmError, match="the initial model differs"):
        train(make_settings(corpus, {"training.init_model": teacher}), tmp_path)


def test_model_without_checkpoint_is_not_overwritten(corpus, tmp_path):
    train(make_settings(corpus), tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(SrcmtmError, match="no checkpoint"):
        train(make_settings(corpus), tmp_path)


def test_newer_or_damaged_checkpoint_is_rejected(corpus, tmp_path):
    train(make_settings(corpus), tmp_path)
    path = tmp_path / "checkpoints" / "last.safetensors"
    FileFormat("checkpoint", 3).write(path, {})
    with pytest.raises(SrcmtmError, match="format version 3"):
        train(make_settings(corpus), tmp_path)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(SrcmtmError, match="truncated or damaged"):
        train(make_settings(corpus), tmp_path)


class OutOfMemoryObjective(Objective):
    def word_loss(self, prediction):
        return torch.empty(1 << 60, dtype=torch.uint8)


def test_damaged_cache_is_rebuilt(corpus, tmp_path):
    train(make_settings(corpus, {"training.max_updates": 1}), tmp_path)
    cache = read_files(tmp_path / "cache")
    for path, content in cache.items():
        half = len(content) // 2
        path.write_bytes(b"[]" if path.suffix == ".json" else content[:-half] + bytes(half))
        train(make_settings(corpus, {"training.max_updates": 1}), tmp_path)
        assert read_files(tmp_path / "cache") == cache


def test_out_of_memory_names_the_setting_and_no_stale_cache_is_reused(corpus, tmp_path):
    other_text = make_settings(
        corpus, {"data.src": corpus / "test.en", "data.tgt": corpus / "test.de"}
    )
    with pytest.raises(SrcmtmError, match=r"out of memory.*--micro-batches above 2"):
        train(other_text, tmp_path / "run", OutOfMemoryObjective(other_text.objective))
    assert (tmp_path / "run" / "cache").exists()
    for name in ("run", "fresh"):
        train(make_settings(corpus), tmp_path / name)
    assert_same_run(tmp_path / "run", tmp_path / "fresh")
