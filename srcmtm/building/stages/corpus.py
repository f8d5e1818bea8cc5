"""Turns the user's files into clean pairs, a dev set and the sources to distil."""

import logging
from contextlib import ExitStack
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from srcmtm.building.cleaning import DropReason, PairFilter, mask_first_occurrences
from srcmtm.building.context import BuildContext
from srcmtm.building.directory import CorpusSummary, get_file_pair, write_shards
from srcmtm.building.schedule import BYTES_PER_TOKEN
from srcmtm.building.settings import TEACHER, BuildRequest
from srcmtm.building.teachers import get_fingerprint, get_languages
from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import create_directory_atomically
from srcmtm.common.resumption import check_identity
from srcmtm.data import dev_set
from srcmtm.data.corpus import (
    CORPUS_VERSION,
    EMPTY_HASH,
    VERSION_KEY,
    Corpus,
    CorpusFiles,
    ParallelLines,
)
from srcmtm.data.store import format_drop_counts
from srcmtm.pretrained.ctranslate import CTranslateTeacher
from srcmtm.pretrained.loading import read_model
from srcmtm.text.languages import get_base_language
from srcmtm.text.lines import encode_lines
from srcmtm.training import inputs

_log = logging.getLogger("srcmtm")


def run_stage(context: BuildContext) -> None:
    record = context.record
    record.identity, record.corpus = context.group.run_on_rank_zero(lambda: _prepare_data(context))


def get_input_files(request: BuildRequest) -> tuple[CorpusFiles | None, CorpusFiles | None]:
    """Checks that the inputs exist, and returns the parallel and the monolingual files."""
    data, build = request.shared.data, request.build
    mono = CorpusFiles(build.mono, languages=inputs.parse_languages(data))
    mono.check_existence()
    if data.src or data.tgt or data.input or not build.mono:
        return inputs.get_training_files(data), mono if build.mono else None
    if not build.teacher:
        raise SrcmtmError("--mono alone needs a --teacher; or else give parallel text too")
    inputs.get_dev_files(data).check_existence()
    return None, mono


def _prepare_data(context: BuildContext) -> tuple[dict[str, Any], dict[str, Any]]:
    """Checks the request against the record, and returns the record's `identity` and `corpus`."""
    request, directory, record = context.request, context.directory, context.record
    identity = request.build.get_identity() | {"training.seed": context.seed}
    if TEACHER in record.finished:
        identity |= request.get_teacher_identity()
    check_identity(directory.path, "build", record.identity, identity)
    version = record.identity.get(VERSION_KEY, 1) if record.identity else CORPUS_VERSION
    identity[VERSION_KEY] = version
    with ExitStack() as stack:
        parallel, mono = (
            stack.enter_context(Corpus(files._replace(version=version), directory.path))
            if files
            else None
            for files in get_input_files(request)
        )
        corpora = [corpus for corpus in (parallel, mono) if corpus]
        dev = inputs.read_dev_set(request.shared.data, corpora[0])
        languages = _resolve_languages(context, corpora, dev)
        identity |= {
            "training text": parallel.fingerprint if parallel else "",
            "text of --mono": mono.fingerprint if mono else "",
            "dev text": dev_set.compute_fingerprint(dev) if dev else "",
            "pair of languages": " ".join(languages),
            "given teacher": get_fingerprint(context.teacher) if request.build.teacher else "",
        }
        check_identity(directory.path, "build", record.identity, identity)
        if not directory.data.exists():
            if request.build.teacher and isinstance(context.teacher, CTranslateTeacher):
                context.teacher.try_translate([])  # Loads it, so that it fails before long work.
            with create_directory_atomically(directory.data) as staging:
                summary = _write_data(context, corpora, dev, languages, staging)
                record.identity, record.corpus = record.identity | identity, asdict(summary)
                directory.write_record(record)
            if summary.dropped:
                path = directory.data / "dropped.tsv"
                _log.info(f"dropped {format_drop_counts(summary.dropped)}; they are in {path}")
            suffix = f", and {summary.sources:,} sources to distil" * request.build.student
            _log.info(f"{summary.pairs:,} pairs to train on, {summary.dev_pairs:,} for dev{suffix}")
    return record.identity, record.corpus


