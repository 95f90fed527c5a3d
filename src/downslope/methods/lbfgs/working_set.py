"""Solves a wide L1 problem by proximal Newton steps, along a path of falling penalties."""

from functools import partial

import numpy as np

from downslope.methods.lbfgs.centred import CentredObjective
from downslope.methods.proximal_newton import proximal_newton
from downslope.methods.termination import Ending

_PENALTY_RATIO = 3.0  # From one stage to the next. The working set then grows by degrees.
_STAGE_TOLERANCE, _TOLERANCE = 1e-4, 1e-13  # Of the objective.


def suits_working_sets(space: CentredObjective) -> bool:
    """Return whether the problem is a smooth convex loss with an L1 penalty and no bounds."""
    objective, loss = space.objective, space.objective.graph.loss
    is_smooth = loss.is_quadratic or loss.is_likelihood or loss.smoothing_width > 0
    is_plain = not objective.parameters.is_bounded and not objective.penalty.own_slopes
    return objective.penalty.has_l1 and is_smooth and loss.is_convex and is_plain


class _SmoothPart:
    """A `SmoothFunction` of a flattened position. Each column of a Hessian takes a pass."""

    def __init__(self, space: CentredObjective) -> None:
        self.space, self.shape = space, space.places.shape
        self.columns: dict[int, np.ndarray] = {}  # Of the last Hessian, if it is constant.

    def value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        position, loss, gradient = self.space.at(x.reshape(self.shape))
        return loss - float(np.vdot(self.space.l1, abs(position))), gradient.ravel()

    def hessian(self, x: np.ndarray, entries: np.ndarray) -> np.ndarray:
        is_kept = self.space.objective.graph.loss.is_quadratic and len(entries) * len(x) < 1 << 25
        known, self.columns, rows = self.columns, {}, []
        for entry in entries.tolist():
            if (column := known.get(entry)) is None:
                direction = np.eye(1, len(x), entry).reshape(self.shape)
                column = self.space.hessian_times(x.reshape(self.shape), direction).ravel()
            if is_kept:
                self.columns[entry] = column
            rows.append(column[entries])
        return np.array(rows)


def _share_of(share: float, value: float) -> float:
    return share * abs(value)


def solve_on_working_sets(space: CentredObjective) -> np.ndarray | None:
    """Return the optimal position, or None if it has too many nonzero entries to be found so."""
    function, l1 = _SmoothPart(space), space.l1.ravel()
    x = np.where(l1 > 0, 0.0, space.start.position.ravel())
    factor = (abs(function.value_and_gradient(x)[1][l1 > 0]) / l1[l1 > 0]).max(initial=1.0)
    while np.isfinite(factor):
        factor = max(factor / _PENALTY_RATIO, 1.0)
        share = _STAGE_TOLERANCE if factor > 1 else _TOLERANCE
        x, ending, *_ = proximal_newton(function, x, factor * l1, partial(_share_of, share))
        if ending is not Ending.CONVERGED:
            break
        if factor == 1:
            return x.reshape(function.shape)
    return None
