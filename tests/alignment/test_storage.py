"""Alignment models that are corrupted, or well-formed but invalid."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from srcmtm import Aligner, SrcmtmError
from srcmtm.alignment.storage import FORMAT

STORED = Path(__file__).parents[1] / "stored"


def read_file(path):
    with safetensors.safe_open(path, "np") as file:
        return safetensors.numpy.load_file(path), json.loads(file.metadata()[FORMAT.key])


def assert_rejected(directory, arrays, header, message=""):
    path = directory / "invalid.align"
    safetensors.numpy.save_file(arrays, path, {FORMAT.key: json.dumps(header)})
    with pytest.raises(SrcmtmError, match=rf"invalid\.align .*{message}"):
        Aligner.load(path)


def test_any_modification_fails_the_checksum(tmp_path):
    Aligner.train(["a b", "a c"], ["x y", "x z"]).save(tmp_path / "model")
    arrays, header = read_file(tmp_path / "model")
    assert_rejected(tmp_path, arrays, header | {"symmetrize": "union"}, "checksum")
    assert_rejected(tmp_path, arrays, header | {"format_version": 9}, "format version 9")
    for name, array in arrays.items():
        corrupted = array.copy()
        corrupted.view(np.uint8).flat[0] ^= 1
        assert_rejected(tmp_path, arrays | {name: corrupted}, header, "checksum")


def test_truncated_file_is_rejected(tmp_path):
    (tmp_path / "model").write_bytes((STORED / "v1/joint.safetensors").read_bytes()[:-9])
    with pytest.raises(SrcmtmError, match="model is truncated"):
        Aligner.load(tmp_path / "model")


@pytest.mark.parametrize("method", ["joint", "ibm3"])
def test_corrupted_format_1_array_is_rejected(tmp_path, method):
    arrays, header = read_file(STORED / f"v1/{method}.safetensors")
    for name, array in arrays.items():
        assert_rejected(tmp_path, {k: v for k, v in arrays.items() if k != name}, header)
        assert_rejected(tmp_path, arrays | {name: array[: len(array) // 2]}, header)
        assert_rejected(tmp_path, arrays | {name: array.astype(np.int64)}, header)
        invalid_values = {"f": [np.nan, -1, 1e30], "i": [-1, 10**6], "u": [255]}[array.dtype.kind]
        # NULL may really have emitted nothing.
        for value in invalid_values if name.endswith("from_null") else [*invalid_values, 0]:
            corrupted = array.copy()
            corrupted[len(array) // 2 :] = value
            assert_rejected(tmp_path, arrays | {name: corrupted}, header)


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        ("file", "stages", []),
        ("file", "stages", [{"model": "hmm", "iterations": 1}]),
        ("file", "symmetrize", "sideways"),
        ("file", "priors", None),
        ("stage", "model", "ibm9"),
        ("stage", "model", "ibm4"),
        ("stage", "coupling", "none"),
        ("stage", "null_probability", 1.5),
        ("stage", "null_probability", "0.2"),
        ("stage", "longest_phrase", 10**9),
        ("stage", "agreement_steps", 10**12),
        ("priors", "classes", 10**12),
        ("priors", "stems", [0, 3]),
        ("priors", "stems", [5]),
        ("priors", "backoff", [50, 50, float("nan")]),
        ("priors", "spelling", "much"),
    ],
)
def test_invalid_format_1_header_is_rejected(tmp_path, section, name, value):
    arrays, header = read_file(STORED / "v1/joint.safetensors")
    {"file": header, "stage": header["stages"][-1], "priors": header["priors"]}[section][name] = (
        value
    )
    assert_rejected(tmp_path, arrays, header)


def test_format_1_model_round_trips_through_format_2(tmp_path):
    aligner = Aligner.load(STORED / "v1/joint.safetensors")
    aligner.save(tmp_path / "model")
    assert (
        list(Aligner.load(tmp_path / "model").lexical_table())
        == list(aligner.lexical_table())
        != []
    )


def test_format_2_model_gives_its_recorded_output():
    aligner = Aligner.load(Path(__file__).with_name("format-2.align"))
    assert aligner.align(["the street"], ["die Straße"])[0].links == [(0, 0), (1, 1)]
    assert next(row for row in aligner.lexical_table() if row[1] == "street")[0] == "Straße"
