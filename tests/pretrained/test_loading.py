"""Opening a transformers directory: the cache, the weight formats, and the errors."""

import json
import pickle
import shutil
import sys

import pytest
import torch

from srcmtm import SrcmtmError, Translator, export
from tests.support.pretrained import LANGUAGES, LINES
from tests.support.runs import run_cli

WITHOUT_TORCH = (
    "import sys; sys.modules['torch'] = sys.modules['transformers'] = None; "
    "from srcmtm.cli.app import main; main()"
)


@pytest.fixture
def directory(get_original, tmp_path):
    return shutil.copytree(get_original("opus-mt").directory, tmp_path / "model")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SRCMTM_CACHE", str(path := tmp_path / "cache"))
    return path


def translate(model, **options):
    return Translator.load(model, device="cpu", **options).translate(LINES, beam=1)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", ["nllb", "t5"])
def test_cached_and_exported_models_run_without_torch(family, get_original, tmp_path):
    directory = get_original(family).directory
    expected = translate(directory, **LANGUAGES)
    exported = export(directory, tmp_path / "exported", **LANGUAGES)
    command, text = [sys.executable, "-c", WITHOUT_TORCH], "\n".join(LINES).encode()
    for flags in ([directory, "--src-lang=en", "--tgt-lang=de"], [exported]):
        flags += "--device=cpu", "--beam=1"
        result = run_cli("translate", "--model", *flags, command=command, input=text)
        assert (result.stderr, result.stdout.decode().splitlines()) == (b"", expected)
    french = translate(directory, src_lang="en", tgt_lang="fr")
    assert translate(exported, tgt_lang="fr") == french != expected


def test_damaged_cache_entry_is_replaced(directory, cache):
    expected = translate(directory)
    (weights,) = cache.glob("*/model.safetensors")
    content = weights.read_bytes()
    weights.write_bytes(content[:-9])
    assert translate(directory) == expected
    assert (weights.read_bytes(), [*cache.iterdir()]) == (content, [weights.parent])


def test_changed_model_is_converted_again(directory, cache):
    before = translate(directory)
    update_json(directory / "config.json", activation_function="relu", scale_embedding=False)
    assert translate(directory) != before


def test_unwritable_cache_gives_a_warning(directory, cache, caplog):
    cache.write_text("a file")
    assert all(translate(directory))
    assert "so the next run converts again" in caplog.text


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorch_weights_load_and_a_stale_head_is_ignored(is_zip, directory, get_original):
    expected, path = translate(directory), directory / "model.safetensors"
    weights = get_original("opus-mt").model.state_dict()  # Its tied matrices share a storage.
    weights["lm_head.weight"] = torch.zeros_like(weights["model.shared.weight"])
    path.unlink()
    torch.save(weights, directory / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert translate(directory) == expected
    path = directory / "pytorch_model.bin"
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(SrcmtmError, match="cannot read"):
        translate(directory)


@pytest.mark.parametrize("is_zip", [True, False])
def test_repository_code_is_never_run(is_zip, directory, tmp_path):
    expected, marker = translate(directory), tmp_path / "ran"
    (directory / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoTokenizer": ["custom.Tokenizer", None]}
    for name in ("config.json", "tokenizer_config.json"):
        update_json(directory / name, auto_map=classes)
    assert translate(directory) == expected

    class CreatesMarker:
        def __reduce__(self):
            return open, (str(marker), "w")

    (directory / "model.safetensors").unlink()
    weights = {"model.shared.weight": CreatesMarker()}
    torch.save(weights, directory / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(SrcmtmError, match=r"cannot read .*(only load failed|is not a tensor)$"):
        translate(directory)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "llama"}, "it is of the type 'llama'"),
        ({"model_type": "t5", "feed_forward_proj": "gated-gelu"}, "its feed-forward is gated-gelu"),
        ({"model_type": "marian"}, "its config.json lacks 'encoder_ffn_dim'"),
    ],
)
def test_unsupported_architecture_is_named(config, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SrcmtmError, match=f"has an unsupported architecture: {cause}"):
        Translator.load(tmp_path)


@pytest.mark.parametrize("name", ["model.safetensors", "source.spm", "target.spm", "vocab.json"])
@pytest.mark.parametrize("is_missing", [False, True])
def test_incomplete_file_gives_one_line(name, is_missing, directory, cache):
    path = directory / name
    path.unlink() if is_missing else path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SrcmtmError, match=str(directory)) as error:
        translate(directory)
    assert "\n" not in str(error.value) and not cache.exists()


def test_weights_of_another_size_are_rejected(directory):
    update_json(directory / "config.json", encoder_ffn_dim=64, decoder_ffn_dim=64)
    with pytest.raises(SrcmtmError, match=r"up_projection does not fit config\.json"):
        translate(directory)


def test_pickled_translator_keeps_its_prompt(get_original):
    translator = Translator.load(get_original("m2m-100").directory, **LANGUAGES, device="cpu")
    assert pickle.loads(pickle.dumps(translator)).translate(LINES) == translator.translate(LINES)
