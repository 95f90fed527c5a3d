"""Tracing of the functions that combine rows: running sums, integrals, totals and convolutions.

Each is linear in each of its operands, so its derivative is the same function of theirs.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, override

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
lazy import scipy

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.errors import MixesRowsError
from downslope.graph.nodes import ZERO, Node, ancestry
from downslope.graph.opaque import ColumnFunction
from downslope.graph.rebinding import replaces
from downslope.graph.stand_ins import RULES, StandIn
from downslope.graph.summaries import is_data
from downslope.graph.tracer import Traced, lift

HAS_ALL_ROWS = ContextVar("has all rows", default=False)
"""Whether the traced function can be given all the rows at once. A model can; a loss cannot."""


def require_all_rows() -> None:
    if not HAS_ALL_ROWS.get():
        raise MixesRowsError()


def has_parameters(root: Node) -> bool:
    return any(
        x.kind == "input" and not x.per_row and x.detail.startswith("parameter ")
        for x in ancestry([root])
    )


@graph_cache
def mixes_rows(root: Node) -> bool:
    return any(x.kind == "opaque" and x.detail.mixes_rows for x in ancestry([root]))


@dataclass(frozen=True)
class AlongRows(ColumnFunction):
    """`operation(*options, *inputs)`, which works along the last axis and broadcasts the others.

    It is linear in each of the first `operands` inputs, and piecewise constant in the rest.
    """

    operation: Callable[..., np.ndarray]
    options: tuple[object, ...]
    per_row: tuple[bool, ...]
    operands: int

    @override
    def function(self, *args: np.ndarray) -> np.ndarray:
        pairs = list(zip(args, self.per_row, strict=True))
        count = next(len(x) for x, has_rows in pairs if has_rows)
        arrays = (x.transpose(*range(1, x.ndim), 0) if has_rows else x for x, has_rows in pairs)
        result = self.operation(*self.options, *arrays)
        if result.shape[-1] != count:
            raise ValueError(f"The model gives {result.shape[-1]} values for {count} rows.")
        return result.transpose(-1, *range(result.ndim - 1))

    @override
    def tangent(self, node: Node, tangents: Sequence[Node | None]) -> Node:
        shape = next(filter(None, tangents)).shape[:1] + node.shape
        terms = []
        for position, tangent in enumerate(tangents[: self.operands]):
            if tangent:
                source = node.inputs[position]
                if source.per_row and not tangent.per_row:  # As that of `x + c` in c.
                    tangent = _on_rows_of(source, tangent)
                unit_axes = (1,) * (len(node.shape) - len(source.shape) + (not source.per_row))
                inputs = list(node.inputs)
                inputs[position] = build.reshape(tangent, shape[:1] + unit_axes + source.shape)
                terms.append(build.opaque(self, inputs, shape))
        return build.add_all(terms) if terms else build.broadcast(ZERO, shape)


def _on_rows_of(column: Node, value: Node) -> Node:
    """Return a value that has no rows, repeated for each row of a column."""
    # The rows of an input will do, and then the result does not seem to depend on parameters.
    plain = (x for x in ancestry([column]) if x.kind == "input" and x.per_row and not x.shape)
    inputs = [build.reshape(value, (*value.shape, 1)), next(plain, column)]
    return build.opaque(AlongRows(_at_every_row, (), (False, True), 1), inputs, value.shape)


def _along_rows(
    operation: Callable[..., np.ndarray], options: tuple, operands: Sequence[Any], *rest: Any
) -> Node:
    require_all_rows()
    nodes = [build.convert(lift(x).node, "float") for x in (*operands, *rest)]
    function = AlongRows(operation, options, tuple(x.per_row for x in nodes), len(operands))
    return build.opaque(function, nodes, nodes[0].shape if nodes[0].per_row else ())


def _is_across_rows(array: Any, axis: Any) -> bool:
    if not isinstance(array, Traced) or array.row_axis is None:
        return False
    return (
        array.ndim == 1 if axis is None else axis in (array.row_axis, array.row_axis - array.ndim)
    )


def _running_sum(values: np.ndarray) -> np.ndarray:
    return values.cumsum(-1)


def _running_integral(values: np.ndarray, places: np.ndarray | None = None) -> np.ndarray:
    """Integrate by the trapezoidal rule, from zero at the first row."""
    areas = (values[..., 1:] + values[..., :-1]) / 2 * (1 if places is None else np.diff(places))
    return np.cumulative_sum(areas, axis=-1, include_initial=True)


def _at_every_row(values: np.ndarray, like: np.ndarray) -> np.ndarray:
    return np.repeat(values, like.shape[-1], -1)


def _total(how: Callable[..., np.ndarray], values: np.ndarray) -> np.ndarray:
    return _at_every_row(how(values, -1, keepdims=True), values)


def _last(values: np.ndarray) -> np.ndarray:
    return _at_every_row(values[..., -1:], values)


def _extreme(how: Callable[..., np.ndarray], values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    positions = np.broadcast_to(how(keys, -1, keepdims=True), (*values.shape[:-1], 1))
    return _at_every_row(np.take_along_axis(values, positions, -1), values)


def as_column(vector: Traced, any_column: Traced) -> Traced:
    """Return a vector that is as long as the data, as a column with an entry for each row."""
    inputs = [build.convert(x.node, "float") for x in (vector, any_column)]
    return Traced(build.opaque(AlongRows(_first, (), (False, True), 1), inputs, ()), 0)


def _first(values: np.ndarray, _: np.ndarray) -> np.ndarray:
    return values


def _trace_across_rows(function: Callable[..., Any], rule: Callable[[Traced], Traced]) -> None:
    """Add a rule for the axis of the rows to that which a NumPy function has for the others."""
    within_rows = RULES[function]

    def either(array: Any, axis: Any = None, **keywords: Any) -> Any:
        is_mine = not keywords and _is_across_rows(array, axis)
        if is_mine and not is_data(array.node):  # That of data alone is found before the fit.
            return rule(array)
        return within_rows(array, axis, **keywords)

    RULES[function] = either


# A total's node has rows, all of one value, though NumPy code sees none.
_trace_across_rows(np.cumsum, lambda x: Traced(_along_rows(_running_sum, (), [x]), x.row_axis))
_trace_across_rows(np.sum, lambda x: Traced(_along_rows(_total, (np.sum,), [x])))
_trace_across_rows(np.mean, lambda x: Traced(_along_rows(_total, (np.mean,), [x])))
_trace_across_rows(np.max, lambda x: Traced(_along_rows(_extreme, (np.argmax,), [x], x)))
_trace_across_rows(np.min, lambda x: Traced(_along_rows(_extreme, (np.argmin,), [x], x)))


@replaces("scipy.integrate.cumulative_trapezoid")
def _cumulative_trapezoid(
    y: Any, x: Any = None, dx: object = 1.0, axis: int = -1, initial: object = None
) -> Traced:
    is_flat = x is None or (_is_across_rows(x, None) and _is_across_rows(y, None))
    if not _is_across_rows(y, axis) or not is_flat or initial != 0:
        raise MixesRowsError("it integrates over the rows without initial=0, or along another axis")
    result = Traced(_along_rows(_running_integral, (), [y] if x is None else [y, x]), y.row_axis)
    return result * dx if x is None else result


@replaces("scipy.integrate.trapezoid")
def _trapezoid(y: object, x: Any = None, dx: object = 1.0, axis: int = -1) -> Traced:
    if not any(isinstance(each, Traced) and not is_data(each.node) for each in (y, x, dx)):
        raise MixesRowsError("it integrates over the rows")
    return Traced(_along_rows(_last, (), [_cumulative_trapezoid(y, x, dx, axis, 0)]))


def _convolved(
    name: str, mode: str, a: np.ndarray, b: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    convolve: Callable[..., np.ndarray] = (
        np.convolve if name == "numpy" else getattr(scipy.signal, name)
    )
    kept = slice(int(start), None if stop == np.inf else int(stop))
    if a.ndim == b.ndim == 1:
        return convolve(a, b, mode)[kept]
    lead = np.broadcast_shapes(a.shape[:-1], b.shape[:-1])
    a, b = (np.broadcast_to(x, (*lead, x.shape[-1])).reshape(-1, x.shape[-1]) for x in (a, b))
    results = [convolve(*pair, mode)[kept] for pair in zip(a, b, strict=True)]
    return np.reshape(results, (*lead, -1))


@dataclass(frozen=True, eq=False)
class _FullConvolution(NDArrayOperatorsMixin, StandIn):
    """An array that is longer than the rows. It can be scaled, and then sliced to their length."""

    part: Callable[[Any, Any], Traced]

    precedence = 1

    def __getitem__(self, key: object) -> Traced:
        if not isinstance(key, slice) or key.step is not None:
            raise MixesRowsError("it picks out particular rows")
        start, stop = key.start, key.stop
        return self.part(0 if start is None else start, np.inf if stop is None else stop)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords or any(x is not self and lift(x).ndim for x in args):
            raise MixesRowsError("it uses a convolution that is longer than the rows")
        return _FullConvolution(
            lambda *ends: ufunc(*(self.part(*ends) if x is self else x for x in args))
        )


def _convolution(name: str, a: Any, b: Any, mode: str) -> Traced | _FullConvolution:
    a, b = lift(a), lift(b)
    has_rows = [x.row_axis is not None for x in (a, b)]
    if a.ndim != 1 or b.ndim != 1 or mode not in ("full", "same") or not any(has_rows):
        raise MixesRowsError("its convolution does not give a value for each row")
    if has_rows != [x.node.per_row for x in (a, b)]:
        raise MixesRowsError("its convolution's kernel depends on a total over the rows")

    def part(start: object, stop: object) -> Traced:
        return Traced(_along_rows(_convolved, (name, mode), [a, b], start, stop), 0)

    return part(0, np.inf) if mode == "same" else _FullConvolution(part)


RULES[np.trapezoid] = _trapezoid
RULES[np.convolve] = lambda a, v, mode="full": _convolution("numpy", a, v, mode)
for _name in ("convolve", "fftconvolve", "oaconvolve"):
    replaces(f"scipy.signal.{_name}")(
        lambda in1, in2, mode="full", method=None, name=_name: _convolution(name, in1, in2, mode)
    )
