"""End-to-end builds of minimal models."""

import json
import logging
import multiprocessing
import os
import shutil
import signal
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
from typer.testing import CliRunner

from srcmtm import SrcmtmError, Translator, build
from srcmtm.building import distillation
from srcmtm.building.directory import BuildDirectory
from srcmtm.building.stages import corpus as corpus_stage
from srcmtm.cli.app import app
from srcmtm.model.folder import SavedModel
from srcmtm.text.lines import read_lines
from tests.support.runs import (
    MINIMAL_SETTINGS,
    make_torchrun_command,
    read_files,
    read_log_rows,
    run_cli,
    start_cli,
    wait_until,
)

BUILD_SETTINGS = MINIMAL_SETTINGS | {
    "model.decoder_layers": 2,
    "training.max_updates": 6,
    "build.beam": 2,
}


def run_build(corpus, out, overrides=None, **keywords):
    files = {"src": corpus / "train.en", "tgt": corpus / "train.de", "mono": corpus / "test.en"}
    return build(
        out, **(files | keywords), preset="tiny", overrides=BUILD_SETTINGS | (overrides or {})
    )


def make_build_arguments(corpus, out, mono="test.en", overrides=None):
    settings = (
        f"--set={name}={value}" for name, value in (BUILD_SETTINGS | (overrides or {})).items()
    )
    files = f"--src={corpus}/train.en", f"--tgt={corpus}/train.de", f"--mono={corpus / mono}"
    return ["build", "--preset=tiny", f"--out={out}", *files, *settings]


def read_model_files(out):
    return {path.name: content for path, content in read_files(out / "model").items()}


@pytest.fixture(scope="module")
def finished_build(corpus, tmp_path_factory):
    return run_build(corpus, tmp_path_factory.mktemp("build") / "out").model.parent


@pytest.fixture
def build_copy(finished_build, tmp_path):
    return shutil.copytree(finished_build, tmp_path / "moved")


def test_student_starts_from_teacher_and_is_copied_to_model(corpus, finished_build):
    teacher, student = SavedModel.load(finished_build / "teacher"), SavedModel.load(finished_build)
    assert teacher.metadata.decoding == "beam-search"
    assert student.fingerprint == SavedModel.load(finished_build / "student").fingerprint
    assert student.metadata.term_marks
    assert (student.metadata.source_language, student.metadata.target_language) == ("en", "de")
    identity = json.loads((finished_build / "student" / "run.json").read_text())["identity"]
    assert identity["initial model"] == teacher.fingerprint
    dev, distilled = (
        read_lines(finished_build / name) for name in ("data/dev.src", "student-text/distilled.src")
    )
    all_sources = read_lines(corpus / "train.en") + read_lines(corpus / "test.en")
    assert len(dev) == 20
    assert sorted(dev + distilled) == sorted(all_sources)


def test_command_logs_its_plan_and_prints_metrics(corpus, finished_build, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "srcmtm"):
        result = CliRunner().invoke(
            app, make_build_arguments(corpus, tmp_path), catch_exceptions=False
        )
    assert caplog.text.index("5. measure") < caplog.text.index("stage 1 of 5")
    assert caplog.text.count("raise --max-updates") == 1  # The student's.
    rows = [line.split() for line in result.stdout.splitlines()]
    assert [row[0] for row in rows] == ["On", "BLEU", "teacher", "student", "BLEU"]
    assert read_model_files(tmp_path) == read_model_files(finished_build)


def test_finished_build_repeats_no_work(corpus, build_copy):
    before = {path: path.stat().st_mtime_ns for path in build_copy.rglob("*.safetensors")}
    record = (build_copy / "build.json").read_text()
    assert run_build(corpus, build_copy).figures.keys() == {"teacher", "student"}
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert (build_copy / "build.json").read_text() == record


def test_deleted_model_is_restored_and_raised_limit_trains_only_the_student(
    corpus, finished_build, build_copy
):
    shutil.rmtree(build_copy / "model")
    run_build(corpus, build_copy)
    assert read_model_files(build_copy) == read_model_files(finished_build)
    run_build(corpus, build_copy, {"training.max_updates": 8})
    assert [read_log_rows(build_copy / role)[-1]["update"] for role in ("teacher", "student")] == [
        6,
        8,
    ]
    assert (
        SavedModel.load(build_copy).fingerprint
        == SavedModel.load(build_copy / "student").fingerprint
    )


