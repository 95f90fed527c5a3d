"""NumPy's arithmetic on the numbers, vectors and matrices of a routine."""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from downslope.native.ir import Value
from downslope.native.routines.values import Function, Index, Lazy, Stored

type Operand = Value | Lazy | Stored
type Rule = Callable[..., Value]

_WIDEST_FIRST = ("double", "i64", "i1")


def _promoted(rule: Rule, least: str = "i1") -> Rule:
    """The rule, on arguments converted to their common type."""

    def apply(*args: Value) -> Value:
        element = min(least, *(arg.element for arg in args), key=_WIDEST_FIRST.index)
        return rule(*(arg.to(element) for arg in args))

    return apply


def _instruction(real: str, whole: str) -> Rule:
    def write(a: Value, b: Value) -> Value:
        return a.code.pure(f"{real if a.element == 'double' else whole} {a}, {b.text}", a.element)

    return _promoted(write, "i64" if whole else "double")


def choose(condition: Value, a: Value, b: Value) -> Value:
    return _promoted(lambda a, b: a.code.select(condition.to("i1"), a, b))(a, b)


_add, _multiply = _instruction("fadd", "add"), _instruction("fmul", "mul")
# As Python's, these keep the first argument unless the second is known to beat it.
_larger = _promoted(lambda a, b: choose(b > a, b, a), "i64")
_smaller = _promoted(lambda a, b: choose(b < a, b, a), "i64")

OPERATORS: dict[type, Rule] = {
    ast.Add: _add,
    ast.Sub: _instruction("fsub", "sub"),
    ast.Mult: _multiply,
    ast.Div: _instruction("fdiv", ""),
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Lt: _promoted(operator.lt, "i64"),
    ast.LtE: _promoted(operator.le, "i64"),
    ast.Gt: _promoted(operator.gt, "i64"),
    ast.GtE: _promoted(operator.ge, "i64"),
    ast.Eq: _promoted(Value.equals),
    ast.NotEq: _promoted(Value.differs),
    ast.USub: lambda x: -x if x.element == "double" else 0 - x,
    ast.Invert: operator.invert,
    ast.Not: lambda x: ~x.to("i1"),
}
ELEMENTWISE: dict[Any, Rule] = {
    abs: abs,
    bool: lambda x: x.to("i1"),
    max: _larger,
    min: _smaller,
    np.maximum: lambda a, b: choose(b.is_nan(), b, _larger(a, b)),
    np.minimum: lambda a, b: choose(b.is_nan(), b, _smaller(a, b)),
    np.clip: lambda x, low, high: _smaller(_larger(x, low), high),
    np.where: choose,
    np.square: lambda x: _multiply(x, x),
    np.sqrt: lambda x: x.code.intrinsic("sqrt", x.to("double")),
    np.sign: lambda x: (x > 0).to("double") - (x < 0).to("double"),
    np.isfinite: lambda x: abs(x) < np.inf,
    np.isinf: lambda x: abs(x).equals(np.inf),
}
REDUCTIONS: dict[str, tuple[Rule, float | bool]] = {
    "sum": (_add, 0.0),
    "min": (ELEMENTWISE[np.minimum], np.inf),
    "max": (ELEMENTWISE[np.maximum], -np.inf),
    "any": (operator.or_, False),
    "all": (operator.and_, True),
}


def literal(code: Function, number: float) -> Value:
    if isinstance(number, bool):
        return code.typed(number, "i1")
    return code.typed(number, "i64" if isinstance(number, int) else "double")


def rank_of(operand: Operand) -> int:
    return 0 if isinstance(operand, Value) else operand.rank


def entry(operand: Operand, index: Index) -> Value:
    """An operand's entry, broadcast as NumPy does."""
    if isinstance(operand, Value):
        return operand
    return operand.read(index[len(index) - operand.rank :])


def elementwise(rule: Rule, args: Sequence[Operand]) -> Value | Lazy:
    result = Lazy(max(map(rank_of, args)), lambda index: rule(*(entry(x, index) for x in args)))
    return result if result.rank else result.read(())


def reduced(code: Function, how: str, array: Lazy | Stored) -> Value:
    combine, identity = REDUCTIONS[how]
    first = literal(code, identity)
    so_far = Stored(code.local("i64"), first.element, 0)
    so_far.write((), first)
    with code.each(array.rank) as index:
        so_far.write((), combine(so_far.read(()), array.read(index).to(first.element)))
    return so_far.read(())


def stored(
    code: Function, value: Operand, place: Callable[[str, int], Stored] | None = None
) -> Stored:
    """Copy a value to `place(element, rank)`, which by default is a new temporary."""
    with code.each(rank_of(value)) as index:
        number = entry(value, index)
        target = (place or code.temporary)(number.element, len(index))
        target.write(index, number)
    return target


def product(code: Function, left: Lazy | Stored, right: Lazy | Stored) -> Value | Stored:
    """`left @ right`, of which at least one is a vector."""

    def dot(row: Index, column: Index) -> Value:
        terms = Lazy(1, lambda k: _multiply(left.read(row + k), right.read(k + column)))
        return reduced(code, "sum", terms)

    match left.rank, right.rank:
        case 1, 1:
            return dot((), ())
        case 2, 1:
            right = right if isinstance(right, Stored) else stored(code, right)
            return stored(code, Lazy(1, lambda row: dot(row, ())))
        case 1, 2:
            left = left if isinstance(left, Stored) else stored(code, left)
            return stored(code, Lazy(1, lambda column: dot((), column)))
    raise NotImplementedError("a product of two matrices")
