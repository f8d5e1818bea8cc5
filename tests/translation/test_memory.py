"""Reading, indexing and caching a translation memory."""

import os

import pytest

from srcmtm import Memory, SrcmtmError, Translator
from srcmtm.translation.memory import MemoryCache, compute_similarity
from tests.support.runs import run_cli

LANGUAGES = "en", "de"


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("SRCMTM_CACHE", str(tmp_path / "cache"))
    path = tmp_path / "memory.tsv"
    path.write_text("de\tfr\ten\nEin Hund\tUn chien\tA dog\nEine Katze\tUn chat\tA cat\n")
    return path


def find_target(memory, text, languages=LANGUAGES):
    return MemoryCache().resolve(memory).get_index(languages).find_match(text).target


def test_closest_source_is_found_among_many():
    pairs = {f"could not open file {n} of {n * 7}": str(n) for n in range(500)}
    index = Memory(pairs | {"打开文件": "zh"}).get_index(LANGUAGES)
    assert index.find_match("Could not close file 321 of 2247").target == "321"
    assert index.find_match("关闭文件").target == "zh"
    assert index.find_match("nothing shared") is index.find_match("?") is None


def test_similarity_is_1_only_for_equal_texts():
    assert compute_similarity("A dog.", "A dog.") == 1 > compute_similarity("A dog.", "a dog") > 0.9
    assert compute_similarity("a b c d", "a b c e") > compute_similarity("a b c d", "d c b a")


def test_languages_select_the_columns(table):
    memory = Memory.load(table)
    assert find_target(memory, "A dog") == "Ein Hund"
    assert find_target(memory, "Un chat", ("fr", "en")) == "A cat"


def test_first_translation_counts(table, tmp_path):
    (other := tmp_path / "other.tsv").write_text("A dog\tEin Dackel\nA bird\tEin Vogel\n")
    assert find_target([table, other], "A dog") == "Ein Hund"
    assert find_target([other, table], "A dog") == "Ein Dackel"


def test_index_is_reused_until_the_text_changes(table, tmp_path):
    def list_indexes():
        return [(path, path.stat().st_ino) for path in tmp_path.glob("cache/memories/*/*")]

    assert find_target(table, "A dog") == "Ein Hund"
    indexes, status = list_indexes(), table.stat()
    assert (find_target(table, "A dog"), list_indexes()) == ("Ein Hund", indexes)
    table.write_text(table.read_text().replace("Hund", "Mops"))
    os.utime(table, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert find_target(table, "A dog") == "Ein Mops"
    assert len(list_indexes()) == len(indexes) == 1


def test_damaged_index_is_rebuilt(table, tmp_path):
    find_target(table, "A dog")
    for path in tmp_path.glob("cache/memories/*/*/*.store"):
        path.write_bytes(b"damaged")
    assert find_target(table, "A dog") == "Ein Hund"


def test_cache_directory_need_not_be_writable(table, monkeypatch):
    monkeypatch.setenv("SRCMTM_CACHE", str(table))
    assert find_target(table, "A dog") == "Ein Hund"


@pytest.mark.parametrize(
    ("memory", "message"),
    [("missing.tmx", "cannot read the memory"), (3, "must be a Memory"), ({"a": 1}, "strings")],
)
def test_invalid_memory_is_an_error(teacher, memory, message):
    with pytest.raises(SrcmtmError, match=message):
        Translator.load(teacher).translate(["A dog"], memory=memory)


def test_command_line_takes_several_memories(teacher, table, tmp_path):
    (other := tmp_path / "other.tsv").write_text("A bird\tPiepmatz\n")
    flags = "--memory", table, "--memory", other
    result = run_cli("translate", "--model", teacher, *flags, input=b"A dog\nA bird\n")
    assert (result.returncode, result.stdout) == (0, b"Ein Hund\nPiepmatz\n")
