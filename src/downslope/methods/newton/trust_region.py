"""Takes trust-region steps on one batch of rows until it can give a verdict."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from downslope.methods.newton.curvature import is_linear
from downslope.methods.newton.steps import Step, Stepper
from downslope.methods.newton.surface import EPSILON, Point, Surface
from downslope.problem.losses import Squared

Verdict = Literal[
    "converged", "unbounded", "stalled", "budget", "not finite", "interrupted", "plateau"
]

_FIRST_RADIUS = 0.1  # Of the start's own size: a longer first step often leaves its valley.
_COLLAPSE = 0.6  # On an exponential tail, a Newton step leaves 1/e of the curvature.
_REFINEMENTS = (2, 1.41, 1.19)  # Of a line search; on many rows, only the first repays its passes.
_LEVEL = 1e-3  # A gain, relative to the loss, that counts as none on a plateau.
_HARMLESS_DISTANCE = 1e-3  # Standard errors; where no step helps, this is near enough.


@dataclass
class Outcome:
    verdict: Verdict
    point: Point
    surface: Surface
    step: Step | None = None  # Newton's, from the point.
    distance: float = math.inf  # To the optimum, in standard errors.
    running: np.ndarray | None = None  # The entries that go to infinity.

    @property
    def total(self) -> float:
        return self.point.total if self.point.is_finite else math.inf


@dataclass
class Goal:
    distance: float
    most_steps: int
    freeze: Callable[[Point], np.ndarray | None] | None = None
    on_step: Callable[[Point], bool | None] | None = None  # A true result interrupts.
    precise: bool = True  # Whether to whiten sums that have lost digits.
    radius: float = _FIRST_RADIUS  # The first, relative to the start.
    patience: int = 0  # If not zero, so many steps with little gain end the descent.
    on_start: Callable[[Point], None] | None = None


def minimise(surface: Surface, theta: np.ndarray, goal: Goal) -> Outcome:
    point = surface.at(theta)
    if not point.is_finite:
        return Outcome("not finite", point, surface)
    if goal.on_start:
        goal.on_start(point)
    try:
        return _Search(surface, point, goal).run()
    except np.linalg.LinAlgError:  # Finite sums can still overflow once they are scaled.
        return Outcome("not finite", replace(point, is_finite=False), surface)


class _Search:
    def __init__(self, surface: Surface, point: Point, goal: Goal) -> None:
        self.surface, self.goal, objective = surface, goal, surface.objective
        self.is_linear = is_linear(objective.graph) and not surface.is_exact
        self.is_quadratic = (
            self.is_linear
            and isinstance(objective.graph.loss, Squared)
            and not objective.penalty.own_slopes
        )
        self.scale = np.zeros(len(point.theta))  # The most that each entry has ever mattered.
        self.distance = self.previous_distance = math.inf
        self.totals: list[float] = []
        self.collapses = 0  # Steps in a row over which the curvature fell away.
        self.radius_was_cut, self.last_change = False, self.scale
        self.arrive(self.prepared(point))
        size = math.hypot(*(self.scale * point.theta))
        self.radius = math.inf if self.is_linear or size == 0 else goal.radius * size

    def prepared(self, point: Point) -> tuple[Point, Stepper]:
        point = self.surface.sharpened(point) if self.goal.precise else point
        return point, Stepper(self.surface, point, self.goal.freeze and self.goal.freeze(point))

    def arrive(self, prepared: tuple[Point, Stepper]) -> None:
        self.point, self.stepper = point, stepper = prepared
        self.scale = np.maximum(self.scale, point.quadratic.scale * ~point.quadratic.idle)
        self.totals.append(point.total)
        drop, dispersion = max(stepper.newton.drop, 0.0), point.dispersion
        self.previous_distance = self.distance
        self.distance = (
            math.sqrt(2 * drop / dispersion) if dispersion else math.inf if drop else 0.0
        )

    def outcome(self, verdict: Verdict, running: np.ndarray | None = None) -> Outcome:
        return Outcome(
            verdict, self.point, self.surface, self.stepper.newton, self.distance, running
        )

    def run(self) -> Outcome:
        for _ in range(self.goal.most_steps):
            running = self.runaways()
            if running is not None:
                return self.outcome("unbounded", running)
            if self.has_converged():
                return self.outcome("converged")
            verdict = (
                "plateau" if self.goal.patience and self.has_levelled_off() else self.try_step()
            )
            if verdict is not None:
                return self.outcome(verdict)
        return self.outcome("converged" if self.has_converged() else "budget")

    def has_converged(self) -> bool:
        point, drop = self.point, self.stepper.newton.drop
        if drop <= 50 * EPSILON**2 * point.magnitude < math.inf:  # Only rounding is left.
            return True
        if self.is_quadratic and point.count > 10_000 and point.quadratic.is_precise:
            # The step itself is exact to seven digits, and so is the loss that it predicts.
            return 1e-7 * self.distance <= self.goal.distance and drop <= 1e-2 * point.total
        # Steps that shrink slowly add up to more than the next one.
        rate = min(self.distance / self.previous_distance, 0.99) if self.previous_distance else 0
        return self.distance <= self.goal.distance * (1 - rate) and not self.collapses

    def has_levelled_off(self) -> bool:
        recent = self.totals[-1 - self.goal.patience :]
        return len(recent) > self.goal.patience and recent[0] - recent[-1] < _LEVEL * abs(
            recent[-1]
        )

    def runaways(self) -> np.ndarray | None:
        """The entries that go to infinity, if the loss has all but reached its limit that way."""
        objective, point = self.surface.objective, self.point
        is_perfect = "classes" in objective.graph.loss.target and point.loss < 1e-9
        if self.collapses < 3 or not (
            is_perfect or self.distance < max(_HARMLESS_DISTANCE, self.goal.distance / 3)
        ):
            return None
        change = self.stepper.newton.change
        next_step, last_step = change * self.scale, self.last_change * self.scale
        if next_step @ last_step < 0.7 * (last_step @ last_step):  # It is slowing down after all.
            return None
        reach = np.abs(next_step)
        running = reach > 1e-3 * reach.max()
        layout, penalty = objective.parameters, objective.penalty
        open_ended = np.isinf(np.where(change > 0, layout.high, layout.low)) & (
            penalty.l1 + penalty.l2 == 0
        )
        grows = (change * point.theta > 0)[running].any()
        return running if grows and open_ended[running].all() and not penalty.own_slopes else None

    def try_step(self) -> Verdict | None:
        point, newton = self.point, self.stepper.newton
        step, length = newton, math.hypot(*(self.scale * newton.change))
        if length > 1.1 * self.radius:
            step = self.stepper.within(self.radius, self.scale + (self.scale == 0))
            length = math.hypot(*(self.scale * step.change))
        noise = point.noise
        if step is not newton and not step.drop > noise:
            if self.radius_was_cut:
                return self.stalled()
            self.radius *= 100  # Too short to measure, and not for any failure.
            return None
        trial = self.surface.at(step.to)
        gain = (point.total - trial.total) / step.drop if trial.is_finite else -math.inf
        if step.drop <= noise:  # The loss cannot judge such a step, but the slope can.
            prepared = (
                self.prepared(trial)
                if trial.total <= point.total + 10 * noise and trial.is_finite
                else None
            )
            if prepared is None or not prepared[1].newton.drop < step.drop:
                return "converged"
            return self.accept(step, prepared)
        if gain <= 0.1 and self.is_linear and (shorter := self.along(step)) is not None:
            trial = self.surface.at(shorter.to)
            if trial.is_finite:
                return self.accept(shorter, self.prepared(trial))
        if gain <= 0.25:
            self.radius, self.radius_was_cut = (
                min(length, self.radius) / (2 if gain > 0 else 4 if gain > -1e3 else 10),
                True,
            )
        elif gain > 0.75:
            self.radius = max(self.radius, 2 * length)
        return self.accept(step, self.prepared(trial)) if gain > 1e-4 else None

    def along(self, step: Step) -> Step | None:
        """About the best part of a step that was too long.

        For a linear model the direction is right, and only the loss's curvature has changed: rows
        have reached a corner, or an exponential has taken off.
        """
        theta, totals = self.point.theta, {0.0: self.point.total}

        def total_at(share: float) -> float:
            if share not in totals:
                totals[share] = self.surface.total_at(theta + share * step.change)
            return totals[share]

        share = 0.25
        while total_at(share) >= totals[0] or total_at(share / 4) < totals[share]:
            share /= 4
            if share * step.drop < self.point.noise or share < 1e-12:
                return None
        for factor in _REFINEMENTS[: 1 if self.point.count > 100_000 else None]:
            share = min((share, share * factor, share / factor), key=total_at)
        return Step(
            theta + share * step.change, share * step.change, totals[0] - totals[share], step.free
        )

    def accept(self, step: Step, prepared: tuple[Point, Stepper]) -> Verdict | None:
        before, after = (x.quadratic.root @ step.change for x in (self.point, prepared[0]))
        collapsed = after @ after < _COLLAPSE * (before @ before)
        self.collapses = self.collapses + 1 if collapsed else 0
        self.last_change = step.change
        self.arrive(prepared)
        return "interrupted" if self.goal.on_step and self.goal.on_step(self.point) else None

    def stalled(self) -> Verdict:
        """No step helps. A function that is called as it is may be noisy, as ODE solvers are."""
        point = self.point
        noise = 1e-6 if self.surface.objective.calls_python else 1e3 * EPSILON
        is_noise = self.stepper.newton.drop <= max(noise**2 * point.magnitude, 100 * point.noise)
        return "converged" if is_noise or self.distance < 10 * _HARMLESS_DISTANCE else "stalled"
