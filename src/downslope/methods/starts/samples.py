"""Data on which starting values are easier to find: a smooth loss, no outliers, less noise."""

from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from downslope.data.rows import Rows
from downslope.graph import build
from downslope.graph.nodes import column
from downslope.methods.smoothing import WIDTHS, smoothed, with_smooth_loss
from downslope.methods.starts.datasets import Datasets, plain_inputs
from downslope.methods.starts.residuals import residuals_at
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of

_NEIGHBOURS = 2  # On each side. A median of five survives two wild rows together.
_WILD = 7.5  # Median absolute residuals: five standard deviations of normal noise.
_BINS, MAX_SORTED_ROWS, _MORE_ROWS = 8192, 1 << 21, 16
_BIN_WEIGHT = column("weight of a bin", (), "float")


def with_smoothing(data: Datasets) -> Datasets:
    """Return the fits with the corners of their loss rounded over about the noise in y."""
    objective, graph = data.objective, data.objective.graph
    if not (structure_of(graph).is_piecewise_linear or graph.loss.smoothing_width):
        return data
    widths = np.ones(len(data))
    names = [graph.target.detail] if graph.target.per_row else plain_inputs(objective)
    if names and graph.loss.target in ("numbers", "none") and data.lengths.max() > 1:
        y = data.padded(objective.rows.columns[names[0]].reshape(objective.count, -1)[:, 0])
        noise = _median(data, abs(np.diff(y, append=y[:, -2:-1]))) / 2
        widths = np.where(noise > 0, noise, y.std(1) + (np.ptp(y, axis=1) == 0))
    widths = np.maximum(widths, graph.loss.smoothing_width)
    by_fit = widths[:, None].repeat(max(len(smoothed(graph)[1]), 1), 1)
    inputs = {**data.inputs, WIDTHS: by_fit}
    return replace(data, objective=with_smooth_loss(objective, by_fit[0]), inputs=inputs)


def _median(data: Datasets, values: np.ndarray) -> np.ndarray:
    ordered = np.sort(np.where(data.is_row, values, np.inf), axis=1)
    return ordered[np.arange(len(data)), data.lengths // 2]


def without_outliers(data: Datasets) -> np.ndarray:
    """Return y with the median of their neighbours in place of the values that are far from it."""
    y = data.column(data.objective.graph.target)
    if y.shape[1] <= 2 * _NEIGHBOURS:
        return y[data.is_row]
    medians = np.sort(sliding_window_view(y, 2 * _NEIGHBOURS + 1, 1))[..., _NEIGHBOURS]
    expected = medians[:, (np.arange(y.shape[1]) - _NEIGHBOURS).clip(0, medians.shape[1] - 1)]
    distance = abs(y - expected)
    # Along a steep stretch most rows are their own median, so the signal sets a floor too.
    limit = np.maximum(_WILD * _median(data, distance), expected.std(1))
    return np.where(distance > limit[:, None], expected, y)[data.is_row]


def closer_look(objective: Objective, sample: Objective, theta: np.ndarray) -> Objective:
    """Return rows that show what a sample cannot: weak features, and very narrow ones.

    Where one input orders the rows, these are means of neighbours, with finer bins around the run
    whose residuals at `theta` stand out most. Otherwise they are a larger sample.
    """
    has_one_input = len(plain_inputs(sample)) == len(sample.model.shapes) == 1
    if not has_one_input or objective.graph.loss.target not in ("numbers", "counts"):
        return objective.sample(_MORE_ROWS * sample.count)
    data = Datasets.of(objective.sample(MAX_SORTED_ROWS))
    count, columns = data.objective.count, data.objective.rows.columns
    bins = _BINS if data.is_compiled else _BINS // 4
    start, width = _most_prominent_run(residuals_at(data, theta[None])[0])
    fine = np.linspace(start - 4 * width, start + 5 * width, bins // 32)
    edges = np.append(
        np.linspace(0, count, bins, endpoint=False), fine if 32 * width < count else []
    )
    edges = np.unique(edges.clip(0, count - 1).astype(int))
    sizes = np.diff(edges, append=count)
    means = {
        name: (np.add.reduceat(x, edges).T / sizes).T
        if x.dtype.kind == "f"
        else x[edges + sizes // 2]
        for name, x in columns.items()
    }
    # Without weights, the noise of a fine bin would outweigh a feature in the coarse ones.
    means[_BIN_WEIGHT.detail] = sizes / sizes.mean()
    weight = build.apply("multiply", objective.graph.weight, _BIN_WEIGHT)
    binned = objective.on(Rows(means, len(edges)))
    return replace(binned, graph=replace(objective.graph, weight=weight))


def _most_prominent_run(residuals: np.ndarray) -> tuple[int, int]:
    """Return the start and length of the run of 2, 4, 8... rows that stands out most."""
    best, width, sums = (0.0, 0, 1), 1, residuals - residuals.mean()
    while len(sums) > 16:
        pairs, width = abs(sums[1:] + sums[:-1]), 2 * width
        best = max(best, (pairs.max() / width**0.5, int(pairs.argmax()) * width // 2, width))
        sums = sums[:-1:2] + sums[1::2]
    return best[1:]
