"""An exported model matches int8 inference without torch, and is stored safely."""

import json
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from typer.testing import CliRunner

from srcmtm import PaperMaskPredict, Request, SrcmtmError, Translator, export, train
from srcmtm.cli.app import app
from srcmtm.common.serialization import FileFormat, to_stored_key
from srcmtm.model.folder import MODEL_FILES, SavedModel
from srcmtm.model.lexicon import Lexicon
from srcmtm.model.module import get_weight_shapes
from srcmtm.model.torch_transformer import TorchTransformer
from srcmtm.model.transformer import AddNorm, Transformer
from srcmtm.text.lines import encode_lines, read_lines
from srcmtm_kernels.int8 import Int8Matrix
from tests.support.models import make_random_model
from tests.support.runs import make_settings, read_files, run_cli

STORED = Path(__file__).parents[1] / "stored"
SMALL, EXPORTED = STORED / "v2" / "run", STORED / "exported-v2" / "model"
OPTIONS = {
    "trained": [
        {},
        {"search": "thorough"},
        {"iterations": 3, "length_beam": 2, "shortlist": True},
        {"threshold": 0.5, "review_weight": 0},
    ],
    "teacher": [{}, {"search": "greedy"}, {"beam": 2, "shortlist": True}],
    "drafter": [{}, {"reviews": 0, "blank_penalty": 2.0}, {"shortlist": False}, {"beam": 2}],
}
NO_TORCH = "import sys; sys.modules['torch'] = None; "  # Any import of it then fails.
WITHOUT_TORCH = [sys.executable, "-c", NO_TORCH + "import srcmtm.__main__"]
TRANSLATION_SCRIPT = """
import pickle
from srcmtm import Translator, translate_document
def collect_results(translator, lines, all_options):
    results = [translator.translate_detailed(lines, nbest=2, history=True, **options)
               for options in all_options]
    results += [repr(translator.try_translate(lines, **options)) for options in all_options]
    plain = [line for line in lines if isinstance(line, str)]
    results.append(translator.translate(plain, glossary={plain[0].split()[1]: "Wort"}))
    results.append(translate_document(translator, "# " + plain[0], "markdown"))
    return [*results, translator.has_reviewer and translator.review(plain, plain)]
if __name__ == "__main__":
    directory, *arguments = pickle.load(sys.stdin.buffer)
    translator = pickle.loads(pickle.dumps(Translator.load(directory)))
    pickle.dump(collect_results(translator, *arguments), sys.stdout.buffer)
"""


@pytest.fixture
def lines(corpus):
    return read_lines(corpus / "test.en")[:12]


@pytest.fixture(scope="module")
def exported(drafter, tmp_path_factory):
    return export(drafter, tmp_path_factory.mktemp("exported") / "model")


