"""A text column as a model sees it: good for indexing a parameter, and for `== "level"`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from downslope.graph.nodes import Node
from downslope.graph.tracer import Traced
from downslope.problem.names import unknown


class TextError(TypeError):
    """A text column was used as numbers."""


def not_numbers(name: str) -> TextError:
    return TextError(
        f"Column {name!r} holds categories, not numbers. It can index a parameter, as in "
        f"level[{name}], be compared with a level by ==, or be a term of linear(...)."
    )


class _Text:
    name: str
    levels: tuple
    codes: Any

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        others = [arg for arg in args if arg is not self]
        if ufunc not in (np.equal, np.not_equal) or len(others) != 1 or not np.isscalar(others[0]):
            raise not_numbers(self.name)
        if others[0] not in self.levels:
            raise unknown(
                others[0], "The model", f"a level of {self.name!r}", map(str, self.levels)
            )
        return ufunc(self.codes, self.levels.index(others[0]))

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        if function is np.take and args[1] is self:
            return np.take(args[0], self.codes, *args[2:], **keywords)
        if function is np.isin and args[0] is self:
            return sum(1.0 * (self == level) for level in args[1]) > 0
        return self.__array_ufunc__(function, "__call__")


class TracedText(_Text, Traced):
    def __init__(self, node: Node, name: str, levels: tuple) -> None:
        super().__init__(node, 0)
        self.name, self.levels, self.codes = name, levels, Traced(node, 0)


class TextArray(_Text, np.ndarray):
    @classmethod
    def of(cls, codes: np.ndarray, name: str, levels: tuple) -> TextArray:
        array = codes.view(cls)
        array.name, array.levels = name, levels
        return array

    def __array_finalize__(self, parent: Any) -> None:
        self.name, self.levels = getattr(parent, "name", ""), getattr(parent, "levels", ())

    @property
    def codes(self) -> np.ndarray:
        return self.view(np.ndarray) % len(self.levels)

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return item if isinstance(item, TextArray) else _Level(item, self.levels)

    def __iter__(self) -> Iterator[Any]:
        return (self[position] for position in range(len(self)))

    def tolist(self) -> Any:
        return list(self)


class _Level:
    """One row's category: it equals its label, as in a dict's keys, and indexes as its code."""

    def __init__(self, code: Any, levels: tuple) -> None:
        self.code, self.label = int(code), levels[code]

    def __index__(self) -> int:
        return self.code

    def __eq__(self, other: object) -> bool:
        return self.label == other

    def __hash__(self) -> int:
        return hash(self.label)

    def __repr__(self) -> str:
        return str(self.label)
