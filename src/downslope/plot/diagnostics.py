"""How a fit misses its rows: the residuals, and predicted against observed."""

import numpy as np

from downslope.plot import scales, style
from downslope.plot.observations import Observations
from downslope.plot.series import ColumnRoles
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, Labels, Values, overlays
from downslope.problem.rows.reading import WEIGHTS
from downslope.results import goodness, prediction
from downslope.results.result import Result


def on_scale_of_y(result: Result, output: np.ndarray) -> np.ndarray:
    """Put predictions on the scale of y, with a column for each output."""
    with np.errstate(over="ignore"):
        values = result.model.loss.mean(output)
    return np.reshape(values, (len(values), -1))


def expected_at(result: Result, data: object) -> np.ndarray:
    return on_scale_of_y(result, prediction.predict(result, data))


def observed_in(seen: Observations) -> np.ndarray:
    """Return y, with a column for each output."""
    if seen.model.classes is not None and not seen.has_probabilities:
        raise ValueError("This fit is of classes. Draw it with ds.plot.classifier.")
    if seen.y.shape[1:] != seen.model.output_shape:
        raise ValueError("The model's output is not in the shape of y, so they cannot be compared.")
    return seen.y.reshape(seen.rows.count, -1)


def scaled_residuals(seen: Observations, result: Result) -> tuple[str, np.ndarray]:
    """Return a label, and the residuals over their expected size if that differs between rows."""
    misses = observed_in(seen) - expected_at(result, seen.data())
    loss, information = seen.model.loss, result.solution.information
    weights = seen.rows.columns.get(WEIGHTS)
    are_precisions = weights is not None and (information is None or information.has_precisions)
    if seen.sigma is None and loss.of_residual and not are_precisions:
        return "residual", misses
    pearson = goodness.residuals(result, seen.objective, "pearson")
    if pearson is not None:
        pearson = np.where(np.isnan(misses), np.nan, pearson.reshape(misses.shape))
    if seen.sigma is not None:
        return "residual / sigma", misses / seen.sigma if pearson is None else pearson
    if pearson is None:
        return "residual", misses
    if weights is not None and not are_precisions:  # Sampling weights say nothing of the noise.
        with np.errstate(all="ignore"):
            pearson = pearson / np.sqrt(weights)[:, None]
    dispersion = result.uncertainty.dispersion
    if loss.has_dispersion and information is not None and dispersion > 0:
        scale = information.mean_weight if are_precisions else 1.0
        return "standardised residual", pearson / np.sqrt(dispersion * scale)
    return "Pearson residual", pearson


def draw_zero_line(ax: Axes, x: str, y: str) -> None:
    ax.axhline(0, color="black", lw=0.8, zorder=0)
    style.finish(ax, x, y)


def residuals(
    fit: FitLike,
    *,
    data: object = None,
    y: object = None,
    ax: Axes = None,
    x: str | None = None,
    logx: bool | None = None,
) -> Axes:
    """Draw the residuals against the column `x`: by default the curve's, or else the prediction.

    They are divided by their expected size where error bars, weights or the loss make that vary.
    """
    seen = Observations.of(fit, data, y)
    name, misses = scaled_residuals(seen, fit.result)
    if (roles := ColumnRoles.of(seen, x)) is None:
        title, places = "predicted", expected_at(fit.result, seen.data())
    else:
        title, places = roles.x, np.broadcast_to(roles.values[roles.x][:, None], misses.shape)
    ax = style.axes_or_new(ax)
    if scales.suits_log_x(places) if logx is None else logx:
        scales.set_log_scale(ax, "x", places)
    density = style.scatter(ax, places.ravel(), misses.ravel())
    draw_zero_line(ax, title, name)
    return style.finish(ax, title, name, seen.note, density)


def predicted(
    fit: FitLike,
    *others: FitLike,
    data: object = None,
    y: object = None,
    ax: Axes = None,
    truth: Values | None = None,
    labels: Labels = None,
    logx: bool | None = None,
    logy: bool | None = None,
) -> Axes:
    """Draw predicted against observed, for a model of any number of columns."""
    shown = overlays((fit, *others), labels, truth)
    seen = Observations.of(fit, data, y)
    observed, density = observed_in(seen).ravel(), ""
    expected = [expected_at(result, seen.data()).ravel() for _, result in shown]
    ax, is_log = style.axes_or_new(ax), scales.suits_log_y(observed, expected[0])
    for name, choice, values in (("x", logx, observed), ("y", logy, expected[0])):
        if is_log if choice is None else choice:
            scales.set_log_scale(ax, name, values)
    stride = 1 if len(shown) == 1 else style.stride_for(len(observed))
    for position, ((name, _), values) in enumerate(zip(shown, expected, strict=True)):
        look = {"color": style.colour(position), "marker": style.marker(position)}
        look["label"] = style.entry(name) if len(shown) > 1 else ""
        density = style.scatter(ax, observed[::stride], values[::stride], **look)
    diagonal = scales.evenly_along(ax.xaxis, np.nanmin(observed), np.nanmax(observed), 100)
    ax.plot(diagonal, diagonal, color="black", lw=1, label="predicted = observed")
    note = style.sample_note(seen.rows.count // stride, seen.total or seen.rows.count)
    target = seen.y_title
    return style.finish(ax, f"observed {target}", f"predicted {target}", note, density)
