"""Opening a model of any supported format, by its path or its name on Hugging Face."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from srcmtm.common.errors import SrcmtmError
from srcmtm.model.folder import SavedModel
from srcmtm.model.hub import ModelName, download_config, resolve_model_directory
lazy from srcmtm.pretrained import prompts
lazy from srcmtm.pretrained.importing import import_model
lazy from srcmtm.text.languages import parse_language
lazy from srcmtm.text.mapped_tokenizer import MappedTokenizer


def load_model(
    model: ModelName,
    src_lang: str | None,
    tgt_lang: str | None,
    uses_int8: Callable[[], bool] = bool,
) -> SavedModel:
    """The languages select the direction of a pretrained model."""
    source = parse_language(src_lang, "--src-lang") if src_lang else ""
    target = parse_language(tgt_lang, "--tgt-lang") if tgt_lang else ""
    return select_languages(read_model(model, uses_int8), os.fspath(model), (source, target))


def read_model(model: ModelName, uses_int8: Callable[[], bool] = bool) -> SavedModel:
    """If `uses_int8()`, a transformers model is cached in int8, which then loads without torch."""
    config_path = download_config(model)
    if is_ctranslate(config_path):
        raise SrcmtmError(f"{model} is a CTranslate2 model, which works only as a teacher")
    if is_transformers(config_path):
        return import_model(model, config_path, uses_int8())
    return SavedModel.load(resolve_model_directory(model))


def select_languages(saved: SavedModel, name: str, requested: tuple[str, str]) -> SavedModel:
    """An empty language defaults to that of `saved`."""
    metadata, tokenizer = saved.metadata, saved.tokenizer
    stored = metadata.source_language, metadata.target_language
    languages = requested[0] or stored[0], requested[1] or stored[1]
    if languages == stored and (tokenizer.source_prefix or tokenizer.source_suffix):
        return saved  # It has its prompt already.
    if not isinstance(tokenizer, MappedTokenizer):
        if not prompts.is_compatible(stored, requested):  # `serve` may rename its languages.
            logging.getLogger("srcmtm").warning(
                prompts.describe_mismatch(name, [stored], requested)
            )
        return saved
    vocabulary, split = tokenizer.vocabulary, tokenizer.split_source
    prompt, (source, target) = prompts.build_prompt(name, vocabulary, split, languages)
    metadata = replace(metadata, source_language=source, target_language=target)
    return replace(saved, metadata=metadata, tokenizer=tokenizer.replace_prompt(prompt))


def is_transformers(config_path: Path) -> bool:
    return _has_key(config_path, "model_type")


def is_ctranslate(config_path: Path) -> bool:
    has_weights = config_path.with_name("model.bin").is_file()
    return has_weights or _has_key(config_path, "decoder_start_token")


def _has_key(config_path: Path, key: str) -> bool:
    """False for a damaged or missing config, which `SavedModel.load` reports."""
    with suppress(OSError, ValueError, RecursionError):
        return isinstance(config := json.loads(config_path.read_bytes()), dict) and key in config
    return False
