"""Functions of `scipy.special` that are no single operation, each in terms of simpler ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy import scipy

from downslope.graph.errors import UntraceableError
from downslope.graph.rebinding import replaces
from downslope.graph.special import trigamma
from downslope.graph.stand_ins import RULES
from downslope.graph.tracer import Traced, lift


def _largest_finite(a: Traced, axis: Any) -> Any:
    """Return a shift that keeps the exponentials in range."""
    largest = a.max(axis, keepdims=True)
    return np.where(np.isfinite(largest), largest, 0)


@replaces("scipy.special.logsumexp")
def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    a = lift(a) if b is None else lift(np.where(lift(b) == 0, -np.inf, lift(a)))
    shift = _largest_finite(a, axis)
    terms = np.exp(a - shift) if b is None else lift(b) * np.exp(a - shift)
    return np.log(terms.sum(axis, keepdims=keepdims)) + shift.sum(axis, keepdims=keepdims)


@replaces("scipy.special.softmax")
def _softmax(x: Any, axis: Any = None) -> Any:
    terms = np.exp(lift(x) - lift(x).max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


@replaces("scipy.special.log_softmax")
def _log_softmax(x: Any, axis: Any = None) -> Any:
    shifted = lift(x) - _largest_finite(lift(x), axis)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@replaces("scipy.special.softplus")
def _softplus(x: Any) -> Any:
    return np.logaddexp(0, x)


@replaces("scipy.special.factorial")
def _factorial(n: Any) -> Any:
    return np.where(n < 0, 0, scipy.special.gamma(n + 1))


@replaces("scipy.special.comb")
def _comb(N: Any, k: Any) -> Any:
    return np.where((k <= N) & (N >= 0) & (k >= 0), scipy.special.binom(N, k), 0)


@replaces("scipy.special.polygamma")
def _polygamma(n: object, x: Any) -> Any:
    if not isinstance(n, int) or n not in (0, 1):
        raise UntraceableError("polygamma of this order is not supported")
    return trigamma(x) if n else scipy.special.psi(x)


@replaces("scipy.special.spherical_jn")
def _spherical_jn(n: object, z: Any) -> Any:
    if not isinstance(n, int) or n < 0:
        raise UntraceableError("spherical_jn of this order is not supported")
    value = np.sqrt(np.pi / 2 / abs(z)) * scipy.special.jv(n + 0.5, abs(z))
    at_zero = z / 3 if n == 1 else float(n == 0)
    return np.where(z == 0, at_zero, np.sign(z) * value if n % 2 else value)


def _of_whole_order(name: str) -> Callable[..., Any]:
    return lambda n, x: getattr(scipy.special, name)(np.trunc(n), x)


def _rel_entr(x: Any, y: Any) -> Any:
    inside = np.where((x == 0) & (y >= 0), 0, x * np.log(x / y))
    return np.where((x < 0) | (y < 0), np.inf, inside)


# Ufuncs go by name, since naming SciPy's would import it.
_RULES: dict[object, Callable[..., Any]] = {
    "kn": _of_whole_order("kv"),
    "yn": _of_whole_order("yv"),
    "jve": lambda v, x: scipy.special.jv(v, x),
    "yve": lambda v, x: scipy.special.yv(v, x),
    "exp10": lambda x: 10.0**x,
    "chdtr": lambda v, x: scipy.special.gammainc(v / 2, x / 2),
    "chdtrc": lambda v, x: scipy.special.gammaincc(v / 2, x / 2),
    "entr": lambda x: np.where(x < 0, -np.inf, -scipy.special.xlogy(x, x)),
    "rel_entr": _rel_entr,
}
RULES.update(_RULES)
