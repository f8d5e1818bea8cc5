import subprocess
import sys
from pathlib import Path

import pytest

from srcmtm.common.errors import SrcmtmError
from srcmtm.text.languages import (
    choose_language,
    correct_language_by_script,
    get_base_language,
    get_bleu_tokenizer,
    get_path_language,
    get_sentence_separator,
    get_word_separator,
)


@pytest.mark.parametrize(
    ("name", "code", "tokenizer"),
    [
        ("train.de", "de", "13a"),
        ("TRAIN.DE.GZ", "de", "13a"),
        ("v7.en-ja.ja.xz", "ja", "char"),
        ("train.zho.txt", "zh", "zh"),
        ("train.zh_CN", "zh", "zh"),
        ("ref.zh.tok", "zh", "zh"),
        ("ref.zh-cn", "zh", "zh"),
        ("ref.zh-tw", "zh", "zh"),
        ("ref.yue", "zh", "zh"),
        ("dev.cmn_Hant", "zh", "zh"),
        ("dev.jpn_Jpan", "ja", "char"),
        ("dev.ja-Latn", "ja", "13a"),
        ("train.en.bpe", "en", "13a"),
        ("train.en.tok.tc.fix", "en", "13a"),
        ("train.fin", "fi", "13a"),
        ("train.pol", "pl", "13a"),
        ("train.pt-br", "pt", "13a"),
        ("train.gsw.bpe", "gsw", "13a"),
        ("train.en-de.tgt", "", "13a"),
        ("train.eng-deu.tgt", "", "13a"),
        ("train.src", "", "13a"),
        ("63", "", "13a"),
    ],
)
def test_language_is_read_from_file_suffixes(name, code, tokenizer):
    language = get_path_language(Path(name))
    assert (get_base_language(language), get_bleu_tokenizer(language)) == (code, tokenizer)


def test_language_precedence_is_flag_then_path_then_inherited():
    assert choose_language("zh_cn", Path("train.fin"), "de") == "zh-CN"
    assert choose_language("Chinese", Path("train.fin"), "de") == "zh"
    assert choose_language("", Path("train.fin"), "de") == "fi"
    assert choose_language("", Path("train.txt"), "de") == "de"
    assert choose_language("", Path("train.txt"), sample_lines=["A dog."]) == ""
    assert (
        choose_language("", Path("train.txt"), "de", sample_lines=["私はお茶を飲みます。"]) == "ja"
    )


def test_base_language_accepts_names_stored_by_older_models():
    assert list(map(get_base_language, ("Chinese", "fin", "zh_CN", ""))) == ["zh", "fi", "zh", ""]


@pytest.mark.parametrize("tag", ["target", "jp", "cn", "cz", "und", "de,fr", "中文"])
def test_invalid_language_code_error_names_the_flag(tag):
    with pytest.raises(SrcmtmError, match="--src-lang must be a language code"):
        choose_language(tag, Path("train.de"), flag="--src-lang")
    assert get_word_separator(tag) == " "  # A stored model that has it still opens.


@pytest.mark.parametrize(
    ("line", "language"),
    [
        ("请运行 pip install 来安装。", "zh"),
        ("東京都知事選挙の結果を発表した。", "ja"),
        ("ฉันดื่มชาทุกเช้า", "th"),
        ("Beijing (北京) is the capital of China.", "en"),
        ("나는 매일 아침 차를 마신다.", "en"),
        ("12:30", "en"),
    ],
)
def test_script_without_spaces_overrides_the_language(line, language):
    assert correct_language_by_script("en", [line]) == language


def test_thai_has_spaces_between_sentences_only():
    separators = [
        (get_word_separator(tag), get_sentence_separator(tag)) for tag in ("tha", "ja", "de")
    ]
    assert separators == [("", " "), ("", ""), (" ", " ")]


def test_two_letter_codes_do_not_import_langcodes():
    program = """
import pathlib, sys
from srcmtm.text.languages import choose_language, get_bleu_tokenizer, get_word_separator
for name in ("train.en", "train.de.txt.xz"):
    get_word_separator(choose_language("", pathlib.Path(name)))
sys.exit(get_bleu_tokenizer("zh-CN") != "zh" or "langcodes" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