@pytest.mark.parametrize("kind", OPTIONS)
def test_export_without_torch_matches_int8(request, kind, lines, tmp_path):
    run, (first, *rest) = request.getfixturevalue(kind), lines[0].split()
    lines += [
        f"<b>{first}</b> {' '.join(rest)} {{0}}",
        Request(lines[1], terms=["Wort"]),
        Request(lines[2], partial=["Wort", None]),
    ]
    payload = pickle.dumps((export(run, tmp_path / "int8"), lines, OPTIONS[kind]))
    command = [sys.executable, "-c", NO_TORCH + TRANSLATION_SCRIPT]
    process = subprocess.run(command, input=payload, capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    exec(TRANSLATION_SCRIPT, names := {"__name__": "here"})
    original = Translator.load(run, device="cpu", precision="int8")
    expected = names["collect_results"](original, lines, OPTIONS[kind])
    assert pickle.loads(process.stdout) == expected
    assert not any(result.error for result in expected[0][:-2])


def test_cli_translates_export_without_torch(drafter, lines, tmp_path):
    assert run_cli("export", "--model", drafter, "--out", tmp_path / "int8").returncode == 0
    flags = "translate", "--threads=2", "--model"
    process = run_cli(*flags, tmp_path / "int8", command=WITHOUT_TORCH, input=encode_lines(lines))
    expected = Translator.load(drafter, device="cpu", precision="int8").translate(lines)
    assert (process.stdout, process.stderr) == (encode_lines(expected), b"")


@pytest.mark.parametrize("subcommand", [["translate", "--model", SMALL], ["demo"]])
def test_subcommand_reports_missing_torch_in_one_line(subcommand, tmp_path):
    process = run_cli(*subcommand, command=WITHOUT_TORCH, input=b"A dog.\n", cwd=tmp_path)
    (line,) = process.stderr.decode().splitlines()
    assert process.returncode == 1 and "needs the package torch" in line


def test_export_is_about_quarter_size(drafter, exported):
    """A larger model comes closer, since scales, vectors and the tokenizer then count less."""
    old, new = (sum(map(len, read_files(path).values())) for path in (drafter / "model", exported))
    assert new < 0.28 * old


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_other_precisions_use_same_weights(exported, lines, precision, tmp_path):
    SavedModel.load(exported).save(tmp_path / "float")
    assert not SavedModel.load(tmp_path / "float").is_exported
    actual, plain = (
        Translator.load(path, device="cpu", precision=precision)
        for path in (exported, tmp_path / "float")
    )
    assert actual.precision == precision and actual.translate(lines) == plain.translate(lines)


@pytest.mark.gpu
def test_export_runs_on_gpu(exported, lines):
    on_gpu, on_cpu = (
        Translator.load(exported, device=d, precision="fp32") for d in ("cuda", "auto")
    )
    assert (on_gpu.device.type, on_cpu.device.type) == ("cuda", "cpu")
    assert on_gpu.translate(lines[:3]) == on_cpu.translate(lines[:3], shortlist=False)


def test_export_supports_pytorch_search():
    translator, lines = Translator.load(EXPORTED, precision="fp32"), ["A dog runs."]
    plain = translator.translate(lines, iterations=2, length_beam=2, review_weight=0)
    assert translator.translate(lines, search=PaperMaskPredict(2, 2)) == plain


def test_stored_export_gives_expected_translations():
    """In fp32, since CPUs round an int8 product's inputs in different ways."""
    expected = read_lines(EXPORTED.parent / "expected.de")
    lines = read_lines(STORED / "v2" / "train.en")[: len(expected)]
    options = {"iterations": 4, "length_beam": 3, "review_weight": 0, "shortlist": True}
    assert Translator.load(EXPORTED, precision="fp32").translate(lines, **options) == expected
    original = Translator.load(SMALL, device="cpu", precision="int8")
    assert Translator.load(EXPORTED).translate(lines) == original.translate(lines)


def test_declared_shapes_match_state_dict():
    model = make_random_model()
    shapes = {to_stored_key(name): weight.shape for name, weight in model.state_dict().items()}
    assert get_weight_shapes(Transformer(model.config, len(model.token_embedding))) == shapes


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, branch, stream: branch * 2, "tracer lacks"),
        (lambda self, branch, stream: torch.tanh(branch), "tanh"),
        (lambda self, branch, stream: branch + torch.ones(32), "without torch.*ones"),
        (lambda self, branch, stream: branch + self.norm_bias.float(), "without torch.*float"),
        (lambda self, branch, stream: torch.nn.LayerNorm(8), "without torch"),
    ],
)
def test_model_code_that_needs_torch_is_rejected(monkeypatch, tmp_path, forward, cause):
    monkeypatch.setattr(AddNorm, "forward", forward)
    with pytest.raises(SrcmtmError, match=cause):
        export(SMALL, tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_sizes_unsupported_by_int8_are_rejected(tmp_path):
    saved = SavedModel.load(SMALL)
    config = replace(saved.config, heads=2)
    assert TorchTransformer(config, saved.tokenizer.size).load_state_dict(saved.get_state_dict())
    replace(saved, config=config).save(tmp_path / "odd")
    with pytest.raises(SrcmtmError, match="multiples of 16"):
        export(tmp_path / "odd", tmp_path / "out")


def test_export_fills_empty_directory_and_replaces_earlier_export(tmp_path, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    monkeypatch.chdir(out)
    export(STORED / "v1" / "model-with-lexicon", ".")
    assert {path.name for path in Path().iterdir()} == set(MODEL_FILES)
    monkeypatch.chdir(tmp_path)
    (out / "README.md").write_text("user content")
    export(STORED / "v1" / "run", out)
    assert (out / "README.md").read_text() == "user content"
    assert SavedModel.load(out).lexicon is None


@pytest.mark.parametrize("interrupted_name", MODEL_FILES)
def test_export_succeeds_after_a_kill(tmp_path, monkeypatch, interrupted_name):
    def exit_before_rename(partial, path, rename=Path.replace):
        return os._exit(9) if path.name == interrupted_name else rename(partial, path)

    def export_until_killed():
        monkeypatch.setattr(Path, "replace", exit_before_rename)
        export(STORED / "v1" / "model-with-lexicon", tmp_path)

    process = multiprocessing.get_context("fork").Process(target=export_until_killed)
    process.start()
    process.join()
    inode = tmp_path.stat().st_ino
    export(STORED / "v1" / "model-with-lexicon", tmp_path)
    assert (process.exitcode, tmp_path.stat().st_ino) == (9, inode)
    assert {path.name for path in tmp_path.iterdir()} == set(MODEL_FILES)
    assert SavedModel.load(tmp_path).is_exported


def test_export_is_idempotent(tmp_path):
    first = export(SMALL, tmp_path / "first")
    second = export(first, tmp_path / "second")
    assert all((first / name).read_bytes() == (second / name).read_bytes() for name in MODEL_FILES)


@pytest.mark.parametrize("out", ["run", "run/model", "notes", "notes/text", "edited", "link"])
def test_export_replaces_no_other_path(tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SMALL, "run")
    Path("link").symlink_to("run/model")
    Path("notes").mkdir()
    Path("notes/text").write_text("user content")
    config = shutil.copytree(EXPORTED, Path("edited")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"length_bonus": 1.0}))
    before = read_files(".")
    with pytest.raises(SrcmtmError, match="choose another name"):
        export("run", out)
    assert read_files(".") == before


