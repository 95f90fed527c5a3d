"""The table of elementwise operations: each one's NumPy function and partial derivatives.

A partial is NumPy code that takes the result and then the arguments. None means zero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
lazy import scipy

from downslope.graph import special as derivatives
from downslope.graph.differences import DEFAULT_STEP
from downslope.graph.nodes import Type

Partial = Callable[..., Any] | None


@dataclass(frozen=True)
class Operation:
    name: str
    partials: tuple[Partial, ...]
    takes: tuple[Type, ...]
    gives: Type
    growth: Literal["bounded", "tame", "wild"]  # Finite always, for finite arguments, or neither.
    own: Callable[..., Any] | None = None
    special: bool = False

    @property
    def function(self) -> Callable[..., Any]:
        # scipy.special loads on first use, so models without it never pay for its import.
        return self.own or getattr(scipy.special if self.special else np, self.name)


OPERATIONS: dict[str, Operation] = {}


def _define(
    name: str,
    *partials: Partial,
    takes: tuple[Type, ...] = (),
    gives: Type = "float",
    growth: Literal["bounded", "tame", "wild"] = "wild",
    own: Callable[..., Any] | None = None,
    special: bool = False,
) -> None:
    real: tuple[Type, ...] = ("float",)
    takes = takes or real * len(partials)
    OPERATIONS[name] = Operation(name, partials, takes, gives, growth, own, special)


def _special(name: str, *partials: Partial) -> None:
    _define(name, *partials, special=True)


def _differenced(name: str, position: int) -> Callable[..., Any]:
    """Return a partial with no closed form, by central differences of that one function."""

    def partial(_: Any, *args: Any) -> Any:
        at = args[position]
        step = DEFAULT_STEP * np.where(at == 0, 1.0, np.abs(at))
        above, below = (
            OPERATIONS[name].function(*args[:position], at + shift, *args[position + 1 :])
            for shift in (step, -step)
        )
        return (above - below) / (2 * step)

    return partial


def _bessel(name: str, below: float, above: float) -> Callable[..., Any]:
    """Return the partial by x, from the next order on each side, with these signs."""

    def partial(_: Any, order: Any, x: Any) -> Any:
        function = OPERATIONS[name].function
        return (below * function(order - 1, x) + above * function(order + 1, x)) / 2

    return partial


def _inverse(name: str, position: int) -> Partial:
    """Return a partial of a function's inverse in its last argument, found implicitly."""

    def partial(r: Any, *args: Any) -> Any:
        *others, value = args
        partials: tuple[Any, ...] = OPERATIONS[name].partials
        slope = partials[-1](value, *others, r)
        return (
            1 / slope if position == len(others) else -partials[position](value, *others, r) / slope
        )

    return partial


def _reciprocal_gamma_derivative(r: Any, x: Any) -> Any:
    at_pole = np.cos(np.pi * x) * scipy.special.gamma(1 - x)
    return np.where((r == 0) & (x <= 0), at_pole, -r * scipy.special.psi(x))


def _owens_t_by_h(_: Any, h: Any, a: Any) -> Any:
    return -np.exp(-(h**2) / 2) * scipy.special.erf(a * h / math.sqrt(2)) / math.sqrt(8 * math.pi)


def _psi_difference(a: Any, b: Any) -> Any:
    return scipy.special.psi(a) - scipy.special.psi(b)


def _binomial(position: int) -> Partial:
    def partial(r: Any, n: Any, k: Any) -> Any:
        ends = (n + 1, n - k + 1, k + 1)[position : position + 2]
        at_pole = _differenced("binom", position)(r, n, k)  # Of psi, where the result is zero.
        return np.where(r == 0, at_pole, r * _psi_difference(*ends))

    return partial


def _gamma_density(a: Any, x: Any) -> Any:
    return np.exp(scipy.special.xlogy(a - 1, x) - x - scipy.special.gammaln(a))


def _beta_density(_: Any, a: Any, b: Any, x: Any) -> Any:
    logarithm = scipy.special.xlogy(a - 1, x) + scipy.special.xlog1py(b - 1, -x)
    return np.exp(logarithm - scipy.special.betaln(a, b))


