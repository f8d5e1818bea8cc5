"""Translates the shards of sources with the teacher. Rank r takes every world_size-th shard."""

from collections.abc import Generator
from contextlib import closing

from srcmtm.building.context import BuildContext, BuildStopped
from srcmtm.building.directory import FilePair
from srcmtm.building.distillation import iter_distillation
from srcmtm.building.teachers import get_corpus_options
from srcmtm.common.progress import ProgressLogger


def run_stage(context: BuildContext) -> None:
    group, stop_condition = context.group, context.stop_condition
    pending = group.run_on_rank_zero(lambda: _list_pending_files(context))
    steps = _translate_files(context, pending[group.rank :: group.world_size])
    with stop_condition.handle_signals(), closing(steps):
        is_stopped = any(stop_condition.is_met() for _ in steps)
        if any(group.all_gather(is_stopped)):
            raise BuildStopped


def _list_pending_files(context: BuildContext) -> list[FilePair]:
    context.directory.distilled.mkdir(exist_ok=True)
    dev_files = [] if context.corpus.has_references else [context.dev_files]
    return [pair for pair in context.directory.list_shards() + dev_files if not pair[1].exists()]


def _translate_files(context: BuildContext, files: list[FilePair]) -> Generator[int]:
    progress = ProgressLogger("lines", sum(path.read_bytes().count(b"\n") for path, _ in files))
    for source_path, output_path in files:
        options = get_corpus_options(context.teacher, context.request.build.beam)
        yield from iter_distillation(context.teacher, source_path, output_path, options, progress)
