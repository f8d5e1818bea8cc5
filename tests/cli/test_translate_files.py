"""`srcmtm translate` with an output directory, and with a report."""

import json
import subprocess

import polib
import pytest
from lxml import etree
from typer.testing import CliRunner

from srcmtm import SrcmtmError, Translator
from srcmtm.cli import options
from srcmtm.cli.app import app
from srcmtm.common import files

SOURCE, TARGET = "The dog sees the cat.", "Der Hund sieht die Katze."
OTHER = "The cat sees the dog."


@pytest.fixture(scope="module")
def translator(drafter):
    return Translator.load(drafter)


@pytest.fixture
def translate_cli(translator, monkeypatch, tmp_path):
    """Returns the requests that reached the translator, and the final error message."""
    requests, translate_lines = [], translator._translate_lines

    def record_lines(lines, *arguments):
        requests.extend(lines)
        return translate_lines(lines, *arguments)

    def invoke_cli(*arguments):
        requests.clear()
        result = CliRunner().invoke(app, ["translate", "--model=m", *arguments])
        assert isinstance(result.exception, SrcmtmError | None), result.exception
        return list(requests), str(result.exception or "")

    monkeypatch.setattr(options, "load_translator", lambda *_: translator)
    monkeypatch.setattr(translator, "_translate_lines", record_lines)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs/guide").mkdir(parents=True)
    (tmp_path / "docs/a.md").write_text(f"# {SOURCE}\n")
    (tmp_path / "docs/guide/b.txt").write_text(f"\n{SOURCE}\n")
    return invoke_cli


def read_report(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_second_run_translates_only_changed_segments(translate_cli, tmp_path):
    assert translate_cli("docs", "--out=docs/de") == ([SOURCE, "", SOURCE], "")
    output = tmp_path / "docs/de/guide/b.txt"
    assert output.read_text() == f"\n{TARGET}\n"
    inode = output.stat().st_ino
    assert translate_cli("docs", "--out=docs/de") == ([], "")
    (tmp_path / "docs/a.md").write_text(f"# {SOURCE}\n\n{OTHER}\n")
    assert translate_cli("docs", "--out=docs/de") == ([OTHER], "")
    assert output.stat().st_ino == inode
    translate_cli("docs", "--out=docs/other")
    assert not (tmp_path / "docs/other/de").exists()


def test_changed_option_or_glossary_translates_again(translate_cli, tmp_path):
    translate_cli("docs", "--out=de")
    assert translate_cli("docs", "--out=de", "--reviews=1")[0]
    for term in "Tier", "Köter":
        (tmp_path / "terms.tsv").write_text(f"dog\t{term}\n")
        translate_cli("docs", "--out=de", "--glossary=terms.tsv")
        assert term in (tmp_path / "de/a.md").read_text()


def test_edited_and_untranslatable_files_are_named(translate_cli, tmp_path, caplog):
    translate_cli("docs", "--out=de")
    for name, text in ("de/a.md", "edited"), ("docs/a.md", OTHER), ("docs/0.json", "{"):
        (tmp_path / name).write_text(text)
    (tmp_path / "docs/c.png").write_bytes(b"\x89")
    (tmp_path / "de/guide/b.txt").unlink()
    assert translate_cli("docs", "--out=de") == ([], "1 of 3 files failed")
    assert all(name in caplog.text for name in ("de/a.md", "docs/0.json", "docs/c.png"))
    assert sorted(path.name for path in tmp_path.glob("de/**/[!.]*.???")) == ["b.txt"]
    assert (tmp_path / "de/a.md").read_text() == "edited"


@pytest.mark.parametrize("sync_count", range(0, 6, 2))
def test_interrupted_run_is_completed(translate_cli, tmp_path, monkeypatch, sync_count):
    def sync_then_exit(_, remaining=[None] * sync_count):
        if not remaining:
            raise SystemExit(1)
        remaining.pop()

    with monkeypatch.context() as patch:
        patch.setattr(files, "fsync_path", sync_then_exit)
        assert CliRunner().invoke(app, ["translate", "--model=m", "docs", "--out=de"]).exit_code
    (tmp_path / "de/.a.md.partial").write_text("# Der")
    assert not translate_cli("docs", "--out=de")[1]
    assert (tmp_path / "de/a.md").read_text() == f"# {TARGET}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["docs"], "need --out"),
        (["docs", "--out=docs"], "would overwrite"),
        (["docs/a.md", "a.md", "--out=de"], "would both be written"),
        (["docs", "--out=a.md"], "must be a directory"),
        (["a.md", "--report=a.md"], "named twice"),
        (["docs", "--out=de", "--format=jsonl"], "for one input"),
    ],
)
def test_invalid_paths_are_rejected(translate_cli, tmp_path, arguments, cause):
    (tmp_path / "a.md").write_text(SOURCE)
    assert cause in translate_cli(*arguments)[1]


