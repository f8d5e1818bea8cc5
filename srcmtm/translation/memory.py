"""A translation memory: approved translations, and the search for the closest source."""

import hashlib
import logging
import os
import re
import shutil
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import tantivy
import xxhash
from rapidfuzz.distance import Indel

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import get_cache_directory
from srcmtm.markup.drafts import QUOTED
from srcmtm.markup.words import UNSPACED_SCRIPTS
from srcmtm.text.languages import Languages
from srcmtm.text.lines import normalize_nfc, validate_strings
lazy from srcmtm.data.bilingual import read_bilingual

_WORD = re.compile(rf"[^\W{UNSPACED_SCRIPTS}]+|\w")
_INDEX_VERSION = 1  # Increment it when a reader or `split_words` gives another result.
_MAX_QUERY_WORDS, _MAX_POSTINGS, _CANDIDATE_COUNT = 12, 50_000, 16
_QUOTE_SAMPLE_SIZE = 500
_log = logging.getLogger("srcmtm")


class Match(NamedTuple):
    source: str
    target: str
    similarity: float


class Memory:
    """Of several translations of one source, the first counts. It is thread-safe."""

    def __init__(self, pairs: Mapping[str, str]) -> None:
        if not all(isinstance(text, str) for pair in pairs.items() for text in pair):
            raise SrcmtmError("a memory's sources and translations must be strings")
        validate_strings(chain.from_iterable(pairs.items()))
        self._pairs, self._paths = dict(pairs), list[Path]()
        self._indexes: dict[Languages, MemoryIndex] = {}
        self._lock = threading.Lock()

    @classmethod
    def load(cls, *paths: str | os.PathLike[str]) -> Memory:
        """The files are read at the first use, when the model's languages select the columns."""
        memory = cls({})
        memory._paths = [Path(path).absolute() for path in paths]
        for path in paths:
            if not Path(path).is_file():
                raise SrcmtmError(f"cannot read the memory {path}: it is not a file")
        return memory

    @property
    def fingerprint(self) -> str:
        """Changes with the text."""
        digest = xxhash.xxh3_128(ascii(self._pairs).encode())
        for path in self._paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())
        return digest.hexdigest()

    def get_index(self, languages: Languages) -> MemoryIndex:
        with self._lock:
            if languages not in self._indexes:
                self._indexes[languages] = MemoryIndex(self._open_index(languages))
            return self._indexes[languages]

    def _open_index(self, languages: Languages) -> tantivy.Index:
        if not self._paths:
            return _build_index(self._pairs.items())
        name = xxhash.xxh3_128_hexdigest(ascii((self._paths, languages)).encode())
        directory, fingerprint = get_cache_directory() / "memories" / name, self.fingerprint
        for path in directory.glob("index-*"):
            with suppress(OSError, ValueError):  # It is being replaced, or has another format.
                if path.name == _get_index_name(path, fingerprint):
                    return tantivy.Index.open(str(path))
        try:
            directory.mkdir(0o700, parents=True, exist_ok=True)
            partial = tempfile.TemporaryDirectory(dir=directory, ignore_cleanup_errors=True)
        except OSError as error:
            _log.warning(f"cannot cache the memory's index in {directory}: {error.strerror}")
            return _build_index(self._read_pairs(languages))
        with partial:
            index = _build_index(self._read_pairs(languages), partial.name)
            path = Path(partial.name)
            for outdated in directory.glob("index-*"):
                shutil.rmtree(outdated, ignore_errors=True)
            if self.fingerprint == fingerprint:  # Otherwise a file changed while it was read.
                with suppress(OSError):  # Another process has written the same index.
                    path.rename(directory / _get_index_name(path, fingerprint))
        return index

    def _read_pairs(self, languages: Languages) -> Iterator[tuple[str, str]]:
        for path in self._paths:
            pairs = read_bilingual(path, languages)[1]
            if not (first := next(pairs, None)):
                _log.warning(f"srcmtm: the memory {path} has no approved translations")
            yield from chain([first] if first else [], pairs)


