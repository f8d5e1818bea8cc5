"""Text to text at the paper's setting, T = 10 and ℓ = 5."""

import pytest
import torch

from benchmarks.torch_baseline_loops import BaselineTranslator
from benchmarks.workload import DEVICE, DTYPE, ON_GPU, build_train_state, make_translation_workload
from srcmtm import Translator
from srcmtm.common.devices import get_precision_name
from srcmtm.model.folder import SavedModel
from srcmtm.text.lines import read_lines

SCHEDULE = {"iterations": 10, "length_beam": 5, "review_weight": 0, "split": False}


@pytest.fixture(scope="module")
def saved(request, corpus, tmp_path_factory):
    if directory := request.config.getoption("model"):
        return SavedModel.load(directory)
    # Untrained weights take the same time, once they predict realistic lengths.
    directory = tmp_path_factory.mktemp("runs")
    _, state = build_train_state(corpus, directory, "small", with_lexicon=True)
    model = state.live_model
    model.weights["length_head"].zero_()
    model.weights["length_bias"].copy_(-(torch.arange(model.config.max_length) - 15.1).abs())
    return model


@pytest.fixture(scope="module")
def lines(request, corpus):
    return [line for line in read_lines(request.config.getoption("text") or corpus[0]) if line]


@pytest.mark.parametrize("mode", ["one at a time", "a file"])
def test_mask_predict_against_torch_nn(compare_rates, record_metric, saved, lines, mode):
    translator = Translator(saved, DEVICE, get_precision_name(DTYPE))
    batches = (
        [[line] for line in lines[:16]]
        if mode == "one at a time"
        else [lines[: 2048 if ON_GPU else 192]]
    )

    workload, baseline = (
        make_translation_workload(system.translate, batches, **SCHEDULE)
        for system in (translator, BaselineTranslator(translator))
    )
    compare_rates("sentences", workload, {"torch.nn": baseline}, 3, 1)

    fp32_translator = Translator(saved, DEVICE, "fp32")
    outputs = [
        translator.translate(lines[:16], **SCHEDULE)
        for translator in (fp32_translator, BaselineTranslator(fp32_translator))
    ]
    equal_count = sum(a == b for a, b in zip(*outputs, strict=True))
    record_metric(
        "percent of fp32 translations equal to the peer's", 100 * equal_count / len(outputs[0])
    )
