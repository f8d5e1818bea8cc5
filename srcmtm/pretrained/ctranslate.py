"""Runs a CTranslate2 directory as a teacher. Its weights may be of any architecture."""

import importlib.util
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from sentencepiece import SentencePieceProcessor
lazy import ctranslate2
lazy import tokenizers

from srcmtm.common.devices import choose_dtype, get_precision_name
from srcmtm.common.errors import SrcmtmError
from srcmtm.pretrained.checkpoint import find_splitter_files, read_json
from srcmtm.pretrained.prompts import Languages, build_prompt, read_fixed_languages
from srcmtm.text.languages import get_sentence_separator
from srcmtm.text.lines import normalize_line
from srcmtm.text.mapped_tokenizer import Vocabulary, load_splitter
from srcmtm.text.sentences import split_sentences

_COMPUTE_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "int8": "int8"}
_MAX_SOURCE_TOKENS = 200  # These models were trained on sentences, with about 512 positions.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_T5_SENTINEL = "<extra_id_0>"


class CTranslateTeacher:
    def __init__(
        self, name: str, directory: Path, languages: Languages, device: torch.device, precision: str
    ) -> None:
        if not importlib.util.find_spec("ctranslate2"):
            raise SrcmtmError(f"{name} needs ctranslate2: pip install 'srcmtm[teachers]'")
        self._name, self._directory, self.device = name, directory, device
        self._compute_type = _choose_compute_type(precision, device)
        splitter_paths = find_splitter_files(directory)
        with self._convert_errors("load"):
            self._split = load_splitter(splitter_paths[0].read_bytes())
            self._join = _load_joiner(splitter_paths[-1])
        pieces, config = _read_vocabulary(directory), read_json(directory / "config.json")
        vocabulary = Vocabulary(pieces, pieces, [], languages=read_fixed_languages(directory))
        vocabulary = vocabulary._replace(tasks={} if _T5_SENTINEL in pieces else None)
        self._prompt, self.languages = build_prompt(name, vocabulary, self._split, languages)
        # Models from transformers need the end token added. Marian's add it; OpenNMT's have none.
        if config.get("decoder_start_token", "<s>") == "<s>" or config.get("add_source_eos"):
            self._prompt = self._prompt._replace(source_suffix=[])
        if device.type == "cuda":
            self._check_gpu()

    def try_translate(
        self, lines: Sequence[str], beam: int = 5, split: bool = True, **unsupported: Any
    ) -> list[str]:
        if unsupported:
            name = min(unsupported)
            raise SrcmtmError(f"a CTranslate2 teacher takes only --beam and --split, not --{name}")
        translator, (source_prefix, source_suffix, target_prefix) = self._translator, self._prompt
        segments = [list(self._segment_line(line, split)) for line in lines]
        sources = [source_prefix + tokens + source_suffix for line in segments for tokens in line]
        with self._convert_errors("run"):
            results = translator.translate_batch(
                sources,
                [target_prefix] * len(sources) if target_prefix else None,
                beam_size=beam,
                max_batch_size=_BATCH_TOKENS[self.device.type],
                batch_type="tokens",
                max_decoding_length=min(2 * max(map(len, sources), default=0) + 10, 500),
                disable_unk=True,
            )
        texts = (self._join(result.hypotheses[0][len(target_prefix) :]) for result in results)
        separator = get_sentence_separator(self.languages[1])
        return [normalize_line(separator.join(islice(texts, len(line)))) for line in segments]

    def _check_gpu(self) -> None:
        """CTranslate2 loads cuBLAS only at its first matmul, and may need another than torch's."""
        try:
            with self._convert_errors("run"):
                self._translator.translate_batch([["."]], max_decoding_length=1)
        except SrcmtmError as error:
            logging.getLogger("srcmtm").warning(
                f"{error}. Using the CPU for this teacher. For the GPU, install nvidia-cublas-cu12 "
                "and add its lib directory to LD_LIBRARY_PATH"
            )
            vars(self).pop("_translator", None)
            self.device, self._compute_type = torch.device("cpu"), "int8"

    def _segment_line(self, line: str, split: bool) -> Iterator[list[str]]:
        for sentence in split_sentences(line, self.languages[0]) if split else [line]:
            tokens = self._split(sentence)
            count = -(-len(tokens) // _MAX_SOURCE_TOKENS)
            for index in range(count):
                yield tokens[len(tokens) * index // count : len(tokens) * (index + 1) // count]

    @cached_property
    def _translator(self) -> Any:
        with self._convert_errors("load"):
            return ctranslate2.Translator(
                str(self._directory),
                self.device.type,
                device_index=self.device.index or 0,
                compute_type=self._compute_type,
                # On a CPU, one batch per thread is faster than all threads on one batch.
                inter_threads=torch.get_num_threads() if self.device.type == "cpu" else 1,
                intra_threads=1,
            )

    @contextmanager
    def _convert_errors(self, operation: str) -> Iterator[None]:
        try:
            yield
        except SrcmtmError:
            raise
        except Exception as error:  # The errors of these libraries share no base class.
            cause = " ".join(str(error).split())[:300]
            raise SrcmtmError(f"CTranslate2 cannot {operation} {self._name}: {cause}") from None


def _load_joiner(path: Path) -> Callable[[list[str]], str]:
    if path.suffix != ".json":
        processor = SentencePieceProcessor(str(path))
        # A piece of a shared vocabulary that the target's model lacks keeps its word marker.
        return lambda pieces: processor.decode_pieces(pieces).replace("▁", " ") if pieces else ""
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    get_id = tokenizer.token_to_id
    return lambda pieces: tokenizer.decode([i for i in map(get_id, pieces) if i is not None])


def _choose_compute_type(precision: str, device: torch.device) -> str:
    if precision == "int8" or (precision == "auto" and device.type == "cpu"):
        return "int8"
    name = get_precision_name(choose_dtype(precision, device))
    # T5 overflows in fp16, so fp16 is used only on request.
    return "float32" if (name, precision) == ("fp16", "auto") else _COMPUTE_TYPES[name]


def _read_vocabulary(directory: Path) -> list[str]:
    """Returns the source vocabulary."""
    paths = [*directory.glob("shared_vocabulary.*"), *directory.glob("source_vocabulary.*")]
    for path in sorted(paths):
        return read_json(path) if path.suffix == ".json" else path.read_text("utf-8").split("\n")
    return []
