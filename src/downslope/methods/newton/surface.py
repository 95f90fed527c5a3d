"""Evaluates the objective, with its slope and curvature, at one point after another."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from downslope.methods.newton import curvature
from downslope.methods.newton.curvature import BASIS, Sums
from downslope.methods.newton.quadratic import (
    PLAIN_RESOLUTION,
    WHITENED_RESOLUTION,
    Basis,
    Quadratic,
)
from downslope.problem.objective import Objective, loss_sums

EPSILON = float(np.finfo(np.float64).eps)
_DIFFERENCED_RESOLUTION = 1e-8  # Central differences are good to ten digits or so.
_MOST_WHITENED_WORK = 1e6  # Whitening costs outputs × parameters² for each row.


@dataclass
class Point:
    """Sums over `count` rows, with the penalty `count` times over."""

    theta: np.ndarray
    total: float
    count: int
    sums: Sums
    basis: Basis | None
    is_exact: bool
    is_finite: bool

    @property
    def loss(self) -> float:
        return self.total / self.count

    @cached_property
    def quadratic(self) -> Quadratic:
        return Quadratic(self.sums.hessian, self.sums.gradient, self.basis, self.sums.diagonal)

    @property
    def gradient(self) -> np.ndarray:
        slope = self.sums.gradient
        return slope if self.basis is None else slope @ self.basis.backward

    @property
    def dispersion(self) -> float:
        """Twice the rise in `total` at one standard error from the optimum."""
        if self.is_exact:
            return float(np.mean(self.sums.by_entry / self.quadratic.scale**2))
        _, slopes, curvatures, _ = self.sums.totals
        return slopes / curvatures if curvatures > 0 else 0.0

    @cached_property
    def magnitude(self) -> float:
        """What rounding is relative to: the terms of the predictions, squared and curved."""
        terms = self.theta * self.quadratic.sensitivity
        return float(terms @ terms) + (0 if self.is_exact else abs(self.sums.totals[3]))

    @property
    def noise(self) -> float:
        """How far rounding can move `total`."""
        size = self.sums.totals[1] if self.is_exact else abs(self.total)
        return 8 * EPSILON * (size + math.sqrt(self.dispersion) * math.sqrt(self.magnitude))


class Surface:
    """`variables` are values of any inputs that the graph has besides the parameters."""

    def __init__(self, objective: Objective, exact: bool = False, **variables: Any) -> None:
        self.objective, self.variables = objective, variables
        self.is_exact = exact or objective.graph.loss.target == "none"
        work = objective.graph.prediction.size * objective.parameters.size**2
        self.can_whiten = not self.is_exact and work <= _MOST_WHITENED_WORK
        # Adding the same to every class's score changes nothing, so such directions have no digits.
        classes = objective.graph.prediction.size if objective.graph.loss.target == "classes" else 0
        self.redundant = classes and objective.parameters.size // classes
        self.use(None)

    def use(self, basis: Basis | None) -> None:
        graph, self.basis = self.objective.graph, basis
        with self.objective.engine.preparing():
            self.nodes = (
                curvature.exact_newton(graph)
                if self.is_exact
                else curvature.gauss_newton(graph, basis is not None)
            )
        self.sums = self.objective.sums([node for node in self.nodes if node is not None])
        if basis is not None:
            self.variables[BASIS] = basis.forward

    def resolution(self, point: Point) -> float:
        if point.basis is None:
            return PLAIN_RESOLUTION
        is_differenced = self.objective.calls_python
        return _DIFFERENCED_RESOLUTION if is_differenced else WHITENED_RESOLUTION

    def at(self, theta: np.ndarray) -> Point:
        objective, basis = self.objective, self.basis
        results = iter(self.sums(theta, **self.variables))
        totals, gradient, hessian, by_entry, diagonal = Sums(
            *[x and next(results) for x in self.nodes]
        )
        totals, count, penalty = totals.tolist(), objective.count, objective.penalty
        total = totals[0]
        if objective.parameters.is_bounded and basis is None:  # A fixed entry may have no slope.
            fixed = objective.parameters.low == objective.parameters.high
            gradient[fixed] = hessian[fixed] = hessian[:, fixed] = 0
        if penalty.given:
            total += count * penalty.value(theta)
            slope, bend = count * penalty.smooth_gradient(theta), count * penalty.hessian(theta)
            if basis is not None:
                diagonal = diagonal + np.abs(bend.diagonal())
                slope, bend = slope @ basis.forward, basis.forward.T @ bend @ basis.forward
            gradient, hessian = gradient + slope, hessian + bend
        if basis is not None:  # Keeps exact redundancy from being whitened without end.
            floor = np.where(diagonal == 0, 1, 1e-15 * np.sqrt(np.abs(diagonal)))
            scaled = basis.forward * floor[:, None]
            hessian += scaled.T @ scaled
        is_finite = math.isfinite(total + sum(totals) + sum(gradient.tolist()) + hessian.sum())
        return Point(
            theta,
            total,
            count,
            Sums(totals, gradient, hessian, by_entry, diagonal),
            basis,
            self.is_exact,
            is_finite,
        )

    def total_at(self, theta: np.ndarray) -> float:
        """The loss alone, which costs far less than its curvature."""
        objective = self.objective
        (losses,) = objective.sums(loss_sums(objective.graph, False))(theta, **self.variables)
        total = float(losses) + objective.count * objective.penalty.value(theta)
        return total if math.isfinite(total) else math.inf

    def sharpened(self, point: Point) -> Point:
        """The same point, evaluated again in better coordinates if its sums lost their digits."""
        for _ in range(3):  # Each round gains six digits.
            if point.quadratic.blurred <= self.redundant or not self.can_whiten:
                break
            self.use(point.quadratic.whitening())
            again = self.at(point.theta)
            if not again.is_finite:
                break
            point = again
        return point