def _student_density(_: Any, df: Any, t: Any) -> Any:
    logarithm = -(df + 1) / 2 * np.log1p(t**2 / df) - scipy.special.betaln(df / 2, 0.5)
    return np.exp(logarithm) / np.sqrt(df)


def _voigt(position: int) -> Partial:
    return lambda *args: derivatives.voigt_derivatives(*args)[position]


def _share(a: Any, b: Any) -> Any:
    """Return a's part in max(a, b): half at a tie, so that a start there can move."""
    return np.where(a > b, 1.0, np.where(a == b, 0.5, 0.0))


def _power_of_zero(exponent: Any) -> Any:
    # Apart from its caller, since mypy takes minutes over three nested calls of `where`.
    flat = np.where(exponent == 0, 1, np.inf)
    return np.where(exponent > 0, 0, flat)


def _index(position: Any, extent: Any) -> Any:
    wrapped = np.where(position < 0, position + extent, position)
    return np.fmin(np.fmax(wrapped, 0), extent - 1).astype(np.int64)


def expit(x: Any) -> Any:
    """Return the logistic function of an array or a traced value, without importing SciPy."""
    if hasattr(x, "node"):
        return x.apply("expit")
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


# Arithmetic
_define("add", lambda r, a, b: 1, lambda r, a, b: 1, growth="tame")
_define("subtract", lambda r, a, b: 1, lambda r, a, b: -1, growth="tame")
_define("multiply", lambda r, a, b: b, lambda r, a, b: a, growth="tame")
_define("divide", lambda r, a, b: 1 / b, lambda r, a, b: -r * (1 / b))
_define("negative", lambda r, x: -1, growth="tame")
_define("square", lambda r, x: 2 * x, growth="tame")
_define("sqrt", lambda r, x: 0.5 / r)
_define("cbrt", lambda r, x: 1 / (3 * r**2))
_define("hypot", lambda r, a, b: a * (1 / r), lambda r, a, b: b * (1 / r), growth="tame")
_define(
    "power",
    lambda r, a, b: np.where(a == 0, _power_of_zero(b - 1), r / a) * b,
    lambda r, a, b: np.where(r == 0, 0, r * np.log(a)),
)
_define("remainder", lambda r, a, b: 1, lambda r, a, b: -np.rint((a - r) / b))
_define("fmod", lambda r, a, b: 1, lambda r, a, b: -np.rint((a - r) / b))

# Kinks and steps
_define("absolute", lambda r, x: np.sign(x), growth="tame")
_define("maximum", lambda r, a, b: _share(a, b), lambda r, a, b: _share(b, a), growth="tame")
_define("minimum", lambda r, a, b: _share(b, a), lambda r, a, b: _share(a, b), growth="tame")
_define("copysign", lambda r, a, b: np.sign(r) * np.sign(a), None, growth="tame")
_define("sign", None, growth="bounded")
for _name in ("floor", "ceil", "trunc", "rint"):
    _define(_name, None, growth="tame")

# Exponentials and logarithms
_define("exp", lambda r, x: r)
_define("exp2", lambda r, x: r * math.log(2))
_define("expm1", lambda r, x: np.exp(x))
_define("log", lambda r, x: 1 / x)
_define("log1p", lambda r, x: 1 / (1 + x))
_define("log2", lambda r, x: 1 / (x * math.log(2)))
_define("log10", lambda r, x: 1 / (x * math.log(10)))
_define("logaddexp", lambda r, a, b: expit(a - b), lambda r, a, b: expit(b - a), growth="tame")
_define("expit", lambda r, x: r * expit(-x), growth="bounded", own=expit, special=True)

