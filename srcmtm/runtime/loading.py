"""Choosing the fastest runtime that a model, a device and a precision allow."""

import ctypes
import os
from dataclasses import replace
from typing import Any

lazy import torch

from srcmtm.common.errors import SrcmtmError
from srcmtm.model.config import ModelConfig
from srcmtm.model.folder import SavedModel
from srcmtm.model.hub import ModelName
from srcmtm.pretrained.loading import load_model
from srcmtm.runtime.cpu.traced import CPU, ExportedRuntime, TracedRuntime
from srcmtm.runtime.network import LoadedModel
from srcmtm.runtime.runtime import Runtime
from srcmtm_kernels.attention import is_capturable
from srcmtm_kernels.backend import load_program_kernels
lazy from srcmtm.common.devices import choose_device, choose_inference_precision
lazy from srcmtm.runtime.cuda.graphs import GraphRuntime

_PRECISIONS = "auto", "int8", "fp32", "bf16", "fp16"


def load_for_inference(
    model: ModelName, src_lang: str | None, tgt_lang: str | None, device: str, precision: str
) -> SavedModel:
    """A pretrained model that will run in int8 on a CPU is loaded from its cached export."""
    uses_int8 = precision in ("auto", "int8") and device in ("auto", "cpu")
    return load_model(model, src_lang, tgt_lang, lambda: uses_int8 and _is_cpu(device))


def _is_cpu(device: str) -> bool:
    """Without NVIDIA's driver there is no GPU, and torch need not be imported to find that out."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return True
    return device == "cpu" or choose_device(device).type == "cpu"


def resolve_device(saved: SavedModel, name: str) -> torch.device:
    """For an exported model `auto` is the CPU, since detecting a GPU would import torch."""
    return CPU if saved.is_exported and name in ("auto", "cpu") else choose_device(name)


def get_cpu_kernels(config: ModelConfig, device: torch.device) -> Any:
    return load_program_kernels(device, config.width // config.heads, config.feed_forward)


def create_runtime(
    saved: SavedModel, device: torch.device, precision: str, graphs: bool
) -> Runtime:
    if precision not in _PRECISIONS:
        raise SrcmtmError(f"precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}")
    kernels = get_cpu_kernels(saved.config, device)
    if saved.is_exported and kernels and precision != "fp16":
        return ExportedRuntime(saved, "int8" if precision == "auto" else precision, kernels)
    requested = precision
    precision, dtype = choose_inference_precision(precision, device, kernels is not None)
    if precision == "fp16" and saved.config.rms_norm:  # T5's residual stream exceeds 65,504.
        if requested == "fp16":
            raise SrcmtmError("T5 overflows in precision fp16: use bf16 or fp32")
        precision, dtype = "fp32", torch.float32
    if precision == "int8" and saved.lexicon:  # So that an export gives the same translations.
        saved = replace(saved, lexicon=saved.lexicon.quantize())
    is_traced = kernels and precision != "fp16"
    transformer = saved.build_transformer(device, torch.float32 if is_traced else dtype)
    embedding, head_size = transformer.token_embedding, saved.config.width // saved.config.heads
    model = LoadedModel(transformer, saved.tokenizer, embedding.device)
    if is_traced:
        return TracedRuntime(saved, model, precision, kernels)
    graphs = graphs and device.type == "cuda" and os.environ.get("SRCMTM_DECODING_GRAPHS") != "0"
    if graphs and is_capturable(embedding, head_size):
        return GraphRuntime(saved, model, precision)
    return Runtime(saved, model, precision)
