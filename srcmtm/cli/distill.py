"""srcmtm distill"""

import logging
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from srcmtm.cli import options
lazy from srcmtm.building.distillation import check_output_paths, distill_file
lazy from srcmtm.building.teachers import load_teacher
lazy from srcmtm.common.devices import set_thread_count
lazy from srcmtm.text.languages import choose_language
lazy from srcmtm_kernels.backend import keep_freed_memory


@options.add_decoding_flags
def run_command(
    decoding: dict[str, Any],
    model: Annotated[str, Option(help="A srcmtm, Hugging Face or CTranslate2 translation model.")],
    src: Annotated[Path, Option(help="The source text.")],
    out: Annotated[Path, Option(help="The output file. Repeat the command to resume.")],
    src_lang: Annotated[str | None, Option(help="By default, the suffix of --src.")] = None,
    tgt_lang: Annotated[str | None, Option(help="By default, the suffix of --out.")] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
) -> None:
    """Write a teacher's translations of a corpus, to train on.

    \b
    Example:
      srcmtm distill --model teacher --src train.en --out distilled.de
      srcmtm distill --model google-t5/t5-small --src train.en --out distilled.de
    """
    check_output_paths(out, src)  # Rejects an invalid --out before the model loads.
    languages = choose_language(src_lang, src, flag="--src-lang"), choose_language(tgt_lang, out)
    set_thread_count(threads or 0)
    keep_freed_memory()
    keywords = options.drop_none(device=device, precision=precision)
    line_count = distill_file(load_teacher(model, languages, **keywords), src, out, **decoding)
    logging.getLogger("srcmtm").info(f"{line_count:,} lines are in {out}")
