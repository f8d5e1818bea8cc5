"""srcmtm demo"""

import tempfile
from pathlib import Path
from typing import Annotated

from typer import Option

from srcmtm.building.settings import BuildRequest
from srcmtm.cli import options
from srcmtm.cli.build import run_build
from srcmtm.data.synthetic import write_corpus
from srcmtm.text.lines import read_lines

_PAIRS = {"train": 8000, "dev": 300, "mono": 8000, "test": 4}
_SETTINGS = {"teacher.training.max_updates": 500, "student.training.max_updates": 400}


def demo(
    out: Annotated[
        Path | None, Option(help="Keep the build here. By default nothing is kept.")
    ] = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
) -> None:
    """Build a tiny model from a synthetic corpus, translate with it, and print its BLEU.

    \b
    Example:
      srcmtm demo --out demo
    """
    print("Building from a synthetic English-German corpus, made up by a grammar.", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch)
        write_corpus(corpus, _PAIRS)
        files = {"src": "train.en", "tgt": "train.de", "dev_src": "dev.en", "dev_tgt": "dev.de"}
        training = options.given(device=device, precision=precision, threads=threads)
        overrides = {f"data.{name}": corpus / file for name, file in files.items()}
        overrides |= {f"training.{name}": value for name, value in training.items()}
        overrides["build.mono"] = corpus / "mono.en"
        request = BuildRequest("tiny", None, overrides | _SETTINGS)
        outcome = run_build(request, out or corpus / "build")
        sources = read_lines(corpus / "test.en")
        translations = options.load_translator(outcome.model, device, None, threads).translate(
            sources
        )
    for source, translation in zip(sources, translations, strict=True):
        print(f"\n  {source}\n  {translation}")
    print(f"\n{outcome}")
