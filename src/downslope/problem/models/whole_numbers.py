"""Columns of whole numbers too large for a float, such as times in nanoseconds.

They are added, subtracted, compared and divided with a remainder exactly. For anything else they
become floats, as all other columns do, so that a square cannot overflow.
"""

from typing import Any

import numpy as np

from downslope.data.columns import LARGEST_EXACT
from downslope.graph import build
from downslope.graph.nodes import constant
from downslope.graph.operations import EXACT
from downslope.graph.tracer import Traced, align

FLOAT32_LIMIT = 1 << 24  # Past it, float32 cannot tell whole numbers apart.
_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_REARRANGEMENTS = (np.min, np.max, np.ptp, np.diff, np.sort, np.concatenate, np.reshape, np.copy)


def exceeds(values: np.ndarray, limit: int) -> bool:
    """Return whether these are whole numbers, of which some are larger in size than `limit`."""
    if values.dtype.kind not in "iu" or not values.size:
        return False
    low, high = int(values.min()), int(values.max())
    return max(high, -low) > limit and high < 1 << 63


def _whole(value: object) -> Any:
    """Return `value` as 64-bit integers, or None if it is not whole."""
    if isinstance(value, Traced):
        return value if value.node.type == "index" else None
    array = np.asarray(value)
    if array.dtype.kind == "f" and not array.ndim:
        is_whole = float(array).is_integer() and abs(float(array)) < 1 << 63
    else:
        is_whole = array.dtype.kind == "i" or (
            array.dtype.kind == "u" and int(array.max(initial=0)) < 1 << 63
        )
    return array.astype(np.int64, copy=False) if is_whole else None


def _exact_operands(name: str, args: tuple[Any, ...]) -> list[Any] | None:
    """Return the arguments as integers, if the ufunc of this name is to be computed exactly."""
    if name not in EXACT and name not in _COMPARISONS:
        return None
    operands = [_whole(arg) for arg in args]
    if any(operand is None for operand in operands):
        return None
    if name in ("remainder", "floor_divide"):
        divisor = operands[1]
        if isinstance(divisor, Traced) or (divisor <= 0).any():
            return None
    return operands


class TracedWhole(Traced):
    """Such a column while a model is traced."""

    __slots__ = ()

    def call_ufunc(self, name: str, args: tuple[Any, ...]) -> Traced:
        operands = _exact_operands(name, args)
        if operands is None:
            return super().call_ufunc(name, args)
        nodes, row_axis = align(
            [x if isinstance(x, Traced) else Traced(constant(x, "index")) for x in operands]
        )
        if name in EXACT:
            return TracedWhole(build.apply(EXACT[name], *nodes), row_axis)
        difference = Traced(build.apply(EXACT["subtract"], *nodes), row_axis)
        return difference.call_ufunc(name, (difference, 0))


class WholeArray(np.ndarray):
    """Such a column when a model is called."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:  # type: ignore[override]
        (out, *_) = keywords.get("out", [None])
        if isinstance(out, WholeArray):
            keywords["out"] = (out.view(np.ndarray),)
        if method == "reduce" and ufunc in (np.minimum, np.maximum):
            operands: list[Any] | None = [args[0].view(np.ndarray)]
        else:
            operands = _exact_operands(ufunc.__name__, args) if method == "__call__" else None
        result = getattr(ufunc, method)(*(operands or map(_rounded, args)), **keywords)
        if out is not None:
            return out
        return as_argument(result) if operands and result.ndim and result.dtype != bool else result

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function not in _REARRANGEMENTS and any(isinstance(x, WholeArray) for x in args):
            return function(*map(_rounded, args), **keywords)
        return super().__array_function__(function, types, args, keywords)

    def __iadd__(self, other: object) -> Any:  # type: ignore[misc]
        return self + other  # The result may be floats, which this array cannot hold.

    def __isub__(self, other: object) -> Any:  # type: ignore[misc]
        return self - other

    def __imul__(self, other: object) -> Any:  # type: ignore[misc]
        return self * other

    def __itruediv__(self, other: object) -> Any:  # type: ignore[misc]
        return self / other


def _rounded(value: object) -> Any:
    return np.asarray(value, np.float64) if isinstance(value, WholeArray) else value


def as_argument(column: np.ndarray) -> np.ndarray:
    """Return a copy of a column of numbers for a model: floats, unless they would round it."""
    if exceeds(column, LARGEST_EXACT):
        return np.array(column, np.int64).view(WholeArray)
    return np.array(column, np.float64)
