import pytest

from srcmtm.building.schedule import Planner
from srcmtm.building.settings import STUDENT, TEACHER, BuildRequest, parse_build_assignment

TOKEN_COUNTS = 30_000, 450_000, 17_000_000, 170_000_000


def make_planner(gpu_count=0, overrides=None):
    return Planner(BuildRequest(None, None, overrides or {}), gpu_count)


@pytest.mark.parametrize("gpu_count", [0, 1, 8])
def test_larger_corpus_gets_more_updates_fewer_epochs_and_less_dropout(gpu_count):
    plans = [make_planner(gpu_count).plan_teacher(tokens) for tokens in TOKEN_COUNTS]
    total_tokens = [plan["training.max_updates"] * plan["training.batch_tokens"] for plan in plans]
    epochs = [total / tokens for total, tokens in zip(total_tokens, TOKEN_COUNTS, strict=True)]
    dropouts = [plan["training.dropout"] for plan in plans]
    assert total_tokens == sorted(total_tokens)
    assert epochs[0] > epochs[1] > epochs[3] > 3
    assert dropouts == sorted(dropouts, reverse=True)


def test_gpu_batch_grows_with_the_corpus():
    batches = [
        make_planner(1).plan_teacher(tokens)["training.batch_tokens"] for tokens in TOKEN_COUNTS
    ]
    assert batches == [1800, 4500, 8000, 8000]
    assert make_planner(0).plan_teacher(TOKEN_COUNTS[-1])["training.batch_tokens"] == 1800


def test_max_updates_shortens_warmup_and_student():
    planner = make_planner(overrides={"teacher.training.max_updates": 800})
    assert planner.plan_teacher(450_000)["optimizer.warmup"] == 100
    assert planner.plan_student(450_000, 450_000)["training.max_updates"] < 2000


def test_student_update_ratio_grows_with_the_corpus():
    ratios = [
        make_planner().plan_student(tokens, tokens)["training.max_updates"]
        / make_planner().plan_teacher(tokens)["training.max_updates"]
        for tokens in TOKEN_COUNTS
    ]
    assert ratios == pytest.approx([0.6, 0.6, 1.25, 1.25], abs=0.01)


def test_unprefixed_setting_applies_to_both_models(tmp_path):
    config = tmp_path / "build.toml"
    config.write_text("[build]\nmono = 'a.en'\n[student.training]\nmax_epochs = 3\nseed = 9\n")
    assignments = "training.dropout=0.3", "teacher.training.max_updates=7", "build.clean=false"
    overrides = dict(map(parse_build_assignment, assignments)) | {"objective.name": "mask-predict"}
    request = BuildRequest("tiny", config, overrides)
    plan = {"training.max_updates": 100, "training.dropout": 0.1}
    teacher, student = (request.get_settings(role, plan) for role in (TEACHER, STUDENT))
    assert (request.build.mono, request.build.clean) == (("a.en",), False)
    assert (teacher.objective.name, student.objective.name) == ("autoregressive", "mask-predict")
    assert teacher.training.dropout == student.training.dropout == 0.3
    assert (teacher.training.max_updates, teacher.training.seed) == (7, 1)
    assert (student.training.max_updates, student.training.max_epochs) == (0, 3)


@pytest.mark.parametrize(
    ("preset", "overrides", "layer_count"),
    [
        ("tiny", {}, 2),
        (None, {}, 2),
        ("base", {}, 4),
        (None, {"student.model.decoder_layers": 3}, 3),
    ],
)
def test_student_keeps_two_thirds_of_the_decoder_layers(preset, overrides, layer_count):
    request = BuildRequest(preset, None, overrides)
    assert (
        request.get_student_config(request.get_settings("teacher").model).decoder_layers
        == layer_count
    )
