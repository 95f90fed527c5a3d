"""Minimises a convex quadratic plus an L1 penalty exactly, by an active-set method. A routine.

It follows Osborne, Presnell and Turlach (2000). The Cholesky factor of the nonzero entries' Hessian
is updated as they come and go, and lasts from one solve to the next. So correlation between the
columns costs nothing, and a path of penalties costs little more than its last solve.
"""

from collections.abc import Callable

import numpy as np
import scipy

from downslope.graph.routines import compiled_as
from downslope.native.routines import Routine

_RIDGE = 1e-12  # Of the diagonal, in the factor only: the columns need not be independent.
_SLACK = 1 + 1e-10  # A gradient within this factor of the penalty may exceed it only by rounding.
_MIN_PIVOT = 1e-9  # Of its diagonal entry.
_MIN_FREED, _MAX_HALVINGS = 16, 6
MAX_FREE_ENTRIES = 4000  # Their factor takes 128 MB.
_MAX_COMPILED = 128  # Entries. On more, LAPACK's speed repays Python's overhead.


class TooManyEntriesError(ArithmeticError):
    """More than `MAX_FREE_ENTRIES` are not zero."""


class GramOperator:
    """XᵀX + ridge·I, for a matrix with so many columns that this should not be formed."""

    def __init__(self, X: np.ndarray) -> None:
        self.columns, self.ridge = np.ascontiguousarray(X.T), 0.0
        self.squares = np.vecdot(self.columns, self.columns)

    def diagonal(self) -> np.ndarray:
        return self.squares + self.ridge

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        (used,) = vector.nonzero()
        return self.columns @ (vector[used] @ self.columns[used]) + self.ridge * vector

    def __getitem__(self, mesh: tuple[np.ndarray, ...]) -> np.ndarray:
        rows, columns = mesh
        return self.columns[rows[:, 0]] @ self.columns[columns].T + self.ridge * (rows == columns)


class L1Quadratic:
    """Finds the `x` with the least gradient·s + s·hessian·s/2 + l1·|x|, where s = x − origin."""

    def __init__(
        self, hessian: np.ndarray | GramOperator, gradient: np.ndarray, origin: np.ndarray
    ) -> None:
        size, is_formed = len(origin), isinstance(hessian, np.ndarray)
        self.hessian = np.array(hessian, np.float64, order="C") if is_formed else hessian
        self.gradient, self.origin, self.x = np.array([gradient, origin, origin], np.float64)
        self.l1, self.direction = np.zeros((2, size))
        # Lower triangular, for the first `count` entries in `order`.
        self.factor = np.zeros((min(size, MAX_FREE_ENTRIES),) * 2)
        self.order, self.count = np.zeros(size, np.int64), 0
        self.is_free = np.zeros(size, bool)
        is_small = is_formed and size <= _MAX_COMPILED
        self._run: Callable[[int], int] = Routine(self._solve, size) if is_small else self._solve

    def solve(self, l1: np.ndarray | float, has_new_hessian: bool = False) -> np.ndarray:
        """Return the minimiser, starting from the last one."""
        self.l1[:] = l1
        self._run(int(has_new_hessian))
        return self.x.copy()

    def path(self, l1: np.ndarray, l2: np.ndarray) -> np.ndarray:
        """Return the minimiser for each pair of strengths, with l2·|s|²/2 added to the model."""
        hessian, diagonal, ridge, solutions = self.hessian, self.hessian.diagonal().copy(), 0.0, []
        for strength, new_ridge in zip(l1.tolist(), l2.tolist(), strict=True):
            if isinstance(hessian, GramOperator):
                hessian.ridge = new_ridge
            elif new_ridge != ridge:
                np.fill_diagonal(hessian, diagonal + new_ridge)
            solutions.append(self.solve(strength, new_ridge != ridge))
            ridge = new_ridge
        return np.array(solutions)

    def is_accurate(self) -> bool:
        """Return whether the Hessian had the digits for the last minimiser. `l1` must be positive.

        The free entries must not be nearly collinear, and no other may be worth freeing.
        """
        curvatures = self.hessian.diagonal()[self.order[: self.count]]
        gradient = self.gradient + self.hessian @ (self.x - self.origin)
        has_pivots = (self.factor.diagonal()[: self.count] ** 2 > _MIN_PIVOT * curvatures).all()
        return bool(has_pivots and (abs(gradient) <= 1.001 * self.l1).all())

    def _solve(self, has_new_hessian: int) -> int:
        x, sizes = self.x, np.sqrt(abs(self.hessian.diagonal()))
        can_move = self.hessian.diagonal() > 0
        if has_new_hessian:
            self.count = 0
            self.is_free[:] = False
        self._free(can_move & ~self.is_free & ((x != 0) | (self.l1 == 0)))
        signs, least = np.sign(x), np.inf
        gradient = self.gradient + self.hessian @ (x - self.origin)
        while self._descend(gradient + self.l1 * signs, signs):
            gradient = self.gradient + self.hessian @ (x - self.origin)
            value = (self.gradient + gradient) @ (x - self.origin) / 2 + self.l1 @ abs(x)
            excess = np.where(can_move & ~self.is_free, abs(gradient) - _SLACK * self.l1, 0.0)
            excess /= np.where(can_move, sizes, 1.0)
            if not (excess.max() > 0 and value < least):
                break
            least = value
            signs = np.where(x == 0, -np.sign(gradient), np.sign(x))
            self._free(self._most_promising(excess))
        return 0

    def _most_promising(self, excess: np.ndarray) -> np.ndarray:
        """Return a mask of the greatest excesses: about as many as are free already, at most.

        Of correlated columns, nearly all look promising, and would have to be fixed again.
        """
        greatest = excess.max()
        margin = 0.75 * greatest
        for _ in range(_MAX_HALVINGS):
            if (excess > greatest - margin).sum() <= max(self.count, _MIN_FREED):
                break
            margin /= 2
        return excess > greatest - margin

    def _descend(self, gradient: np.ndarray, signs: np.ndarray) -> bool:
        """Minimise over the free entries, fixing each that reaches zero. False means overflow."""
        x, direction, left = self.x, self.direction, 1.0
        while True:
            _newton_step(self.factor, self.order, self.count, left * gradient, direction)
            crosses = (self.l1 > 0) & (signs * (x + direction) < 0)
            if not crosses.any():
                x += direction
                return bool(np.isfinite(x).all())
            shares = np.where(crosses, -x / np.where(crosses, direction, 1.0), np.inf)
            share = shares.min()
            x += share * direction
            left *= 1 - share
            self._fix(shares <= share)

    def _free(self, entries: np.ndarray) -> None:
        self.count = _extend(self.factor, self.order, self.count, self.hessian, entries)
        self.is_free |= entries

    def _fix(self, entries: np.ndarray) -> None:
        self.count = _shrink(self.factor, self.order, self.count, entries)
        self.is_free &= ~entries
        self.x[:] = np.where(entries, 0.0, self.x)


