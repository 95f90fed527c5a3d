"""`exp`, `log`, `power` and the trigonometric functions as inline vector code, within 4 ulp.

Each reduces its argument to a small range, and sums a Taylor series there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from numpy.polynomial import chebyshev

from downslope.native.ir import BITS, Cell, Value
from downslope.native.jit import vector_registers


class _Format(NamedTuple):
    bits: str
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int
    ln2: tuple[float, float]  # The first part is short, so its product with an exponent is exact.

    @property
    def rounder(self) -> float:
        """Adding this rounds to a whole number, and leaves that number in the low bits."""
        return 1.5 * 2**self.mantissa


_FORMATS = {
    "double": _Format(
        "i64", 52, 1023, 10, 10, (6.93147180369123816490e-01, 1.90821492927058770002e-10)
    ),
    "float": _Format("i32", 23, 127, 5, 4, (0.693359375, -2.12194440e-4)),
}
# Constants as sums of doubles, to more digits than one holds.
_HALF_PI = (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33)
_TWO_THIRDS = (0.6666666666666666, 3.700743415417188e-17)
LOG2_E = (1.4426950408889634, 2.0355273740931033e-17)
LOG10_E = (0.4342944819032518, 1.098319650216765e-17)
_LN2 = (0.6931471805599453, 2.3190468138462996e-17)


def where(condition: Value, chosen: Any, other: Any) -> Value:
    return condition.code.select(condition, chosen, other)


def _fma(a: Value, b: Any, c: Any) -> Value:
    return a.code.intrinsic("fma", a, b, c)


def _signed_like(size: Value, sign: Value) -> Value:
    return size.code.intrinsic("copysign", size, sign)


def _clamp(x: Value, low: float, high: float) -> Value:
    """NaN passes through."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def _polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """Estrin's scheme, whose short chain of dependencies matters at a batch of one."""
    terms = list(coefficients)
    while len(terms) > 1:
        pairs = [x * high + low for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _exact_product(a: Value, b: Any) -> tuple[Value, Value]:
    product = a.rounded_product(b)
    return product, _fma(a, b, -product)


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, (larger - total) + smaller


def by_lanes(symbol: str, args: Sequence[Value], extra: Sequence[Value] = ()) -> Value:
    """Call a scalar function of doubles on each lane."""
    code = args[0].code
    wide = [each.to("double") for each in code.matched(*args)]
    if wide[0].width == 1:
        return code.call(symbol, [*wide, *extra], "double").to(args[0].element)
    result = Cell(wide[0])
    with code.loop(0, wide[0].width) as lane:
        value = code.call(symbol, [*(each.lane(lane) for each in wide), *extra], "double")
        result.set(result.get().with_lane(lane, value))
    return result.get().to(args[0].element)


def _unless(rare: Value, usual: Value, symbol: str, *args: Value) -> Value:
    """Leave arguments that hardly occur to the C library."""
    result = Cell(usual)
    with usual.code.when(rare.any(), rare=True):
        result.set(where(rare, by_lanes(symbol, args), usual))
    return result.get()


def in_double(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: function(*(each.to("double") for each in args)).to(args[0].element)


@cache
def _exp_series(terms: int) -> list[float]:
    """For (exp(r) - 1 - r) / r²: Taylor's series, with its last terms spread over the others."""
    reach = _LN2[0] / 2
    taylor = [reach**k / math.factorial(k + 2) for k in range(terms + 4)]
    kept = chebyshev.poly2cheb(taylor)[:terms]
    return [float(each) / reach**k for k, each in enumerate(chebyshev.cheb2poly(kept))]


def _split_exp(x: Value, tail: Value | None = None) -> tuple[Value, Value]:
    """n plus the format's rounder, and q, with exp(x + tail) = 2**n * (1 + q)."""
    form = _FORMATS[x.element]
    shifted = x * LOG2_E[0] + form.rounder
    n = shifted - form.rounder
    r = (x - n * form.ln2[0]) - n * form.ln2[1]
    r = r if tail is None else r + tail
    return shifted, r * r * _polynomial(r, _exp_series(form.exp_terms)) + r


def _exponent(shifted: Value) -> Value:
    form = _FORMATS[shifted.element]
    rounder = shifted.code.typed(form.rounder, shifted.element)
    return shifted.cast("bitcast", form.bits) - rounder.cast("bitcast", form.bits)


def _two_to(n: Value, element: str) -> Value:
    form = _FORMATS[element]
    return ((n + form.bias) << form.mantissa).cast("bitcast", element)


def exp(x: Value, tail: Value | None = None) -> Value:
    code, form = x.code, _FORMATS[x.element]
    limit = 1.5 * form.bias * _LN2[0]
    shifted, q = _split_exp(_clamp(x, -limit, limit), tail)
    if x.width * BITS[x.element] == 512 == 8 * vector_registers()[0]:  # One instruction, not nine.
        name = f"llvm.x86.avx512.mask.scalef.p{'d' if x.element == 'double' else 's'}.512"
        every_lane, usual_rounding = code.typed(-1, f"i{x.width}"), code.typed(4, "i32")
        args = [q + 1, shifted - form.rounder, q, every_lane, usual_rounding]
        return code.call(name, args, x.element, x.width)
    n = _exponent(shifted)
    first = _two_to(n >> 1, x.element)  # In two halves, to overflow and underflow gradually.
    return (q * first + first) * _two_to(n - (n >> 1), x.element)


def expm1(x: Value) -> Value:
    shifted, q = _split_exp(_clamp(x, -50, (_FORMATS[x.element].bias + 1.25) * _LN2[0]))
    half = _two_to(_exponent(shifted) - 1, x.element)
    return where(abs(x) < 1e-30, x, (half * q + (half - 0.5)) * 2)


def exp2(x: Value) -> Value:
    x = _clamp(x, -2000, 2000)
    high, low = _exact_product(x, _LN2[0])
    return exp(high, low + x * _LN2[1])


def expit(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def tanh(x: Value) -> Value:
    grown = expm1(_clamp(abs(x) * 2, 0, 40))
    return _signed_like(grown / (grown + 2), x)


def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return _unless(abs(x) > 700, _signed_like((grown + grown / (grown + 1)) * 0.5, x), "sinh", x)


def cosh(x: Value) -> Value:
    grown = exp(abs(x))
    return _unless(abs(x) > 700, grown * 0.5 + 0.5 / grown, "cosh", x)


def _split_log(x: Value) -> tuple[Value, Value]:
    """n and f with x = 2**n * (1 + f), where 1 + f is within a factor of √2 of 1."""
    form = _FORMATS[x.element]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = where(subnormal, x * 2.0**form.mantissa, x).cast("bitcast", form.bits)
    n = (bits - x.code.typed(math.sqrt(0.5), x.element).cast("bitcast", form.bits)) >> form.mantissa
    f = (bits - (n << form.mantissa)).cast("bitcast", x.element) - 1
    exponent = n.to("i32").to(x.element)
    return where(subnormal, exponent - form.mantissa, exponent), f


def _log_edges(x: Value, usual: Value) -> Value:
    edge = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
    return where((x > 0) & (x < math.inf), usual, edge)


def log(x: Value) -> Value:
    form = _FORMATS[x.element]
    n, f = _split_log(x)
    s = f / (f + 2)  # log(1 + f) = 2 artanh(s)
    rest = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    return _log_edges(x, n * form.ln2[0] + (f - (s * (f - rest) - n * form.ln2[1])))


def log1p(x: Value) -> Value:
    near = x + 1
    lost = (x - (near - 1)) / near
    return where((near > 0) & (near < math.inf), log(near) + lost, log(near))


def logaddexp(a: Value, b: Value) -> Value:
    return where(a > b, a, b) + where(a.equals(b), _LN2[0], log1p(exp(-abs(a - b))))


def _long_log(x: Value) -> tuple[Value, Value]:
    """log(x) as a sum of two doubles: `power` multiplies its error by up to 700."""
    n, f = _split_log(x)
    divisor, divisor_low = _exact_sum(x.code.typed(2, "double"), f)
    inverse = 1 / divisor
    s = f.rounded_product(inverse)
    s_low = (_fma(-s, divisor, f) - s * divisor_low) * inverse
    square, square_low = _exact_product(s, s)
    cube, cube_low = _exact_product(s, square)
    third, third_low = _exact_product(cube, _TWO_THIRDS[0])
    third_low += cube * _TWO_THIRDS[1] + (cube_low + s * square_low) * _TWO_THIRDS[0]
    rest = cube * square * _polynomial(square, [2 / (2 * k + 5) for k in range(11)])
    ln2 = _FORMATS["double"].ln2
    high, first_low = _exact_sum(n * ln2[0], s * 2)
    high, second_low = _exact_sum(high, third)
    low = first_low + second_low + third_low + s_low * 2 * (1 + square + square * square)
    return _exact_sum(high, low + n * ln2[1] + rest)


def scaled_log(x: Value, factor: tuple[float, float]) -> Value:
    """Exact at powers of the base, which `floor(log10(x))` relies on."""
    high, low = _long_log(x)
    return _log_edges(x, _fma(high, factor[0], high * factor[1] + low * factor[0]))


def power(x: Value, y: Value) -> Value:
    high, low = _long_log(abs(x))
    exponent, tail = _exact_product(high, y)
    size = exp(exponent, where(abs(exponent) < 1000, tail + low * y, 0))
    size = where(x.equals(0), where(y > 0, 0, where(y < 0, math.inf, size)), size)
    whole, even = (each.code.intrinsic("trunc", each).equals(each) for each in (y, y * 0.5))
    signed = where(whole & ~even, _signed_like(size, x), size)
    usual = where((x < 0) & ~whole, math.nan, signed)
    return _unless(~((abs(x) < math.inf) & (abs(y) < math.inf)), usual, "pow", x, y)


def _quadrant(x: Value) -> tuple[Value, Value, Value]:
    """n, and the sine and cosine of x - nπ/2."""
    rounder = _FORMATS["double"].rounder
    shifted = x * (2 / math.pi) + rounder
    r = x
    for part in _HALF_PI:
        r = _fma(shifted - rounder, -part, r)
    z = r * r
    odd, even = (
        _polynomial(z, [(-1) ** (k + 1) / math.factorial(2 * k + first) for k in range(8)])
        for first in (3, 2)
    )
    return shifted.cast("bitcast", "i64"), r * z * odd + r, z * even + 1


_LARGEST_ANGLE = 2.0**40  # Three parts of π/2 reduce no larger angle exactly.


def _wave(x: Value, quarter_turns: int, symbol: str) -> Value:
    n, sine, cosine = _quadrant(x)
    size = where(((n + quarter_turns) & 1).differs(0), cosine, sine)
    usual = where(((n + quarter_turns) & 2).differs(0), -size, size)
    return _unless(abs(x) > _LARGEST_ANGLE, usual, symbol, x)


def sin(x: Value) -> Value:
    return _wave(x, 0, "sin")


def cos(x: Value) -> Value:
    return _wave(x, 1, "cos")


def tan(x: Value) -> Value:
    n, sine, cosine = _quadrant(x)
    odd = (n & 1).differs(0)
    usual = where(odd, -cosine, sine) / where(odd, sine, cosine)
    return _unless(abs(x) > _LARGEST_ANGLE, usual, "tan", x)


def arctan(x: Value) -> Value:
    size = abs(x)
    steep, middle = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    t = where(steep, -1, where(middle, size - 1, size)) / where(
        steep, size, where(middle, size + 1, 1)
    )
    series = _polynomial(t * t, [(-1) ** (k + 1) / (2 * k + 3) for k in range(20)])
    turns = where(steep, 1, middle.to("double") * 0.5)
    return _signed_like(turns * _HALF_PI[0] + (t + (t * t * t * series + turns * _HALF_PI[1])), x)
