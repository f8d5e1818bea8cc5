"""Downloading a transformers model, converting it, and caching the result."""

import hashlib
import logging
import shutil
from contextlib import suppress
from pathlib import Path
from types import ModuleType
lazy import tempfile

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import get_cache_directory
from srcmtm.model.config import ModelConfig
from srcmtm.model.folder import CONFIG_FILE, SavedModel
from srcmtm.model.hub import ModelName, download_model_files
from srcmtm.pretrained.checkpoint import (
    WEIGHT_PATTERNS,
    Json,
    find_weight_files,
    read_json,
    read_tensors,
)
lazy from srcmtm.pretrained import conversion, m2m_100, opus_mt, t5

_DATA_PATTERNS = ["*.json", "*.spm", "*.model", "*vocabulary.txt", *WEIGHT_PATTERNS[:-1]]
_CONVERTER_VERSION = 1  # Part of the cache key.
_log = logging.getLogger("srcmtm")


def import_model(model: ModelName, config_path: Path, is_int8: bool) -> SavedModel:
    """Only int8 is cached, since converting to float32 is about as fast as reading a copy."""
    config = read_json(config_path)
    if not find_weight_files(config_path.parent):
        _convert_config(model, config)  # Rejects an architecture before its weights are downloaded.
    directory = download_weights(model)
    if not is_int8:
        return _convert_model(model, directory, config)
    cache_path = _get_cache_path(directory)
    with suppress(SrcmtmError):  # The entry is absent or damaged.
        return SavedModel.load(cache_path)
    _log.info(f"converting {model} to int8, in {cache_path}")
    saved = _convert_model(model, directory, config)
    try:
        _write_cache(saved, cache_path)
    except OSError as error:
        _log.warning(f"cannot write {cache_path}, so the next run converts again: {error.strerror}")
        return saved
    return SavedModel.load(cache_path)


def download_weights(model: ModelName) -> Path:
    """Returns the directory of a transformers or CTranslate2 model. It gets only data files."""
    for patterns in (_DATA_PATTERNS, [*_DATA_PATTERNS, WEIGHT_PATTERNS[-1]]):
        if find_weight_files(directory := download_model_files(model, patterns)):
            return directory
    raise SrcmtmError(f"{model} has no weights: none of {', '.join(WEIGHT_PATTERNS)}")


def _convert_config(model: ModelName, config: Json) -> tuple[ModuleType, ModelConfig]:
    try:
        families = {"marian": opus_mt, "m2m_100": m2m_100, "t5": t5}
        if not (family := families.get(str(config["model_type"]))):
            raise ValueError(f"it is of the type {config['model_type']!r}")
        return family, family.convert_config(config)
    except (SrcmtmError, ValueError, KeyError, TypeError) as error:
        cause = f"its {CONFIG_FILE} lacks {error}" if isinstance(error, KeyError) else error
        raise SrcmtmError(
            f"{model} has an unsupported architecture: {cause}. "
            "srcmtm runs OPUS-MT, NLLB, M2M-100 and the original T5"
        ) from None


def _convert_model(model: ModelName, directory: Path, config: Json) -> SavedModel:
    family, model_config = _convert_config(model, config)
    try:
        tensors = read_tensors(directory)
        converted = family.convert_weights(directory, config, model_config, tensors)
        saved = conversion.assemble_model(model_config, converted)
        saved.tokenizer.encode_targets([""]), saved.tokenizer.encode([""])  # Loads the splitters.
    except SrcmtmError, ImportError:
        raise
    except Exception as error:  # The errors of torch and the tokenizers share no base class.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split(". ")[0]
        raise SrcmtmError(f"cannot read {model}: {' '.join(cause.split())[:300]}") from None
    return saved


def _get_cache_path(directory: Path) -> Path:
    """The name changes with any file of `directory`."""
    files = sorted(path for path in directory.iterdir() if path.is_file())
    versions = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    key = hashlib.sha256(repr((_CONVERTER_VERSION, versions)).encode()).hexdigest()[:32]
    return get_cache_directory() / key


def _write_cache(saved: SavedModel, path: Path) -> None:
    """Several processes may convert one model at once, so each has its own temporary directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(path, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as temporary:
        (partial := Path(temporary, "model")).mkdir()
        saved.write_files(partial, int8=True)
        if not path.exists():
            partial.rename(path)
