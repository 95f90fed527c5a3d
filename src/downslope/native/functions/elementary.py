"""`exp`, `log`, `power` and the trigonometric functions as inline vector code, within 4 ulp.

Each reduces its argument to a small range, and sums a short series there.
"""

import math
from functools import cache
from typing import NamedTuple

from downslope.native import avx512
from downslope.native.functions.arithmetic import (
    clamp,
    economised,
    economised_even,
    exact_product,
    exact_sum,
    fma,
    polynomial,
    signed_like,
)
from downslope.native.functions.libraries import by_library_where
from downslope.native.ir import BITS, Value, if_any, where


class _Format(NamedTuple):
    bits: str
    mantissa: int
    bias: int
    exp_terms: int
    exp_terms_after_table: int
    log_terms: int
    ln2: tuple[float, float]  # The first part is short, so its product with an exponent is exact.

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, and leaves that number in the low bits."""
        return 1.5 * 2**self.mantissa


_FORMATS = {
    "double": _Format(
        "i64", 52, 1023, 10, 5, 7, (6.93147180369123816490e-01, 1.90821492927058770002e-10)
    ),
    "float": _Format("i32", 23, 127, 5, 3, 3, (0.693359375, -2.12194440e-4)),
}
# Constants as sums of doubles, to more digits than one holds.
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)
LOG2_E = (1.4426950408889634, 2.0355273740931033e-17)
LOG10_E = (0.4342944819032518, 1.098319650216765e-17)
_LN2 = (0.6931471805599453, 2.3190468138462996e-17)


@cache
def _exp_series(terms: int, table_size: int = 1) -> list[float]:
    """For (exp(r) - 1 - r) / r²."""
    return economised(lambda k: 1 / math.factorial(k + 2), _LN2[0] / 2 / table_size, terms)


@cache
def _log_series(terms: int) -> list[float]:
    """For 2 (artanh(s) - s) / s³, in s²."""
    return economised_even(lambda k: 2 / (2 * k + 3), 3 - math.sqrt(8), terms)


@cache
def _wave_series(first: int, terms: int) -> list[float]:
    """For (cos(r) - 1) / r² if the `first` power is 2, and (sin(r) - r) / r³ if it is 3; in r²."""
    return economised_even(
        lambda k: (-1) ** (k + 1) / math.factorial(2 * k + first), math.pi / 4, terms
    )


@cache
def _arctan_series() -> list[float]:
    """For (arctan(t) - t) / t³, in t²."""
    return economised_even(lambda k: (-1) ** (k + 1) / (2 * k + 3), math.tan(math.pi / 8), 11)


def _split_exp(x: Value, tail: Value | None = None) -> tuple[Value, Value]:
    """A number whose low bits are n plus twice the bias, and q: exp(x + tail) = 2**n * (1 + q)."""
    form = _FORMATS[x.element]
    rounder = form.rounder + 2 * form.bias
    shifted = x * LOG2_E[0] + rounder
    n = shifted - rounder
    r = (x - n * form.ln2[0]) - n * form.ln2[1]
    r = r if tail is None else r + tail
    return shifted, r * r * polynomial(r, _exp_series(form.exp_terms)) + r


def _halves(shifted: Value) -> tuple[Value, Value]:
    """Two powers of two whose product is 2**n, so as to overflow and underflow gradually."""
    form = _FORMATS[shifted.element]
    both = shifted.cast("bitcast", form.bits)
    first = both >> 1
    return _from_exponent(first, shifted.element), _from_exponent(both - first, shifted.element)


def _from_exponent(biased: Value, element: str) -> Value:
    return (biased << _FORMATS[element].mantissa).cast("bitcast", element)


def _exp_by_table(x: Value, tail: Value | None) -> Value:
    """Compute 2**n * exp(r), where n is a multiple of 1/size. It takes half the instructions."""
    form, size = _FORMATS[x.element], 2 * avx512.lanes(x.element)
    shifted = x * LOG2_E[0] + form.rounder / size
    n = shifted - form.rounder / size
    r = (x - n * form.ln2[0]) - n * form.ln2[1]
    r = r if tail is None else r + tail
    # For a huge x, n alone decides. Without its exponent's top bit, r is then under 2 in size.
    r = (r.cast("bitcast", form.bits) & ~(1 << BITS[x.element] - 2)).cast("bitcast", x.element)
    q = r * r * polynomial(r, _exp_series(form.exp_terms_after_table, size)) + r
    powers = [2 ** (k / size) for k in range(size)]
    power = avx512.look_up(powers, shifted.cast("bitcast", form.bits), x.element)
    return avx512.scale(power * q + power, n)


def exp(x: Value, tail: Value | None = None) -> Value:
    if avx512.is_available():
        return _exp_by_table(x, tail)
    limit = 1.5 * _FORMATS[x.element].bias * _LN2[0]
    shifted, q = _split_exp(clamp(x, -limit, limit), tail)
    first, second = _halves(shifted)
    return (q * first + first) * second


def expm1(x: Value) -> Value:
    form = _FORMATS[x.element]
    shifted, q = _split_exp(clamp(x, -50, (form.bias + 1.25) * _LN2[0]))
    half = _from_exponent(shifted.cast("bitcast", form.bits) - (form.bias + 1), x.element)
    return where(abs(x) < 1e-30, x, (half * q + (half - 0.5)) * 2)


def exp2(x: Value) -> Value:
    x = clamp(x, -2000, 2000)
    high, low = exact_product(x, _LN2[0])
    return exp(high, low + x * _LN2[1])


def expit(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    grown = expm1(clamp(abs(x) * 2, 0, 40))
    return signed_like(grown / (grown + 2), x)


def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return by_library_where(
        abs(x) > 700, signed_like((grown + grown / (grown + 1)) * 0.5, x), "sinh", x
    )


def cosh(x: Value) -> Value:
    grown = exp(abs(x))
    return by_library_where(abs(x) > 700, grown * 0.5 + 0.5 / grown, "cosh", x)


def _split_log(x: Value) -> tuple[Value, Value]:
    """For an ordinary x, n and f with x = 2**n * (1 + f) and 1 + f within a factor √2 of 1."""
    form = _FORMATS[x.element]
    one, least, whole = (
        x.code.typed(each, x.element).cast("bitcast", form.bits)
        for each in (1, math.sqrt(0.5), 2.0**form.mantissa)
    )
    moved = x.cast("bitcast", form.bits) + (one - least)
    f = ((moved & (1 << form.mantissa) - 1) + least).cast("bitcast", x.element) - 1
    biased = ((moved >> form.mantissa) | whole).cast("bitcast", x.element)
    return biased - (2.0**form.mantissa + form.bias), f


def _is_ordinary(x: Value) -> Value:
    """Test for numbers that are positive, finite and not subnormal."""
    return (x >= 2.0 ** (1 - _FORMATS[x.element].bias)) & (x < math.inf)


def log_edges(x: Value, usual: Value, symbol: str) -> Value:
    """Correct a logarithm for unusual x. Only subnormal ones are left to the C library."""

    def mended() -> Value:
        edge = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
        is_subnormal = (x > 0) & (x < 1) & ~_is_ordinary(x)
        return by_library_where(is_subnormal, where(_is_ordinary(x), usual, edge), symbol, x)

    return if_any(~_is_ordinary(x), usual, mended)


def _ordinary_log(x: Value) -> Value:
    form = _FORMATS[x.element]
    n, f = _split_log(x)
    s = f / (f + 2)  # log(1 + f) = 2 artanh(s)
    rest = s * s * polynomial(s * s, _log_series(form.log_terms))
    return n * form.ln2[0] + (f - (s * (f - rest) - n * form.ln2[1]))


def log(x: Value) -> Value:
    return log_edges(x, _ordinary_log(x), "log")


def _ordinary_log1p(x: Value) -> Value:
    near = x + 1
    return _ordinary_log(near) + (x - (near - 1)) / near


def log1p(x: Value) -> Value:
    return log_edges(x + 1, _ordinary_log1p(x), "log")


def logaddexp(a: Value, b: Value) -> Value:
    return where(a > b, a, b) + where(a.equals(b), _LN2[0], _ordinary_log1p(exp(-abs(a - b))))


def long_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two doubles. Only a hundredth of log(1 + f) is subject to rounding."""
    n, f = _split_log(x)
    inverse = 1 / (f + 2)
    s = f.rounded_product(inverse)
    s_low = fma(-s, f, fma(s, -2, f)) * inverse
    square = s * s
    rest = s * square * polynomial(square, _log_series(8))
    ln2 = _FORMATS["double"].ln2
    high, low = exact_sum(n * ln2[0], s * 2)
    return exact_sum(high, rest + (s_low * (square * 2 + 2) + (n * ln2[1] + low)))


