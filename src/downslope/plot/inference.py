"""Pictures of the parameters' uncertainty: correlations, profiles and the bootstrap."""

from typing import Any, Protocol

import numpy as np
from matplotlib.ticker import MaxNLocator

from downslope.plot import panels, style
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, FitsLike
from downslope.problem.names import unknown
from downslope.results.coefficients import coefficient_table, correlation
from downslope.results.many.summary import by_entry
from downslope.results.result import Result
from downslope.results.uncertainty import critical_value

MAX_CORRELATED = 40
_MAX_NUMBERED, _MAX_PAIRED = 10, 6  # Parameters, beyond which numbers and pairs are too small.
_PANEL_SIZE = (3.2, 2.6)


class ProfiledFit(FitLike, Protocol):
    def profile(self, *names: str, level: float, data: object) -> dict[str, Any]: ...


def correlated_entries(result: Result) -> tuple[list[str], np.ndarray]:
    """Return the names of the entries that have correlations, and their matrix."""
    matrix = None if result.uncertainty.why_none else correlation(result)
    if matrix is None:
        return [], np.empty((0, 0))
    kept = np.flatnonzero(np.isfinite(matrix.diagonal()))
    return coefficient_table(result)["name"][kept].tolist(), matrix[np.ix_(kept, kept)]


def correlations(fit: FitLike, *, ax: Axes = None) -> Axes:
    """Draw the correlation of each pair of estimates, for the first forty that have errors."""
    names, matrix = correlated_entries(fit.result)
    if len(names) < 2:
        raise ValueError("Correlations need two parameters that have standard errors.")
    count = min(len(names), MAX_CORRELATED)
    note = f"The first {count} of {len(names):,} parameters" if count < len(names) else ""
    lower = np.ma.masked_array(matrix[1:count, : count - 1], np.tri(count - 1) == 0)
    ax = style.axes_or_new(ax)
    cells = ax.pcolormesh(lower, cmap="RdBu_r", vmin=-1, vmax=1, edgecolors="white", lw=0.5)
    ax.figure.colorbar(cells, ax=ax, label="correlation")
    for (row, column), value in np.ma.ndenumerate(lower) if count <= _MAX_NUMBERED else ():
        look = {"color": "white" if abs(value) > 0.6 else "black", "size": "small"}
        text = f"{value:+.{3 if abs(value) > 0.99 else 2}f}"
        ax.text(column + 0.5, row + 0.5, text, ha="center", va="center", **look)
    middles, size = np.arange(count - 1) + 0.5, "medium" if count <= _MAX_NUMBERED else "xx-small"
    is_crowded = count * max(map(len, names[:count])) > 45
    style.name_ticks(
        ax.xaxis, middles, names[: count - 1], size=size, rotation=90 if is_crowded else 0
    )
    style.name_ticks(ax.yaxis, middles, names[1:count], size=size)
    ax.invert_yaxis()
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    return style.finish(ax, "", "", note)


def profiles(
    fit: ProfiledFit, *names: str, level: float = 0.95, data: object = None, ax: Axes = None
) -> Axes:
    """Draw each parameter's profile beside the parabola that its standard error implies.

    The interval at `level` is where the profile is under the dotted line. Returns an array of axes.
    """
    critical_value(level, 1)
    table = coefficient_table(fit.result)
    estimates = dict(
        zip(table["name"], zip(table["value"], table["stderr"], strict=True), strict=True)
    )
    moving = [name for name, (_, error) in estimates.items() if error != 0]
    curves = fit.profile(
        *names or moving[: panels.MAX_PANELS], level=1 - (1 - level) / 5, data=data
    )
    if not curves:
        raise ValueError("These parameters are fixed, so they have no profiles.")
    axes = panels.grid(len(curves), panels.given_or_new(ax), _PANEL_SIZE, 4)
    for each, (name, (values, root, dof)) in zip(axes, curves.items(), strict=True):
        (estimate, error), height = estimates[name], float(critical_value(level, dof)) ** 2
        each.plot(values, root**2, color=style.colour(0), label="profile")
        if 0 < error < np.inf:
            near = estimate + error * np.sqrt(1.7 * height) * np.linspace(-1, 1, 101)
            parabola = ((near - estimate) / error) ** 2
            each.plot(near, parabola, "--", color=style.GREY, lw=1, label="standard error")
        each.axhline(height, color=style.colour(1), ls=":", label=f"{level * 100:g}% limit")
        each.set_ylim(0, 1.7 * height)
        each.xaxis.set_major_locator(MaxNLocator(4))
        style.finish(each, name, "rise in deviance")
        panels.finish_panel(each, "", keeps_legend=each is axes[0])
    if not names and len(moving) > panels.MAX_PANELS:
        axes[0].figure.suptitle(f"The first {panels.MAX_PANELS} of {len(moving):,} parameters")
    return axes


