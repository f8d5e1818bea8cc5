"""Writes the student's text (the teacher's translations, and variants), and trains the student."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from srcmtm.building.context import BuildContext
from srcmtm.building.directory import FilePair, get_file_pair
from srcmtm.building.schedule import BYTES_PER_TOKEN
from srcmtm.building.settings import STUDENT
from srcmtm.building.teachers import is_pretrained
from srcmtm.building.variants import VariantGenerator
from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import create_directory_atomically, replace_file
from srcmtm.common.progress import ProgressLogger
from srcmtm.data.corpus import Corpus, CorpusFiles, ParallelLines
from srcmtm.text.lines import encode_lines, read_parallel
from srcmtm.text.tokenizer import Tokenizer
from srcmtm.translation.translator import Translator

_SAMPLE_PAIRS = 30_000
_TEXT_FILES = "distilled.src", "distilled.tgt", "variants.src", "variants.tgt"
_log = logging.getLogger("srcmtm")


def run_stage(context: BuildContext) -> None:
    directory, group = context.directory, context.group
    group.run_on_rank_zero(lambda: _write_text(context))
    files = [get_file_pair(directory.student_text, "distilled")]
    if is_pretrained(context.teacher) and context.corpus.pairs:
        files.append(get_file_pair(directory.data, "train"))  # This teacher did not train on them.
    fixed = _choose_initialization(context, files)
    variant_files = get_file_pair(directory.student_text, "variants")
    fixed["data.term_marks"] = group.run_on_rank_zero(lambda: variant_files[0].stat().st_size > 0)
    if fixed["data.term_marks"]:
        files.append(variant_files)

    def create_plan() -> dict[str, Any]:
        token_count = round(sum(path.stat().st_size for _, path in files) / BYTES_PER_TOKEN) + 1
        teacher_token_count = context.corpus.tokens if "training.init_model" in fixed else 0
        return context.planner.plan_student(token_count, teacher_token_count)

    context.train_model(STUDENT, create_plan, files, fixed)


def _write_text(context: BuildContext) -> None:
    if context.directory.student_text.exists():
        return
    shards, variants = context.directory.list_shards(), None
    sample, pair_count = _subsample_pairs(shards)
    if not pair_count:
        raise SrcmtmError("the teacher has translated every source as an empty line")
    if context.request.build.variants:
        variants = VariantGenerator(sample, context.seed, context.thread_count)
    progress = ProgressLogger("pairs", pair_count)
    with ExitStack() as stack:
        staging = stack.enter_context(create_directory_atomically(context.directory.student_text))
        files = [stack.enter_context((staging / name).open("wb")) for name in _TEXT_FILES]
        for sources, targets in _read_shards(shards):
            pairs = variants.generate_pairs(sources, targets) if variants else []
            sides = sources, targets, *zip(*pairs, strict=True)
            for file, lines in zip(files, sides, strict=False):
                file.write(encode_lines(lines))
            progress.advance(len(sources))


def _subsample_pairs(shards: Sequence[FilePair]) -> tuple[ParallelLines, int]:
    """Returns up to about _SAMPLE_PAIRS evenly spaced pairs, and the total pair count."""
    sample: ParallelLines = [], []
    pair_count = 0
    for sources, targets in _read_shards(shards):
        stride = max(1, round(len(sources) * len(shards) / _SAMPLE_PAIRS))
        sample[0].extend(sources[::stride])
        sample[1].extend(targets[::stride])
        pair_count += len(sources)
    return sample, pair_count


def _read_shards(shards: Sequence[FilePair]) -> Iterator[ParallelLines]:
    """Skips the pairs whose translation is empty."""
    for shard in shards:
        sources, targets = read_parallel(*shard)
        yield list(compress(sources, targets)), list(filter(None, targets))


def _choose_initialization(context: BuildContext, files: Sequence[FilePair]) -> dict[str, Any]:
    """Returns settings that copy the teacher's weights if the shapes match, or else a new model."""
    request, teacher = context.request, context.teacher
    settings = request.get_settings(STUDENT)
    if settings.training.init_model:
        return {}
    config = settings.model
    if isinstance(teacher, Translator) and not is_pretrained(teacher):
        config = request.get_student_config(teacher.saved.config)
        layer_count = settings.training.init_decoder_layers or config.decoder_layers
        max_layers = teacher.saved.config.decoder_layers
        has_same_sizes = replace(config, decoder_layers=max_layers) == teacher.saved.config
        if has_same_sizes and layer_count <= max_layers:
            path = request.build.teacher or context.directory.teacher
            return {"training.init_model": path, "training.init_decoder_layers": layer_count}
        _log.info("the student's sizes are not its teacher's, so it starts from random weights")
    train_tokenizer = partial(_train_tokenizer, context, files, config.vocabulary)
    tokenizer = settings.data.tokenizer or context.group.run_on_rank_zero(train_tokenizer)
    sizes = {f"model.{name}": value for name, value in asdict(config).items()}
    return sizes | {"data.tokenizer": tokenizer}


def _train_tokenizer(context: BuildContext, files: Sequence[FilePair], size: int) -> Path:
    """`files` exclude the variants, whose emoji and capitals would waste vocabulary entries."""
    path = context.directory.student_text / f"tokenizer-{size}.model"
    if not path.exists():
        sources, targets = zip(*files, strict=True)
        with Corpus(CorpusFiles(sources, targets, (), context.languages), path.parent) as corpus:
            tokenizer = Tokenizer.train(corpus.sample_lines(0), size, context.thread_count)
        replace_file(path, tokenizer.serialized)
    return path