def transform_array(name, function):
    return lambda stored: stored.update({name: function(stored[name])})


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("model", transform_array("words", lambda array: array[:-1])),
        ("model", transform_array("words", np.float32)),
        ("model", transform_array("words.scales", lambda array: array[:-1])),
        ("model", transform_array("words.scales", lambda array: array + 1e30)),
        ("model", lambda stored: stored.pop("review_head")),
        ("model", lambda stored: stored.update(extra=stored["words"])),
        ("lexicon", transform_array("translations", lambda array: array + 1000)),
        ("lexicon", transform_array("counts", lambda array: array + 1)),
        ("lexicon", transform_array("counts", lambda array: np.append(array.sum(), array[1:] * 0))),
        ("lexicon", transform_array("levels", np.float32)),
    ],
)
def test_invalid_file_with_valid_checksum_is_rejected_by_name(tmp_path, kind, damage):
    path = shutil.copytree(EXPORTED, tmp_path / "copy") / f"{kind}.safetensors"
    with FileFormat(kind, 2).open(path) as (stored, header):
        del header["checksum"]
    damage(stored)
    FileFormat(kind, 2).write(path, stored, **header)
    with pytest.raises(SrcmtmError, match=f"{path.name} is damaged"):
        Translator.load(path.parent)


@pytest.mark.parametrize("name", ["model.safetensors", "lexicon.safetensors"])
def test_flipped_bit_is_detected(tmp_path, name):
    path = shutil.copytree(EXPORTED, tmp_path / "copy") / name
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(SrcmtmError, match=f"{name}.*checksum"):
        Translator.load(path.parent)


@given(arrays(np.float32, (3, 16), elements=st.floats(-1e3, 1e3, width=32)))
def test_matrix_quantization_is_accurate_and_idempotent(matrix):
    once = Int8Matrix.quantize(torch.from_numpy(matrix))
    assert (np.abs(np.asarray(once) - matrix) <= 0.5001 * once.scales[:, None]).all()
    assert np.array_equal(Int8Matrix.quantize(np.asarray(once)), once)


@given(st.integers(0, 2**32 - 1), st.sampled_from([64, 320]), st.integers(0, 5000))
def test_lexicon_quantization_is_accurate_and_idempotent(seed, size, pairs):
    generator = np.random.default_rng(seed)
    sources, targets = generator.integers(0, size, (2, pairs))
    counts = generator.exponential(size=pairs) ** 4
    lexicon = Lexicon.from_counts(sources, targets, counts, generator.random(size))
    rounded = lexicon.quantize()
    assert np.array_equal(rounded.translations, lexicon.translations)
    np.testing.assert_allclose(rounded.probabilities, lexicon.probabilities, 0.022, 2e-5)
    assert all(np.array_equal(*pair) for pair in zip(rounded.quantize(), rounded, strict=True))


def test_evaluate_distill_and_train_accept_export(exported, corpus, tmp_path):
    text = f"--model={exported}", f"--src={corpus / 'dev.en'}"
    start = {"training.init_model": exported, "training.max_updates": 1}
    for arguments in (
        ["evaluate", *text, f"--ref={corpus / 'dev.de'}"],
        ["distill", *text, f"--out={tmp_path / 'distilled.de'}"],
    ):
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    sizes = {
        f"model.{name}": value for name, value in asdict(SavedModel.load(exported).config).items()
    }
    tuned = train(make_settings(corpus, start | sizes), tmp_path / "run").model
    assert not SavedModel.load(tuned).is_exported