# Trigonometric and hyperbolic functions
_define("sin", lambda r, x: np.cos(x), growth="tame")
_define("cos", lambda r, x: -np.sin(x), growth="tame")
_define("tan", lambda r, x: 1 + r**2)
_define("arcsin", lambda r, x: 1 / np.sqrt((1 - x) * (1 + x)))
_define("arccos", lambda r, x: -1 / np.sqrt((1 - x) * (1 + x)))
_define("arctan", lambda r, x: 1 / (1 + x**2), growth="bounded")
_define("arctan2", lambda r, y, x: x / (x**2 + y**2), lambda r, y, x: -y / (x**2 + y**2))
_define("sinh", lambda r, x: np.cosh(x))
_define("cosh", lambda r, x: np.sinh(x))
_define("tanh", lambda r, x: 1 - r**2, growth="bounded")
_define("arcsinh", lambda r, x: 1 / np.sqrt(x**2 + 1), growth="tame")
_define("arccosh", lambda r, x: 1 / np.sqrt((x - 1) * (x + 1)))
_define("arctanh", lambda r, x: 1 / ((1 - x) * (1 + x)))

AS_NUMPY = {
    name: f"numpy {name}"
    for name in (
        *("power", "cbrt", "exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "sin", "cos"),
        *("tan", "arcsin", "arccos", "arctan", "arctan2", "sinh", "cosh", "tanh", "arcsinh"),
    )
}
"""Twins of these operations, for which machine code calls NumPy's routine and so gets its bits."""
for _ufunc, _name in AS_NUMPY.items():
    OPERATIONS[_name] = replace(OPERATIONS[_ufunc], name=_name, own=getattr(np, _ufunc))

# SciPy's special functions
_ERF_SLOPE, _NORMAL_PEAK = 2 / math.sqrt(math.pi), 1 / math.sqrt(2 * math.pi)
_special("erf", lambda r, x: _ERF_SLOPE * np.exp(-(x**2)))
_special("erfc", lambda r, x: -_ERF_SLOPE * np.exp(-(x**2)))
_special("erfcx", derivatives.erfcx_derivative)
_special("erfinv", lambda r, x: np.exp(r**2) / _ERF_SLOPE)
_special("dawsn", derivatives.dawsn_derivative)
_special("ndtr", lambda r, x: _NORMAL_PEAK * np.exp(-0.5 * x**2))
_special("log_ndtr", derivatives.log_ndtr_derivative)
_special("ndtri", lambda r, x: np.exp(0.5 * r**2) / _NORMAL_PEAK)
_special("gamma", lambda r, x: r * scipy.special.psi(x))
_special("gammaln", lambda r, x: scipy.special.psi(x))
_special("exp1", lambda r, x: -np.exp(-x) / x)
_special("expi", lambda r, x: np.exp(x) / x)
_special("j0", lambda r, x: -scipy.special.j1(x))
_special("j1", lambda r, x: np.where(x == 0, 0.5, scipy.special.j0(x) - r / x))
_special("y0", lambda r, x: -scipy.special.y1(x))
_special("y1", lambda r, x: scipy.special.y0(x) - r / x)
_special("i0", lambda r, x: scipy.special.i1(x))
_special("i1", lambda r, x: np.where(x == 0, 0.5, scipy.special.i0(x) - r / x))
_special("k0", lambda r, x: -scipy.special.k1(x))
_special("k1", lambda r, x: -scipy.special.k0(x) - r / x)
_special("i0e", lambda r, x: scipy.special.i1e(x) - np.sign(x) * r)
_special("i1e", lambda r, x: np.where(x == 0, 0.5, scipy.special.i0e(x) - np.sign(x) * r - r / x))
for _name, _signs in {"jv": (1, -1), "yv": (1, -1), "iv": (1, 1), "kv": (-1, -1)}.items():
    _special(_name, _differenced(_name, 0), _bessel(_name, *_signs))
_special("psi", lambda r, x: derivatives.trigamma(x))
_special("exprel", derivatives.exprel_derivative)
_special("ellipk", lambda r, m: scipy.special.elliprd(0, 1, 1 - m) / 6)
_special("ellipe", lambda r, m: -scipy.special.elliprd(0, 1 - m, 1) / 6)
_special("elliprd", *(_differenced("elliprd", position) for position in range(3)))
_special("gammainc", _differenced("gammainc", 0), lambda r, a, x: _gamma_density(a, x))
_special("gammaincc", _differenced("gammaincc", 0), lambda r, a, x: -_gamma_density(a, x))
_special(
    "beta",
    lambda r, a, b: r * _psi_difference(a, a + b),
    lambda r, a, b: r * _psi_difference(b, a + b),
)
_special(
    "betaln", lambda r, a, b: _psi_difference(a, a + b), lambda r, a, b: _psi_difference(b, a + b)
)
_special("betainc", _differenced("betainc", 0), _differenced("betainc", 1), _beta_density)
_special("stdtr", _differenced("stdtr", 0), _student_density)
_special("binom", _binomial(0), _binomial(1))
_special("erfcinv", lambda r, x: -np.exp(r**2) / _ERF_SLOPE)
_special("erfi", lambda r, x: _ERF_SLOPE * np.exp(x**2))
_special(
    "owens_t",
    _owens_t_by_h,
    lambda r, h, a: np.exp(-(h**2) * (1 + a**2) / 2) / (2 * np.pi * (1 + a**2)),
)
_special("loggamma", lambda r, x: scipy.special.psi(x))
_special("rgamma", _reciprocal_gamma_derivative)
_special("gammasgn", None)
_special(
    "poch",
    lambda r, z, m: r * _psi_difference(z + m, z),
    lambda r, z, m: r * scipy.special.psi(z + m),
)
_special("gammaincinv", _inverse("gammainc", 0), _inverse("gammainc", 1))
_special("gammainccinv", _inverse("gammaincc", 0), _inverse("gammaincc", 1))
_special(
    "betaincc",
    _differenced("betaincc", 0),
    _differenced("betaincc", 1),
    lambda *args: -_beta_density(*args),
)
_special("betaincinv", *(_inverse("betainc", position) for position in range(3)))
_special("betainccinv", *(_inverse("betaincc", position) for position in range(3)))
_special("stdtrit", _inverse("stdtr", 0), _inverse("stdtr", 1))
_special("k0e", lambda r, x: r - scipy.special.k1e(x))
_special("k1e", lambda r, x: r - scipy.special.k0e(x) - r / x)
_special(
    "ive", _differenced("ive", 0), lambda r, v, x: _bessel("ive", 1, 1)(r, v, x) - np.sign(x) * r
)
_special("kve", _differenced("kve", 0), lambda r, v, x: _bessel("kve", -1, -1)(r, v, x) + r)
_special(
    "hyp1f1",
    _differenced("hyp1f1", 0),
    _differenced("hyp1f1", 1),
    lambda r, a, b, x: a / b * scipy.special.hyp1f1(a + 1, b + 1, x),
)
_special(
    "hyp2f1",
    *(_differenced("hyp2f1", position) for position in range(3)),
    lambda r, a, b, c, x: a * b / c * scipy.special.hyp2f1(a + 1, b + 1, c + 1, x),
)
_special(
    "log_wright_bessel",
    *(_differenced("log_wright_bessel", position) for position in (0, 1)),
    lambda r, a, b, x: np.exp(scipy.special.log_wright_bessel(a, a + b, x) - r),
)
_special("voigt_profile", *map(_voigt, range(3)))

# Conditions and conversions
for _name in ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"):
    _define(_name, None, None, gives="bool", growth="bounded")
for _name in ("logical_and", "logical_or", "logical_xor"):
    _define(_name, None, None, takes=("bool", "bool"), gives="bool", growth="bounded")
_define("logical_not", None, takes=("bool",), gives="bool", growth="bounded")
_define(
    "where",
    None,
    lambda r, condition, a, b: condition,
    lambda r, condition, a, b: ~condition,
    takes=("bool", "float", "float"),
    growth="tame",
)
_define("float", None, growth="bounded", own=lambda x: np.asarray(x, np.float64))
EXACT = {name: f"whole {name}" for name in ("add", "subtract", "remainder", "floor_divide")}
"""Operations on 64-bit integers, by the ufunc that each stands for. Divisors must be positive."""
for _ufunc, _name in EXACT.items():
    _define(_name, None, None, gives="index", growth="bounded", own=getattr(np, _ufunc))
# A position along an axis. Both are clamped, so that nothing reaches outside an array; an `index`
# comes from the user, for whom being out of range is an error to report.
for _name in ("index", "clamp"):
    _define(_name, None, None, gives="index", growth="bounded", own=_index)