class MemoryIndex:
    """BM25 on the rarest words of a text finds candidates, and `compute_similarity` ranks them."""

    def __init__(self, index: tantivy.Index) -> None:
        self._schema, self._searcher = index.schema, index.searcher()
        self.quotes = _find_quotes(self._search(tantivy.Query.all_query(), _QUOTE_SAMPLE_SIZE))
        """What the translations have in place of straight double quotation marks, if known."""

    def find_match(self, text: str) -> Match | None:
        """Returns the closest pair. Its similarity is 1 only if its source equals `text`."""
        text = normalize_nfc(text.strip())
        for source, target in self._search(self._create_query("key", _hash_text(text)), 1):
            return Match(source, target, 1.0)
        words, queries, posting_count = (
            split_words(text),
            list[tuple[tantivy.Occur, tantivy.Query]](),
            0,
        )
        counts = [(self._searcher.doc_freq("words", word), word) for word in set(words)]
        for count, word in sorted(item for item in counts if item[0])[:_MAX_QUERY_WORDS]:
            if (posting_count := posting_count + count) > _MAX_POSTINGS and queries:
                break
            queries.append((tantivy.Occur.Should, self._create_query("words", word)))
        pairs = self._search(tantivy.Query.boolean_query(queries), _CANDIDATE_COUNT)
        matches = (Match(s, t, compute_similarity(text, s)) for s, t in pairs)
        return max(matches, key=lambda match: match.similarity, default=None)

    def _create_query(self, field: str, term: str) -> tantivy.Query:
        return tantivy.Query.term_query(self._schema, field, term, "freq")

    def _search(self, query: tantivy.Query, limit: int) -> Iterator[list[str]]:
        for _, address in self._searcher.search(query, limit, count=False).hits:
            yield self._searcher.doc(address)["pair"][0].decode().split("\0", 1)


class MemoryCache:
    """Caches the last memory, so that repeated calls do not open or build its index again."""

    _entry: tuple[object, Memory | None] = None, None

    def resolve(self, value: object) -> Memory:
        if isinstance(value, Memory):
            return value
        paths: Any = value if isinstance(value, list | tuple) else [value]
        key: object
        if isinstance(value, Mapping):
            key = list(value.items())
        elif all(isinstance(path, str | os.PathLike) for path in paths):
            key = [(path, _get_file_version(Path(path))) for path in paths]
        else:
            raise SrcmtmError("memory must be a Memory, a mapping, a path or a list of paths")
        cached_key, memory = self._entry
        if memory is None or cached_key != key:
            memory = Memory(value) if isinstance(value, Mapping) else Memory.load(*paths)
            self._entry = key, memory
        return memory


def split_words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def compute_similarity(first: str, second: str) -> float:
    """The share of words that the texts have in common, in order. At most 0.99 if they differ."""
    if first == second:
        return 1.0
    share = Indel.normalized_similarity(split_words(first), split_words(second))
    # The characters break ties, and count the case and the punctuation.
    return round(0.98 * share + 0.01 * Indel.normalized_similarity(first, second), 4)


def _find_quotes(pairs: Iterable[list[str]]) -> tuple[str, str] | None:
    """Returns the marks that enclose the majority of the quoted words that a target copies."""
    counts = Counter[tuple[str, str] | None]()
    for source, target in pairs:
        for word in filter(target.__contains__, QUOTED.findall(source)):
            match = re.search(rf"([“„«»「]\s?){re.escape(word)}(\s?[”“«»」])", target)
            counts[(match[1], match[2]) if match else None] += 1
    return next((quotes for quotes, n in counts.items() if 2 * n > counts.total()), None)


def _get_file_version(path: Path) -> Sequence[int]:
    status = path.stat() if path.is_file() else None
    return (status.st_ino, status.st_size, status.st_ctime_ns) if status else ()


def _get_index_name(directory: Path, fingerprint: str) -> str:
    """The size reveals a truncated or deleted file, on which tantivy would panic."""
    size = sum(path.stat().st_size for path in directory.iterdir())
    return f"index-{_INDEX_VERSION}-{fingerprint}-{size}"


def _hash_text(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())


def _build_index(pairs: Iterable[tuple[str, str]], directory: str | None = None) -> tantivy.Index:
    builder = tantivy.SchemaBuilder().add_bytes_field("pair", stored=True)
    builder.add_text_field("key", tokenizer_name="raw", index_option="freq")
    builder.add_text_field("words", tokenizer_name="whitespace", index_option="freq")
    index, keys = tantivy.Index(builder.build(), directory), set()
    index.config_reader("manual")
    with index.writer(num_threads=1) as writer:  # One thread keeps the order, which breaks ties.
        for source, target in pairs:
            source, target = normalize_nfc(source.strip()), target.strip()
            if source and target and (key := _hash_text(source)) not in keys:
                keys.add(key)
                words, pair = " ".join(split_words(source)), f"{source}\0{target}".encode()
                writer.add_document(tantivy.Document(key=key, words=words, pair=pair))
    index.reload()
    return index