@pytest.mark.parametrize("kind", ["teacher", "export", "foreign"])
def test_another_model_in_the_model_directory_is_not_replaced(corpus, build_copy, kind):
    model = SavedModel.load(build_copy / ("student" if kind == "export" else "teacher"))
    model.save(build_copy / "model", int8=kind == "export")
    if kind == "foreign":
        (build_copy / "model" / "config.json").write_text('{"model_type": "t5"}')
    before = read_files(build_copy)
    with pytest.raises(SrcmtmError, match="model holds another model"):
        run_build(corpus, build_copy, {"training.max_updates": 8})
    assert read_files(build_copy) == before


def test_build_of_corpus_version_1_resumes(corpus, tmp_path, monkeypatch):
    (tmp_path / "more.en").write_text("A man&apos;s dog.\n")
    with monkeypatch.context() as patch:
        patch.setattr(corpus_stage, "CORPUS_VERSION", 1)
        run_build(corpus, tmp_path / "out", mono=tmp_path / "more.en")
    directory = BuildDirectory(tmp_path / "out")
    record = directory.read_record()
    del record.identity["corpus_version"], record.identity["installed model"]
    directory.write_record(record)
    run_build(corpus, directory.path, {"training.max_updates": 8}, mono=tmp_path / "more.en")
    assert read_model_files(directory.path) == read_model_files(directory.student)


def build_until_killed(sync_count, *arguments, **keywords):
    """Each output is synced before its rename, and its directory after the rename."""
    calls = count()
    os.fsync = lambda _: next(calls) < sync_count or os.kill(os.getpid(), signal.SIGKILL)
    run_build(*arguments, **keywords)


def test_build_resumes_after_a_kill_at_any_fsync(corpus, tmp_path):
    uninterrupted, killed = tmp_path / "first", tmp_path / "killed"
    run_build(corpus, uninterrupted, mono=None)
    for sync_count in range(1, 100):
        process = multiprocessing.get_context("fork").Process(
            target=build_until_killed, args=(sync_count, corpus, killed), kwargs={"mono": None}
        )
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            break
    assert (process.exitcode, sync_count > 15) == (0, True)
    assert read_model_files(killed) == read_model_files(uninterrupted)
    assert not list(killed.rglob("*.partial"))


def test_max_minutes_stops_the_build_and_the_same_call_resumes(
    corpus, finished_build, tmp_path, monkeypatch
):
    monkeypatch.setitem(distillation.LINES_PER_SAVE, "cpu", 300)
    stop_count = 0
    while not run_build(corpus, tmp_path, {"training.max_minutes": 1e-9}).finished:
        stop_count += 1
        assert not (tmp_path / "model").exists()
    assert 12 <= stop_count <= 14  # One per update, and one per block of lines.
    assert read_log_rows(tmp_path / "student")[-1]["update"] == 6


@pytest.mark.parametrize(
    ("overrides", "keywords", "message"),
    [
        ({}, {"mono": None}, "the text of --mono differs"),
        ({"build.clean": False}, {}, "build.clean was True"),
        ({"model.width": 64}, {}, "teacher.model.width was 32"),
        ({"student.training.dropout": 0.3}, {}, "training.dropout was 0.1"),
        ({}, {"tgt_lang": "fr"}, "languages differs"),
    ],
)
def test_changed_request_is_rejected_and_files_are_unchanged(
    corpus, build_copy, overrides, keywords, message
):
    before = read_files(build_copy)
    with pytest.raises(SrcmtmError, match=message):
        run_build(corpus, build_copy, overrides, **keywords)
    assert read_files(build_copy) == before


@pytest.mark.parametrize(
    ("overrides", "keywords", "message"),
    [
        ({}, {"src": None, "tgt": None}, "--mono alone needs a --teacher"),
        ({}, {"src": None, "tgt": None, "mono": None}, "there is no corpus"),
        ({}, {"mono": "absent.en"}, "cannot read absent.en"),
        ({}, {"teacher": "absent"}, "no model directory absent"),
        ({"build.claen": False}, {}, "did you mean build.clean"),
        ({"student.training.dropout": 2}, {}, "training.dropout must be"),
        ({"teacher.data.src": "x"}, {}, "applies to the whole build"),
        ({"student.training.max_minutes": 5}, {}, "applies to the whole build"),
        ({"student.optimizer.name": "apex"}, {}, "apex"),
    ],
)
def test_invalid_request_creates_no_directory(corpus, tmp_path, overrides, keywords, message):
    with pytest.raises(SrcmtmError, match=message):
        run_build(corpus, tmp_path / "out", overrides, **keywords)
    assert not (tmp_path / "out").exists()


