"""Tells a run that blew up from one that is merely noisy."""

import numpy as np

from downslope.data.rows import Rows
from downslope.problem.objective import Objective
from downslope.problem.reading import TARGET

_BLOW_UP = 100  # Times the loss of a model that knows nothing: beyond any noise of a working rate.
ADVICE = (
    "Lower the learning rate, by ten times at first; columns of very different sizes need "
    "a very low one. The default method needs none"
)


def has_blown_up(objective: Objective, start: np.ndarray, opening: float, loss: float) -> bool:
    """`opening` is roughly the loss at the start, such as a batch's."""
    if not np.isfinite(loss):
        return True
    if loss - opening <= abs(opening):
        return False
    # A start near a perfect fit has a tiny loss, so the yardstick gives rows wrong targets.
    sample = objective.sample(1000, native=False)
    columns = dict(sample.rows.columns)
    if TARGET in columns:
        columns[TARGET] = np.random.default_rng(0).permutation(columns[TARGET])
    ignorant = sample.on(Rows(columns, sample.count)).value(start)
    if loss <= (_BLOW_UP - 1) * abs(ignorant):  # Whatever the start's loss, so no pass is needed.
        return False
    first = objective.value(start)
    return loss - first > _BLOW_UP * np.fmax(abs(first), abs(ignorant)) > 0
