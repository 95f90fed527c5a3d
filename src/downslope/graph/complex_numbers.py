"""Complex values in a trace. Each is a pair of real ones, so graphs hold only real numbers."""

import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike
lazy import scipy

from downslope.graph.errors import UntraceableError
from downslope.graph.special import BERNOULLI_NUMBERS, faddeeva_imag
from downslope.graph.stand_ins import RULES, StandIn, numpy_functions
from downslope.graph.tracer import Traced, lift

_MAX_MULTIPLIED_POWER = 100  # As in NumPy.
_STIRLING_SHIFT = 10


class Complex(StandIn, NDArrayOperatorsMixin):
    """The formulas are NumPy's, down to the signs of zeros, which choose a side of a branch cut."""

    precedence = 3
    dtype = np.dtype(complex)

    def __init__(self, real: Any, imag: Any) -> None:
        self.parts = _broadcast(lift(real).astype(float), lift(imag).astype(float))

    @classmethod
    def of(cls, value: Any) -> Complex:
        if isinstance(value, Complex):
            return value
        return (
            cls(value, 0.0) if isinstance(value, StandIn) else cls(np.real(value), np.imag(value))
        )

    @property
    def real(self) -> Any:
        return self._part(0)

    @property
    def imag(self) -> Any:
        return self._part(1)

    def _part(self, position: int) -> Traced:
        """Return a view, so that after a write to it this array is no longer used."""
        part = self.parts[position]
        return Traced(part.node, part.row_axis).sharing_with(part)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.parts[0].shape

    @property
    def ndim(self) -> int:
        return self.parts[0].ndim

    def astype(self, dtype: DTypeLike) -> Complex:
        if self.dtype != dtype:
            raise UntraceableError("it drops the imaginary part by a conversion")
        return Complex(*self.parts)

    def __getitem__(self, key: object) -> Complex:
        return self._viewed(lambda part: part[key])

    def _viewed(self, function: Callable[[Traced], Any]) -> Complex:
        view = Complex.__new__(Complex)
        view.parts = tuple(lift(function(part)) for part in self.parts)
        return view

    def __setitem__(self, key: object, value: object) -> None:
        for part, new in zip(self.parts, Complex.of(value).parts, strict=True):
            part[key] = new

    def __len__(self) -> int:
        return len(self.parts[0])

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        (out,) = keywords.pop("out", [None])
        rule = _UFUNCS.get(ufunc.__name__)
        if rule is None or method != "__call__" or keywords:
            raise UntraceableError(f"{ufunc.__name__} of complex numbers is not supported")
        result = rule(*map(Complex.of, args))
        if out is None or not np.ndim(out):  # A number is replaced, not written to.
            return result
        if not isinstance(out, Complex):
            raise UntraceableError("it writes complex numbers into a real array")
        out[...] = result
        return out

    def __array_function__(
        self, function: Any, types: Collection[type], args: Any, keywords: Any
    ) -> Any:
        if function in _LINEAR and args[0] is self and not keywords.keys() & {"out", "dtype"}:
            return self._viewed(lambda part: function(part, *args[1:], **keywords))
        if function not in _FUNCTIONS:
            raise UntraceableError(f"{function.__name__} of complex numbers is not supported")
        return _FUNCTIONS[function](*args, **keywords)


def _broadcast(real: Traced, imag: Traced) -> tuple[Traced, ...]:
    if real.shape == imag.shape:
        return real, imag
    shape = (real + imag).shape
    return tuple(np.broadcast_to(part, shape).copy() for part in (real, imag))  # type: ignore[misc]


def _is_real(z: Complex) -> bool:
    imag = z.imag.node
    source = imag.inputs[0] if imag.kind == "view" else imag
    return source.kind == "constant" and not source.value.any()


def _add(a: Complex, b: Complex) -> Complex:
    # Adding zero turns -0 into 0, so the graph must not leave it out.
    imag = b.imag - (-a.imag) if _is_real(a) else a.imag - (-b.imag)
    return Complex(a.real + b.real, imag)


def _multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag - (-a.imag) * b.real)


def _divide(a: Complex, b: Complex) -> Complex:
    """Divide by Smith's method, which does not overflow where the quotient would not."""
    if _is_real(b):
        ratio = b.imag / b.real
        return Complex(a.real / b.real, (a.imag - a.real * ratio) / b.real)
    is_wide = abs(b.real) >= abs(b.imag)
    large, small = np.where(is_wide, b.real, b.imag), np.where(is_wide, b.imag, b.real)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    real = np.where(is_wide, a.real + a.imag * ratio, a.real * ratio + a.imag)
    imag = np.where(is_wide, a.imag - a.real * ratio, a.imag * ratio - a.real)
    return Complex(real * scale, imag * scale)


def _absolute(z: Complex) -> Any:
    return np.hypot(z.real, z.imag)


def _angle(z: Any, deg: bool = False) -> Any:
    angle = np.arctan2(z.imag, z.real)
    return angle * (180 / np.pi) if deg else angle


def _exp(z: Complex) -> Complex:
    size = np.exp(z.real)
    return Complex(size * np.cos(z.imag), size * np.sin(z.imag))


def _log(z: Complex) -> Complex:
    return Complex(np.log(_absolute(z)), _angle(z))


def _sqrt(z: Complex) -> Complex:
    is_right = z.real >= 0
    large = np.sqrt((_absolute(z) + np.where(is_right, z.real, -z.real)) / 2)
    small = np.where(large == 0, z.imag, z.imag / (2 * large))
    sign = np.copysign(1, z.imag)
    return Complex(np.where(is_right, large, sign * small), np.where(is_right, small, sign * large))


