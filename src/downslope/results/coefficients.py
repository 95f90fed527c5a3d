"""Each parameter's value beside its standard error, Wald interval and p-value."""

import numpy as np
lazy import scipy.special

from downslope.results.propagation import all_errors
from downslope.results.result import Result
from downslope.results.uncertainty import critical_value

type Limits = dict[str, tuple[float, float]]


@np.errstate(all="ignore")
def correlation(result: Result) -> np.ndarray | None:
    covariance = result.covariance()
    if covariance is None:
        return None
    errors = np.sqrt(covariance.diagonal())
    return np.clip(covariance / errors / errors[:, None], -1, 1)


def coefficient_table(result: Result, level: float = 0.95) -> dict[str, np.ndarray]:
    """Return the columns name, value, stderr, low, high and p. The limits keep within bounds."""
    layout, uncertainty = result.model.parameters, result.uncertainty
    positions = layout.positions()
    values = layout.all_values(result.solution.theta)[positions]

    def by_entry(of_theta: np.ndarray, if_tied: float) -> np.ndarray:
        found = np.append(of_theta, np.full(len(values) - layout.size, if_tied))
        found[layout.ties.positions if layout.ties else []] = if_tied
        return found[positions]

    errors = all_errors(result)[positions]
    dof = by_entry(uncertainty.entry_dof, min(uncertainty.entry_dof, default=np.inf))
    reach = critical_value(level, dof) * errors
    with np.errstate(all="ignore"):
        p = 2 * scipy.special.stdtr(dof, -abs(values) / errors)
    is_fixed = by_entry(layout.low == layout.high, True) & (errors == 0)
    return {
        "name": np.array([each.name for each in result.model.entries()]),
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
