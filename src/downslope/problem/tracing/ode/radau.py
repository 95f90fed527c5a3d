"""The implicit Radau IIA method of order 5, for stiff systems. A routine.

See Hairer and Wanner, Solving Ordinary Differential Equations II, section IV.8. Sensitivities have
the Jacobian of the state itself, so one factorisation serves every block.
"""

import numpy as np

from downslope.problem.tracing.ode.stepping import IntegrationStatus, Kernel, Path, vectors

_NODES = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1.0])
_POWERS = _NODES[:, None] ** np.arange(1, 4)
_INVERSE_WEIGHTS = (_POWERS / _NODES[:, None]) @ np.linalg.inv(_POWERS / np.arange(1, 4))
_ERROR_WEIGHTS = np.array([-13 - 7 * 6**0.5, -13 + 7 * 6**0.5, -1]) / 3
_MAX_ITERATIONS = 8
_CAUTION = 0.01  # The estimate of the error is of order 3, and overstates it by more than this.
_ITERATION_TOLERANCE = 0.01  # Of the error allowed.


def _real_eigenbasis() -> np.ndarray:
    """Return T such that T⁻¹·A⁻¹·T is γ beside the block [[α, β], [−β, α]]."""
    values, vectors = np.linalg.eig(_INVERSE_WEIGHTS)
    real, pair = vectors[:, abs(values.imag).argmin()], vectors[:, values.imag.argmax()]
    return np.column_stack([real.real, pair.real, pair.imag])


class ShiftedInverse:
    """Solves (shift·I − J)·x = b for a complex shift, in each block of a vector."""

    def __init__(self, jacobian: np.ndarray, order: int, blocks: int) -> None:
        self.jacobian, self.order, self.blocks = jacobian, order, blocks
        self.real, self.imag = np.zeros((2, order * order))  # L and U, with U's diagonal inverted.
        self.swaps = np.zeros(order, int)

    def factor(self, shift_real: float, shift_imag: float) -> None:
        n, real, imag = self.order, self.real, self.imag
        for i in range(n * n):
            real[i], imag[i] = -self.jacobian[i], 0.0
        for i in range(n):
            real[i * n + i] += shift_real
            imag[i * n + i] = shift_imag
        for k in range(n):
            self._pivot(k)
            a, b = real[k * n + k], imag[k * n + k]
            a, b = a / (a * a + b * b), -b / (a * a + b * b)
            real[k * n + k], imag[k * n + k] = a, b
            for i in range(k + 1, n):
                c, d = real[i * n + k], imag[i * n + k]
                c, d = c * a - d * b, c * b + d * a
                real[i * n + k], imag[i * n + k] = c, d
                if c != 0 or d != 0:
                    for j in range(k + 1, n):
                        real[i * n + j] -= c * real[k * n + j] - d * imag[k * n + j]
                        imag[i * n + j] -= c * imag[k * n + j] + d * real[k * n + j]

    def _pivot(self, k: int) -> None:
        n, real, imag = self.order, self.real, self.imag
        best, largest = k, 0.0
        for i in range(k, n):
            size = abs(real[i * n + k]) + abs(imag[i * n + k])
            if size > largest:
                best, largest = i, size
        self.swaps[k] = best
        for j in range(n):
            real[k * n + j], real[best * n + j] = real[best * n + j], real[k * n + j]
            imag[k * n + j], imag[best * n + j] = imag[best * n + j], imag[k * n + j]

    def solve(self, x: np.ndarray, y: np.ndarray) -> None:
        """Replace the vector x + iy by the solution."""
        n, real, imag = self.order, self.real, self.imag
        for block in range(self.blocks):
            first = block * n
            for i in range(n):
                here, there = first + i, first + self.swaps[i]
                a, b = x[there], y[there]
                x[there], y[there] = x[here], y[here]
                for j in range(i):
                    a -= real[i * n + j] * x[first + j] - imag[i * n + j] * y[first + j]
                    b -= real[i * n + j] * y[first + j] + imag[i * n + j] * x[first + j]
                x[here], y[here] = a, b
            for from_end in range(n):
                i = n - 1 - from_end
                a, b = x[first + i], y[first + i]
                for j in range(i + 1, n):
                    a -= real[i * n + j] * x[first + j] - imag[i * n + j] * y[first + j]
                    b -= real[i * n + j] * y[first + j] + imag[i * n + j] * x[first + j]
                x[first + i] = a * real[i * n + i] - b * imag[i * n + i]
                y[first + i] = a * imag[i * n + i] + b * real[i * n + i]


