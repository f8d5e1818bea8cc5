"""A random model in each runtime, with a vocabulary of 60 whole words and no files."""

import copy
from types import SimpleNamespace

import torch

from srcmtm.common.serialization import to_stored_key
from srcmtm.model.config import ModelMetadata
from srcmtm.runtime.cpu.traced import TracedRuntime
from srcmtm.runtime.cuda.graphs import GraphRuntime
from srcmtm.runtime.network import LoadedModel
from srcmtm.runtime.runtime import Runtime
from srcmtm_kernels.native import load_cpu_module
from tests.support.models import IDS, make_random_model


def create_decoding_model(**changes):
    """With three decoder layers: in a first layer, stale keys and values would be exact."""
    model = make_random_model(dtype=torch.float32, **{"decoder_layers": 3, **changes})
    return model.requires_grad_(False)


def build_runtime(
    model,
    kind="traced",
    *,
    writable_count=60,
    precision="fp32",
    kernels=None,
    device="cpu",
    lexicon=None,
    slot_ratio=0.0,
):
    tokenizer = SimpleNamespace(
        **vars(IDS),
        get_banned_ids=lambda: list(range(writable_count, IDS.size)),
        starts_word=lambda _: True,
        decode=lambda tokens: " ".join("w" * (token + 1) for token in tokens),
    )
    max_length = model.config.max_length
    metadata = ModelMetadata(
        "mask-predict", True, "", "", max_length, max_length, slot_ratio=slot_ratio
    )
    saved = SimpleNamespace(
        config=model.config,
        metadata=metadata,
        tokenizer=tokenizer,
        weights={to_stored_key(name): weight for name, weight in model.state_dict().items()},
        lexicon=lexicon,
    )
    on_device = copy.deepcopy(model)
    weights = {name: weight.to(device) for name, weight in model.state_dict().items()}
    on_device.load_state_dict(weights, assign=True)
    loaded = LoadedModel(
        on_device.requires_grad_(False), tokenizer, on_device.token_embedding.device
    )
    if kind == "traced":
        return TracedRuntime(saved, loaded, precision, kernels or load_cpu_module().program)
    return {"eager": Runtime, "graphs": GraphRuntime}[kind](saved, loaded, precision)


def get_tokens(all_ranked):
    return [[hypothesis.tokens for hypothesis in ranked] for ranked in all_ranked]
