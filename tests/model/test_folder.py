import json
import shutil
import sys
from dataclasses import replace

import pytest
from safetensors.numpy import load_file

from srcmtm import SrcmtmError, Translator
from srcmtm.common import files
from srcmtm.model.folder import MODEL_FILES, SavedModel
from srcmtm.text.tokenizer import Tokenizer
from tests.support.runs import read_files


@pytest.fixture
def directory(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "shipped")


def edit_config(directory, edit):
    config = json.loads((directory / "config.json").read_text())
    edit(config)
    (directory / "config.json").write_text(json.dumps(config))


def test_directory_translates_without_its_run(trained, directory):
    names = sorted(path.name for path in directory.iterdir())
    assert names == ["config.json", "lexicon.safetensors", "model.safetensors", "tokenizer.model"]
    config = json.loads((directory / "config.json").read_text())
    assert (config["format_version"], config["decoding"]) == (2, "mask-predict")
    assert (config["source_language"], config["target_language"]) == ("en", "de")
    lines = ["The dog sees a cat."]
    assert Translator.load(directory).translate(lines) == Translator.load(trained).translate(lines)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.model"])
def test_missing_or_truncated_file_is_named(directory, name):
    (directory / name).write_bytes((directory / name).read_bytes()[:101])
    with pytest.raises(SrcmtmError, match=name):
        Translator.load(directory)
    (directory / name).unlink()
    with pytest.raises(SrcmtmError, match=f"lacks {name}"):
        Translator.load(directory)


def test_newer_format_is_rejected(directory):
    edit_config(directory, lambda config: config.update(format_version=3))
    with pytest.raises(SrcmtmError, match="format version 3"):
        Translator.load(directory)


def test_weights_of_other_sizes_are_rejected(directory):
    edit_config(directory, lambda config: config["model"].update(feed_forward=16))
    with pytest.raises(SrcmtmError, match="does not fit"):
        Translator.load(directory)


def test_different_tokenizer_is_rejected(directory):
    (directory / "tokenizer.model").write_bytes(Tokenizer.train(["other text"], 400).serialized)
    with pytest.raises(SrcmtmError, match="not the tokenizer"):
        Translator.load(directory)


def test_foreign_config_is_not_reported_as_incomplete(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(SrcmtmError, match="has an unsupported architecture"):
        Translator.load(tmp_path)


def test_changed_head_count_is_rejected(directory):
    edit_config(directory, lambda config: config["model"].update(heads=4))
    with pytest.raises(SrcmtmError, match=r"trained with model\.heads = 2, not 4"):
        Translator.load(directory)


def test_language_may_be_edited(directory):
    edit_config(directory, lambda config: config.update(target_language="nl"))
    assert Translator.load(directory).metadata.target_language == "nl"


def scale_weights(saved, factor=2):
    weights = {name: factor * weight for name, weight in saved.weights.items()}
    metadata = replace(saved.metadata, length_bonus=3.0)
    return replace(saved, weights=weights, metadata=metadata, lexicon=None)


def test_non_finite_weights_never_replace_a_model(directory):
    before = read_files(directory.parent)
    with pytest.raises(SrcmtmError, match="not finite"):
        scale_weights(SavedModel.load(directory), float("nan")).save(directory)
    assert read_files(directory.parent) == before


@pytest.mark.parametrize("can_exchange", [True, False], ids=["local disk", "NFS"])
def test_save_replaces_all_files_atomically(directory, monkeypatch, can_exchange):
    """A kill could come before any call into C, so the directory is read before each."""
    if not can_exchange:
        monkeypatch.setattr(files, "_exchange_atomically", lambda *_: False)
    (directory / "README.md").write_text("user content")
    new, states = scale_weights(SavedModel.load(directory)), []

    def record_state(_, event="c_call", function=None):
        if event == "c_call" and getattr(function, "__module__", "posix") in ("posix", "io", "_io"):
            state = {path.name: content for path, content in read_files(directory).items()}
            if state not in states:
                states.append(state)

    sys.setprofile(record_state)
    try:
        new.save(directory)
    finally:
        sys.setprofile(None)
    record_state(None)
    old, *between, last = states
    assert between == ([] if can_exchange else [{}])
    assert set(old) == {*MODEL_FILES, "README.md"}
    assert set(last) == set(old) - {"lexicon.safetensors"}
    assert SavedModel.load(directory).fingerprint == new.fingerprint
    assert list(directory.parent.iterdir()) == [directory]


def test_weights_have_the_keys_of_the_stored_file(directory):
    saved = SavedModel.load(directory)
    assert saved.weights.keys() == load_file(directory / "model.safetensors").keys()
    assert saved.get_state_dict()["token_embedding"] is saved.weights["words"]
    assert replace(saved, weights=saved.get_state_dict()).weights.keys() == saved.weights.keys()
