"""Resolving a model's path, or its name on Hugging Face, to a local directory."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy import huggingface_hub
lazy from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.serialization import NewerFormatError
from srcmtm.model.folder import CONFIG_FILE, MODEL_FILES, read_config

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>\S+))?", re.ASCII)
# Anyone can register these as owners, so a path from the wrong directory must not reach the hub.
_LOCAL_DIRECTORY = re.compile(
    "(?i)(run|model|checkpoint|export|build|out|output|result|experiment)s?|data|tmp|work"
)

type ModelName = str | os.PathLike[str]


def resolve_model_directory(model: ModelName) -> Path:
    """`model` is a path, `owner/name` or `owner/name@revision`."""
    if not (name := _match_hub_name(model)):
        return Path(model)
    repository, config_path = name["repository"], download_config(model)
    try:
        read_config(config_path)  # Before the weights, which may be large and of another format.
    except NewerFormatError:
        raise
    except SrcmtmError as error:
        cause = str(error).removeprefix(str(config_path))
        message = f"{model} on Hugging Face is not a srcmtm model: its {CONFIG_FILE}{cause}"
        raise SrcmtmError(message) from None
    # The cache names a snapshot's directory after its commit. All files must come from that commit.
    return download_model_files(f"{repository}@{config_path.parent.name}", list(MODEL_FILES))


def download_config(model: ModelName) -> Path:
    """Returns the path of config.json. For a local `model`, the file may be absent."""
    if not (name := _match_hub_name(model)):
        return Path(model, CONFIG_FILE)
    repository, revision = name.groups()
    with _wrap_download_errors(name.string):
        return Path(huggingface_hub.hf_hub_download(repository, CONFIG_FILE, revision=revision))


def download_model_files(model: ModelName, patterns: list[str]) -> Path:
    """Resolves a model of any format. Downloads only the top-level files that match `patterns`."""
    if not (name := _match_hub_name(model)):
        return Path(model)
    repository, revision = name.groups()
    with _wrap_download_errors(name.string):
        commit = huggingface_hub.resolve_revision(repository, revision=revision)
        filters: dict[str, Any] = {"allow_patterns": patterns, "ignore_patterns": "*/*"}
        if directory := _find_cached(repository, commit, filters):
            return directory
        # A warning reaches stderr even in a program that has not configured logging.
        logging.getLogger("srcmtm").warning(f"downloading {repository} from Hugging Face")
        return Path(huggingface_hub.snapshot_download(repository, revision=commit, **filters))


def _find_cached(repository: str, commit: str, filters: dict[str, Any]) -> Path | None:
    try:
        # Without the cached file list, the library takes a partial snapshot for a complete one.
        huggingface_hub.get_cached_repo_tree(repository, revision=commit)
        directory = huggingface_hub.snapshot_download(
            repository, revision=commit, local_files_only=True, **filters
        )
    except CachedRepoTreeNotFoundError, LocalEntryNotFoundError:
        return None
    return Path(directory)


def _match_hub_name(model: ModelName) -> re.Match[str] | None:
    """`owner/name` is a path if `owner` exists, or is a usual name for a directory."""
    name = _HUB_NAME.fullmatch(model) if isinstance(model, str) else None
    if not name:
        return None
    owner = Path(name["repository"]).parent
    return None if owner.exists() or _LOCAL_DIRECTORY.fullmatch(owner.name) else name


@contextmanager
def _wrap_download_errors(model: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # Hub, HTTP and OS errors have no narrower common base class.
        cause = " ".join(str(error).strip().split("\n\n")[:2]).replace("\n", " ")
        message = f"there is no model directory {model}, and Hugging Face download failed: {cause}"
        raise SrcmtmError(message) from None
