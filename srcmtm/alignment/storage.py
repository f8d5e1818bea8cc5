"""An alignment model as one safetensors file. Nothing in it is pickled."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from srcmtm.alignment.bitext import Spellings
from srcmtm.alignment.methods import Method, Priors, Stage
from srcmtm.alignment.options import SYMMETRIZATIONS
from srcmtm.alignment.parameters import (
    JUMP_COUNT,
    AlignmentModel,
    LanguageParameters,
    PairCounts,
    PositionModel,
)
from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import check_output_path
from srcmtm.common.serialization import FileFormat
from srcmtm.common.validation import Arrays, check_layout, check_range, require

FORMAT = FileFormat("alignment model", 2, key="srcmtm_alignment")
_SIDES = ("source", "target")
_MAX_COUNT, _MIN_PROBABILITY = 1e12, 1e-37
_HEADER_KEYS = {  # The fields of Stage and Priors that are stored under another key.
    "max_phrase_length": "longest_phrase",
    "hill_climbing": "climbs",
    "spurious_probability": "spurious",
    "min_posterior": "least_count",
    "stem_lengths": "stems",
    "backoff_weights": "backoff",
    "spelling_weight": "spelling",
    "min_cooccurrences": "fewest_sentences",
    "prune_threshold": "pruned_below",
    "class_count": "classes",
    "position_smoothing": "placing",
    "jump_smoothing": "uniform_jumps",
}
_OMITTED_STAGE_VALUES = {"min_bigram_count": 0}


def check_model_path(path: Path, other_paths: Iterable[Path | None] = ()) -> Path:
    return check_output_path(path, _is_model, other_paths, FORMAT.kind)


def save_model(model: AlignmentModel, path: Path) -> None:
    arrays: dict[str, Any] = {}
    for side, language in zip(_SIDES, model.languages, strict=True):
        entries = {
            "words": _encode_words(language.words),
            "frequencies": language.frequencies,
            "from_null": language.null_counts,
            "spellings": _encode_words(language.spellings.tokens),
            "spelling_words": language.spellings.word_ids,
            "spelling_counts": language.spellings.counts,
            "phrase_bigrams": language.phrase_bigrams,
            **language.position_model._asdict(),
        }
        arrays |= {f"{side}.{key}": array for key, array in entries.items() if array is not None}
    for index, pairs in enumerate(model.tables):
        arrays |= {f"tables.{index}.{key}": array for key, array in pairs._asdict().items()}
    stages, priors = list(map(_to_header, model.method.stages)), _to_header(model.method.priors)
    method = {"stages": stages, "priors": priors, "symmetrize": model.method.symmetrize}
    encoder = {"encoder": model.encoder_name} if model.encoder_name else {}
    FORMAT.write(check_model_path(path), arrays, name=model.name, **method, **encoder)


def load_model(path: Path) -> AlignmentModel:
    """The kernels do not check bounds, so every setting, shape and index is validated here."""
    if not path.is_file():
        raise SrcmtmError(f"there is no alignment model {path}")
    if os.access(path, os.R_OK) and not _is_model(path):
        raise SrcmtmError(f"{path} is truncated or damaged, or is no alignment model")
    with FORMAT.open(path) as (arrays, header):
        method = _read_method(header)
        source, target = (_read_language(arrays, side, method) for side in _SIDES)
        model = AlignmentModel(header["name"], method, source, target, [], header.get("encoder"))
        require(isinstance(model.encoder_name, str | None), "encoder is not a string")
        count = len(method.priors.backoff_weights)
        model.tables += [_read_pairs(arrays, index, model) for index in range(count)]
        require(f"tables.{count}.values" not in arrays, f"expected {count} tables, found more")
        return model


def _is_model(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "np") as file:
            return FORMAT.key in (file.metadata() or {})
    except safetensors.SafetensorError, OSError:
        return False


def _to_header(settings: Stage | Priors) -> dict[str, Any]:
    header = {_HEADER_KEYS.get(name, name): value for name, value in vars(settings).items()}
    return dict(item for item in header.items() if item not in _OMITTED_STAGE_VALUES.items())


def _from_header[T: (Stage, Priors)](cls: type[T], values: dict[str, Any]) -> T:
    """Requires every key, since a missing one would silently get its default."""
    names = {_HEADER_KEYS.get(field.name, field.name): field.name for field in fields(cls)}
    mismatches = sorted(names.keys() ^ values.keys())
    require(not mismatches, f"{', '.join(mismatches)} is missing or unknown")
    keywords: Any = {names[k]: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
    return cls(**keywords)


def _read_method(header: dict[str, Any]) -> Method:
    stages = tuple(_from_header(Stage, _OMITTED_STAGE_VALUES | stage) for stage in header["stages"])
    require(stages, "stages is empty")
    last, priors = stages[-1], _from_header(Priors, header["priors"])
    needs_hmm = last.coupling == "agreement" or last.max_phrase_length > 1
    require(last.model == "hmm" or not needs_hmm, "the last stage's settings need model hmm")
    sizes = (*priors.stem_lengths, priors.class_count)
    require(all(type(size) is int and size > 0 for size in sizes), "invalid stems or classes")
    require(len(priors.backoff_weights) == len(sizes), "backoff needs one weight for each table")
    weights = (*priors.backoff_weights, priors.spelling_weight, priors.prune_threshold)
    require(all(0 <= weight < _MAX_COUNT for weight in weights), "a prior is out of range")
    require(header["symmetrize"] in SYMMETRIZATIONS, "symmetrize has an unknown value")
    return Method(stages, priors, header["symmetrize"])


def _read_array(
    arrays: Arrays, key: str, shape: tuple[int, ...], dtype: type, minimum: float, maximum: float
) -> np.ndarray:
    check_layout(arrays, {key: shape}, dtype)
    check_range(key, arrays[key], minimum, maximum)
    return arrays[key]


def _read_language(arrays: Arrays, side: str, method: Method) -> LanguageParameters:
    words, tokens = (_decode_words(arrays[f"{side}.{key}"]) for key in ("words", "spellings"))
    require(len(set(words)) == len(words), f"{side}.words has a duplicate")
    by_word, by_token = (len(words) + 1,), (len(tokens),)
    frequencies = _read_array(arrays, f"{side}.frequencies", by_word, np.float64, 0, _MAX_COUNT)
    require(frequencies.any(), f"{side}.frequencies is all zeros")
    null_counts = _read_array(arrays, f"{side}.from_null", by_word, np.float32, 0, _MAX_COUNT)
    word_ids = _read_array(arrays, f"{side}.spelling_words", by_token, np.int32, 0, len(words) - 1)
    counts = _read_array(arrays, f"{side}.spelling_counts", by_token, np.int64, 1, _MAX_COUNT)
    positions = _read_position_model(arrays, side, method, len(words))
    stem_lengths, spellings = method.priors.stem_lengths, Spellings(tokens, word_ids, counts)
    bigrams = None
    if method.stages[-1].min_bigram_count:
        key = f"{side}.phrase_bigrams"
        bigrams = _read_array(arrays, key, (len(arrays[key]), 4), np.int32, 0, _MAX_COUNT)
    return LanguageParameters(
        words, stem_lengths, frequencies, null_counts, positions, spellings, bigrams
    )


def _read_position_model(arrays: Arrays, side: str, method: Method, size: int) -> PositionModel:
    # This check comes first, since class_count determines the allocations below.
    check_layout(arrays, {f"{side}.jumps": (method.priors.class_count + 1, JUMP_COUNT)}, np.float32)
    model = PositionModel.create_initial(size, method.priors).extend_for_stage(method.stages[-1])
    for field, expected in model._asdict().items():
        key = f"{side}.{field}"
        if expected is None:
            require(key not in arrays, f"no stage uses {key}")
        else:
            expected[:] = _read_array(arrays, key, expected.shape, np.float32, _MIN_PROBABILITY, 1)
    return model


def _read_pairs(arrays: Arrays, index: int, model: AlignmentModel) -> PairCounts:
    key = f"tables.{index}"
    pairs = PairCounts(*(arrays[f"{key}.{field}"] for field in PairCounts._fields))
    shape = len(pairs.sources), model.method.count_columns
    for side, language in zip(_SIDES, model.languages, strict=True):
        max_id = len(language.form_indices[index]) - 1
        ids = _read_array(arrays, f"{key}.{side}s", shape[:1], np.int32, 0, max_id)
        require(language.form_frequencies[index][ids].all(), f"{side}.frequencies has zeros")
    _read_array(arrays, f"{key}.values", shape, np.float32, 0, _MAX_COUNT)
    is_pruned = model.method.priors.prune_threshold > 0  # Pruning removes pairs without counts.
    require(pairs.values.any(1).all() or not is_pruned, f"{key}.values has a row of zeros")
    steps = np.diff(pairs.sources)
    is_ordered = (steps > 0) | ((steps == 0) & (np.diff(pairs.targets) != 0))
    require(is_ordered.all(), f"{key} is not sorted")
    return pairs


def _encode_words(words: Sequence[str]) -> np.ndarray:
    return np.frombuffer("\n".join(words).encode(), np.uint8)


def _decode_words(array: np.ndarray) -> list[str]:
    require(array.dtype == np.uint8 and array.all(), "a word list is not UTF-8 text")
    return array.tobytes().decode().split("\n")