class Radau:
    """Goes on with a path that the explicit method has begun."""

    def __init__(self, path: Path, jacobian: Kernel, order: int) -> None:
        self.path, self.jacobian, size = path, jacobian, len(path.state)
        self.real, self.pair = (
            ShiftedInverse(jacobian.result, order, size // order) for _ in range(2)
        )
        basis = _real_eigenbasis()
        inverse = np.linalg.inv(basis)
        self.basis, self.inverse_basis = basis.ravel(), inverse.ravel()
        blocks = inverse @ _INVERSE_WEIGHTS @ basis
        self.gamma, self.alpha, self.beta = blocks[0, 0], blocks[1, 1], blocks[1, 2]
        self.inverse_weights, self.error_weights = _INVERSE_WEIGHTS.ravel(), _ERROR_WEIGHTS
        self.nodes, self.interpolation = _NODES, np.linalg.inv(_POWERS).ravel()
        # Each stage's change from the step's start, and the last step's polynomial.
        self.stages, self.residuals, self.updates, self.terms = (vectors(3, size) for _ in range(4))
        self.scale, self.unused, self.sum = np.zeros((3, size))
        self.last_step = np.zeros(1)  # Python clears it for a new path.

    def run(self, steps: int) -> int:
        """Try so many steps at most. It goes on from there if called again."""
        for _ in range(steps):
            progress = self.path.progress()
            if progress != IntegrationStatus.RUNNING:
                return progress
            self._try_step(self.path.next_step())
        return IntegrationStatus.RUNNING

    def _try_step(self, h: float) -> None:
        path = self.path
        self.jacobian.time[0], self.jacobian.state[:] = path.time[0], path.state
        self.jacobian.run()
        self.real.factor(self.gamma / h, 0.0)
        self.pair.factor(self.alpha / h, -self.beta / h)
        for i in range(3):
            self.stages[i]["value"][:] = 0.0
            if self.last_step[0] != 0:
                ahead = self._polynomial(1 + self.nodes[i] * h / self.last_step[0])
                self.stages[i]["value"][:] = ahead - self._polynomial(1.0)
        error = 1e2  # Where the iteration fails, this cuts the step to about a quarter.
        if self._iterate(h):
            error = self._error(h)
        elif not np.isfinite(self.stages[2]["value"]).all():
            error = np.inf
        if path.accepts(h, error, np.sqrt(np.sqrt(error))):
            self._mix(self.interpolation, self.stages, self.terms)
            self.last_step[0] = h
            while path.has_output_within(h):
                path.write_output(path.state + self._polynomial(path.share_of_output(h)))
            path.advance(h, path.state + self.stages[2]["value"])

    def _polynomial(self, x: float) -> np.ndarray:
        terms = self.terms
        return x * (terms[0]["value"] + x * (terms[1]["value"] + x * terms[2]["value"]))

    def _mix(self, matrix: np.ndarray, source: np.ndarray, target: np.ndarray) -> None:
        """Set three vectors to a 3 × 3 matrix times three others."""
        for i in range(3):
            a, b, c = matrix[3 * i], matrix[3 * i + 1], matrix[3 * i + 2]
            target[i]["value"][:] = (
                a * source[0]["value"] + b * source[1]["value"] + c * source[2]["value"]
            )

    def _iterate(self, h: float) -> bool:
        """Solve for the stages by Newton's method with a fixed Jacobian. Return whether it did."""
        path, residuals, updates = self.path, self.residuals, self.updates
        previous = np.inf
        for iteration in range(_MAX_ITERATIONS):
            self._mix(self.inverse_weights, self.stages, residuals)
            for i in range(3):
                self.sum[:] = path.state + self.stages[i]["value"]
                path.evaluate(path.time[0] + self.nodes[i] * h, self.sum)
                residuals[i]["value"][:] = path.slope - residuals[i]["value"] * (1 / h)
            self._mix(self.inverse_basis, residuals, updates)
            self.unused[:] = 0.0
            self.real.solve(updates[0]["value"], self.unused)
            self.pair.solve(updates[1]["value"], updates[2]["value"])
            self._mix(self.basis, updates, residuals)
            self.scale[:] = _CAUTION / path.allowed_error(self.sum + residuals[2]["value"])
            size = 0.0
            for i in range(3):
                self.stages[i]["value"][:] = self.stages[i]["value"] + residuals[i]["value"]
                size += np.square(residuals[i]["value"] * self.scale).sum()
            if size <= _ITERATION_TOLERANCE * _ITERATION_TOLERANCE:
                return True
            # Sensitivities follow the state an iteration late, so the second may be the larger.
            if iteration > 1 and not size < previous:
                return False
            previous = size
        return False

    def _error(self, h: float) -> float:
        path, stages, weights = self.path, self.stages, self.error_weights
        path.evaluate(path.time[0], path.state)
        self.sum[:] = weights[0] * stages[0]["value"] + weights[1] * stages[1]["value"]
        self.sum[:] = path.slope + (self.sum + weights[2] * stages[2]["value"]) * (1 / h)
        self.real.solve(self.sum, self.unused)
        return np.sqrt(np.square(self.sum * self.scale).sum())
