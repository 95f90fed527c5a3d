"""Pictures of a study: a measure against the rate or the batch size, and the grid of paths."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.ticker import NullLocator

from downslope.plot import panels, style
from downslope.plot.contours import add_scale, draw_path, levels_for
from downslope.plot.landscapes import Scene
from downslope.plot.style import Axes
from downslope.plot.subjects import StudyLike, history_of
from downslope.problem.names import unknown
from downslope.results.comparison import Comparison, shown

_MEASURES = {
    "steps": "steps",
    "passes": "passes over the rows",
    "loss": "final loss",
    "seconds": "seconds",
    "seconds_per_step": "seconds per step",
}
_SETTINGS = {"learning_rate": "rate", "batch_size": "batch"}
_SCALED = {None: "", "linear": " (× batch size)", "sqrt": " (× √batch size)"}
_MAX_PANELS = (8, 10)  # Rows and columns that stay readable on a screen.
_MAX_TICKS = 8


def _series(comparison: Comparison, keys: Sequence[str]) -> dict[str, list[int]]:
    """Return the positions of the settings that agree in `keys`, by a name for them."""
    varied = [key for key in keys if len(set(comparison.described[key])) > 1]
    series = defaultdict(list)
    for place in range(len(comparison.settings)):
        words = [f"{_SETTINGS.get(x, '')} {shown(comparison.described[x][place])}" for x in varied]
        series[", ".join(word.strip() for word in words)].append(place)
    return series


def sweep(
    study: StudyLike, show: str | None = None, against: str | None = None, *, ax: Axes = None
) -> Axes:
    """Draw a study's medians against one setting, with a line for each value of the others.

    Args:
        show: "steps", "passes", "loss", "seconds" or "seconds_per_step". By default the steps if
            there was a target to stop at, and otherwise the loss.
        against: "learning_rate" or "batch_size". Times go against the batch size by default.
            The time of a step does not depend on the rate, so it is a median over the rates too.
    """
    comparison = study.comparison
    show = show or ("steps" if comparison.reached.any() else "loss")
    if show not in _MEASURES:
        raise unknown(show, "show", "a measure of a study", _MEASURES)
    is_time = show.startswith("seconds")
    rates, batches = (set(comparison.described[key]) for key in _SETTINGS)
    by_batch = len(batches) > 1 and (is_time or len(rates) == 1)
    against = against or ("batch_size" if by_batch else "learning_rate")
    if against not in _SETTINGS:
        raise unknown(against, "against", "a setting", _SETTINGS)

    status, given = comparison.by_setting("status"), comparison.described[against]
    if show == "seconds_per_step":
        values = comparison.by_setting("seconds") / np.maximum(comparison.by_setting("steps"), 1)
    else:
        values = comparison.by_setting(show)
    distinct = list(dict.fromkeys(given))
    is_numeric = not any(map(callable, given))
    x = np.array(given if is_numeric else [distinct.index(each) for each in given], float)
    pools_rates = show == "seconds_per_step" and against == "batch_size" and len(rates) > 1
    apart = [x for x in comparison.described if x != against]
    apart = [x for x in apart if x != "learning_rate" or not pools_rates]

    ax = style.axes_or_new(ax)
    for position, (name, members) in enumerate(_series(comparison, apart).items()):
        _draw_series(ax, x[members], values[members], status[members], position, name, comparison)
    if (status == "diverged").any():
        ax.plot([], [], "x", color="black", label="diverged")
    if comparison.has_goal and (status == "budget").any():
        ax.plot([], [], "o", color="black", mfc="white", label="budget ran out")
    finite = values[status != "diverged"]
    if len(finite) and finite.max() > 20 * finite.min() > 0:
        ax.set_yscale("log")
    if is_numeric and x.max() > 20 * x.min():
        ax.set_xscale("log")
    if not is_numeric or (against == "batch_size" and len(distinct) <= _MAX_TICKS):
        slant = {} if is_numeric else {"rotation": 30, "ha": "right"}
        places = [x[given.index(each)] for each in distinct]
        style.name_ticks(ax.xaxis, places, [shown(each) for each in distinct], **slant)
        ax.xaxis.set_minor_locator(NullLocator())
    elif ax.get_xscale() == "linear":
        ax.locator_params("x", nbins=6)
    over = ["rates"] if pools_rates else []
    if comparison.repeats > 1:
        over.append(f"{comparison.repeats} seeds")
    title = against.replace("_", " ")
    if against == "learning_rate":
        title += _SCALED[comparison.scaling]
    note = f"Median and quartiles over {' and '.join(over)}" if over else ""
    return style.finish(ax, title, _MEASURES[show], note)


def _draw_series(
    ax: Axes,
    x: np.ndarray,
    values: np.ndarray,
    status: np.ndarray,
    position: int,
    name: str,
    comparison: Comparison,
) -> None:
    """Draw one line. `values` and `status` have a row for each x, and a column for each seed."""
    places = np.unique(x)
    spans = np.full((3, len(places)), np.nan)
    for column, place in enumerate(places):
        finite = values[x == place][status[x == place] != "diverged"]
        if len(finite):
            spans[:, column] = np.quantile(finite, [0.25, 0.5, 0.75])
    low, median, high = spans
    tint, shape = style.colour(position), style.marker(position)
    ax.plot(places, median, marker=shape, label=style.entry(name), **style.line_style(position))
    ax.fill_between(places, low, high, color=tint, alpha=0.15, lw=0)
    if comparison.has_goal:
        short = np.isin(places, x[(status == "budget").any(1)])
        ax.plot(places[short], median[short], shape, color=tint, mfc="white")
    diverged = np.unique(x[(status == "diverged").any(1)])
    top = np.full(len(diverged), 0.97 - 0.035 * (position % 8))
    ax.plot(diverged, top, "x", color=tint, mew=2, transform=ax.get_xaxis_transform())


def paths(study: StudyLike, /, *, ax: Axes = None, **keywords: Any) -> Axes:
    """Draw a landscape for each setting, with rates across and batch sizes down.

    It takes the keywords of `landscape`; `ax` and the result are 2-D arrays of axes. Of more than
    ten rates, or eight batch sizes, an even selection is shown.
    """
    return draw_paths(study, panels.given_or_new(ax), keywords)


def draw_paths(study: StudyLike, make_axes: panels.NewAxes, keywords: dict[str, Any]) -> Axes:
    comparison, results = study.comparison, [fit.result for fit in study.fits]
    down = _series(comparison, [key for key in comparison.described if key != "learning_rate"])
    lines = _selection(list(down.items()), _MAX_PANELS[0])
    shape = len(lines), min(max(map(len, down.values())), _MAX_PANELS[1])
    # One run that ended far uphill would shrink all other paths to dots.
    downhill = [x for x in results if x.solution.loss <= history_of(x).loss[0]]
    scene = Scene(study.objective, [("", x) for x in downhill or results], 2, **keywords)
    contours, window = scene.contours(), scene.window
    levels = levels_for(contours.loss)

    side = np.clip(13 / shape[1], 1.4, 3)
    size = (side * shape[1] + 1.5, 1.1 * side * shape[0] + 0.8)
    grid = np.asarray(make_axes(*shape, figsize=size, squeeze=False))
    if grid.size != np.prod(shape):
        raise ValueError(f"This study needs {shape[0]} × {shape[1]} axes, not {grid.size}.")
    grid = grid.reshape(shape)
    for axes, (name, members) in zip(grid, lines, strict=True):
        for ax, place in zip(axes, _selection(members, shape[1]), strict=False):
            filled = contours.draw(ax, levels)
            filled.set_rasterized(True)
            first = place * comparison.repeats
            for result in results[first : first + min(comparison.repeats, 3)]:
                has_diverged = result.solution.status == "diverged"
                draw_path(ax, window.path(result), 1 if has_diverged else 0, "", size=0.65)
            if window.truth is not None:
                ax.plot(*window.truth, **style.TRUTH)
            ax.set(xlim=window.limits[0], ylim=window.limits[1])
            style.finish(ax, *window.names)
            ax.set_title(_caption(comparison, place), fontsize="small", **style.PLAIN)
            ax.tick_params(labelsize="small")
            ax.label_outer()
        axes[0].set_ylabel(f"{name}\n{axes[0].get_ylabel()}".strip(), **style.PLAIN)
    add_scale(grid, filled, aspect=30, pad=0.01)
    notes = ". ".join(filter(None, [scene.loss_grid.note, window.note]))
    if notes:
        grid[0, 0].figure.suptitle(notes, fontsize="medium")
    return grid


def _selection(items: list[Any], most: int) -> list[Any]:
    places = np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)
    return [items[place] for place in places]


def _caption(comparison: Comparison, place: int) -> str:
    setting = comparison.settings[place]
    outcome = f"{shown(comparison.medians(setting)['steps'])} steps"
    if (comparison.by_setting("status")[place] == "diverged").any():
        outcome = "diverged"
    return f"rate {style.printable(shown(setting.rate), 18)}\n{outcome}"
