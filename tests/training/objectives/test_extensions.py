"""Custom objectives: their parameters, their losses, and their record in config.toml."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from examples.correction_loss import CorrectionLoss
from srcmtm import Objective, SrcmtmError, Translator, load_settings, train
from srcmtm.cli.app import app
from srcmtm.training.objectives import METHODS
from srcmtm.training.settings import ObjectiveSettings
from tests.support.extensions import BagOfWords
from tests.support.models import compute_gradients, make_random_batcher, make_random_model
from tests.support.runs import (
    FIXED_SCHEDULE,
    assert_same_run,
    make_settings,
    make_train_arguments,
    read_checkpoint,
    read_log_rows,
)

BAG_OF_WORDS = "tests.support.extensions:BagOfWords"


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_parameters_are_trained_saved_and_resumed(corpus, tmp_path):
    changes = FIXED_SCHEDULE | {"dev.every": 6, "dev.average": 1}
    settings = make_settings(corpus, changes)
    first, second, third = (BagOfWords(settings.objective) for _ in range(3))
    initial_gain = second.gain[0].detach().copy_(first.gain[0].detach()).item()
    train(settings, tmp_path / "whole", first)
    assert first.gain[0].item() != initial_gain
    train(
        make_settings(corpus, changes | {"training.max_updates": 6}), tmp_path / "resumed", second
    )
    train(settings, tmp_path / "resumed", third)  # Its initial gain is another random number.
    torch.testing.assert_close(first.head.state_dict(), third.head.state_dict(), atol=0, rtol=0)
    assert not torch.equal(first.head.weight, second.head.weight)
    assert torch.equal(
        read_checkpoint(tmp_path / "whole")["weights/objective.head.bias"], first.head.bias
    )
    assert train(settings, tmp_path / "whole", first).finished
    row = read_log_rows(tmp_path / "whole")[-1]
    terms = [row[f"{name}_loss"] for name in ("word", "length", "review", "bag")]
    assert row["loss"] == pytest.approx(sum(terms)) and all(terms)


class ScaledLengthLoss(Objective):
    def __init__(self, settings, is_trained):
        super().__init__(settings)
        self.layer = nn.Linear(2, 1).requires_grad_(is_trained)

    def length_loss(self, logits, lengths):
        return super().length_loss(logits, lengths) * self.layer(torch.ones(2)).exp().sum()


def test_run_that_did_not_train_its_objective_parameters_resumes(corpus, tmp_path):
    """Frozen parameters are stored as 0.2.0 stored all of them."""
    for max_updates, is_trained in (2, False), (4, True):
        settings = make_settings(corpus, {"training.max_updates": max_updates})
        objective = ScaledLengthLoss(settings.objective, is_trained)
        initial_bias = objective.layer.bias.item()
        assert train(settings, tmp_path, objective).updates == max_updates
    assert objective.layer.bias.item() != initial_bias


def test_config_reproduces_a_custom_run_whose_model_loads_without_the_class(corpus, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    invoke_cli(*make_train_arguments(corpus, first), "--objective", BAG_OF_WORDS)
    invoke_cli("train", "--config", first / "config.toml", "--out", second)
    assert_same_run(first, second)
    assert "bag_loss" in read_log_rows(second)[0]
    assert not any(b"extensions" in path.read_bytes() for path in (first / "model").iterdir())
    (first / "config.toml").write_text('[objective]\nsubclass = "absent:Class"')
    assert len(Translator.load(first).translate(["A dog."])) == 1


def test_config_is_rejected_if_it_cannot_reproduce_the_instance(corpus, tmp_path):
    settings = make_settings(corpus, {"training.max_updates": 1})
    train(settings, tmp_path / "run", BagOfWords(settings.objective, weight=0.5))
    arguments = "train", "--config", tmp_path / "run/config.toml", "--out", tmp_path / "copy"
    with pytest.raises(SrcmtmError, match=r"weight=0.5.*weight=1"):
        invoke_cli(*arguments)
    invoke_cli(*arguments, "--objective=mask-predict")
    assert not load_settings(config=tmp_path / "copy/config.toml").objective.subclass


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.module:Class", "cannot import.*No module named 'absent'"),
        ("tests.support.extensions:Absent", "cannot import.*Absent"),
        ("__main__:FocalLoss", "a script defined"),
        ("pathlib:Path", "not a subclass of srcmtm.Objective"),
        ("a b:c", "cannot import"),
    ],
)
def test_invalid_class_name_is_rejected_before_any_work(corpus, tmp_path, name, message):
    with pytest.raises(SrcmtmError, match=message):
        invoke_cli(*make_train_arguments(corpus, tmp_path / "run"), "--objective", name)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("mask_counts", "masked_counts"),
        ("masked_scores", "mask_scores"),
        ("wordLoss", "word_loss"),
        ("lenght_loss", "length_loss"),
        ("reviewer_loss", "review_loss"),
        ("compute_extra_loss", "compute_extra_losses"),
    ],
)
def test_misspelt_override_is_rejected_unless_it_is_called(name, hook):
    members = {name: lambda self: None}
    with pytest.raises(SrcmtmError, match=f"Custom.{name} overrides nothing; did you mean {hook}"):
        type("Custom", (Objective,), members)(ObjectiveSettings())
    members["get_helper"] = eval(f"lambda self: self.{name}")
    assert type("Custom", (Objective,), members)(ObjectiveSettings()).get_helper()


class LateLayer(Objective):
    def length_loss(self, logits, lengths):
        self.layer = nn.Linear(1, 1)
        return super().length_loss(logits, lengths)


class UndeclaredLoss(Objective):
    def compute_extra_losses(self, prediction):
        return {"norm_loss": prediction.hidden.sum()}


@pytest.mark.parametrize(
    ("subclass", "message"),
    [
        (LateLayer, "objective.layer.* was created during an update"),
        (UndeclaredLoss, "each of loss_names.*norm_loss"),
        (type("Custom", (Objective,), {"loss_names": ("norm",)}), "end in _loss"),
        (
            type("Custom", (Objective,), {"scale": torch.ones(1, requires_grad=True)}),
            "nn.Parameter",
        ),
    ],
)
def test_objective_that_would_train_incorrectly_is_rejected(corpus, tmp_path, subclass, message):
    settings = make_settings(corpus)
    with pytest.raises(SrcmtmError, match=message):
        train(settings, tmp_path, subclass(settings.objective))


class RepeatedPass(Objective):
    """Computes the word loss from a second decoder pass, and checks the sentence boundaries."""

    def word_loss(self, prediction):
        sentences, is_real = prediction.sentences, prediction.gold >= 0
        rows = torch.arange(len(is_real)) if prediction.rows is None else prediction.rows.long()
        start, end = sentences.target_bounds[prediction.sentence_indices].T
        assert ((start <= rows) & (rows < end))[is_real].all()
        assert torch.equal(sentences.gold[rows][is_real], prediction.gold[is_real])
        assert sentences.source_bounds.diff().sum() < len(sentences.encoder_states)
        hidden = sentences.decode(sentences.tokens).hidden[rows]
        return super().word_loss(replace(prediction, hidden=hidden))


def compute_model_gradients(objective, micro_batches):
    model = make_random_model()
    objective.create_modules(model)
    batch, _ = make_random_batcher(objective, micro_batches).build_batch(0, np.arange(12))
    return compute_gradients(model, objective, batch)


@pytest.mark.parametrize("name", METHODS)
def test_repeated_decoder_pass_gives_the_stock_gradients(name):
    settings = ObjectiveSettings(name=name)
    results = (compute_model_gradients(cls(settings), 2) for cls in (RepeatedPass, Objective))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", METHODS)
def test_loss_on_encoder_states_reaches_the_encoder(name):
    class StateSum(Objective):
        loss_names = ("state_loss",)

        def compute_extra_losses(self, prediction):
            starts, ends = prediction.sentences.source_bounds.T
            return {"state_loss": prediction.sentences.encoder_states[starts[starts < ends]].sum()}

    settings, key = ObjectiveSettings(name=name), "encoder.layers.1.feed_forward.add_norm.norm_bias"
    custom, stock = (compute_model_gradients(cls(settings), 2)[0] for cls in (StateSum, Objective))
    _, counts = make_random_batcher(Objective(settings)).build_batch(0, np.arange(12))
    assert (custom[key] - stock[key]).tolist() == pytest.approx([12 / counts.masked] * 32)


def test_correction_example_does_not_depend_on_the_split():
    whole, split = (compute_model_gradients(CorrectionLoss(ObjectiveSettings()), n) for n in (1, 5))
    torch.testing.assert_close(whole, split)
    assert whole[1][-1] > 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_correction_example_trains(corpus, tmp_path, device):
    changes = {"objective.subclass": "examples.correction_loss:CorrectionLoss"}
    train(make_settings(corpus, changes | {"training.device": device}), tmp_path)
    first, last = read_log_rows(tmp_path)
    assert last["word_loss"] < first["word_loss"] and last["correction_loss"] > 0
