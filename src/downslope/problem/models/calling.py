"""Calls a user's model: on whole columns if it takes them, and otherwise row by row."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from downslope.graph.errors import NeedsNumberError
from downslope.graph.paths import traced_call
from downslope.graph.python_functions import row_by_row
from downslope.graph.stand_ins import holds_traced
from downslope.problem.models.solver_limit import SOLVER_LIMIT
lazy from downslope.problem.models.text import CodeArray, keeping_text

# How NumPy refuses an array where Python takes one number.
_NEEDS_NUMBER = ("converted to Python scalars", "truth value of an array with more than one")
_NEEDS_FLOATS = "numpy boolean"  # How it refuses `-flag` and `flag - other`.
_PLAIN = frozenset([np.ndarray])


class _OneRow(np.float64):
    """One row's value. A reduction of it must have been meant for the whole column."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "it takes one number at a time, as `if x > 0` and `math.exp(x)` do, but also reduces "
            "the whole column. Write `np.where(x > 0, a, b)` and `np.exp(x)` instead"
        )

    mean = std = var = sum = min = max = cumsum = _refuse


def call_model(
    function: Callable[..., Any],
    args: Sequence[Any],
    keywords: Mapping[str, Any],
    columns: Iterable[Any],
) -> Any:
    """Call or trace a model. `columns` are those of its arguments that hold rows."""
    columns = list(columns)
    if not _PLAIN.issuperset(map(type, columns)):
        if holds_traced(columns):
            return _traced(function, args, keywords)
        if any(type(column) is CodeArray for column in columns):
            function = keeping_text(function)
    if limit := SOLVER_LIMIT.get():
        function = limit.applied_to(function)
    try:
        return function(*args, **keywords)
    except (TypeError, ValueError) as error:
        flags = [x for x in columns if type(x) is np.ndarray and x.dtype == bool]
        subtracts_flags = flags and _NEEDS_FLOATS in str(error)
        takes_one_row = any(words in str(error) for words in _NEEDS_NUMBER)
        if not (subtracts_flags or (takes_one_row and {*map(np.ndim, columns)} == {1})):
            raise

    def call_with(old: Sequence[Any], new: Iterable[Any]) -> Any:
        by_id = dict(zip(map(id, old), new, strict=True))
        given = {name: by_id.get(id(value), value) for name, value in keywords.items()}
        return function(*(by_id.get(id(value), value) for value in args), **given)

    if subtracts_flags:
        return call_with(flags, (each.astype(float) for each in flags))
    return np.array([call_with(columns, row) for row in zip(*map(_by_row, columns), strict=True)])


def _traced(function: Callable[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    try:
        return traced_call(function, *args, **keywords)
    except NeedsNumberError:
        return row_by_row(function, *args, **keywords)


def _by_row(column: np.ndarray) -> Iterable[Any]:
    return map(_OneRow, column) if column.dtype.kind == "f" else column
