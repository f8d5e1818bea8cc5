"""Upgrades files of earlier releases in memory, so that other modules see only the current format.

Format 1 has no checksum, so plausibility checks detect corruption. All names are stored keys.
"""

import json
import re
from typing import Any

import numpy as np

from srcmtm.common.validation import MAX_WEIGHT, Arrays, check_no_zero_run, check_range, require

_DISTILLATION_DEFAULTS = {"search": "auto", "beam": 5, "split": True, "protect": True}


def parse_header(metadata: dict[str, str], key: str) -> Any:
    """Format 1 weights and lexicons have plain safetensors metadata, with no JSON under `key`."""
    return json.loads(metadata[key]) if key in metadata else {**metadata, "format_version": 1}


def migrate_file(kind: str, arrays: dict[str, np.ndarray], header: dict[str, Any]) -> bool:
    """Validates and upgrades a format 1 file in place. Returns False for any other file."""
    if header["format_version"] != 1 or "checksum" in header:
        return False
    if kind in ("model", "snapshot"):
        require(header.get("precision") != "int8", "it has no checksum")  # Exports are format 2.
        _check_weights(arrays)
    elif kind == "checkpoint":
        _migrate_checkpoint(arrays, header["progress"])
    elif kind == "alignment model":
        for side in ("source", "target"):  # Each case-folded word is its only spelling.
            words = arrays[f"{side}.spellings"] = arrays[f"{side}.words"]
            word_count = 1 + np.count_nonzero(words == ord("\n"))
            arrays[f"{side}.spelling_words"] = np.arange(word_count, dtype=np.int32)
            arrays[f"{side}.spelling_counts"] = np.ones(word_count, np.int64)
    return True


def migrate_distillation_record(record: dict[str, Any], job: str) -> dict[str, Any]:
    """Format 1 lists every option, so it matches a `job` that differs only by defaults."""
    if record.get("format_version", 1) != 1:
        return record
    is_same = _remove_defaults(record["job"]) == _remove_defaults(job)
    return record | {"format_version": 2, "job": job if is_same else record["job"]}


def migrate_run_identity(stored: dict[str, Any], requested: dict[str, Any]) -> dict[str, Any]:
    """Until 0.2.0, an objective's parameters were not trained, and were recorded by value."""
    key = "objective.parameters"
    literals = re.split(r"parameter \[[\d, ]*]", requested.get(key, ""))
    pattern = r"(?:array \w{12}|\[*[-+.\de]+]*)".join(map(re.escape, literals))
    is_same = key in stored and re.fullmatch(pattern, stored[key])
    return stored | {key: requested[key]} if is_same else stored


def _remove_defaults(description: str) -> tuple[str, dict[str, Any]]:
    teacher, options = json.loads(description)
    return teacher, {k: v for k, v in options.items() if v != _DISTILLATION_DEFAULTS.get(k)}


def _check_weights(weights: Arrays) -> None:
    """Runs of zeros are valid only in biases, and in the sines of position 0."""
    for key, weight in weights.items():
        check_range(key, weight, -MAX_WEIGHT, MAX_WEIGHT)
        if key.endswith("positions"):
            check_no_zero_run(key, weight.ravel()[weight.shape[1] // 2 :])
        elif not key.endswith(("bias", "shift")):
            check_no_zero_run(key, weight)


def _migrate_checkpoint(arrays: Arrays, progress: dict[str, Any]) -> None:
    # Format 1 does not record whether the run finished. One that stopped at an evaluation may have.
    at_evaluation = progress["evaluated"] == progress["update"]
    progress["finished_at"] = progress["update"] if at_evaluation else 0
    progress["final"] = [update for _, update in progress["best"]] if at_evaluation else []
    progress["finished_limit"] = 0
    _check_weights({key: array for key, array in arrays.items() if key.startswith("weights/")})
    check_range("steps", arrays["steps"], 0, progress["update"])
    require(arrays.get("loss_scale", 1) > 0, "loss_scale is not above 0")
    for key, second_moment in arrays.items():
        if key.startswith("exp_avg_sq/"):  # Adam divides by it, so zeroed values would diverge.
            check_range(key, second_moment, 0, np.inf)
            first_moment = arrays[key.replace("exp_avg_sq/", "exp_avg/")]
            require((abs(first_moment[second_moment == 0]) < 1e-12).all(), f"{key} has lost values")
