"""What the families' converters share: BART's settings and weight names, mapped to ours."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from srcmtm.common.serialization import to_stored_key
from srcmtm.common.validation import require
from srcmtm.model.config import ModelConfig, ModelMetadata
from srcmtm.model.folder import SavedModel
from srcmtm.model.module import get_weight_shapes
from srcmtm.model.transformer import Transformer
from srcmtm.pretrained.checkpoint import Json, Tensors
from srcmtm.text.mapped_tokenizer import MappedTokenizer, Vocabulary

LENGTH_SETTINGS: dict[str, Any] = {"max_length": 448, "extra_positions": 64}
_MAX_SOURCE_TOKENS = 200  # These models were trained on sentences, with 512 positions or more.
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "swish": "swish", "silu": "swish"}
_ATTENTION_NAMES = {"self_attention": "self_attn", "cross_attention": "encoder_attn"}


class Conversion(NamedTuple):
    """A family's result. `layers` has BART's names, and `weights` has ours."""

    vocabulary: Vocabulary
    layers: Tensors
    weights: Tensors
    start_id: int


def convert_bart_config(config: Json, **settings: Any) -> ModelConfig:
    for name in ("ffn_dim", "attention_heads"):
        is_equal = config[f"encoder_{name}"] == config[f"decoder_{name}"]
        require(is_equal, f"encoder_{name} differs from decoder_{name}")
    activation = config["activation_function"]
    require(activation in _ACTIVATIONS, f"activation_function is {activation}")
    require(config.get("tie_word_embeddings", True), "tie_word_embeddings is false")
    return ModelConfig(
        width=config["d_model"],
        feed_forward=config["encoder_ffn_dim"],
        heads=config["encoder_attention_heads"],
        encoder_layers=config["encoder_layers"],
        decoder_layers=config["decoder_layers"],
        activation=_ACTIVATIONS[activation],
        initialization="scaled" if config["scale_embedding"] else "paper",
        query_bias=True,
        **LENGTH_SETTINGS | settings,
    )


def get_embedding(tensors: Tensors) -> Tensor:
    """A checkpoint stores a tied matrix under any of its names. `lm_head` may be stale."""
    names = "shared", "decoder.embed_tokens", "encoder.embed_tokens", "lm_head"
    name = next((name for name in names if f"{name}.weight" in tensors), names[0])
    return tensors[f"{name}.weight"]


def build_positions(config: ModelConfig, period_count: int, offset: int = 0) -> Tensors:
    """Sines, then cosines, at the frequencies 10000 ** (-i / `period_count`)."""
    positions = torch.arange(config.max_length + config.extra_positions).double() + offset
    angles = positions[:, None] * 10_000 ** (-torch.arange(config.width // 2) / period_count)
    matrix = torch.cat([angles.sin(), angles.cos()], dim=1)
    return {"encoder.position_embedding": matrix, "decoder.position_embedding": matrix}


def assemble_model(config: ModelConfig, conversion: Conversion) -> SavedModel:
    """The biases, heads and token rows that the original lacks are zero."""
    tokenizer = MappedTokenizer.from_vocabulary(conversion.vocabulary)
    definition = Transformer(config, tokenizer.size)
    converted = dict(conversion.weights)
    for stack in ("encoder", "decoder"):
        converted |= _convert_stack(config, conversion.layers, stack)
    weights = {key: torch.zeros(shape) for key, shape in get_weight_shapes(definition).items()}
    for name, tensor in converted.items():
        weight = weights[to_stored_key(name)]
        if name in ("token_embedding", "logit_bias"):
            weight = weight[: tokenizer.piece_count]
        require(tensor.shape == weight.shape, f"the shape of {name} does not fit config.json")
        weight.copy_(tensor)
    # Our decoder starts with the end token, so position 0 adds the difference to the start token.
    embedding = weights[to_stored_key("token_embedding")]
    difference = embedding[conversion.start_id] - embedding[tokenizer.boundary_id]
    positions = weights[to_stored_key("decoder.position_embedding")]
    positions[0] += definition.embedding_scale * difference
    source, target = conversion.vocabulary.languages
    lengths = _MAX_SOURCE_TOKENS, config.max_length
    metadata = ModelMetadata("beam-search", False, source, target, *lengths)
    return SavedModel(config, metadata, tokenizer, weights)


def _convert_stack(config: ModelConfig, tensors: Tensors, stack: str) -> Tensors:
    weights: Tensors = {}
    sublayers, norms = list[str](), list[str]()
    for index in range(getattr(config, f"{stack}_layers")):
        layer = f"{stack}.layers.{index}"
        for kind, name in [*_ATTENTION_NAMES.items()][: 1 + (stack == "decoder")]:
            attention = _convert_attention(tensors, f"{layer}.{name}", kind, config.query_bias)
            weights |= {f"{layer}.{kind}.{key}": tensor for key, tensor in attention.items()}
            sublayers.append(f"{layer}.{kind}")
            norms.append(f"{layer}.{name}_layer_norm")
        names = {"up_projection": "fc1.weight", "down_projection": "fc2.weight"}
        names |= {"bias": "fc1.bias", "add_norm.bias": "fc2.bias"} if config.query_bias else {}
        weights |= {f"{layer}.feed_forward.{k}": tensors[f"{layer}.{v}"] for k, v in names.items()}
        sublayers.append(f"{layer}.feed_forward")
        norms.append(f"{layer}.final_layer_norm")
    if config.norm == "pre":  # Each of our sublayers ends with the norm of the next one.
        sublayers, norms = [stack, *sublayers], [*norms, f"{stack}.layer_norm"]
    for sublayer, norm in zip(sublayers, norms, strict=True):
        for kind in ("weight",) if config.rms_norm else ("weight", "bias"):
            weights[f"{sublayer}.add_norm.norm_{kind}"] = tensors[f"{norm}.{kind}"]
    return weights


def _convert_attention(tensors: Tensors, prefix: str, kind: str, has_bias: bool) -> Tensors:
    query, key, value, output = (tensors[f"{prefix}.{n}_proj.weight"] for n in (*"qkv", "out"))
    if kind == "self_attention":
        weights = {"query_key_value": torch.cat([query, key, value]), "output": output}
    else:
        weights = {"query": query, "key_value": torch.cat([key, value]), "output": output}
    if has_bias:  # Softmax cancels the key's bias, and the output bias absorbs the value's.
        query_bias, value_bias, bias = (tensors[f"{prefix}.{n}_proj.bias"] for n in (*"qv", "out"))
        padding = 2 * len(query_bias) * (kind == "self_attention")
        weights["bias"] = torch.nn.functional.pad(query_bias, (0, padding))
        weights["add_norm.bias"] = bias + output.float() @ value_bias.float()
    return weights