def scaled_log(x: Value, factor: tuple[float, float], symbol: str) -> Value:
    """Return log(x) times a factor: exact at powers of the base, as `floor(log10(x))` needs."""
    high, low = long_log(x)
    return log_edges(x, fma(high, factor[0], high * factor[1] + low * factor[0]), symbol)


def power(x: Value, y: Value) -> Value:
    return power_from_log(x, y, *long_log(abs(x)))


def power_from_log(x: Value, y: Value, high: Value, low: Value) -> Value:
    exponent, tail = exact_product(high, y)
    size = exp(exponent, tail + low * y)
    # y multiplies the logarithm's error. Within either limit, that stays under an ulp or so.
    is_moderate = (abs(y) < 100) | (abs(exponent) < 35)

    def mended() -> Value:
        whole, even = (each.code.intrinsic("trunc", each).equals(each) for each in (y, y * 0.5))
        signed = where(whole, where(even, size, signed_like(size, x)), math.nan)
        vanishes = x.equals(0) & (y > 0)
        is_right = (_is_ordinary(abs(x)) & is_moderate) | vanishes
        return by_library_where(
            ~is_right, where(vanishes, 0, where(x < 0, signed, size)), "pow", x, y
        )

    return if_any(~(_is_ordinary(x) & is_moderate), size, mended)


