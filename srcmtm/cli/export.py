"""srcmtm export"""

import logging
from pathlib import Path
from typing import Annotated

from typer import Option

from srcmtm.cli import options
lazy from srcmtm.model.folder import MODEL_FILES
lazy from srcmtm.runtime.cpu.export import export


def run_command(
    model: options.Model,
    out: Annotated[Path, Option(help="The output directory: new, empty, or an earlier export.")],
    src_lang: options.Language = None,
    tgt_lang: options.Language = None,
) -> None:
    """Write a model in int8, which is small and runs without torch.

    \b
    Example:
      srcmtm export --model run --out en-de
    """
    export(model, out, src_lang=src_lang, tgt_lang=tgt_lang)
    size = sum((out / name).stat().st_size for name in MODEL_FILES if (out / name).exists())
    logging.getLogger("srcmtm").info(f"the exported model is in {out} ({size / 1e6:,.1f} MB)")
