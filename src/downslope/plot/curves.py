"""A fit over its data: the curve with its band, the residuals, and predicted against observed."""

from typing import Any

import numpy as np

from downslope.plot import style
from downslope.plot.observations import Observations
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, Labels, Values, overlays
from downslope.results import intervals, prediction
from downslope.results.result import Result

_MAX_ERROR_BARS = 200


def has_curve(seen: Observations) -> bool:
    """Return whether the rows lie along one axis, in few enough series to colour each."""
    if seen.width != 1 or len(seen.groups) > 1 or any(seen.model.shapes[x] for x in seen.groups):
        return False
    return len(_groups(seen)) * seen.y[0].size <= len(style.COLOURS)


def _groups(seen: Observations) -> list[tuple[Any, np.ndarray]]:
    """Return each group's code, and which rows are in it."""
    if not seen.groups:
        return [(None, np.ones(seen.rows.count, bool))]
    codes = seen.rows.columns[seen.groups[0]]
    return [(code, codes == code) for code in np.unique(codes)]


def _on_scale_of_y(result: Result, output: np.ndarray) -> np.ndarray:
    """Put predictions on the scale of y, with a column for each output."""
    with np.errstate(over="ignore"):
        values = result.model.loss.mean(output) if result.model.loss.target == "counts" else output
    return values.reshape(len(values), -1)


def _expected(result: Result, data: Any) -> np.ndarray:
    return _on_scale_of_y(result, prediction.predict(result, data))


def _observed(seen: Observations) -> np.ndarray:
    if seen.model.classes is not None:
        raise ValueError("This fit is of classes. Draw it with ds.plot.classifier.")
    if seen.y.shape[1:] != seen.model.output_shape:
        raise ValueError("The model's output is not in the shape of y, so they cannot be compared.")
    return seen.y.reshape(seen.rows.count, -1)


