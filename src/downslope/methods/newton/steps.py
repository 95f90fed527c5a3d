"""Minimises a quadratic model: freely, within a radius, and within bounds and an L1 penalty."""

from typing import NamedTuple

import numpy as np

from downslope.methods.newton.quadratic import PLAIN_RESOLUTION, Spectrum
from downslope.methods.newton.surface import Point, Surface


class Step(NamedTuple):
    to: np.ndarray
    change: np.ndarray
    drop: float  # That the model predicts.
    free: np.ndarray | None = None  # The entries that nothing held; None for all.


class Stepper:
    """The steps from one point. `frozen` entries stay as they are."""

    def __init__(self, surface: Surface, point: Point, frozen: np.ndarray | None = None) -> None:
        objective = surface.objective
        self.theta, self.model, self.layout = point.theta, point.quadratic, objective.parameters
        self.l1 = objective.penalty.l1 * point.count if objective.penalty.has_l1 else None
        self.is_constrained = self.layout.is_bounded or self.l1 is not None
        self.frozen = self.model.idle if frozen is None else frozen | self.model.idle
        resolution = surface.resolution(point)
        # Plain sums have a floor under their eigenvalues, so that no slope goes unseen.
        self.cutoff = 0 if resolution == PLAIN_RESOLUTION else resolution
        if self.is_constrained or self.cutoff or np.count_nonzero(self.frozen):
            self.newton = self._solve(0.0, self.model.scale)
        else:
            pull = self.model.pull
            change = self.model.inverse @ -pull
            self.newton = Step(self.theta + change, change, float(pull @ pull) / 2)

    def within(self, radius: float, scale: np.ndarray) -> Step:
        """The best step s with |scale · s| about `radius` (Moré, 1978)."""
        free = ~self.frozen
        if self.is_constrained:
            free &= (self.newton.change != 0) | (self._slope(self.theta) != 0)
        spectrum = Spectrum(self.model.root[:, free], scale[free])
        slopes = spectrum.values * (self.model.pull @ spectrum.left)
        if self.is_constrained:
            slopes = self._slope(self.theta)[free] / scale[free] @ spectrum.right
        damping = _damping_for(radius, spectrum.values**2, slopes)
        if self.is_constrained:
            return self._solve(damping, scale)
        change = np.zeros_like(self.theta)
        change[free] = spectrum.right @ (-slopes / (spectrum.values**2 + damping)) / scale[free]
        return self._step(self.theta + change, change, free)

    def _step(self, to: np.ndarray, change: np.ndarray, free: np.ndarray) -> Step:
        moved = self.model.root @ change
        drop = -(self.model.pull + moved / 2) @ moved
        if self.l1 is not None:
            drop -= self.l1 @ (np.abs(to) - np.abs(self.theta))
        return Step(to, change, float(drop), free)

    def _slope(self, at: np.ndarray, extra: np.ndarray | float = 0.0) -> np.ndarray:
        """The model's slope, less what bounds and zeros hold back."""
        model = self.model
        slope = (model.pull + model.root @ (at - self.theta)) @ model.root + extra
        return self.layout.feasible_slope(at, slope, self.l1) * ~self.frozen

    def _direction(
        self, at: np.ndarray, free: np.ndarray, sides: np.ndarray, damping: float, scale: np.ndarray
    ) -> np.ndarray:
        """To the minimum over the free entries, with each staying on its side of zero."""
        model, so_far, direction = self.model, at - self.theta, np.zeros_like(at)
        pull = model.pull + model.root @ so_far
        linear = damping * scale**2 * so_far + (0 if self.l1 is None else self.l1 * sides)
        if not self.cutoff:  # The normal equations lose nothing that plain sums had.
            unit = model.scale[free]
            matrix = model.positive_unit[free][:, free] + np.diag(
                damping * (scale[free] / unit) ** 2
            )
            direction[free] = (
                np.linalg.solve(matrix, -(pull @ model.root + linear)[free] / unit) / unit
            )
            return direction
        spectrum = Spectrum(model.root[:, free], scale[free])
        values = spectrum.values
        slopes = values * (pull @ spectrum.left) * (spectrum.resolved(self.cutoff) | (damping > 0))
        slopes += linear[free] / scale[free] @ spectrum.right
        direction[free] = spectrum.right @ (-slopes / (values**2 + damping)) / scale[free]
        return direction

    def _solve(self, damping: float, scale: np.ndarray) -> Step:
        """An active-set method: hold what a step runs into, and release what pulls away."""
        at, layout = self.theta, self.layout
        if not self.is_constrained:
            change = self._direction(at, ~self.frozen, at, damping, scale)
            return self._step(at + change, change, ~self.frozen)

        def gain(to: np.ndarray) -> float:
            change = to - self.theta
            return self._step(to, change, free).drop - damping / 2 * np.sum((scale * change) ** 2)

        sticky = np.zeros(len(at), bool) if self.l1 is None else self.l1 > 0
        free = ~self.frozen & (at > layout.low) & (at < layout.high) & ~(sticky & (at == 0))
        sides, at_minimum, best = np.sign(at), not free.any(), -np.inf
        for _ in range(20 + 4 * len(at)):
            if at_minimum:
                slope = self._slope(at, damping * scale**2 * (at - self.theta))
                released = ~free & (slope != 0)
                if not released.any() or gain(at) <= best:
                    break
                best, free = gain(at), free | released
                sides = np.where(at == 0, -np.sign(slope), np.sign(at))
            low = np.where(sticky & (sides > 0), np.maximum(layout.low, 0), layout.low)
            high = np.where(sticky & (sides < 0), np.minimum(layout.high, 0), layout.high)
            direction = self._direction(at, free, sides, damping, scale)
            to = np.clip(at + direction, low, high)
            blocked = to != at + direction
            if blocked.any() and gain(to) <= gain(at):  # Then go only as far as the first obstacle.
                shares = np.where(blocked, (to - at) / np.where(blocked, direction, 1), np.inf)
                blocked = shares <= shares.min()
                to = np.where(blocked, to, np.clip(at + shares.min() * direction, low, high))
            at, free = to, free & ~blocked
            at_minimum = not blocked.any() or not free.any()
        return self._step(at, at - self.theta, free)


def _damping_for(radius: float, curvatures: np.ndarray, slopes: np.ndarray) -> float:
    """Newton's method on 1/|s|, which is nearly linear in the damping."""
    squares = slopes**2
    damping = max(
        float(np.sqrt(squares.sum())) / radius - curvatures[0], 1e-30 * curvatures[0], 1e-300
    )
    for _ in range(30):
        divisors = curvatures + damping
        parts = squares / divisors**2
        length = float(parts.sum()) ** 0.5
        if not length > 1.1 * radius:
            break
        damping += (length / radius - 1) * length**2 / float((parts / divisors).sum())
    return damping
