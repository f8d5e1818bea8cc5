"""Markup, review, n-best lists and fine-tuning, with pretrained models."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from typer.testing import CliRunner

from srcmtm import SrcmtmError, Translator, load_settings, train
from srcmtm.cli.app import app
from srcmtm.runtime.cross_attention import compute_cross_attention
from srcmtm.search.beam_search import BeamSearch
from srcmtm.text.lines import read_parallel
from tests.support.pretrained import LANGUAGES, LINES


def load(model):
    return Translator.load(model, **LANGUAGES, device="cpu", precision="fp32")


@pytest.mark.parametrize("family", ["opus-mt", "nllb", "t5"])
def test_cross_attention_matches_transformers(family, get_original):
    original = get_original(family)
    runtime = load(original.directory).runtime
    source, target = runtime.tokenizer.encode(LINES)
    prefix, start_ids = (
        runtime.tokenizer.source_prefix,
        [original.model.config.decoder_start_token_id],
    )
    source_ids = torch.tensor([prefix + source + runtime.tokenizer.source_suffix])
    target_ids = torch.tensor([[*start_ids, *original.target_prefix, *target]])
    model = type(original.model).from_pretrained(original.directory, attn_implementation="eager")
    with torch.no_grad():
        output = model(source_ids, decoder_input_ids=target_ids, output_attentions=True)
    expected = output.cross_attentions[0][0].mean(0)[-len(target) :, len(prefix) : -1].T
    np.testing.assert_allclose(
        compute_cross_attention(runtime, source, target), expected, atol=1e-4
    )


@pytest.mark.parametrize("family", ["opus-mt-separate", "nllb", "t5"])
def test_markup_and_unknown_text_are_copied(family, get_original):
    translator = load(get_original(family).directory)
    (output,) = translator.translate(["The <b>dog</b> sees %s and Núñez."], glossary={"sees": "X"})
    assert all(output.count(text) == 1 for text in ("<b>", "</b>", "%s", "Núñez"))
    for protect in (True, False):
        (output,) = translator.translate(["The dog sees привет мир today."], protect=protect)
        assert "привет мир" in output and "today" not in output


def test_opus_mt_reads_curly_quotes_as_straight_ones(get_original):
    tokenizer = load(get_original("opus-mt").directory).tokenizer
    assert tokenizer.encode_line("The dog。") == tokenizer.encode_line("The dog.")
    assert tokenizer.encode_line("“dog”") == tokenizer.encode_line('"dog"')


@pytest.mark.parametrize("family", ["opus-mt-separate", "m2m-100"])
def test_review_gives_the_token_probabilities_of_transformers(family, get_original):
    original, target = get_original(family), "Der Hund"
    translator = load(original.directory)
    tokenizer, (review,) = translator.tokenizer, translator.review(LINES[:1], [target])
    first, second = tokenizer.encode_targets(target.split())
    inputs = [
        original.model.config.decoder_start_token_id,
        *original.target_prefix,
        *first,
        *second,
    ]
    source = original.tokenizer(LINES[0], return_tensors="pt").input_ids
    with torch.no_grad():
        logits = original.model(source, decoder_input_ids=torch.tensor([inputs[:-1]])).logits[0]
    banned = {*tokenizer.get_banned_ids()} & {*range(logits.shape[1])} - {tokenizer.boundary_id}
    logits[:, [*banned]] = -torch.inf
    probabilities = logits.softmax(1)[range(len(logits)), inputs[1:]][len(original.target_prefix) :]
    expected = [word.min().item() for word in probabilities.split([len(first), len(second)])]
    assert [word.keep for word in review.words] == pytest.approx(expected, rel=1e-2)


def make_settings(model, corpus, **changes):
    files = {
        "src": "train.en",
        "tgt": "train.de",
        "dev_src": "dev.en",
        "dev_tgt": "dev.de",
    }
    overrides = {f"data.{name}": str(corpus / file) for name, file in files.items()}
    overrides |= {"training.init_model": str(model), "objective.name": "autoregressive"}
    overrides |= {"training.max_updates": 12, "training.batch_tokens": 400, "optimizer.warmup": 2}
    overrides["optimizer.learning_rate"] = 1.5e-3
    return load_settings(overrides=overrides | changes)


@pytest.mark.parametrize("family", ["opus-mt-separate", "nllb", "t5"])
def test_fine_tuning_raises_the_probability_of_the_references(
    family, get_original, corpus, tmp_path
):
    directory = get_original(family).directory
    train(make_settings(directory, corpus), tmp_path)
    initial, tuned = load(directory), Translator.load(tmp_path, device="cpu")
    assert tuned.tokenizer.vocabulary.pieces == initial.tokenizer.vocabulary.pieces
    assert tuned.tokenizer.source_prefix == initial.tokenizer.source_prefix
    assert tuned.tokenizer.target_prefix == initial.tokenizer.target_prefix
    pairs = read_parallel(corpus / "test.en", corpus / "test.de")
    before, after = (
        np.mean([np.log(word.keep + 1e-300) for row in model.review(*pairs) for word in row.words])
        for model in (initial, tuned)
    )
    assert after > before + 0.1


def test_other_objectives_are_rejected(get_original, corpus, tmp_path):
    settings = make_settings(
        get_original("t5").directory, corpus, **{"objective.name": "draft-review"}
    )
    with pytest.raises(SrcmtmError, match="--objective autoregressive"):
        train(settings, tmp_path)


def test_t5_small_translates_markup_and_terms():
    """`hf download google-t5/t5-small config.json spiece.model model.safetensors` fetches it."""
    weights = try_to_load_from_cache("google-t5/t5-small", "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip("google-t5/t5-small is not in the Hugging Face cache")
    translator = load(Path(weights).parent)
    expected = {
        "The house is wonderful. Two men play football.": (
            "Das Haus ist wunderbar. Zwei Männer spielen Fußball."
        ),
        "Click <b>Save</b> now.": "Klicken Sie jetzt auf <b>Speichern</b>.",
        "Mr. Núñez sits on the couch.": "Herr Núñez sitzt auf der Liege.",
    }
    assert translator.translate(expected, glossary={"couch": "Liege"}) == [*expected.values()]
    (result,) = translator.translate_detailed(["A dog runs."], nbest=3)
    assert (result.text, len(result.hypotheses)) == ("Ein Hund läuft.", 3)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["opus-mt", "nllb", "t5"])
def test_gpu_graphs_match_cpu(family, get_original):
    directory, outputs = get_original(family).directory, []
    for device in ("cpu", "cuda"):
        runtime = Translator.load(directory, **LANGUAGES, device=device, precision="fp32").runtime
        source = runtime.tokenizer.encode_line("dog")
        best = next(iter(BeamSearch(2).search(runtime, [source])[0]))
        outputs.append((best, compute_cross_attention(runtime, source, best.tokens)))
    (expected, expected_attention), (actual, attention) = outputs
    assert runtime.graphs
    assert (actual.tokens, actual.score) == (
        expected.tokens,
        pytest.approx(expected.score, abs=1e-3),
    )
    np.testing.assert_allclose(attention, expected_attention, atol=1e-3)


def test_subcommands_take_the_languages(get_original, tmp_path):
    (source := tmp_path / "text.src").write_text(LINES[0])
    (target := tmp_path / "text.ref").write_text("Der Hund sieht eine Katze.")
    (page := tmp_path / "page.html").write_text("<p>The <b>dog</b> sees a cat.</p>")
    model = f"--model={get_original('m2m-100').directory}", "--device=cpu"
    for arguments, expected in [
        (["translate", str(page)], "</b>"),
        (["review", f"--src={source}", f"--tgt={target}"], '"word": "Katze."'),
        (["evaluate", f"--src={source}", f"--ref={target}"], "BLEU"),
        (["report", f"--src={source}", f"--ref={target}", f"--out={tmp_path}/out"], "report.html"),
    ]:
        invoke = partial(CliRunner().invoke, app, catch_exceptions=False)
        assert expected in invoke([*arguments, *model, "--src-lang=en", "--tgt-lang=de"]).stdout
        with pytest.raises(SrcmtmError, match="give --src-lang"):
            invoke([*arguments, *model])
