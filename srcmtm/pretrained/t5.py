"""The original T5: pre-norm with RMS norms, and relative positions."""

import math
import re
from pathlib import Path

import torch

from srcmtm.common.validation import require
from srcmtm.model.config import ModelConfig
from srcmtm.pretrained import checkpoint
from srcmtm.pretrained.checkpoint import Json, Tensors
from srcmtm.pretrained.conversion import LENGTH_SETTINGS, Conversion, get_embedding

_TASK = re.compile(r"translation_(\w+)_to_(\w+)")
_BART_NAMES = {
    r"final_layer_norm": "layer_norm",
    r"\.block\.": ".layers.",
    r"layer\.0\.SelfAttention\.([qkvo])\.": r"self_attn.\1_proj.",
    r"layer\.1\.EncDecAttention\.([qkvo])\.": r"encoder_attn.\1_proj.",
    r"\.o_proj": ".out_proj",
    r"layer\.\d\.DenseReluDense\.wi": "fc1",
    r"layer\.\d\.DenseReluDense\.wo": "fc2",
    r"layer\.0\.layer_norm": "self_attn_layer_norm",
    r"^(decoder.*)layer\.1\.layer_norm": r"\1encoder_attn_layer_norm",
    r"layer\.\d\.layer_norm": "final_layer_norm",
}
"""Substitutions, applied in this order."""


def convert_config(config: Json) -> ModelConfig:
    activation = config.get("feed_forward_proj", "relu")
    require(activation == "relu", f"its feed-forward is {activation}, and not the ReLU of T5")
    width, heads, layer_count = config["d_model"], config["num_heads"], config["num_layers"]
    require(heads * config["d_kv"] == width, "num_heads times d_kv is not d_model")
    return ModelConfig(
        width=width,
        feed_forward=config["d_ff"],
        heads=heads,
        encoder_layers=layer_count,
        decoder_layers=config.get("num_decoder_layers") or layer_count,
        initialization="scaled" if _scales_output(config) else "paper",
        rms_norm=True,
        norm_epsilon=config.get("layer_norm_epsilon", 1e-6),
        relative_distance=config.get("relative_attention_max_distance", 128),
        **LENGTH_SETTINGS,
    )


def convert_weights(
    directory: Path, config: Json, model: ModelConfig, tensors: Tensors
) -> Conversion:
    embedding = get_embedding(tensors)
    require(tensors.get("lm_head.weight", embedding).equal(embedding), "its head is not tied")
    # T5 scales the head down, and we scale the input up. In the last norm's weight, that factor
    # would make the weight smaller than a few steps of fine-tuning.
    scale = math.sqrt(model.width) if _scales_output(config) else 1.0
    weights, layers = {"token_embedding": embedding.float() / scale}, {}
    for stack in ("encoder", "decoder"):
        bucket_biases = tensors[
            f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        ]
        buckets = _compute_buckets(len(bucket_biases), model.relative_distance, stack == "encoder")
        weights[f"{stack}.position_bias"] = bucket_biases[buckets].T.flatten()
    for name, tensor in tensors.items():
        for pattern, replacement in _BART_NAMES.items():
            name = re.sub(pattern, replacement, name)
        # Our attention divides the scores by the square root of the head size, and T5's does not.
        layers[name] = tensor.float() * math.sqrt(config["d_kv"]) if "q_proj" in name else tensor
    added_ids, controls = checkpoint.read_added_tokens(directory)
    pieces = checkpoint.list_pieces(
        checkpoint.read_piece_ids(directory) | added_ids, len(embedding)
    )
    tasks = {
        " ".join(match.groups()): task["prefix"]
        for name, task in (config.get("task_specific_params") or {}).items()
        if (match := _TASK.fullmatch(name))
    }
    vocabulary = checkpoint.build_vocabulary(directory, pieces, controls)._replace(tasks=tasks)
    return Conversion(vocabulary, layers, weights, config.get("decoder_start_token_id") or 0)


def _scales_output(config: Json) -> bool:
    return bool(config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True)))


def _compute_buckets(count: int, max_distance: int, is_bidirectional: bool) -> torch.Tensor:
    """The bucket of each key position minus query position, from -`max_distance` upwards."""
    offsets = torch.arange(-max_distance, max_distance + 1)
    count = count // 2 if is_bidirectional else count
    distances = offsets.abs() if is_bidirectional else (-offsets).clamp(min=0)
    exact_count = count // 2  # The other buckets grow logarithmically.
    ratios = (distances.clamp(min=1) / exact_count).log() / math.log(max_distance / exact_count)
    far = (exact_count + (ratios * (count - exact_count)).long()).clamp(max=count - 1)
    return distances.where(distances < exact_count, far) + is_bidirectional * count * (offsets > 0)
