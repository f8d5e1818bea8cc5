import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import SrcmtmError, load_settings
from srcmtm.training.optimizer import compute_learning_rate
from srcmtm.training.presets import parse_assignment
from srcmtm.training.settings import OptimizerSettings, Settings

ROOT = Path(__file__).parents[2]


def test_flags_override_the_file_which_overrides_the_preset(tmp_path):
    config = tmp_path / "config.toml"
    text = '\ufeffpreset = "base"\r\n[training]\r\nseed = 7\r\ndropout = 0\r\nmax_updates = 9\r\n'
    config.write_text(text)
    settings = load_settings(config=config, overrides={"training.seed": 8})
    assert (settings.model.width, settings.training.dropout, settings.training.seed) == (512, 0, 8)
    assert (settings.training.max_updates, settings.training.max_epochs) == (9, 0)
    assert load_settings("tiny", config, {"training.max_epochs": 2}).training.max_updates == 0


@given(name=st.text(st.characters(codec="utf-8")))
def test_settings_round_trip_through_toml(tmp_path, name):
    settings = load_settings(
        "tiny", overrides={"data.src": name + "\x7f", "optimizer.epsilon": 1e-9}
    )
    (tmp_path / "config.toml").write_text(settings.to_toml())
    assert load_settings(config=tmp_path / "config.toml") == settings


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("optimizer.learning_rat=1", "did you mean optimizer.learning_rate"),
        ("dropout=0.1", "did you mean training.dropout"),
        ("training.dropout=1.5", "training.dropout must be at least 0 and below 1, not 1.5"),
        ("training.dropout=nan", "training.dropout must be at least"),
        ("training.batch_tokens=many", "training.batch_tokens must be an integer"),
        ("training.max_updates=0", "give one of training.max_updates"),
        ("model.heads=3", "model.width must be an even multiple of model.heads"),
        ("model.shift_review=yes", "must be true or false"),
        ("objective.name=bert", "must be one of self-review"),
        ("training.seed", "section.name=value"),
    ],
)
def test_invalid_setting_is_named_in_error(assignment, message):
    with pytest.raises(SrcmtmError, match=message):
        load_settings(overrides=dict([parse_assignment(assignment)]))


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"[model", "not valid TOML"), (b"\xff\xfe", "save as UTF-8"), (b"preset = 'huge'", "preset")],
)
def test_invalid_config_file_is_rejected(tmp_path, content, message):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(SrcmtmError, match=message):
        load_settings(config=tmp_path / "bad.toml")


def test_learning_rate_follows_schedule():
    paper = OptimizerSettings(learning_rate=5e-4, schedule="inverse-sqrt", warmup=10_000)
    rates = [compute_learning_rate(paper, update, 300_000) for update in (5000, 10_000, 40_000)]
    assert rates == pytest.approx([2.5e-4, 5e-4, 2.5e-4])
    linear = OptimizerSettings(learning_rate=0.4, warmup=2)
    rates = [compute_learning_rate(linear, update, 5) for update in range(1, 6)]
    assert rates == pytest.approx([0.2, 0.4, 0.3, 0.2, 0.1])


def test_every_setting_is_documented():
    text = (ROOT / "docs/settings.md").read_text()
    documented = set(re.findall(r"`((?!build\.)[a-z]+\.\w+)`", text))
    assert documented == Settings.get_field_types().keys()
