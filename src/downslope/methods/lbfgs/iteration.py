"""The L-BFGS iteration (Nocedal, 1980), with a preconditioner as its initial inverse Hessian.

Under bounds or an L1 penalty each step stays within one orthant, as in OWL-QN (Andrew and Gao,
2007).
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
import scipy

from downslope.methods.termination import Ending

_MIN_PAIRS, _MAX_PAIRS = 4, 20
# Pairs are misleading if they predict so much less of a reduction than the preconditioner alone.
_MAX_DISAGREEMENT = 1e4
_MAX_TRIALS = 60  # Of one line search; enough to come back from an overflow.
_ARMIJO = 1e-4  # The share of the linear prediction that a step must achieve.


class Evaluation(NamedTuple):
    position: np.ndarray
    loss: float
    gradient: np.ndarray  # Without that of an L1 penalty.


class CurvaturePair(NamedTuple):
    """A step s, the change y in the gradient over it, and sᵀy."""

    step: np.ndarray
    change: np.ndarray
    curvature: float


class _AcceptedStep(NamedTuple):
    point: Evaluation
    pair: CurvaturePair
    reduction: float


class PreconditionedProblem(Protocol):
    """A smooth function to minimise, with an optional L1 penalty and bounds."""

    is_constrained: bool  # Whether there are bounds or an L1 penalty.
    l1: np.ndarray
    low: np.ndarray
    high: np.ndarray
    dispersion: float  # The scale of the loss, or zero if that is unknown.

    def at(self, position: np.ndarray) -> Evaluation:
        """Evaluate the loss and the gradient."""

    def precondition(self, gradient: np.ndarray) -> np.ndarray:
        """Multiply by an approximation of the inverse Hessian."""

    def refresh(self, point: Evaluation, steps: int, pairs: deque[CurvaturePair]) -> None:
        """Measure the preconditioner again, and adapt the point and the pairs to it in place."""

    def rounding(self, point: Evaluation) -> float:
        """Return the loss that rounding in the predictions would cause by itself."""


class LBFGS:
    """The iteration's state, which lasts from one call of `descend` to the next.

    Args:
        work: The operations in one evaluation. Applying the pairs is kept cheaper than that.
        on_step: Called after each step; any ending but `RUNNING` stops the descent.
        min_scaling: L-BFGS shrinks the preconditioner to suit the steepest directions, which the
            pairs already cover. This is the least factor that it may use, and each step that is
            too long halves it.
    """

    def __init__(
        self,
        problem: PreconditionedProblem,
        start: Evaluation,
        work: float,
        max_steps: int,
        on_step: Callable[[Evaluation], Ending] | None = None,
        min_scaling: float = 0.0,
    ) -> None:
        self.problem, self.point, self.min_scaling = problem, start, min_scaling
        self.max_steps, self.on_step = max_steps, on_step
        pairs = min(max(work / (8 * start.position.size + 1), _MIN_PAIRS), _MAX_PAIRS)
        self.pairs: deque[CurvaturePair] = deque(maxlen=int(pairs))
        self.steps, self.next_refresh = 0, 2
        self.direction = np.zeros_like(start.position)  # Of the next step.
        self.rounding = problem.rounding(start)

    def descend(self, absolute: float, relative: float = 0.0) -> Ending:
        """Step until the predicted reduction, and the recent ones, are within the tolerances."""
        problem, reductions = self.problem, list[float]()
        while True:
            if self.steps >= self.next_refresh:
                self.refresh()
            gradient, low, high = self._orthant()
            self.direction = self._direction(gradient, low < high)
            predicted = -np.vdot(gradient, self.direction) / 2
            # The slower the descent, the more of it must have gained nothing.
            recent = sum(reductions[len(reductions) - (len(reductions) + 1) // 5 :])
            # A log-likelihood can be far from zero for no reason but its constant.
            size = min(abs(self.point.loss), problem.dispersion or np.inf)
            allowed = absolute + relative * size + self.rounding
            if max(predicted, recent) <= allowed or not predicted:
                plain = np.vdot(gradient, problem.precondition(gradient)) / 2 if self.pairs else 0
                if plain <= _MAX_DISAGREEMENT * (allowed + self._noise()):
                    return Ending.CONVERGED
                self.pairs.clear()
            elif self.steps >= self.max_steps:
                return Ending.STEP_LIMIT
            elif found := self._line_search(gradient, low, high):
                self.point, self.steps = found.point, self.steps + 1
                reductions.append(found.reduction)
                if found.pair.curvature > 0:
                    self.pairs.append(found.pair)
                if self.on_step and (ending := self.on_step(self.point)):
                    return ending
            elif self.pairs:
                self.pairs.clear()
            else:
                return Ending.CONVERGED if predicted <= self._noise() else Ending.STALLED

    def refresh(self) -> None:
        """Measure the preconditioner again; the intervals at which that happens grow."""
        self.problem.refresh(self.point, self.steps, self.pairs)
        self.rounding = self.problem.rounding(self.point)
        self.next_refresh = self.steps + min(self.steps + 2, max(16, self.steps // 4))

    def _noise(self) -> float:
        """Return the change in the loss under which a change may be rounding."""
        loss = abs(self.point.loss)
        return 1e-13 * loss + np.sqrt(self.rounding * loss) + self.rounding

    def _orthant(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the pseudo-gradient, and the box in which the objective is smooth.

        For entries in the active set, the gradient is zero and the box has no width.
        """
        problem, (position, _, gradient) = self.problem, self.point
        if not problem.is_constrained:
            return gradient, np.array(-np.inf), np.array(np.inf)
        side = np.where(
            position == 0, -np.sign(gradient) * (abs(gradient) > problem.l1), np.sign(position)
        )
        gradient, has_l1 = gradient + side * problem.l1, problem.l1 > 0
        low = np.where(has_l1 & (side >= 0), np.maximum(problem.low, 0), problem.low)
        high = np.where(has_l1 & (side <= 0), np.minimum(problem.high, 0), problem.high)
        active = ((position <= low) & (gradient > 0)) | ((position >= high) & (gradient < 0))
        return (
            np.where(active, 0, gradient),
            np.where(active, position, low),
            np.where(active, position, high),
        )

    def _direction(self, gradient: np.ndarray, free: np.ndarray) -> np.ndarray:
        """Return −Hg by the two-loop recursion, on the entries that are free."""
        precondition, pairs = self.problem.precondition, list(self.pairs)
        if not free.all():
            parts = [_pair(pair.step * free, pair.change * free) for pair in pairs]
            pairs = [
                part
                for part, whole in zip(parts, pairs, strict=True)
                if part.curvature > 1e-3 * whole.curvature
            ]
        direction, alphas = np.negative(gradient, order="C"), []
        for step, change, curvature in reversed(pairs):
            alphas.append(np.vdot(step, direction) / curvature)
            _add_multiple(direction, -alphas[-1], change)
        direction = np.ascontiguousarray(precondition(direction))
        if pairs:
            _, change, curvature = pairs[-1]
            direction *= max(curvature / np.vdot(change, precondition(change)), self.min_scaling)
        for (step, change, curvature), alpha in zip(pairs, reversed(alphas), strict=True):
            _add_multiple(direction, alpha - np.vdot(change, direction) / curvature, step)
        return direction

    def _line_search(
        self, gradient: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> _AcceptedStep | None:
        """Search the projected path for a step that meets the Wolfe conditions, or Armijo's."""
        here, length, may_grow = self.point, 1.0, True
        found: _AcceptedStep | None = None
        for _ in range(_MAX_TRIALS):
            position = here.position + length * self.direction
            if self.problem.is_constrained:
                position = np.clip(position, low, high)
            step = position - here.position
            linear = -np.vdot(gradient, step)
            there = self.problem.at(position) if linear > 0 else here
            pair, reduction = _pair(step, there.gradient - here.gradient), here.loss - there.loss
            if abs(reduction) <= self._noise():  # Gradients still tell what the losses cannot.
                reduction = linear - pair.curvature / 2
            if reduction > _ARMIJO * linear > 0 and np.isfinite(pair.curvature):
                if found and reduction <= found.reduction:
                    break
                found = _AcceptedStep(there, pair, reduction)
                if pair.curvature > 0.1 * linear or not may_grow:
                    break
                length *= 5
            elif found or not step.any():
                break
            else:  # Backtrack to the minimum of the quadratic interpolant.
                least = linear / (2 * (linear - reduction)) if linear > reduction else 0
                length, may_grow = length * np.clip(np.nan_to_num(least), 0.1, 0.5), False
                if self.pairs:
                    self.min_scaling /= 2
        return found


def _pair(step: np.ndarray, change: np.ndarray) -> CurvaturePair:
    return CurvaturePair(step, change, float(np.vdot(step, change)))


def _add_multiple(target: np.ndarray, factor: float, values: np.ndarray) -> None:
    """Add to a C-ordered array in place, with no temporary."""
    scipy.linalg.blas.daxpy(values.ravel(), target.ravel(), a=factor)
