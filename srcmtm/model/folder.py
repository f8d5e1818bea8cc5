"""The model directory. No file in it is pickled, and loading an export imports no torch."""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
lazy import torch

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import create_directory_atomically, replace_file, restore_directory
from srcmtm.common.serialization import FileFormat, StoredFile, from_stored_key, to_stored_key
from srcmtm.common.validation import check_layout, require
from srcmtm.model.config import REQUIRED_SETTINGS, ModelConfig, ModelMetadata
from srcmtm.model.int8 import Int8Weights, StateDict
from srcmtm.model.lexicon import Lexicon
from srcmtm.model.module import get_weight_shapes
from srcmtm.model.transformer import Transformer
from srcmtm.text.tokenizer import Tokenizer
lazy from srcmtm.model.torch_transformer import TorchTransformer
lazy from srcmtm.text.dictionary_tokenizer import DictionaryTokenizer
lazy from srcmtm.text.mapped_tokenizer import MappedTokenizer

FORMAT_VERSION = 2
CONFIG_FILE, TOKENIZER_FILE = "config.json", "tokenizer.model"
WEIGHTS_FILE, LEXICON_FILE = "model.safetensors", "lexicon.safetensors"
MODEL_FILES = CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE, LEXICON_FILE

_CONFIG_FORMAT = FileFormat("model config", FORMAT_VERSION)
_WEIGHTS_FORMAT = FileFormat("model", FORMAT_VERSION)
SNAPSHOT_FORMAT = FileFormat("snapshot", FORMAT_VERSION)
_LEXICON_FORMAT = FileFormat("lexicon", FORMAT_VERSION)


@dataclass(frozen=True)
class SavedModel:
    config: ModelConfig
    metadata: ModelMetadata
    tokenizer: Tokenizer
    weights: StateDict
    """By stored key, as in the file. The constructor also accepts a model's `state_dict`."""
    lexicon: Lexicon | None = None

    def __post_init__(self) -> None:
        if not self.is_exported:
            weights = {to_stored_key(name): weight for name, weight in self.weights.items()}
            object.__setattr__(self, "weights", weights)

    def get_state_dict(self) -> StateDict:
        return {from_stored_key(key): weight for key, weight in self.weights.items()}

    @property
    def is_exported(self) -> bool:
        return isinstance(self.weights, Int8Weights)

    @property
    def fingerprint(self) -> str:
        """Identifies a trained model. The vectors suffice, since every update changes them."""
        digest = hashlib.sha256()
        for _, weight in sorted(self.weights.items()):
            if weight.ndim == 1:
                digest.update(weight.cpu().numpy().tobytes())
        return digest.hexdigest()

    def save(self, folder: Path, *, int8: bool = False) -> None:
        """Replaces the model's files atomically. Other files, such as a README, are kept."""
        directory = folder.resolve()
        restore_directory(directory)
        with create_directory_atomically(directory, replace=True) as partial:
            if directory.exists():
                shutil.copytree(
                    directory,
                    partial,
                    symlinks=True,
                    ignore=lambda parent, _: MODEL_FILES if Path(parent) == directory else (),
                    dirs_exist_ok=True,
                )
            self.write_files(partial, int8=int8)

    def write_files(self, directory: Path, *, int8: bool = False) -> None:
        """`directory` must be empty. The config is written last, and marks a complete model."""
        header = {"format_version": FORMAT_VERSION, **asdict(self.metadata)}
        header["model"] = self.config.to_stored_settings()
        config = (json.dumps(header, indent=2) + "\n").encode()
        if int8:
            arrays = Int8Weights.from_weights(self.weights).to_stored_arrays()
        else:
            arrays = {key: weight.numpy(force=True) for key, weight in self.weights.items()}
        _WEIGHTS_FORMAT.write(
            directory / WEIGHTS_FILE,
            arrays,
            tokenizer_sha256=self.tokenizer.fingerprint,
            trained_as=_get_immutable_settings(self.config, self.metadata),
            **({"precision": "int8", "config_sha256": _hash_bytes(config)} if int8 else {}),
        )
        if self.lexicon:
            write_lexicon(directory / LEXICON_FILE, self.lexicon, self.tokenizer, int8)
        replace_file(directory / TOKENIZER_FILE, self.tokenizer.serialized)
        replace_file(directory / CONFIG_FILE, config)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """`folder` is a model directory, the run directory that contains it, or a snapshot."""
        if folder.match("weights-*.safetensors") and not folder.is_dir():
            saved = cls.load(folder.absolute().parent.parent / "model")
            with SNAPSHOT_FORMAT.open(folder) as file:
                return replace(saved, weights=extract_weights(file, saved.get_state_dict()))
        directory = folder / "model" if (folder / "model").is_dir() else folder
        if not directory.is_dir():
            raise SrcmtmError(f"there is no model directory {directory}")
        # The config is read first, to distinguish another format from an incomplete model.
        _check_complete(directory, CONFIG_FILE)
        config, metadata = read_config(directory / CONFIG_FILE)
        _check_complete(directory, TOKENIZER_FILE, WEIGHTS_FILE)
        tokenizer, path = load_tokenizer(directory / TOKENIZER_FILE), directory / LEXICON_FILE
        weights = _read_weights(directory, config, metadata, tokenizer)
        lexicon = read_lexicon(path, tokenizer) if path.exists() else None
        return cls(config, metadata, tokenizer, weights, lexicon)

    def build_transformer(self, device: torch.device, dtype: torch.dtype) -> TorchTransformer:
        """The model for inference, with its matrices in `dtype`."""
        model = TorchTransformer(self.config, self.tokenizer.size)
        weights = {
            name: weight.to(device, dtype if weight.ndim == 2 else torch.float32)
            for name, weight in self.get_state_dict().items()
        }
        model.load_state_dict(weights, assign=True)
        return model.requires_grad_(False)


