"""Pretrained models as teachers: in our engine, and as CTranslate2 directories."""

import copy
import hashlib
import shutil
import warnings

import pytest
import torch
from typer.testing import CliRunner

from srcmtm import SrcmtmError, Translator, build
from srcmtm.building.teachers import get_fingerprint, load_teacher
from srcmtm.cli.app import app
from srcmtm.model.folder import SavedModel
from srcmtm.pretrained.ctranslate import CTranslateTeacher
from srcmtm.text.lines import read_lines
from tests.support.pretrained import LINES
from tests.support.runs import MINIMAL_SETTINGS, run_cli


@pytest.fixture(scope="module")
def opus_directory(get_original):
    return get_original("opus-mt").directory


def translate_prefixes(directory, languages=("en", "de")):
    """Only the starts are compared, since the two engines have different length limits."""
    lines = load_teacher(directory, languages, "cpu", "fp32").try_translate(LINES, beam=1)
    return [line[:12] for line in lines]


@pytest.mark.parametrize("family", ["opus-mt", "opus-mt-big", "m2m-100", "nllb", "t5"])
def test_ctranslate_directory_matches_our_engine(family, get_original, tmp_path, caplog):
    ctranslate2, original = pytest.importorskip("ctranslate2"), get_original(family)

    class Converter(ctranslate2.converters.TransformersConverter):
        def load_tokenizer(self, *_, **__):
            tokenizer = copy.copy(original.tokenizer)
            # Since transformers 5, M2M-100's vocabulary omits its language tokens.
            vocabulary = tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})
            tokenizer.get_vocab = lambda: vocabulary
            return tokenizer

    with warnings.catch_warnings(action="ignore"):
        Converter(str(original.directory)).convert(str(converted := tmp_path / "converted"))
    with pytest.raises(SrcmtmError, match="has no tokenizer"):
        translate_prefixes(converted)
    with pytest.raises(SrcmtmError, match="works only as a teacher"):
        Translator.load(converted)
    for pattern in ["tokenizer.json"] if family == "nllb" else ["*.spm", "*.model"]:
        for path in original.directory.glob(pattern):
            shutil.copy(path, converted)
    expected = translate_prefixes(original.directory)
    assert all(expected) and translate_prefixes(converted) == expected
    unusable_gpu = torch.device("cuda", 99)
    teacher = CTranslateTeacher("teacher", converted, ("en", "de"), unusable_gpu, "int8")
    assert teacher.device.type == "cpu" and "Using the CPU" in caplog.text
    assert all(teacher.try_translate(LINES, beam=1))
    with pytest.raises(SrcmtmError, match="takes only --beam"):
        load_teacher(converted, ("en", "de")).try_translate(LINES, iterations=3)
    if family != "opus-mt":
        with pytest.raises(SrcmtmError, match="give --tgt-lang"):
            translate_prefixes(converted, ("en", ""))


def test_fingerprint_hashes_the_languages_and_the_original_weights(opus_directory):
    """Stored builds and distillation records hold this value."""
    weights_hash = hashlib.sha256((opus_directory / "model.safetensors").read_bytes()).digest()
    expected = hashlib.sha256(b"en de" + weights_hash).hexdigest()
    assert get_fingerprint(load_teacher(opus_directory)) == expected


def test_distill_is_line_aligned_and_checks_languages(opus_directory, tmp_path):
    (tmp_path / "text.en").write_text("\n".join([LINES[0], "", "dog " * 700, LINES[1]]))

    def distill(out, *flags):
        arguments = [
            "distill",
            f"--model={opus_directory}",
            f"--src={tmp_path}/text.en",
            "--beam=1",
            *flags,
        ]
        CliRunner().invoke(app, [*arguments, f"--out={tmp_path / out}"], catch_exceptions=False)

    with pytest.raises(SrcmtmError, match="translates en to de, not en to fr"):
        distill("out.fr")
    with pytest.raises(SrcmtmError, match="reviews"):
        distill("out.de", "--reviews=3")
    assert [path.name for path in tmp_path.iterdir()] == ["text.en"]
    distill("out.de")
    assert list(map(bool, read_lines(tmp_path / "out.de"))) == [True, False, True, True]


def test_distill_prints_no_library_output(opus_directory, tmp_path):
    (source := tmp_path / "text.en").write_text(LINES[0])
    out = tmp_path / "text.de"
    result = run_cli("distill", f"--model={opus_directory}", f"--src={source}", f"--out={out}")
    messages = result.stderr.decode().splitlines()
    assert messages[-1] == f"1 lines are in {out}"
    assert all(line.startswith(f"converting {opus_directory} to int8") for line in messages[:-1])


def test_build_needs_only_mono_with_a_pretrained_teacher(opus_directory, corpus, tmp_path):
    mono = shutil.copy(corpus / "test.en", tmp_path / "text.txt")
    settings = MINIMAL_SETTINGS | {
        "model.max_length": 256,
        "training.max_updates": 2,
        "build.beam": 1,
    }
    outcome = build(tmp_path / "out", mono=mono, teacher=opus_directory, overrides=settings)
    metadata = SavedModel.load(outcome.model).metadata
    assert (metadata.source_language, metadata.target_language) == ("en", "de")
    assert not (tmp_path / "out" / "teacher").exists()
