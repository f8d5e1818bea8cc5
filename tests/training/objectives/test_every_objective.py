"""Invariants that the trainer requires of every objective."""

import gc
import weakref

import numpy as np
import pytest
import torch

from srcmtm import load_settings
from srcmtm.data.shapes import FixedShapes
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.objectives import METHODS
from srcmtm.training.updater import Updater
from tests.support.models import (
    compute_gradients,
    make_method,
    make_objective,
    make_random_batcher,
    make_random_model,
)

SENTENCES = np.arange(17)


@pytest.fixture(params=METHODS)
def objective(request):
    return make_objective(name=request.param, planted_errors=0.2)


def make_updater(objective):
    model, group = make_random_model(0.2, torch.float32), ProcessGroup(torch.device("cpu"))
    return Updater(model, make_method(objective), load_settings(), group, torch.float32)


@pytest.mark.parametrize(("world_size", "micro_batches"), [(1, 4), (3, 2)])
def test_gradient_is_independent_of_micro_batches_and_ranks(objective, world_size, micro_batches):
    model = make_random_model(0.3)

    def compute_shard(**split):
        return compute_gradients(
            model, objective, make_random_batcher(objective, **split).build_batch(3, SENTENCES)[0]
        )

    shards = [
        compute_shard(micro_batches=micro_batches, rank=rank, world_size=world_size)
        for rank in range(world_size)
    ]
    gradient = {name: sum(gradients[name] for gradients, _ in shards) for name in shards[0][0]}
    combined = gradient, sum(metrics for _, metrics in shards)
    torch.testing.assert_close(combined, compute_shard(), atol=1e-12, rtol=1e-12)
    assert gradient["encoder.position_embedding"].any()


def test_gradient_is_independent_of_padding_and_empty_micro_batches(objective):
    model = make_random_model(0.3, torch.float32)
    overpadded = make_random_batcher(objective, 6, FixedShapes())
    overpadded.build_batch(0, np.arange(150))
    results = [
        compute_gradients(model, objective, batcher.build_batch(1, np.arange(3))[0])
        for batcher in (overpadded, make_random_batcher(objective))
    ]
    torch.testing.assert_close(*results, atol=3e-5, rtol=1e-5)


def test_loss_scale_multiplies_gradient_but_not_metrics(objective):
    updater, results = make_updater(objective), []
    batch, _ = make_random_batcher(objective, micro_batches=2).build_batch(0, SENTENCES)
    for loss_scale in (1, 64):
        updater.optimizer.loss_scale.fill_(loss_scale)
        updater.compute_gradient(batch)
        results.append((updater.weights.gradient / loss_scale, updater.weights.metrics.clone()))
    torch.testing.assert_close(*results, atol=1e-9, rtol=1e-6)
    assert results[0][0].norm() > 0.1


def test_updater_has_no_reference_cycle(objective):
    gc.disable()
    try:
        updater = make_updater(objective)
        updater.update(make_random_batcher(objective).build_batch(0, SENTENCES)[0], 1e-3)
        references = weakref.ref(updater), weakref.ref(updater.compute_gradient)
        del updater
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
