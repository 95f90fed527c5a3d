"""Pictures of many fits: small panels of curves, and each parameter as a map or over the keys."""

import os
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.ticker import MaxNLocator

from downslope.data.splits.keys import GridKeys, GroupKeys, Keys
from downslope.plot import panels, style
from downslope.plot.choice import suitable
from downslope.plot.curves import curve
from downslope.plot.histories import history
from downslope.plot.inference import bootstrap
from downslope.plot.observations import Observations
from downslope.plot.panels import MAX_PANELS, NewAxes
from downslope.plot.reports import Picture, detached_axes, write_page
from downslope.plot.series import ColumnRoles
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, FitsLike
from downslope.problem.names import unknown
from downslope.results.many.store import STATUSES
from downslope.results.many.summary import ManySummary, by_entry, worst_first

_MAX_ENTRIES = 12
_MAX_NAMED, _MAX_POINTS = 40, 300  # Fits along an axis: with their names, and at all.
_MAP_SIZE = (4.0, 3.1)
_COLOURS = colormaps["viridis"].with_extremes(bad="#d9d9d9")


def picture_of_many(fits: FitsLike, positions: Sequence[int], show: str | None, ax: Axes) -> Axes:
    """Draw curves for groups and for chosen fits, and parameters for images or without rows."""
    if show not in (None, "curves", "params", "stderr"):
        raise unknown(show, "show", "a picture of many fits", ["curves", "params", "stderr"])
    if show is None and not positions and list(fits.index.columns) == ["resample"]:
        return bootstrap(fits, ax=ax)
    if show is None:
        is_image = len(fits.index.shape) > 1
        show = "curves" if positions or (_has_panels(fits) and not is_image) else "params"
    new_axes = panels.given_or_new(ax)
    if show == "curves":
        return _panels(fits, positions, new_axes)
    return _parameters(fits, show == "stderr", new_axes)


def _has_panels(fits: FitsLike) -> bool:
    return fits.objective_of is not None and fits.results.model.loss.target != "none"


