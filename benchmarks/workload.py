"""The device, the text and the models that the benchmarks share."""

from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import numpy as np

from srcmtm import Objective, Translator, load_settings
from srcmtm.common.devices import choose_device, choose_dtype
from srcmtm.model.config import ModelMetadata
from srcmtm.model.folder import SavedModel
from srcmtm.model.initialization import initialize_weights
from srcmtm.model.lexicon import TRANSLATION_COUNT, Lexicon
from srcmtm.model.torch_transformer import TorchTransformer
from srcmtm.runtime.runtime import Loop
from srcmtm.search import beam_search, draft_review
from srcmtm.search.draft_review import DraftReviewSearch
from srcmtm.text.lines import read_lines
from srcmtm.text.tokenizer import Tokenizer
from srcmtm.training.distributed import ProcessGroup
from srcmtm.training.preparation import prepare_run
from srcmtm.training.run_directory import RunDirectory
from srcmtm.training.state import TrainState

DEVICE = choose_device("auto")
DTYPE = choose_dtype("auto", DEVICE)
ON_GPU = DEVICE.type == "cuda"


def sample_lengths(token_count, seed=0):
    """Lengths with a mean of 20, distributed as in news text, that sum to about `token_count`."""
    lengths = 1 + np.random.default_rng(seed).gamma(4, 4.9, token_count).astype(np.int64)
    return lengths[: np.searchsorted(np.cumsum(lengths), token_count)]