def _newton_step_by_loops(
    factor: np.ndarray, order: np.ndarray, count: int, gradient: np.ndarray, step: np.ndarray
) -> None:
    step[:] = 0.0
    solved = 0.0 * gradient
    for i in range(count):
        value = -gradient[order[i]]
        for j in range(i):
            value -= factor[i, j] * solved[j]
        solved[i] = value / factor[i, i]
    for back in range(count):
        i = count - 1 - back
        value = solved[i] / factor[i, i]
        step[order[i]] = value
        for j in range(i):
            solved[j] -= factor[i, j] * value


@compiled_as(_newton_step_by_loops)
def _newton_step(
    factor: np.ndarray, order: np.ndarray, count: int, gradient: np.ndarray, step: np.ndarray
) -> None:
    """Write Newton's step in the factored entries, and zeros elsewhere."""
    step[:] = 0.0
    if count:
        free, upper, solve = order[:count], factor[:count].T, scipy.linalg.lapack.dtrtrs
        step[free] = solve(upper, solve(upper, -gradient[free], trans=1)[0])[0]


def _extend_by_loops(
    factor: np.ndarray, order: np.ndarray, count: int, hessian: np.ndarray, entries: np.ndarray
) -> int:
    for new in range(len(entries)):
        if entries[new]:
            ridge = _RIDGE * hessian[new, new]
            pivot = hessian[new, new] + ridge
            for i in range(count):
                value = hessian[new, order[i]]
                for j in range(i):
                    value -= factor[count, j] * factor[i, j]
                factor[count, i] = value / factor[i, i]
                pivot -= factor[count, i] * factor[count, i]
            factor[count, count], order[count] = np.sqrt(max(pivot, ridge)), new
            count += 1
    return count


@compiled_as(_extend_by_loops)
def _extend(
    factor: np.ndarray,
    order: np.ndarray,
    count: int,
    hessian: np.ndarray | GramOperator,
    entries: np.ndarray,
) -> int:
    """Append the entries of a mask to the factor, and return its new size."""
    (new,) = entries.nonzero()
    if not len(new):
        return count
    if (end := count + len(new)) > len(factor):
        raise TooManyEntriesError
    order[count:end] = new
    rows = hessian[new[:, None], order[:end]]
    block = rows[:, count:]
    ridge = _RIDGE * block.diagonal()
    if count:
        beside = scipy.linalg.lapack.dtrtrs(factor[:count].T, rows[:, :count].T, trans=1)[0]
        factor[count:end, :count] = beside.T
        block -= beside.T @ beside
    while np.isfinite(ridge).all():
        factor[count:end, count:end], failed = scipy.linalg.lapack.dpotrf(block + np.diag(ridge), 1)
        if not failed:
            break
        ridge *= 100
    return end


def _shrink_by_loops(factor: np.ndarray, order: np.ndarray, count: int, entries: np.ndarray) -> int:
    last = count - 1
    for back in range(count):
        place = last - back
        if entries[order[place]]:
            count -= 1
            for i in range(place, count):
                order[i] = order[i + 1]
                for j in range(i + 2):
                    factor[i, j] = factor[i + 1, j]
            for i in range(place, count):  # Givens rotations clear the superdiagonal.
                length = np.sqrt(np.square(factor[i, i]) + np.square(factor[i, i + 1]))
                cosine, sine = factor[i, i] / length, factor[i, i + 1] / length
                for j in range(i, count):
                    a, b = factor[j, i], factor[j, i + 1]
                    factor[j, i], factor[j, i + 1] = cosine * a + sine * b, cosine * b - sine * a
    return count


@compiled_as(_shrink_by_loops)
def _shrink(factor: np.ndarray, order: np.ndarray, count: int, entries: np.ndarray) -> int:
    """Remove the entries of a mask from the factor, and return its new size."""
    is_removed = entries[order[:count]]
    (removed,), first = is_removed.nonzero(), int(is_removed.argmax())
    later = first + np.flatnonzero(~is_removed[first:])
    end = first + len(later)
    if len(later):
        rows = factor[later, :count]
        folded = rows[:, removed] * (removed < later[:, None])
        upper = scipy.linalg.lapack.dtpqrt(0, min(len(later), 8), rows[:, later].T, folded.T)[0]
        factor[first:end, :first], factor[first:end, first:end] = rows[:, :first], upper.T
        order[first:end] = order[later]
    return end
