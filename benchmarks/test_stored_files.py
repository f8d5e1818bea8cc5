"""What checksums cost on loading, and how long a checkpoint blocks training."""

from contextlib import closing
from functools import partial

import pytest
import safetensors.numpy
import safetensors.torch
import torch

from benchmarks.workload import DEVICE, ON_GPU
from srcmtm.common.files import replace_file
from srcmtm.model.config import ModelConfig
from srcmtm.model.folder import SavedModel
from srcmtm.model.torch_transformer import TorchTransformer
from srcmtm.training.checkpoint import TrainingProgress, save_checkpoint
from srcmtm.training.writer import CheckpointWriter, copy_to_host


def count_as_one(function):
    return lambda: (function(), 1)[1]


def test_model_loading_against_safetensors(compare_rates, require_option, tmp_path):
    directory = tmp_path / "model"
    SavedModel.load(require_option("model")).save(directory)

    def load_unchecked():
        return [safetensors.numpy.load_file(path) for path in directory.glob("*.safetensors")]

    compare_rates(
        "models",
        count_as_one(partial(SavedModel.load, directory)),
        {"its arrays alone": count_as_one(load_unchecked)},
    )


@pytest.fixture
def state():
    weights = TorchTransformer(ModelConfig(), 8064).state_dict()
    return {
        f"{kind}/{name}": torch.rand(weight.shape, device=DEVICE)
        for kind in ("weights", "exp_avg", "exp_avg_sq")
        for name, weight in weights.items()
    }


def test_checkpoint_stall_against_safetensors(compare_rates, state, tmp_path):
    """Counts the training thread's time. On a GPU, the file is written after that."""
    with closing(CheckpointWriter(in_background=ON_GPU)) as writer:

        def run_srcmtm():
            copy = copy_to_host(state)
            writer.submit(partial(save_checkpoint, tmp_path / "srcmtm", copy, TrainingProgress()))

        def save_with_safetensors():
            copy = {name: tensor.cpu() for name, tensor in state.items()}
            replace_file(tmp_path / "plain", safetensors.torch.save(copy))

        peers = {
            "_the last write ends": count_as_one(writer.wait),
            "safetensors.save": count_as_one(save_with_safetensors),
        }
        compare_rates("checkpoints", count_as_one(run_srcmtm), peers, rounds=7)
