"""Replacements for the functions of Python and NumPy that do not ask their arguments what to do."""

import dis
import functools
import inspect
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any
lazy import traceback

import numpy as np
from numpy.typing import DTypeLike
lazy import scipy

from downslope.graph import indexing
from downslope.graph.complex_numbers import Complex
from downslope.graph.errors import UntraceableError
from downslope.graph.paths import refuse_run, traced_call
from downslope.graph.rebinding import (
    is_copied,
    original,
    rebound,
    replaces,
    replaces_instances,
    with_rebound_attributes,
)
from downslope.graph.selections import MaskedValues
from downslope.graph.stand_ins import ROWS, StandIn, holds_traced
from downslope.graph.summaries import Deferred, defer, row_numbers
from downslope.graph.tracer import Traced, as_number, example_of, lift

_MAX_WRITABLE_SIZE = 512  # A larger array of zeros stays an ordinary one.


def _copied_frames() -> Iterator[FrameType]:
    """Yield the calls of copied functions that are in progress, innermost first."""
    return (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if is_copied(frame))


# Arrays


@replaces("numpy.asarray", "numpy.asanyarray", "numpy.ascontiguousarray")
def _asarray(a: Any, dtype: DTypeLike | None = None) -> Any:
    if hasattr(a, "levels"):
        raise UntraceableError("it works on the text of a column")
    if isinstance(a, list | tuple) and any(isinstance(x, Complex | complex) for x in a):
        a = np.stack([Complex.of(x) for x in a])
    array = a if isinstance(a, Deferred | Complex) else lift(a)
    if isinstance(array, Traced) and not (array.ndim or array.may_be_array):
        array = array.copy()
    return array if dtype is None or array.dtype == dtype else array.astype(dtype)  # type: ignore[union-attr]


@replaces("numpy.array")
def _array(
    object: object, dtype: DTypeLike | None = None, *, copy: bool | None = True, ndmin: int = 0
) -> Any:
    array = _asarray(object, dtype)
    array = array[(None,) * (ndmin - array.ndim)] if ndmin > array.ndim else array
    return array.copy() if copy else array


@replaces("numpy.full", always=True)
def _full(shape: Any, fill_value: object, dtype: DTypeLike | None = None) -> Any:
    """Return an array into which traced values can be assigned."""
    if not holds_traced([shape, fill_value]):
        array = np.full(shape, fill_value, dtype)
        if not 0 < array.size <= _MAX_WRITABLE_SIZE or array.dtype not in (float, int, bool):
            return array
        fill_value = array
    filled = indexing.broadcast_to(fill_value, shape)
    filled = filled.astype(filled.dtype if dtype is None else dtype)
    filled.may_be_array = True
    return filled


def _filled_with(value: int) -> Callable[..., Any]:
    return lambda shape, dtype=None: _full(shape, value, float if dtype is None else dtype)


replaces("numpy.zeros", "numpy.empty", always=True)(_filled_with(0))
replaces("numpy.ones", always=True)(_filled_with(1))


@replaces("numpy.arange")
def _arange(stop: object, *, dtype: DTypeLike = int) -> Traced:
    if indexing.extents_of(stop) != (ROWS,):
        raise UntraceableError("it makes an array whose length is not that of the data")
    return row_numbers().astype(dtype)


@replaces("numpy.polynomial.polynomial.polyval")
def _polyval(x: Any, c: object) -> Any:
    if lift(c).ndim != 1:
        raise UntraceableError("it evaluates several polynomials at once")
    return np.polyval(lift(c)[::-1], x)


# Functions of one number at a time