def test_report_has_the_score_of_review_also_for_cached_files(translate_cli, translator, tmp_path):
    arguments = "docs", "--out=de", "--report=de/report.jsonl"
    translate_cli(*arguments)
    rows = read_report(tmp_path / "de/report.jsonl")
    assert [(row["file"], row["line"], row["origin"]) for row in rows] == [
        ("docs/a.md", 1, "model"),
        ("docs/guide/b.txt", 2, "model"),
    ]
    assert rows[0]["score"] == round(translator.review([SOURCE], [TARGET])[0].score, 3)
    assert translate_cli(*arguments) == ([], "")
    assert read_report(tmp_path / "de/report.jsonl") == rows


def test_report_names_the_check_of_a_failed_segment(translate_cli, tmp_path):
    (tmp_path / "a.html").write_text(f'<p>{SOURCE}</p>\n<p><a href="a>{SOURCE}')
    assert translate_cli("a.html", "--report=report.jsonl")[1]
    row = read_report(tmp_path / "report.jsonl")[-1]
    assert (row["line"], row["failed_checks"], row["needs_review"]) == (2, ["parsing"], True)


def test_only_a_stale_fuzzy_entry_is_translated_again(translate_cli, tmp_path):
    (tmp_path / "old.pot").write_text(f'msgid "{SOURCE}"\nmsgstr ""\n')
    (tmp_path / "new.pot").write_text(f'msgid "{OTHER}"\nmsgstr ""\n')
    translate_cli("old.pot", "--out=old.po")
    assert translate_cli("old.po") == ([], "")
    subprocess.run(["msgattrib", "--clear-fuzzy", "old.po", "-oold.po"], check=True)
    subprocess.run(["msgmerge", "-q", "--previous", "old.po", "new.pot", "-omerged.po"], check=True)
    ((request,), _) = translate_cli("merged.po", "--out=new.po", "--report=report.jsonl")
    assert (request.text, request.draft, request.draft_source) == (OTHER, TARGET, SOURCE)
    (entry,), (row,) = polib.pofile("new.po"), read_report(tmp_path / "report.jsonl")
    assert (entry.msgstr, entry.fuzzy, entry.previous_msgid) == (row["translation"], True, None)
    assert entry.tcomment.count("srcmtm") == 1 and f"score={row['score']}" in entry.tcomment
    assert translate_cli("new.po") == ([], "")


@pytest.mark.parametrize(
    ("version", "body", "expected"),
    [
        ("1.2", "<body><trans-unit id='1'>{}</trans-unit></body>", ["source", "target", "note"]),
        ("2.0", "<unit id='1'><segment>{}</segment></unit>", ["notes", "segment"]),
    ],
)
def test_xliff_gets_a_note(translate_cli, tmp_path, version, body, expected):
    content = body.format(f"<source>{SOURCE}</source>")
    (tmp_path / "a.xlf").write_text(f'<xliff version="{version}"><file>{content}</file></xliff>')
    translate_cli("a.xlf", "--out=b.xlf", "--report=report.jsonl")
    unit = next(etree.parse("b.xlf").iter("unit", "trans-unit"))
    assert [child.tag for child in unit] == expected
    assert unit.findtext(".//note").startswith("origin=model score=0.")
