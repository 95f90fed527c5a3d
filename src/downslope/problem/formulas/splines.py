"""Natural cubic splines: where their knots go, and their basis as NumPy code."""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial

import numpy as np
lazy import scipy.interpolate

from downslope.data.quantiles import quantiles
from downslope.data.rows import Rows, row_slices
from downslope.problem.formulas.syntax import Factor
from downslope.problem.models.levels import Array
from downslope.problem.models.text import TextArray

type Knots = tuple[float, ...]


def knots_for(spline: Factor, rows: Rows, levels: Mapping[str, tuple], weights: str) -> Knots:
    """Return a knot at each end of the data, and the others at equally spaced quantiles.

    Rows count unless they are zero in the column `weights`. A value that is so common that it would
    take several knots gets one, and the rest of the data shares the others.
    """
    ties = np.empty(0)
    while True:
        chunks = partial(_values, spline, levels, weights, ties)
        if ties.size and not any(rows.each(partial(_has_values, chunks))):
            break
        shares = np.linspace(0, 1, spline.size + 1 - len(ties))
        knots = np.sort(np.append(ties, quantiles(rows, chunks, shares)))
        repeated = np.unique(knots[1:][np.diff(knots) == 0])
        if not repeated.size:
            return tuple(knots.tolist())
        ties = np.union1d(ties, repeated)
    raise ValueError(
        f"{spline.label} needs {spline.size + 1} different values of {spline.expression.text}, but "
        f"there are only {len(ties)}. Ask for fewer coefficients, or use cat() for one at each."
    )


def _values(
    spline: Factor, levels: Mapping[str, tuple], weights: str, left_out: np.ndarray, rows: Rows
) -> Iterator[np.ndarray]:
    columns = {name: rows.columns[name] for name in spline.expression.names}
    for part in row_slices(next(iter(columns.values())), rows.count):
        inputs = {
            name: TextArray.of(column[part], name, levels[name])
            if name in levels
            else column[part].astype(float)
            for name, column in columns.items()
        }
        with np.errstate(all="ignore"):
            values = np.asarray(spline.expression(inputs), float)
        if values.ndim != 1:
            raise ValueError(f"{spline.label} needs one number for each row.")
        counts = rows.columns[weights][part] > 0 if weights in rows.columns else np.True_
        for row in np.flatnonzero(counts & ~np.isfinite(values))[:1]:
            place = rows.locate(part.start + row)
            raise ValueError(f"{spline.expression.text} is {values[row]} at {place}.")
        yield values[counts & ~np.isin(values, left_out)]


def _has_values(chunks: partial[Iterator[np.ndarray]], rows: Rows) -> bool:
    return any(map(len, chunks(rows)))


def basis(x: Array, knots: Knots) -> Array:
    """Return the cardinal basis: column k is 1 at the knot after k, and 0 at the other knots.

    Each interval adds its own cubic in the share of it that lies below x, so no term is large and
    nothing cancels, however uneven the knots are. Beyond the ends the spline is straight.
    """
    starts, widths = np.array(knots[:-1]), np.diff(knots)
    share = np.clip((x[:, None] - starts) / widths, 0, 1)
    (linear, square, cube), (first_slope, last_slope) = _coefficients(knots)
    before, after = np.minimum(x - knots[0], 0), np.maximum(x - knots[-1], 0)
    inside = share @ linear + share**2 @ square + share**3 @ cube
    return inside + before[:, None] * first_slope + after[:, None] * last_slope


@lru_cache(maxsize=64)
def _coefficients(knots: Knots) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each power's coefficients by interval and column, and the slopes at the two ends."""
    curves = scipy.interpolate.CubicSpline(knots, np.eye(len(knots))[:, 1:], bc_type="natural")
    widths = np.diff(knots)[:, None]
    by_power = [curves.c[-1 - power] * widths**power for power in (1, 2, 3)]
    return by_power, curves([knots[0], knots[-1]], 1)
