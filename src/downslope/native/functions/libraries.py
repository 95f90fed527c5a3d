"""Calls to the scalar functions of the C library and SciPy, and to the loops of NumPy's ufuncs."""

from collections.abc import Sequence
from contextlib import nullcontext

from downslope.native.ir import Cell, Value, if_any, where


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


def by_library_where(rare: Value, usual: Value, symbol: str, *args: Value) -> Value:
    """Leave arguments that hardly occur to the C library."""
    return if_any(rare, usual, lambda: where(rare, by_lanes(symbol, args, only=rare), usual))
