"""Training input: encodings, compression, pipes, formats, and invalid corpora."""

import gzip
import json
import logging
import lzma
import os
import threading
import unicodedata

import pytest
from typer.testing import CliRunner

from srcmtm import SrcmtmError, train
from srcmtm.cli.app import app
from srcmtm.common.serialization import FileFormat
from srcmtm.data import corpus as corpus_module
from srcmtm.data.corpus import Corpus, CorpusFiles
from srcmtm.data.store import TokenStore
from srcmtm.model.folder import SavedModel
from srcmtm.text.tokenizer import Tokenizer
from srcmtm.training import preparation
from tests.support.runs import assert_same_run, make_settings, make_train_arguments, read_files

ONE_UPDATE = {"training.max_updates": 1}


@pytest.fixture
def texts(corpus):
    return [(corpus / name).read_text() for name in ("train.en", "train.de")]


def train_on_contents(corpus, directory, contents, names=("src", "tgt"), changes=None):
    files = {}
    for name, content in zip(names, contents, strict=True):
        files[f"data.{name}"] = path = directory / f"{name}.{'de' if 'tgt' in name else 'en'}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    train(make_settings(corpus, ONE_UPDATE | files | (changes or {})), directory / "run")
    return directory / "run"


@pytest.fixture(scope="module")
def clean_run(corpus, tmp_path_factory):
    return train(make_settings(corpus, ONE_UPDATE), tmp_path_factory.mktemp("clean")).model.parent


def test_unnormalized_text_gives_same_run(corpus, tmp_path, texts, clean_run):
    source = "\ufeff" + texts[0].replace("\n", " \r\n").replace(" the ", "\x85the\u2028")
    target = unicodedata.normalize("NFD", texts[1].replace(", ", ",\t\r\xa0"))[:-1]
    assert_same_run(train_on_contents(corpus, tmp_path, [source, target]), clean_run)


def test_compressed_files_give_same_run(corpus, tmp_path, texts, clean_run):
    files = {"data.src": tmp_path / "a.en.gz", "data.tgt": tmp_path / "a.de.xz"}
    for path, library, text in zip(files.values(), (gzip, lzma), texts, strict=True):
        path.write_bytes(library.compress(text.encode()))
    train(make_settings(corpus, ONE_UPDATE | files), tmp_path / "run")
    assert_same_run(tmp_path / "run", clean_run)


def test_named_pipes_give_same_run(corpus, tmp_path, texts, clean_run):
    files = {"data.src": tmp_path / "pipe.en", "data.tgt": tmp_path / "pipe.de"}
    for path, text in zip(files.values(), texts, strict=True):
        os.mkfifo(path)
        threading.Thread(target=path.write_text, args=[text], daemon=True).start()
    train(make_settings(corpus, ONE_UPDATE | files), tmp_path / "run")
    assert_same_run(tmp_path / "run", clean_run)


def test_unusable_pairs_are_dropped_from_both_sides_and_counted(corpus, tmp_path, texts, caplog):
    source = "\n \t\nA dog.\n" + "dog " * 49 + "\ndog\n" + texts[0]
    target = "Hund\n\n\n" + "Hund " * 49 + "\n" + "Hund " * 30 + "\n" + texts[1]
    with caplog.at_level(logging.INFO):
        run = train_on_contents(
            corpus, tmp_path, [source, target], changes={"model.vocabulary": 2000}
        )
    assert "3 empty, 1 longer than model.max_length, 1 past data.max_ratio" in caplog.text
    store, tokenizer = TokenStore(run / "cache"), Tokenizer.load(run / "tokenizer.model")
    for side, text in zip((store.source, store.target), texts, strict=True):
        stored = [
            tokenizer.decode(side.gather_sentences([n]).tokens) for n in range(side.sentence_count)
        ]
        assert stored == text.splitlines()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda en, de: (en, de + "Noch einer.\n"), r"src.en has 400 lines and .*tgt.de has 401"),
        (lambda en, de: (en, de.encode("latin-1")), r"tgt.de, line \d+: .*save as UTF-8"),
        (lambda en, de: (en.encode("utf-16"), de), r"src.en, line 1: .*save as UTF-8"),
        (lambda en, de: ("a\n" + "b" * 2_000_000, de), "line 2: longer than the limit"),
        (lambda en, de: (en, en), "same text on both sides"),
        (lambda en, de: (en + "\n" * 401, de + "x\n" * 401), "most of the 801 pairs .* 401 empty"),
        (lambda en, de: (en, "\n" * 400), "has an empty side"),
        (lambda en, de: ("", ""), "is empty"),
    ],
)
def test_invalid_corpus_is_rejected_without_creating_output_directory(
    corpus, tmp_path, texts, corrupt, message
):
    with pytest.raises(SrcmtmError, match=message):
        train_on_contents(corpus, tmp_path, corrupt(*texts))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("contents", "message"), [([" \n", "\n"], "dev set is empty"), (["a\n", ""], "has 1 lines")]
)
def test_invalid_dev_set_is_rejected(corpus, tmp_path, contents, message):
    with pytest.raises(SrcmtmError, match=message):
        train_on_contents(corpus, tmp_path, contents, names=("dev_src", "dev_tgt"))


