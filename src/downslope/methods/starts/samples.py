"""Rows on which starting values are easier to find: without outliers, or with less noise."""

import numpy as np

from downslope.data.rows import Rows
from downslope.problem.objective import Objective
from downslope.problem.reading import TARGET

_NEIGHBOURS = 2  # On each side. A median of five survives two wild rows together.
_BINS, _MAX_AVERAGED, _MORE_ROWS = 8192, 1 << 21, 16
_WILD = 7.5  # Median absolute residuals: five standard deviations of normal noise.


def clearer(objective: Objective, sample: Objective) -> Objective:
    """Means of neighbouring rows, if one input orders them; else a larger sample."""
    order_by = _only_input(sample)
    if (
        order_by is None
        or objective.count < 4 * _BINS
        or objective.graph.loss.target not in ("numbers", "counts")
    ):
        return objective.sample(_MORE_ROWS * sample.count)
    rows = objective.rows.scattered(min(objective.count, _MAX_AVERAGED) // _BINS * _BINS)
    bins = np.argsort(rows.columns[order_by].ravel()).reshape(_BINS, -1)
    means = {name: column[bins].mean(1) for name, column in rows.columns.items()}
    if rows.columns[order_by].dtype.kind != "f":  # The graph reads it as whole numbers.
        means[order_by] = rows.columns[order_by][bins[:, bins.shape[1] // 2]]
    return objective.on(Rows(means, _BINS))


def _only_input(sample: Objective) -> str | None:
    """Its name, if the model takes a single number from each row."""
    model = sample.model
    name, *others = model.shapes or [""]
    column = sample.rows.columns.get(name)
    is_plain = isinstance(column, np.ndarray) and column.size == sample.count
    return name if is_plain and not others and not model.levels else None


def tamed_by_neighbours(sample: Objective) -> Objective | None:
    """Judged along the model's only input, or else by the bulk of y. None if no row is wild."""
    y = sample.rows.columns[TARGET].astype(float)
    name, expected = _only_input(sample), np.broadcast_to(np.median(y, axis=0), y.shape).copy()
    if name is not None and len(y) > 2 * _NEIGHBOURS:
        order, width = np.argsort(sample.rows.columns[name].ravel()), 2 * _NEIGHBOURS + 1
        medians = np.median(np.lib.stride_tricks.sliding_window_view(y[order], width, 0), -1)
        expected[order] = medians[np.clip(np.arange(len(y)) - _NEIGHBOURS, 0, len(medians) - 1)]
    # Along a steep stretch most rows are their own median, so the signal sets a floor too.
    return _tamed(sample, expected, expected.std(0))


def tamed_by_fit(sample: Objective, theta: np.ndarray) -> Objective | None:
    (expected,) = sample.by_row([sample.graph.prediction], theta)
    return _tamed(sample, expected.reshape(sample.rows.columns[TARGET].shape), 0.0)


def _tamed(sample: Objective, expected: np.ndarray, floor: np.ndarray | float) -> Objective | None:
    y = sample.rows.columns[TARGET]
    distance = abs(y - expected)
    is_wild = distance > np.maximum(_WILD * np.median(distance, axis=0), floor)
    if not is_wild.any():
        return None
    columns = {**sample.rows.columns, TARGET: np.where(is_wild, expected, y)}
    return sample.on(Rows(columns, sample.count))
