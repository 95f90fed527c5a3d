"""The trust-region iteration of Moré (1978), and the tests that end it. A routine."""

from typing import NamedTuple, Protocol

import numpy as np

from downslope.graph.caching import graph_cache
from downslope.methods.termination import Ending
from downslope.methods.trust_region.quadratic import (
    EPSILON,
    PRECISE_EIGENVALUE,
    SADDLE_SHIFT,
    QuadraticModel,
)
from downslope.methods.trust_region.subproblem import Subproblem, norm
from downslope.problem.objective import RowGraph
from downslope.problem.structure import structure_of
from downslope.problem.work import outline

ACCEPTABLE_DECREMENT = 0.01  # Standard errors: the tolerance once no step can be told to help.
_ROUNDING = 2 * EPSILON**2  # Of the magnitude: a reduction that rounding theta would undo.
_OPAQUE_PRECISION = 1e-6  # As of float32, or of an ODE solver.
_COLLAPSE = 0.6  # On an exponential tail, a Newton step leaves 1/e of the curvature.
MANY_ROWS = 10_000  # From here on, a pass costs more than the digits that it adds are worth.


class Evaluator(Protocol):
    """Where the iteration gets the objective from."""

    model: QuadraticModel
    is_exact: bool  # Whether the model's Hessian has the second derivatives of the predictions.
    max_singular_steps: int  # After so many, an evaluator that can whiten should take over.

    def select(self, job: int, is_fixed: np.ndarray) -> int:
        """Turn to the rows of one job in a batch, and return their number.

        Derivatives in the fixed entries need not exist, and count as zero.
        """

    def loss_at(self, theta: np.ndarray) -> float:
        """Return the objective's total, or infinity where it is not finite."""

    def evaluate(self, theta: np.ndarray) -> float:
        """As `loss_at`, and keep the derivatives there, which must be finite too."""

    def last_gradient(self) -> np.ndarray: ...

    def update_model(self) -> None:
        """Move the model to the point last evaluated."""


class Traits(NamedTuple):
    """What the iteration knows of the objective."""

    is_linear: bool = False  # The model, so that only the loss's curvature can mislead a step.
    is_quadratic: bool = False  # The whole objective, so that the quadratic model is exact.
    is_nonsmooth: bool = False
    is_classifier: bool = False
    precision: float = 1e3 * EPSILON  # The most that predictions may be off, relatively.


@graph_cache
def traits_of(graph: RowGraph, is_exact: bool, has_own_penalty: bool) -> Traits:
    structure = structure_of(graph)
    is_linear = structure.is_linear and not is_exact
    is_quadratic = is_linear and graph.loss.is_quadratic and not has_own_penalty
    is_classifier = "classes" in graph.loss.target
    traits = Traits(is_linear, is_quadratic, structure.has_nonsmooth_model, is_classifier)
    is_opaque = outline((graph.unweighted,)).calls_python
    return traits._replace(precision=_OPAQUE_PRECISION) if is_opaque else traits


