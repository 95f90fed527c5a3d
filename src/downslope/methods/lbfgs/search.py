"""L-BFGS steps. Under bounds or an L1 penalty each stays within one orthant, as in OWL-QN."""

from collections import deque
from collections.abc import Callable
from typing import Any, Literal, Protocol

import numpy as np

from downslope.methods.lbfgs.space import Pair, Point

Ending = Literal["converged", "stalled", "budget", "interrupted"]

_MOST_PAIRS, _FEWEST_PAIRS = 20, 4
_MOST_DOUBT = 1e4  # Pairs that promise so much less than the plain scaling does are misleading.
_MOST_TRIALS = 60  # Of one line search; enough to come back from an overflow.


class Landscape(Protocol):
    """What a search needs of the function that it minimises. `Space` explains each part."""

    start: Point
    is_constrained: bool
    l1: Any
    low: Any
    high: Any
    dispersion: float
    preconditioned: Any

    def at(self, position: np.ndarray) -> Point: ...
    def measure(self, point: Point, passes: int, pairs: deque[Pair]) -> None: ...
    def rounding(self, point: Point) -> float: ...


class Search:
    def __init__(
        self,
        space: Landscape,
        work: float,
        most_steps: int,
        on_step: Callable[[Search], bool] | None = None,
        trust: float = 0.0,
    ) -> None:
        """`work` is that of one pass. A true result of `on_step` ends the search.

        L-BFGS shrinks the preconditioner to suit the steepest directions, which the pairs already
        cover. `trust` is the least factor that it may use; each step that is too long halves it.
        """
        self.space, self.point, self.trust = space, space.start, trust
        self.most_steps, self.on_step = most_steps, on_step
        # The pairs should cost less to apply than a pass does.
        pairs = min(max(work / (8 * self.point.position.size + 1), _FEWEST_PAIRS), _MOST_PAIRS)
        self.pairs: deque[Pair] = deque(maxlen=int(pairs))
        self.steps, self.next_measure = 0, 2
        self.direction = np.zeros_like(self.point.position)  # Of the next step.
        self.rounding = space.rounding(self.point)

    def descend(self, absolute: float, relative: float = 0.0) -> Ending:
        """Until the loss seems to lie within so much of its least."""
        drops: list[float] = []
        while True:
            if self.steps >= self.next_measure:
                self.measure()
            slope, low, high = self._orthant()
            self.direction = direction = self._direction(slope, low < high)
            expected = -np.vdot(slope, direction) / 2
            # The slower the descent, the more of it must have gained nothing.
            recent = sum(drops[len(drops) - (len(drops) + 1) // 5 :])
            # A log-likelihood can be far from zero for no reason but its constant.
            size = min(abs(self.point.loss), self.space.dispersion or np.inf)
            allowed = absolute + relative * size + self.rounding
            if max(expected, recent) <= allowed or not expected:
                plain = np.vdot(slope, self.space.preconditioned(slope)) / 2 if self.pairs else 0
                if plain <= _MOST_DOUBT * (allowed + self._noise()):
                    return "converged"
                self.pairs.clear()
                continue
            if self.steps >= self.most_steps:
                return "budget"
            found = self._along(direction, slope, low, high)
            if found is None and not self.pairs:
                return "converged" if expected <= self._noise() else "stalled"
            if found is None:
                self.pairs.clear()
                continue
            drops.append(self._move_to(*found))
            if self.on_step and self.on_step(self):
                return "interrupted"

    def measure(self) -> None:
        self.space.measure(self.point, self.steps, self.pairs)
        self.rounding = self.space.rounding(self.point)
        self.next_measure = self.steps + min(self.steps + 2, max(16, self.steps // 4))

    def _noise(self) -> float:
        """Changes of the loss under this may be rounding."""
        loss = abs(self.point.loss)
        return 1e-13 * loss + np.sqrt(self.rounding * loss) + self.rounding

    def _orthant(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slope, and the box in which the objective is smooth. Held entries have no room."""
        space, (position, _, gradient) = self.space, self.point
        if not space.is_constrained:
            return gradient, np.array(-np.inf), np.array(np.inf)
        side = np.where(
            position == 0, -np.sign(gradient) * (abs(gradient) > space.l1), np.sign(position)
        )
        slope, has_corner = gradient + side * space.l1, space.l1 > 0
        low = np.where(has_corner & (side >= 0), np.maximum(space.low, 0), space.low)
        high = np.where(has_corner & (side <= 0), np.minimum(space.high, 0), space.high)
        held = ((position <= low) & (slope > 0)) | ((position >= high) & (slope < 0))
        return (
            np.where(held, 0, slope),
            np.where(held, position, low),
            np.where(held, position, high),
        )

    def _direction(self, slope: np.ndarray, free: np.ndarray) -> np.ndarray:
        """The two loops of Nocedal (1980), on the entries that are free."""
        precondition, pairs = self.space.preconditioned, list(self.pairs)
        if not free.all():
            parts = [(step * free, change * free, whole) for step, change, whole in pairs]
            curves = [float(np.vdot(step, change)) for step, change, _ in parts]
            pairs = [
                (step, change, curve)
                for (step, change, whole), curve in zip(parts, curves, strict=True)
                if curve > 1e-3 * whole
            ]
        direction, shares = -slope, []
        for step, change, curve in reversed(pairs):
            shares.append(np.vdot(step, direction) / curve)
            direction -= shares[-1] * change
        direction = precondition(direction)
        if pairs:
            _, change, curve = pairs[-1]
            direction *= max(curve / np.vdot(change, precondition(change)), self.trust)
        for (step, change, curve), share in zip(pairs, reversed(shares), strict=True):
            direction += (share - np.vdot(change, direction) / curve) * step
        return direction

    def _along(
        self, direction: np.ndarray, slope: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[Point, np.ndarray, np.ndarray, float] | None:
        """A lower point, with the step to it, the gradient's change and the loss's drop."""
        here, length, found, may_grow = self.point, 1.0, None, True
        for _ in range(_MOST_TRIALS):
            position = here.position + length * direction
            if self.space.is_constrained:
                position = np.clip(position, low, high)
            step = position - here.position
            promised = -np.vdot(slope, step)
            there = self.space.at(position) if promised > 0 else here
            change, drop = there.gradient - here.gradient, here.loss - there.loss
            curve = np.vdot(step, change)
            if abs(drop) <= self._noise():  # The slopes still tell what the losses cannot.
                drop = promised - curve / 2
            if drop > 1e-4 * promised > 0 and np.isfinite(curve):
                if found and drop <= found[3]:
                    break
                found = there, step, change, drop
                if curve > 0.1 * promised or not may_grow:
                    break
                length *= 5
            elif found or not step.any():
                break
            else:  # To the least of the parabola through both ends.
                least = promised / (2 * (promised - drop)) if promised > drop else 0
                length, may_grow = length * np.clip(np.nan_to_num(least), 0.1, 0.5), False
                self.trust /= 2 if self.pairs else 1
        return found

    def _move_to(self, point: Point, step: np.ndarray, change: np.ndarray, drop: float) -> float:
        curve = float(np.vdot(step, change))
        if curve > 0:
            self.pairs.append((step, change, curve))
        self.point, self.steps = point, self.steps + 1
        return drop