def _resolve_languages(
    context: BuildContext, corpora: list[Corpus], dev: ParallelLines | None
) -> tuple[str, str]:
    """Falls back to the teacher's languages if neither the flags nor the files specify them."""
    request, primary, inherited = context.request, corpora[0], ("", "")
    if len({get_base_language(corpus.languages[0]) for corpus in corpora} - {""}) > 1:
        raise SrcmtmError(
            f"--mono must be in the source language, {primary.languages[0]}, but the name of "
            f"{corpora[1].files} indicates another. If the text is correct, give --src-lang"
        )
    if initial_model := request.shared.training.init_model:
        metadata = read_model(initial_model).metadata
        inherited = metadata.source_language, metadata.target_language
    sample = dev or next(primary.iter_chunks())
    data = inputs.resolve_languages(request.shared.data, primary, sample, inherited)
    if request.build.teacher:
        context.teacher = context.load_model(request.build.teacher, (data.src_lang, data.tgt_lang))
        data = inputs.resolve_languages(data, primary, sample, get_languages(context.teacher))
    return data.src_lang, data.tgt_lang


def _write_data(
    context: BuildContext,
    corpora: list[Corpus],
    dev: ParallelLines | None,
    languages: tuple[str, str],
    directory: Path,
) -> CorpusSummary:
    """`corpora` holds the parallel corpus, the monolingual corpus, or both in that order."""
    primary, pair_count, token_count = corpora[0], 0, 0
    dropped_counts: dict[str, int] = {}
    if primary.has_targets:
        dev, dropped_counts = _write_pairs(context, primary, dev, directory)
        pair_count = primary.pair_count
        token_count = round((directory / "train.tgt").stat().st_size / BYTES_PER_TOKEN)
    dev = dev or dev_set.hold_out_dev_set(primary)
    for path, lines in zip(get_file_pair(directory, "dev"), dev, strict=True):
        if any(lines):
            path.write_bytes(encode_lines(lines))
    _deduplicate_sources(corpora, dev)
    if not (source_count := sum(corpus.pair_count for corpus in corpora)):
        raise SrcmtmError(f"every line of {primary.files} is empty, or is in the dev set too")
    blocks = (sources for corpus in corpora for sources, _ in corpus.iter_chunks())
    write_shards(directory, "sources", chain.from_iterable(blocks), source_count)
    counts = pair_count, token_count, source_count, len(dev[0])
    return CorpusSummary(*languages, *counts, any(dev[1]), dropped_counts)


def _write_pairs(
    context: BuildContext, corpus: Corpus, dev: ParallelLines | None, directory: Path
) -> tuple[ParallelLines, dict[str, int]]:
    """Returns the dev set, and the count of dropped pairs for each reason."""
    pair_filter = PairFilter(corpus)
    pair_filter.drop_empty()
    if context.request.build.clean:
        pair_filter.drop_noisy(context.thread_count)
    dev = dev or dev_set.hold_out_dev_set(corpus)
    pair_filter.drop_pairs(dev_set.find_duplicates(dev, corpus), DropReason.LIKE_A_DEV_PAIR)
    if not corpus.pair_count:
        raise SrcmtmError(f"every pair of {corpus.files} is empty, or is in the dev set too")
    pair_filter.write_dropped(directory / "dropped.tsv")
    source_path, target_path = get_file_pair(directory, "train")
    with source_path.open("wb") as source_file, target_path.open("wb") as target_file:
        for sources, targets in corpus.iter_chunks():
            source_file.write(encode_lines(sources))
            target_file.write(encode_lines(targets))
    return dev, pair_filter.count_dropped()


def _deduplicate_sources(corpora: list[Corpus], dev: ParallelLines) -> None:
    """Also excludes empty sources and those of the dev set, which --mono may contain."""
    excluded = np.append(corpora[0].hash_lines(dev[0]), np.uint64(EMPTY_HASH))
    hashes = np.concatenate([excluded, *(corpus.hashes[0][corpus.keep_mask] for corpus in corpora)])
    is_first, offset = mask_first_occurrences(hashes), len(excluded)
    for corpus in corpora:
        indices = np.flatnonzero(corpus.keep_mask)
        corpus.keep_mask[indices] = is_first[offset : offset + len(indices)]
        offset += len(indices)