def is_unedited_export(directory: Path) -> bool:
    """Also true of an export that was interrupted before its config was written."""
    try:
        with _WEIGHTS_FORMAT.open(directory / WEIGHTS_FILE) as file:
            stored_hash = file.header["config_sha256"]
    except SrcmtmError:
        return False
    config_path = directory / CONFIG_FILE
    return not config_path.exists() or stored_hash == _hash_bytes(config_path.read_bytes())


def read_config(path: Path) -> tuple[ModelConfig, ModelMetadata]:
    """The config has no checksum, since users may correct a language or a tuned value."""
    with _CONFIG_FORMAT.validate(path):
        header = json.loads(path.read_bytes())
        _CONFIG_FORMAT.check_version(path, header)
        del header["format_version"]
        architecture = header.pop("model")
        for name in REQUIRED_SETTINGS:  # A default could describe another architecture.
            require(name in architecture, f"it lacks model.{name}")
        for field in fields(ModelMetadata):
            require(field.name in header or field.default is not MISSING, f"it lacks {field.name}")
        config, metadata = ModelConfig(**architecture), ModelMetadata(**header)
        for name in ("trained_length", "longest_target"):
            require(header[name] <= config.max_length, f"{name} is above model.max_length")
        if metadata.decoding == "draft-review":
            require(metadata.slot_ratio > 0, "slot_ratio must be above 0")
    return config, metadata


def load_tokenizer(path: Path) -> Tokenizer:
    """Reads a SentencePiece model, a dict.txt, or the JSON vocabulary of a pretrained model."""
    serialized = path.read_bytes() if path.is_file() else b""
    is_mapped = serialized.startswith(b'{"source_prefix"')
    if not (is_mapped or re.match(rb"\S+ \d+(?!\S)", serialized)):
        return Tokenizer.load(path)
    try:
        return MappedTokenizer(serialized) if is_mapped else DictionaryTokenizer(serialized)
    except (ValueError, LookupError, TypeError) as error:
        raise SrcmtmError(f"{path} is damaged: {error}") from None


