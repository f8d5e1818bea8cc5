"""Random models and batches, with no files."""

from types import SimpleNamespace

import numpy as np
import torch

from srcmtm.common.trees import map_tree
from srcmtm.data.batch import Batcher
from srcmtm.data.shapes import DynamicShapes
from srcmtm.model.config import ModelConfig
from srcmtm.model.initialization import initialize_weights
from srcmtm.model.packing import Packed
from srcmtm.model.torch_transformer import TorchTransformer
from srcmtm.training.objectives import create_method, paper
from srcmtm.training.objectives.method import MethodSetup
from srcmtm.training.objectives.objective import Objective
from srcmtm.training.settings import ObjectiveSettings

IDS = SimpleNamespace(blank_id=60, mask_id=61, length_id=62, boundary_id=63, size=64)
IDS.source_prefix, IDS.source_suffix, IDS.target_prefix = [IDS.length_id], [], []
IDS.is_pretrained = False
SIZES = {"width": 32, "feed_forward": 48, "heads": 2, "encoder_layers": 2, "decoder_layers": 2}


def make_random_model(dropout=0.0, dtype=torch.float64, **changes):
    config = ModelConfig(**{**SIZES, "max_length": 20, **changes})
    model = initialize_weights(TorchTransformer(config, IDS.size, dropout), seed=3)
    generator = torch.Generator().manual_seed(4)
    with torch.no_grad():
        for weight in model.parameters():  # Constant vectors would hide a swap of two of them.
            weight += 0.1 * torch.randn(weight.shape, generator=generator)
    return model.to(dtype)


class RandomCorpusSide:
    """A fake CorpusSide."""

    def __init__(self, seed, count=200, max_length=12):
        generator = np.random.default_rng(seed)
        sizes = generator.integers(1, max_length + 1, count)
        self.sentences = [generator.integers(0, 12, size).tolist() for size in sizes]

    def gather_sentences(self, indices):
        return Packed.from_sequences([self.sentences[index] for index in indices])

    def sample_tokens(self, uniform):
        return (12 * uniform).astype(np.int64)

    def get_lengths(self, indices):
        return self.gather_sentences(indices).lengths


def make_objective(**changes):
    return Objective(ObjectiveSettings(**{"planted_errors": 0.0, **changes}))


def make_method(objective, max_length=20):
    lengths = (RandomCorpusSide(seed).get_lengths(range(200)) for seed in (1, 2))
    return create_method(objective, MethodSetup(IDS, max_length, *lengths))


def make_random_batcher(objective, micro_batches=1, shapes=None, **keywords):
    sides = RandomCorpusSide(1), RandomCorpusSide(2)
    return Batcher(
        *sides, make_method(objective), shapes or DynamicShapes(), 5, micro_batches, **keywords
    )


def compute_gradients(model, objective, batch):
    """Returns the gradient of each parameter, and the metrics, from the training method."""
    bias = model.review_bias
    batch = map_tree(lambda tensor: tensor.to(bias.device), batch, torch.Tensor)
    model.zero_grad()
    method = make_method(objective)
    names, scale = method.metric_names, bias.new_ones(()) / batch.predicted_total[0]
    metrics = bias.new_zeros(len(names))
    method.accumulate_gradients(model, batch, scale, dict(zip(names, metrics, strict=True)))
    return get_gradients(model), metrics


def compute_paper_gradients(model, batcher, batch, counts):
    """Like `compute_gradients`, but with paper.py, for a batch of the first sentences."""
    model.zero_grad()
    observed = []
    for inputs in batch.micro_batches:
        lengths = [length for length in inputs.masked.lengths.tolist() if length]
        observed += inputs.masked.target.tokens[: sum(lengths)].split(lengths)
    sentence_losses = [
        paper.compute_losses(
            model, IDS, torch.tensor(x), torch.tensor(y), observed_tokens == IDS.mask_id, 0.1
        )
        for x, y, observed_tokens in zip(
            batcher.source.sentences, batcher.target.sentences, observed, strict=False
        )
    ]
    (sum(losses.L for losses in sentence_losses) / counts.masked).backward()
    return get_gradients(model), sum(map(torch.stack, sentence_losses)).detach()


def get_gradients(model):
    return {
        name: torch.zeros_like(weight) if weight.grad is None else weight.grad.clone()
        for name, weight in model.named_parameters()
    }
