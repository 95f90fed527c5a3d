"""Each parameter's value beside its standard error, Wald interval and p-value."""

from typing import NamedTuple

import numpy as np
import scipy

from downslope.results.result import Result
from downslope.results.uncertainty import critical_value

type Limits = dict[str, tuple[float, float]]


class Entries(NamedTuple):
    """The parameters' entries, in the order of `params`, under the names that the report prints."""

    names: list[str]
    positions: np.ndarray  # In theta, followed by the wholly fixed parameters.
    values: np.ndarray


def entries_of(result: Result) -> Entries:
    model, layout = result.model, result.model.parameters
    params, names = layout.named(result.solution.theta), list[str]()
    for name, (_, shape) in layout.places.items():
        labels = model.entry_labels(name, shape)
        for index in np.ndindex(shape):
            where = ", ".join(str(each[i]) for each, i in zip(labels, index, strict=True))
            names.append(f"{name}[{where}]" if shape else name)
    positions = [np.arange(place.start, place.stop) for place, _ in layout.places.values()]
    values = [np.ravel(params[name]) for name in layout.places]
    return Entries(names, np.concatenate(positions), np.concatenate(values).astype(float))


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, as 0.95 does, not {level}.")


def coefficient_table(result: Result, level: float = 0.95) -> dict[str, np.ndarray]:
    """Return the columns name, value, stderr, low, high and p. The limits keep within bounds."""
    check_level(level)
    layout, uncertainty = result.model.parameters, result.uncertainty
    names, positions, values = entries_of(result)

    def by_entry(of_theta: np.ndarray, fill: float) -> np.ndarray:
        return np.append(of_theta, np.full(len(values) - layout.size, fill))[positions]

    errors = by_entry(np.where(layout.low == layout.high, 0, uncertainty.errors), 0.0)
    dof = by_entry(uncertainty.entry_dof, np.inf)
    reach = critical_value(level, dof) * errors
    with np.errstate(all="ignore"):
        p = 2 * scipy.special.stdtr(dof, -abs(values) / errors)
    is_fixed = by_entry(layout.low == layout.high, True)
    return {
        "name": np.array(names),
        "value": values,
        "stderr": errors,
        "low": np.maximum(values - reach, by_entry(layout.low, -np.inf)),
        "high": np.minimum(values + reach, by_entry(layout.high, np.inf)),
        "p": np.where(is_fixed, np.nan, p),
    }


def wald_limits(result: Result, level: float) -> Limits:
    table = coefficient_table(result, level)
    names, low, high = (table[column].tolist() for column in ("name", "low", "high"))
    return dict(zip(names, zip(low, high, strict=True), strict=True))
