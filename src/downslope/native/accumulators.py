"""The running results of a reduction: a value and, for argmin and argmax, its position."""

import itertools
import math
from collections.abc import Sequence

from downslope.native.ir import Cell, Code, Value, where


def new_accumulator(code: Code, how: str, element: str, width: int) -> list[Cell]:
    identity = {"min": math.inf, "max": -math.inf}.get(how.removeprefix("arg"), 0)
    firsts = [code.typed(identity, element)]
    if how.startswith("arg"):
        firsts.append(code.typed(0, "i32"))
    return [Cell(each.widened(width)) for each in firsts]


def across_lanes(how: str, result: list[Value]) -> list[Value]:
    while result[0].width > 1:
        half = result[0].width // 2
        low, high = ([x.lanes(range(at, at + half)) for x in result] for at in (0, half))
        result = combined(how, low, high, break_ties=True)
    return result


def across_copies(how: str, copies: Sequence[list[Cell]]) -> list[Value]:
    """Combine the accumulators that unrolling has made of one."""
    result, *others = ([cell.get() for cell in cells] for cells in copies)
    for other in others:
        result = combined(how, result, other)
    return result


def combined(how: str, old: list[Value], new: list[Value], break_ties: bool = False) -> list[Value]:
    if how == "sum":
        return [old[0] + new[0]]
    # As in NumPy, a NaN wins, and so does the first of equals.
    wins = ~(new[0] >= old[0] if how.endswith("min") else new[0] <= old[0]) & ~old[0].is_nan()
    if break_ties and len(old) > 1:
        tied = new[0].equals(old[0]) | (new[0].is_nan() & old[0].is_nan())
        wins |= tied & (new[1] < old[1])
    return [where(wins, a, b) for a, b in zip(new, old, strict=True)]


def lane_sums(vectors: Sequence[Value]) -> Value:
    """Return the sum of each vector's lanes, by transposing them as they are added.

    Their number is a power of two, from 2 up to their width.
    """
    width, block = vectors[0].width, 1
    while len(vectors) > 1:
        kept = [i + width if i & block else i for i in range(width)]
        swapped = [i ^ block for i in kept]
        pairs = itertools.batched(vectors, 2, strict=True)
        vectors, block = [a.lanes(kept, b) + a.lanes(swapped, b) for a, b in pairs], 2 * block
    (sums,) = vectors
    while (half := sums.width // 2) >= block:
        sums = sums.lanes(range(half)) + sums.lanes(range(half, 2 * half))
    return sums
