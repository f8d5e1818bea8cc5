import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from srcmtm import SrcmtmError, Translator, train
from srcmtm.evaluation.scores import compute_bleu
from srcmtm.text.lines import normalize_line, read_lines
from srcmtm.text.sentences import split_evenly
from srcmtm.translation.options import parse_options
from tests.support.copying import CopySearch, replace_metadata
from tests.support.runs import make_settings


@pytest.fixture(scope="module")
def translator(trained):
    return Translator.load(trained, precision="fp32")


@pytest.fixture(scope="module")
def lines(corpus):
    return read_lines(corpus / "test.en")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_translation_does_not_depend_on_its_batch(trained, lines, precision):
    translator = Translator.load(trained, device="cpu", precision=precision)
    assert translator.translate(lines) == [translator.translate([line])[0] for line in lines]


@given(batch=st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\n")), max_size=4))
def test_any_text_gives_one_line_and_only_blank_text_an_empty_one(translator, batch):
    translations = translator.translate(batch, iterations=2)
    assert [bool(line) for line in translations] == [bool(normalize_line(line)) for line in batch]
    assert not any(marker in "".join(translations) for marker in ("\n", "<unk>", "<mask>", "<0x"))


def test_paragraph_is_translated_sentence_by_sentence(translator, lines):
    paragraph, after = translator.translate([" ".join(lines[:12]), lines[0]])
    assert paragraph == " ".join(translator.translate(lines[:12]))
    assert paragraph.startswith(after)
    short = ["A dog sees.", "The cat sees."]
    assert translator.translate([" ".join(short)]) == [" ".join(translator.translate(short))]
    (whole,) = translator.translate_detailed([" ".join(short)], split=False, history=True)
    assert len(whole.history) == 1


@given(
    words=st.lists(st.sampled_from(["the", "dog", "sees.", "Ω" * 30, "x"]), max_size=80),
    count=st.integers(1, 30),
)
def test_chunks_of_a_long_sentence_join_to_the_original(words, count):
    line = " ".join(words)
    chunks = split_evenly(line, count)
    assert "".join(" " * follows_space + chunk for follows_space, chunk in chunks) == line


def test_split_word_is_joined_without_a_space(translator):
    line = "see " + "/".join(["some-folder"] * 40) + " for more"
    assert translator.translate([line], search=CopySearch()) == [line]


@given(words=st.lists(st.sampled_from(["the", "dog", "Ω" * 30, "<b>x</b>", "{0}"]), max_size=80))
def test_long_sentence_is_split_into_chunks_of_at_most_trained_length(translator, words):
    search = CopySearch()
    (text,) = translator.translate([" ".join(words)], search=search)
    assert text == " ".join(words)
    assert all(len(source) <= translator.metadata.trained_length for source in search.sources)


def test_errors_name_the_invalid_argument(translator, trained):
    with pytest.raises(SrcmtmError, match="length_beam must be at least 1"):
        translator.translate(["A dog."], length_beam=0)
    for arguments in ({"device": "tpu"}, {"device": "cuda:99"}, {"precision": "fp8"}):
        with pytest.raises(SrcmtmError, match=next(iter(arguments))):
            Translator.load(trained, **arguments)


def test_keywords_are_split_into_search_and_text_options():
    search_options, text_options = parse_options(length_beam=3, split=False)
    assert (search_options.length_beam, text_options.split) == (3, False)
    with pytest.raises(SrcmtmError, match="there is no option protec; did you mean protect"):
        parse_options(protec=False)


def test_predicted_length_is_limited_to_the_longest_training_target(corpus, tmp_path):
    train(make_settings(corpus, {"model.max_length": 10_000, "training.max_updates": 1}), tmp_path)
    untrained = Translator.load(tmp_path)
    max_length = max(map(len, untrained.tokenizer.encode(read_lines(corpus / "train.de"))))
    assert untrained.runtime.encode([[5]], lengths=True).length_logits.shape[1] == max_length
    assert len(untrained.translate(["A dog."])[0].split()) <= max_length


@pytest.mark.parametrize("options", [{}, {"search": "thorough"}])
def test_tuned_searches_are_within_3_bleu_of_plain_mask_predict(
    translator, trained, corpus, lines, options
):
    references = read_lines(corpus / "test.de")
    plain = translator.translate(lines, iterations=10, length_beam=5)
    tuned = Translator.load(trained).translate(lines, **options)
    assert compute_bleu(tuned, references).value > compute_bleu(plain, references).value - 3 > 40


def test_shortlist_is_small_and_covers_the_reference(translator, corpus, lines):
    sources, targets = map(translator.tokenizer.encode, (lines, read_lines(corpus / "test.de")))
    words, offsets = translator.runtime.encode(sources, shortlist=True).shortlists
    shortlists, counts = np.split(words, offsets[1:-1]), np.diff(offsets)
    assert counts.max() < 0.8 * translator.tokenizer.piece_count
    pairs = zip(shortlists, targets, strict=True)
    assert np.mean([token in shortlist for shortlist, target in pairs for token in target]) > 0.99


def test_fine_tuning_keeps_the_lexicon_entries(translator, trained, corpus, tmp_path):
    data = {"data.src": corpus / "dev.en", "data.tgt": corpus / "dev.de"}
    data |= {"data.dev_src": corpus / "test.en", "data.dev_tgt": corpus / "test.de"}
    train(make_settings(corpus, {"training.init_model": trained, **data}), tmp_path)
    before, after = translator.saved.lexicon, Translator.load(tmp_path).saved.lexicon
    assert (after.translations == before.translations[:, :1]).any(1).mean() > 0.99


@pytest.mark.parametrize("model", ["trained", "teacher", "drafter"])
def test_translate_detailed_agrees_with_translate(request, model, lines):
    translator = Translator.load(request.getfixturevalue(model))
    batch = [*lines[:9], "", " ".join(lines[:3]), "Ω {0} é"]
    expected = translator.translate(batch)
    assert [result.text for result in translator.translate_detailed(batch)] == expected
    results = translator.translate_detailed(batch, nbest=3)
    assert max(len(result.hypotheses) for result in results) == 3
    for result in results:
        texts, scores = zip(*((h.text, h.score) for h in result.hypotheses), strict=True)
        assert (texts[0], len(set(texts))) == (result.text, len(texts))
        assert list(scores) == sorted(scores, reverse=True)
        for hypothesis in result.hypotheses:
            assert (
                [hypothesis.text[w.start : w.end] for w in hypothesis.words]
                == [w.word for w in hypothesis.words]
                == hypothesis.text.split()
            )
            assert all(0 < word.confidence <= 1 for word in hypothesis.words)


def test_unknown_words_lower_the_confidence(translator):
    known, unknown = (
        min(word.confidence for word in result.hypotheses[0].words)
        for result in translator.translate_detailed(["The dog sees the cat.", "Qx zzv wqk jj."])
    )
    assert unknown < known


def test_threads_may_share_a_translator(trained, lines):
    expected, fresh = Translator.load(trained).translate(lines), Translator.load(trained)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: fresh.translate(lines[n:]), range(32)))
    assert results == [expected[n:] for n in range(32)]