def write_lexicon(
    path: Path, lexicon: Lexicon, tokenizer: Tokenizer, compact: bool = False
) -> None:
    arrays = lexicon.to_compact() if compact else lexicon._asdict()
    _LEXICON_FORMAT.write(path, arrays, tokenizer_sha256=tokenizer.fingerprint)


def read_lexicon(path: Path, tokenizer: Tokenizer) -> Lexicon:
    with _LEXICON_FORMAT.open(path) as file:
        is_compatible = file.header["tokenizer_sha256"] == tokenizer.fingerprint
        require(is_compatible, "it is not the lexicon of this model's tokenizer")
        if "levels" in file.arrays:
            lexicon = Lexicon.from_compact(file.arrays, tokenizer.size)
        else:
            lexicon = Lexicon(*(file.arrays[name] for name in Lexicon._fields))
        lexicon.validate(tokenizer.size)
    return lexicon


def extract_weights(
    file: StoredFile, expected: Mapping[str, torch.Tensor], prefix: str = ""
) -> dict[str, torch.Tensor]:
    """The arrays whose keys start with `prefix`. Names and shapes must be those of `expected`."""
    keys = {name: prefix + to_stored_key(name) for name in expected}
    shapes = {keys[name]: tuple(weight.shape) for name, weight in expected.items()}
    check_layout(file.arrays, shapes, np.float32)
    for key in file.arrays:
        require(key in shapes or not key.startswith(prefix), f"{key} does not fit this model")
    return {name: torch.from_numpy(file.arrays[key]) for name, key in keys.items()}


def _read_weights(
    directory: Path, config: ModelConfig, metadata: ModelMetadata, tokenizer: Tokenizer
) -> StateDict:
    with _WEIGHTS_FORMAT.open(directory / WEIGHTS_FILE) as file:
        tokenizer_hash = file.header["tokenizer_sha256"]
    if tokenizer_hash != tokenizer.fingerprint:
        path = directory / TOKENIZER_FILE
        raise SrcmtmError(f"{path} is not the tokenizer that {WEIGHTS_FILE} was trained with")
    settings = _get_immutable_settings(config, metadata)
    trained_as = file.header.get("trained_as", settings)  # Format 1 lacks it.
    defaults = {f"model.{name}": value for name, value in asdict(ModelConfig()).items()}
    settings = defaults | settings
    for name, value in (defaults | trained_as).items():
        if settings[name] != value:
            raise SrcmtmError(
                f"{directory / CONFIG_FILE} does not fit {WEIGHTS_FILE}, "
                f"which was trained with {name} = {value!r}, not {settings[name]!r}"
            )
    if file.header.get("precision") == "int8":
        shapes = get_weight_shapes(Transformer(config, tokenizer.size))
        with _WEIGHTS_FORMAT.validate(directory / WEIGHTS_FILE):
            return Int8Weights.read(file, shapes)
    with torch.device("meta"):  # A wrong size in the config must not be allocated.
        expected = TorchTransformer(config, tokenizer.size).state_dict()
    with _WEIGHTS_FORMAT.validate(directory / WEIGHTS_FILE):
        return extract_weights(file, expected)


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _get_immutable_settings(config: ModelConfig, metadata: ModelMetadata) -> dict[str, Any]:
    """The values that users may not edit. The weights' shapes reveal only some of them."""
    architecture = {f"model.{name}": value for name, value in config.to_stored_settings().items()}
    return {"decoding": metadata.decoding, **architecture}


def _check_complete(directory: Path, *names: str) -> None:
    if missing := [name for name in names if not (directory / name).is_file()]:
        raise SrcmtmError(f"{directory} is not a complete model: it lacks {', '.join(missing)}")
