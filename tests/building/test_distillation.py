from pathlib import Path

import pytest

from srcmtm import SrcmtmError, Translator
from srcmtm.building.distillation import LINES_PER_SAVE, distill_file
from srcmtm.text.lines import read_lines
from srcmtm.text.tokenizer import Tokenizer
from tests.support.runs import read_files, run_cli, start_cli, wait_until


@pytest.fixture
def source(corpus, tmp_path):
    path = tmp_path / "source.en"
    path.write_text("\n" + (corpus / "test.en").read_text())
    return path


@pytest.mark.parametrize("name", ["out.de", "out.de.gz", "out.de.xz", "out.de.bz2"])
def test_output_is_line_aligned_and_a_second_call_is_idempotent(
    teacher, source, tmp_path, monkeypatch, name
):
    monkeypatch.setitem(LINES_PER_SAVE, "cpu", 15)
    translator, out = Translator.load(teacher), tmp_path / name
    assert [distill_file(translator, source, out) for _ in range(2)] == [41, 41]
    assert read_lines(out) == translator.translate(read_lines(source))
    assert not list(tmp_path.glob("*.partial"))


def test_failed_line_is_left_empty(teacher, source, tmp_path, monkeypatch):
    translator, lines = Translator.load(teacher), read_lines(source)
    (erased,) = translator.translate(lines[1:2], beam=1)
    decode, decode_packed = Tokenizer.decode, Tokenizer.decode_packed
    monkeypatch.setattr(
        Tokenizer, "decode", lambda *arguments: decode(*arguments).replace(erased, "")
    )
    monkeypatch.setattr(
        Tokenizer,
        "decode_packed",
        lambda *arguments: [text.replace(erased, "") for text in decode_packed(*arguments)],
    )
    distill_file(translator, source, tmp_path / "out.de", beam=1)
    assert list(map(bool, read_lines(tmp_path / "out.de"))) == [False, False] + [True] * 39


@pytest.mark.parametrize(("version", "options"), [(1, {}), (2, {"beam": 5})])
def test_stored_record_resumes(teacher, tmp_path, version, options):
    translator, source, out = Translator.load(teacher), tmp_path / "in.en", tmp_path / "out.de"
    source.write_text("A dog.\nThe king sees a cat.\n")
    record = (Path(__file__).parents[1] / f"stored/v{version}/distillation.json").read_text()
    (tmp_path / ".out.de.json").write_text(record.replace("TEACHER", translator.saved.fingerprint))
    (tmp_path / "out.de.partial").write_text("Done before.\n")
    with pytest.raises(SrcmtmError, match="holds another distillation"):
        distill_file(translator, source, out, beam=2)
    assert distill_file(translator, source, out, **options) == 2
    assert read_lines(out) == ["Done before.", *translator.translate(["The king sees a cat."])]


def test_killed_run_resumes_to_identical_output(teacher, corpus, tmp_path):
    arguments = ["distill", "--model", teacher, "--src", corpus / "large.en", "--beam", 1, "--out"]
    out, partial = tmp_path / "out.de", tmp_path / "out.de.partial"
    with start_cli(*arguments, out) as process:
        wait_until(lambda: partial.exists() and partial.stat().st_size > 100_000, process)
        process.kill()
    assert not out.exists()
    with partial.open("ab") as file:
        file.write(b"half a li")
    run_cli(*arguments, out, check=True)
    distill_file(Translator.load(teacher), corpus / "large.en", tmp_path / "straight.de", beam=1)
    assert out.read_bytes() == (tmp_path / "straight.de").read_bytes()


@pytest.mark.parametrize("finished", [True, False])
def test_output_of_another_request_is_not_modified(teacher, trained, source, tmp_path, finished):
    translator, out = Translator.load(teacher), tmp_path / "out.de"
    distill_file(translator, source, out)
    if not finished:
        out.rename(tmp_path / "out.de.partial")
    changed = tmp_path / "changed.en"
    changed.write_text(source.read_text().replace("the", "a"))
    before = read_files(tmp_path)
    attempts = [
        lambda: distill_file(translator, source, out, beam=2),
        lambda: distill_file(Translator.load(trained), source, out),
        lambda: distill_file(translator, changed, out),
    ]
    for attempt in attempts:
        with pytest.raises(SrcmtmError, match="holds another distillation"):
            attempt()
    with pytest.raises(SrcmtmError, match="cannot read"):
        distill_file(translator, tmp_path / "absent", tmp_path / "new.de")
    assert read_files(tmp_path) == before


def test_finished_output_is_rejected_if_it_or_the_source_grew(teacher, source, tmp_path):
    translator, out = Translator.load(teacher), tmp_path / "out.de"
    distill_file(translator, source, out, beam=1)
    for path, cause in ((out, "output size"), (source, "source text")):
        content = path.read_bytes()
        path.write_bytes(content + b"A dog.\n")
        with pytest.raises(SrcmtmError, match=rf"\(the {cause} differs\)"):
            distill_file(translator, source, out, beam=1)
        path.write_bytes(content)
