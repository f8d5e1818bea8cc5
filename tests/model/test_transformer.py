import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from srcmtm.model.packing import to_int32_tensor
from srcmtm.model.transformer import FeedForward, Rows
from srcmtm.training.objectives import paper
from srcmtm_kernels.attention.layout import Layout
from tests.support.models import (
    IDS,
    compute_gradients,
    compute_paper_gradients,
    make_objective,
    make_random_batcher,
    make_random_model,
)
from tests.support.paper import PaperModel, pad_sentences

PAPER_CONFIG = {
    "norm": "post",
    "activation": "gelu",
    "initialization": "paper",
    "shift_review": True,
}


@pytest.mark.parametrize("changes", [{}, PAPER_CONFIG], ids=["presets", "paper"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 3e-5)])
def test_training_losses_match_padded_reference_model(changes, dtype, tolerance, monkeypatch):
    model, objective = make_random_model(dtype=dtype, **changes), make_objective()
    batcher = make_random_batcher(objective)
    batch, counts = batcher.build_batch(0, np.arange(9))
    gradient, sums = compute_gradients(model, objective, batch)

    oracle = PaperModel(model)

    def encode(_, x):
        return oracle.encode([x[1:].tolist()], IDS.length_id)[0][0][0]

    def decode(_, encoded, y, causal):
        source = encoded[None], torch.ones(1, len(encoded), dtype=torch.bool)
        return oracle.decode(source, *pad_sentences([y.tolist()]), causal)[0]

    monkeypatch.setattr(paper, "encode", encode)
    monkeypatch.setattr(paper, "decode", decode)
    expected = compute_paper_gradients(model, batcher, batch, counts)
    torch.testing.assert_close(sums[:3], expected[1], atol=0, rtol=tolerance)
    torch.testing.assert_close(gradient, expected[0], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("shifted", [False, True])
def test_review_ignores_later_tokens(shifted):
    model = make_random_model(dtype=torch.float32, shift_review=shifted)
    positions = to_int32_tensor(range(8))
    source = Rows(to_int32_tensor([IDS.length_id, 1, 2, 3]), positions[:4])
    memory = model.project_memory(model.encode(source, Layout.from_lengths([4], [4])))

    def review(draft):
        rows = Rows(
            model.build_review_input(to_int32_tensor(draft), positions, IDS.boundary_id), positions
        )
        hidden = model.decode(
            rows, Layout.from_lengths([8], [8], True), memory, Layout.from_lengths([8], [4])
        )
        return hidden @ model.review_head

    changed = review([1, 2, 3, 4, 9, 6, 7, 8]) != review([1, 2, 3, 4, 5, 6, 7, 8])
    assert changed.tolist() == [position >= 4 + shifted for position in range(8)]


def encode_sentence(model):
    rows = Rows(to_int32_tensor([IDS.length_id, 1, 2]), to_int32_tensor(range(3)))
    return model.encode(rows, Layout.from_lengths([3], [3]))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_has_equal_and_independent_weights(clone):
    model = make_random_model()
    expected, copied = encode_sentence(model), clone(model)
    for weight in model.state_dict().values():
        weight.zero_()
    assert list(map(type, copied.modules())) == list(map(type, model.modules()))
    assert torch.equal(encode_sentence(copied), expected)


def test_layers_are_torch_modules_that_run_hooks():
    model, calls = make_random_model(), []
    layer = model.get_submodule("encoder.layers.1.feed_forward")
    assert isinstance(layer, nn.Module) and isinstance(layer, FeedForward)
    layer.register_forward_hook(lambda module, inputs, output: calls.append(output.normed))
    encoded = encode_sentence(model)
    assert len(calls) == 1 and calls[0] is encoded
