"""The work of rank 0 before the first update: validate, tokenize, and record the run."""

import logging
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import replace_file
from srcmtm.data import dev_set
from srcmtm.data.corpus import CORPUS_VERSION, VERSION_KEY, Corpus, ParallelLines
from srcmtm.data.store import StoreIdentity, TokenStore, build_store, is_store_current
from srcmtm.model.folder import SavedModel, load_tokenizer, write_lexicon
from srcmtm.model.initialization import derive_config
from srcmtm.pretrained.loading import read_model, select_languages
from srcmtm.text.lines import encode_lines
from srcmtm.text.tokenizer import Tokenizer
from srcmtm.training.finetuning import extend_tokenizer, protect_pairs
from srcmtm.training.inputs import get_training_files, read_dev_set, resolve_languages
from srcmtm.training.lexicon import train_lexicon
from srcmtm.training.run_directory import RunDirectory
from srcmtm.training.settings import Settings

_log = logging.getLogger("srcmtm")


class PreparedRun(NamedTuple):
    settings: Settings
    dev_sources: list[str]
    dev_references: list[str]


def load_initial_model(settings: Settings) -> SavedModel | None:
    name = settings.training.init_model
    return read_model(name) if name else None


def prepare_run(settings: Settings, run: RunDirectory, objective: dict[str, str]) -> PreparedRun:
    """`objective` is the objective's identity. Each key is checked as soon as it is known."""
    data, is_resuming = settings.data, run.has_progress()
    files, initial = get_training_files(data), load_initial_model(settings)
    tokenizer, languages = (
        load_tokenizer(Path(data.tokenizer)) if data.tokenizer else None,
        ("", ""),
    )
    if initial:
        if tokenizer and tokenizer.fingerprint != initial.tokenizer.fingerprint:
            raise SrcmtmError(f"--tokenizer {data.tokenizer} is not the tokenizer of --init-model")
        config = derive_config(initial.config, settings.training.init_decoder_layers)
        settings, tokenizer = replace(settings, model=config), initial.tokenizer
        languages = initial.metadata.source_language, initial.metadata.target_language
    if is_resuming and not tokenizer and run.tokenizer.exists():
        tokenizer = load_tokenizer(run.tokenizer)
    identity = settings.get_identity() | objective
    identity["initial model"] = initial.fingerprint if initial else ""
    if tokenizer and not tokenizer.is_pretrained:  # A pretrained one depends on the corpus.
        identity["tokenizer model"] = tokenizer.fingerprint
    run.check_resumable(identity)

    version = run.read_identity().get(VERSION_KEY, 1) if is_resuming else CORPUS_VERSION
    identity[VERSION_KEY] = version
    with Corpus(files._replace(version=version), run.path) as corpus:
        user_dev = read_dev_set(data, corpus)
        dev = user_dev or _hold_out_dev_set(corpus)
        if version > 1 or not user_dev:
            _drop_dev_duplicates(corpus, dev)
        settings = replace(settings, data=resolve_languages(data, corpus, dev, languages))
        if tokenizer and tokenizer.is_pretrained:
            initial = _adapt_model(settings, initial, corpus)
            tokenizer = initial.tokenizer
        identity["training text"] = corpus.fingerprint
        identity["dev text"] = dev_set.compute_fingerprint(dev)
        run.check_resumable(identity)
        threads = settings.training.threads or os.cpu_count() or 1
        if tokenizer is None:
            _log.info(f"learning a vocabulary from {corpus.pair_count:,} pairs")
            # A fixed seed, so that runs that differ only in `training.seed` share a vocabulary.
            tokenizer = Tokenizer.train(corpus.sample_lines(0), settings.model.vocabulary, threads)
        options = settings.model.max_length, data.max_ratio, data.term_marks
        store_identity = StoreIdentity(corpus.fingerprint, tokenizer.fingerprint, *options)
        if not is_store_current(run.cache, store_identity):
            _log.info(f"tokenising {corpus.pair_count:,} pairs")
            preprocess = partial(protect_pairs, initial)
            build_store(run.cache, corpus, tokenizer, store_identity, threads, preprocess)
    if not user_dev:
        for name, lines in zip(("dev.src", "dev.tgt"), dev, strict=True):
            replace_file(run.cache / name, encode_lines(lines))
    if not (is_resuming and run.lexicon.exists()):
        _write_lexicon(run, tokenizer, initial, threads)

    identity["tokenizer model"] = tokenizer.fingerprint
    run.check_resumable(identity)
    run.write_identity(identity)
    replace_file(run.tokenizer, tokenizer.serialized)
    replace_file(run.config, settings.to_toml().encode(errors="replace"))
    return PreparedRun(settings, *dev)


def _adapt_model(settings: Settings, initial: SavedModel | None, corpus: Corpus) -> SavedModel:
    """Gives a pretrained model the prompt and the characters for `corpus`, but no new weights."""
    if not initial or settings.objective.name != "autoregressive":
        raise SrcmtmError("a pretrained model needs --init-model and --objective autoregressive")
    languages = settings.data.src_lang, settings.data.tgt_lang
    initial = select_languages(initial, settings.training.init_model, languages)
    return replace(initial, tokenizer=extend_tokenizer(initial.tokenizer, corpus.iter_chunks()))


def _hold_out_dev_set(corpus: Corpus) -> ParallelLines:
    dev = dev_set.hold_out_dev_set(corpus)
    _log.info(f"held out {len(dev[0]):,} pairs as the dev set")
    return dev


def _drop_dev_duplicates(corpus: Corpus, dev: ParallelLines) -> None:
    duplicates = dev_set.find_duplicates(dev, corpus)
    corpus.keep_mask &= ~duplicates
    if not corpus.pair_count:
        raise SrcmtmError(
            f"every pair of {corpus.files} is in the dev set too, so its score would mean nothing: "
            "give other dev files, or none"
        )
    if duplicates.any():
        _log.info(f"dropped {duplicates.sum():,} training pairs that share a side with a dev pair")


def _write_lexicon(
    run: RunDirectory, tokenizer: Tokenizer, initial: SavedModel | None, threads: int
) -> None:
    run.lexicon.unlink(missing_ok=True)
    if initial and not initial.lexicon:
        return  # The initial model may know many more words than this corpus has.
    _log.info("aligning the pieces, for the decoder's shortlist")
    lexicon = train_lexicon(TokenStore(run.cache), tokenizer.size, threads)
    if initial and initial.lexicon:
        lexicon = lexicon.merge(initial.lexicon)
    write_lexicon(run.lexicon, lexicon, tokenizer)
