"""Files from earlier releases must keep loading. The stored directories never change."""

import shutil
from pathlib import Path

import pytest
import safetensors.numpy

from srcmtm import Aligner, Objective, SrcmtmError, Translator, load_settings, train
from srcmtm.building.directory import BuildDirectory, CorpusSummary
from srcmtm.building.stages.evaluation import ModelMetrics
from srcmtm.common.serialization import from_stored_key, to_stored_key
from srcmtm.model.folder import SavedModel
from srcmtm.text.lines import read_lines
from tests.support.runs import read_files, read_log_rows

STORED_DIRECTORY = Path(__file__).parent
every_version = pytest.mark.parametrize(
    "stored", sorted(STORED_DIRECTORY.glob("v*")), ids=lambda v: v.name
)


@every_version
def test_stored_model_gives_its_recorded_translations(stored):
    expected = read_lines(stored / "expected.de")
    translator = Translator.load(stored / "run" / "model", precision="fp32")
    lines = read_lines(stored / "train.en")[: len(expected)]
    assert translator.translate(lines, iterations=4, length_beam=3, review_weight=0) == expected


@every_version
def test_stored_run_resumes(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    before = read_log_rows("run")
    train(load_settings(config="config.toml", overrides={"training.max_updates": 510}), "run")
    *kept, new = read_log_rows("run")
    assert kept == before
    assert new["loss"] == pytest.approx(before[-1]["loss"], rel=0.2)


@every_version
def test_finished_run_is_unchanged_and_rebuilds_its_model(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    before, model = read_files("run/model"), SavedModel.load(Path("run"))
    train(load_settings(config="config.toml"), "run")
    assert read_files("run/model") == before
    shutil.rmtree("run/model")
    train(load_settings(config="config.toml"), "run")
    assert SavedModel.load(Path("run")).fingerprint == model.fingerprint


def test_settings_absent_from_format_1_are_fixed_on_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / "v1", tmp_path / "copy"))
    with pytest.raises(SrcmtmError, match="term_marks was False, now True"):
        train(load_settings(config="config.toml", overrides={"data.term_marks": True}), "run")
    settings = load_settings(config="config.toml")
    objective = Objective(settings.objective)
    train(settings, "run", objective)
    objective.gamma = 2
    with pytest.raises(SrcmtmError, match=r"objective\.parameters"):
        train(settings, "run", objective)


def test_early_stopped_format_1_run_continues_only_with_a_higher_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / "v1", tmp_path / "copy"))
    path = Path("run/checkpoints/last.safetensors")
    path.write_bytes(path.read_bytes().replace(b'since_best\\": 0', b'since_best\\": 1'))

    def make_settings(updates):
        overrides = {"training.max_updates": updates, "dev.patience": 1}
        return load_settings(config="config.toml", overrides=overrides)

    Path("run/config.toml").write_text(make_settings(502).to_toml())
    assert [train(make_settings(limit), "run").updates for limit in (502, 502, 503)] == [
        500,
        500,
        503,
    ]


def test_stored_build_record_loads_with_valid_plans():
    record = BuildDirectory(STORED_DIRECTORY / "v1").read_record()
    assert CorpusSummary(**record.corpus).pairs == 300
    assert ModelMetrics(**record.figures["teacher"]).chrf == pytest.approx(2.2, abs=0.05)
    assert load_settings(overrides=record.plans["teacher"]).training.batch_tokens == 256


def test_stored_lexicon_gives_its_recorded_translations():
    stored = STORED_DIRECTORY / "v1"
    expected = read_lines(stored / "expected-shortlisted.de")
    translator = Translator.load(stored / "model-with-lexicon", device="cpu", precision="fp32")
    lines = read_lines(stored / "train.en")[: len(expected)]
    assert translator.translate(lines, iterations=4, length_beam=3, shortlist=True) == expected
    assert translator.saved.lexicon


@pytest.mark.parametrize(
    "links",
    sorted(STORED_DIRECTORY.glob("v*/expected-*.links")),
    ids=lambda path: str(path.relative_to(STORED_DIRECTORY)),
)
def test_stored_alignment_model_gives_its_recorded_links(links):
    stored, method, expected = links.parent, links.stem.removeprefix("expected-"), read_lines(links)
    sides = (read_lines(stored / f"train.{side}")[: len(expected)] for side in ("en", "de"))
    aligner = Aligner.load(stored / f"{method}.safetensors")
    actual = [
        " ".join(f"{i}-{j}" for i, j in alignment.links) for alignment in aligner.align(*sides)
    ]
    assert actual == expected


@every_version
def test_stored_keys_round_trip_through_weight_names(stored):
    keys = safetensors.numpy.load_file(stored / "run/checkpoints/last.safetensors").keys()
    names = list(map(from_stored_key, keys))
    assert list(map(to_stored_key, names)) == list(keys)
    assert {"weights/token_embedding", "exp_avg/encoder.add_norm.norm_weight"} <= set(names)