def row_by_row(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Trace a function that takes one number from each column, as `np.vectorize` calls it."""
    selection = next((x for x in args if isinstance(x, MaskedValues)), None)
    if selection is not None and all(map(selection.pairs_with, args)):
        return selection.apply(functools.partial(row_by_row, function), args, **keywords)

    def has_rows(value: object) -> bool:
        return isinstance(value, Traced) and value.row_axis is not None

    def one_row(value: Any) -> Any:
        if not has_rows(value):
            return value
        if value.ndim != 1 or (type(value) is not Traced and hasattr(value, "levels")):
            raise UntraceableError("it takes the entries of a table one at a time")
        return Traced(value.node).typed(value.dtype)

    row_axis = 0 if any(map(has_rows, [*args, *keywords.values()])) else None
    result = traced_call(
        function, *map(one_row, args), **{k: one_row(x) for k, x in keywords.items()}
    )
    if isinstance(result, Complex):
        return Complex(*(Traced(as_number(x).node, row_axis) for x in result.parts))
    number = as_number(result)
    return Traced(number.node, row_axis).typed(number.dtype)


@replaces_instances("numpy", "vectorize")
def _vectorized(vectorized: np.vectorize) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        if not holds_traced([*args, *keywords.values()]):
            return vectorized(*args, **keywords)
        for key, value in [*enumerate(args), *keywords.items()]:
            is_column = (
                isinstance(value, MaskedValues) or getattr(value, "row_axis", None) is not None
            )
            if vectorized.signature or (
                is_column if key in vectorized.excluded else not is_column and np.ndim(value)
            ):
                raise UntraceableError("it vectorizes over something else than the rows")
        result = row_by_row(vectorized.pyfunc, *args, **keywords)
        return result.astype(vectorized.otypes[0]) if vectorized.otypes else result

    return call


@replaces("numpy.vectorize", always=True)
def _vectorize(*args: Any, **keywords: Any) -> Callable[..., Any]:
    return _vectorized(np.vectorize(*args, **keywords))


# Python's built-ins


@replaces("builtins.float", "numpy.float64")
def _float(x: Any) -> Traced:
    _refuse_inside_try()
    return as_number(x).astype(float)


@replaces("builtins.int")
def _int(x: Any) -> Traced:
    return as_number(x).astype(int)


@replaces("builtins.complex")
def _complex(real: object, imag: object = 0.0) -> Complex:
    return Complex(*(as_number(x).astype(float) for x in (real, imag)))


@replaces("builtins.len", always=True)
def _len(sized: Any) -> Any:
    if isinstance(sized, Deferred):
        return defer(len, [sized], {}, UntraceableError("it counts rows that parameters select"))
    has_rows = isinstance(sized, StandIn) and getattr(sized, "shape", ())[:1] == (ROWS,)
    return lift(ROWS) if has_rows else len(sized)


def _has_rows_first(value: object) -> bool:
    return isinstance(value, Deferred) or (isinstance(value, Traced) and value.row_axis == 0)


def _extremum(builtin: Callable[..., Any], of_two: np.ufunc, of_all: Any) -> Callable[..., Any]:
    def choose(best: object, other: object) -> Any:
        best, other = as_number(best), as_number(other)
        chosen = of_two(best, other)
        may_be_nan = other.node.kind != "input" and not (
            other.node.kind == "constant" and np.isfinite(other)
        )
        # Python keeps the first value unless the second beats it, which NaN never does.
        return as_number(np.where(other != other, best, chosen)) if may_be_nan else chosen

    def extremum(*args: Any, **keywords: Any) -> Any:
        if len(args) == 1 and _has_rows_first(args[0]) and args[0].ndim == 1 and not keywords:
            return of_all(args[0])
        values = list(args[0] if len(args) == 1 else args)
        if keywords or not holds_traced(values) or isinstance(values[0], list | tuple):
            return builtin(values, **keywords)
        return functools.reduce(choose, values)

    return extremum


replaces("builtins.max", always=True)(_extremum(max, np.maximum, np.max))
replaces("builtins.min", always=True)(_extremum(min, np.minimum, np.min))


@replaces("builtins.sum")
def _sum(values: Any, /, start: Any = 0) -> Any:
    return start + np.sum(values, axis=0) if _has_rows_first(values) else sum(values, start)


for _builtin, _of_all in ((any, np.any), (all, np.all)):
    replaces(f"builtins.{_builtin.__name__}")(
        lambda x, builtin=_builtin, of_all=_of_all: of_all(x) if _has_rows_first(x) else builtin(x)
    )


def _as_numpy_has_it(value: object) -> Any:
    """Return an ordinary value of the type that a traced one has in a real call."""
    if value is ROWS:
        return 1
    if isinstance(value, Deferred):
        return np.zeros(1, value.dtype)
    if isinstance(value, Complex):
        return _as_numpy_has_it(value.real) + 0j
    if not isinstance(value, Traced):
        return original(value)
    if value.dtype == int and not value.ndim:
        raise UntraceableError("it asks for the type of a whole number")
    return example_of(value) if value.may_be_array else example_of(value)[()]


def _classes(kinds: object) -> Any:
    return tuple(map(_classes, kinds)) if isinstance(kinds, tuple) else original(kinds)


@replaces("builtins.isinstance", always=True)
def _isinstance(value: object, kinds: object) -> bool:
    return isinstance(_as_numpy_has_it(value), _classes(kinds))


@replaces("builtins.type", always=True)
def _type(value: object) -> Any:
    return rebound(type(_as_numpy_has_it(value)))


@replaces("builtins.super", always=True)
def _super(*args: Any) -> Any:
    """Return `super()` with rebound methods. Its arguments default to the calling method's."""
    if not args:
        frame = next(_copied_frames())
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return with_rebound_attributes(super(original(args[0]), *args[1:]))


replaces("builtins.hasattr")(lambda value, name: hasattr(_as_numpy_has_it(value), name))
replaces("numpy.isscalar")(lambda value: np.isscalar(_as_numpy_has_it(value)))
replaces("numpy.iterable")(lambda value: np.iterable(_as_numpy_has_it(value)))


# The modules math and cmath


@functools.lru_cache(256)
def _guarded_spans(code: CodeType) -> list[range]:
    """Return the offsets of the instructions that stand in the body of a `try`."""
    names = {each.offset: each.opname for each in dis.get_instructions(code)}
    return [
        range(entry.start, entry.end)
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        if names[entry.target] == "PUSH_EXC_INFO" and names[entry.target + 2] != "WITH_EXCEPT_START"
    ]


def _refuse_inside_try() -> None:
    """End the trace if the user's code is inside a `try`.

    Python's numbers raise errors where NumPy's become NaN, and a function may rely on that.
    """
    for frame in _copied_frames():
        if any(frame.f_lasti in span for span in _guarded_spans(frame.f_code)):
            refuse_run("it may catch the errors that Python's numbers raise")


def _of_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def replacement(*args: Any) -> Any:
        _refuse_inside_try()
        return function(*(as_number(x).astype(float) for x in args))

    return replacement


def _logarithm(x: Traced, base: Traced | None = None) -> Any:
    return np.log(x) if base is None else np.log(x) / np.log(base)


_MATH: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in (
            *("exp", "exp2", "expm1", "log1p", "log2", "log10", "sqrt", "cbrt", "fabs", "fmod"),
            *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2"),
            *("asinh", "acosh", "atanh", "degrees", "radians", "copysign", "pow"),
            *("isnan", "isinf", "isfinite"),
        )
    },
    **{
        name: lambda x, name=name: getattr(np, name)(x).astype(int)
        for name in ("floor", "ceil", "trunc")
    },
    "log": _logarithm,
    "hypot": lambda *sides: functools.reduce(np.hypot, sides, 0.0),
    "erf": lambda x: x.apply("erf"),
    "erfc": lambda x: x.apply("erfc"),
    "gamma": lambda x: scipy.special.gamma(x),
    "lgamma": lambda x: scipy.special.gammaln(x),
}
for _name, _function in _MATH.items():
    replaces(f"math.{_name}")(_of_numbers(_function))


@replaces("math.fsum", always=True)
def _fsum(values: Iterable[Any]) -> Any:
    values = list(values)
    return (
        functools.reduce(operator.add, map(_float, values))
        if holds_traced(values)
        else math.fsum(values)
    )


def _of_complex_number(function: Callable[..., Any]) -> Callable[..., Any]:
    def replacement(z: Any) -> Any:
        _refuse_inside_try()
        return function(Complex(*map(as_number, Complex.of(z).parts)))

    return replacement


for _name in ("exp", "log", "log10", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    replaces(f"cmath.{_name}")(_of_complex_number(getattr(np, _name)))
replaces("cmath.phase")(_of_complex_number(np.angle))
