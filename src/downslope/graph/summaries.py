"""Functions of the data alone that look at many rows, such as `x.max()`, `len(x)` and `x[0]`.

A graph describes one row, so it cannot hold them. Each is recorded as a call, which NumPy makes
on all the rows before a fit, and enters the graph as an input that is named after that call.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from downslope.graph.caching import graph_cache
from downslope.graph.errors import MixesRowsError
from downslope.graph.nodes import ZERO, Node, Shape, ancestry, column, variable
from downslope.graph.stand_ins import ROWS, RULES, StandIn, numpy_functions
from downslope.graph.tracer import Traced, lift

_REDUCTIONS = {len} | numpy_functions(
    "sum prod mean average median std var percentile quantile min max amin amax ptp argmin argmax "
    "any all count_nonzero nansum nanmean nanmedian nanstd nanmin nanmax trapezoid dot linalg.norm "
    "size"
)
_KEEP_LENGTH = numpy_functions("cumsum cumprod gradient sort roll flip")
_CHANGE_LENGTH = numpy_functions("diff ediff1d unique copy ravel")
_LITERALS = (int, float, str, np.number, np.bool_, type(None))


@dataclass(frozen=True)
class DataOperand:
    """A node that depends on the data alone, and how NumPy code saw it."""

    node: Node
    row_axis: int | None
    dtype: np.dtype

    def __repr__(self) -> str:
        return f"{self.dtype} {id(self.node):x} by {self.row_axis}"


@dataclass(frozen=True)
class Call:
    """A call whose arguments are operands, other calls, plain numbers, or tuples of those."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()

    def __repr__(self) -> str:
        return f"{self.function.__name__}{self.args + self.keywords}"

    def value(self, array_of: Callable[[DataOperand], np.ndarray]) -> Any:
        def value(item: object) -> Any:
            if isinstance(item, tuple):
                return tuple(map(value, item))
            if isinstance(item, Call):
                return item.value(array_of)
            return array_of(item) if isinstance(item, DataOperand) else item

        return self.function(*value(self.args), **dict(value(self.keywords)))


class SummaryName(str):
    """The name of an input whose value is the result of `call`."""

    call: Call

    def __new__(cls, call: Call) -> Self:
        name = super().__new__(cls, repr(call))
        name.call = call
        return name

    def __reduce__(self) -> tuple[type[Self], tuple[Call]]:
        return type(self), (self.call,)  # The text holds addresses, which another process lacks.


