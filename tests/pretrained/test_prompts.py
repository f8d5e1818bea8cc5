"""Choosing each family's prompt from the requested languages."""

import pytest

from srcmtm import SrcmtmError
from srcmtm.pretrained.prompts import build_prompt
from srcmtm.text.languages import parse_language
from srcmtm.text.mapped_tokenizer import Vocabulary

NLLB = "eng_Latn nno_Latn nob_Latn tgl_Latn pbt_Arab quy_Latn fuv_Latn yue_Hant zho_Hans zho_Hant"
M2M = "__en__ __no__ __ns__ __tl__"
OPUS_MT = ">>pt_br<< >>pt_BR<< >>pt<< >>pt_PT<< >>fr<<"
TASKS = {"en de": "to German: ", "en fr": "to French: "}


def build(controls="", languages=("", ""), **fields):
    vocabulary = Vocabulary([], controls.split(), [], **fields)
    return build_prompt("model", vocabulary, str.split, languages)


@pytest.mark.parametrize(
    ("controls", "language", "expected"),
    [
        (NLLB, "no", "nob_Latn"),
        (NLLB, "nn", "nno_Latn"),
        (NLLB, "tl", "tgl_Latn"),
        (NLLB, "ps", "pbt_Arab"),
        (NLLB, "qu", "quy_Latn"),
        (NLLB, "ff", "fuv_Latn"),
        (NLLB, "zh", "zho_Hans"),
        (NLLB, "zh-TW", "zho_Hant"),
        (NLLB, "yue_Hant", "yue_Hant"),
        (M2M, "nb", "__no__"),
        (M2M, "nso", "__ns__"),
        (M2M, "fil", "__tl__"),
        (OPUS_MT, "pt", ">>pt<<"),
        (OPUS_MT, "pt-PT", ">>pt_PT<<"),
        (">>pob<< >>por<<", "pt", ">>por<<"),
        (">>por<< >>pob<<", "pt-BR", ">>pob<<"),
        ("<2de> <2fr> <2translate>", "fr", "<2fr>"),
    ],
)
def test_target_token(controls, language, expected):
    prompt, _ = build(controls, ("en", parse_language(language, "--tgt-lang")))
    assert (prompt.target_prefix or prompt.source_prefix) == [expected]


def test_languages_are_completed_from_the_model():
    assert build(languages=("", "fr"), tasks=TASKS) == (
        (["to", "French:"], ["</s>"], []),
        ("en", "fr"),
    )
    vocabulary = Vocabulary([], [">>ara<<"], [], languages=("ar", "en"))
    assert build_prompt("model", vocabulary, str.split, ("", "")) == (
        ([], ["</s>"], []),
        ("ar", "en"),
    )


def test_t5_without_tasks_gets_the_language_names():
    prompt, _ = build(languages=("de", "es"), tasks={})
    assert prompt.source_prefix == ["translate", "German", "to", "Spanish:"]


@pytest.mark.parametrize(
    ("controls", "tasks", "languages", "message"),
    [
        (NLLB, None, ("", "nb"), "multilingual: give --src-lang"),
        (OPUS_MT, None, ("en", ""), "multilingual: give --tgt-lang"),
        (M2M, None, ("en", "de"), "lacks the language de: check --tgt-lang"),
        ("", TASKS, ("en", ""), "multilingual: give --tgt-lang"),
        ("", TASKS, ("en", "es"), "translates en to de, en to fr, not en to es"),
        ("", TASKS, ("de", "en"), "translates en to de, en to fr, not de to en"),
    ],
)
def test_missing_language_is_reported(controls, tasks, languages, message):
    with pytest.raises(SrcmtmError, match=message):
        build(controls, languages, tasks=tasks)
