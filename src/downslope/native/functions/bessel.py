"""The Bessel functions `j0` and `j1` as inline vector code.

As with SciPy's, the error is a few ulp of the waves' height, and so relatively larger at a zero.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.polynomial import chebyshev
lazy import scipy.fft
lazy import scipy.special

from downslope.native.functions.arithmetic import polynomial
from downslope.native.functions.elementary import cos, sin
from downslope.native.ir import Value, where

_NEAR = 2.5  # Up to here a power series serves, and beyond it a modulated wave.
_NEAR_TERMS, _FAR_TERMS = 11, 24
_NODES = 256  # Enough to average out the rounding errors of the values that are fitted.


def j0(x: Value) -> Value:
    return where(abs(x) <= _NEAR, _near(0, x), _far(0, abs(x)))


def j1(x: Value) -> Value:
    far = _far(1, abs(x))
    return where(abs(x) <= _NEAR, _near(1, x) * (x * 0.5), where(x < 0, -far, far))


def _near(order: int, x: Value) -> Value:
    """Return J(x) / (x/2)**order."""
    square = x * x
    return square * polynomial(square * (2 / _NEAR**2) - 1, _near_series(order)) + 1


def _far(order: int, x: Value) -> Value:
    inverse = 1 / x
    real, imaginary = (polynomial(inverse * (2 * _NEAR) - 1, each) for each in _far_series(order))
    return (real * cos(x) - imaginary * sin(x)) * x.code.intrinsic("sqrt", inverse)


@cache
def _near_series(order: int) -> list[float]:
    """Return the Taylor series of (`_near` - 1) / x² about the middle of the range of x²."""
    middle = Fraction(_NEAR) ** 2 / 2
    about_zero = [
        Fraction(-1, 4) ** k / (math.factorial(k) * math.factorial(k + order)) for k in range(1, 30)
    ]
    return [
        float(sum(each * middle**k * math.comb(k, power) for k, each in enumerate(about_zero)))
        for power in range(_NEAR_TERMS)
    ]


@cache
def _far_series(order: int) -> tuple[list[float], list[float]]:
    """Return series for the parts of the Hankel function's slowly changing factor."""

    def factor(share: float) -> complex:
        return complex(scipy.special.hankel1e(order, _NEAR / share)) * math.sqrt(_NEAR / share)

    real = _fitted(lambda share: factor(share).real, _FAR_TERMS)
    return real, _fitted(lambda share: factor(share).imag, _FAR_TERMS)


def _fitted(function: Callable[[float], float], terms: int) -> list[float]:
    """Return a polynomial in 2s - 1 that is close to a function of s from 0 to 1."""
    shares = np.cos((np.arange(_NODES) + 0.5) * (np.pi / 2 / _NODES)) ** 2
    series = scipy.fft.dct([function(share) for share in shares])[:terms] / _NODES
    series[0] /= 2
    return [float(each) for each in chebyshev.cheb2poly(series)]