@graph_cache
def summaries_in(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """Return the inputs of a graph that are functions of all the rows."""
    return tuple(
        x for x in ancestry(roots) if x.kind == "input" and isinstance(x.detail, SummaryName)
    )


def is_data(node: Node) -> bool:
    return all(
        x.kind != "opaque" and (x.kind != "input" or x.per_row or isinstance(x.detail, SummaryName))
        for x in ancestry([node])
    )


def recorded(value: object) -> Any:
    """Return an argument as a `Call` holds it. Raises `MixesRowsError` if it has parameters."""
    if isinstance(value, _LITERALS):
        return value
    if isinstance(value, tuple):
        return tuple(map(recorded, value))
    if isinstance(value, slice):
        return Call(slice, recorded((value.start, value.stop, value.step)))
    if isinstance(value, Deferred):
        return value.call
    array = lift(value)
    if not is_data(array.node) or (array.row_axis is None and array.node.per_row):
        raise MixesRowsError()
    return DataOperand(array.node, array.row_axis, array.dtype)


def _input(call: Call, dtype: np.dtype, shape: Shape = (), per_row: bool = False) -> Traced:
    node = (column if per_row else variable)(SummaryName(call), shape)
    return Traced(node, 0 if per_row else None).typed(dtype)


_EVERY_ROW = DataOperand(ZERO, 0, np.dtype(float))
_ROW_COUNT = variable(SummaryName(Call(len, (_EVERY_ROW,))))


def row_count() -> Traced:
    return Traced(_ROW_COUNT).typed(np.dtype(int))


def row_numbers() -> Traced:
    return _input(Call(np.arange, (recorded(ROWS),)), np.dtype(int), per_row=True)


def _in_slice(count: int, part: slice) -> np.ndarray:
    mask = np.zeros(count, bool)
    mask[part] = True
    return mask


def rows_in(part: slice) -> Traced:
    """Return the mask of the rows that a slice takes."""
    return _input(Call(_in_slice, recorded((ROWS, part))), np.dtype(bool), per_row=True)


def item_of(array: Traced | Deferred, position: object) -> Traced:
    """Return the row of an array of data at one position."""
    shape = array.row_shape if isinstance(array, Deferred) else array.node.shape
    return _input(Call(operator.getitem, recorded((array, position))), array.dtype, shape)


def _example(value: Any, rows: int) -> Any:
    if _is_constant(value):
        return np.array(value)
    if isinstance(value, Deferred):
        return np.ones((rows, *value.row_shape), value.dtype)
    if isinstance(value, Traced):
        return np.ones([rows if n is ROWS else n for n in value.shape], value.dtype)[()]
    return type(value)(_example(x, rows) for x in value) if type(value) in (list, tuple) else value


def _examples(function: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[np.ndarray]:
    """Return what a function gives for three rows and for five, which shows its type and shape."""
    with np.errstate(all="ignore"):
        return [
            np.asarray(
                function(*_example(args, n), **{k: _example(x, n) for k, x in keywords.items()})
            )
            for n in (3, 5)
        ]


def defer(function: Any, args: Sequence[Any], keywords: Mapping[str, Any], error: Exception) -> Any:
    """Leave a call that has no graph to NumPy, or raise `error` if it depends on parameters."""
    operands = [x for x in (*args, *keywords.values()) if isinstance(x, StandIn)]
    if operands and all(map(_is_constant, operands)):  # They came from `np.zeros` or the like.
        return function(*_example(args, 0), **{k: _example(x, 0) for k, x in keywords.items()})
    is_elementwise = isinstance(function, np.ufunc) and function.signature is None
    if not (is_elementwise or function in _REDUCTIONS | _KEEP_LENGTH | _CHANGE_LENGTH):
        raise error
    try:
        call = Call(function, recorded(tuple(args)), recorded(tuple(keywords.items())))
    except MixesRowsError:
        raise error from None
    few, more = _examples(function, args, keywords)
    if function in _REDUCTIONS and few.shape == more.shape:
        return _input(call, few.dtype, few.shape)
    if few.shape[1:] != more.shape[1:] or function in _REDUCTIONS:
        raise error
    has_every_row = all(isinstance(x, Traced) for x in operands) and len(more) == 5
    if function in _KEEP_LENGTH and has_every_row:
        return _input(call, few.dtype, few.shape[1:], per_row=True)
    return Deferred(call, few.dtype, few.shape[1:])


def _is_constant(value: object) -> bool:
    return isinstance(value, Traced) and value.row_axis is None and value.node.kind == "constant"


class Deferred(StandIn, NDArrayOperatorsMixin):
    """An array of data that is not one value for each row, such as `np.diff(x)`."""

    precedence = 1

    def __init__(self, call: Call, dtype: np.dtype, row_shape: Shape) -> None:
        self._call, self.dtype, self.row_shape = call, dtype, row_shape

    @property
    def call(self) -> Call:
        return self._call

    @property
    def ndim(self) -> int:
        return 1 + len(self.row_shape)

    @property
    def size(self) -> Any:
        return np.size(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords:
            raise MixesRowsError()
        return defer(ufunc, args, keywords, MixesRowsError())

    def __array_function__(
        self, function: object, types: Collection[type], args: Any, keywords: Any
    ) -> Any:
        return defer(function, args, keywords, MixesRowsError())

    def __getitem__(self, key: object) -> Any:
        if isinstance(key, int | np.integer) or (isinstance(key, Traced) and not key.ndim):
            return item_of(self, key)
        if not isinstance(key, slice | Deferred):
            raise MixesRowsError()
        return Deferred(Call(operator.getitem, recorded((self, key))), self.dtype, self.row_shape)

    def __iter__(self) -> Any:
        raise MixesRowsError()


RULES.update({len: row_count, "defer": defer})
