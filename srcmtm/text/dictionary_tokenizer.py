"""The vocabulary of a fairseq dict.txt, for text that is already cut into subwords."""

import hashlib
import re
from collections.abc import Sequence
from typing import override

from srcmtm.text.lines import normalize_nfc
from srcmtm.text.tokenizer import Tokenizer

_ENTRY = re.compile(r"(.+) \d+(?: #fairseq:overwrite)?\s*")
_CONTROL_PIECE = re.compile(r"<(?:unk|pad|/?s)>|madeupword\d{4}")
_CONTINUED_PIECE = re.compile(".+@@")


class DictionaryTokenizer(Tokenizer):
    """The ids are the file's subwords, then 256 bytes, so that any text can be spelled."""

    reads_subwords = True

    def __init__(self, serialized: bytes) -> None:
        self.serialized, self.fingerprint = serialized, hashlib.sha256(serialized).hexdigest()
        ids: dict[str, int] = {}
        for line_number, line in enumerate(serialized.decode("utf-8-sig").rstrip().split("\n"), 1):
            if not (entry := _ENTRY.fullmatch(line)):
                raise ValueError(f"line {line_number} is not a subword and its count")
            if not _CONTROL_PIECE.fullmatch(entry[1]):
                ids.setdefault(normalize_nfc(entry[1]), len(ids))
        self._ids, self._pieces = ids, [*ids, *(f"<0x{byte:02X}>" for byte in range(256))]
        self._is_bpe = sum(p.endswith("@@") for p in ids) >= sum(p.startswith("▁") for p in ids)
        texts = list(map(self._get_text, ids))
        self._ids_by_text = {text: token for token, text in enumerate(texts)}
        self._max_text_length = max(map(len, texts), default=1)
        self._assign_special_ids(len(self._pieces))
        self._token_bytes = [*map(str.encode, texts), *(bytes([byte]) for byte in range(256))]
        self._token_bytes += [b""] * (self.size - self.piece_count)
        self.source_prefix, self.source_suffix, self.target_prefix = [self.length_id], [], []

    @override
    def encode(self, lines: Sequence[str], threads: int = 1) -> list[list[int]]:
        return list(map(self.encode_line, lines))

    @override
    def encode_line(self, line: str) -> list[int]:
        """Keeps the given subwords. Any other word or subword is cut into known ones."""
        pieces, tokens = line.split(), list[int]()
        if not (self._is_bpe or "▁" in line):
            pieces = [f"▁{word}" for word in pieces]
        for piece in pieces:
            token = self._ids.get(piece)
            tokens += self._spell_text(self._get_text(piece)) if token is None else [token]
        return tokens

    @override
    def has_unknown_text(self, text: str) -> bool:
        return max(self.encode_line(text), default=-1) >= len(self._ids)

    @override
    def starts_word(self, token: int) -> bool:
        """BPE marks only a word's last subword, which stands in for its first in word counts."""
        return b" " in self._token_bytes[token]

    @override
    def starts_word_at(self, tokens: Sequence[int], index: int) -> bool:
        return not index or self.starts_word(tokens[index - self._is_bpe])

    @override
    def get_piece(self, token: int) -> str:
        return self._pieces[token]

    def _get_text(self, piece: str) -> str:
        if not self._is_bpe:
            return piece.replace("▁", " ")
        return piece[:-2] if _CONTINUED_PIECE.fullmatch(piece) else piece + " "

    def _spell_text(self, text: str) -> list[int]:
        """Takes the longest known subword repeatedly, from the side that has the word's space."""
        step, tokens, start = -1 if self._is_bpe else 1, list[int](), 0
        text = text[::step]
        while start < len(text):
            for end in range(min(start + self._max_text_length, len(text)), start, -1):
                if (token := self._ids_by_text.get(text[start:end][::step])) is not None:
                    tokens.append(token)
                    break
            else:
                tokens += [len(self._ids) + byte for byte in text[start].encode()[::step]]
            start = end
        return tokens[::step]
