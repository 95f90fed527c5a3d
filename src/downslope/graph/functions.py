"""NumPy functions that are no single operation, each written in terms of simpler ones."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from downslope.graph import build, indexing
from downslope.graph.errors import MixesRowsError, UntraceableError
from downslope.graph.paths import MASK_OF
from downslope.graph.stand_ins import RULES
from downslope.graph.tracer import Traced, elementwise, lift

_LARGEST = float(np.finfo(np.float64).max)


def _axes(array: Traced, axis: Any) -> tuple[int, ...]:
    return normalize_axis_tuple(range(array.ndim) if axis is None else axis, array.ndim)


def _reduction(how: str) -> Callable[..., Traced]:
    def rule(array: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
        axes = _axes(array, axis)
        own, node = sorted(array.own_axis(each) for each in axes), array.node
        if how.startswith("arg") and len(own) > 1:
            raise UntraceableError(f"{how} needs an axis")
        for group in [own] if how == "sum" else [[each] for each in reversed(own)]:
            node = build.reduce(node, how, group)
        rows = array.row_axis
        result = Traced(node, None if rows is None else rows - sum(each < rows for each in axes))
        return indexing.expand_dims(result, axes) if keepdims else result

    return rule


def _count(array: Traced, axis: Any) -> int:
    return math.prod(array.node.shape[array.own_axis(each)] for each in _axes(array, axis))


def _mean(array: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    return array.sum(axis, keepdims=keepdims) / _count(array, axis)


def _var(array: Traced, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    squares = (array - array.mean(axis, keepdims=True)) ** 2
    return squares.sum(axis, keepdims=keepdims) / (_count(array, axis) - ddof)


def _prod(array: Traced, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = _axes(array, axis)
    for each in sorted(axes, reverse=True):
        array = functools.reduce(operator.mul, indexing.moveaxis(array, each, 0))
    return indexing.expand_dims(array, axes) if keepdims else array


def _any(array: Traced, axis: Any = None, **keywords: Any) -> Any:
    mask = array.astype(bool)
    found = mask.sum(axis, **keywords) > 0
    if mask.row_axis is not None and not found.ndim:
        MASK_OF[found.node] = mask.node
    return found


def _cumsum(array: Traced, axis: int | None = None) -> Any:
    if axis is None:
        array, axis = array.ravel(), 0
    last = indexing.moveaxis(array, axis, -1)
    earlier = np.tri(_count(last, -1), dtype=bool)
    return indexing.moveaxis(_where(earlier, last[..., None, :], 0).sum(-1), -1, axis)


def _diff(array: Traced, n: int = 1, axis: int = -1) -> Any:
    last = indexing.moveaxis(array, axis, -1)
    for _ in range(n):
        last = last[..., 1:] - last[..., :-1]
    return indexing.moveaxis(last, -1, axis)


def _norm(array: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None and (len(_axes(array, axis)) > 1 or not 0 < ord < math.inf):
        raise UntraceableError("this kind of norm is not supported")
    if ord in (None, 2):
        return np.sqrt((array**2).sum(axis, keepdims=keepdims))
    return (abs(array) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def _einsum(subscripts: str, *operands: Any, optimize: object = False) -> Any:
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if "." in subscripts or any(len(set(term)) < len(term) for term in terms):
        raise UntraceableError("einsum with an ellipsis or a diagonal is not supported")
    if not arrow:
        wanted = "".join(
            sorted(letter for letter in given if letter != "," and given.count(letter) == 1)
        )
    letters = list(dict.fromkeys(wanted + "".join(terms)))
    factors = [
        indexing.transpose(operand, [term.index(letter) for letter in letters if letter in term])[
            tuple(slice(None) if letter in term else None for letter in letters)
        ]
        for operand, term in zip(operands, terms, strict=True)
    ]
    product = functools.reduce(operator.mul, factors)  # Of one operand, a view of it.
    summed = tuple(range(len(wanted), len(letters)))
    return product.sum(summed) if summed else product


def _matmul(left: object, right: object) -> Any:
    a, b = lift(left), lift(right)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise ValueError(f"cannot multiply shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return (a * b).sum(-1)
    return (a[..., None] * (b if a.ndim == 1 else b[..., None, :, :])).sum(-2)


def _dot(left: object, right: object) -> Any:
    a, b = lift(left), lift(right)
    if b.ndim > 2:
        raise UntraceableError("dot with more than two axes is not supported")
    return _matmul(a, b) if a.ndim and b.ndim else a * b


def _outer(name: str) -> Callable[..., Any]:
    return lambda a, b: elementwise(name, lift(a)[(..., *[None] * np.ndim(b))], b)


def _where(condition: object, chosen: object, other: object) -> Traced:
    return elementwise("where", condition, chosen, other)


def _select(conditions: Sequence[Any], choices: Sequence[Any], default: object = 0) -> Any:
    for condition, choice in reversed(list(zip(conditions, choices, strict=True))):
        default = _where(condition, choice, default)
    return default


def _clip(
    array: Any,
    a_min: object = None,
    a_max: object = None,
    *,
    min: object = None,
    max: object = None,
) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    array = array if low is None else np.maximum(array, low)
    return array if high is None else np.minimum(array, high)


def _polyval(coefficients: Any, x: Any) -> Any:
    value = functools.reduce(lambda partial, coefficient: partial * x + coefficient, coefficients)
    return value + np.zeros_like(x) if len(coefficients) == 1 else value


def _searchsorted(knots: object, x: Any, side: str = "left") -> Any:
    """Search by bisection in a fixed number of steps, so that there are no branches."""
    knots, passed = lift(knots), lift(0)
    count = len(knots)
    for bit in reversed(range(count.bit_length())):
        further = passed + 2**bit
        knot = indexing.look_up(knots, further - 1)
        beyond = ~(knot >= x) if side == "left" else ~(knot > x)
        passed = _where(beyond & (further <= count), further, passed)
    return passed


def _interp(x: Any, xp: object, fp: object, left: object = None, right: object = None) -> Any:
    knots, values = lift(xp), lift(fp)
    if knots.row_axis is not None or values.row_axis is not None:
        raise MixesRowsError("it interpolates between rows")
    piece = np.maximum(_searchsorted(knots, x, "right") - 1, 0)
    slopes = _diff(values) / _diff(knots)
    slope, knot, value = (indexing.look_up(each, piece) for each in (slopes, knots, values))
    inside = slope * (x - knot) + value
    return _select(
        [x < knots[0], x > knots[-1], x == knots[-1]],
        [values[0] if left is None else left, values[-1] if right is None else right, values[-1]],
        inside,
    )


def _floor_divide(a: Any, b: Any) -> Any:
    a, b = (lift(each).astype(float) for each in (a, b))
    rest = np.fmod(a, b)
    quotient = np.rint((a - rest) / b) - ((rest != 0) & ((rest < 0) ^ (b < 0)))
    return _where(b == 0, a / b, quotient)


def _round(a: Traced, decimals: int = 0) -> Any:
    scale = 10.0 ** abs(decimals)
    return np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale


def _times_logarithm(logarithm: np.ufunc, pole: float) -> Callable[..., Traced]:
    """Return the rule for x·logarithm(y), which is zero at x = 0 for any y but NaN."""
    return lambda x, y: _where(
        np.equal(x, 0) & (np.less_equal(y, pole) | np.equal(y, np.inf)), 0, x * logarithm(y)
    )


def _sinc(x: Traced) -> Any:
    return _where(x == 0, 1, np.sin(np.pi * x) / (np.pi * x))


def _isclose(a: Any, b: Any, rtol: object = 1e-5, atol: object = 1e-8) -> Any:
    return ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)


def _nan_to_num(
    x: Traced, *, nan: object = 0.0, posinf: object = _LARGEST, neginf: object = -_LARGEST
) -> Any:
    return _select([x != x, x == np.inf, x == -np.inf], [nan, posinf, neginf], x)


def _logical(name: str) -> Callable[..., Traced]:
    def rule(*values: Any) -> Traced:
        if any(lift(value).node.type != "bool" for value in values):
            raise UntraceableError("it works on the bits of whole numbers")
        return elementwise(name, *values)

    return rule


_RULES: dict[object, Callable[..., Any]] = {
    **{getattr(np, how): _reduction(how) for how in ("sum", "min", "max", "argmin", "argmax")},
    np.amin: _reduction("min"),
    np.amax: _reduction("max"),
    np.mean: _mean,
    np.var: _var,
    np.std: lambda *args, **keywords: np.sqrt(_var(*args, **keywords)),
    np.prod: _prod,
    np.any: _any,
    np.all: lambda array, *args, **keywords: (array == 0).sum(*args, **keywords) == 0,
    np.cumsum: _cumsum,
    np.diff: _diff,
    np.linalg.norm: _norm,
    np.einsum: _einsum,
    np.dot: _dot,
    np.inner: lambda a, b: _dot(a, indexing.transpose(b)),
    np.outer: lambda a, b: lift(a).ravel()[:, None] * lift(b).ravel(),
    np.select: _select,
    np.clip: _clip,
    np.polyval: _polyval,
    np.searchsorted: _searchsorted,
    np.interp: _interp,
    np.sinc: _sinc,
    np.round: _round,
    np.around: _round,
    np.isclose: _isclose,
    np.nan_to_num: _nan_to_num,
    np.ptp: lambda array, *args, **keywords: (
        array.max(*args, **keywords) - array.min(*args, **keywords)
    ),
    np.real: lambda array: array,
    np.imag: lambda array: array.imag,
    np.iscomplexobj: lambda array: False,
    np.isrealobj: lambda array: True,
    # Ufuncs go by name, since naming SciPy's would import it.
    **{f"{name}.outer": _outer(name) for name in ("add", "subtract", "multiply", "power")},
    "add.reduce": lambda array, axis=0: lift(array).sum(axis),
    "matmul": _matmul,
    "vecdot": lambda a, b: (a * b).sum(-1),
    "positive": lambda x: x.copy(),
    "fabs": abs,
    "conjugate": lambda x: x.copy(),
    "signbit": lambda x: np.copysign(1, x) < 0,
    "logaddexp2": lambda a, b: np.logaddexp(a * math.log(2), b * math.log(2)) / math.log(2),
    "reciprocal": lambda x: 1 / x,
    "float_power": operator.pow,
    "floor_divide": _floor_divide,
    "fmax": lambda a, b: _select([a != a, b != b], [b, a], np.maximum(a, b)),
    "fmin": lambda a, b: _select([a != a, b != b], [b, a], np.minimum(a, b)),
    "heaviside": lambda x, middle: _where(x == 0, middle, np.maximum(np.sign(x), 0)),
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (np.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / np.pi)),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == np.inf,
    "isfinite": lambda x: abs(x) < np.inf,
    "bitwise_and": _logical("logical_and"),
    "bitwise_or": _logical("logical_or"),
    "bitwise_xor": _logical("logical_xor"),
    "invert": _logical("logical_not"),
    "logit": lambda p: np.log(p / (1 - p)),
    "log_expit": lambda x: -np.logaddexp(0, -x),
    "xlogy": _times_logarithm(np.log, 0),
    "xlog1py": _times_logarithm(np.log1p, -1),
}
RULES.update(_RULES)
