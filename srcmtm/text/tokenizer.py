"""The joint SentencePiece vocabulary, followed by the model's special token ids."""

import hashlib
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Self

import numpy as np
import sentencepiece

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.lines import normalize_line

RESERVED_ID_COUNT = 16  # So that a new special token need not change a model's size.
_SPACE_SYMBOL, _UNKNOWN_SYMBOL = "▁", "▅"
# SentencePiece would read a literal ▁ as a space. An em space never occurs in normalized text.
_ESCAPED_SPACE_SYMBOL = "\u2003"
_CONTROL_BYTES = {bytes([code]) for code in (*range(32), 127)}
_MIN_BATCH_LINES = 16  # A batch call releases the GIL once, but it starts a thread.
_MAX_THREADS = 128  # Some releases of SentencePiece reject more.
_MAX_TRAINING_LENGTH = 1000  # In characters, so within SentencePiece's limit of 4,192 bytes.


class Tokenizer:
    """<mask>, <LEN> and the sentence boundary are not pieces, so no text encodes to them."""

    is_pretrained = is_fine_tuned = False
    reads_subwords = False  # Whether the input is already cut into subwords.
    unknown_id = -1  # Byte fallback can spell any text.

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self.fingerprint = hashlib.sha256(serialized).hexdigest()
        self._processor = sentencepiece.SentencePieceProcessor()
        self._processor.load_from_serialized_proto(serialized)
        self._assign_special_ids(self._processor.get_piece_size())
        self.source_prefix = [self.length_id]
        self.source_suffix, self.target_prefix = list[int](), list[int]()

    def _assign_special_ids(self, piece_count: int) -> None:
        self.piece_count = piece_count
        special_ids = range(self.piece_count, self.piece_count + 3)
        self.mask_id, self.length_id, self.boundary_id = special_ids
        self.blank_id = special_ids.stop  # The first reserved id: an empty slot of a draft.
        # Matrix units are fastest if the vocabulary size is a multiple of 64.
        self.size = -(-(special_ids.stop + RESERVED_ID_COUNT) // 64) * 64

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls(path.read_bytes())
        except OSError as error:
            raise SrcmtmError(f"cannot read {path}: {error.strerror}") from None
        except RuntimeError:
            raise SrcmtmError(f"{path} is not a SentencePiece model or a dict.txt") from None

    @classmethod
    def train(cls, lines: Sequence[str], piece_count: int, threads: int = 1) -> Self:
        """Trains BPE on normalized `lines`. A small corpus gives fewer than `piece_count`."""
        lines = _remove_rare_characters(lines, (piece_count - 256) * 3 // 4)
        if not (sentences := _split_for_training(lines)):
            raise SrcmtmError("the corpus has no words to learn a vocabulary from")
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=(model := io.BytesIO()),
            model_type="bpe",
            vocab_size=piece_count,
            hard_vocab_limit=False,
            character_coverage=1.0,
            byte_fallback=True,
            normalization_rule_name="identity",
            bos_id=-1,
            eos_id=-1,
            num_threads=min(threads, _MAX_THREADS),
            minloglevel=2,
        )
        return cls(model.getvalue())

    def encode(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        """`lines` must be normalized."""
        if len(lines) < _MIN_BATCH_LINES:
            return list(map(self.encode_line, lines))
        escaped = [line.replace(_SPACE_SYMBOL, _ESCAPED_SPACE_SYMBOL) for line in lines]
        return self._processor.encode(escaped, num_threads=threads)

    def encode_line(self, line: str) -> list[int]:
        return self._processor.encode(line.replace(_SPACE_SYMBOL, _ESCAPED_SPACE_SYMBOL))

    def encode_targets(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        """`encode` is for sources. The two differ only for a pretrained model."""
        return self.encode(lines, threads)

    def decode(self, ids: Iterable[int]) -> str:
        """Returns one normalized line. Invalid UTF-8 sequences are dropped."""
        return _to_line(b"".join(map(self._token_bytes.__getitem__, ids)))

    def decode_packed(self, tokens: np.ndarray, lengths: np.ndarray) -> list[str]:
        """As `decode`, for concatenated sentences."""
        pieces = self._token_bytes_array[tokens].tolist()
        bounds = pairwise(accumulate(lengths.tolist(), initial=0))
        return [_to_line(b"".join(pieces[start:end])) for start, end in bounds]

    def starts_word(self, token: int) -> bool:
        return self._token_bytes[token].startswith(b" ")

    def starts_word_at(self, tokens: Sequence[int], index: int) -> bool:
        return not index or self.starts_word(tokens[index])

    def has_unknown_text(self, text: str) -> bool:
        return self.unknown_id in self.encode_line(text)

    def starts_character(self, token: int) -> bool:
        return not b"\x80" <= self._token_bytes[token][:1] < b"\xc0"

    def get_piece(self, token: int) -> str:
        return str(self._processor.id_to_piece(token))

    def get_banned_ids(self) -> list[int]:
        """Returns the ids that a translation must not contain."""
        return [
            token
            for token, data in enumerate(self._token_bytes)
            if not data or "\ufffd".encode() in data or data in _CONTROL_BYTES
        ]

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        pieces = self._processor.id_to_piece(list(range(self.piece_count)))
        token_bytes = [piece.replace(_SPACE_SYMBOL, " ").encode() for piece in pieces]
        for token, data in enumerate(token_bytes):
            if data.startswith((b"<", b"[")):
                if self._processor.is_byte(token):
                    token_bytes[token] = bytes([int(data[1:-1], 16)])
                elif self._processor.is_unknown(token) or self._processor.is_control(token):
                    token_bytes[token] = b""
        return token_bytes + [b""] * (self.size - self.piece_count)

    @cached_property
    def _token_bytes_array(self) -> np.ndarray:
        return np.array(self._token_bytes, object)


def _to_line(data: bytes) -> str:
    text = data.decode(errors="ignore")
    return normalize_line(text.replace(_ESCAPED_SPACE_SYMBOL, _SPACE_SYMBOL))


def _split_for_training(lines: Sequence[str]) -> list[str]:
    """SentencePiece skips a line that is too long or contains its unknown symbol."""
    chunks = (
        line[start : start + _MAX_TRAINING_LENGTH].replace(_UNKNOWN_SYMBOL, " ")
        for line in lines
        for start in range(0, len(line), _MAX_TRAINING_LENGTH)
    )
    return [chunk for chunk in chunks if chunk.strip(f" {_SPACE_SYMBOL}")]


def _remove_rare_characters(lines: Sequence[str], max_count: int) -> Sequence[str]:
    """SentencePiece fails on more characters than pieces. Removed ones use byte fallback."""
    text = "".join(lines)
    if len(set(text)) <= max_count:
        return lines
    to_spaces = {ord(character): " " for character, _ in Counter(text).most_common()[max_count:]}
    return [line.translate(to_spaces) for line in lines]