def test_missing_record_is_rejected(corpus, build_copy):
    (build_copy / "build.json").unlink()
    with pytest.raises(SrcmtmError, match=r"build\.json is missing"):
        run_build(corpus, build_copy)


def test_corpus_inside_the_dev_set_is_rejected(corpus, finished_build, tmp_path):
    dev = {"dev_src": corpus / "test.en", "dev_tgt": corpus / "test.de"}
    with pytest.raises(SrcmtmError, match="is in the dev set too"):
        run_build(corpus, tmp_path, src=None, tgt=None, teacher=finished_build / "teacher", **dev)


def test_wrong_language_and_existing_outputs_are_rejected(corpus, finished_build, tmp_path):
    with pytest.raises(SrcmtmError, match="--mono must be in the source language"):
        run_build(corpus, tmp_path, mono=corpus / "test.de")
    swapped = {"src": corpus / "train.de", "tgt": corpus / "train.en", "mono": None}
    with pytest.raises(SrcmtmError, match="translates en to de, not de to en"):
        run_build(corpus, tmp_path, teacher=finished_build / "teacher", **swapped)
    (tmp_path / "data").mkdir()
    with pytest.raises(SrcmtmError, match="already holds data"):
        run_build(corpus, tmp_path)


def test_small_corpus_gets_recombined_sources(corpus, finished_build, tmp_path):
    run_build(corpus, tmp_path, mono=None, teacher=finished_build / "teacher")
    sources = read_lines(tmp_path / "student-text" / "distilled.src")
    assert len(set(sources) - set(read_lines(tmp_path / "data" / "dev.src"))) == 5 * 380
    assert BuildDirectory(tmp_path).read_record().plans.keys() == {"student"}


@pytest.mark.parametrize(
    ("trial", "source_count"),
    [({}, 1900), ({"without": 30, "with": 31}, 1900), ({"without": 31, "with": 30}, 380)],
    ids=["interrupted", "accepted", "rejected"],
)
def test_build_with_a_stored_trial_resumes(corpus, finished_build, tmp_path, trial, source_count):
    keywords = {"mono": None, "teacher": finished_build / "teacher"}
    assert not run_build(corpus, tmp_path, {"training.max_minutes": 1e-9}, **keywords).finished
    directory = BuildDirectory(tmp_path)
    stored = BuildDirectory(Path(__file__).parents[1] / "stored/v1").read_record()
    plans = {name: stored.plans[name] for name in ("without", "with")}
    directory.write_record(replace(directory.read_record(), plans=plans, trial=trial))
    shutil.copytree(finished_build / "student", tmp_path / "trial" / "without")
    assert run_build(corpus, tmp_path, **keywords).finished
    assert len(read_lines(tmp_path / "student-text" / "distilled.src")) == source_count
    assert directory.read_record().trial == trial


def test_trained_teacher_and_mono_alone_reach_a_bleu_floor(corpus, teacher, tmp_path):
    settings = {"training.max_updates": 500, "training.batch_tokens": 512, "build.beam": 1}
    settings |= {"training.dropout": 0.0, "optimizer.learning_rate": 6e-3, "training.threads": 1}
    outcome = build(tmp_path, mono=corpus / "large.en", teacher=teacher, overrides=settings)
    assert "against the teacher's translations" in str(outcome)
    assert outcome.figures["student"].bleu > 40
    assert Translator.load(tmp_path).metadata.target_language == "de"


def test_student_with_other_sizes_starts_from_random_weights(corpus, finished_build, tmp_path):
    overrides = {"student.model.width": 64, "build.variants": False}
    run_build(corpus, tmp_path, overrides, teacher=finished_build / "teacher")
    student = SavedModel.load(tmp_path)
    assert (student.config.width, student.metadata.term_marks) == (64, False)


def test_two_ranks_resume_the_distillation_of_a_killed_build(corpus, tmp_path):
    arguments = make_build_arguments(corpus, tmp_path, "large.en", {"build.beam": 1})
    first = tmp_path / "distilled" / "sources-00000.tgt"
    with start_cli(*arguments) as process:
        wait_until(first.exists, process)
        process.kill()
    modification_time = first.stat().st_mtime_ns
    result = run_cli(*arguments, command=make_torchrun_command(2))
    assert result.returncode == 0, result.stderr.decode()
    assert result.stdout.count(b"student") == 1
    assert first.stat().st_mtime_ns == modification_time
    assert len(read_lines(tmp_path / "student-text" / "distilled.tgt")) == 380 + 6000
