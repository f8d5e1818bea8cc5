"""Adds recombined sources to a small corpus, and translates them."""

import logging

from srcmtm.building.context import BuildContext
from srcmtm.building.directory import write_shards
from srcmtm.building.recombination import recombine_lines
from srcmtm.building.stages import distillation
from srcmtm.common.files import create_directory_atomically
from srcmtm.text.lines import read_lines

_LARGE_CORPUS_SOURCES = 100_000
_LINES_PER_SOURCE, _MAX_LINES = 4, 200_000
_log = logging.getLogger("srcmtm")


def run_stage(context: BuildContext) -> None:
    trial = context.record.trial
    if context.corpus.sources >= _LARGE_CORPUS_SOURCES:
        _log.info("the corpus is large enough without them")
    # A stored trial that rejected them still applies, or the student's text would change.
    elif not trial or trial["with"] > trial["without"]:
        context.group.run_on_rank_zero(lambda: _write_sources(context))
        distillation.run_stage(context)


def _write_sources(context: BuildContext) -> None:
    directory = context.directory
    if directory.recombined.exists():
        return
    sources = [line for path, _ in directory.list_shards() for line in read_lines(path)]
    line_count = min(_LINES_PER_SOURCE * context.corpus.sources, _MAX_LINES)
    lines = recombine_lines(sources, line_count, context.seed, read_lines(context.dev_files[0]))
    _log.info(f"translating {len(lines):,} recombined sources")
    with create_directory_atomically(directory.recombined) as staging:
        write_shards(staging, "recombined", lines, len(lines))
