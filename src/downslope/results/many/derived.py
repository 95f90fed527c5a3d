"""A quantity that follows from the parameters, for each of many fits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from downslope.data.rows import row_slices
from downslope.results.derived import Derived, DerivedQuantity, dof_in, with_interval
from downslope.results.many.store import Results
from downslope.results.propagation import flat_values


def derive_each(results: Results, what: str | Callable[..., Any], level: float) -> Derived:
    """Return arrays with the fits first. Those of failed fits are NaN."""
    quantity, count = DerivedQuantity(what, results.model), len(results)
    values = flat_values(results.model, results.params(), count)
    fitted = np.flatnonzero(~results.has_failed)
    value = errors = np.full(count, np.nan)
    degrees = results.t_degrees()
    for part in row_slices(results.columns["inverse_root"], len(fitted)):
        at = fitted[part]
        found, slopes = quantity.linearised(values[at])
        if not part.start:
            value, errors = np.full((2, count, *found.shape[1:]), np.nan)
            degrees = (np.zeros_like(value).T + degrees).T
        value[at] = found
        errors[at] = results.errors_of(slopes, at)
        for row in np.flatnonzero(np.isin(at, list(results.solutions))):
            degrees[at[row]] = dof_in(results.result(int(at[row])), slopes[row])
    return with_interval(value, errors, degrees, level)
