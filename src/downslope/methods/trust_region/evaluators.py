"""Evaluators that Python steers: each evaluation is one pass over the rows, wherever they live."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import override

import numpy as np

from downslope.graph.nodes import ZERO, Node
from downslope.graph.opaque import FORWARD_WILL_DO
from downslope.methods.trust_region.block_sums import (
    BlockLayout,
    BlockSums,
    block_layout,
    block_sums,
)
from downslope.methods.trust_region.blocks import BlockMatrix, BlockModel
from downslope.methods.trust_region.quadratic import PRECISE_EIGENVALUE, QuadraticModel
from downslope.methods.trust_region.sums import BASIS, UNITS, Sums, exact_sums, gauss_newton_sums
from downslope.methods.trust_region.whitening import (
    DIFFERENCED_RESOLUTION,
    PLAIN_RESOLUTION,
    WHITENED_RESOLUTION,
    Basis,
    WhitenedModel,
    square_root,
)
from downslope.problem.objective import Objective

_MAX_WHITENED_WORK = 1e6  # Whitening costs outputs × parameters² for each row.
_EXTREME = 1e100  # Of a parameter. The squares of its derivatives would soon leave the range.

# From a model's arrays, the dispersion and `Sums.by_entry`, to a mask of entries.
type Freeze = Callable[[QuadraticModel, float, np.ndarray], np.ndarray]


class ExactEvaluator:
    """Newton's method proper, with second derivatives of the model."""

    is_exact, max_singular_steps = True, sys.maxsize

    def __init__(self, objective: Objective, model: QuadraticModel | None = None) -> None:
        self.objective = objective
        self.model = model or QuadraticModel(objective.parameters.size)
        self.theta, self.total = self.model.theta, math.inf  # The last that was evaluated.
        self.sums: Sums[np.ndarray]
        self.fixed = np.zeros(0, int)
        # Finds further entries to leave alone, once the model has moved.
        self.freeze: Freeze | None = None

    def select(self, job: int, is_fixed: np.ndarray) -> int:
        self.fixed = np.flatnonzero(is_fixed)
        return self.objective.count

    def loss_at(self, theta: np.ndarray) -> float:
        total = self.objective.value(theta) * self.objective.count
        return total if math.isfinite(total) else math.inf

    def evaluate(self, theta: np.ndarray) -> float:
        objective = self.objective
        self.theta, self.sums = theta.copy(), self.penalised_sums(theta)
        totals, gradient, hessian, *_ = self.sums
        self.total = totals[0] + objective.count * objective.penalty.value(theta)
        is_finite = math.isfinite(self.total + totals.sum() + gradient.sum() + hessian.sum())
        return self.total if is_finite else math.inf

    def last_gradient(self) -> np.ndarray:
        return self.sums.gradient

    def update_model(self) -> None:
        self.fill_model()
        self.model.measure(self.sums.totals, self.sums.by_entry, self.is_exact)
        if self.freeze and not self.is_exact:
            model = self.model
            model.is_frozen |= self.freeze(model, model.dispersion, self.sums.by_entry)

    def fill_model(self) -> None:
        model = self.model
        model.theta[:], model.total, model.count = self.theta, self.total, self.objective.count
        model.gradient[:], model.hessian[:] = self.sums.gradient, self.sums.hessian
        model.normalise()

    def root(self) -> tuple[np.ndarray, float]:
        """Return a square root of the model's Hessian, and the resolution of its spectrum."""
        return square_root(self.model.hessian, self.model.sensitivity), PLAIN_RESOLUTION

    def nodes(self) -> Sums[Node]:
        return exact_sums(self.objective.graph)

    def values_of(
        self, nodes: Sequence[Node], theta: np.ndarray, **inputs: np.ndarray
    ) -> list[np.ndarray]:
        """Make one pass for some sums, of which the unused ones are ZERO."""
        results = iter(self.objective.sums([x for x in nodes if x is not ZERO])(theta, **inputs))
        return [x.value if x is ZERO else next(results) for x in nodes]

    def data_sums(self, theta: np.ndarray, **inputs: np.ndarray) -> Sums[np.ndarray]:
        with self.objective.engine.preparing():
            nodes = self.nodes()
        sums = Sums(*self.values_of(nodes, theta, **inputs))
        np.copyto(sums.hessian, sums.hessian.T, where=np.tri(len(theta), k=-1, dtype=bool))
        return sums

    def penalised_sums(self, theta: np.ndarray) -> Sums[np.ndarray]:
        sums, objective = self.data_sums(theta, **{FORWARD_WILL_DO: np.array(True)}), self.objective
        fixed, penalty = self.fixed, objective.penalty
        if penalty.given:
            sums.gradient[:] += objective.count * penalty.smooth_gradient(theta)
            sums.hessian[:] += objective.count * penalty.hessian(theta)
        if fixed.size:
            sums.gradient[fixed] = sums.hessian[fixed] = sums.hessian[:, fixed] = 0
        return sums


