import gzip
import json
import os
import pty
import subprocess
from contextlib import suppress
from xml.etree import ElementTree

import pytest

from srcmtm import Aligner
from tests.support.aligned import make_aligned_corpus
from tests.support.runs import ENVIRONMENT, run_cli, start_cli

SOURCES, TARGETS, LINKS = make_aligned_corpus(200)
JOINED = "".join(
    f"{source} ||| {target}\n" for source, target in zip(SOURCES, TARGETS, strict=True)
)


@pytest.fixture(scope="module")
def expected():
    results = Aligner.train(SOURCES, TARGETS).align(SOURCES, TARGETS)
    return "".join(
        " ".join(f"{i}-{j}" for i, j in result.links) + "\n" for result in results
    ).encode()


@pytest.fixture
def align(tmp_path):
    (tmp_path / "en").write_bytes("\r\n".join(SOURCES).encode("utf-8-sig"))
    (tmp_path / "xx.gz").write_bytes(gzip.compress("\n".join(TARGETS).encode()))
    (tmp_path / "both").write_text(JOINED)
    return lambda *flags, **options: run_cli("align", *flags, cwd=tmp_path, **options)


def test_files_and_stdin_give_the_links_of_the_python_api(align, expected):
    assert align("--src=en", "--tgt=xx.gz").stdout == expected
    assert align("--input=-", input=f"{JOINED}\n ||| a\n".encode()).stdout == expected + b"\n\n"


def test_gold_model_lexicon_and_picture_outputs_are_written(align, expected, tmp_path):
    (tmp_path / "gold").write_text(
        "".join(" ".join(f"{i}-{j}" for i, j in links) + " 0?0\n" for links in LINKS[:50])
    )
    result = align(
        "--input=both", "--save=model", "--gold=gold", "--lexicon=lexicon", "--format=jsonl"
    )
    assert float(result.stderr.split()[1].rstrip(b",")) < 10
    first = json.loads(result.stdout.splitlines()[0])
    assert len(first["links"]) == len(first["posteriors"]) > 0 < first["score"]
    i, j = min(LINKS[0])
    lexicon = {
        (t, s): float(p)
        for t, s, p in map(str.split, (tmp_path / "lexicon").read_text().splitlines())
    }
    assert lexicon[TARGETS[0].split()[j], SOURCES[0].split()[i]] > 0.4
    assert align("--input=both", "--model=model").stdout == expected
    align(
        "--input=-",
        "--model=model",
        "--picture=a.svg",
        input="$a_$ <b> ||| 猫 \x1b&".encode(),
        check=True,
    )
    words = {
        text.text
        for text in ElementTree.parse(tmp_path / "a.svg").iter("{http://www.w3.org/2000/svg}text")
    }
    assert words == {"$a_$", "<b>", "猫", "?&"}


@pytest.mark.parametrize(
    ("flags", "content", "cause"),
    [
        ("--input=bad", b"a ||| b\nc d\n", "bad, line 2 has no ||| between"),
        ("--input=bad", b"a ||| b ||| c\n", "bad, line 1 has more than one |||"),
        ("--input=bad", "a ||| é".encode("utf-16"), "save as UTF-8"),
        ("--input=bad", b"", "nothing to train on"),
        ("--src=en --tgt=bad", b"a\n", "en has 200 lines and bad has 1"),
        ("--input=both --gold=bad", b"0-0 1:1\n", "line 1: '1:1' is not i-j"),
        ("--input=both --gold=bad", b"0-99\n", "Links count from 0"),
        ("--input=both --model=bad", b"text", "no alignment model"),
        ("--input=both --save=bad", b"text", "not an unmodified srcmtm alignment model"),
        ("--input=both --lexicon=bad", b"text", "bad exists"),
        ("--input=both --save=new --lexicon=new", b"", "new is named twice"),
        ("--input=bad --picture=new.png", "a ||| \U00013000".encode(), "an .svg file"),
        ("--input=bad --lexicon=bad", b"a ||| b", "would be overwritten"),
        ("--src=en", b"", "give either"),
    ],
)
def test_invalid_input_is_reported_and_unmodified(align, tmp_path, flags, content, cause):
    (tmp_path / "bad").write_bytes(content)
    result = align(*flags.split())
    assert (result.returncode, result.stdout, result.stderr.count(b"\n")) == (1, b"", 1)
    assert cause in result.stderr.decode()
    assert (tmp_path / "bad").read_bytes() == content


@pytest.mark.parametrize("flag", ["--save", "--lexicon", "--picture"])
def test_redirected_file_is_not_replaced(align, tmp_path, flag):
    corpus, links = tmp_path / "corpus.svg", tmp_path / "links.svg"
    corpus.write_text(JOINED)
    with corpus.open() as stdin:
        assert b"standard input" in align("--input=-", flag, corpus, stdin=stdin).stderr
    with links.open("w") as stdout:
        assert align("--input=both", flag, links, stdout=stdout).returncode == 1
    assert (corpus.read_text(), links.read_text()) == (JOINED, "")


def test_repeated_command_replaces_its_outputs(align, expected):
    flags = "--input=both", "--save=model", "--lexicon=lexicon", "--picture=pair.png"
    for _ in range(2):
        result = align(*flags)
        assert (result.stdout, result.stderr) == (expected, b"")


def test_lexicon_is_compressed_by_suffix(align, tmp_path):
    for name in ("lexicon", "lexicon.gz"):
        align("--input=both", f"--lexicon={name}")
    plain, compressed = ((tmp_path / name).read_bytes() for name in ("lexicon", "lexicon.gz"))
    assert gzip.decompress(compressed) == plain


def test_terminal_shows_a_progress_bar(align, expected, tmp_path):
    reader, terminal = pty.openpty()
    process = start_cli(
        "align",
        "--input",
        tmp_path / "both",
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=ENVIRONMENT | {"TERM": "xterm"},
    )
    os.close(terminal)
    output = b""
    with suppress(OSError):  # The child closed the terminal.
        while chunk := os.read(reader, 4096):
            output += chunk
    os.close(reader)
    assert (process.communicate()[0], b"aligning" in output) == (expected, True)