@pytest.mark.parametrize(("language", "separator"), [("th", " "), ("zh", ""), ("de", " ")])
def test_sentences_are_joined_with_the_target_separator(translator, language, separator):
    retargeted = replace_metadata(translator, target_language=language)
    assert retargeted.translate(["A dog. A cat."], search=CopySearch()) == [
        f"A dog.{separator}A cat."
    ]


def test_space_is_added_between_sentences_of_a_chinese_source(translator):
    chinese = replace_metadata(translator, source_language="zh")
    assert chinese.translate(["狗跑。猫睡。"], search=CopySearch()) == ["狗跑。 猫睡。"]


def test_line_for_which_the_model_gives_no_text_is_an_error(translator):
    search = CopySearch(lambda text: "" if "cat" in text else text)
    failed, valid = translator.try_translate(["A dog. A cat.", "A dog."], search=search)
    assert (str(failed), valid) == ("the model gave no text for it", "A dog.")
    assert translator.translate_detailed(["A cat."], search=search)[0].error == str(failed)
    with pytest.raises(SrcmtmError, match="line 2: the model gave no text"):
        translator.translate(["A dog.", "A cat."], search=search)


@pytest.mark.parametrize("model", ["trained", "drafter"])
def test_used_translator_pickles(request, model, lines):
    translator, batch = Translator.load(request.getfixturevalue(model)), [*lines[:3], "A {0} sees."]
    expected = translator.translate(batch, glossary={"dog": "Köter"})
    copy = pickle.loads(pickle.dumps(translator))
    assert copy.translate(batch, glossary={"dog": "Köter"}) == expected


@pytest.mark.parametrize("model", ["trained", "drafter"])
def test_history_does_not_grow_with_nbest(request, model, lines):
    translator = Translator.load(request.getfixturevalue(model))
    (result,) = translator.translate_detailed(lines[:1], nbest=100, history=True)
    (steps,) = result.history
    assert 1 <= len(steps) <= 10 < len(result.hypotheses) <= 100
    words = sum(len(hypothesis.words) for hypothesis in result.hypotheses)
    assert len(json.dumps(result, default=vars)) < 120 * words + 5000
