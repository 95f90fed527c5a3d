"""The most used distributions of `scipy.stats`, as NumPy code that can be traced."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
lazy from scipy import special, stats

from downslope.graph.errors import UntraceableError
from downslope.graph.rebinding import replaces_instances
from downslope.graph.stand_ins import holds_traced
from downslope.graph.tracer import lift

type ClosedForm = Callable[..., Any]

_LOG_ROOT_TAU = math.log(2 * math.pi) / 2
_METHODS = ("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf")


def _all_positive(*shapes: Any) -> Any:
    valid: Any = True
    for shape in shapes:
        valid = valid & (shape > 0)
    return valid


def _always(*_: Any) -> bool:
    return True


@dataclass(frozen=True)
class _StandardForm:
    """A distribution without location and scale. Each formula takes x and then the shapes."""

    log_density: ClosedForm
    cdf: ClosedForm
    sf: ClosedForm
    low: float = -math.inf
    high: float | ClosedForm = math.inf
    is_open: bool = False  # The ends of the support are outside it.
    is_valid: ClosedForm = _all_positive
    logcdf: ClosedForm | None = None
    logsf: ClosedForm | None = None


def _by_hazard(
    log_density: ClosedForm, hazard: ClosedForm, low: float = 0, **traits: Any
) -> _StandardForm:
    """Return a family whose survival function is exp(-hazard)."""
    return _StandardForm(
        log_density,
        lambda *args: -np.expm1(-hazard(*args)),
        lambda *args: np.exp(-hazard(*args)),
        low,
        logsf=lambda *args: -hazard(*args),
        **traits,
    )


def _symmetric(
    log_density: ClosedForm, cdf: ClosedForm, logcdf: ClosedForm | None = None
) -> _StandardForm:
    return _StandardForm(
        log_density,
        cdf,
        lambda x, *shapes: cdf(-x, *shapes),
        logcdf=logcdf,
        logsf=logcdf and (lambda x, *shapes: logcdf(-x, *shapes)),
    )


def _normal(x: Any) -> Any:
    return -(x**2) / 2 - _LOG_ROOT_TAU


def _gamma(x: Any, a: Any) -> Any:
    return special.xlogy(a - 1, x) - x - special.gammaln(a)


def _student(x: Any, df: Any) -> Any:
    scale = np.log(special.poch(df / 2, 0.5)) - np.log(df * np.pi) / 2
    return scale - (df + 1) / 2 * np.log1p(x**2 / df)


def _exponnorm_term(x: Any, K: Any) -> Any:
    return (0.5 / K - x) / K + special.log_ndtr(x - 1 / K)


def _binomial(k: Any, n: Any, p: Any) -> Any:
    ways = -np.log1p(n) - special.betaln(n - k + 1, k + 1)
    return ways + special.xlogy(k, p) + special.xlog1py(n - k, -p)


def _negative_binomial(k: Any, n: Any, p: Any) -> Any:
    ways = -np.log(n + k) - special.betaln(n, k + 1)
    return ways + n * np.log(p) + special.xlog1py(k, -p)


def _is_probability(p: Any) -> Any:
    return (p >= 0) & (p <= 1)


_CONTINUOUS = {
    "norm": _symmetric(_normal, lambda x: special.ndtr(x), lambda x: special.log_ndtr(x)),
    "t": _symmetric(_student, lambda x, df: special.stdtr(df, x)),
    "cauchy": _symmetric(
        lambda x: -math.log(math.pi) - np.log1p(x**2), lambda x: np.arctan2(1, -x) / np.pi
    ),
    "laplace": _symmetric(
        lambda x: -abs(x) - math.log(2),
        lambda x: np.where(x > 0, 1 - np.exp(-x) / 2, np.exp(x) / 2),
    ),
    "logistic": _symmetric(
        lambda x: -np.logaddexp(0, x) - np.logaddexp(0, -x),
        lambda x: special.expit(x),
        lambda x: special.log_expit(x),
    ),
    "uniform": _StandardForm(lambda x: 0 * x, lambda x: x, lambda x: 1 - x, 0, 1),
    "expon": _by_hazard(lambda x: -x, lambda x: x),
    "weibull_min": _by_hazard(
        lambda x, c: np.log(c) + special.xlogy(c - 1, x) - x**c, lambda x, c: x**c
    ),
    "rayleigh": _by_hazard(lambda x: np.log(x) - x**2 / 2, lambda x: x**2 / 2, is_open=True),
    "pareto": _by_hazard(
        lambda x, b: np.log(b) - (b + 1) * np.log(x), lambda x, b: b * np.log(x), 1
    ),
    "lognorm": _StandardForm(
        lambda x, s: _normal(np.log(x) / s) - np.log(s * x),
        lambda x, s: special.ndtr(np.log(x) / s),
        lambda x, s: special.ndtr(-np.log(x) / s),
        0,
        is_open=True,
        logcdf=lambda x, s: special.log_ndtr(np.log(x) / s),
        logsf=lambda x, s: special.log_ndtr(-np.log(x) / s),
    ),
    "halfnorm": _StandardForm(
        lambda x: _normal(x) + math.log(2),
        lambda x: special.erf(x / math.sqrt(2)),
        lambda x: 2 * special.ndtr(-x),
        0,
    ),
    "gamma": _StandardForm(
        _gamma, lambda x, a: special.gammainc(a, x), lambda x, a: special.gammaincc(a, x), 0
    ),
    "chi2": _StandardForm(
        lambda x, df: _gamma(x / 2, df / 2) - math.log(2),
        lambda x, df: special.chdtr(df, x),
        lambda x, df: special.chdtrc(df, x),
        0,
    ),
    "invgamma": _StandardForm(
        lambda x, a: -(a + 1) * np.log(x) - special.gammaln(a) - 1 / x,
        lambda x, a: special.gammaincc(a, 1 / x),
        lambda x, a: special.gammainc(a, 1 / x),
        0,
        is_open=True,
    ),
    "maxwell": _StandardForm(
        lambda x: _normal(x) + math.log(2) + 2 * np.log(x),
        lambda x: special.gammainc(1.5, x**2 / 2),
        lambda x: special.gammaincc(1.5, x**2 / 2),
        0,
    ),
    "beta": _StandardForm(
        lambda x, a, b: special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b),
        lambda x, a, b: special.betainc(a, b, x),
        lambda x, a, b: special.betaincc(a, b, x),
        0,
        1,
    ),
    "f": _StandardForm(
        lambda x, m, n: (
            m / 2 * np.log(m / n)
            + special.xlogy(m / 2 - 1, x)
            - (m + n) / 2 * np.log1p(m * x / n)
            - special.betaln(m / 2, n / 2)
        ),
        lambda x, m, n: special.betainc(m / 2, n / 2, m * x / (m * x + n)),
        lambda x, m, n: special.betainc(n / 2, m / 2, n / (m * x + n)),
        0,
    ),
    "gumbel_r": _StandardForm(
        lambda x: -x - np.exp(-x),
        lambda x: np.exp(-np.exp(-x)),
        lambda x: -np.expm1(-np.exp(-x)),
        logcdf=lambda x: -np.exp(-x),
    ),
    "gumbel_l": _by_hazard(lambda x: x - np.exp(x), np.exp, -math.inf),
    "skewnorm": _StandardForm(
        lambda x, a: math.log(2) + _normal(x) + special.log_ndtr(a * x),
        lambda x, a: np.maximum(special.ndtr(x) - 2 * special.owens_t(x, a), 0),
        lambda x, a: np.maximum(special.ndtr(-x) + 2 * special.owens_t(x, a), 0),
        is_valid=_always,
    ),
    "exponnorm": _StandardForm(
        lambda x, K: _exponnorm_term(x, K) - np.log(K),
        lambda x, K: special.ndtr(x) - np.exp(_exponnorm_term(x, K)),
        lambda x, K: special.ndtr(-x) + np.exp(_exponnorm_term(x, K)),
    ),
}
_DISCRETE = {
    "poisson": _StandardForm(
        lambda k, mu: special.xlogy(k, mu) - special.gammaln(k + 1) - mu,
        lambda k, mu: special.gammaincc(k + 1, mu),
        lambda k, mu: special.gammainc(k + 1, mu),
        0,
        is_valid=lambda mu: mu >= 0,
    ),
    "binom": _StandardForm(
        _binomial,
        lambda k, n, p: special.betaincc(k + 1, n - k, p),
        lambda k, n, p: special.betainc(k + 1, n - k, p),
        0,
        lambda n, p: n,
        is_valid=lambda n, p: (n >= 0) & (n == np.floor(n)) & _is_probability(p),
    ),
    "bernoulli": _StandardForm(
        lambda k, p: special.xlogy(k, p) + special.xlog1py(1 - k, -p),
        lambda k, p: 1 - p + 0 * k,
        lambda k, p: p + 0 * k,
        0,
        1,
        is_valid=_is_probability,
    ),
    "nbinom": _StandardForm(
        _negative_binomial,
        lambda k, n, p: special.betainc(n, k + 1, p),
        lambda k, n, p: special.betaincc(n, k + 1, p),
        0,
        is_valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    ),
    "geom": _by_hazard(
        lambda k, p: special.xlog1py(k - 1, -p) + np.log(p),
        lambda k, p: -k * np.log1p(-p),
        1,
        is_valid=lambda p: (p > 0) & (p <= 1),
    ),
}


def _unless(condition: Any, exception: float, value: Any) -> Any:
    """Return `where(condition, exception, value)`, or the value if the condition is False."""
    return value if condition is False else np.where(condition, exception, value)


def _nan_unless(is_valid: Any, value: Any) -> Any:
    if not holds_traced([is_valid]) and np.ndim(is_valid) == 0:
        return value if is_valid else np.nan
    return np.where(is_valid, value, np.nan)


def _density(
    family: _StandardForm, is_log: bool, x: Any, shapes: list[Any], scale: Any, is_gap: Any
) -> Any:
    high = family.high(*shapes) if callable(family.high) else family.high
    outside = is_gap
    if family.low != -math.inf:
        outside = outside | (x <= family.low if family.is_open else x < family.low)
    if high is not math.inf:
        outside = outside | (x > high)
    value = family.log_density(x, *shapes)
    if is_log:
        return _unless(outside, -np.inf, value - np.log(scale))
    return _unless(outside, 0, np.exp(value) / scale)


def _tail(family: _StandardForm, method: str, x: Any, shapes: list[Any], is_discrete: bool) -> Any:
    high = family.high(*shapes) if callable(family.high) else family.high
    is_below = family.low != -math.inf and (x < family.low if is_discrete else x <= family.low)
    is_above = high is not math.inf and x >= high
    own = getattr(family, method)
    value = (own or getattr(family, method.removeprefix("log")))(
        np.floor(x) if is_discrete else x, *shapes
    )
    none, everything = (-np.inf, 0) if method.startswith("log") else (0, 1)
    below, above = (none, everything) if method.endswith("cdf") else (everything, none)
    return _unless(is_below, below, _unless(is_above, above, value if own else np.log(value)))


def _evaluate(distribution: Any, method: str, x: Any, /, *args: Any, **keywords: Any) -> Any:
    if not holds_traced([x, *args, *keywords.values()]):
        return getattr(distribution, method)(x, *args, **keywords)
    is_discrete = distribution.name in _DISCRETE
    family = (_DISCRETE if is_discrete else _CONTINUOUS)[distribution.name]
    given = _signature(distribution, is_discrete).bind(*args, **keywords)
    given.apply_defaults()
    x, *shapes = (lift(v) if isinstance(v, list | tuple) else v for v in (x, *given.args))
    scale = 1.0 if is_discrete else shapes.pop()
    location = shapes.pop()
    x = (x - location) / _nan_unless((scale > 0) & family.is_valid(*shapes), scale)
    if method.endswith(("cdf", "sf")):
        return _tail(family, method, x, shapes, is_discrete)
    is_gap = is_discrete and np.floor(x) < x
    return _density(family, method.startswith("log"), x, shapes, scale, is_gap)


def _signature(distribution: Any, is_discrete: bool) -> inspect.Signature:
    named = partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    shapes = [named(name) for name in (distribution.shapes or "").replace(",", " ").split()]
    scale = [] if is_discrete else [named("scale", default=1.0)]
    return inspect.Signature([*shapes, named("loc", default=0.0), *scale])


class _Distribution:
    """Stands for one of SciPy's distributions."""

    def __init__(self, distribution: Any) -> None:
        self._distribution = distribution

    def __call__(self, *args: Any, **keywords: Any) -> _Frozen:
        return _Frozen(self._distribution, args, keywords)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._distribution, name)
        return partial(_evaluate, self._distribution, name) if name in _METHODS else member


