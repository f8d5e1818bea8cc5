"""srcmtm align"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option
lazy from rich.console import Console
lazy from rich.progress import Progress

from srcmtm.alignment.methods import METHODS, get_method
from srcmtm.alignment.options import SYMMETRIZATIONS, LinkOptions
from srcmtm.cli import options
from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import OutputFile
from srcmtm.text.lines import compress_for_path, encode_lines
lazy from srcmtm.alignment import links, plotting, storage
lazy from srcmtm.alignment.aligner import Aligner, load_encoder
lazy from srcmtm.alignment.bitext import Bitext

_IMAGE_SUFFIXES = (".svg", ".png", ".pdf")


class LinkFormat(StrEnum):
    PHARAOH = "pharaoh"
    JSONL = "jsonl"


def run_command(
    src: Annotated[Path | None, Option(help="Tokenised source text.")] = None,
    tgt: Annotated[Path | None, Option(help="Its tokenised translation.")] = None,
    input: Annotated[Path | None, Option(help="Or `source ||| target` lines; - is stdin.")] = None,
    method: Annotated[str | None, Option(help=f"{', '.join(METHODS)}; joint by default.")] = None,
    encoder: Annotated[str | None, Option(help="A multilingual BERT, for better links.")] = None,
    direction: Annotated[str | None, Option(help="both (the default), forward or reverse.")] = None,
    symmetrize: Annotated[str | None, Option(help=f"{', '.join(SYMMETRIZATIONS)}.")] = None,
    threshold: Annotated[float | None, Option(help="Keep the links above this posterior.")] = None,
    output_format: Annotated[
        LinkFormat, Option("--format", help="jsonl adds posteriors and a score for each pair.")
    ] = LinkFormat.PHARAOH,
    gold: Annotated[Path | None, Option(help="Gold links of the first pairs, for scoring.")] = None,
    model: Annotated[Path | None, Option(help="A saved model, instead of training.")] = None,
    save: Annotated[Path | None, Option(help="The file to save the model in.")] = None,
    lexicon: Annotated[Path | None, Option(help="Write `target source probability` lines.")] = None,
    picture: Annotated[Path | None, Option(help="Plot one pair to .svg, .png or .pdf.")] = None,
    line: Annotated[int, Option(min=1, help="The pair that --picture shows.")] = 1,
    device: options.Device = None,
    threads: options.Threads = None,
) -> None:
    """Align words, and print Pharaoh links.

    \b
    Example:
      srcmtm align --src corpus.en --tgt corpus.fr > links
    """
    keywords = options.drop_none(direction=direction, symmetrize=symmetrize, threshold=threshold)
    link_options, method_name = LinkOptions(**keywords), method or "joint"
    get_method(method_name)  # Rejects an unknown name before any input is read.
    if model and method:
        raise SrcmtmError("a saved model has its own method: give --model or --method")
    if picture and picture.suffix.lower() not in _IMAGE_SUFFIXES:
        raise SrcmtmError(f"--picture must end in one of {', '.join(_IMAGE_SUFFIXES)}")
    input_paths = [src, tgt, None if str(input) == "-" else input, gold, model]
    if save:
        storage.check_model_path(save, [*input_paths, lexicon, picture])
    if lexicon:
        OutputFile(lexicon, "lexicon").check([*input_paths, picture])
    if picture:
        OutputFile(picture, "picture").check(input_paths)
    device, threads = device or "auto", threads or 0
    aligner = (
        Aligner.load(model, threads=threads, encoder=encoder, device=device) if model else None
    )
    gold_links, bitext = links.read_gold(gold) if gold else [], _read_bitext(src, tgt, input)
    if gold:
        links.check_gold(gold, gold_links, bitext.source.lengths, bitext.target.lengths)
    if picture:
        if line > bitext.pair_count:
            raise SrcmtmError(f"--line must be from 1 to {bitext.pair_count}, not {line}")
        source, target = (text.get_sentence(line - 1) for text in bitext)
        plotting.find_fonts(f"{source} {target}", picture)  # Fails before training, if at all.

    word_encoder = None if aligner else load_encoder(encoder, device, threads)
    stages = () if aligner else get_method(method_name, bitext.pair_count).stages
    total = bitext.pair_count * (1 + sum(stage.iterations for stage in stages))
    predicted_links: list[list[links.Link]] = []
    with _show_progress(total) as advance:
        aligner = aligner or Aligner.train_on_bitext(
            bitext, method_name, threads, advance, word_encoder
        )
        # The files are written first, in case the reader of stdout closes it early.
        if save:
            aligner.save(save)
        if lexicon:
            rows = encode_lines("{} {} {:.6g}".format(*row) for row in aligner.lexical_table())
            OutputFile(lexicon, "lexicon").write(compress_for_path(lexicon, rows))
        if picture:
            image_file = OutputFile(picture, "picture")
            plotting.plot_alignment(aligner, source, target, image_file, **keywords)
        for batch in aligner.iter_links(bitext, link_options):
            advance(len(batch.link_counts))
            is_jsonl = output_format == LinkFormat.JSONL
            options.print_lines(batch.format_jsonl() if is_jsonl else batch.format_pharaoh())
            if len(predicted_links) < len(gold_links):
                predicted_links += [alignment.links for alignment in batch.iter_alignments()]
    if gold:
        logging.getLogger("srcmtm").info(links.accuracy(predicted_links, gold_links))


def _read_bitext(source: Path | None, target: Path | None, joined: Path | None) -> Bitext:
    if source and target and not joined:
        return Bitext.read(source, target)
    if joined and not (source or target):
        return Bitext.read_joined(Path("/dev/stdin") if str(joined) == "-" else joined)
    raise SrcmtmError("give either --src and --tgt, or --input")


@contextmanager
def _show_progress(total: int) -> Iterator[Callable[[int], object]]:
    """Shows a bar only if stderr is a terminal and stdout is not."""
    if not sys.stderr.isatty() or sys.stdout.isatty():
        yield bool
        return
    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("aligning", total=total)
        yield lambda pair_count: bar.advance(task, pair_count)