def test_rejected_corpus_does_not_modify_existing_run(corpus, tmp_path, texts):
    before = read_files(train_on_contents(corpus, tmp_path, texts))
    with pytest.raises(SrcmtmError, match="has 399"):
        train_on_contents(corpus, tmp_path, [texts[0], texts[1].partition("\n")[2]])
    assert read_files(tmp_path / "run") == before


def test_vocabulary_sample_covers_whole_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "_SAMPLE_BYTES", 4000)
    monkeypatch.setattr(corpus_module, "_CHUNK_BYTES", 1000)
    (tmp_path / "sorted").write_text("".join(f"{index:04}\n" for index in range(9000)))
    with Corpus(CorpusFiles([tmp_path / "sorted"], [tmp_path / "sorted"]), tmp_path) as corpus:
        sample = [int(line) for line in corpus.sample_lines(0)]
    assert 600 < len(sample) < 1000
    assert {index // 1000 for index in sample} == set(range(9))


def test_corpora_in_different_formats_are_concatenated(corpus, tmp_path, texts, clean_run):
    sources, targets = (text.splitlines(keepends=True) for text in texts)
    flags = []
    for name, span in (("a", slice(100)), ("b", slice(100, 250))):
        for flag, language, lines in (("--src", "en", sources), ("--tgt", "de", targets)):
            (tmp_path / f"{name}.{language}").write_text("".join(lines[span]))
            flags += flag, str(tmp_path / f"{name}.{language}")
    rows = (f"{de[:-1]}\t{en}" for en, de in zip(sources[250:], targets[250:], strict=True))
    (tmp_path / "c.tsv").write_text("de\ten\n" + "".join(rows))
    arguments = make_train_arguments(corpus, tmp_path / "run", ONE_UPDATE)
    result = CliRunner().invoke(app, [*arguments, *flags, "--input", str(tmp_path / "c.tsv")])
    assert result.exit_code == 0
    assert_same_run(tmp_path / "run", clean_run)


def test_dev_pairs_leave_the_training_text(corpus, tmp_path, texts, caplog):
    dev_names, first_lines = ("dev_src", "dev_tgt"), ["\n".join(t.split("\n")[:9]) for t in texts]
    with pytest.raises(SrcmtmError, match="is in the dev set too"):
        train_on_contents(corpus, tmp_path, texts, dev_names)
    with caplog.at_level(logging.INFO):
        run = train_on_contents(corpus, tmp_path, first_lines, dev_names)
    assert "dropped 9 training pairs" in caplog.text
    store = TokenStore(run / "cache")
    assert store.source.sentence_count + sum(store.dropped.values()) == 391


def test_run_of_corpus_version_1_resumes_with_its_text(corpus, tmp_path, texts, monkeypatch):
    names, contents = ("src", "tgt", "dev_src", "dev_tgt"), [f"&quot;{t}" for t in texts] * 2
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "CORPUS_VERSION", 1)
        run = train_on_contents(corpus, tmp_path, contents, names)
    record = json.loads((run / "run.json").read_text())
    del record["identity"]["corpus_version"]
    FileFormat("run record", 2).write_json(run / "run.json", identity=record["identity"])
    before = read_files(run / "cache")
    for updates in (2, 3):
        train_on_contents(corpus, tmp_path, contents, names, {"training.max_updates": updates})
    assert read_files(run / "cache") == before


def test_close_languages_may_be_nearly_all_copies(corpus, tmp_path, texts):
    changes = {"data.src_lang": "en-US", "data.tgt_lang": "en-GB"}
    contents = texts[0], texts[0].replace("dog", "hound", 5)
    run = train_on_contents(corpus, tmp_path, contents, changes=changes)
    assert TokenStore(run / "cache").source.sentence_count == 400


def test_run_with_held_out_dev_set_resumes(corpus, tmp_path):
    for updates in (1, 2):
        changes = {"data.dev_src": "", "data.dev_tgt": "", "training.max_updates": updates}
        assert train(make_settings(corpus, changes), tmp_path).updates == updates
    assert len((tmp_path / "cache" / "dev.src").read_text().splitlines()) == 20
    assert TokenStore(tmp_path / "cache").source.sentence_count <= 380


def test_fine_tuning_on_txt_files_inherits_languages(corpus, tmp_path, texts, clean_run):
    changes = {"data.dev_src": "", "data.dev_tgt": "", "training.init_model": clean_run}
    for name, text in zip(("src", "tgt"), texts, strict=True):
        changes[f"data.{name}"] = tmp_path / f"{name}.txt"
        changes[f"data.{name}"].write_text(text)
    result = train(make_settings(corpus, ONE_UPDATE | changes), tmp_path / "run")
    metadata = SavedModel.load(result.model).metadata
    assert (metadata.source_language, metadata.target_language) == ("en", "de")
