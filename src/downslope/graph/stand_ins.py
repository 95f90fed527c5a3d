"""What all values in a trace have in common, and the table of rules that they follow."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from downslope.graph.errors import UntraceableError

RULES: dict[object, Callable[..., Any]] = {}
"""How to trace each NumPy function, and by name each composite ufunc and Python operation.

The modules that `graph/__init__.py` imports fill it.
"""


class Placeholder:
    """Any value that a traced function gets in place of a real one."""

    __slots__ = ()


def _refuse(reason: str) -> Callable[..., NoReturn]:
    def method(*_: object, **__: object) -> NoReturn:
        raise UntraceableError(reason)

    return method


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **keywords: function(self, *args, **keywords)


class StandIn(Placeholder):
    """The base of the values that stand for arrays in a trace. Its methods call NumPy's functions.

    Where several kinds meet in one call, the kind of the highest `precedence` handles it.
    """

    __slots__ = ()
    precedence: ClassVar[int] = 0

    def yields_to(self, operands: Iterable[object]) -> bool:
        return any(getattr(x, "precedence", 0) > self.precedence for x in operands)

    sum, mean, prod, min, max = map(_method, (np.sum, np.mean, np.prod, np.min, np.max))
    argmin, argmax, any, all = map(_method, (np.argmin, np.argmax, np.any, np.all))
    var, std, cumsum, dot, clip = map(_method, (np.var, np.std, np.cumsum, np.dot, np.clip))
    ravel, squeeze, copy = map(_method, (np.ravel, np.squeeze, np.copy))
    swapaxes, take, round = map(_method, (np.swapaxes, np.take, np.round))
    conj = conjugate = _method(np.conjugate)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise UntraceableError("it converts a traced value to an ordinary array")

    def __bool__(self) -> bool:
        raise UntraceableError("it branches on a traced value; np.where can be traced")

    __float__ = __int__ = __index__ = _refuse("it converts a traced value to a Python number")


class _RowCount(StandIn, NDArrayOperatorsMixin):
    """The number of rows in a traced shape."""

    __index__ = __int__ = _refuse("it uses the number of rows")
    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        if keywords.pop("out", (self,))[0] is not self:
            raise UntraceableError("it uses the number of rows")
        return getattr(ufunc, method)(*(RULES[len]() if x is self else x for x in args), **keywords)

    def __repr__(self) -> str:
        return "rows"


ROWS = _RowCount()


def holds_traced(values: Iterable[object]) -> bool:
    """Return whether any value is traced, or is a list or tuple that holds one."""
    return any(
        isinstance(value, Placeholder) or (isinstance(value, list | tuple) and holds_traced(value))
        for value in values
    )


def numpy_functions(names: str) -> frozenset[Callable[..., Any]]:
    """Return the functions with these names. mypy takes minutes over a long literal set of them."""
    return frozenset(operator.attrgetter(name)(np) for name in names.split())


def rule_for(key: object) -> Callable[..., Any]:
    if key not in RULES:
        raise UntraceableError(f"{getattr(key, '__name__', key)} is not supported")
    return RULES[key]
