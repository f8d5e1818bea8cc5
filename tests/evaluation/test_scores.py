import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.significance import PairedTest
from typer.testing import CliRunner

from srcmtm import SrcmtmError, Translator, load_settings
from srcmtm.cli.app import app
from srcmtm.evaluation.error_detection import compute_auc, inject_errors
from srcmtm.evaluation.flops import count_training_flops
from srcmtm.evaluation.scores import (
    compute_bleu,
    compute_p_value,
    compute_repetition_rate,
    create_bleu_scorer,
)
from srcmtm.model.folder import SavedModel
from srcmtm.text.lines import read_lines, read_parallel


def run_evaluate(*arguments):
    result = CliRunner().invoke(
        app, ["evaluate", "--json", *map(str, arguments)], catch_exceptions=False
    )
    return json.loads(result.stdout)


def test_model_and_hypothesis_scores_match_sacrebleu(trained, corpus, tmp_path):
    sources, references = read_parallel(corpus / "test.en", corpus / "test.de")
    output = Translator.load(trained, precision="fp32").translate(sources, iterations=1)
    (tmp_path / "hyp").write_bytes("\r\n".join(output).encode("utf-8-sig"))
    scores = run_evaluate("--hyp", tmp_path / "hyp", "--ref", corpus / "test.de")
    assert scores["BLEU"]["score"] == sacrebleu.corpus_bleu(output, [references]).score
    assert scores["chrF"]["score"] == sacrebleu.corpus_chrf(output, [references]).score
    assert "tok:13a" in scores["BLEU"]["signature"]
    files = "--src", corpus / "test.en", "--ref", corpus / "test.de"
    result = run_evaluate("--model", trained, *files, "--iterations", 1, "--precision=fp32")
    assert (result.pop("search"), result.pop("precision")) == ("MaskPredictSearch", "fp32")
    assert result.pop("options").items() >= {"iterations": 1, "length_beam": 5}.items()
    assert result == scores
    (tmp_path / "memory.tsv").write_text(f"{sources[0]}\t{references[0]}\n")
    result = run_evaluate("--model", trained, *files, "--memory", tmp_path / "memory.tsv")
    assert result["options"]["memory"] == [str(tmp_path / "memory.tsv")]


def test_several_hypotheses_get_sacrebleu_paired_test(corpus, tmp_path):
    references = read_lines(corpus / "test.de")
    baseline = [line.partition(" ")[2] for line in references]
    systems = [("a", baseline), ("b", references[:3] + baseline[3:]), ("c", baseline)]
    for name, lines in systems:
        (tmp_path / name).write_text("\n".join(lines))
    flags = [f"--hyp={tmp_path / name}" for name, _ in systems]
    results = run_evaluate(*flags, "--ref", corpus / "test.de")["systems"]
    test = PairedTest(systems[:2], {"BLEU": sacrebleu.BLEU()}, [references], test_type="bs")
    expected = test()[1]["BLEU"][1]
    assert [row["BLEU"]["p_value"] for row in results] == [None, expected.p_value, 1]
    assert results[1]["BLEU"]["score"] == expected.score
    assert results[1]["chrF"]["p_value"] < 1


@pytest.mark.parametrize("text", ["ein Hu@@ nd läu@@ ft weg", "▁ein ▁Hu nd ▁läu ft ▁ weg"])
def test_subwords_are_merged_before_scoring(tmp_path, text):
    (tmp_path / "cut").write_text(text)
    (tmp_path / "merged").write_text("ein Hund läuft weg")
    for hyp, ref in (("cut", "merged"), ("merged", "cut")):
        bleu = run_evaluate("--hyp", tmp_path / hyp, "--ref", tmp_path / ref)["BLEU"]
        assert (bleu["score"], bleu["label"]) == (pytest.approx(100), "subwords merged")
    assert create_bleu_scorer([text], "de")(["ein Hund läuft weg"]).value == pytest.approx(100)


def test_compound_split_bleu_is_labelled(tmp_path):
    (tmp_path / "hyp").write_text("der US-Senat tagt heute nicht .")
    (tmp_path / "ref").write_text("der US-Kongress tagt heute nicht .")
    flags = "--hyp", tmp_path / "hyp", "--ref", tmp_path / "ref", "--compound-split"
    bleu = run_evaluate(*flags, "--tokenize=none")["BLEU"]
    hypothesis, reference = (
        "der US - Senat tagt heute nicht .",
        "der US - Kongress tagt heute nicht .",
    )
    assert (
        bleu["score"] == sacrebleu.corpus_bleu([hypothesis], [[reference]], tokenize="none").score
    )
    assert bleu["label"] == "tokenised, compound-split"
    with pytest.raises(SrcmtmError, match="needs --tokenize none"):
        run_evaluate(*flags)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_snapshot_is_decoded_with_its_weights(version, tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "stored" / version / "run", tmp_path / "run")
    path, saved = run / "checkpoints" / "weights-500.safetensors", SavedModel.load(run)
    expected = Translator.load(run).translate(["The dog sees a cat."])
    replace(saved, weights={k: 2 * v for k, v in saved.weights.items()}).save(run / "model")
    translator = Translator.load(path)
    assert translator.saved.fingerprint == saved.fingerprint
    assert translator.translate(["The dog sees a cat."]) == expected
    with pytest.raises(SrcmtmError, match="weights-7"):
        Translator.load(path.with_name("weights-7.safetensors"))


