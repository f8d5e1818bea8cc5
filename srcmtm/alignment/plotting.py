"""A plot of the alignment matrix of one sentence pair."""

import io
import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure

from srcmtm.alignment.aligner import Aligner
from srcmtm.common.errors import SrcmtmError
from srcmtm.common.files import OutputFile

_MAX_INCHES = 30


def plot_alignment(
    aligner: Aligner, source: str, target: str, output: OutputFile, **options: object
) -> None:
    """Draws posteriors as shades and links as dots. The suffix of `output` selects the format."""
    (alignment,) = aligner.align([source], [target], **options)
    soft_options = options | {"symmetrize": "posterior", "threshold": 0.005}
    (soft_alignment,) = aligner.align([source], [target], **soft_options)
    rows, columns = (list(map(_to_label, line.split(" "))) for line in (source, target))
    posteriors = np.zeros((len(rows), len(columns)))
    for link, posterior in zip(soft_alignment.links, soft_alignment.posteriors, strict=True):
        posteriors[link] = posterior
    cell_size, path = min(0.28, _MAX_INCHES / max(posteriors.shape)), output.path
    # Labels are literal text: no math parsing, and an SVG uses the viewer's fonts.
    style: Any = {"text.parse_math": False, "svg.fonttype": "none", "font.size": 36 * cell_size}
    with matplotlib.rc_context(style | {"font.family": find_fonts(f"{source} {target}", path)}):
        figure = Figure(figsize=(cell_size * len(columns), cell_size * len(rows)))
        axes = figure.add_axes((0, 0, 1, 1))
        axes.imshow(posteriors, cmap="Blues", vmin=0, vmax=1.3, interpolation="none")
        y, x = np.reshape(alignment.links, (-1, 2)).T
        axes.scatter(x, y, (20 * cell_size) ** 2, "black")
        axes.set_xticks(range(len(columns)), columns, rotation=90)
        axes.set_yticks(range(len(rows)), rows)
        axes.tick_params(length=0, labeltop=True, labelbottom=False)
        content = io.BytesIO()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # Only for SVG, which embeds no glyphs.
            figure.savefig(content, format=path.suffix[1:].lower(), bbox_inches="tight", dpi=120)
    output.write(content.getvalue())


def find_fonts(text: str, path: Path) -> list[str]:
    """Returns installed font families that together cover `text`. An SVG needs none."""
    if path.suffix.lower() == ".svg":
        return ["sans-serif"]
    missing, families = {ord(character) for character in text if character.isprintable()}, []
    regular_fonts = {
        font.name: font.fname
        for font in font_manager.fontManager.ttflist
        # Last Resort maps every character to a placeholder box.
        if (font.style, font.weight) == ("normal", 400) and not font.name.startswith("Last Resort")
    }
    default_font = font_manager.findfont(font_manager.FontProperties(["sans-serif"]))
    for family, file in [("sans-serif", default_font), *sorted(regular_fonts.items())]:
        if covered := missing & font_manager.get_font(file).get_charmap().keys():
            families.append(family)
            missing -= covered
        if not missing:
            return families
    raise SrcmtmError(f"no installed font has {chr(min(missing))!r}: give --picture an .svg file")


def _to_label(word: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in word[:40])