def _panels(fits: FitsLike, positions: Sequence[int], new_axes: NewAxes) -> Axes:
    if fits.objective_of is None:
        raise ValueError('Saved or pickled fits hold no rows. Use show="params".')
    results, count, title = fits.results, len(fits.results), ""
    if not positions and count > MAX_PANELS:
        order, failed = worst_first(results).tolist(), int(results.has_failed.sum())
        positions = (order[: min(failed, MAX_PANELS // 4)] + order[failed:])[:MAX_PANELS]
        title = f"The worst of {count:,} fits"
    positions = positions or range(count)
    axes = panels.grid(len(positions), new_axes)
    for ax, position in zip(axes, positions, strict=True):
        _draw_panel(fits.fit_at(position), ax)
        status = STATUSES[results.columns["status"][position]]
        name = style.printable(fits.index.title(position), 28)
        colour = "black" if status == "converged" else style.colour(1)
        heading = name if status == "converged" else f"{name}: {status}"
        panels.finish_panel(ax, heading, colour, ax is axes[0] and bool(results.model.levels))
    return panels.finish_grid(axes, title)


def _draw_panel(fit: FitLike, ax: Axes) -> None:
    """Draw a fit over its rows; of a failed fit the rows alone, if they can be drawn."""
    seen = None if fit.objective is None else Observations.of(fit)
    if seen is not None and fit.result.solution.status != "failed":
        draw = suitable(seen)
        draw(fit, ax=ax, **({} if draw is history else {"data": seen}))
    elif seen is not None and suitable(seen) is curve and (roles := ColumnRoles.of(seen)):
        style.scatter(ax, roles.values[roles.x], seen.y.reshape(len(seen.y), -1)[:, 0])
    else:
        lines = textwrap.wrap(fit.result.solution.verdict, 32, max_lines=5)
        ax.text(0.5, 0.5, "\n".join(lines), ha="center", va="center", size="x-small", **style.PLAIN)
        ax.set(xticks=[], yticks=[])


def _parameters(fits: FitsLike, shows_errors: bool, new_axes: NewAxes) -> Axes:
    index, entries = fits.index, by_entry(fits.results)
    moving = {name: pair for name, pair in entries.items() if np.nan_to_num(pair[1], nan=1).any()}
    entries = dict(list((moving or entries).items())[:_MAX_ENTRIES])
    axes = panels.grid(len(entries), new_axes, _MAP_SIZE, 4)
    for ax, (name, (values, errors)) in zip(axes, entries.items(), strict=True):
        if shows_errors:
            name, values, errors = f"standard error of {name}", errors, np.zeros(len(errors))
        if isinstance(index, GridKeys) and len(index.shape) > 1:
            _draw_map(ax, index, name, values.reshape(index.shape))
        elif len(values) > _MAX_POINTS and not _is_numbered(index):
            ax.hist(values[np.isfinite(values)], 50, color=style.colour(0))
            style.finish(ax, name, "fits")
        else:
            _draw_over_keys(ax, index, name, values, errors)
    return axes


def _is_numbered(index: Keys) -> bool:
    columns = index.columns
    return len(columns) == 1 and next(iter(columns.values())).dtype.kind in "fiuM"


def _draw_over_keys(ax: Axes, index: Keys, name: str, values: Any, errors: np.ndarray) -> None:
    columns = index.columns
    x = next(iter(columns.values())) if _is_numbered(index) else np.arange(len(values))
    if len(values) > _MAX_POINTS:
        ax.plot(x, values, ".", markersize=2, color=style.colour(0), rasterized=True)
    else:
        bars = np.where(np.isfinite(errors), errors, np.nan)
        ax.errorbar(x, values, bars, fmt="o", markersize=3.5, linewidth=1, color=style.colour(0))
    if isinstance(index, GroupKeys) and not _is_numbered(index) and len(values) <= _MAX_NAMED:
        names = [index.title(position) for position in range(len(x))]
        style.name_ticks(ax.xaxis, x, names, rotation=90, fontsize="x-small")
    elif x.dtype.kind in "iu":
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    style.finish(ax, ", ".join(columns), name)


def _draw_map(ax: Axes, index: GridKeys, name: str, values: np.ndarray) -> None:
    """Draw the last two axes, at the middle of any others. A few wild fits do not set the scale."""
    middle = tuple(extent // 2 for extent in values.shape[:-2])
    image, (down, across) = np.ma.masked_invalid(values[middle]), index.names[-2:]
    low, high = np.quantile(image.compressed(), [0.01, 0.99]) if image.count() else (0, 1)
    look = {"cmap": _COLOURS, "vmin": low, "vmax": high}
    places = [index.labels(each) for each in (across, down)]
    if index.dims and all(x.dtype.kind in "fiuM" and _is_monotonic(x) for x in places):
        drawn = ax.pcolormesh(*places, image, rasterized=True, **look)
    else:
        is_thin = max(image.shape) > 4 * min(image.shape)
        drawn = ax.imshow(image, interpolation="nearest", aspect="auto" if is_thin else 1, **look)
    ax.figure.colorbar(drawn, ax=ax, extend="both", shrink=0.9)
    slices = [
        f"{dim} = {index.labels(dim)[at]}" for dim, at in zip(index.names, middle, strict=False)
    ]
    axis_names = (across, down) if index.dims else ("", "")
    style.finish(ax, *axis_names, ", ".join([style.printable(name), *slices]))


def _is_monotonic(values: np.ndarray) -> bool:
    return len(values) > 1 and len(np.unique(values[1:] > values[:-1])) == 1


def write_many_report(fits: FitsLike, path: str | os.PathLike[str]) -> None:
    title = f"Fits of {fits.results.model.definition.description}"
    summary = ManySummary.of(fits.results, fits.index, is_report=True)
    write_page(path, _pictures(fits), title=title, opening="many.html", summary=summary)


def _pictures(fits: FitsLike) -> Iterator[Picture]:
    if _has_panels(fits):
        worst = worst_first(fits.results).tolist() if len(fits.results) <= MAX_PANELS else []
        caption = "The fits over their rows: failed ones first, and then by falling loss."
        yield Picture.of(_panels(fits, worst, detached_axes), caption)
    yield Picture.of(_parameters(fits, False, detached_axes), "The parameters of all the fits.")