def test_japanese_gets_its_tokenizer(tmp_path):
    (tmp_path / "hyp").write_text("私は毎朝コーヒーを飲みます。\n")
    (tmp_path / "ref.ja").write_text("私は毎朝お茶を飲みます。\n")
    files = "--hyp", tmp_path / "hyp", "--ref", tmp_path / "ref.ja"
    assert run_evaluate(*files)["BLEU"]["score"] > 40
    assert run_evaluate(*files, "--tokenize", "13a")["BLEU"]["score"] == 0


def test_invalid_arguments_are_rejected(corpus, tmp_path):
    (tmp_path / "empty").touch()
    requests = {
        "either --model and --src, or --hyp": ["--ref", corpus / "test.de"],
        "has 12 lines": ["--hyp", corpus / "dev.de", "--ref", corpus / "test.de"],
        "has no text": ["--hyp", tmp_path / "empty", "--ref", tmp_path / "empty"],
        "tokenize must be": [
            "--hyp",
            corpus / "dev.de",
            "--ref",
            corpus / "dev.de",
            "--tokenize=x",
        ],
    }
    for message, arguments in requests.items():
        with pytest.raises(SrcmtmError, match=message):
            run_evaluate(*arguments)


def test_blank_reference_is_rejected_unless_its_hypothesis_is_blank(tmp_path):
    files = "--hyp", tmp_path / "hyp", "--ref", tmp_path / "ref"
    (tmp_path / "ref").write_text("a dog runs in the park\n \n")
    (tmp_path / "hyp").write_text("a dog runs in the park\n\n")
    assert run_evaluate(*files)["BLEU"]["score"] == pytest.approx(100)
    (tmp_path / "hyp").write_text("a dog runs in the park\ntwo cats\n")
    with pytest.raises(SrcmtmError, match="ref, line 2: the reference is blank"):
        run_evaluate(*files)


def test_repetitions_are_counted_within_lines():
    assert (
        compute_repetition_rate(["Ein ein Hund Hund.", "Hund bellt", "", "ja... nein"]).value == 25
    )


def test_p_value_is_small_only_for_a_real_difference(corpus):
    references = read_lines(corpus / "test.de")
    worse = [line.partition(" ")[2] for line in references]
    assert compute_p_value(worse, references, references) < 0.01
    assert compute_p_value(worse, [references[0], *worse[1:]], references) > 0.05
    assert compute_p_value(worse, worse, references) == 1


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.integers(0, 5), min_size=1))
def test_auc_is_the_fraction_of_correctly_ordered_pairs(wrong, correct):
    expected = np.mean([(a < b) + (a == b) / 2 for a in wrong for b in correct])
    flags = np.arange(len(wrong + correct)) < len(wrong)
    assert compute_auc(np.array(wrong + correct), flags) == pytest.approx(expected)


def test_injected_errors_match_their_labels():
    words = list("abcdefg")
    for case in inject_errors(["source"] * 30, [" ".join(words)] * 30):
        if case.kind == "repeated":
            assert [
                w for w, wrong in zip(case.words, case.is_error, strict=True) if not wrong
            ] == words
        else:
            assert [a != b for a, b in zip(case.words, words, strict=True)] == case.is_error
        assert sum(case.is_error) == 1 + (case.kind == "swapped")


@pytest.mark.parametrize(("preset", "millions"), [("small", 56), ("base", 448)])
def test_flops_per_token_match_the_analytic_values(preset, millions):
    config = load_settings(preset).model
    flops = sum(count_training_flops(config, config.vocabulary, 1, 1, 0.5))
    assert flops / 1e6 == pytest.approx(millions, rel=0.01)


@pytest.mark.parametrize("name", ["ref.txt", "ref.zh.tok", "ref.zh-cn", "ref.yue", "ref.en", "ref"])
def test_chinese_tokenizer_is_chosen_for_any_file_name(tmp_path, name):
    output, reference = "我每天早上都喝一杯咖啡。", "我每天早上都喝一杯茶。"
    (tmp_path / "hyp").write_text(output)
    (tmp_path / name).write_text(reference)
    expected = sacrebleu.corpus_bleu([output], [[reference]], tokenize="zh").score
    files = "--hyp", tmp_path / "hyp", "--ref", tmp_path / name
    assert (
        run_evaluate(*files)["BLEU"]["score"]
        == compute_bleu([output], [reference]).value
        == expected
        > 50
    )
    with pytest.raises(SrcmtmError, match="--tgt-lang must be a language code"):
        run_evaluate(*files, "--tgt-lang", "cn")


def test_all_references_are_used(tmp_path):
    texts = {
        "hyp": ["a dog runs in the park", "two cats"],
        "first": ["a dog runs in a garden", "two cats sleep on a red couch"],
        "second": ["one dog is in the park", ""],
        "short": ["a dog"],
    }
    for name, lines in texts.items():
        (tmp_path / name).write_text("\n".join([*lines, ""]))
    flags = "--hyp", tmp_path / "hyp", "--ref", tmp_path / "first", "--ref"
    scores = run_evaluate(*flags, tmp_path / "second")
    references = [texts["first"], [texts["second"][0], None]]
    assert scores["BLEU"]["score"] == sacrebleu.corpus_bleu(texts["hyp"], references).score
    assert scores["chrF"]["score"] == sacrebleu.corpus_chrf(texts["hyp"], references).score
    with pytest.raises(SrcmtmError, match="short has 1"):
        run_evaluate(*flags, tmp_path / "short")
