"""Grids of small panels."""

import math
from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

from downslope.plot import style
from downslope.plot.style import Axes

MAX_PANELS = 24
PANEL_SIZE = (2.6, 2.0)

type NewAxes = Callable[..., Axes]


class Panels(np.ndarray):
    """An array of axes which has their `figure`, as a single one does."""

    @property
    def figure(self) -> Figure:
        return self.flat[0].figure


def given_or_new(ax: Axes) -> NewAxes:
    """Return a source of axes: the caller's, or else a new figure."""
    return style.new_axes if ax is None else lambda *_, **__: ax


def grid(
    count: int, new_axes: NewAxes, size: tuple[float, float] = PANEL_SIZE, columns: int = 6
) -> Axes:
    """Return a flat array of so many axes, in at most so many columns."""
    rows = math.ceil(count / min(columns, math.ceil(math.sqrt(1.5 * count))))
    across = math.ceil(count / rows)
    figsize = (max(across * size[0], 4.5), max(rows * size[1], 3.2))
    axes = np.ravel(new_axes(rows, across, figsize=figsize, squeeze=False))
    if len(axes) < count:
        raise ValueError(f"This picture needs {count} axes, but ax has {len(axes)}.")
    for spare in axes[count:]:
        spare.set_visible(False)
    return axes[:count].view(Panels)


def finish_panel(ax: Axes, heading: str, colour: str = "black", keeps_legend: bool = False) -> None:
    """Give a panel its heading and small ticks. Its axis labels are left to `finish_grid`."""
    ax.set_title(heading, fontsize="small", color=colour, **style.PLAIN)
    ax.tick_params(which="both", labelsize="x-small")
    for axis in (ax.xaxis, ax.yaxis):
        axis.get_offset_text().set_fontsize("x-small")
    if ax.get_legend() and not keeps_legend:
        ax.get_legend().remove()


def finish_grid(axes: Axes, title: str = "") -> Axes:
    """Replace the panels' axis labels by one pair for the figure."""
    figure = axes[0].figure
    x = next(filter(None, (ax.get_xlabel() for ax in axes)), "")
    y = next(filter(None, (ax.get_ylabel() for ax in axes)), "")
    for ax in axes:
        ax.set(xlabel="", ylabel="")
    figure.supxlabel(x, fontsize="medium", **style.PLAIN)
    figure.supylabel(y, fontsize="medium", **style.PLAIN)
    if title:
        figure.suptitle(title, **style.PLAIN)
    return axes
