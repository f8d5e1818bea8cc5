"""A whole training step and a whole decode through the GPU kernels."""

import numpy as np
import pytest
import torch

from srcmtm import Translator
from srcmtm.common.trees import map_tree
from srcmtm.text.lines import read_lines
from srcmtm.training.weights import FlatWeights
from srcmtm_kernels.backend import force_backend
from tests.support.models import (
    compute_gradients,
    make_method,
    make_objective,
    make_random_batcher,
    make_random_model,
)
from tests.support.runs import ENVIRONMENT, run_cli

pytestmark = [pytest.mark.kernels, pytest.mark.usefixtures("no_fallback")]


@pytest.mark.parametrize(("draft", "activation"), [("argmax", "relu"), ("sample", "gelu")])
def test_training_step_matches_reference(gpu_device, draft, activation):
    objective, sizes = make_objective(draft=draft), {"encoder_layers": 1, "activation": activation}
    batch, _ = make_random_batcher(objective, micro_batches=2).build_batch(0, np.arange(8))
    with force_backend("gpu"):
        actual = compute_gradients(
            make_random_model(0.2, torch.float32, **sizes).to(gpu_device), objective, batch
        )
    with force_backend("reference"):
        exact = compute_gradients(make_random_model(0.2, **sizes), objective, batch)
    torch.testing.assert_close(
        actual, exact, atol=3e-5, rtol=1e-5, check_dtype=False, check_device=False
    )


def test_16_bit_step_accumulates_into_the_flat_gradient(gpu_device):
    """Only here do all the fusions run together, as they do in training."""
    objective, gradients = make_objective(), []
    batch, _ = make_random_batcher(objective, micro_batches=2).build_batch(0, np.arange(8))
    batch = map_tree(lambda tensor: tensor.to(gpu_device), batch, torch.Tensor)
    for backend, dtype in (("gpu", torch.float16), ("reference", torch.float32)):
        model = make_random_model(0.2, torch.float16, encoder_layers=1)
        method = make_method(objective)
        weights = FlatWeights(model, torch.device(gpu_device), dtype, len(method.metric_names))
        metrics = dict(zip(method.metric_names, weights.metrics, strict=True))
        with force_backend(backend):
            method.accumulate_gradients(model, batch, weights.master.new_ones(()), metrics)
        gradients.append(weights.get_views(weights.gradient))
    actual, exact = gradients
    for name, gradient in exact.items():
        assert (actual[name] - gradient).norm() < 0.03 * gradient.norm(), name


def test_decoding_matches_reference(gpu_device, trained, corpus):
    lines = read_lines(corpus / "test.en")[:2]
    translations = []
    for backend in ("gpu", "reference"):
        with force_backend(backend):
            translator = Translator.load(trained, device=gpu_device, precision="fp32")
            translations.append(translator.translate(lines, iterations=4, length_beam=2))
    assert translations[0] == translations[1]


def test_cli_output_with_forced_gpu_backend_matches_reference(trained):
    arguments = (
        "translate",
        "--model",
        trained,
        "--precision=fp32",
        "--iterations=2",
        "--length-beam=1",
    )
    actual, expected = (
        run_cli(
            *arguments,
            input=b"A dog sees.\n",
            env=ENVIRONMENT | {"SRCMTM_BACKEND": name},
            check=True,
        )
        for name in ("gpu", "reference")
    )
    assert actual.stdout == expected.stdout != b"\n"
