"""Finds at a glance the rows that would stop a fit, so that others' rows can be taken in together.

It only sorts rows. `intake` has the last word on a fit with such a row, and words the error.
"""

import numpy as np

from downslope.data.categories import Categories
from downslope.data.rows import looks_finite, rows_where
from downslope.problem.losses import Loss
from downslope.problem.rows.reading import SIGMA, TARGET, WEIGHTS, Reading


def unusable_rows(reading: Reading, loss: Loss) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows with a missing value, and the others with an infinite or impossible one."""
    missing, nothing = reading.missing_rows(allowed=True, finite=False), np.empty(0, np.intp)
    invalid = [nothing]
    for name, column in reading.columns.items():
        if isinstance(column, Categories):
            continue
        if not looks_finite(column):
            invalid.append(rows_where(np.isinf, column))
        if name == SIGMA:
            invalid.append(np.nonzero(column <= 0)[0])
        elif name == WEIGHTS or (name == TARGET and loss.target == "counts"):
            invalid.append(np.nonzero(column < 0)[0])
    absent = nothing if missing is None else np.flatnonzero(missing)
    return absent, np.setdiff1d(np.concatenate(invalid), absent)
