"""The parts that functions are built from: polynomials, and arithmetic without rounding errors."""

from collections.abc import Callable, Sequence
from typing import Any

from numpy.polynomial import chebyshev

from downslope.native.ir import Value, where


def fma(a: Value, b: Any, c: Any) -> Value:
    return a.code.intrinsic("fma", a, b, c)


def signed_like(size: Value, sign: Value) -> Value:
    return size.code.intrinsic("copysign", size, sign)


def clamp(x: Value, low: float, high: float) -> Value:
    """Limit `x` to a range. NaN passes through."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """Evaluate a polynomial by Estrin's scheme, whose chain of dependencies is short."""
    terms = list(coefficients)
    while len(terms) > 1:
        pairs = [x * high + low for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def exact_product(a: Value, b: Any) -> tuple[Value, Value]:
    """Return the rounded product and its rounding error."""
    product = a.rounded_product(b)
    return product, fma(a, b, -product)


def exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """Return the rounded sum and its rounding error."""
    total = larger + smaller
    return total, (larger - total) + smaller


def economised(taylor: Callable[[int], float], reach: float, terms: int) -> list[float]:
    """Return the Chebyshev economisation of a series, for arguments within `reach` of zero."""
    scaled = [taylor(k) * reach**k for k in range(2 * terms + 8)]
    kept = chebyshev.cheb2poly(chebyshev.poly2cheb(scaled)[:terms])
    return [float(each) / reach**k for k, each in enumerate(kept)]


def economised_even(taylor: Callable[[int], float], reach: float, terms: int) -> list[float]:
    """Return the same for a series in the argument's square."""
    return economised(lambda k: 0 if k % 2 else taylor(k // 2), reach, 2 * terms - 1)[::2]


def in_double(function: Callable[..., Value]) -> Callable[..., Value]:
    """Return a function that computes in float64, whatever the type of its arguments."""
    return lambda *args: function(*(each.to("double") for each in args)).to(args[0].element)
