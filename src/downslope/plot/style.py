"""Colours, axes and words, the same in every picture."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, patheffects
from matplotlib.colors import ListedColormap, PowerNorm
lazy from matplotlib import pyplot

Axes = Any  # Matplotlib's own annotations leave out three dimensions and arrays of axes.

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
MARKERS = ("o", "s", "^", "D", "v", "P", "X")  # Seven against eight colours: 56 different pairs.
DASHES = ("-", "--", "-.", ":")
GREY = "#777777"
GREYS = ListedColormap(colormaps["Greys"](np.linspace(0.15, 0.6, 64)))
HALO = [patheffects.withStroke(linewidth=3, foreground="white")]
TRUTH = {"color": "black", "marker": "*", "markersize": 14, "markeredgecolor": "white", "ls": ""}
SIZE = (6.4, 4.4)
MAX_DOTS = 5000  # More would hide one another.

# Names come from the user's data: "cost in $" is neither mathematics nor TeX.
PLAIN = {"parse_math": False, "usetex": False}
_INVISIBLE = "\N{ZERO WIDTH SPACE}"  # Legends skip a label that starts with an underscore.
_LONGEST = 60  # Characters that fit along an axis.


def colour(position: int) -> str:
    return COLOURS[position % len(COLOURS)]


def marker(position: int) -> str:
    return MARKERS[position % len(MARKERS)]


def line_style(position: int) -> dict[str, Any]:
    """Return a line's colour and dashes; the dashes keep overlapping lines visible."""
    return {"color": colour(position), "linestyle": DASHES[position % len(DASHES)]}


def new_axes(*grid: int, figsize: tuple[float, float] = SIZE, **keywords: Any) -> Axes:
    return pyplot.subplots(*grid, figsize=figsize, layout="constrained", **keywords)[1]


def axes_or_new(ax: Axes) -> Axes:
    return new_axes() if ax is None else ax


def printable(name: object, longest: int = _LONGEST) -> str:
    text = "".join(x if x.isprintable() else " " for x in str(name))
    return text if len(text) <= longest else text[: longest - 1] + "…"


def entry(name: object) -> str:
    """Return a name as the label of an artist."""
    return _INVISIBLE + printable(name) if str(name).startswith("_") else printable(name)


def finish(ax: Axes, x: str, y: str, *notes: str, legend: str = "") -> Axes:
    """Label the axes, put the notes above them, and add a legend if anything is named."""
    ax.set_xlabel(printable(x), **PLAIN)
    ax.set_ylabel(printable(y), **PLAIN)
    if any(notes):
        ax.set_title("\n".join(filter(None, notes)), fontsize="medium", **PLAIN)
    if ax.get_legend_handles_labels()[0]:
        # Matplotlib measures the legend only later, to find the best place for it.
        box = ax.legend(fontsize="small", framealpha=0.9, title=printable(legend) or None)
        for text in (*box.get_texts(), box.get_title()):
            text.set(text=text.get_text().removeprefix(_INVISIBLE), **PLAIN)
    return ax


def name_ticks(axis: Any, places: object, names: Sequence[Any], **keywords: Any) -> None:
    axis.set_ticks(places, [printable(name, 20) for name in names], **PLAIN, **keywords)


def stride_for(count: int) -> int:
    """Return n such that every nth of so many rows can be drawn as a dot."""
    return 1 + count // MAX_DOTS


def dots(ax: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> None:
    """Draw dots, smaller and fainter the more there are."""
    crowding = np.sqrt(max(len(x), 100) / 100)
    style = {"color": GREY, "s": 18 / crowding**0.7, "alpha": 0.8 / crowding**0.4} | style
    ax.scatter(x, y, linewidths=0, rasterized=len(x) > 300, **style)


def scatter(ax: Axes, x: np.ndarray, y: np.ndarray, **style: Any) -> str:
    """Draw dots or, for many rows, their density; return a note that says so."""
    finite = np.isfinite(x) & np.isfinite(y)
    x, y = x[finite], y[finite]
    if len(x) <= MAX_DOTS:
        dots(ax, x, y, **style)
        return ""
    look = {"norm": PowerNorm(0.6), "cmap": GREYS, "rasterized": True}
    if ax.get_xscale() == ax.get_yscale() == "linear":
        ax.hexbin(x, y, gridsize=80, mincnt=1, lw=0.2, **look)
    else:  # Hexagons cannot be laid on an axis that is logarithmic but for its zero.
        across, up = ax.xaxis.get_transform(), ax.yaxis.get_transform()
        counts, xs, ys = np.histogram2d(across.transform(x), up.transform(y), (100, 70))
        edges = across.inverted().transform(xs), up.inverted().transform(ys)
        ax.pcolormesh(*edges, np.ma.masked_equal(counts.T, 0), **look)
    return "Darker cells hold more rows"


def sample_note(shown: int, rows: int) -> str:
    return f"On a sample of {shown:,} of the {rows:,} rows" if shown < rows else ""
