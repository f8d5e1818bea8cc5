"""One interface over the two teacher types: a model in our engine, and a CTranslate2 directory."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from srcmtm.common.devices import choose_device
from srcmtm.common.errors import SrcmtmError
from srcmtm.model.hub import download_config
from srcmtm.pretrained.checkpoint import find_weight_files
from srcmtm.pretrained.ctranslate import CTranslateTeacher
from srcmtm.pretrained.importing import download_weights
from srcmtm.pretrained.loading import is_ctranslate, is_transformers
from srcmtm.pretrained.prompts import describe_mismatch, is_compatible
from srcmtm.translation.translator import Translator

type Teacher = Translator | CTranslateTeacher

_original_directories = WeakKeyDictionary[Teacher, Path]()
"""Of the teachers that have another toolkit's format."""


def load_teacher(
    model: str | os.PathLike[str],
    languages: tuple[str, str] = ("", ""),
    device: str = "auto",
    precision: str = "auto",
) -> Teacher:
    """`languages` select the direction of a multilingual model. Any other model must match them."""
    teacher: Teacher
    config_path, (source, target) = download_config(model), languages
    if is_ctranslate(config_path):
        directory, name = download_weights(model), os.fspath(model)
        teacher = CTranslateTeacher(name, directory, languages, choose_device(device), precision)
    else:
        options = {"device": device, "precision": precision}
        teacher = Translator.load(model, src_lang=source, tgt_lang=target, **options)
    if not is_compatible(get_languages(teacher), languages):
        raise SrcmtmError(describe_mismatch(model, [get_languages(teacher)], languages))
    if is_transformers(config_path) or isinstance(teacher, CTranslateTeacher):
        _original_directories[teacher] = download_weights(model)
    return teacher


def is_pretrained(teacher: Teacher) -> bool:
    """Whether another toolkit trained it first, so that a student cannot start from it."""
    return isinstance(teacher, CTranslateTeacher) or teacher.tokenizer.is_pretrained


def get_languages(teacher: Teacher) -> tuple[str, str]:
    if isinstance(teacher, CTranslateTeacher):
        return teacher.languages
    return teacher.metadata.source_language, teacher.metadata.target_language


def get_fingerprint(teacher: Teacher) -> str:
    """For a pretrained teacher, a hash of its languages and its original weights."""
    if isinstance(teacher, Translator) and teacher not in _original_directories:
        languages = get_languages(teacher) if is_pretrained(teacher) else ()
        return " ".join([teacher.saved.fingerprint, *languages])
    digest = hashlib.sha256(" ".join(get_languages(teacher)).encode())
    for path in find_weight_files(_original_directories[teacher]):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def get_corpus_options(teacher: Teacher, beam: int) -> dict[str, Any]:
    """Options for a training corpus, whose lines a srcmtm model saw unsplit and unprotected."""
    if isinstance(teacher, CTranslateTeacher) or is_pretrained(teacher):
        return {"beam": beam}
    has_beam = teacher.metadata.decoding == "beam-search"
    return {"split": False, "protect": False} | ({"beam": beam} if has_beam else {})


def translate_lines(teacher: Teacher, lines: Sequence[str], **options: Any) -> list[str]:
    """Returns an empty string for a line that fails. Training drops such a pair."""
    # A batch takes as many steps as its longest sentence, so lines are sorted by length.
    order = sorted(range(len(lines)), key=lambda index: len(lines[index]))
    results = teacher.try_translate([lines[index] for index in order], **options)
    translations = [""] * len(lines)
    for index, result in zip(order, results, strict=True):
        translations[index] = result if isinstance(result, str) else ""
    return translations
