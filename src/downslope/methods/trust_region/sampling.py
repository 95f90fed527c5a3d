"""What steps on a sample of the rows need, so that they lead towards the optimum of all of them."""

import math
from functools import cached_property

import numpy as np

from downslope.methods.trust_region.descent import Outcome
from downslope.methods.trust_region.evaluators import (
    GaussNewtonEvaluator,
    SubsampledEvaluator,
)
from downslope.methods.trust_region.quadratic import QuadraticModel
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of

_MIN_ROWS_TO_MOVE = 32  # An entry that fewer rows depend on would follow their noise.
_LINEAR_RANGE = 0.1  # How much its derivatives may change over one standard error.
_CLEAR_SIGNAL = 20  # Standard errors from zero. If every entry has that, none needs testing.
_CHANCE_STEP = 4  # Standard errors.
_MIN_CURVATURE_KEPT = 0.6  # Over a step. Where the loss falls without end, it is 1/e.
_MAX_SUBSAMPLED_RATE = 0.3  # The share of the decrement that a subsampled step may leave.


class Freezer:
    """Finds the entries that a sample cannot yet determine. Left free, they would wander off."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.structure = objective, structure_of(objective.graph)
        self.is_nonlinear = np.repeat(self.structure.dependence.diagonal(), self.structure.sizes)

    def __call__(self, model: QuadraticModel, dispersion: float, rows: np.ndarray) -> np.ndarray:
        """`rows` is `Sums.by_entry`: how many rows depend on each entry, if they were counted."""
        theta, errors = model.theta, math.sqrt(dispersion) / model.scale
        frozen = rows < _MIN_ROWS_TO_MOVE if rows.ndim else np.zeros(len(theta), bool)
        if self.is_nonlinear.any() and (abs(theta) < _CLEAR_SIGNAL * errors).any():
            vague = self.beyond_linear_range(theta, errors)
            # The height of a peak that the sample hardly touches would grow to fit one row's noise.
            is_noise = abs(model.gradient) * errors < _CHANCE_STEP * dispersion
            frozen |= vague | (self._coupled_to(vague) & is_noise)
        return frozen & ~frozen.all()

    def _coupled_to(self, entries: np.ndarray) -> np.ndarray:
        """Return the entries whose derivatives depend on any of these."""
        sizes = self.structure.sizes
        variables = np.repeat(np.arange(len(sizes)), sizes)
        return self.structure.dependence[:, variables[entries]].any(1)[variables]

    @cached_property
    def _sample(self) -> Objective:
        return self.objective.sample(256, native=False)

    def beyond_linear_range(self, theta: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Return the entries whose derivatives change much when they move by their errors."""
        layout, nodes = self.objective.parameters, self.structure.jacobians
        beyond, values = np.zeros(len(theta), bool), self._sample.by_row(nodes, theta)
        for each, node, here in zip(layout.moving, nodes, values, strict=True):
            entries = layout.slices[each.name]
            if self.is_nonlinear[entries.start]:
                moved = theta.copy()
                moved[entries] += errors[entries]
                (there,) = self._sample.by_row([node], np.clip(moved, layout.low, layout.high))
                change, size = (np.sum(x**2, axis=(0, 1)) for x in (there - here, here))
                beyond[entries] = ~(change <= _LINEAR_RANGE**2 * size)
        return beyond


def is_informative(outcome: Outcome) -> bool:
    """Return False for a sample with so few rare events that it is nearly separable."""
    graph, record = outcome.objective.graph, outcome.record
    if record["is_exact"] or not graph.loss.is_likelihood:
        return True
    return record["curvature"] >= 2 * len(outcome.theta) / graph.prediction.size


def subsampled_evaluator(objective: Objective, sample: Outcome) -> SubsampledEvaluator | None:
    """Return an evaluator with the Hessian at a sample's optimum, if that has stopped changing.

    The sample is part of the rows, so it can understate the decrement only by the root of their
    ratio. Where it misleads, the steps are too slow, and Hessians of all the rows take over.
    """
    evaluator = GaussNewtonEvaluator(sample.objective, whiten=False)
    if not sample.is_regular or evaluator.evaluate(sample.record["target"]) == math.inf:
        return None
    evaluator.update_model()
    change = np.linalg.solve(sample.root()[0].T, evaluator.root()[0].T)
    is_steady = np.linalg.svdvals(change)[-1] ** 2 > _MIN_CURVATURE_KEPT
    return SubsampledEvaluator(objective, evaluator) if is_steady else None


def is_too_slow(previous_decrement: float, decrement: float) -> bool:
    return not decrement < _MAX_SUBSAMPLED_RATE * previous_decrement
