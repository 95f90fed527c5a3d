"""Limits the work of SciPy's `solve_ivp` where a model is called with guessed parameters.

`solve_ivp` has no limit of its own, and a guess can make a system so stiff that a call takes hours.
The limit counts evaluations of the right side, so that results are the same on any machine.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
lazy from scipy import integrate

from downslope.graph.rebinding import Replacements, Scope, replaces

# At SciPy's default tolerance, this is 500 steps of RK45: some fifty cycles of an oscillation.
_EVALUATIONS, _DEFAULT_TOLERANCE, _ORDER = 3000, 1e-3, 5
_TIMES_CHEAPEST = 10  # For a model that is costly with any parameters.
_MAX_DOUBLINGS = 8
_REPLACEMENTS: Replacements = {}


class SolverLimitError(ArithmeticError):
    """A call of `solve_ivp` was stopped, which rules out its parameters."""


class SolverLimit:
    """The limit for one series of calls. It doubles until some solve has finished within it."""

    def __init__(self) -> None:
        self._cheapest, self._stopped = math.inf, 0
        self._callees: dict[int, tuple[object, Callable[..., Any]]] = {}  # By the function's id.

    def applied_to(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what to call in place of a function: itself, if it was seen to solve nothing."""
        if id(function) not in self._callees:
            copy = Scope(_REPLACEMENTS).rebound(function)
            self._callees[id(function)] = function, partial(self._call, function, copy)
        return self._callees[id(function)][1]

    def _call(
        self, function: Callable[..., Any], copy: Callable[..., Any], /, *args: Any, **keywords: Any
    ) -> Any:
        try:
            result = copy(*args, **keywords)
        except SolverLimitError:
            raise
        except Exception:  # The function itself tells whether only its copy fails.
            result = function(*args, **keywords)
        if self._cheapest == math.inf and not self._stopped:
            self._callees[id(function)] = function, function
        return result

    def solve(self, fun: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Call `solve_ivp`, or raise `SolverLimitError`."""
        evaluations, most = 0, self._most(float(np.min(options.get("rtol", _DEFAULT_TOLERANCE))))

        def counted(*arguments: Any) -> Any:
            nonlocal evaluations
            evaluations += 1
            if evaluations > most:
                self._stopped += 1
                raise SolverLimitError(
                    f"solve_ivp did not finish in {evaluations:,} evaluations at guessed values of "
                    "the parameters. Give starting values in init"
                )
            return fun(*arguments)

        solution = integrate.solve_ivp(counted, *args, **options)
        self._cheapest = min(self._cheapest, evaluations)
        return solution

    def _most(self, tolerance: float) -> float:
        usual = _EVALUATIONS * (_DEFAULT_TOLERANCE / max(tolerance, 1e-14)) ** (1 / _ORDER)
        if self._cheapest == math.inf:
            return usual * 2 ** min(self._stopped, _MAX_DOUBLINGS)
        return max(usual, _TIMES_CHEAPEST * self._cheapest)


SOLVER_LIMIT: ContextVar[SolverLimit | None] = ContextVar("solver limit", default=None)


@contextmanager
def solvers_limited(is_guessing: bool = True) -> Iterator[None]:
    """Within this context or decorated function, models are called with a limit on `solve_ivp`."""
    with SOLVER_LIMIT.set(SolverLimit() if is_guessing else None):
        yield


@replaces("scipy.integrate.solve_ivp", always=True, table=_REPLACEMENTS)
def _solve_ivp(*args: Any, **options: Any) -> Any:
    limit = SOLVER_LIMIT.get()
    return (limit.solve if limit else integrate.solve_ivp)(*args, **options)
