"""srcmtm report"""

from pathlib import Path
from typing import Annotated

from typer import Option

from srcmtm.cli import options
from srcmtm.common.errors import SrcmtmError
from srcmtm.text.lines import read_test_set
lazy from srcmtm.evaluation import report
lazy from srcmtm.search.options import SearchOptions
lazy from srcmtm.translation.translator import Translator


def run_command(
    model: Annotated[list[Path], Option(help="A model or run; repeat it, the baseline first.")],
    src: Annotated[Path, Option(help="The source text.")],
    ref: Annotated[Path, Option(help="The reference translations.")],
    out: Annotated[Path, Option(help="The directory for the report and the translations.")],
    example: Annotated[int | None, Option(help="The line whose refinement is shown.")] = None,
    dev_bleu: Annotated[float | None, Option(help="Report the FLOPs to this dev BLEU.")] = None,
    train_src: Annotated[Path | None, Option(help="A training corpus's source text.")] = None,
    train_tgt: Annotated[
        list[Path] | None, Option(help="Its translation; repeat it to compare raw and distilled.")
    ] = None,
    length_beam: Annotated[int, Option(help="Lengths to try, ℓ.")] = 5,
    iterations: Annotated[
        list[int] | None, Option(min=1, max=1000, help="A Mask-Predict T; repeat it (1, 4, 10).")
    ] = None,
    src_lang: options.Language = None,
    tgt_lang: options.Language = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
) -> None:
    """Compare models in one HTML page, with the results as JSON.

    \b
    Example:
      srcmtm report --model teacher --model student \\
        --src test.en --ref test.de --out report
    """
    SearchOptions(length_beam=length_beam)  # Checks the range.
    if bool(train_src) != bool(train_tgt):
        raise SrcmtmError("give both --train-src and --train-tgt, or neither")
    sources, targets = read_test_set(src, ref)
    report.check_report_directory(out, [src, ref, train_src, *(train_tgt or ())])
    corpora = report.compare_corpora(train_src, train_tgt) if train_src and train_tgt else []

    def load(path: Path) -> Translator:  # As a string, the path may be a Hugging Face id.
        return options.load_translator(str(path), device, precision, threads, src_lang, tgt_lang)

    results = report.compare_models(
        model, load, sources, targets, length_beam, example, dev_bleu, iterations
    )
    print(report.write_report(results | {"corpora": corpora}, out))
