import subprocess
import sys
from pathlib import Path

import pytest
import torch

from examples.correction_loss import CorrectingSearch
from examples.custom_remasking import MaskNeighbours
from srcmtm import PaperMaskPredict, Request, Search, SrcmtmError, TokenHypothesis, Translator
from srcmtm.evaluation.scores import compute_bleu
from srcmtm.search.mask_predict import MaskPredictSearch
from srcmtm.text.lines import read_parallel
from tests.support.runs import run_cli


def test_example_masks_uncertain_tokens_and_neighbours():
    log_probs = torch.tensor([0.9, 0.9, 0.8, 0.2, 0.7, 0.9]).log()
    assert MaskNeighbours(iterations=6).to_mask(log_probs, 1).tolist() == [3, 4, 2]
    assert MaskNeighbours(iterations=6).to_mask(log_probs, 5).tolist() == [3]


def test_example_script_translates(trained, corpus):
    example = Path(__file__).parents[2] / "examples" / "custom_remasking.py"
    sources, references = read_parallel(corpus / "dev.en", corpus / "dev.de")
    with (corpus / "dev.en").open() as lines:
        output = subprocess.check_output([sys.executable, example, trained], stdin=lines, text=True)
    baseline = Translator.load(trained).translate(sources, iterations=1)
    assert (
        compute_bleu(output.splitlines(), references).value
        > compute_bleu(baseline, references).value - 5
    )


class IdentitySearch(Search):
    def search(self, runtime, sources):
        return [[TokenHypothesis(tokens, [0.0] * len(tokens))] for tokens in sources]


def test_custom_search_needs_only_search_method(trained):
    translator = Translator.load(trained)
    assert translator.translate(["A dog. A cat."], search=IdentitySearch()) == ["A dog. A cat."]
    with pytest.raises(SrcmtmError, match="terms"):
        translator.translate([Request("A dog.", terms=["Hund"])], search=IdentitySearch())
    with pytest.raises(SrcmtmError, match="iterations does not apply"):
        translator.translate(["A dog."], search=IdentitySearch(), iterations=3)


def test_search_is_imported_by_name_and_gets_the_other_options(trained, corpus):
    translator, name = Translator.load(trained), "examples.custom_remasking:MaskNeighbours"
    sources, _ = read_parallel(corpus / "dev.en", corpus / "dev.de")
    expected = translator.translate(sources, search=MaskNeighbours(iterations=2, length_beam=1))
    arguments = "translate", f"--model={trained}", "--iterations=2", "--length-beam=1"
    result = run_cli(*arguments, f"--search={name}", corpus / "dev.en", text=True)
    assert result.stdout.splitlines() == expected, result.stderr
    with pytest.raises(SrcmtmError, match=r"cannot construct .*'beam'"):
        translator.translate(sources, search=name, beam=2)
    with pytest.raises(SrcmtmError, match=r"not a subclass of srcmtm\.Search"):
        translator.translate(sources, search="pathlib:Path")


def test_to_mask_can_take_the_reviewer_scores(trained, teacher):
    class Reviewing(PaperMaskPredict):
        def to_mask(self, log_probs, t, keep_log_probs):
            scores.append(keep_log_probs.exp().tolist())
            return keep_log_probs.argsort()[:0]

    scores, runtime, source = [], Translator.load(trained).runtime, [300, 301, 302]
    ((hypothesis,),) = Reviewing(length_beam=1).search(runtime, [source])
    (review,) = MaskPredictSearch.review(runtime, runtime.encode([source]), [hypothesis.tokens])
    assert scores == [pytest.approx(review.keep)]
    with pytest.raises(SrcmtmError, match="cannot review"):
        Translator.load(teacher).translate(["A dog."], search=Reviewing())


def test_updates_observed_scores_unmasked_tokens_again(trained):
    runtime = Translator.load(trained).runtime
    plain, correcting = (
        cls(iterations=2, length_beam=1).search(runtime, [[300, 301, 302, 303]])[0][0].log_probs
        for cls in (PaperMaskPredict, CorrectingSearch)
    )
    changed_count = sum(first != second for first, second in zip(plain, correcting, strict=True))
    assert changed_count == len(plain) - max(1, len(plain) // 2) > 0


def test_misspelt_search_override_is_rejected():
    with pytest.raises(SrcmtmError, match="to_remask overrides nothing; did you mean to_mask"):
        type("Custom", (PaperMaskPredict,), {"to_remask": lambda *_: None})()
