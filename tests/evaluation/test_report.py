import json
import shutil
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from srcmtm import SrcmtmError, Translator
from srcmtm.cli.app import app
from srcmtm.evaluation.real_errors import evaluate_real_errors, label_errors
from srcmtm.evaluation.report import write_report
from srcmtm.evaluation.scores import compute_bleu
from srcmtm.evaluation.seeds import group_seeds
from srcmtm.text.lines import read_lines, read_parallel

MARKUP = '<script>alert("x")<b> $a_$ &amp;'


class PageParser(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def directory(trained, teacher, drafter, corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    models = [
        shutil.copytree(trained, directory / "student"),
        shutil.copytree(teacher, directory / "teacher") / "model",
        shutil.copytree(trained / "model", directory / f"_{MARKUP}"),
        shutil.copytree(drafter, directory / "drafter"),
    ]
    for language in ("en", "de"):
        (directory / language).write_text(
            f"{MARKUP}\n\n" + (corpus / f"dev.{language}").read_text()
        )
    arguments = ["report", *(f"--model={model}" for model in models), "--example=1"]
    arguments += ["--iterations=4", "--iterations=1", "--iterations=5"]
    arguments += [
        f"--src={directory / 'en'}",
        f"--ref={directory / 'de'}",
        f"--out={directory / 'out'}",
    ]
    sources, diverse = (read_lines(corpus / f"train.{language}") for language in ("en", "de"))
    (directory / "diverse.de").write_text("\n".join(diverse))
    (directory / "literal.de").write_text("\n".join(line.upper() for line in sources))
    arguments += [f"--train-src={corpus / 'train.en'}"]
    arguments += [f"--train-tgt={directory / name}" for name in ("diverse.de", "literal.de")]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    return directory


def test_report_json_matches_direct_measurements(directory):
    results = json.loads((directory / "out" / "report.json").read_text())
    student, teacher, without_log, _ = results["models"]
    sources, references = read_parallel(directory / "en", directory / "de")
    output = Translator.load(directory / "student").translate(
        sources, iterations=4, review_weight=0
    )
    assert student["quality"][1]["bleu"] == compute_bleu(output, references).value
    assert read_lines(directory / "out" / student["quality"][1]["translation_file"]) == output
    assert [row["decoding"] for row in student["quality"][:3]] == ["T = 1", "T = 4", "T = 5"]
    assert (results["speed_baseline"], teacher["quality"][1]["speed_up"]) == ("teacher, beam 5", 1)
    assert [row["p_value"] for row in without_log["quality"][:3]] == [1, 1, 1]
    assert sum(bucket["sentences"] for bucket in teacher["by_length"]) == len(sources)
    assert without_log["training"] is None
    assert teacher["training"]["flops_per_update"]["reviewer"] == 0
    assert student["training"]["flops_to_target"] > 0 < teacher["training"]["flops_to_target"]
    assert list(student["repeats_by_iteration"]) == list("12345")
    assert min(aucs["all"] for aucs in student["error_detection"].values()) > 0.8
    diverse, literal = results["corpora"]
    assert all(literal[key] < 0.1 < diverse[key] for key in ("entropy", "crossing"))
    similarity = student["example"]["cosine_similarity"]
    pieces = student["example"]["iterations"][-1]["pieces"]
    assert [row[n] for n, row in enumerate(similarity)] == [1] * len(pieces)


def test_report_json_covers_draft_review(directory):
    drafter = json.loads((directory / "out" / "report.json").read_text())["models"][-1]
    sources, references = read_parallel(directory / "en", directory / "de")
    output = Translator.load(directory / "drafter").translate(sources)
    scores = {row["decoding"]: row["bleu"] for row in drafter["quality"]}
    assert (
        scores["the default"] == compute_bleu(output, references).value > 50 < scores["the draft"]
    )
    assert min(drafter["training"]["flops_per_update"].values()) > 0
    assert drafter["error_detection"]["reviewer"]["all"] > 0.7
    assert list(drafter["real_errors"]) == ["wrong words", "missing words", "sentence score"]
    assert len(drafter["example"]["iterations"]) >= 2


@pytest.mark.parametrize(
    ("words", "wrong", "missing"),
    [("a b c.", [], []), ("A c", [], [1]), ("a x c y", [1, 3], []), ("a b", [], [2])],
)
def test_real_errors_are_labelled_by_reference_diff(words, wrong, missing):
    labels = label_errors(words.split(), ["a", "b", "c"])
    assert [[n for n, flag in enumerate(flags) if flag] for flags in labels] == [wrong, missing]


def test_reviewer_detects_real_errors(drafter, corpus):
    translator, sources = Translator.load(drafter), read_lines(corpus / "test.en")
    references = translator.translate(sources)
    corrupted = [line.split() for line in references]
    for index, words in enumerate(corrupted):
        other_word = references[index - 7].split()[-2]  # One fixed word would test one embedding.
        words[2:3] = [[], [other_word], words[2:3]][index % 3]
    results = evaluate_real_errors(translator, sources, list(map(" ".join, corrupted)), references)
    assert results["wrong words"] > 0.7
    assert results["missing words"] > 0.9
    assert results["sentence score"] > 0.5


def test_runs_that_differ_only_in_seed_are_grouped(directory, trained, teacher, tmp_path):
    record = json.loads((trained / "run.json").read_text())
    record["identity"]["training.seed"] += 1
    (tmp_path / "run.json").write_text(json.dumps(record))
    shutil.copy(trained / "config.toml", tmp_path)
    models = [
        {"name": name, "quality": [{"decoding": "T = 1", "bleu": bleu, "chrf": 0, "repeats": 0}]}
        for name, bleu in zip("abcd", (20, 50, 22, 20), strict=True)
    ]
    (group,) = group_seeds(models, [trained, teacher, tmp_path, trained])
    assert group["models"] == ["a", "c"]
    results = json.loads((directory / "out" / "report.json").read_text())
    page = write_report(results | {"seed_groups": [group]}, tmp_path / "out")
    assert "21.00 ± 1.41" in page.read_text()


def test_page_is_self_contained_and_escapes_text(directory):
    page = PageParser((directory / "out" / "report.html").read_text())
    assert "svg" in page.tags
    assert not page.tags & {"script", "b", "link", "img"}
    assert all(value[0] == "#" for name, value in page.attributes if name.endswith(("href", "src")))
    assert page.texts.count(MARKUP) == 2
    assert page.texts.count(f"_{MARKUP}") >= 3  # In headings, and in a plot's legend.


def test_report_replaces_only_its_unmodified_files(directory, tmp_path):
    results = json.loads((directory / "out" / "report.json").read_text())
    page = write_report(results, tmp_path)
    assert write_report(results | {"hardware": "another"}, tmp_path) == page
    page.write_text("edited by the user")
    with pytest.raises(SrcmtmError, match=r"report\.html exists"):
        write_report(results, tmp_path)
    assert page.read_text() == "edited by the user"
    assert json.loads((tmp_path / "report.json").read_text())["hardware"] == "another"
