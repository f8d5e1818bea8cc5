"""Aggregates the scores of runs that differ only in their seed."""

import json
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mean, stdev
from typing import Any

type Row = dict[str, Any]


def group_seeds(models: Sequence[Row], run_directories: Sequence[Path]) -> list[Row]:
    """A model without its run's files is in no group, and a repeated seed counts once."""
    groups = defaultdict[str, dict[int, Row]](dict)
    for model, directory in zip(models, run_directories, strict=True):
        with suppress(OSError, ValueError, KeyError):
            identity = json.loads((directory / "run.json").read_bytes())["identity"]
            training = tomllib.loads((directory / "config.toml").read_text("utf-8"))["training"]
            # The identity omits the limits, since a resumed run may change them.
            identity |= {name: training.get(name) for name in ("max_updates", "max_epochs")}
            seed = identity.pop("training.seed")
            groups[json.dumps(identity, sort_keys=True)].setdefault(seed, model)
    return [_summarize_group(group) for group in groups.values() if len(group) > 1]


def _summarize_group(group: dict[int, Row]) -> Row:
    quality = []
    for rows in zip(*(model["quality"] for model in group.values()), strict=True):
        columns = {key: [row[key] for row in rows] for key in ("bleu", "chrf", "repeats")}
        summary = {key: {"mean": mean(v), "deviation": stdev(v)} for key, v in columns.items()}
        quality.append({"decoding": rows[0]["decoding"], **summary})
    names = [model["name"] for model in group.values()]
    return {"models": names, "seeds": list(group), "quality": quality}