def bootstrap(fits: FitsLike, *names: str, level: float = 0.95, ax: Axes = None) -> Axes:
    """Draw each parameter's histogram with its percentile limits, and each pair's scatter.

    It shows the first six parameters, or those named, and returns a square array of axes.
    """
    critical_value(level, 1)
    if not hasattr(fits, "results"):
        raise TypeError(
            f"This picture takes the result of fit.bootstrap, not {type(fits).__name__}."
        )
    entries = {name: values for name, (values, _) in by_entry(fits.results).items()}
    for name in (name for name in names if name not in entries):
        raise unknown(name, "The picture", "a parameter of the model", list(entries))
    varying = [name for name, x in entries.items() if len(np.unique(x[np.isfinite(x)])) > 1]
    shown = [name for name in names if name in varying] if names else varying[:_MAX_PAIRED]
    if not shown:
        raise ValueError("No parameter here varies between the resamples.")
    count, side = len(shown), max(2.0 * len(shown), 4.0)
    axes = panels.given_or_new(ax)(count, count, figsize=(1.1 * side, side), squeeze=False)
    if np.size(axes) != count**2:
        raise ValueError(f"This picture needs {count} by {count} axes, but ax has {np.size(axes)}.")
    axes = np.reshape(axes, (count, count))
    windows = {name: _window(entries[name], level) for name in shown}
    for (row, column), each in np.ndenumerate(axes):
        across, up = shown[column], shown[row]
        if row < column:
            each.set_visible(False)
            continue
        if row == column:
            heading = _draw_histogram(each, entries[across], windows[across], level)
        else:
            stride, heading = style.stride_for(len(entries[up])), ""
            style.dots(
                each, entries[across][::stride], entries[up][::stride], color=style.colour(0)
            )
            each.set_ylim(windows[up])
        each.set_xlim(windows[across])
        each.xaxis.set_major_locator(MaxNLocator(3))
        style.finish(each, across if row == count - 1 else "", up if column == 0 < row else "")
        panels.finish_panel(each, heading)
        each.tick_params(labelleft=column == 0, labelbottom=row == count - 1)
    failed = int(fits.results.has_failed.sum())
    title = f"{len(fits.results):,} resamples, with {level * 100:g}% limits"
    axes[0, 0].figure.suptitle(f"{title}; {failed:,} failed" if failed else title, size="medium")
    return axes


def _limits(values: np.ndarray, level: float) -> np.ndarray:
    return np.quantile(values[np.isfinite(values)], [(1 - level) / 2, (1 + level) / 2])


def _window(values: np.ndarray, level: float) -> tuple[float, float]:
    """Return a range about the limits, which a few wild resamples do not stretch."""
    finite, (low, high) = values[np.isfinite(values)], _limits(values, max(level, 0.95))
    reach = high - low or np.inf
    low, high = max(finite.min(), low - reach), min(finite.max(), high + reach)
    return low - 0.03 * (high - low), high + 0.03 * (high - low)


def _draw_histogram(ax: Axes, values: np.ndarray, window: tuple[float, float], level: float) -> str:
    """Return the limits, as a heading."""
    low, high = _limits(values, level)
    ax.stairs(*np.histogram(values, 30, window), fill=True, color=style.colour(0), alpha=0.6)
    for limit in (low, high):
        ax.axvline(limit, color=style.colour(1), ls=":")
    ax.set_yticks([])
    digits = (
        2 + int(np.log10(max(abs(low), abs(high), high - low) / (high - low))) if high > low else 2
    )
    return f"{low:.{digits + 1}g} to {high:.{digits + 1}g}"
