"""The error function and its kin as inline vector code, within 4 ulp."""

import math
from functools import cache

from downslope.native.functions.arithmetic import (
    clamp,
    economised_even,
    exact_product,
    fma,
    polynomial,
    signed_like,
)
from downslope.native.functions.elementary import exp
from downslope.native.ir import Value, where

_FARTHEST = 30  # erfc is zero from here on.
# (1 + 2x) exp(x²) erfc(x) - 1 in powers of (x - 4) / (x + 4), after Shepherd and Laframboise
# (1981). From `mpmath.chebyfit`, for x from 0 to `_FARTHEST`.
_TAIL = (
    0.2329951186255525, -0.139621116840563, 0.015379652102619512, 0.06809705425474666,
    -0.10103906603627971, 0.09373283499652771, -0.06633036581319794, 0.03716751556571174,
    -0.01619773403952656, 0.00503196973767563, -0.000757773473253444, -0.00019925546993862576,
    0.00015062277973082035, -2.4403079119243878e-05, -1.122611190011319e-05,
    5.7172007073389786e-06, 3.0324186618894764e-07, -8.335707797974609e-07,
    6.139001016255127e-08, 1.1363818318583681e-07, -7.591060963704628e-09,
    -1.294881161729725e-08, -1.5902204583903627e-09,
)  # fmt: skip


@cache
def _erf_series() -> list[float]:
    """For erf(x) / x - 1 up to x = 1, in x²."""
    slope = 2 / math.sqrt(math.pi)
    return economised_even(
        lambda k: slope * (-1) ** k / (math.factorial(k) * (2 * k + 1)) - (k == 0), 1, 12
    )


def _erfc(x: Value, share: float) -> Value:
    """erfc(√share · x). The root's rounding stays out of the exponent, which would magnify it."""
    reach = _FARTHEST / math.sqrt(share)
    size = clamp(abs(x), 0, reach)
    square, square_low = exact_product(size, size * -share)
    size = size * math.sqrt(share)
    # Each division is followed by a correction, since its operands were rounded.
    inverse = 1 / (size + 4)
    t = (size - 4).rounded_product(inverse)
    t += fma(-size, t, fma(t + 1, -4, size)) * inverse
    excess, inverse = polynomial(t, _TAIL), 1 / (size * 2 + 1)
    scaled = fma(excess, inverse, inverse)
    scaled += (fma(scaled, size * -2, 1) - scaled + excess) * inverse
    tail = scaled * exp(square, square_low)
    return where(x < 0, 2 - tail, tail)


def erfc(x: Value) -> Value:
    return _erfc(x, 1)


def ndtr(x: Value) -> Value:
    return _erfc(-x, 0.5) * 0.5


def erf(x: Value) -> Value:
    near = x * polynomial(x * x, _erf_series()) + x
    return where(abs(x) < 1, near, signed_like(1 - erfc(abs(x)), x))
