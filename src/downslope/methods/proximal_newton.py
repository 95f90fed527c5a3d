"""Minimises a smooth convex function plus an L1 penalty, by Newton steps on a working set.

Each step solves the quadratic model exactly in the nonzero entries and the most promising others
(Lee, Sun and Saunders, 2014), so the Hessian is needed only among those.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from downslope.methods.active_set import MAX_FREE_ENTRIES, L1Quadratic
from downslope.methods.termination import Ending

_MIN_CANDIDATES = 32
_MAX_STEPS = 500
_STEPS_PER_HESSIAN = 4  # BFGS updates serve in between.
_ARMIJO, _MIN_LENGTH = 1e-4, 1e-12


class SmoothFunction(Protocol):
    def value_and_gradient(self, x: np.ndarray) -> tuple[float, np.ndarray]: ...

    def hessian(self, x: np.ndarray, entries: np.ndarray) -> np.ndarray:
        """Return the second derivatives among the entries with these indices.

        `x` is the point that was evaluated last.
        """


class Curvature(NamedTuple):
    """A Hessian among some entries, for a nearby problem. `bfgs` keeps its inverse here."""

    entries: np.ndarray
    matrix: np.ndarray


class Minimum(NamedTuple):
    x: np.ndarray
    ending: Ending
    curvature: Curvature | None
    steps: int


def proximal_newton(
    function: SmoothFunction,
    x: np.ndarray,
    l1: np.ndarray,
    tolerance: Callable[[float], float],
    curvature: Curvature | None = None,
) -> Minimum:
    """Step from `x` until the predicted reduction is under `tolerance(value)`, and once more."""
    value, gradient = function.value_and_gradient(x)
    age = 0
    for steps in range(_MAX_STEPS):
        is_free = (x != 0) | (l1 == 0)
        excess = np.where(is_free, 0, abs(gradient) / np.where(is_free, 1, l1) - 1)
        is_needed = is_free | (excess > 0)
        count = np.count_nonzero(is_needed)
        is_whole = curvature is not None and np.count_nonzero(is_needed[curvature.entries]) == count
        if curvature is None or not is_whole or age >= _STEPS_PER_HESSIAN:
            entries = _working_set(is_free, excess)
            if len(entries) > MAX_FREE_ENTRIES:
                break
            is_whole = np.count_nonzero(is_needed[entries]) == count
            curvature, age = Curvature(entries, function.hessian(x, entries)), 0
        entries, matrix = curvature
        step = np.zeros_like(x)
        step[entries] = L1Quadratic(matrix, gradient[entries], x[entries]).solve(l1[entries])
        step[entries] -= x[entries]
        penalty = l1 @ abs(x)
        slope = gradient @ step + l1 @ abs(x + step) - penalty
        if abs(slope) <= 2 * tolerance(value + penalty) and (is_whole or not step.any()):
            return Minimum(x + step, Ending.CONVERGED, curvature, steps)
        length = 1.0
        while length > _MIN_LENGTH:
            there = x + length * step
            new_value, new_gradient = function.value_and_gradient(there)
            if new_value + l1 @ abs(there) - (value + penalty) < _ARMIJO * length * min(slope, 0):
                break
            length /= 4
        else:  # With the true Hessian, only rounding can keep a step from gaining.
            if not age and np.isfinite(slope):
                return Minimum(x, Ending.CONVERGED, curvature, steps)
            curvature = None
            function.value_and_gradient(x)
            continue
        moved, change = length * step[entries], (new_gradient - gradient)[entries]
        curvature = Curvature(entries, _bfgs(matrix, moved, change))
        x, value, gradient = there, new_value, new_gradient
        age += 1 if length == 1 else _STEPS_PER_HESSIAN
    return Minimum(x, Ending.STEP_LIMIT, curvature, steps)


def _working_set(is_free: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Return the free entries, and those of the others whose gradients are nearest the penalty."""
    count = int(np.count_nonzero(is_free))
    count += max(count // 2, _MIN_CANDIDATES)
    if count >= len(excess):
        return np.arange(len(excess))
    return np.sort(np.argpartition(np.where(is_free, -np.inf, -excess), count)[:count])


def _bfgs(matrix: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Return the Hessian, updated to give this change in the gradient over this step."""
    expected = matrix @ step
    if not min(step @ change, step @ expected) > 0:
        return matrix
    pair = np.stack([change, expected])
    return matrix + pair.T / [step @ change, -step @ expected] @ pair