def _quadrant(x: Value) -> tuple[Value, Value, Value]:
    """n, and the sine and cosine of x - nπ/2."""
    rounder = _FORMATS["double"].rounder
    shifted = x * (2 / math.pi) + rounder
    r = x
    for part in _HALF_PI:
        r = fma(shifted - rounder, -part, r)
    z = r * r
    odd, even = polynomial(z, _wave_series(3, 6)), polynomial(z, _wave_series(2, 7))
    return shifted.cast("bitcast", "i64"), r * z * odd + r, z * even + 1


_LARGEST_ANGLE = 2.0**40  # Three parts of π/2 reduce no larger angle exactly.


def _wave(x: Value, quarter_turns: int, symbol: str) -> Value:
    n, sine, cosine = _quadrant(x)
    size = where(((n + quarter_turns) & 1).differs(0), cosine, sine)
    sign = ((n + quarter_turns) >> 1) << 63
    usual = (size.cast("bitcast", "i64") ^ sign).cast("bitcast", "double")
    return by_library_where(abs(x) > _LARGEST_ANGLE, usual, symbol, x)


def sin(x: Value) -> Value:
    return _wave(x, 0, "sin")


def cos(x: Value) -> Value:
    return _wave(x, 1, "cos")


def tan(x: Value) -> Value:
    n, sine, cosine = _quadrant(x)
    odd = (n & 1).differs(0)
    usual = where(odd, -cosine, sine) / where(odd, sine, cosine)
    return by_library_where(abs(x) > _LARGEST_ANGLE, usual, "tan", x)


def arctan(x: Value) -> Value:
    size = abs(x)
    steep, middle = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    t = where(steep, -1, where(middle, size - 1, size)) / where(
        steep, size, where(middle, size + 1, 1)
    )
    series = polynomial(t * t, _arctan_series())
    turns = where(steep, 1, middle.to("double") * 0.5)
    return signed_like(turns * _HALF_PI[0] + (t + (t * t * t * series + turns * _HALF_PI[1])), x)
