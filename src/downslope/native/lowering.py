"""The instructions for each elementwise operation of the graph."""

import operator
from collections.abc import Callable
from functools import partial

from downslope.graph.operations import AS_NUMPY, OPERATIONS
from downslope.native.functions import bessel, elementary, normal
from downslope.native.functions.arithmetic import in_double, signed_like
from downslope.native.functions.libraries import by_lanes, by_numpy
from downslope.native.ir import FLOATS, Value, if_any, where


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda *args: args[0].code.intrinsic(name, *args)


def _remainder(a: Value, b: Value) -> Value:
    rest = by_lanes("fmod", [a, b])
    return where(rest.equals(0), signed_like(rest, b), where((rest < 0) ^ (b < 0), rest + b, rest))


def _whole_floor_divide(a: Value, b: Value) -> Value:
    """Divide and round down, for a positive `b`."""
    return a.truncated_quotient(b) - (a % b < 0).to("i64")


def _index(position: Value, extent: Value) -> Value:
    if position.element in FLOATS:
        position = where(abs(position) < 2.0**62, position, 0).to("i64")
    extent = extent.to("i64")
    wrapped = where(position < 0, position + extent, position)
    return extent.code.intrinsic("umin", wrapped, extent - 1)


_CHEAP: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "square": lambda x: x * x,
    "absolute": abs,
    "maximum": lambda a, b: where(a.is_nan(), a, where(a > b, a, b)),
    "minimum": lambda a, b: where(a.is_nan(), a, where(a < b, a, b)),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, abs(x))),
    **{name: _intrinsic(name) for name in ("sqrt", "copysign", "floor", "ceil", "trunc", "rint")},
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
    "where": where,
    "float": lambda x: x,  # Every result is converted to its node's type.
    "index": _index,
    "clamp": _index,
    "whole add": operator.add,
    "whole subtract": operator.sub,
    "whole remainder": lambda a, b: where(a % b < 0, a % b + b, a % b),
    "whole floor_divide": _whole_floor_divide,
}
_UNFUSED: dict[str, Callable[..., Value]] = {
    "add": Value.rounded_sum,
    "subtract": Value.rounded_difference,
    "multiply": Value.rounded_product,
    "square": lambda x: x.rounded_product(x),
}
_LONG: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(elementary, name)
        for name in ("exp", "expm1", "expit", "tanh", "log", "log1p", "logaddexp")
    },
    **{
        name: in_double(getattr(elementary, name))
        for name in ("exp2", "power", "sinh", "cosh", "sin", "cos", "tan", "arctan")
    },
    **{name: in_double(getattr(normal, name)) for name in ("erf", "erfc", "ndtr")},
    **{name: in_double(getattr(bessel, name)) for name in ("j0", "j1")},
    "log2": in_double(lambda x: elementary.scaled_log(x, elementary.LOG2_E, "log2")),
    "log10": in_double(lambda x: elementary.scaled_log(x, elementary.LOG10_E, "log10")),
    "log, high": lambda x: elementary.long_log(abs(x))[0],
    "log, low": lambda x: elementary.long_log(abs(x))[1],
    "log, from parts": lambda x, high: elementary.log_edges(x, high, "log"),
    "power, from parts": elementary.power_from_log,
    "remainder": _remainder,
    **{twin: partial(by_numpy, name) for name, twin in AS_NUMPY.items()},
}


def lower(name: str, args: list[Value], may_fuse: bool = True) -> Value:
    """Write one operation. With `may_fuse`, a product and a sum may be rounded only once."""
    if not may_fuse and name in _UNFUSED:
        return _UNFUSED[name](*args)
    inline = _CHEAP.get(name) or _LONG.get(name)
    if inline is not None:
        return inline(*args)
    if OPERATIONS[name].special:
        return by_lanes(f"special.{name}.{len(args)}", args, [args[0].code.typed(0, "i32")])
    return by_lanes(name.replace("arc", "a"), args)  # The C library's name.


def scalar_guard(is_not_zero: Value, product: Value, zero: Value) -> Value:
    """Write a product's guard as a branch on NaN, which unlike a selection delays nothing."""
    return if_any(product.is_nan(), product, lambda: where(is_not_zero, product, zero))


def is_long(name: str) -> bool:
    return name not in _CHEAP


def cost(name: str) -> int:
    """Return roughly how many instructions an operation takes."""
    return 30 if is_long(name) else 1
