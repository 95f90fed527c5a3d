"""Estimates each parameter's scale: the change in it that matters to the predictions.

A random change of one scale in every entry of an array moves the predictions by about the size of
their errors, or else is as far as the model stays roughly linear in that array.
Steps in these scales do not depend on those of the data.
"""

import numpy as np

from downslope.data.rows import Rows
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node, column
from downslope.graph.tracer import Traced
from downslope.methods.schedule_free.tables import indexed_axes
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.rows.reading import TARGET
from downslope.problem.structure import structure_of

_SAMPLE = 512
_SIGNS = "random signs"
_DRAWS, _FINAL_DRAWS = 2, 12  # Scales need only be right to within a factor of two or so.
_MAX_ROUNDS = 12
_PERTURBATION = 0.3  # Of a scale. The Jacobian is measured nearby, since it vanishes at a saddle.
_MAX_CHANGE = 1e3  # Of a scale in one round: a derivative far from the point says little about it.
# The share of an effect that a straight line may miss. A rectifier's is about half.
_NONLINEARITY = 0.6
_SHRINK, _MAX_SHRINKS = 4.0, 16


@graph_cache
def _jacobian_probe(graph: RowGraph) -> tuple[Node, ...]:
    """Return Jᵀs for random signs s, whose square estimates the diagonal of JᵀJ (Hutchinson)."""
    signed = Traced(graph.prediction) * Traced(column(_SIGNS, graph.prediction.shape))
    return tuple(gradient(graph.weighted(signed.node), graph.variables, summed=True))


def _smoothed(squares: np.ndarray, picked: set[tuple[int, Node]]) -> np.ndarray:
    """Approximate by one factor for each axis, but for axes whose entries a sample may miss."""
    overall = squares.mean()
    if not 0 < overall < np.inf:
        return np.full(squares.shape, overall)
    smooth = np.full(squares.shape, overall)
    for axis in set(range(squares.ndim)) - {axis for axis, _ in picked}:
        others = tuple(other for other in range(squares.ndim) if other != axis)
        factor = squares.mean(others, keepdims=True) / overall
        smooth *= np.where(factor > 0, factor, np.median(factor[factor > 0]))
    return smooth


