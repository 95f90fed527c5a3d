"""Reads error bars that are more than a number for each row, and the missing cells of `y`.

They become further columns of the rows. SIGMA always ends with one number for each row.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from downslope.data.messages import listing
from downslope.data.rows import Rows, looks_finite
from downslope.problem.losses import Loss, OwnLoss
from downslope.problem.models.definitions import Definition
from downslope.problem.names import unknown
from downslope.problem.rows.reading import SIGMA, TARGET, WEIGHTS, Reading, sigma_x_of
lazy from downslope.problem.rows.decorrelation import cholesky_factor

# Shaped like y: what multiplies the row's weight for each output. Zero for a missing cell.
CELL_WEIGHTS = "`weights of cells`"
# The rows of the covariance's Cholesky factor, whose columns are scaled to a unit diagonal.
CORRELATION_FACTOR = "`factor of the covariance`"


def by_input(sigma_x: object, definition: Definition) -> dict[str, Any]:
    """Return the values of `sigma_x`, by their keys among the columns."""
    if sigma_x is None:
        return {}
    inputs = {source.column: name for name, source in definition.sources.items()}
    if not isinstance(sigma_x, Mapping):
        if len(inputs) != 1:
            raise ValueError(
                f"The model's inputs are {listing(list(inputs)) or 'none'}, so give sigma_x as a "
                "dict by column."
            )
        sigma_x = dict.fromkeys(inputs, sigma_x)
    inputs |= {name: name for name in definition.sources}
    for column in sigma_x.keys() - inputs.keys():
        raise unknown(column, "sigma_x", "an input of the model", inputs)
    return {sigma_x_of(inputs[column]): value for column, value in sigma_x.items()}


def as_keywords(sigma_x: object) -> dict[str, Any]:
    """Return each value of `sigma_x` under a name of its own, such as `sigma_x[t]`."""
    if isinstance(sigma_x, Mapping):
        return {f"sigma_x[{column}]": value for column, value in sigma_x.items()}
    return {} if sigma_x is None else {"sigma_x": sigma_x}


def from_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords, with those that `as_keywords` made joined into `sigma_x` again."""
    parts = {name: x for name, x in keywords.items() if name.startswith("sigma_x[")}
    joined = {name: x for name, x in keywords.items() if name not in parts}
    by_column = {name.removeprefix("sigma_x[")[:-1]: x for name, x in parts.items()}
    return joined | {"sigma_x": by_column} if parts else joined


def columns_named(sigma_x: object) -> list[str]:
    return [each for each in as_keywords(sigma_x).values() if isinstance(each, str)]


def rescales_residuals(rows: Rows) -> bool:
    """Return whether the errors are correlated, or some are on the inputs."""
    return any(x == CORRELATION_FACTOR or sigma_x_of(x) in rows.columns for x in rows.columns)


def set_aside_covariance(reading: Reading) -> np.ndarray | None:
    """If sigma is a covariance matrix, return it, and leave error bars in its place.

    Error bars for each output, the same in all rows, are given to every row.
    """
    sigma, y = reading.columns.get(SIGMA), reading.columns.get(TARGET)
    if not isinstance(sigma, np.ndarray) or not isinstance(y, np.ndarray) or sigma.shape == y.shape:
        return None
    if sigma.shape == y.shape[1:] != y.shape[:1] or sigma.shape == (1, *y.shape[1:]) != (1,):
        reading.columns[SIGMA] = np.broadcast_to(sigma, y.shape)
    elif sigma.shape == (y.size, y.size) and y.size > 1:
        variances = sigma.diagonal().reshape(y.shape)
        reading.columns[SIGMA] = np.sign(variances) * np.sqrt(abs(variances))
        return np.where(reading.masks.pop(SIGMA, False), np.nan, sigma)
    return None


def _has_outputs(reading: Reading, loss: Loss) -> bool:
    """Return whether y has several outputs, each with a loss of its own."""
    y = reading.columns.get(TARGET)
    is_separable = loss.target != "classes" and not isinstance(loss, OwnLoss)
    return is_separable and isinstance(y, np.ndarray) and y.ndim > 1 and y.size > len(y)


def leave_out_missing_cells(reading: Reading, loss: Loss) -> None:
    """Give a weight of zero to the missing cells of a y with several outputs.

    A row with no other cell is left with its missing values.
    """
    if not _has_outputs(reading, loss):
        return
    shape = reading.columns[TARGET].shape
    names = [x for x in (TARGET, SIGMA) if np.shape(reading.columns.get(x, 0.0)) == shape]
    is_clean = all(x not in reading.masks and looks_finite(reading.columns[x]) for x in names)
    if is_clean and not reading.where:  # All the pieces of the data need the same columns.
        return
    values = [np.where(reading.masks.pop(x, False), np.nan, reading.columns[x]) for x in names]
    present = ~np.isnan(np.array(values)).any(0).reshape(shape[0], -1)
    if (present == present[:, :1]).all() and not reading.where:
        reading.columns |= dict(zip(names, values, strict=True))
        return
    # Any valid value will do for such a cell. A neighbour's also suits the search for a start.
    cells = np.arange(present.size).reshape(present.shape)
    first = np.where(present.any(0), cells[present.argmax(0), cells[0]], present.argmax())
    donors = np.maximum.accumulate(np.where(present, cells, -1), axis=0)
    donors = np.where(present.any(1)[:, None], np.where(donors < 0, first, donors), cells)
    for name, each in zip(names, values, strict=True):
        reading.columns[name] = each.ravel()[donors].reshape(shape)
    reading.add(CELL_WEIGHTS, present.reshape(shape).astype(float), reading.titles[TARGET])


