"""Derivatives of special functions whose textbook formulas cancel, or that SciPy lacks for reals.

Each is NumPy code, and so is traced like any other derivative.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
lazy import scipy

_ROOT_PI = math.sqrt(math.pi)
BERNOULLI_NUMBERS = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B₂, B₄, …
_ODD_FACTORIALS = [float(math.prod(range(1, 2 * k + 2, 2))) for k in range(14)]  # 1, 3, 15, …


def _power_series(x: Any, coefficients: Any) -> Any:
    return np.polyval(list(coefficients)[::-1], x)


def exprel_derivative(result: Any, x: Any) -> Any:
    near_zero = _power_series(x, ((k + 1) / math.factorial(k + 2) for k in range(10)))
    return np.where(abs(x) < 0.1, near_zero, (np.exp(x) - result) / x)


def erfcx_derivative(result: Any, x: Any) -> Any:
    asymptotic = -_power_series(-0.5 / x**2, _ODD_FACTORIALS[:6]) / (_ROOT_PI * x**2)
    return np.where(x > 40, asymptotic, 2 * x * result - 2 / _ROOT_PI)


def dawsn_derivative(result: Any, x: Any) -> Any:
    asymptotic = -_power_series(0.5 / x**2, _ODD_FACTORIALS[:6]) / (2 * x**2)
    return np.where(abs(x) > 40, asymptotic, 1 - 2 * x * result)


def log_ndtr_derivative(result: Any, x: Any) -> Any:
    lower_tail = 2 / scipy.special.erfcx(-x / math.sqrt(2))
    return np.where(x < 0, lower_tail, np.exp(-0.5 * x**2 - result)) / math.sqrt(2 * math.pi)


def trigamma(x: Any) -> Any:
    """Return ψ′(x) by reflection, ten steps of the recurrence, and the asymptotic series."""
    positive = np.where(x < 0, 1 - x, x)
    inverse = 1 / (positive + 10)
    tail = inverse * (1 + inverse * (0.5 + inverse * _power_series(inverse**2, BERNOULLI_NUMBERS)))
    value = sum((1 / (positive + k) ** 2 for k in range(10)), tail)
    return np.where(x < 0, (np.pi / np.sin(np.pi * (x - np.rint(x)))) ** 2 - value, value)


class _Pair(NamedTuple):
    """A complex number by its parts, since graphs hold only real ones."""

    real: Any
    imag: Any

    def times(self, other: _Pair) -> _Pair:
        return _Pair(
            self.real * other.real - self.imag * other.imag,
            self.real * other.imag + self.imag * other.real,
        )

    def inverse(self) -> _Pair:
        scale = 1 / (self.real**2 + self.imag**2)
        return _Pair(self.real * scale, -self.imag * scale)

    def power_series(self, coefficients: list[float]) -> _Pair:
        """Evaluate a real polynomial here, by division by the quadratic with this root."""
        twice_real, norm = 2 * self.real, self.real**2 + self.imag**2
        high, low = coefficients[-1], coefficients[-2]
        for coefficient in coefficients[-3::-1]:
            high, low = low + twice_real * high, coefficient - norm * high
        return _Pair(self.real * high + low, self.imag * high)


@cache
def _weideman_series(terms: int = 40) -> tuple[float, list[float]]:
    """Return the scale and coefficients of Weideman's (1994) series for the Faddeeva function."""
    scale, k = math.sqrt(terms / math.sqrt(2)), np.arange(1 - 2 * terms, 2 * terms)
    angles = k * np.pi / (2 * terms)
    t = scale * np.tan(angles / 2)
    samples = np.exp(-(t**2)) * (scale**2 + t**2)
    return scale, [float(samples @ np.cos(n * angles)) / (4 * terms) for n in range(1, terms + 1)]


def faddeeva_imag(x: Any, y: Any) -> Any:
    """Return Im w(x + iy), for y ≥ 0."""
    scale, coefficients = _weideman_series()
    inverse = _Pair(scale + y, -x).inverse()
    series = _Pair(scale - y, x).times(inverse).power_series(coefficients)
    return 2 * series.times(inverse).times(inverse).imag + inverse.imag / _ROOT_PI


def voigt_derivatives(result: Any, x: Any, sigma: Any, gamma: Any) -> list[Any]:
    """Return the Voigt profile's derivatives in x, sigma and gamma.

    The profile is Re F(z) for z = x + i·gamma, where sigma²·F′ = i/π − z·F. Far from the centre,
    and so wherever sigma is zero, that cancels, and F's asymptotic series takes over.
    """
    z, variance, width = _Pair(x, gamma), sigma**2, abs(sigma) * math.sqrt(2)
    is_reflected = sigma * gamma < 0  # SciPy continues the profile to negative widths.
    pole = np.exp((gamma**2 - x**2) / (2 * variance)) * np.sin(x * gamma / variance)
    imag = faddeeva_imag(x / width, abs(gamma) / width)
    imag = (imag - np.where(is_reflected, 2 * np.sign(sigma) * pole, 0)) / (width * _ROOT_PI)
    product = z.times(_Pair(result, imag))
    first = _Pair(-product.real / variance, (1 / np.pi - product.imag) / variance)
    near = first.real, -(result + z.times(first).real) / sigma, -first.imag

    inverse = z.inverse()
    square = inverse.times(inverse)
    ratio = _Pair(variance * square.real, variance * square.imag)
    first = square.times(ratio.power_series(_ODD_FACTORIALS))
    weights = [(2 * k + 2) * each for k, each in enumerate(_ODD_FACTORIALS)]
    second = square.times(inverse).times(ratio.power_series(weights))
    far = first.imag, -sigma * second.imag, first.real

    is_far = (x**2 + gamma**2 >= 100 * variance) & ~is_reflected
    return [np.where(is_far, a / np.pi, b) for a, b in zip(far, near, strict=True)]
