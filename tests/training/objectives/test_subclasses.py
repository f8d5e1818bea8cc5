"""Subclasses of Objective, as docs/extending.md describes them."""

import logging
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from srcmtm import Objective, SrcmtmError, train
from srcmtm.training.settings import ObjectiveSettings
from tests.support.models import IDS, make_random_batcher
from tests.support.runs import FIXED_SCHEDULE, make_settings, read_log_rows

EXAMPLES = Path(__file__).parents[3] / "examples"
FocalLoss = runpy.run_path(EXAMPLES / "focal_loss.py")["FocalLoss"]
SpanMasking = runpy.run_path(EXAMPLES / "span_masking.py")["SpanMasking"]


def render_masks(objective, micro_batches=1):
    """Returns a string for each of 100 sentences, with # at the masked words."""
    batch, _ = make_random_batcher(objective, micro_batches).build_batch(0, np.arange(100))
    masks = []
    for inputs in batch.micro_batches:
        lengths = [length for length in inputs.masked.lengths.tolist() if length]
        for words in inputs.masked.target.tokens[: sum(lengths)].split(lengths):
            masks.append("".join(".#"[word == IDS.mask_id] for word in words.tolist()))
    return masks


@pytest.mark.parametrize("name", ["self-review", "autoregressive"])
def test_focal_loss_example_trains(corpus, tmp_path, name):
    changes = {"objective.name": name, "objective.label_smoothing": 0, "training.precision": "fp32"}
    settings, losses = make_settings(corpus, changes), {}
    for gamma in (None, 0, 2):
        objective = None if gamma is None else FocalLoss(settings.objective, gamma)
        train(settings, tmp_path / str(gamma), objective)
        losses[gamma] = [row["word_loss"] for row in read_log_rows(tmp_path / str(gamma))]
    assert losses[0] == pytest.approx(losses[None], rel=1e-4)  # γ = 0 is cross-entropy.
    assert losses[2][1] < losses[2][0] < losses[0][0]


def test_span_example_masks_same_count_contiguously():
    spans, scattered = (render_masks(cls(ObjectiveSettings())) for cls in (SpanMasking, Objective))
    assert [mask.count("#") for mask in spans] == [mask.count("#") for mask in scattered]
    assert all("." not in mask.strip(".") for mask in spans)
    assert any("." in mask.strip(".") for mask in scattered)
    assert spans == render_masks(SpanMasking(ObjectiveSettings()), micro_batches=120)


def test_span_example_trains(corpus, tmp_path):
    settings = make_settings(corpus)
    assert train(settings, tmp_path, SpanMasking(settings.objective)).finished
    first, last = read_log_rows(tmp_path)
    assert last["word_loss"] < first["word_loss"]


def test_run_resumes_only_with_same_objective(corpus, tmp_path):
    short, longer = (
        make_settings(corpus, FIXED_SCHEDULE | {"training.max_updates": updates})
        for updates in (2, 4)
    )
    train(short, tmp_path, FocalLoss(short.objective, 2))
    mismatches = {
        "was 'FocalLoss'": None,
        "gamma=2.*now.*gamma=0": FocalLoss(short.objective, 0),
        "review_weight=5": FocalLoss(replace(short.objective, review_weight=5), 2),
    }
    for message, objective in mismatches.items():
        with pytest.raises(SrcmtmError, match=message):
            train(longer, tmp_path, objective)
    assert train(longer, tmp_path, FocalLoss(short.objective, 2.0)).updates == 4


@pytest.mark.parametrize(
    "make_value",
    [
        lambda x: np.float32(x),
        lambda x: {"rates": [0.5, (x,)], 3: {x, 7}},
        lambda x: np.full(5000, x),
        lambda x: torch.full((3,), x, dtype=torch.bfloat16),
        lambda x: torch.nn.CrossEntropyLoss(label_smoothing=x),
        lambda x: torch.nn.CrossEntropyLoss(weight=torch.full((3,), x)),
        lambda x: ObjectiveSettings(review_weight=x),
        lambda x: lambda loss: x * loss,
        lambda x: lambda loss, gamma=x: gamma * loss,
        lambda x: np.sqrt if x == 0.5 else np.log,
    ],
)
@pytest.mark.parametrize("name", ["value", "_value"])
def test_identity_includes_parameters_of_any_type(make_value, name):
    def get_identity(x):
        objective = Objective(ObjectiveSettings())
        objective.log = logging.getLogger("custom")
        setattr(objective, name, make_value(x))
        return objective.get_identity(objective.settings)

    assert get_identity(0.5) == get_identity(0.5) != get_identity(0.25)


def test_identity_includes_class_attributes():
    first, second = (type("Custom", (Objective,), {"gamma": gamma}) for gamma in (2, 0))
    settings = ObjectiveSettings()
    assert first(settings).get_identity(settings) != second(settings).get_identity(settings)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("masked_counts", lambda lengths, _: 0 * lengths, "from 1 to a sentence's length, not 0"),
        ("masked_counts", lambda lengths, _: lengths + 1, "from 1 to a sentence's length"),
        ("masked_counts", lambda lengths, _: lengths / 1, "one integer for each.*not float64"),
        ("masked_counts", lambda *_: 1, "one integer for each of 100 sentences"),
        ("mask_scores", lambda _, lengths, __: lengths, "one number, never NaN, for each"),
        ("mask_scores", lambda words, *_: words * np.nan, "one number, never NaN, for each"),
    ],
)
def test_invalid_masking_result_names_method_in_error(method, result, message):
    subclass = type("Custom", (Objective,), {method: staticmethod(result)})
    with pytest.raises(SrcmtmError, match=f"Custom.{method} must return {message}"):
        render_masks(subclass(ObjectiveSettings()))
