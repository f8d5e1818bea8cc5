"""The rule for output paths: srcmtm replaces no file that it did not write."""

import os

import pytest

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import OutputFile


def test_output_replaces_only_an_unmodified_file_of_its_kind(tmp_path):
    path = tmp_path / "words"
    path.touch()
    for content in (b"first", b"second"):
        OutputFile(path, "lexicon").write(content)
        assert path.read_bytes() == content
    with pytest.raises(SrcmtmError, match="words exists"):
        OutputFile(path, "picture").write(b"another kind")
    path.write_bytes(b"second, edited")
    with pytest.raises(SrcmtmError, match="words exists"):
        OutputFile(path, "lexicon").write(b"third")
    assert path.read_bytes() == b"second, edited"


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_link_to_another_file_is_not_overwritten(tmp_path, link):
    corpus, alias = tmp_path / "corpus", tmp_path / "alias"
    corpus.write_bytes(b"text")
    link(corpus, alias)
    with pytest.raises(SrcmtmError, match="alias exists"):
        OutputFile(alias, "lexicon").write(b"lost")
    with pytest.raises(SrcmtmError, match="named twice"):
        OutputFile(alias, "lexicon").check([None, corpus])
    assert corpus.read_bytes() == alias.read_bytes() == b"text"


def test_symbolic_link_is_kept_and_its_target_is_written(tmp_path):
    alias = tmp_path / "alias"
    alias.symlink_to("target")
    for content in (b"first", b"second"):
        OutputFile(alias, "lexicon").write(content)
    assert alias.is_symlink() and (tmp_path / "target").read_bytes() == b"second"


def test_link_at_the_partial_path_is_not_followed(tmp_path):
    (tmp_path / "corpus").write_bytes(b"text")
    (tmp_path / ".words.partial").symlink_to("corpus")
    OutputFile(tmp_path / "words", "lexicon").write(b"words")
    assert (tmp_path / "corpus").read_bytes() == b"text"


def test_path_that_is_not_a_regular_file_is_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name in (".", "pipe", "loop", "missing/words"):
        with pytest.raises(SrcmtmError, match="plain file in an existing directory"):
            OutputFile(tmp_path / name, "lexicon").check()


def test_file_created_during_the_write_is_kept(tmp_path):
    path = tmp_path / "words"
    with (
        pytest.raises(SrcmtmError, match="words exists"),
        OutputFile(path, "lexicon").open() as file,
    ):
        file.write(b"ours")
        path.write_bytes(b"theirs")
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"theirs"
