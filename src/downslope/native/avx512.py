"""Instructions of AVX-512 that portable LLVM text cannot ask for."""

from collections.abc import Callable, Sequence

from downslope.native import jit
from downslope.native.ir import BITS, Value, joined

_REGISTER_BITS = 512
_SUFFIXES = {"double": "pd", "float": "ps"}
_USUAL_ROUNDING = 4


def lanes(element: str) -> int:
    return _REGISTER_BITS // BITS[element]


def is_available() -> bool:
    return jit.has_feature("avx512dq")


def look_up(table: Sequence[float], index: Value, element: str) -> Value:
    """Return `table[index % len(table)]`, for a table that fills two registers."""
    code, width = index.code, lanes(element)
    low, high = (code.vector(table[at : at + width], element) for at in (0, width))
    name = f"llvm.x86.avx512.vpermi2var.{_SUFFIXES[element]}.512"
    return _by_registers(lambda part: code.call(name, [low, part, high], element, width), index)


def scale(x: Value, exponent: Value) -> Value:
    """Return `x * 2**floor(exponent)`, which overflows and underflows gradually."""
    code, width = x.code, lanes(x.element)
    name = f"llvm.x86.avx512.mask.scalef.{_SUFFIXES[x.element]}.512"
    flags = [code.typed(-1, f"i{width}"), code.typed(_USUAL_ROUNDING, "i32")]
    return _by_registers(
        lambda a, b: code.call(name, [a, b, a, *flags], x.element, width), x, exponent
    )


def _by_registers(instruction: Callable[..., Value], *args: Value) -> Value:
    """Apply an instruction for whole registers to values of any width."""
    given, width = args[0].width, lanes(args[0].element)
    if given < width:
        return instruction(*(each.padded(width) for each in args)).lanes(range(given))
    parts = (range(first, first + width) for first in range(0, given, width))
    return joined([instruction(*(each.lanes(part) for each in args)) for part in parts])