def curve(
    fit: FitLike,
    *others: FitLike,
    data: Any = None,
    y: Any = None,
    ax: Axes = None,
    truth: Values | None = None,
    labels: Labels = None,
    band: str | None = "confidence",
    level: float = 0.95,
) -> Axes:
    """Draw the data and the fitted curve, for a model of one column and perhaps a few groups.

    Args:
        others: More fits to draw over the same data.
        data, y: Rows to show, if not the fit's own.
        ax: Axes for the curve, or a pair for the curve and the residuals. A new figure has both.
        truth: Known parameters, whose curve is drawn too.
        band: "confidence", "prediction" or None. It is drawn if the first fit has errors.
    """
    shown = overlays((fit, *others), labels, truth)
    seen = Observations.of(fit, data, y)
    observed, result = _observed(seen), shown[0][1]
    if not has_curve(seen):
        raise ValueError("A curve needs a model of one column. Use ds.plot.predicted.")
    if ax is None:
        ax = style.new_axes(2, 1, figsize=(6.4, 5.2), sharex=True, height_ratios=(3, 1))
    ax, below = ax if np.ndim(ax) else (ax, None)
    ((title, x),) = seen.features()
    groups, outputs = _groups(seen), observed.shape[1]
    count, density = len(groups) * outputs, ""
    is_single = count == 1

    for number, (code, members) in enumerate(groups):
        if seen.model.needs_all_rows:  # It has values only at the rows that it was given.
            order = np.flatnonzero(members)[np.argsort(x[members])]
            places, data = x[order], seen.data()
        else:
            places = seen.along(x[members])
            order, data = np.arange(len(places)), seen.data_at(places[:, None], code)
        lines = [_expected(each, data)[order] for _, each in shown]
        edges = []
        if band and not result.uncertainty.why_none:
            interval = intervals.interval(result, {}, data, level, band, intervals.Noise())
            edges = [_on_scale_of_y(result, edge)[order] for edge in interval]
        for output in range(outputs):
            series = number * outputs + output
            tint = style.colour(series)
            if is_single:
                density = style.scatter(ax, x, observed[:, 0], label="data")
            else:
                name = _series_name(seen, code, output if outputs > 1 else None)
                few = np.flatnonzero(members)[:: 1 + len(x) // style.MAX_DOTS]
                look = {"color": tint, "marker": style.marker(series), "label": style.entry(name)}
                style.dots(ax, x[few], observed[few, output], **look)
            for position, ((name, _), line) in enumerate(zip(shown, lines, strict=True)):
                look = style.line_style(position) | ({} if is_single else {"color": tint})
                is_named = series == 0 and (is_single or len(shown) > 1)
                ax.plot(places, line[:, output], label=style.entry(name) * is_named, **look)
            if edges and np.isfinite(edges).any():
                name = f"{level * 100:g}% {band} band" if series == count - 1 else ""
                low, high = (edge[:, output] for edge in edges)
                ax.fill_between(places, low, high, color=tint, alpha=0.25, lw=0, label=name)

    if seen.sigma is not None and observed.size <= _MAX_ERROR_BARS:
        for values in observed.T:
            ax.errorbar(x, values, seen.sigma, fmt="none", ecolor=style.GREY, lw=0.8, zorder=0)
    _keep_data_in_view(ax, observed)
    if below is not None:
        _draw_residuals(seen, result, below)
    thinned = seen.rows.count // (1 if is_single else 1 + len(x) // style.MAX_DOTS)
    note = style.sample_note(thinned, seen.total or seen.rows.count)
    return style.finish(ax, title * (below is None), seen.model.target or "y", note, density)


def _series_name(seen: Observations, code: Any, output: int | None) -> str:
    parts = [f"{seen.title(name)} = {seen.level(name, code)}" for name in seen.groups]
    return ", ".join(parts if output is None else [*parts, f"output {output}"])


def _keep_data_in_view(ax: Axes, observed: np.ndarray) -> None:
    """Limit the y axis, so that a pole or a wide band does not flatten the data."""
    observed = observed[~np.isnan(observed)]
    reach = 2 * np.ptp(observed)
    if reach:
        low, high = ax.get_ylim()
        ax.set_ylim(max(low, observed.min() - reach), min(high, observed.max() + reach))


def residuals(fit: FitLike, *, data: Any = None, y: Any = None, ax: Axes = None) -> Axes:
    """Draw observed minus predicted, against the model's one column or else the prediction."""
    seen = Observations.of(fit, data, y)
    ax = style.axes_or_new(ax)
    density = _draw_residuals(seen, fit.result, ax)
    return style.finish(ax, ax.get_xlabel(), ax.get_ylabel(), seen.note, density)


def _draw_residuals(seen: Observations, result: Result, ax: Axes) -> str:
    observed = _observed(seen)
    expected = _expected(result, seen.data())
    misses, name = observed - expected, "residual"
    if seen.sigma is not None:
        misses, name = misses / seen.sigma[:, None], "residual / sigma"
    title, places = "predicted", expected
    if seen.width == 1:
        ((title, x),) = seen.features()
        places = np.broadcast_to(x[:, None], misses.shape)
    density = style.scatter(ax, places.ravel(), misses.ravel())
    ax.axhline(0, color=style.colour(0), lw=1)
    style.finish(ax, title, name)
    return density


def predicted(
    fit: FitLike,
    *others: FitLike,
    data: Any = None,
    y: Any = None,
    ax: Axes = None,
    truth: Values | None = None,
    labels: Labels = None,
) -> Axes:
    """Draw predicted against observed, for a model of any number of columns."""
    shown = overlays((fit, *others), labels, truth)
    seen = Observations.of(fit, data, y)
    observed, density = _observed(seen).ravel(), ""
    ax = style.axes_or_new(ax)
    stride = 1 if len(shown) == 1 else 1 + len(observed) // style.MAX_DOTS
    for position, (name, result) in enumerate(shown):
        look = {"color": style.colour(position), "marker": style.marker(position)}
        look["label"] = style.entry(name) * (len(shown) > 1)
        expected = _expected(result, seen.data()).ravel()
        density = style.scatter(ax, observed[::stride], expected[::stride], **look)
    middle = np.nanmean(observed)
    ax.axline((middle, middle), slope=1, color="black", lw=1, label="predicted = observed")
    note = style.sample_note(seen.rows.count // stride, seen.total or seen.rows.count)
    target = seen.model.target
    return style.finish(ax, f"observed {target}", f"predicted {target}", note, density)
