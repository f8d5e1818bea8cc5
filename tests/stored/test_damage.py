"""Corrupted or invalid files of every format version are rejected, with the file name."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from srcmtm import SrcmtmError, Translator, load_settings, train
from srcmtm.common.serialization import FileFormat
from tests.support.runs import ENVIRONMENT, read_files

STORED_DIRECTORY = Path(__file__).parent
MATRIX = "decoder.layers.0.feed_forward.expand"
NOTE_FORMAT = FileFormat("note", 2)


@pytest.fixture(params=sorted(STORED_DIRECTORY.glob("v*")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return tmp_path / "copy"


@pytest.fixture
def model(stored):
    return next(stored.rglob("lexicon.safetensors")).parent


def rewrite_file(path, corrupt):
    """Writes a well-formed file, whose arrays or metadata `corrupt` has altered."""
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(path)
    corrupt(tensors, metadata)
    safetensors.numpy.save_file(tensors, path, metadata)


def set_value(name, value, index=1):
    return lambda tensors, _: tensors[name].reshape(-1).__setitem__(index, value)


def transform_array(name, function):
    return lambda tensors, _: tensors.update({name: function(tensors[name])})


def remove_array(name):
    return lambda tensors, _: tensors.pop(name)


def override_progress(**values):
    def corrupt(_, metadata):
        header = json.loads(metadata["srcmtm"])
        metadata["srcmtm"] = json.dumps(header | {"progress": header["progress"] | values})

    return corrupt


WEIGHT_CORRUPTIONS = {
    "NaN in a vector": set_value("review_head", np.nan),
    "infinity": set_value(MATRIX, np.inf),
    "a flipped exponent": set_value(MATRIX, 1e37),
    "a matrix of zeros": transform_array(MATRIX, np.zeros_like),
    "a run of zeros": set_value("words", 0, slice(101, 133)),
    "a norm weight of zeros": transform_array("encoder.join.gain", np.zeros_like),
    "integers": transform_array(MATRIX, lambda weight: weight.view(np.int32)),
    "another shape": transform_array(MATRIX, lambda weight: weight.reshape(weight.shape[::-1])),
    "a missing tensor": remove_array("length_bias"),
    "an extra tensor": lambda tensors, _: tensors.update(extra=tensors[MATRIX]),
    "no metadata": lambda _, metadata: metadata.update(dict.fromkeys(metadata, "")),
}
LEXICON_CORRUPTIONS = {
    "a high id": set_value("translations", 10**6),
    "a negative id": set_value("frequent", -1),
    "zeros": transform_array("translations", np.zeros_like),
    "floats": transform_array("translations", np.float32),
    "too few rows": transform_array("translations", lambda tensor: tensor[:-1]),
    "a matrix for a vector": transform_array("frequent", lambda tensor: tensor.reshape(2, -1)),
    "a probability above 1": set_value("probabilities", 7),
    "a missing array": remove_array("frequent"),
}
CHECKPOINT_CORRUPTIONS = {
    "NaN weights": set_value("weights/words", np.nan),
    "NaN moments": set_value("exp_avg/words", np.nan),
    "zeroed weights": set_value(f"weights/{MATRIX}", 0, slice(100)),
    "zeroed moments": set_value(f"exp_avg_sq/{MATRIX}", 0, slice(100)),
    "a negative square": set_value("exp_avg_sq/words", -1),
    "no weight": remove_array("weights/words"),
    "no moment": remove_array("exp_avg/words"),
    "no steps": remove_array("steps"),
    "a shape that broadcasts": transform_array("exp_avg/words", lambda moment: moment[:1]),
    "a string as the update": override_progress(update="500"),
    "a negative update": override_progress(update=-1),
    "no best": override_progress(best=[]),
    "a best update after the last": override_progress(best=[[1.0, 10**6]]),
    "a string as a sum": override_progress(unlogged={"masked": "1"}),
}


@pytest.mark.parametrize("corruption", WEIGHT_CORRUPTIONS)
def test_invalid_weights_are_rejected(model, corruption):
    rewrite_file(model / "model.safetensors", WEIGHT_CORRUPTIONS[corruption])
    with pytest.raises(SrcmtmError, match=r"model\.safetensors"):
        Translator.load(model)


@pytest.mark.parametrize("corruption", LEXICON_CORRUPTIONS)
def test_invalid_lexicon_is_rejected(model, corruption):
    rewrite_file(model / "lexicon.safetensors", LEXICON_CORRUPTIONS[corruption])
    with pytest.raises(SrcmtmError, match=r"lexicon\.safetensors is damaged"):
        Translator.load(model)


@pytest.mark.parametrize("name", ["model.safetensors", "lexicon.safetensors"])
def test_file_with_zeroed_second_half_is_rejected(model, name):
    content = (model / name).read_bytes()
    (model / name).write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    with pytest.raises(SrcmtmError, match=f"{name} is damaged"):
        Translator.load(model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("trained_length", value) for value in (0, -1, "39", 39.5, True, None, 10**6)),
        *(("format_version", value) for value in (0, "1", None)),
        ("longest_target", 0),
        ("longest_target", 49),
        ("decoding", "sampling"),
        ("reviews", "false"),
        ("target_language", 7),
        ("length_bonus", float("nan")),
        ("blank_penalty", "1"),
        ("slot_ratio", -1),
        ("model", {}),
        ("colour", "red"),
    ],
)
def test_invalid_config_value_is_rejected(model, name, value):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {name: value}))
    with pytest.raises(SrcmtmError, match=rf"config\.json is damaged.*{name.replace('_', '.')}"):
        Translator.load(model)


def assert_not_resumed(name):
    before = read_files("run/model"), read_files("run/checkpoints")
    with pytest.raises(SrcmtmError, match=f"{name} is damaged"):
        train(load_settings(config="config.toml", overrides={"training.max_updates": 510}), "run")
    assert (read_files("run/model"), read_files("run/checkpoints")) == before


@pytest.mark.parametrize("corruption", CHECKPOINT_CORRUPTIONS)
def test_invalid_checkpoint_is_not_resumed(stored, corruption):
    rewrite_file(stored / "run/checkpoints/last.safetensors", CHECKPOINT_CORRUPTIONS[corruption])
    assert_not_resumed("last.safetensors")


def test_invalid_snapshot_is_not_resumed(stored):
    rewrite_file(
        stored / "run/checkpoints/weights-500.safetensors", WEIGHT_CORRUPTIONS["NaN in a vector"]
    )
    assert_not_resumed("weights-500.safetensors")


@pytest.mark.parametrize("identity", [{}, [], None, {"training text": 1}])
def test_invalid_run_record_is_not_resumed(stored, identity):
    path = stored / "run/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"identity": identity}))
    assert_not_resumed("run.json")


TENSORS = st.dictionaries(
    st.text("abé/.", min_size=1),
    st.sampled_from(["u1", "i4", "i8", "f4", "f8"]).flatmap(
        lambda dtype: arrays(
            dtype, array_shapes(min_dims=0, min_side=0, max_side=3), elements=st.integers(0, 99)
        )
    ),
    max_size=4,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(TENSORS, st.data())
def test_arrays_round_trip_and_bit_flips_are_detected(tmp_path_factory, tensors, data):
    path = tmp_path_factory.getbasetemp() / "note.safetensors"
    tensors = {name: tensor.T for name, tensor in tensors.items()}  # These are not contiguous.

    def assert_round_trip():
        with NOTE_FORMAT.open(path) as file:
            title = file.header["title"]
        assert (title, file.arrays.keys()) == ("é", tensors.keys())
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(file.arrays[name], tensor, strict=True)

    NOTE_FORMAT.write(path, tensors, title="é")
    assert_round_trip()
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    try:
        assert_round_trip()  # Some bits mean nothing, such as the letter case of an escape.
    except SrcmtmError as error:
        assert "note.safetensors" in str(error)


def test_file_of_another_kind_is_rejected(tmp_path):
    FileFormat("letter", 2).write(tmp_path / "file", {})
    with pytest.raises(SrcmtmError, match="it is a letter"), NOTE_FORMAT.open(tmp_path / "file"):
        pass


def test_serialization_does_not_import_torch():
    program = "import sys, srcmtm.common.serialization; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, check=True)
