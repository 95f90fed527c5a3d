"""A stand-in for a NumPy array that records what is done to it."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.mixins import NDArrayOperatorsMixin

from downslope.graph import build
from downslope.graph.nodes import ENTRIES, Node, Shape, column, constant
from downslope.graph.operations import OPERATIONS

RULES: dict[Any, Callable[..., Any]] = {}
"""How to trace each NumPy function, or composite ufunc by name. `graph.functions` fills it."""


class UntraceableError(TypeError):
    """The function did something that a graph cannot express."""


class MixesRowsError(UntraceableError):
    """One row's result depends on other rows."""


class NumberIndexedError(IndexError):
    """A single number was indexed by a traced value, so it should have been an array."""

    def __init__(self, number: Node, index: Node) -> None:
        super().__init__("a single number cannot be indexed")
        self.number, self.index = number, index


class _RowCount:
    """The number of rows in a traced shape: good for passing to `reshape`, and no more."""

    def __index__(self) -> NoReturn:
        raise UntraceableError("it uses the number of rows")

    def __repr__(self) -> str:
        return "rows"


ROWS = _RowCount()


def _refuse(reason: str) -> Callable[..., NoReturn]:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise UntraceableError(reason)

    return method


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **keywords: function(self, *args, **keywords)


class Traced(NDArrayOperatorsMixin):
    """A node as NumPy code sees it: with an axis of rows at `row_axis`, if it has one.

    Code inside the library leaves `row_axis` out, and so works on one row's values.
    """

    __slots__ = ("node", "row_axis")
    dtype = np.dtype(np.float64)

    def __init__(self, node: Node, row_axis: int | None = None) -> None:
        self.node, self.row_axis = node, row_axis

    @classmethod
    def from_full(cls, node: Node, row_axis: int | None) -> Traced:
        """The inverse of `full`."""
        return cls(node if row_axis is None else _drop_axis(node, row_axis), row_axis)

    @property
    def full(self) -> Node:
        """The node with a unit axis standing for the rows, so that axes number as NumPy's do."""
        return build.reshape(self.node, self._shape_with(1))

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._shape_with(ROWS)

    def _shape_with(self, rows: Any) -> Shape:
        shape, axis = self.node.shape, self.row_axis
        return shape if axis is None else (*shape[:axis], rows, *shape[axis:])

    @property
    def ndim(self) -> int:
        return len(self.node.shape) + (self.row_axis is not None)

    @property
    def size(self) -> int:
        return math.prod(map(int, self.shape))

    @property
    def T(self) -> Traced:
        return RULES[np.transpose](self)

    def own_axis(self, axis: int) -> int:
        """The node's axis for one of NumPy's, which must not be the rows."""
        axis = normalize_axis_index(axis, self.ndim)
        if axis == self.row_axis:
            raise MixesRowsError("it combines different rows")
        return axis - (self.row_axis is not None and axis > self.row_axis)

    def apply(self, name: str) -> Traced:
        return elementwise(name, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        name, (out,) = ufunc.__name__, keywords.pop("out", [None])
        if method != "__call__" or name in RULES:
            result = _rule(name if method == "__call__" else f"{name}.{method}")(*args, **keywords)
        elif name in OPERATIONS and not keywords:
            result = elementwise(name, *args)
        else:
            raise UntraceableError(f"{name} is not supported")
        if out is None:
            return result
        if not isinstance(out, Traced):
            raise UntraceableError("it writes into an ordinary array")
        out.node, out.row_axis = result.node, result.row_axis
        return out

    def __array_function__(self, function: Any, _: Any, args: Any, keywords: Any) -> Any:
        return _rule(function)(*args, **keywords)

    def __getitem__(self, key: Any) -> Traced:
        if not self.ndim and isinstance(key, Traced):
            raise NumberIndexedError(self.node, key.node)
        return RULES["getitem"](self, key)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a number")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Traced]:
        return (self[position] for position in range(len(self)))

    def reshape(self, *shape: Any) -> Traced:
        return RULES[np.reshape](self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Traced:
        return RULES[np.transpose](self, (axes[0] if len(axes) == 1 else axes) or None)

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        kind = np.dtype(dtype).kind
        if kind not in "fiub":
            raise UntraceableError(f"it converts to {np.dtype(dtype)}")
        return self != 0 if kind == "b" else self.apply("float" if kind == "f" else "trunc")

    sum, mean, prod, min, max = map(_method, (np.sum, np.mean, np.prod, np.min, np.max))
    argmin, argmax, any, all = map(_method, (np.argmin, np.argmax, np.any, np.all))
    var, std, cumsum, dot, clip = map(_method, (np.var, np.std, np.cumsum, np.dot, np.clip))
    ravel, flatten, squeeze, copy = map(_method, (np.ravel, np.ravel, np.squeeze, np.copy))
    swapaxes, take, round = map(_method, (np.swapaxes, np.take, np.round))

    __array__ = _refuse("it converts a traced value to an ordinary array")
    __float__ = __int__ = __index__ = _refuse("it converts a traced value to a Python number")
    __bool__ = _refuse("it branches on a traced value; np.where can be traced")
    __setitem__ = _refuse("it assigns into an array; np.where can be traced")


class SparseRows:
    """A traced sparse matrix. It can only be multiplied by a dense array on its right."""

    ndim = 2

    def __init__(self, name: str, width: int) -> None:
        self.values = column(name, (ENTRIES,))
        self.positions = column(name, (ENTRIES,), "index")
        self.shape = (ROWS, width)

    def __matmul__(self, dense: Any) -> Traced:
        table = lift(dense)
        if table.row_axis is not None or table.shape[:1] != self.shape[1:] or table.ndim > 2:
            raise ValueError(f"cannot multiply shapes {self.shape} and {table.shape}")
        rest = table.node.shape[1:]
        spread = (ENTRIES,) + (1,) * len(rest)
        mapping = (
            build.along(build.reshape(self.positions, spread)),
            *[build.along(1)] * len(rest),
        )
        taken = build.view(table.node, mapping, (ENTRIES, *rest))
        products = build.apply("multiply", build.reshape(self.values, spread), taken)
        return Traced(build.reduce(products, "sum", [0]), 0)

    dot = __matmul__


def _rule(key: Any) -> Callable[..., Any]:
    if key not in RULES:
        raise UntraceableError(f"{getattr(key, '__name__', key)} is not supported")
    return RULES[key]


def lift(value: Any) -> Traced:
    if isinstance(value, Traced):
        return value
    if isinstance(value, list | tuple) and any(isinstance(item, Traced) for item in value):
        return RULES[np.stack](value)
    array = np.asarray(value)
    if array.dtype.kind not in "fiub" or hasattr(value, "mask"):
        raise UntraceableError(f"it computes with values of type {array.dtype}")
    return Traced(constant(array, "bool" if array.dtype.kind == "b" else "float"))


def _drop_axis(node: Node, axis: int) -> Node:
    if node.shape[axis] != 1:
        raise UntraceableError("it pairs the rows with an array of fixed length")
    return build.reshape(node, node.shape[:axis] + node.shape[axis + 1 :])


def align(values: Sequence[Any]) -> tuple[list[Node], int | None]:
    """Nodes that broadcast as the values do, and where the rows stand in the result."""
    operands = [lift(value) for value in values]
    from_end = {each.ndim - each.row_axis for each in operands if each.row_axis is not None}
    if not from_end:
        return [each.node for each in operands], None
    if len(from_end) > 1:
        raise UntraceableError("it pairs every row with every other")
    depth = from_end.pop()
    nodes = [
        _drop_axis(each.node, each.ndim - depth)
        if each.row_axis is None and each.ndim >= depth
        else each.node
        for each in operands
    ]
    return nodes, max(each.ndim for each in operands) - depth


_ON_BOOLEANS = {"add": "logical_or", "multiply": "logical_and"}


def elementwise(name: str, *values: Any) -> Traced:
    nodes, row_axis = align(values)
    if name in _ON_BOOLEANS and nodes[0].type == nodes[1].type == "bool":
        name = _ON_BOOLEANS[name]
    return Traced(build.apply(name, *nodes), row_axis)
