"""The look that all figures share.

Margins are fixed in inches: matplotlib's layout engines would draw each figure twice.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

from lowkey.console import printable

# Petroff's ten colours for colour-blind readers (matplotlib's "petroff10"), each with a shape too.
COLOURS = "#3f90da #ffa90e #bd1f01 #94a4a2 #832db6 #a96b59 #e76300 #b9ac70 #717581 #92dadd".split()  # noqa: SIM905
MARKERS = "os^DvP<X>*"
INK, GREY = "#24292f", "#6e7781"
WIDTH, RIGHT, TOP = 4.2, 0.2, 0.12
LEGEND_ROW = 0.19
MISSING_GLYPH = r"Glyph \d+ .* missing from|Matplotlib currently does not support"

Legend = Sequence[tuple[str, dict[str, Any]]]  # a label, and the style of its line

_CJK_FONTS = {"Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"}
_STYLE = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,  # a class may be called "$5 to $10"
    "axes.edgecolor": GREY,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8ebee",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "xtick.labelsize": 9,
    "ytick.labelsize": 9,
    "lines.markersize": 4.5,
    "legend.fontsize": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "svg.hashsalt": "lowkey",
    "pdf.fonttype": 42,
}


@contextmanager
def house_style() -> Iterator[None]:
    """Figures are built and saved within this. The caller's own settings return afterwards."""
    fallbacks = sorted(_CJK_FONTS & set(fontManager.get_font_names()))
    styles: Any = ["default", _STYLE, {"font.family": ["sans-serif", *fallbacks]}]
    with matplotlib.style.context(styles), warnings.catch_warnings():
        warnings.filterwarnings("ignore", MISSING_GLYPH)  # the browser has fonts of its own
        yield


def series(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def _inches(label: str) -> float:
    return text_to_path.get_text_width_height_descent(label, FontProperties(size=9), False)[0] / 72


def shorten(name: str, inches: float) -> str:
    """`name` as a label of at most that width. Both ends stay, as names often share one."""
    name = " ".join(printable(name).replace("\ufffe", "").replace("\uffff", "").split())
    label, kept = name, len(name)
    while (width := _inches(label[:200])) > inches and kept > 2:
        kept = max(2, min(kept - 1, int(min(kept, 200) * inches / width)))
        label = name[: kept - kept // 2].rstrip() + "…" + name[-(kept // 2) :].lstrip()
    return label


def class_labels(classes: Sequence[str], shown: Sequence[int], inches: float) -> list[str]:
    """Short names, led by their numbers if they would otherwise look alike."""
    labels = [shorten(classes[index], inches) for index in shown]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{index} {shorten(classes[index], inches - 0.3)}" for index in shown]


def margin_for(labels: Sequence[str]) -> float:
    return 0.42 + max(map(_inches, labels))


def canvas(
    xlabel: str,
    ylabel: str,
    legend: Legend = (),
    *,
    left: float = 0.85,
    right: float = RIGHT,
    bottom: float = 0.52,
    height: float = 2.35,
) -> tuple[Figure, Axes]:
    """A figure with axes `height` inches tall, and its legend above them, clear of the data."""
    labels = [shorten(label, WIDTH - 0.6) for label, _ in legend]
    column_width = 0.48 + max(map(_inches, labels), default=0)
    columns = max(1, int(WIDTH / column_width))
    total = bottom + height + TOP + LEGEND_ROW * -(-len(labels) // columns) + 0.08 * bool(labels)
    figure = Figure((WIDTH, total))
    axes = figure.add_axes(
        (left / WIDTH, bottom / total, 1 - (left + right) / WIDTH, height / total),
        xlabel=xlabel,
        ylabel=ylabel,
    )
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if legend:
        handles = [Line2D([], [], **style) for _, style in legend]
        key = figure.legend(
            handles,
            ["label"] * len(labels),
            loc="upper center",
            bbox_to_anchor=(0.5, 1),  # stays put when a saved figure grows by its title
            ncols=columns,
            borderaxespad=0,
            columnspacing=1.2,
            handletextpad=0.5,
            labelspacing=0.4,
        )
        # Set afterwards, because matplotlib 3.9 drops labels that start with an underscore.
        for text, label in zip(key.get_texts(), labels, strict=True):
            text.set_text(label)
    return figure, axes


def add_colour_scale(figure: Figure, axes: Axes, label: str) -> None:
    """Explain the image in `axes`, which needs `right=0.95` for it."""
    scale = figure.colorbar(axes.images[0], axes.inset_axes((1.04, 0, 0.05, 1)), label=label)
    scale.ax.spines["outline"].set_visible(False)
    scale.ax.yaxis.set_major_formatter("{x:g}")
    scale.minorticks_off()


def whole_numbers(bins: int = 5, at_least: int = 1) -> MaxNLocator:
    return MaxNLocator(bins, integer=True, steps=[1, 2, 5, 10], min_n_ticks=at_least)
