"""Standard errors for a method that never tests for a minimum, if it happens to end at one."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import override

import numpy as np

from downslope.data.rows import Rows
from downslope.methods.information import information_if_at_optimum
from downslope.methods.solution import ErrorKind, Information, Solution
from downslope.problem.objective import Objective

_MAX_UNCOMPILED_WORK = 1e6  # Rows times the entries of the Hessian.
_MAX_COPIED_VALUES = 1 << 17
_TOO_SHORT = "a pass for the curvature would have cost a large part of so short a run"
_NO_OPTIMUM = "the fit did not end at an optimum; the default method finds one"


class _SolutionWithLazyErrors(Solution):
    """Looks at the curvature when its errors are first read, since that outlasts a small fit."""

    find_information: Callable[[], Information | None]

    @override
    @cached_property
    def information(self) -> Information | None:  # type: ignore[override]
        return self.find_information()

    @override
    @cached_property
    def no_errors(self) -> str:  # type: ignore[override]
        return "" if self.information else _NO_OPTIMUM

    @override
    def __reduce__(self) -> tuple[type[Solution], tuple[object, ...]]:
        """A pickle or a copy is a plain solution, which holds no rows."""
        return Solution, tuple(getattr(self, field.name) for field in fields(self))


def with_errors_if_at_optimum(
    solution: Solution, objective: Objective, asked: ErrorKind
) -> Solution:
    rows, size = objective.rows, len(solution.theta)
    is_small = objective.count * size**2 <= _MAX_UNCOMPILED_WORK
    if not is_small and objective.visits[0] < objective.count * max(4, size):
        return replace(solution, no_errors=_TOO_SHORT)
    can_wait = is_small and _can_be_frozen(objective)
    if can_wait:  # The user may change their arrays in the meantime.
        rows = Rows({name: x.copy() for name, x in rows.columns.items()}, rows.count)
    exact = objective.on(rows, dtype=np.float64, native=objective.engine.native and not is_small)
    exact.counted, exact.visits = objective.counted, [0]
    find = partial(information_if_at_optimum, exact, solution.theta.copy(), solution.loss, asked)
    if not can_wait:
        found = find()
        return replace(solution, information=found, no_errors="" if found else _NO_OPTIMUM)
    lazy = object.__new__(_SolutionWithLazyErrors)
    vars(lazy).update(vars(solution), find_information=find)
    del lazy.information, lazy.no_errors
    return lazy


def _can_be_frozen(objective: Objective) -> bool:
    """Return whether a small copy of the rows keeps the objective as it is now."""
    has_own_code = objective.calls_python or objective.penalty.own_slopes
    if has_own_code or not objective.rows.is_local:
        return False
    return sum(column.size for column in objective.rows.columns.values()) <= _MAX_COPIED_VALUES
