import pytest
import torch

from srcmtm import SrcmtmError, train
from srcmtm.model.folder import SavedModel
from srcmtm.model.initialization import initialize_from_weights
from srcmtm.training.objectives import paper
from tests.support.models import make_random_model
from tests.support.runs import make_settings


@pytest.mark.parametrize(("layers", "dropped"), [(3, []), (2, [1]), (1, [1, 2])])
def test_shallower_decoder_equals_deep_decoder_with_dropped_layers_zeroed(layers, dropped):
    deep, shallow = make_random_model(decoder_layers=3), make_random_model(decoder_layers=layers)
    initialize_from_weights(shallow, deep.config, deep.state_dict())
    for index in dropped:
        for name, weight in deep.decoder.layers[index].state_dict().items():
            if name.endswith(("output", "down_projection", "add_norm.bias")):
                weight.zero_()
    tokens = torch.arange(7)
    outputs = [paper.decode(m, paper.encode(m, tokens), tokens, True) for m in (deep, shallow)]
    torch.testing.assert_close(*outputs)


def test_init_decoder_layers_sets_student_depth(corpus, tmp_path):
    short = {"objective.name": "autoregressive", "training.max_updates": 1}
    train(make_settings(corpus, short | {"model.decoder_layers": 3}), tmp_path / "teacher")

    def train_student(layers):
        init_model = {"training.init_model": tmp_path / "teacher"}
        changes = short | init_model | {"training.init_decoder_layers": layers}
        return train(make_settings(corpus, changes), tmp_path / "student").model

    with pytest.raises(SrcmtmError, match="has only 3 decoder layers"):
        train_student(4)
    assert SavedModel.load(train_student(2)).config.decoder_layers == 2
    with pytest.raises(SrcmtmError, match="decoder_layers was 2, now 1"):
        train_student(1)