def settle_error_bars(
    reading: Reading, definition: Definition, loss: Loss, covariance: np.ndarray | None
) -> None:
    """Check the error bars of the rows that are kept, and turn them into the loss's columns."""
    if SIGMA not in reading.columns:
        return
    uncertain = [name for name in definition.sources if sigma_x_of(name) in reading.columns]
    if uncertain and (covariance is not None or _has_outputs(reading, loss)):
        raise ValueError("sigma_x needs a y with one output, and a sigma for each row.")
    for name in uncertain:
        _check_input(reading, name)
    if covariance is not None:
        _add_factor(reading, covariance)
    sigma = reading.columns[SIGMA]
    if _has_outputs(reading, loss) and sigma.shape == reading.columns[TARGET].shape:
        reading.require(SIGMA, lambda x: x > 0, "must be positive")
        present = reading.columns.get(CELL_WEIGHTS, np.ones(sigma.shape))
        least = sigma.reshape(len(sigma), -1).min(1).astype(float)
        reading.columns[SIGMA] = least
        reading.add(CELL_WEIGHTS, present * (least / sigma.T).T ** 2, reading.titles[SIGMA])


def _check_input(reading: Reading, name: str) -> None:
    key, values = sigma_x_of(name), reading.columns[name]
    if not isinstance(values, np.ndarray):
        raise ValueError(f"{reading.titles[name]} must be an array of numbers to have sigma_x.")
    bars = reading.columns[key]
    if bars.shape not in (values.shape, values.shape[:1]):
        raise ValueError(
            f"{reading.titles[key]} has shape {bars.shape}, but {reading.titles[name]} has "
            f"{values.shape}."
        )
    reading.require(key, lambda x: x >= 0, "must not be negative")
    reading.columns[name] = values.astype(float, copy=False)


def _add_factor(reading: Reading, covariance: np.ndarray) -> None:
    """Add the covariance's Cholesky factor to the columns.

    SIGMA becomes each value's standard deviation, given the errors of those before it.
    """
    reading.require(SIGMA, lambda x: x > 0, "must have a positive diagonal")
    y = reading.columns[TARGET]
    if reading.kept is not None:
        outputs = y.size // len(y)
        kept = (reading.kept[:, None] * outputs + np.arange(outputs)).ravel()
        covariance = covariance[np.ix_(kept, kept)]
    if WEIGHTS in reading.columns and not np.isin(reading.columns[WEIGHTS], (0, 1)).all():
        raise ValueError("With a covariance matrix as sigma, weights can only be 0 or 1.")
    present = present_cells(reading.columns).ravel()
    scale = np.sqrt(covariance.diagonal()[present])
    correlation = covariance[np.ix_(present, present)] / scale / scale[:, None]
    if not (abs(correlation - correlation.T) < 1e-6).all():
        raise ValueError("A covariance matrix, as sigma, must be finite and symmetric.")
    factor = cholesky_factor(covariance, present)
    reading.columns[SIGMA] = factor.diagonal().reshape(y.shape).copy()
    unit = (factor / factor.diagonal()).reshape(len(y), -1)
    reading.add(CORRELATION_FACTOR, unit, reading.titles[SIGMA])


def present_cells(columns: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return, in the shape of y, whether each of its values counts."""
    cells = columns.get(CELL_WEIGHTS, np.ones(columns[TARGET].shape))
    return ((cells != 0).T & (np.ravel(columns.get(WEIGHTS, 1)) != 0)).T


def count_missing_cells(rows: Rows) -> int:
    """Return the number of cells of y that are missing from rows that count."""
    return sum(rows.each(_missing_in)) if CELL_WEIGHTS in rows.columns else 0


def _missing_in(rows: Rows) -> int:
    present = present_cells(rows.columns).reshape(rows.count, -1)
    return int(np.count_nonzero(~present[present.any(1)]))


def error_bars(columns: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Return the standard deviation of each value of y, in its shape; NaN for a missing cell."""
    if SIGMA not in columns:
        return None
    shape, cells = columns[TARGET].shape, columns.get(CELL_WEIGHTS, 1.0)
    cells = np.broadcast_to(np.where(cells > 0, cells, np.nan), shape)
    bars = (columns[SIGMA] / np.sqrt(cells).T).T
    if CORRELATION_FACTOR not in columns:
        return bars
    factor = columns[CORRELATION_FACTOR].reshape(bars.size, -1)
    marginal = np.linalg.norm(factor * np.nan_to_num(bars).ravel(), axis=1).reshape(shape)
    return np.where(np.isnan(bars), np.nan, marginal)
