"""Word similarities from a multilingual encoder such as BERT, for word alignment."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy import transformers

from srcmtm.common.devices import choose_device, set_thread_count
from srcmtm.common.errors import SrcmtmError
from srcmtm.model.hub import ModelName
from srcmtm.pretrained.importing import download_weights

_DEPTH_FRACTION = 0.6  # Layer 7 of 12. Later layers are more specific to a language.
_MAX_WINDOW_TOKENS = 510
_MAX_WORD_TOKENS = 12
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


class WordEncoder:
    def __init__(self, name: ModelName, device: str, threads: int) -> None:
        self._device, directory = choose_device(device), download_weights(name)
        set_thread_count(threads)
        # A path becomes absolute, so that a saved aligner finds it from any directory.
        self.name = str(directory.resolve() if directory == Path(name) else name)
        try:
            self._tokenizer, self._model = _load_encoder(directory)
        except Exception as error:  # transformers' errors have no narrower common base class.
            cause = str(error).strip().partition("\n")[0]
            raise SrcmtmError(f"{name} cannot be loaded as an encoder: {cause}") from None
        self._model.to(self._device)
        # Two positions are for the boundary tokens, and RoBERTa reserves two more.
        self._window = min(self._model.config.max_position_embeddings - 4, _MAX_WINDOW_TOKENS)

    def __reduce__(self) -> tuple[type, tuple[str, str, int]]:
        return type(self), (self.name, str(self._device), 0)

    def compute_similarities(
        self, sources: Sequence[list[str]], targets: Sequence[list[str]]
    ) -> Iterator[np.ndarray]:
        """Yields each pair's cosine similarities, [source words, target words]."""
        vectors = self._encode_words([*sources, *targets])
        for source, target in zip(vectors, vectors[len(sources) :], strict=False):
            yield (source @ target.T).numpy()

    def _encode_words(self, sentences: Sequence[list[str]]) -> list[torch.Tensor]:
        """Returns [words, width] for each sentence: the normalized sums of subword vectors."""
        words = list(set(chain(*sentences)))
        encodings = self._tokenizer(["", *words], add_special_tokens=False).input_ids[1:]
        unknown = [self._tokenizer.unk_token_id]  # For words that the tokenizer drops.
        subwords = {
            word: ids[:_MAX_WORD_TOKENS] or unknown
            for word, ids in zip(words, encodings, strict=True)
        }
        windows, vectors = [], []
        for sentence in sentences:
            tokens = [(token, n) for n, word in enumerate(sentence) for token in subwords[word]]
            vectors.append(torch.zeros(len(sentence), self._model.config.hidden_size))
            if tokens:
                chunks = torch.tensor(tokens).tensor_split(math.ceil(len(tokens) / self._window))
                windows += [(*chunk.T, vectors[-1]) for chunk in chunks]
        windows.sort(key=lambda window: len(window[0]))
        while windows:
            row_count = _BATCH_TOKENS[self._device.type] // (len(windows[-1][0]) + 2)
            windows, batch = windows[:-row_count], windows[-row_count:]
            states = self._run_model([token_ids.tolist() for token_ids, _, _ in batch])
            for (_, word_indices, sums), row in zip(batch, states, strict=True):
                subword_states = row[1 : 1 + len(word_indices)]
                # Centering removes what a sentence's words share, such as their language.
                sums.index_add_(0, word_indices, subword_states - subword_states.mean(0))
        return [torch.nn.functional.normalize(sums, out=sums) for sums in vectors]

    def _run_model(self, rows: list[list[int]]) -> torch.Tensor:
        tokenizer = self._tokenizer
        rows = [[tokenizer.cls_token_id, *row, tokenizer.sep_token_id] for row in rows]
        inputs = tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
        return self._model(**inputs.to(self._device)).last_hidden_state.cpu()


def _load_encoder(directory: Path) -> tuple[Any, Any]:
    """Loads only the layers that are used. No code from `directory` runs."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options: Any = {"trust_remote_code": False, "local_files_only": True}
    config = transformers.AutoConfig.from_pretrained(directory, **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        directory, add_prefix_space=True, **options
    )
    if config.is_encoder_decoder or None in (tokenizer.cls_token_id, tokenizer.sep_token_id):
        raise ValueError(f"expected a model like BERT or XLM-R, not {config.model_type}")
    config.num_hidden_layers = round(config.num_hidden_layers * _DEPTH_FRACTION)
    model, report = transformers.AutoModel.from_pretrained(
        directory, config=config, dtype=torch.float32, output_loading_info=True, **options
    )
    if missing_keys := [key for key in report["missing_keys"] if "pooler" not in key]:
        raise ValueError(f"it lacks the weight {min(missing_keys)}")
    return tokenizer, model.requires_grad_(False)