class ScaleEstimator:
    """Measures scales on a sample of the rows."""

    def __init__(self, objective: Objective, rng: np.random.Generator) -> None:
        self.layout, self.rng, self.graph = objective.parameters, rng, objective.graph
        self.arrays = [self.layout.slices[each.name] for each in self.layout.moving]
        rows = objective.sample(_SAMPLE).rows
        self.signs, self.outputs = np.empty((2, rows.count, *self.graph.prediction.shape))
        self.target = np.ravel(rows.columns.get(TARGET, ()))
        sample = objective.on(Rows({**rows.columns, _SIGNS: self.signs}, rows.count))
        self.probe = sample.sums(_jacobian_probe(self.graph))
        self.predict = sample.sums([self.graph.prediction], [self.outputs])

    def at(self, theta: np.ndarray) -> np.ndarray:
        """Return the scales at `theta`, by iteration: in a product, each depends on the others."""
        error = self.typical_error(theta)
        scales = self._implied(theta, np.zeros_like(theta), error, _DRAWS)
        scales = self._within_linear_range(
            theta, np.where((scales > 0) & (scales < np.inf), scales, 1.0)
        )
        # Arrays in which the model is linear take up the target's scale first. If an earlier
        # layer shared it, its activations would hardly bend, or never unbend.
        is_linear = np.repeat(
            ~structure_of(self.graph).dependence.diagonal(), [x.size for x in self.layout.moving]
        )
        for share in (is_linear / 2, 0.5):
            for _ in range(_MAX_ROUNDS):
                before, change = scales, self._change(theta, scales, error, _DRAWS)
                scales = self._within_linear_range(theta, scales * change**share)
                if all(0.6 < np.median(scales[x] / before[x]) < 1.7 for x in self.arrays):
                    break
        return self._within_linear_range(
            theta, scales * self._change(theta, scales, error, _FINAL_DRAWS)
        )

    def with_intercept_fitted(self, theta: np.ndarray) -> np.ndarray:
        """Move an intercept to take up the target's offset, which would distort all else."""
        if not self.graph.loss.of_residual:
            return theta
        here = self._outputs_at(theta)
        errors = (self.target - here).reshape(len(self.outputs), -1)
        offset = np.median(errors, axis=0)
        if not np.linalg.norm(offset) > np.linalg.norm(errors.std(0)):
            return theta
        for array in (x for x in self.arrays if x.stop - x.start == len(offset)):
            moved = theta.copy()
            moved[array] += offset
            effect = (self._outputs_at(moved) - here).reshape(errors.shape)
            if np.allclose(effect, offset, 1e-3, 1e-3 * abs(offset).max()):
                return np.clip(moved, self.layout.low, self.layout.high)
        return theta

    def typical_error(self, theta: np.ndarray) -> float:
        """Return the size of the predictions' errors. Scores and probabilities have a fixed one."""
        if scale := self.graph.loss.prediction_scale:
            return scale
        outputs = self._outputs_at(theta)
        errors = outputs - (self.target if len(self.target) == len(outputs) else outputs.mean())
        errors = errors[np.isfinite(errors)]
        return float(np.sqrt(np.mean(errors**2))) if errors.any() else 1.0

    def _outputs_at(self, theta: np.ndarray) -> np.ndarray:
        self.predict(np.clip(theta, self.layout.low, self.layout.high))
        return self.outputs.flatten()

    def _perturbation(self, scales: np.ndarray) -> np.ndarray:
        return scales * self.rng.uniform(-_PERTURBATION, _PERTURBATION, len(scales))

    def _within_linear_range(self, theta: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """Shrink each array's scales until the effect of a perturbation is about linear."""
        scales = scales.copy()
        blank = [array for array in self.arrays if not theta[array].any()]
        for array in self.arrays:
            base = theta.copy()
            for other in (x for x in blank if x != array):  # Zeros would hide its effect.
                base[other] = self._perturbation(scales[other])
            here = self._outputs_at(base)
            finite = np.isfinite(here)
            step = np.zeros_like(theta)
            step[array] = 3 * self._perturbation(scales[array])
            far = (self._outputs_at(base + step) - here)[finite]
            for _ in range(_MAX_SHRINKS):
                step /= _SHRINK
                near = (self._outputs_at(base + step) - here)[finite]
                missed = np.linalg.norm(far - _SHRINK * near)
                if missed <= _NONLINEARITY * _SHRINK * np.linalg.norm(near) < np.inf:
                    break
                scales[array] /= _SHRINK
                far = near
        return scales

    def _change(
        self, theta: np.ndarray, scales: np.ndarray, error: float, draws: int
    ) -> np.ndarray:
        ratio = self._implied(theta, scales, error, draws) / scales
        ratio = np.where(ratio == np.inf, 1, np.nan_to_num(ratio))  # No effect, or an overflow.
        return np.clip(ratio, 1 / _MAX_CHANGE, _MAX_CHANGE)

    def _implied(
        self, theta: np.ndarray, scales: np.ndarray, error: float, draws: int
    ) -> np.ndarray:
        """Return the scales that follow from the Jacobian at points within `scales` of theta."""
        layout, picked = self.layout, indexed_axes(self.graph)
        squares = [np.zeros(each.shape) for each in layout.moving]
        for _ in range(draws):
            self.signs[...] = self.rng.choice([-1.0, 1.0], self.signs.shape)
            nearby = np.clip(theta + self._perturbation(scales), layout.low, layout.high)
            for total, probe in zip(squares, self.probe(nearby), strict=True):
                total += probe**2 / (draws * self.signs.size)
        effects = [
            np.ravel(_smoothed(total, picked[variable]) * total.size)
            for total, variable in zip(squares, layout.variables, strict=True)
        ]
        return error / np.sqrt(np.concatenate(effects))
