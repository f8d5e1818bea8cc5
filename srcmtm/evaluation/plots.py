"""The report's plots, as inline SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def plot_bleu(
    series: Mapping[str, Sequence[dict[str, Any]]], x_key: str, x_label: str, y_label: str
) -> str:
    """Plots one line of BLEU against `x_key` per series. Names are written as escaped text."""
    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        figure, buffer = Figure(figsize=(8, 3.4), layout="constrained"), io.StringIO()
        axes = figure.subplots()
        for rows in series.values():
            axes.plot([row[x_key] for row in rows], [row["bleu"] for row in rows], "o-", ms=4)
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid(alpha=0.3)
        axes.legend(axes.lines, series, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        metadata = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(buffer, format="svg", metadata=metadata)
    svg = buffer.getvalue()
    return svg[svg.index("<svg") :]