class GaussNewtonEvaluator(ExactEvaluator):
    """H = Σ l″·JᵀJ, summed in a whitening basis from the moment that plain sums lose digits."""

    is_exact = False

    def __init__(
        self, objective: Objective, whiten: bool = True, model: QuadraticModel | None = None
    ) -> None:
        super().__init__(objective, model)
        size, outputs = objective.parameters.size, objective.graph.prediction.size
        self.basis: Basis | None = None
        self.can_whiten = whiten and outputs * size**2 <= _MAX_WHITENED_WORK
        # Adding the same to every class's score changes nothing, so such directions have no digits.
        self.redundant = size // outputs if objective.graph.loss.target == "classes" else 0

    @override
    def evaluate(self, theta: np.ndarray) -> float:
        if self.basis is None and self.can_whiten and (extreme := is_extreme(theta)).any():
            self.basis = Basis.of_units(np.where(extreme, abs(theta), 1))
        return super().evaluate(theta)

    @override
    def nodes(self) -> Sums[Node]:
        return gauss_newton_sums(self.objective.graph, self.basis is not None)

    @override
    def penalised_sums(self, theta: np.ndarray) -> Sums[np.ndarray]:
        if self.basis is None:
            return super().penalised_sums(theta)
        (forward, _, units), objective = self.basis, self.objective
        sums = self.data_sums(theta, **{BASIS: forward, UNITS: units})
        if objective.penalty.given:
            hessian = objective.count * objective.penalty.hessian(theta)
            sums.gradient[:] += objective.count * objective.penalty.smooth_gradient(theta) @ forward
            sums.hessian[:] += forward.T @ hessian @ forward
            sums.diagonal[:] += abs(hessian.diagonal()) * units * units
        # A ridge at the rounding error keeps exact redundancy from being whitened without end.
        ridge = np.where(sums.diagonal == 0, 1, 1e-15 * self.sensitivity(sums))[:, None] * forward
        sums.hessian[:] += ridge.T @ ridge
        return sums

    def sensitivity(self, sums: Sums[np.ndarray]) -> np.ndarray:
        assert self.basis is not None
        return np.sqrt(abs(sums.diagonal)) / self.basis.units

    @override
    def last_gradient(self) -> np.ndarray:
        return (
            self.sums.gradient if self.basis is None else self.sums.gradient @ self.basis.backward
        )

    @override
    def fill_model(self) -> None:
        self._fill_once()
        for _ in range(3):  # Each round gains six digits.
            if not (self.can_whiten and self._has_lost_digits()):
                return
            before = self.basis, self.sums
            self.basis = Basis.whitening(self.root()[0], self.model.scale)
            if not self.evaluate(self.theta) < math.inf:
                self.basis, self.sums = before
                return
            self._fill_once()

    def _fill_once(self) -> None:
        if self.basis is not None:
            is_differenced = self.objective.calls_python
            resolution = DIFFERENCED_RESOLUTION if is_differenced else WHITENED_RESOLUTION
            self.model = WhitenedModel(len(self.theta), resolution)
        super().fill_model()
        if isinstance(self.model, WhitenedModel) and self.basis is not None:
            self.model.leave_basis(self.basis, self.sensitivity(self.sums))

    def _has_lost_digits(self) -> bool:
        hessian = self.model.hessian
        values = abs(np.linalg.eigvalsh(hessian + np.diag(~hessian.any(0))))
        return int(np.sum(values <= PRECISE_EIGENVALUE * values.max())) > self.redundant

    @override
    def root(self) -> tuple[np.ndarray, float]:
        if isinstance(self.model, WhitenedModel):
            return self.model.root, self.model.resolution
        return super().root()