class TrustRegion:
    """One descent. Call `start`, and then `iterate` for as long as either returns RUNNING."""

    def __init__(self, evaluator: Evaluator, traits: Traits, size: int) -> None:
        self.evaluator, self.traits, self.subproblem = evaluator, traits, Subproblem(size)
        self.tolerance, self.radius, self.radius_was_cut = 0.0, 0.0, False
        self.steps, self.evaluations = 0, 0
        self.step, self.target = np.zeros((2, size))  # The last that was tried.
        self.newton_reduction = 0.0
        # The Newton decrement over the root of the dispersion: the distance to the optimum, in
        # standard errors.
        self.decrement, self.previous_decrement = 0.0, 0.0
        self.collapses = 0  # Steps in a row over which the curvature fell away.
        self.singular_steps = 0  # Steps in a row that gained little, on a singular Hessian.
        self.is_penalised, self.is_diverging = np.zeros((2, size), bool)

    def start(self, theta: np.ndarray, first_radius: float) -> Ending:
        """`first_radius` is relative to the start's own length."""
        self.steps, self.evaluations, self.collapses, self.radius_was_cut = 0, 1, 0, False
        self.singular_steps = 0
        if not self.evaluator.evaluate(theta) < np.inf:
            return Ending.NOT_FINITE
        self.subproblem.metric[:] = 0
        self.decrement = np.inf
        self._arrive()
        length = norm(self.subproblem.metric * theta)
        self.radius = np.inf if self.traits.is_linear or length == 0 else first_radius * length
        return self._test()

    def iterate(self) -> Ending:
        """Try one step, and adjust the radius by the ratio of actual to predicted reduction."""
        model, subproblem = self.evaluator.model, self.subproblem
        subproblem.solve_within(model, self.radius)
        self.step[:], self.target[:] = subproblem.step, subproblem.target
        predicted, length = subproblem.reduction, norm(subproblem.metric * self.step)
        if subproblem.damping > 0 and not predicted > model.noise:
            if self.radius_was_cut:
                return self._stall()
            self.radius *= 100  # The step is too short to measure, and not for any failure.
            self.solve_newton()
            return Ending.RUNNING
        self.evaluations += 1
        actual = model.total - self.evaluator.evaluate(self.target)
        if subproblem.damping == 0 and not predicted > 10 * model.noise:
            # The loss cannot judge such a step, but the gradient can.
            if not actual >= -10 * model.noise:
                return self._stall()
            ending = self._accept()
            if ending == Ending.RUNNING and not self.newton_reduction < predicted:
                return self._stall()
            return ending
        ratio = actual / predicted
        if ratio <= 0.1 and self.traits.is_linear and self._search_line(predicted):
            return self._accept()
        if ratio <= 0.25:
            cut = 2 if ratio > 0 else 4 if ratio > -1e3 else 10
            self.radius, self.radius_was_cut = min(length, self.radius) / cut, True
        elif ratio > 0.75:
            self.radius = max(self.radius, 2 * length)
        if ratio > 1e-4:
            return self._accept()
        is_tiny = predicted <= 1e-8 * model.dispersion + 100 * model.noise
        if self.traits.is_nonsmooth and is_tiny and np.isfinite(actual):
            return self._aggregate_gradients()
        return Ending.RUNNING

    def solve_newton(self) -> None:
        """Find Newton's step, and the decrement that follows from it."""
        model = self.evaluator.model
        self.subproblem.solve(model, 0.0)
        self.newton_reduction = abs(self.subproblem.reduction)
        self.decrement = 0.0
        if self.newton_reduction != 0:
            self.decrement = np.sqrt(2 * self.newton_reduction) / np.sqrt(model.dispersion)

    def _arrive(self) -> None:
        """Move to the point last evaluated. The metric is the largest scale so far."""
        self.evaluator.update_model()
        model, metric = self.evaluator.model, self.subproblem.metric
        metric[:] = np.maximum(metric, model.scale * ~model.is_unused)
        self.previous_decrement = self.decrement
        self.solve_newton()

    def _accept(self) -> Ending:
        before = self.step @ self.evaluator.model.times(self.step)
        self._arrive()
        after = self.step @ self.evaluator.model.times(self.step)
        self.collapses = self.collapses + 1 if abs(after) < _COLLAPSE * abs(before) else 0
        self.steps += 1
        is_singular = 0 < self.evaluator.model.shift < SADDLE_SHIFT
        is_crawling = is_singular and self.decrement > 0.9 * self.previous_decrement
        self.singular_steps = self.singular_steps + 1 if is_crawling else 0
        return self._test()

    def _test(self) -> Ending:
        if self.collapses >= 3 and self._is_diverging():
            return Ending.UNBOUNDED
        model = self.evaluator.model
        # Steps that shrink slowly add up to more than the next one.
        rate = min(0.99, self.decrement / self.previous_decrement) if self.decrement > 0 else 0.0
        tolerance = self.tolerance * (1 - rate) if self.collapses == 0 else 0.0
        is_exact = self.traits.is_quadratic and model.inflation * PRECISE_EIGENVALUE < 1
        if is_exact and model.count > MANY_ROWS and self.newton_reduction <= 0.01 * model.total:
            # The caller takes the last step, and these same sums give the gradient at its end.
            tolerance = 1e7 * self.tolerance
        return self._gradient_test(tolerance, _ROUNDING * model.magnitude, Ending.RUNNING)

    def _stall(self) -> Ending:
        """End a descent in which no step helps."""
        model = self.evaluator.model
        self.solve_newton()
        floor = max(np.square(self.traits.precision) * model.magnitude, 10 * model.noise)
        return self._gradient_test(max(self.tolerance, ACCEPTABLE_DECREMENT), floor, Ending.STALLED)

    def _gradient_test(self, tolerance: float, floor: float, otherwise: Ending) -> Ending:
        """The only way to CONVERGED: a decrement within the tolerance, or within rounding error."""
        if not (self.decrement <= tolerance or self.newton_reduction <= floor < np.inf):
            return otherwise
        return Ending.SADDLE if self.evaluator.model.shift > SADDLE_SHIFT else Ending.CONVERGED

    def _is_diverging(self) -> bool:
        """Return whether the loss has all but reached a limit that lies at infinity."""
        model, subproblem = self.evaluator.model, self.subproblem
        is_perfect = self.traits.is_classifier and model.total < 1e-9 * model.count
        if not (is_perfect or self.decrement < max(1e-3, self.tolerance / 3)):
            return False
        ahead, behind = subproblem.metric * subproblem.step, subproblem.metric * self.step
        if ahead @ behind < 0.7 * (behind @ behind):  # It is slowing down after all.
            return False
        self.is_diverging[:] = abs(ahead) > 1e-3 * abs(ahead).max()
        limit = np.where(ahead > 0, subproblem.high, subproblem.low)
        is_held_back = (self.is_diverging & (np.isfinite(limit) | self.is_penalised)).any()
        return bool((self.is_diverging & (ahead * model.theta > 0)).any() and not is_held_back)

    def _search_line(self, predicted: float) -> bool:
        """Evaluate about the best part of a step that was too long, or return False if none helps.

        For a linear model the direction is right, and only the loss's curvature has changed: rows
        have reached a corner, or an exponential has taken off.
        """
        model = self.evaluator.model
        share, least = 0.25, self._loss_along(0.25)
        while True:
            shorter = self._loss_along(share / 4)
            if least < model.total and least <= shorter:
                break
            share, least = share / 4, shorter
            if share * predicted < model.noise or share < 1e-12:
                return False
        factor = 2.0
        for _ in range(1 if model.count > 10 * MANY_ROWS else 3):
            longer, shorter = self._loss_along(share * factor), self._loss_along(share / factor)
            if min(longer, shorter) < least:
                share = share * factor if longer < shorter else share / factor
                least = min(longer, shorter)
            factor = np.sqrt(factor)
        self.step *= share
        self.evaluations += 1
        return self.evaluator.evaluate(model.theta + self.step) < np.inf

    def _loss_along(self, share: float) -> float:
        self.evaluations += 1
        return self.evaluator.loss_at(self.evaluator.model.theta + share * self.step)

    def _aggregate_gradients(self) -> Ending:
        """Replace the gradient by the shortest mean of it and the one across a corner.

        At a corner neither side's gradient vanishes. Their shortest mean is a subgradient, which
        points along the corner and is zero at a minimum (Wolfe, 1975).
        """
        model = self.evaluator.model
        self.solve_newton()
        change = self.evaluator.last_gradient() - model.gradient
        moved = model.solve(change)
        share = -(model.gradient @ moved) / (change @ moved)
        if not 0 < share < 1:
            return Ending.RUNNING
        before = self.newton_reduction
        model.gradient += share * change
        self.solve_newton()
        if self.newton_reduction < 0.8 * before:
            self.radius = max(self.radius, norm(self.subproblem.metric * self.subproblem.step))
        return self._gradient_test(self.tolerance, 0.0, Ending.RUNNING)
