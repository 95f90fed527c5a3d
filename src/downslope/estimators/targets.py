"""The left side of a formula, as a transformation of y that predictions must undo."""

import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from downslope.data.inputs import as_table
from downslope.data.messages import listing
from downslope.problem.formulas.syntax import Expression, Name, negative, parse
from downslope.problem.partitions import is_dask

# By an operation's name and the position of y in it: y, from the other operands and the result.
_INVERSES: dict[tuple[str, int], Callable[..., Any]] = {
    ("add", 0): lambda other, result: result - other,
    ("add", 1): lambda other, result: result - other,
    ("sub", 0): operator.add,
    ("sub", 1): operator.sub,
    ("mul", 0): lambda other, result: result / other,
    ("mul", 1): lambda other, result: result / other,
    ("truediv", 0): operator.mul,
    ("truediv", 1): operator.truediv,
    ("pow", 0): lambda exponent, result: result ** (1 / exponent),
    ("pow", 1): lambda base, result: np.log(result) / np.log(base),
    ("log2", 0): np.exp2,
    ("log10", 0): partial(np.power, 10.0),
    ("sqrt", 0): np.square,
    ("cbrt", 0): lambda result: result**3,
    ("reciprocal", 0): np.reciprocal,
    (negative.__name__, 0): negative,
}
for _pair in ((np.log, np.exp), (np.log1p, np.expm1), (np.arcsinh, np.sinh), (np.arcsin, np.sin)):
    _INVERSES |= {(_pair[0].__name__, 0): _pair[1], (_pair[1].__name__, 0): _pair[0]}
_Y = object()


@dataclass(frozen=True)
class Target:
    """In the left side of `formula`, `name` stands for y. Any other names are columns of X."""

    formula: str
    name: str

    @classmethod
    def of(cls, formula: str, columns: Collection[str]) -> Target | None:
        """Return a formula's transformation, or None if its left side is empty or a plain name."""
        left = parse(formula).target
        if left is None or left.bare_name:
            return None
        absent = [name for name in left.names if name not in columns] or left.names
        if len(absent) != 1:
            raise ValueError(
                f"In {left.text}, one name must stand for y and the others be columns of X, but y "
                f"could be any of {listing(absent)}."
            )
        return cls(formula, absent[0])

    @property
    def _expression(self) -> Expression:
        left = parse(self.formula).target
        assert left is not None
        return left

    def transform(self, y: Any, X: Any) -> Any:
        with np.errstate(all="ignore"):
            result = self._expression({**self._columns(X), self.name: y})
            if not np.isfinite(result).all():
                row = int(np.isfinite(result).argmin())
                raise ValueError(f"{self._expression.text} is not finite at row {row}.")
            if not np.allclose(self.invert(result, X), y, 1e-4, 1e-6 * float(abs(y).max())):
                raise self._cannot_invert()
        return result

    def invert(self, result: Any, X: Any) -> Any:
        """Return the y for which the left side is `result`."""
        columns = self._columns(X)
        stack: list[Any] = []
        steps = []
        for function, arity, operand in self._expression.program:
            if function is None:
                is_name = isinstance(operand, Name)
                stack.append(columns.get(operand.text, _Y) if is_name else operand)
                continue
            operands = stack[-arity:]
            places = [at for at, each in enumerate(operands) if each is _Y]
            if places:
                inverse = _INVERSES.get((function.__name__, places[0]))
                if inverse is None or len(places) > 1:
                    raise self._cannot_invert()
                steps.append(partial(inverse, *(each for each in operands if each is not _Y)))
            stack[-arity:] = [_Y if places else function(*operands)]
        for step in reversed(steps):
            result = step(result)
        return result

    def _columns(self, X: Any) -> Mapping[str, Any]:
        names = [name for name in self._expression.names if name != self.name]
        if not names:
            return {}
        table = None if is_dask(X) else as_table(X, names)
        if table is None:
            raise TypeError(f"{self._expression.text} needs X as a table in memory.")
        return table.read(names, numbers=names)

    def _cannot_invert(self) -> ValueError:
        return ValueError(
            f"Predictions are on the scale of y, but {self.name} cannot be recovered from "
            f"{self._expression.text}. Transform y yourself, and give it a plain name."
        )
