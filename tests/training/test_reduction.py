"""The overlapped all-reduce starts on each bucket only when its gradient is final."""

import numpy as np
import pytest
import torch

from srcmtm import load_settings
from srcmtm.data.shapes import FixedShapes
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.objectives import METHODS
from srcmtm.training.updater import Updater
from tests.support.models import make_method, make_objective, make_random_batcher, make_random_model


class DoublingGroup(ProcessGroup):
    """Acts as two equal ranks. A gradient that arrives after its reduction is not doubled."""

    def all_reduce(self, tensor):
        tensor.mul_(2 if self.is_distributed else 1)

    def start_all_reduce(self, tensor):
        self.all_reduce(tensor)
        return bool


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("micro_batches", [1, 3])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_every_gradient_is_reduced_exactly_once(name, micro_batches, device):
    objective, buffers = make_objective(name=name), {False: [], True: []}
    settings = load_settings(overrides={"optimizer.clip_norm": 0})
    for is_distributed, results in buffers.items():
        model = make_random_model(0.2, torch.float32, norm="post" if micro_batches > 1 else "pre")
        group = DoublingGroup(torch.device(device), is_distributed=is_distributed)
        updater = Updater(model, make_method(objective), settings, group, torch.float32)
        batcher = make_random_batcher(objective, micro_batches, FixedShapes())
        batcher.build_batch(0, np.arange(40))  # Sets padded sizes, so later updates are replays.
        for update in range(3):
            updater.update(batcher.build_batch(update, np.arange(20))[0], learning_rate=0)
            results.append(updater.weights.reduction_buffer.cpu() / (1 + is_distributed))
    torch.testing.assert_close(*buffers.values(), atol=1e-5, rtol=1e-4)