def write_random_corpus(directory):
    """Random words with Zipf frequencies. That suffices, since speed depends only on lengths."""
    generator = np.random.default_rng(0)
    letters = np.array(list("aeioubdgklmnprst"))
    words = np.array(
        ["".join(generator.choice(letters, 2 + n.bit_length() // 3)) for n in range(40_000)]
    )
    frequencies = 1 / np.arange(3, len(words) + 3)
    ends = np.cumsum(sample_lengths(400_000) * 3 // 4 + 1)
    paths = directory / "random.src", directory / "random.tgt"
    for path in paths:
        text = generator.choice(words, ends[-1], p=frequencies / frequencies.sum())
        path.write_text("".join(" ".join(line) + "\n" for line in np.split(text, ends[:-1])))
    return paths


def build_train_state(corpus, directory, preset, overrides=None, with_lexicon=False):
    """The settings and the `TrainState` of a run. A token cache in `directory` is reused.

    Only a model that will decode needs `with_lexicon`.
    """
    name = f"{preset}-{(overrides or {}).get('objective.name', 'self-review')}"
    dev, run = directory / f"{name}.txt", RunDirectory(directory / name)
    dev.write_text("unused\n")
    files = {"data.src": corpus[0], "data.tgt": corpus[1], "data.dev_src": dev, "data.dev_tgt": dev}
    if run.tokenizer.exists():
        files["data.tokenizer"] = run.tokenizer
    settings = load_settings(
        preset, overrides=files | {"training.max_updates": 10**6} | (overrides or {})
    )
    lexicon = nullcontext() if with_lexicon else patch("srcmtm.training.preparation._write_lexicon")
    with run.lock(), lexicon:
        settings = prepare_run(settings, run, {}).settings
    return settings, TrainState(settings, Objective(settings.objective), run, ProcessGroup(DEVICE))


def build_untrained_base(paths, tokenizer=None, **sizes):
    """With a vocabulary of 32,000, and a random lexicon, whose shortlists are long."""
    config, rng = replace(load_settings("base").model, **sizes), np.random.default_rng(0)
    tokenizer = tokenizer or _train_base_tokenizer(paths)
    sources = np.arange(tokenizer.size).repeat(TRANSLATION_COUNT)
    targets = rng.integers(0, tokenizer.piece_count, len(sources))
    lexicon = Lexicon.from_counts(
        sources, targets, np.ones(len(sources)), rng.random(tokenizer.size)
    )
    max_length = config.max_length
    metadata = ModelMetadata("mask-predict", True, "", "", max_length, max_length, slot_ratio=1.5)
    model = initialize_weights(TorchTransformer(config, tokenizer.size), 0).requires_grad_(False)
    return SavedModel(config, metadata, tokenizer, model.state_dict(), lexicon)


def _train_base_tokenizer(paths):
    texts = [line for path in paths for line in read_lines(path)[:100_000] if line]
    return Tokenizer.train(texts, load_settings("base").model.vocabulary, 2)


def load_base_tokenizer(corpus, directory):
    """Trains it, unless `directory` has it."""
    if not (tokenizer_path := directory / "base.tokenizer").exists():
        tokenizer_path.write_bytes(_train_base_tokenizer(corpus).serialized)
    return Tokenizer.load(tokenizer_path)


def build_base_translators(corpus, directory, monkeypatch, **sizes):
    """By search, a function that translates with an untrained `base`, at a length ratio of 1."""
    saved = build_untrained_base(corpus, load_base_tokenizer(corpus, directory), **sizes)

    def make_translate(decoding, **options):
        model = replace(saved, metadata=replace(saved.metadata, decoding=decoding))
        translator = Translator(model, choose_device("auto"))
        force_lengths(translator, 1.0, monkeypatch)
        return partial(translator.try_translate, split=False, protect=False, **options)

    paper_options = {"iterations": 10, "length_beam": 5, "review_weight": 0}
    return {
        "draft and review": make_translate("draft-review"),
        "Mask-Predict": make_translate("mask-predict", **paper_options),
        "greedy": make_translate("beam-search", search="greedy"),
        "beam 4": make_translate("beam-search", beam=4),
    }


def make_translation_workload(translate, batches, **options):
    return lambda: sum(len(translate(batch, **options)) for batch in batches)


def force_lengths(translator, ratio, monkeypatch):
    """Makes an untrained model's translations about `ratio` times as long as their sources."""

    def compute_lengths(source, max_length=translator.saved.config.max_length):
        return np.clip((ratio * source.lengths).round().astype(int), 1, max_length)

    def encode_with_lengths(*arguments, encode=translator.runtime.encode, **keywords):
        source = encode(*arguments, **keywords)
        if not source.length_logits.size:
            return source
        lengths = np.arange(source.length_logits.shape[1]) + 1
        return source._replace(length_logits=-np.abs(lengths - compute_lengths(source)[:, None]))

    if translator.metadata.decoding == "draft-review":
        _force_draft_and_reviews(compute_lengths, monkeypatch)
    elif translator.metadata.decoding == "beam-search":
        monkeypatch.setattr(beam_search, "compute_max_lengths", compute_lengths)
    else:
        monkeypatch.setattr(translator.runtime, "encode", encode_with_lengths)


def _force_draft_and_reviews(compute_lengths, monkeypatch):
    """Every sentence takes the draft's pass, and two reviews that each read all of its words.

    The first `compute_lengths(source)` slots hold a fixed token, and a bias makes the other slots
    blank. A trained model reads only the words after its first edit again, or none. But it
    may also take a third review, for a draft that is too short.
    """
    build_state, build_loop = DraftReviewSearch._build_state, DraftReviewSearch._build_loop

    def build_forced_state(search, runtime, source, slots):
        state, lengths = build_state(search, runtime, source, slots), compute_lengths(source)
        candidates, token = state.candidates, runtime.tokenizer.piece_count // 2
        for offset, length in zip(candidates.offsets, np.minimum(lengths, slots), strict=True):
            candidates.tokens[offset : offset + length] = token
        return _ForcedState(*state, np.zeros_like(candidates.starts))

    def build_forced_loop(search, runtime):
        return _TwoReviewLoop(build_loop(replace(search, blank_penalty=-1000.0), runtime))

    monkeypatch.setattr(DraftReviewSearch, "_build_state", build_forced_state)
    monkeypatch.setattr(DraftReviewSearch, "_build_loop", build_forced_loop)


_ForcedState = namedtuple(
    "_ForcedState", [*draft_review._DraftReviewState._fields, "scratch_starts"]
)


@dataclass(frozen=True)
class _TwoReviewLoop(Loop):
    loop: Loop

    def start(self, network, state):
        self.loop.start(network, state)
        # The first review writes its progress to `scratch_starts`, so the second starts at 0.
        scratch = state.candidates._replace(starts=state.scratch_starts)
        self.loop.step(network, state._replace(candidates=scratch))
        self.loop.step(network, state)