class SubsampledEvaluator(GaussNewtonEvaluator):
    """The gradient of all the rows, with the Gauss-Newton matrix of a sample of them."""

    def __init__(self, objective: Objective, sample: GaussNewtonEvaluator) -> None:
        super().__init__(objective, whiten=False)
        share = sample.objective.count / objective.count
        self.sums = sample.sums._replace(
            totals=sample.sums.totals / share, hessian=sample.sums.hessian / share
        )

    @override
    def evaluate(self, theta: np.ndarray) -> float:
        count = self.objective.count
        loss, gradient = self.objective.value_and_smooth_gradient(theta)
        gradient[self.fixed] = 0
        self.theta, self.total = theta.copy(), count * loss
        self.sums = self.sums._replace(gradient=count * gradient)
        return self.total if math.isfinite(loss + gradient.sum()) else math.inf


class BlockEvaluator(GaussNewtonEvaluator):
    """The Gauss-Newton matrix in blocks. The penalty must be one of norms, and so diagonal."""

    model: BlockModel

    def __init__(self, objective: Objective, layout: BlockLayout) -> None:
        super().__init__(
            objective, whiten=False, model=BlockModel(objective.parameters.size, layout)
        )
        self.parts: BlockMatrix

    def block_sums(self, theta: np.ndarray) -> BlockSums[np.ndarray]:
        with self.objective.engine.preparing():
            nodes = block_sums(self.objective.graph)
        return BlockSums(*self.values_of(nodes, theta))

    @override
    def penalised_sums(self, theta: np.ndarray) -> Sums[np.ndarray]:
        objective, model, sums = self.objective, self.model, self.block_sums(theta)
        self.parts = parts = BlockMatrix.of(sums)
        if objective.penalty.given:
            sums.gradient[:] += objective.count * objective.penalty.smooth_gradient(theta)
            shared, local = model.split(objective.count * objective.penalty.l2)
            np.einsum("ii->i", parts.shared)[:] += shared
            np.einsum("gii->gi", parts.blocks)[:] += local
        sums.gradient[self.fixed] = 0
        checksum = np.array([each.sum() for each in parts])  # It stands in for the Hessian.
        return Sums(sums.totals, sums.gradient, checksum, sums.by_entry, ZERO.value)

    @override
    def fill_model(self) -> None:
        model = self.model
        model.theta[:], model.total, model.count = self.theta, self.total, self.objective.count
        model.gradient[:] = self.sums.gradient
        model.set_hessian(self.parts)

    @override
    def root(self) -> tuple[np.ndarray, float]:
        """This is dense, so it is only for few parameters."""
        return square_root(self.model.dense_hessian(), self.model.sensitivity), PLAIN_RESOLUTION


def is_extreme(theta: np.ndarray) -> np.ndarray:
    return (abs(theta) > _EXTREME) | ((abs(theta) < 1 / _EXTREME) & (theta != 0))


def layout_in_blocks(objective: Objective) -> BlockLayout | None:
    return None if objective.penalty.own_slopes else block_layout(objective.graph)


def evaluator_for(objective: Objective, exact: bool = False, whiten: bool = True) -> ExactEvaluator:
    """Gauss-Newton needs a prediction and a target, so a model that is its own loss is `exact`."""
    if exact or objective.graph.loss.target == "none":
        return ExactEvaluator(objective)
    if layout := layout_in_blocks(objective):
        return BlockEvaluator(objective, layout)
    return GaussNewtonEvaluator(objective, whiten)