def _power(base: Complex, exponent: Complex) -> Any:
    if _is_real(exponent) and exponent.real.node.kind == "constant" and not exponent.ndim:
        n = float(exponent.real.node.value)
        if n == 0.5:
            return _sqrt(base)
        if n.is_integer() and 0 < abs(n) < _MAX_MULTIPLIED_POWER:
            product = functools.reduce(operator.mul, [base] * int(abs(n)))
            return Complex(*product.parts) if n > 0 else 1 / product
    at_zero = np.where(exponent == 0, 1, np.where(exponent.real > 0, 0, np.nan))
    return _where(base == 0, at_zero, _exp(exponent * _log(base)))


def _tanh(z: Complex) -> Complex:
    """Return tanh in terms of exp(-2|x|), which cannot overflow."""
    x, y = z.parts
    sign = np.copysign(1, x)
    decay = np.exp(-2 * sign * x)
    scale = 1 / (np.expm1(-2 * sign * x) ** 2 + 4 * decay * np.cos(y) ** 2)
    return Complex(-sign * np.expm1(-4 * sign * x) * scale, 2 * decay * np.sin(2 * y) * scale)


def _sinh(z: Complex) -> Complex:
    return Complex(np.sinh(z.real) * np.cos(z.imag), np.cosh(z.real) * np.sin(z.imag))


def _cosh(z: Complex) -> Complex:
    return Complex(np.cosh(z.real) * np.cos(z.imag), np.sinh(z.real) * np.sin(z.imag))


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _wofz(z: Complex) -> Complex:
    """Return the Faddeeva function. Its real part is the Voigt profile."""
    x, y = z.parts
    real = math.sqrt(math.pi) * scipy.special.voigt_profile(x, math.sqrt(0.5), y)
    reflection = np.where(y < 0, -2 * np.exp(y * y - x * x) * np.sin(2 * x * y), 0)
    return Complex(real, faddeeva_imag(x, np.where(y < 0, -y, y)) + reflection)


def _loggamma(z: Complex) -> Any:
    """Return log Γ by reflection, the recurrence, and then Stirling's series."""
    is_reflected = (z.real < 0) & (abs(z.imag) < _STIRLING_SHIFT)
    near = _where(is_reflected, 1 - z, z)
    far = near + _STIRLING_SHIFT
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI_NUMBERS, 1)]
    value = (far - 0.5) * _log(far) - far + math.log(2 * math.pi) / 2
    value = value + _polyval(terms[::-1], 1 / far**2) / far
    value = value - sum(_log(near + k) for k in range(_STIRLING_SHIFT))
    turns = np.copysign(2 * np.pi, z.imag) * np.floor(z.real / 2 + 0.25)
    reflected = Complex(math.log(math.pi), turns) - _log(np.sin(np.pi * z)) - value
    return _where(is_reflected, reflected, value)


def _matmul(a: Complex, b: Complex) -> Complex:
    return Complex(a.real @ b.real - a.imag @ b.imag, a.real @ b.imag + a.imag @ b.real)


def _where(condition: object, chosen: object, other: object) -> Complex:
    pairs = zip(Complex.of(chosen).parts, Complex.of(other).parts, strict=True)
    return Complex(*(np.where(lift(condition), a, b) for a, b in pairs))


def _polyval(coefficients: Any, z: Any) -> Any:
    return functools.reduce(lambda value, each: value * z + each, coefficients, 0 * z)


def _joined(function: Callable[..., Any]) -> Callable[..., Complex]:
    def rule(arrays: Any, *args: Any, **keywords: Any) -> Complex:
        parts = zip(*(Complex.of(each).parts for each in arrays), strict=True)
        return Complex(*(function(list(each), *args, **keywords) for each in parts))

    return rule


def _equal(a: Complex, b: Complex) -> Any:
    return (a.real == b.real) & (a.imag == b.imag)


_UFUNCS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "subtract": lambda a, b: Complex(a.real - b.real, a.imag - b.imag),
    "multiply": _multiply,
    "divide": _divide,
    "matmul": _matmul,
    "power": _power,
    "negative": lambda z: Complex(-z.real, -z.imag),
    "positive": lambda z: Complex(*z.parts),
    "conjugate": lambda z: Complex(z.real, -z.imag),
    "reciprocal": lambda z: 1 / z,
    "square": lambda z: z * z,
    "absolute": _absolute,
    "sqrt": _sqrt,
    "exp": _exp,
    "log": _log,
    "log10": lambda z: _log(z) / math.log(10),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": lambda z: _over_i(_sinh(_times_i(z))),
    "cos": lambda z: _cosh(_times_i(z)),
    "tan": lambda z: _over_i(_tanh(_times_i(z))),
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
    "isnan": lambda z: np.isnan(z.real) | np.isnan(z.imag),
    "isfinite": lambda z: np.isfinite(z.real) & np.isfinite(z.imag),
    "wofz": _wofz,
    "erfcx": lambda z: _wofz(_times_i(z)),
    "loggamma": _loggamma,
    "gamma": lambda z: _exp(_loggamma(z)),
}
# These are done to each part.
_LINEAR = numpy_functions(
    "sum mean copy ravel reshape squeeze transpose atleast_1d expand_dims zeros_like empty_like"
)
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.real: lambda z: z.real,
    np.imag: lambda z: z.imag,
    np.angle: _angle,
    np.where: _where,
    np.polyval: _polyval,
    np.shape: lambda z: z.shape,
    np.ndim: lambda z: z.ndim,
    np.iscomplexobj: lambda z: True,
    **{each: _joined(each) for each in numpy_functions("stack column_stack")},
}
RULES.update({complex: Complex.of, np.angle: _angle, "wofz": lambda x: _wofz(Complex.of(x))})
