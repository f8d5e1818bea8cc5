"""The initial weights of a model: random, or copied from another model."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.serialization import from_stored_key
from srcmtm.model.config import ModelConfig
from srcmtm.model.torch_transformer import TorchTransformer


@torch.no_grad()
def initialize_weights(model: TorchTransformer, seed: int) -> TorchTransformer:
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            continue
        if model.config.initialization == "paper" or name == "length_head":
            weight.normal_(0, 0.02, generator=generator)
        elif name == "token_embedding":
            weight.normal_(0, 1 / model.embedding_scale, generator=generator)
        elif name.endswith("position_embedding"):
            weight.copy_(_compute_sinusoids(*weight.shape))
        else:
            nn.init.xavier_uniform_(weight, generator=generator)
    model.review_head.normal_(0, 0.02, generator=generator)
    return model


def derive_config(base: ModelConfig, decoder_layers: int) -> ModelConfig:
    """`base` with `decoder_layers` of its decoder layers. 0 keeps all of them."""
    if decoder_layers > base.decoder_layers:
        raise SrcmtmError(
            f"training.init_decoder_layers is {decoder_layers}, "
            f"but --init-model has only {base.decoder_layers} decoder layers"
        )
    return replace(base, decoder_layers=decoder_layers or base.decoder_layers)


def initialize_from_weights(
    model: TorchTransformer, base: ModelConfig, weights: Mapping[str, Tensor]
) -> None:
    """Copies the `weights` of a `base` model. A shallower decoder gets evenly spaced layers."""
    layers = np.linspace(0, base.decoder_layers - 1, model.config.decoder_layers).round()
    # A layer's last norm prepares the next layer's input, so it is chosen by that next layer.
    norm_layers = [*(layers[1:] - 1), base.decoder_layers - 1]

    def get_base_name(name: str) -> str:
        if not (match := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name)):
            return name
        indices = norm_layers if match[2].startswith("feed_forward.add_norm.norm_") else layers
        return f"decoder.layers.{int(indices[int(match[1])])}.{match[2]}"

    weights = {from_stored_key(key): weight for key, weight in weights.items()}
    model.load_state_dict({name: weights[get_base_name(name)] for name in model.state_dict()})


def _compute_sinusoids(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10_000 ** (-torch.arange(0, width, 2) / width)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
