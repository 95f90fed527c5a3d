"""A text column as a model sees it: good for indexing a parameter, and for `== "level"`."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from downslope.graph.errors import UntraceableError
from downslope.graph.nodes import Node
from downslope.graph.rebinding import Replacements, Scope, replaces
from downslope.graph.tracer import Traced
from downslope.problem.names import unknown


class TextError(TypeError):
    """A text column was used as numbers."""


def not_numbers(name: str) -> TextError:
    return TextError(
        f"Column {name!r} holds categories, not numbers. It can index a parameter, as in "
        f"level[{name}], be compared with a level by ==, or be a term of linear(...)."
    )


def _require_level(label: object, name: str, levels: tuple) -> None:
    if label not in levels:
        raise unknown(label, "The model", f"a level of {name!r}", map(str, levels))


class _Text:
    name: str
    levels: tuple
    codes: Any

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        others = [arg for arg in args if arg is not self]
        if ufunc not in (np.equal, np.not_equal) or len(others) != 1 or not np.isscalar(others[0]):
            raise not_numbers(self.name)
        _require_level(others[0], self.name, self.levels)
        return getattr(ufunc, method)(self.codes, self.levels.index(others[0]), **keywords)

    def __array_function__(
        self, function: object, types: Collection[type], args: Any, keywords: Any
    ) -> Any:
        if function is np.take and args[1] is self:
            return np.take(args[0], self.codes, *args[2:], **keywords)
        if function is np.isin and args[0] is self:
            return self._is_in(*args[1:], **keywords)
        raise not_numbers(self.name)

    def _is_in(
        self,
        test_elements: Any,
        assume_unique: bool = False,
        invert: bool = False,
        kind: object = None,
    ) -> Any:
        """Do as `np.isin` does. `assume_unique` and `kind` only choose its algorithm."""
        found = self.codes < 0
        for level in np.ravel(test_elements).tolist():
            found = found | (self == level)
        return ~found if invert else found


class TracedText(_Text, Traced):
    def __init__(self, node: Node, name: str, levels: tuple) -> None:
        super().__init__(node, 0)
        self.name, self.levels, self.codes = name, levels, Traced(node, 0)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        try:
            return super().__array_ufunc__(ufunc, method, *args, **keywords)
        except TextError:
            compares_text = len(args) == 2 and all(isinstance(x, str | _Text) for x in args)
            if compares_text or not ufunc.types:  # Those of `np.strings` list no types.
                raise UntraceableError("it works on the text of a column") from None
            raise


class TextArray(_Text, np.ndarray):  # type: ignore[misc]
    """A column of categories that holds their codes, and so can index any array."""

    @classmethod
    def of(cls, codes: np.ndarray, name: str, levels: tuple) -> TextArray:
        array = codes.view(cls)
        array.name, array.levels = name, levels
        return array

    def __array_finalize__(self, parent: object) -> None:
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


class CodeArray(TextArray):
    """A column of text for a function that has refused its labels."""


_KEEPING_TEXT: Replacements = {}


def _unless_text(convert: Callable[..., Any], values: Any, *args: Any, **keywords: Any) -> Any:
    is_text = isinstance(values, TextArray) and not args and not keywords
    return values.copy() if is_text else convert(values, *args, **keywords)


for _convert in (np.asarray, np.array):
    _register = replaces(f"numpy.{_convert.__name__}", always=True, table=_KEEPING_TEXT)
    _register(partial(_unless_text, _convert))


def keeping_text(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of a function in which `np.asarray` does not reduce text to its codes."""
    return Scope(_KEEPING_TEXT).rebound(function)


class LabelArray(np.ndarray):
    """A column of text that holds the text itself, and so keeps its meaning under `np.asarray`."""

    # Only the whole column has these, not arrays derived from it.
    codes: np.ndarray | None = None
    name, levels = "", tuple[str, ...]()

    @classmethod
    def like(cls, text: TextArray) -> LabelArray:
        labels = np.array(text.levels)[text.codes].view(cls)
        labels.codes, labels.name, labels.levels = text.codes, text.name, text.levels
        return labels

    def __eq__(self, other: object) -> Any:
        if self.levels and np.isscalar(other):
            _require_level(other, self.name, self.levels)
        return np.asarray(self) == other

    def __ne__(self, other: object) -> Any:
        return ~(self == other)


class _IndexableByLabel(np.ndarray):
    """A parameter array that text can index."""

    columns: list[LabelArray]

    def __array_finalize__(self, parent: object) -> None:
        self.columns = getattr(parent, "columns", [])

    def __getitem__(self, key: object) -> Any:
        items = tuple(map(self._codes, key)) if isinstance(key, tuple) else self._codes(key)
        return super().__getitem__(items)

    def _codes(self, key: object) -> Any:
        if isinstance(key, LabelArray) and key.codes is not None:
            return key.codes
        if isinstance(key, str | np.ndarray) and np.asarray(key).dtype.kind == "U":
            found = {x.levels for x in self.columns if np.isin(key, x.levels).all()}
            if len(found) == 1:
                levels = np.array(found.pop())
                order = levels.argsort()
                return order[np.searchsorted(levels, np.asarray(key), sorter=order)]
        return key


def indexable_by_labels(params: Mapping[str, Any], columns: Iterable[LabelArray]) -> dict[str, Any]:
    """Return copies of the parameters, whose arrays these columns can index."""
    copies = dict(params)
    for name, value in params.items():
        if np.ndim(value):
            copies[name] = np.array(value).view(_IndexableByLabel)
            copies[name].columns = list(columns)
    return copies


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
