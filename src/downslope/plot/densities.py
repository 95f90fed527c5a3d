"""A likelihood fit's density over the histogram of its rows."""

import numpy as np

from downslope.graph.nodes import ancestry
from downslope.plot import scales, style
from downslope.plot.observations import Observations
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, Labels, Values, overlays
from downslope.plot.terms import draw_term, mixture_components, terms_at
from downslope.problem.rows.reading import WEIGHTS
from downslope.results import prediction

_MAX_BINS, _POINTS = 100, 2001
_MAX_QUARTILE_RANGES = 8  # Rows farther than this beyond the quartiles would squeeze the rest.


def has_density(seen: Observations) -> bool:
    """Return whether the model gives one loss for each value of one column."""
    model = seen.model
    is_scalar = model.loss.target == "none" and not model.output_shape
    return (
        is_scalar and seen.width == 1 and not seen.groups and np.ptp(seen.features()[0].values) > 0
    )


def is_likelihood(seen: Observations) -> bool:
    """Return whether the model looks like a negative log-likelihood, and not a mere distance."""
    return any(
        node.kind == "opaque" or (node.kind == "map" and node.detail.startswith(("log", "exp")))
        for node in ancestry([seen.objective.graph.prediction])
    )


def density(
    fit: FitLike,
    *others: FitLike,
    data: object = None,
    ax: Axes = None,
    bins: int | None = None,
    logx: bool | None = None,
    logy: bool = False,
    terms: bool = False,
    truth: Values | None = None,
    labels: Labels = None,
) -> Axes:
    """Draw exp(−output) over a histogram, for a model that is a negative log-likelihood.

    The curve is scaled to the rows in view, so the model may leave out constants.
    `terms` draws the components of a mixture.
    """
    shown, seen = overlays((fit, *others), labels, truth), Observations.of(fit, data)
    if not has_density(seen):
        raise ValueError('A density needs a fit with loss="model" to one column of numbers.')
    ((title, x),) = seen.features()
    ax = style.axes_or_new(ax)
    if scales.suits_log_x(x) and x.min() > 0 if logx is None else logx:
        scales.set_log_scale(ax, "x", x)
    low, high = _central_range(ax, x)
    inside = (low <= x) & (x <= high)
    if bins is None and high - low < _MAX_BINS and (x == x.round()).all():
        places = np.arange(low, high + 1)
        edges, widths, marker = np.append(places, high + 1) - 0.5, np.ones(len(places)), "o"
    else:
        bins = int(np.clip(1.2 * np.sqrt(inside.sum()), 5, _MAX_BINS)) if bins is None else bins
        edges = scales.evenly_along(ax.xaxis, low, high, bins + 1)
        places = scales.evenly_along(ax.xaxis, low, high, _POINTS)
        widths, marker = np.gradient(places), ""
    counts, _ = np.histogram(x, edges, weights=seen.rows.columns.get(WEIGHTS))
    ax.stairs(counts, edges, fill=True, color="#cccccc", label="data")
    if seen.needs_all_rows:
        known, order = np.unique(x, return_index=True)
        rows = seen.data()
    else:
        known, order, rows = places, np.arange(len(places)), seen.data_at(places[:, None])
    for position, (name, result) in enumerate(shown):
        loss = np.interp(places, known, prediction.predict(result, rows)[order])
        mass = np.nan_to_num(np.exp(np.min(loss, where=np.isfinite(loss), initial=np.inf) - loss))
        line = mass * widths * counts.mean() / np.mean(mass * widths)
        look = style.line_style(position) | {"marker": marker, "markersize": 4}
        ax.plot(places, line, label=style.entry(name), **look)
        components = terms_at(result, rows, mixture_components) if terms and not position else []
        for number, (term, share) in enumerate(components):
            draw_term(ax, places, line * np.interp(places, known, share[order]), number, term)
    if logy:
        ax.set(yscale="log", ylim=(counts[counts > 0].min() / 3, 3 * counts.max()))
    else:
        ax.set_ylim(0, min(ax.get_ylim()[1], 2 * counts.max()))
    outside = "" if inside.all() else f"{(~inside).sum():,} of the rows lie outside this range"
    return style.finish(ax, title, "rows in each bin", seen.note, outside)


def _central_range(ax: Axes, x: np.ndarray) -> tuple[float, float]:
    """Return the least and greatest value that is not far out in a tail."""
    along = ax.xaxis.get_transform().transform(x)
    first, third = np.quantile(along, [0.25, 0.75])
    reach = _MAX_QUARTILE_RANGES * (third - first) or np.inf
    central = x[(first - reach <= along) & (along <= third + reach)]
    return central.min(), central.max()
