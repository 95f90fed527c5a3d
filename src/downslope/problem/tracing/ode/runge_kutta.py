"""Dormand and Prince's explicit method of order 8, with its dense output. A routine.

See DOP853 in Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I.
"""

import numpy as np
lazy from scipy.integrate import DOP853

from downslope.problem.tracing.ode.stepping import IntegrationStatus, Path, vectors

_STAGES, _ALL_STAGES = 12, 16  # Then comes the slope at the step's end, and three for dense output.
_ERROR_5, _ERROR_3, _DENSE = 16, 17, 18  # Further rows of the table of weights.
_STABILITY_LIMIT = 3.0  # Of |h·λ|. Accurate steps are shorter, and stable ones at most twice that.
_STIFF_STEPS = 15  # So many steps at that limit show that it, and not the error, sets their length.
_MAX_STEPS_AHEAD = 500  # An implicit method needs fewer than this.


class RungeKutta:
    """Follows a path until it ends, fails, or proves stiff."""

    def __init__(self, path: Path) -> None:
        self.path, size = path, len(path.state)
        weights = np.zeros((_DENSE + len(DOP853.D), _ALL_STAGES))
        weights[:_STAGES, :_STAGES], weights[_STAGES, :_STAGES] = DOP853.A, DOP853.B
        weights[_STAGES + 1 : _ALL_STAGES], weights[_DENSE:] = DOP853.A_EXTRA, DOP853.D
        weights[_ERROR_5:_DENSE, : _STAGES + 1] = DOP853.E5, DOP853.E3
        rows, self.terms = map(np.ascontiguousarray, weights.nonzero())
        self.weights = weights[rows, self.terms]
        self.first_terms = np.searchsorted(rows, np.arange(len(weights) + 1))
        self.nodes = np.concatenate([DOP853.C, [1.0], DOP853.C_EXTRA])
        self.slopes, self.polynomial = vectors(_ALL_STAGES, size), vectors(7, size)
        self.sum, self.last_stage, self.end, self.scale = np.zeros((4, size))
        self.stiff_steps = 0

    def run(self, steps: int) -> int:
        """Try so many steps at most. It goes on from there if called again."""
        path = self.path
        if path.steps[0] == 0:
            self.stiff_steps = 0
            path.begin()
        path.evaluate(path.time[0], path.state)
        self.slopes[0]["value"][:] = path.slope
        if not np.isfinite(path.slope).all():
            return IntegrationStatus.FAILED
        for _ in range(steps):
            progress = path.progress()
            if progress != IntegrationStatus.RUNNING:
                return progress
            if self.stiff_steps >= _STIFF_STEPS:
                if abs(path.span[1] - path.time[0]) > _MAX_STEPS_AHEAD * abs(path.step[0]):
                    return IntegrationStatus.STIFF
                self.stiff_steps = 0
            self._try_step(path.next_step())
        return IntegrationStatus.RUNNING

    def _try_step(self, h: float) -> None:
        path = self.path
        for stage in range(1, _STAGES):
            self._evaluate(stage, h)
        self.last_stage[:] = self.sum
        self._evaluate(_STAGES, h)
        self.end[:], self.scale[:] = self.sum, 1 / path.allowed_error(self.sum)
        self._combine(_ERROR_5)
        fifth = np.square(self.sum * self.scale).sum()
        self._combine(_ERROR_3)
        third = np.square(self.sum * self.scale).sum()
        is_finite = np.isfinite(self.end + self.slopes[_STAGES]["value"]).all()
        error = abs(h) * fifth / np.sqrt(fifth + 0.01 * third + 1e-300) if is_finite else np.inf
        if path.accepts(h, error, np.sqrt(np.sqrt(np.sqrt(error)))):
            self._test_stiffness(h)
            if path.has_output_within(h):
                self._write_outputs(h)
            path.advance(h, self.end)
            self.slopes[0]["value"][:] = self.slopes[_STAGES]["value"]

    def _combine(self, row: int) -> None:
        """Set `sum` to the slopes times one row of the weights."""
        self.sum[:] = 0
        for term in range(self.first_terms[row], self.first_terms[row + 1]):
            weight, slope = self.weights[term], self.slopes[self.terms[term]]["value"]
            self.sum += weight * slope

    def _evaluate(self, stage: int, h: float) -> None:
        """Find a stage's slope, and leave its state in `sum`."""
        path = self.path
        self._combine(stage)
        self.sum[:] = path.state + h * self.sum
        path.evaluate(path.time[0] + self.nodes[stage] * h, self.sum)
        self.slopes[stage]["value"][:] = path.slope

    def _test_stiffness(self, h: float) -> None:
        """Estimate the largest eigenvalue from the two slopes at the step's end."""
        change = self.slopes[_STAGES]["value"] - self.slopes[_STAGES - 1]["value"]
        rise = np.square(h * change * self.scale).sum()
        run = np.square((self.end - self.last_stage) * self.scale).sum()
        is_limited = rise > _STABILITY_LIMIT * _STABILITY_LIMIT * run
        self.stiff_steps = self.stiff_steps + 1 if is_limited else self.stiff_steps

    def _write_outputs(self, h: float) -> None:
        path, terms = self.path, self.polynomial
        for stage in range(_STAGES + 1, _ALL_STAGES):
            self._evaluate(stage, h)
        change = self.end - path.state
        first, last = self.slopes[0]["value"], self.slopes[_STAGES]["value"]
        terms[0]["value"][:], terms[1]["value"][:] = change, h * first - change
        terms[2]["value"][:] = 2 * change - h * (first + last)
        for row in range(4):
            self._combine(_DENSE + row)
            terms[3 + row]["value"][:] = h * self.sum
        while path.has_output_within(h):
            x = path.share_of_output(h)
            self.sum[:] = terms[5]["value"] + x * terms[6]["value"]
            self.sum[:] = terms[3]["value"] + x * (terms[4]["value"] + (1 - x) * self.sum)
            self.sum[:] = terms[1]["value"] + x * (terms[2]["value"] + (1 - x) * self.sum)
            path.write_output(path.state + x * (terms[0]["value"] + (1 - x) * self.sum))
