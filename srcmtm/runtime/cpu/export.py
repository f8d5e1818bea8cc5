"""Writing a model in int8, which a CPU can run without torch."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from torch.overrides import TorchFunctionMode

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import list_complete_files
from srcmtm.model.folder import (
    CONFIG_FILE,
    LEXICON_FILE,
    MODEL_FILES,
    SavedModel,
    is_unedited_export,
)
from srcmtm.model.int8 import Int8Weights
from srcmtm.pretrained.loading import load_model
from srcmtm.runtime.cpu.traced import CPU, ExportedRuntime
from srcmtm.runtime.forced_decoding import force_decode
from srcmtm.runtime.loading import get_cpu_kernels


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    src_lang: str | None = None,
    tgt_lang: str | None = None,
) -> Path:
    """Writes `model` to the directory `out`, in int8, and returns that directory.

    `out` must be new, empty, or an earlier export. The other arguments are `Translator.load`'s.
    """
    source, directory = Path(model), Path(out)
    is_empty = directory.is_dir() and _is_empty_or_interrupted(directory)
    if directory.exists() and not is_empty:
        _check_replaceable(directory, source)
    saved = load_model(model, src_lang, tgt_lang)
    _check_runs_without_torch(saved)
    # An empty directory may be a mount point or the working directory, so it is not replaced.
    if is_empty:
        (directory / LEXICON_FILE).unlink(missing_ok=True)  # `saved` may have none.
    (saved.write_files if is_empty else saved.save)(directory, int8=True)
    return directory


def _is_empty_or_interrupted(directory: Path) -> bool:
    names = list_complete_files(directory, MODEL_FILES)
    return not names or (names <= {*MODEL_FILES} - {CONFIG_FILE} and is_unedited_export(directory))


def _check_replaceable(directory: Path, source: Path) -> None:
    if source.exists() and directory.samefile(source):
        raise SrcmtmError(f"{directory} is the model itself: choose another name")
    if not is_unedited_export(directory):
        raise SrcmtmError(f"{directory} is not an unmodified srcmtm export: choose another name")


class _RejectTorchFunctions(TorchFunctionMode):
    def __torch_function__(self, func: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"it calls {func.__name__}")


def _check_runs_without_torch(saved: SavedModel) -> None:
    """Runs every layer and head, since a user may have changed the model's code."""
    if not (kernels := get_cpu_kernels(saved.config, CPU)):
        raise SrcmtmError(
            "an export needs the CPU's kernels, and a head size and model.feed_forward that are "
            "multiples of 16"
        )
    quantized = replace(saved, weights=Int8Weights.from_weights(saved.weights))
    try:
        with _RejectTorchFunctions():
            runtime = ExportedRuntime(quantized, "int8", kernels)
            force_decode(runtime, runtime.encode([[0]], lengths=True), [[0]])
    except (AttributeError, TypeError) as error:  # An exported weight has no tensor methods.
        raise SrcmtmError(f"model/transformer.py cannot run without torch: {error}") from None
