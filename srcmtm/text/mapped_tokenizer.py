"""A vocabulary from another toolkit: a splitter for each side, and a map from pieces to ids."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self, override

from sentencepiece import SentencePieceProcessor
lazy import tokenizers

from srcmtm.text.tokenizer import Tokenizer

END_PIECE, UNKNOWN_PIECE = "</s>", "<unk>"
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")

type Splitter = Callable[[str], list[str]]


class Prompt(NamedTuple):
    """The pieces around each source, and those that follow the decoder's start token."""

    source_prefix: list[str]
    source_suffix: list[str]
    target_prefix: list[str]


class Vocabulary(NamedTuple):
    """The field names are stored keys."""

    pieces: list[str]
    """By id. An unused id has an empty piece."""
    controls: list[str]
    """The pieces that are not text."""
    splitters: list[str]
    """In base64, for `load_splitter`: the source's and the target's, or one for both."""
    source_start: int = 0
    """If the source has a separate vocabulary, its first id."""
    replacements: dict[str, str] | None = None
    """Characters of the source that the model's training text had in another form."""
    languages: Sequence[str] = ("", "")
    """Empty for a side with several languages."""
    tasks: dict[str, str] | None = None
    """T5 only: the instruction for each pair of languages, such as `en de`."""
    language_last: bool = False
    """Whether the source's language token follows its end token."""
    is_fine_tuned: bool = False
    """If so, it has learned from the letter case and the quotation marks of its corpus."""


class MappedTokenizer(Tokenizer):
    """Serialized as two lines of JSON. The fingerprint omits the first, which is the prompt."""

    is_pretrained = True

    def __init__(self, serialized: bytes) -> None:
        prompt, _, self._data = serialized.partition(b"\n")
        self.fingerprint = hashlib.sha256(self._data).hexdigest()
        self.vocabulary = vocabulary = Vocabulary(**json.loads(self._data))
        pieces, start = vocabulary.pieces, vocabulary.source_start
        self._source_ids = dict(zip(pieces[start:], range(start, len(pieces)), strict=True))
        self._target_ids = dict(zip(pieces, range(start), strict=False)) or self._source_ids
        self._replacements = str.maketrans(vocabulary.replacements or {})
        self._assign_special_ids(len(pieces))
        self.is_fine_tuned = vocabulary.is_fine_tuned
        self.boundary_id = self._target_ids[END_PIECE]
        self.unknown_id = self._source_ids[UNKNOWN_PIECE]
        self._set_prompt(Prompt(**json.loads(prompt)))

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary) -> Self:
        """The result has an empty prompt."""
        return cls(_serialize(Prompt([], [], [])) + _serialize(vocabulary))

    def replace_prompt(self, prompt: Prompt) -> Self:
        result = object.__new__(type(self))  # It shares the vocabulary, which is slow to parse.
        vars(result).update(vars(self))
        result._set_prompt(prompt)
        return result

    def _set_prompt(self, prompt: Prompt) -> None:
        self.serialized = _serialize(prompt) + self._data
        self.source_prefix = self._get_ids(prompt.source_prefix, self._source_ids)
        self.source_suffix = self._get_ids(prompt.source_suffix, self._source_ids)
        self.target_prefix = self._get_ids(prompt.target_prefix, self._target_ids)

    def add_characters(self, source: set[str], target: set[str]) -> Self:
        """Returns a tokenizer for fine-tuning. Each side's new pieces follow its other pieces."""
        pieces, start = self.vocabulary.pieces, self.vocabulary.source_start
        source_added = _find_unknown(source, self.split_source, self._source_ids)
        target_added = _find_unknown(target, self._split_target, self._target_ids)
        if not start:
            source_added, target_added = source_added | target_added, set()
        vocabulary = self.vocabulary._replace(
            pieces=[*pieces[:start], *sorted(target_added), *pieces[start:], *sorted(source_added)],
            source_start=start + len(target_added),
            is_fine_tuned=True,
        )
        return type(self)(self.serialized.removesuffix(self._data) + _serialize(vocabulary))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.serialized,)

    @override
    def encode(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        return list(map(self.encode_line, lines))

    @override
    def encode_line(self, line: str) -> list[int]:
        line = line if line.isascii() else line.translate(self._replacements)
        return self._get_ids(self.split_source(line), self._source_ids)

    @override
    def encode_targets(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        return [self._get_ids(self._split_target(line), self._target_ids) for line in lines]

    @override
    def get_piece(self, token: int) -> str:
        return self.vocabulary.pieces[token]

    @override
    def get_banned_ids(self) -> list[int]:
        source_ids = range(self.vocabulary.source_start or self.piece_count, self.piece_count)
        return [*super().get_banned_ids(), *source_ids]

    @cached_property
    def split_source(self) -> Splitter:
        return load_splitter(base64.b64decode(self.vocabulary.splitters[0]))

    @cached_property
    def _split_target(self) -> Splitter:
        return load_splitter(base64.b64decode(self.vocabulary.splitters[-1]))

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        pieces, controls = self.vocabulary.pieces, set(self.vocabulary.controls)
        token_bytes = [piece.replace("▁", " ").encode() for piece in pieces]
        for token, piece in enumerate(pieces):
            if piece in controls:
                token_bytes[token] = b""
            elif piece.startswith("<0x") and (match := _BYTE_PIECE.fullmatch(piece)):
                token_bytes[token] = bytes.fromhex(match[1])
        return token_bytes + [b""] * (self.size - self.piece_count)

    @staticmethod
    def _get_ids(pieces: list[str], ids: dict[str, int]) -> list[int]:
        """A splitter returns a run of unknown characters as one piece."""
        tokens = list[int]()
        for piece in pieces:
            if piece in ids:
                tokens.append(ids[piece])
            elif all(character in ids for character in piece):
                tokens += map(ids.__getitem__, piece)
            else:
                tokens.append(ids[UNKNOWN_PIECE])
        return tokens


def _find_unknown(characters: set[str], split: Splitter, ids: dict[str, int]) -> set[str]:
    """The results are in the form that `split` normalizes them to."""
    pieces = (piece for character in characters for piece in split(character) if piece not in ids)
    return set("".join(pieces)) - ids.keys()


def load_splitter(serialized: bytes) -> Splitter:
    """`serialized` is a SentencePiece model or a tokenizer.json. No control piece is added."""
    if not serialized.startswith(b"{"):
        processor = SentencePieceProcessor(model_proto=serialized)
        return lambda text: processor.encode(text, out_type=str)
    tokenizer = tokenizers.Tokenizer.from_buffer(serialized)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True  # A literal `</s>` is text.
    return lambda text: tokenizer.encode(text, add_special_tokens=False).tokens


def _serialize(record: Prompt | Vocabulary) -> bytes:
    return json.dumps(record._asdict(), ensure_ascii=False).encode() + b"\n"
