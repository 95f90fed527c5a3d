"""Minimises a quadratic model within a radius, bounds and an L1 penalty. A routine."""

import numpy as np

from downslope.methods.trust_region.quadratic import QuadraticModel
from downslope.problem.parameters.layout import projected_gradient

RADIUS_SLACK = 1.1  # A step may be so much longer than the radius.


def norm(vector: np.ndarray) -> float:
    return np.sqrt(vector @ vector)


class Subproblem:
    """The least of m(s) + l1·|theta + s| + damping·|metric·s|²/2, with low ≤ theta + s ≤ high."""

    def __init__(self, size: int) -> None:
        self.low, self.high, self.l1, self.metric = np.zeros((4, size))
        self.is_constrained = False
        # The last solution.
        self.damping = 0.0
        self.step, self.target = np.zeros((2, size))  # A target on a bound or at zero is exact.
        self.free = np.zeros(size, bool)  # The entries outside the active set.
        self.reduction = 0.0  # That the model predicts.

    def constrain(self, low: np.ndarray, high: np.ndarray, l1: np.ndarray) -> None:
        self.low[:], self.high[:], self.l1[:] = low, high, l1
        is_limited = (low < high) & (np.isfinite(low) | np.isfinite(high))
        self.is_constrained = bool((is_limited | (l1 > 0)).any())

    def solve(self, model: QuadraticModel, damping: float) -> None:
        """Solve for one value of the Levenberg-Marquardt parameter. Zero gives Newton's step."""
        self.damping = damping
        self.free[:] = ~model.is_frozen & (self.low < self.high)
        if self.is_constrained:
            self._solve_by_active_set(model)
            self.step[:] = self.target - model.theta
        else:
            model.factor(self.free, damping, self.metric)
            self.step[:] = -model.solve(model.gradient)
            self.target[:] = model.theta + self.step
        self.reduction = self._predicted(model, self.step)

    def solve_within(self, model: QuadraticModel, radius: float) -> None:
        """Raise the damping until |metric·step| is within the radius.

        This is Newton's method on 1/|metric·step|, which is concave and nearly linear in the
        damping, so it never overshoots (Moré, 1978).
        """
        for _ in range(30):
            length = norm(self.metric * self.step)
            if not length > RADIUS_SLACK * radius:
                return
            direction = self.metric * (self.metric * self.step / length)
            rate = direction @ model.solve(direction)
            increase = (length / radius - 1) / rate if rate > 0 else 1.0
            self.solve(model, max(self.damping + increase, RADIUS_SLACK * self.damping))

    def _predicted(self, model: QuadraticModel, step: np.ndarray) -> float:
        smooth = (model.gradient + model.times(step) / 2) @ step
        return -smooth - self.l1 @ (abs(model.theta + step) - abs(model.theta))

    def _merit(self, model: QuadraticModel, point: np.ndarray) -> float:
        """Return the predicted reduction at a point, less the damping's term."""
        step = point - model.theta
        return self._predicted(model, step) - self.damping / 2 * np.square(self.metric * step).sum()

    def _solve_by_active_set(self, model: QuadraticModel) -> None:
        """Hold each entry that runs into a bound or zero, and release those that pull away."""
        point, free, has_l1 = self.target, self.free, self.l1 > 0
        point[:] = model.theta
        movable = free & True
        free &= (point > self.low) & (point < self.high) & ~(has_l1 & (point == 0))
        signs, best = np.sign(point), -np.inf
        is_least = False  # Over the free entries.
        for _ in range(20 + 4 * len(point)):
            step = point - model.theta
            gradient = model.gradient + model.times(step)
            gradient += self.damping * self.metric * (self.metric * step)
            if is_least:
                projected = projected_gradient(point, gradient, self.l1, self.low, self.high)
                released = movable & ~free & (projected != 0)
                if not released.any() or self._merit(model, point) <= best:
                    return
                best = self._merit(model, point)
                free |= released
                signs = np.where(point == 0, -np.sign(projected), np.sign(point))
            model.factor(free, self.damping, self.metric)
            direction = -model.solve(gradient + self.l1 * signs)
            low = np.where(has_l1 & (signs > 0), np.maximum(self.low, 0), self.low)
            high = np.where(has_l1 & (signs < 0), np.minimum(self.high, 0), self.high)
            end = np.clip(point + direction, low, high)
            blocked = end != point + direction
            is_least = not blocked.any()
            if not is_least and self._merit(model, end) <= self._merit(model, point):
                # Then go only as far as the first obstacle.
                shares = np.where(blocked, (end - point) / direction, np.inf)
                blocked = shares <= shares.min()
                end = np.where(blocked, end, np.clip(point + shares.min() * direction, low, high))
            point[:] = end
            free &= ~blocked