@dataclass(frozen=True, eq=False)
class _Frozen:
    """Stands for a distribution that has been given its arguments."""

    dist: Any
    args: tuple[Any, ...]
    kwds: dict[str, Any]

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS and hasattr(self.dist, name):
            return lambda x: _evaluate(self.dist, name, x, *self.args, **self.kwds)
        if holds_traced([*self.args, *self.kwds.values()]):
            raise UntraceableError(f"{self.dist.name}.{name} is not supported")
        return getattr(self.dist(*self.args, **self.kwds), name)


def _is_known(distribution: Any) -> bool:
    """Return whether it is in the tables, and is neither a subclass nor given another support."""
    name = distribution.name
    if name not in _CONTINUOUS and name not in _DISCRETE:
        return False
    own = getattr(stats, name)
    return type(distribution) is type(own) and (distribution.a, distribution.b) == (own.a, own.b)


@replaces_instances("scipy", "rv_continuous", "rv_discrete")
def _unfrozen(distribution: Any) -> Any:
    return _Distribution(distribution) if _is_known(distribution) else distribution


@replaces_instances("scipy", "rv_frozen")
def _frozen(frozen: Any) -> Any:
    return _Frozen(frozen.dist, frozen.args, frozen.kwds) if _is_known(frozen.dist) else frozen
