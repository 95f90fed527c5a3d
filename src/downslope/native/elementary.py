"""`exp`, `log`, `power` and the trigonometric functions as inline vector code, within 4 ulp.

Each reduces its argument to a small range, and sums a short series there.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

from numpy.polynomial import chebyshev

from downslope.native import avx512
from downslope.native.ir import BITS, Cell, Value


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


def where(condition: Value, chosen: Any, other: Any) -> Value:
    return condition.code.select(condition, chosen, other)


def fma(a: Value, b: Any, c: Any) -> Value:
    return a.code.intrinsic("fma", a, b, c)


def signed_like(size: Value, sign: Value) -> Value:
    return size.code.intrinsic("copysign", size, sign)


def clamp(x: Value, low: float, high: float) -> Value:
    """NaN passes through."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def polynomial(x: Value, coefficients: Sequence[Any]) -> Value:
    """Estrin's scheme, whose short chain of dependencies matters at a batch of one."""
    terms = list(coefficients)
    while len(terms) > 1:
        pairs = [x * high + low for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def exact_product(a: Value, b: Any) -> tuple[Value, Value]:
    product = a.rounded_product(b)
    return product, fma(a, b, -product)


def _exact_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    total = larger + smaller
    return total, (larger - total) + smaller


def by_lanes(
    symbol: str, args: Sequence[Value], extra: Sequence[Value] = (), only: Value | None = None
) -> Value:
    """Call a scalar function of doubles on each lane, or `only` on some."""
    code = args[0].code
    wide = [each.to("double") for each in code.matched(*args)]
    if wide[0].width == 1:
        return code.call(symbol, [*wide, *extra], "double").to(args[0].element)
    cells = [Cell(each) for each in wide]
    wanted = None if only is None else Cell(only.to("i8").widened(wide[0].width))
    with (
        code.loop(0, wide[0].width) as lane,
        nullcontext() if wanted is None else code.when(wanted.lane(lane).to("i1")),
    ):
        value = code.call(symbol, [*(cell.lane(lane) for cell in cells), *extra], "double")
        code.store(code.offset(cells[0].pointer, "double", lane), value)
    return cells[0].get().to(args[0].element)


def by_numpy(name: str, *args: Value) -> Value:
    """Call the inner loop of one of NumPy's ufuncs on all the lanes."""
    code = args[0].code
    wide = [each.to("double") for each in code.matched(*args)]
    cells = [Cell(each) for each in (*wide, wide[0])]  # The last takes the result.
    pointers, steps = (code.local(f"[{len(cells)} x {kind}]") for kind in ("ptr", "i64"))
    for position, cell in enumerate(cells):
        code.store(code.offset(pointers, "ptr", position), cell.pointer)
        code.store(code.offset(steps, "i64", position), code.typed(8, "i64"))
    count = Cell(code.typed(wide[0].width, "i64"))
    arguments = [pointers, count.pointer, steps, Value(code, "null", "ptr")]
    code.lines.append(code.declared(f"numpy.{name}", arguments, "void"))
    return cells[-1].get().to(args[0].element)


def if_any(rare: Value, usual: Value, mended: Callable[[], Value]) -> Value:
    """Keeps the instructions for unusual arguments out of the usual path."""
    result = Cell(usual)
    with usual.code.when(rare.any(), rare=True):
        result.set(mended())
    return result.get()


def _unless(rare: Value, usual: Value, symbol: str, *args: Value) -> Value:
    """Leave arguments that hardly occur to the C library."""
    return if_any(rare, usual, lambda: where(rare, by_lanes(symbol, args, only=rare), usual))


def in_double(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args: function(*(each.to("double") for each in args)).to(args[0].element)


def _shortened(taylor: Callable[[int], float], reach: float, terms: int) -> list[float]:
    """A series for arguments within `reach` of zero, with its later terms spread over the first."""
    scaled = [taylor(k) * reach**k for k in range(2 * terms + 8)]
    kept = chebyshev.cheb2poly(chebyshev.poly2cheb(scaled)[:terms])
    return [float(each) / reach**k for k, each in enumerate(kept)]


def shortened_even(taylor: Callable[[int], float], reach: float, terms: int) -> list[float]:
    """The same for a series in the argument's square."""
    return _shortened(lambda k: 0 if k % 2 else taylor(k // 2), reach, 2 * terms - 1)[::2]


@cache
def _exp_series(terms: int, table_size: int = 1) -> list[float]:
    """For (exp(r) - 1 - r) / r²."""
    return _shortened(lambda k: 1 / math.factorial(k + 2), _LN2[0] / 2 / table_size, terms)


@cache
def _log_series(terms: int) -> list[float]:
    """For 2 (artanh(s) - s) / s³, in s²."""
    return shortened_even(lambda k: 2 / (2 * k + 3), 3 - math.sqrt(8), terms)


@cache
def _wave_series(first: int, terms: int) -> list[float]:
    """For (cos(r) - 1) / r² if the `first` power is 2, and (sin(r) - r) / r³ if it is 3; in r²."""
    return shortened_even(
        lambda k: (-1) ** (k + 1) / math.factorial(2 * k + first), math.pi / 4, terms
    )


@cache
def _arctan_series() -> list[float]:
    """For (arctan(t) - t) / t³, in t²."""
    return shortened_even(lambda k: (-1) ** (k + 1) / (2 * k + 3), math.tan(math.pi / 8), 11)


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
    return _unless(abs(x) > 700, signed_like((grown + grown / (grown + 1)) * 0.5, x), "sinh", x)


def cosh(x: Value) -> Value:
    grown = exp(abs(x))
    return _unless(abs(x) > 700, grown * 0.5 + 0.5 / grown, "cosh", x)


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
    """Positive, finite and not subnormal."""
    return (x >= 2.0 ** (1 - _FORMATS[x.element].bias)) & (x < math.inf)


def log_edges(x: Value, usual: Value, symbol: str) -> Value:
    """Zeros and negative numbers are common where a `where` discards the result."""

    def mended() -> Value:
        edge = where(x.equals(0), -math.inf, where(x < 0, math.nan, x))
        is_subnormal = (x > 0) & (x < 1) & ~_is_ordinary(x)
        return _unless(is_subnormal, where(_is_ordinary(x), usual, edge), symbol, x)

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
    high, low = _exact_sum(n * ln2[0], s * 2)
    return _exact_sum(high, rest + (s_low * (square * 2 + 2) + (n * ln2[1] + low)))


def scaled_log(x: Value, factor: tuple[float, float], symbol: str) -> Value:
    """Exact at powers of the base, which `floor(log10(x))` relies on."""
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
        return _unless(~is_right, where(vanishes, 0, where(x < 0, signed, size)), "pow", x, y)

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
    series = polynomial(t * t, _arctan_series())
    turns = where(steep, 1, middle.to("double") * 0.5)
    return signed_like(turns * _HALF_PI[0] + (t + (t * t * t * series + turns * _HALF_PI[1])), x)
