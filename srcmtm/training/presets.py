"""Resolving settings: a preset, then a TOML file, then overrides."""

import json
import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from srcmtm.common.errors import SrcmtmError
from srcmtm.training.settings import Settings
lazy from srcmtm.model.folder import CONFIG_FILE, TOKENIZER_FILE, load_tokenizer
lazy from srcmtm.model.folder import read_config as read_model_config
lazy from srcmtm.model.hub import download_config, resolve_model_directory
lazy from srcmtm.pretrained.loading import is_transformers

PRESETS: dict[str, dict[str, Any]] = {
    "tiny": {
        "model.width": 128,
        "model.feed_forward": 512,
        "model.encoder_layers": 2,
        "model.decoder_layers": 2,
        "model.vocabulary": 1000,
        "optimizer.learning_rate": 3e-3,
        "optimizer.warmup": 100,
        "training.dropout": 0.05,
        "training.batch_tokens": 1024,
        "training.micro_batches": 2,
        "dev.every": 250,
    },
    "small": {},
    "base": {
        "model.width": 512,
        "model.feed_forward": 2048,
        "model.heads": 8,
        "model.encoder_layers": 6,
        "model.decoder_layers": 6,
        "model.vocabulary": 32000,
        "optimizer.learning_rate": 1e-3,
        "optimizer.warmup": 2000,
        "training.dropout": 0.2,
        "training.batch_tokens": 16384,
        "training.micro_batches": 2,
        "training.max_epochs": 40,
        "dev.every": 2000,
    },
}
_FINE_TUNING: dict[str, Any] = {
    "objective.name": "autoregressive",
    "objective.label_smoothing": 0.0,
    "optimizer.learning_rate": 1e-4,
    "optimizer.warmup": 10,
    "optimizer.weight_decay": 0.01,
    "training.dropout": 0.0,
    "training.batch_tokens": 350,
    "training.micro_batches": 1,
    "training.max_epochs": 1,
    "dev.every": 1000,
}
_T5_LEARNING_RATE = 1e-3  # Its weights are about ten times as large as the other families'.
_LIMIT_NAMES = ("training.max_updates", "training.max_epochs")


def load_settings(
    preset: str | None = None,
    config: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Settings:
    """Later arguments take precedence. `overrides` has dotted names, such as `training.seed`.

    `preset` defaults to the `preset` key of the `config` file, and then to `small`.
    """
    file_values = read_config(Path(config)) if config else {}
    file_preset = file_values.pop("preset", "small")
    preset = preset or str(file_preset)
    if preset not in PRESETS:
        raise SrcmtmError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    values = merge_overrides(file_values, overrides or {})
    defaults = get_fine_tuning_defaults(values.get("training.init_model"))
    return Settings.from_dict(merge_overrides(PRESETS[preset], defaults, values))


def get_fine_tuning_defaults(init_model: object) -> dict[str, Any]:
    """They suit a small corpus. Empty unless `init_model` names a pretrained model."""
    family = _get_family(init_model) if init_model and isinstance(init_model, str) else ""
    rate = {"optimizer.learning_rate": _T5_LEARNING_RATE} if family == "t5" else {}
    return _FINE_TUNING | rate if family else {}


def _get_family(model: str) -> str:
    """Reads no weights. Returns "" for an unreadable model, which training reports later."""
    with suppress(SrcmtmError, OSError, ValueError, LookupError, TypeError):
        path = download_config(model)
        if is_transformers(path):
            return str(json.loads(path.read_bytes())["model_type"])
        directory = resolve_model_directory(model)
        directory = directory / "model" if (directory / "model").is_dir() else directory
        if load_tokenizer(directory / TOKENIZER_FILE).is_pretrained:
            return "t5" if read_model_config(directory / CONFIG_FILE)[0].rms_norm else "other"
    return ""


def merge_overrides(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers take precedence. An update or epoch limit replaces both earlier limits."""
    values: dict[str, Any] = {}
    for layer in layers:
        if any(name in layer for name in _LIMIT_NAMES):
            values |= dict.fromkeys(_LIMIT_NAMES, 0)
        values |= {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in layer.items()}
    return values


def parse_assignment(text: str, field_types: Mapping[str, Any] | None = None) -> tuple[str, Any]:
    """Parses `section.name=value`. An invalid value stays a string, which validation rejects."""
    name, separator, value = map(str.strip, text.partition("="))
    if not separator:
        raise SrcmtmError(f"--set takes section.name=value, not {text!r}")
    kind = (field_types or Settings.get_field_types()).get(name, str)
    try:
        return name, {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
    except KeyError, ValueError:
        return name, value


def read_config(path: Path) -> dict[str, Any]:
    """Returns the values of a TOML file, keyed by dotted name."""
    try:
        return _flatten_sections(tomllib.loads(path.read_text("utf-8-sig")))
    except OSError as error:
        raise SrcmtmError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SrcmtmError(f"{path} is not UTF-8 text; save as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SrcmtmError(f"{path} is not valid TOML: {error}") from None


def _flatten_sections(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in section.items():
        name = prefix + key
        values |= _flatten_sections(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return values
