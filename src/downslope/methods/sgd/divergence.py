"""Tells a run that diverged from one that is merely noisy."""

import numpy as np

from downslope.data.rows import Rows
from downslope.problem.objective import Objective
from downslope.problem.rows.reading import TARGET

_MAX_GROWTH = 100  # Times the baseline's loss: beyond any noise of a working rate.


def has_diverged(objective: Objective, start: np.ndarray, first_loss: float, loss: float) -> bool:
    """Return whether `loss` is far above both the start's and that of a model without skill.

    `first_loss` is roughly the loss at the start, such as a batch's.
    """
    if not np.isfinite(loss):
        return True
    if loss - first_loss <= abs(first_loss):
        return False
    # A start near a perfect fit has a tiny loss, so the baseline shuffles the targets.
    sample = objective.sample(1000, native=False)
    columns = dict(sample.rows.columns)
    if TARGET in columns:
        columns[TARGET] = np.random.default_rng(0).permutation(columns[TARGET])
    baseline = sample.on(Rows(columns, sample.count)).value(start)
    if loss <= (_MAX_GROWTH - 1) * abs(baseline):  # Then no pass is needed for the start's loss.
        return False
    first = objective.value(start)
    return bool(loss - first > _MAX_GROWTH * np.fmax(abs(first), abs(baseline)) > 0)
