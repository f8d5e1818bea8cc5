"""The data files of a transformers model. They are read without transformers, and no code runs."""

import base64
import json
from pathlib import Path
from typing import Any
lazy import zipfile

from sentencepiece import SentencePieceProcessor
lazy import safetensors.torch
lazy import torch

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.mapped_tokenizer import END_PIECE, UNKNOWN_PIECE, Vocabulary
lazy from srcmtm.pretrained.legacy_weights import read_legacy_tensors

WEIGHT_PATTERNS = "model.bin", "model*.safetensors", "pytorch_model*.bin"
"""In order of preference. The first is CTranslate2's."""
_CONTROL_PIECES = "<s>", "<pad>", END_PIECE, UNKNOWN_PIECE

type Json = dict[str, Any]
type Tensors = dict[str, torch.Tensor]


def read_json(path: Path) -> Any:
    """A missing file reads as an empty object."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise SrcmtmError(f"{path} is not valid JSON: {error}") from None


def find_weight_files(directory: Path) -> list[Path]:
    return next(filter(None, map(sorted, map(directory.glob, WEIGHT_PATTERNS))), [])


def read_tensors(directory: Path) -> Tensors:
    tensors: Tensors = {}
    for path in find_weight_files(directory):
        if path.suffix == ".safetensors":
            tensors |= safetensors.torch.load_file(path)
        elif zipfile.is_zipfile(path):
            tensors |= torch.load(path, "cpu", weights_only=True)
        else:
            tensors |= read_legacy_tensors(path)
    return {name.removeprefix("model."): tensor for name, tensor in tensors.items()}


def find_splitter_files(directory: Path) -> list[Path]:
    """Returns the source's and the target's, or one file for both."""
    side_paths = [directory / "source.spm", directory / "target.spm"]
    if all(map(Path.exists, side_paths)):
        return side_paths
    if len(joint_paths := [*directory.glob("*.model")]) == 1:
        return joint_paths
    if (directory / "tokenizer.json").exists():
        return [directory / "tokenizer.json"]
    raise SrcmtmError(
        f"{directory} has no tokenizer. Copy the model's tokenizer into it: source.spm and "
        "target.spm, one SentencePiece *.model, or tokenizer.json"
    )


def read_piece_ids(directory: Path, offset: int = 0) -> dict[str, int]:
    """From tokenizer.json, or else from the SentencePiece model, with `offset` added to its ids."""
    if pieces := read_json(directory / "tokenizer.json").get("model", {}).get("vocab"):
        return pieces if isinstance(pieces, dict) else {p[0]: n for n, p in enumerate(pieces)}
    processor = SentencePieceProcessor(str(find_splitter_files(directory)[0]))
    return {processor.id_to_piece(n): n + offset for n in range(len(processor))}


def read_added_tokens(directory: Path) -> tuple[dict[str, int], list[str]]:
    """Returns the ids of the tokens that the splitter's model lacks, and the special ones."""
    by_id = read_json(directory / "tokenizer_config.json").get("added_tokens_decoder", {})
    tokens = [token | {"id": int(key)} for key, token in by_id.items()]
    tokens += read_json(directory / "tokenizer.json").get("added_tokens", [])
    special = [token["content"] for token in tokens if token.get("special")]
    return {token["content"]: token["id"] for token in tokens}, special


def list_pieces(ids: dict[str, int], size: int) -> list[str]:
    """Returns the piece of each of the `size` rows of an embedding matrix."""
    by_id = {index: piece for piece, index in ids.items()}
    return [by_id.get(index, "") for index in range(size)]


def build_vocabulary(directory: Path, pieces: list[str], controls: list[str]) -> Vocabulary:
    splitters = [base64.b64encode(p.read_bytes()).decode() for p in find_splitter_files(directory)]
    return Vocabulary(pieces, sorted({*_CONTROL_PIECES, *controls}.intersection(pieces)), splitters)
