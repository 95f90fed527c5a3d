"""A stand-in for a NumPy array that records what is done to it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from downslope.graph import build
from downslope.graph.errors import (
    MixesRowsError,
    NeedsNumberError,
    NumberIndexedError,
    UntraceableError,
)
from downslope.graph.nodes import Node, Shape, constant
from downslope.graph.operations import OPERATIONS
from downslope.graph.stand_ins import ROWS, RULES, StandIn, holds_traced, rule_for


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: Traced, other: object) -> Any:
        if self.ndim:
            return ufunc(self, other, out=(self,))
        # NumPy replaces a number, but writes into an array of no axes.
        result = ufunc(self, other)
        if self.may_be_array:
            self.buffer.writes += 1
            result.may_be_array = True
        return result

    return method


class _SharedMemory:
    """The memory that NumPy would share between an array and its views."""

    writes = 0


_FLOAT, _INT, _BOOL = np.dtype(np.float64), np.dtype(np.int64), np.dtype(np.bool_)


class Traced(StandIn, NDArrayOperatorsMixin):
    """A node as NumPy code sees it: with an axis of rows at `row_axis`, if it has one.

    Code inside the library leaves `row_axis` out, and so works on one row's values. Integers are
    computed as floats, and `dtype` says what NumPy would have. After a write to an array, using
    another that shares its memory ends the trace.
    """

    __slots__ = ("_buffer", "_node", "_writes_seen", "dtype", "may_be_array", "origin", "row_axis")

    def __init__(self, node: Node, row_axis: int | None = None) -> None:
        self._node, self.row_axis = node, row_axis
        self.dtype: np.dtype = _BOOL if node.type == "bool" else _FLOAT
        self.may_be_array = False  # With no axes, NumPy might have an array here, not a number.
        self._buffer: _SharedMemory | None = None
        self._writes_seen = 0
        self.origin: tuple[Traced, object] | None = None  # The array and key, if it is a slice.

    @property
    def node(self) -> Node:
        if self._buffer is not None and self._buffer.writes != self._writes_seen:
            raise UntraceableError("it writes to an array that shares its memory with another")
        return self._node

    @property
    def buffer(self) -> _SharedMemory:
        if self._buffer is None:
            self._buffer = _SharedMemory()
        return self._buffer

    def sharing_with(self, base: Traced) -> Traced:
        """Mark this array as a view of `base`, and return it."""
        self._buffer, self._writes_seen, self.dtype = base.buffer, base.buffer.writes, base.dtype
        return self

    def has_stale_origin(self, array: Traced, key: object) -> bool:
        """Return whether this is `array[key]`, with one write that `array` has not seen."""
        return (
            self.origin is not None
            and self.origin[0] is array
            and _is_same_key(self.origin[1], key)
            and self._buffer is array._buffer
            and self._writes_seen == self.buffer.writes == array._writes_seen + 1
        )

    def ignore_last_write(self) -> None:
        self._writes_seen += 1

    def typed(self, dtype: np.dtype) -> Traced:
        """Return the same values, as NumPy would hold them in `dtype`."""
        if dtype not in (_FLOAT, _INT, _BOOL):
            raise UntraceableError(f"it computes with values of type {dtype}")
        if (dtype == _BOOL) != (self.node.type == "bool"):
            node = build.convert(self.node, "bool" if dtype == _BOOL else "float")
            self = Traced(node, self.row_axis)
        self.dtype = dtype
        return self

    @classmethod
    def from_full(cls, node: Node, row_axis: int | None) -> Traced:
        """Return the array whose `full` is this node."""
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
    def size(self) -> Any:
        return self.node.size if self.row_axis is None else lift(ROWS) * self.node.size

    @property
    def real(self) -> Traced:
        return self

    @property
    def imag(self) -> Traced:
        return RULES[np.zeros_like](self)

    @property
    def T(self) -> Traced:
        return RULES[np.transpose](self)

    def own_axis(self, axis: int) -> int:
        """Return the node's axis for one of NumPy's, which must not be the rows."""
        axis = normalize_axis_index(axis, self.ndim)
        if axis == self.row_axis:
            raise MixesRowsError()
        return axis - (self.row_axis is not None and axis > self.row_axis)

    def apply(self, name: str) -> Traced:
        return elementwise(name, self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        for operand in args:
            if type(operand) not in _ORDINARY_TYPES:
                if self.yields_to([operand]):
                    return NotImplemented
                if isinstance(operand, complex | np.ndarray) and np.iscomplexobj(operand):
                    return RULES[complex](operand).__array_ufunc__(ufunc, method, *args, **keywords)
        name, (out, *_) = ufunc.__name__, keywords.pop("out", [None])
        if method != "__call__":
            result = rule_for(f"{name}.{method}")(*args, **keywords)
        elif name == "matmul" and not keywords and all(map(_is_column, args)):
            result = np.dot(*args)
        elif keywords:
            raise UntraceableError(f"it gives {name} the keyword {', '.join(keywords)}")
        else:
            specialised = (x for x in args if type(x) is not Traced and isinstance(x, Traced))
            result = next(specialised, self).call_ufunc(name, args)
        if any(isinstance(x, Traced) and x.dtype is not _FLOAT for x in args):
            result = _typed_as_numpy(result, getattr(ufunc, method), args, keywords)
            if result.dtype == _INT and name in _INTEGER_DIVISIONS:
                result = _integer_division(name, result, args[-1])
        return result if out is None else write(out, result)

    def call_ufunc(self, name: str, args: tuple[Any, ...]) -> Traced:
        if name in OPERATIONS:
            return elementwise(name, *args)
        return rule_for(name)(*args)

    def __array_function__(
        self, function: object, types: Collection[type], args: Any, keywords: Any
    ) -> Any:
        if self.yields_to(types):
            return NotImplemented
        keywords = dict(keywords)
        out = keywords.pop("out", None)
        if function is np.max and self.dtype == _BOOL:
            function = np.any
        try:
            result = rule_for(function)(*args, **keywords)
        except UntraceableError as error:
            result = RULES["defer"](function, args, keywords, error)
            return result if out is None else write(out, lift(result))
        if not isinstance(result, Traced):
            return result
        operands = _traced_among([*args, *keywords.values()])
        if any(result is operand for operand in operands):  # NumPy may or may not have copied it.
            result = Traced(result.node, result.row_axis).sharing_with(result)
        if function in _MAY_GIVE_INTEGERS or any(x.dtype is not _FLOAT for x in operands):
            result = _typed_as_numpy(result, function, args, keywords)
        result.may_be_array = function not in _GIVE_NUMBERS
        return result if out is None else write(out, result)

    def __getitem__(self, key: object) -> Any:
        if not self.ndim and isinstance(key, Traced) and (key.ndim or key.dtype != _BOOL):
            raise NumberIndexedError(self.node, key.node)
        return RULES["getitem"](self, key)

    def __setitem__(self, key: object, value: object) -> None:
        RULES["setitem"](self, key, value)

    def fill(self, value: object) -> None:
        self[...] = as_number(value)

    def item(self) -> Traced:
        return as_number(self.reshape(()))

    def __round__(self, decimals: int | None = None) -> Traced:
        if decimals is not None:  # Python rounds the decimal digits, and NumPy a product.
            raise UntraceableError("it rounds to decimals; np.round can be traced")
        return np.rint(as_number(self).astype(float)).astype(int)

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a number")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Traced]:
        return (self[position] for position in range(len(self)))

    def reshape(self, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, (axes[0] if len(axes) == 1 else axes) or None)

    def flatten(self) -> Any:
        return np.copy(np.ravel(self))

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Traced:
        dtype = np.dtype(dtype)
        if dtype == np.complex128:
            return RULES[complex](self)
        if dtype == self.dtype and not copy:
            return self
        is_truncated = dtype == _INT and self.dtype == _FLOAT and self.node.type != "index"
        node = build.apply("trunc", self.node) if is_truncated else self.node
        return Traced(node, self.row_axis).typed(dtype)

    __iadd__, __isub__, __imul__ = map(_in_place, (np.add, np.subtract, np.multiply))
    __itruediv__, __ifloordiv__ = map(_in_place, (np.divide, np.floor_divide))
    __imod__, __ipow__ = map(_in_place, (np.remainder, np.power))
    __iand__, __ior__, __ixor__ = map(_in_place, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self.row_axis is not None or self.node.kind != "constant":
            return super().__array__()
        array = np.array(self.node.value, dtype or self.dtype)
        array.flags.writeable = bool(copy)  # A write would not reach this array.
        return array

    def __bool__(self) -> bool:
        return RULES["bool"](self)


def _is_column(value: object) -> bool:
    return getattr(value, "shape", ()) == (ROWS,)


def _is_same_key(a: object, b: object) -> bool:
    if isinstance(a, slice) and isinstance(b, slice):
        a, b = ((x.start, x.stop, x.step) for x in (a, b))
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_is_same_key, a, b, strict=True))
    return a is b


_ORDINARY_TYPES = frozenset({Traced, float, int, np.float64})


_MAY_GIVE_INTEGERS = {np.where, np.select, np.argmin, np.argmax, np.searchsorted}
_GIVE_NUMBERS = {np.sum, np.mean, np.prod, np.min, np.max, np.dot, np.linalg.norm, np.clip}
_INTEGER_DIVISIONS = ("floor_divide", "remainder", "fmod", "reciprocal")


def _traced_among(values: Sequence[Any]) -> list[Traced]:
    """Return the traced values in a list, and in the lists that it holds."""
    found = [value for value in values if isinstance(value, Traced)]
    return found + [
        x for each in values if type(each) in (list, tuple) for x in _traced_among(each)
    ]


def example_of(value: Any) -> Any:
    """Return an ordinary array of zeros in place of each traced one, with a single row."""
    if isinstance(value, Traced):
        return np.zeros([1 if n is ROWS else abs(n) for n in value.shape], value.dtype)
    if type(value) in (list, tuple):
        return type(value)(map(example_of, value))
    return 1 if value is ROWS else value


def _typed_as_numpy(result: Traced, function: Any, args: Any, keywords: dict[str, Any]) -> Traced:
    """Return a rule's result, in the type that NumPy's own function gives for such arguments."""
    try:
        with np.errstate(all="ignore"):
            example = function(*example_of(args), **{k: example_of(x) for k, x in keywords.items()})
    except TypeError, ValueError:  # As for `-mask`. The user's call with arrays raises it too.
        return result
    return result.typed(example.dtype)


def _integer_division(name: str, result: Traced, divisor: object) -> Traced:
    if name == "reciprocal":
        raise UntraceableError("it takes the reciprocal of whole numbers")
    return elementwise("where", divisor, result, 0).typed(_INT)  # NumPy's n // 0 is 0.


def write(out: object, result: Traced) -> Traced:
    """Give `out` the values of `result`, as the keyword of that name does."""
    if not isinstance(out, Traced):
        raise UntraceableError("it writes into an ordinary array")
    (node, old), row_axis = align([result, out])
    shape = build.broadcast_shape([node.shape, old.shape])
    keeps_shape = row_axis == out.row_axis and shape == old.shape
    if not keeps_shape or not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise UntraceableError("it writes into an array of another shape or type")
    out._node = Traced(build.broadcast(node, old.shape)).typed(out.dtype).node
    out.buffer.writes += 1
    out._writes_seen = out.buffer.writes
    return out


def lift(value: object) -> Traced:
    if isinstance(value, Traced):
        return value
    if value is ROWS:
        return RULES[len]()
    if isinstance(value, list | tuple) and holds_traced(value):
        return np.stack([lift(item) for item in value])  # type: ignore[return-value]
    array = np.asarray(value)
    if array.dtype.kind not in "fiub" or hasattr(value, "mask"):
        raise UntraceableError(f"it computes with values of type {array.dtype}")
    lifted = Traced(constant(array, "bool" if array.dtype.kind == "b" else "float"))
    return lifted.typed(_INT) if array.dtype.kind in "iu" else lifted


def as_number(value: object) -> Traced:
    """Return a traced value as the single number that Python's own functions take."""
    number = lift(value)
    if number.ndim:
        raise NeedsNumberError("it uses an array where Python takes one number")
    return Traced(number.node).typed(number.dtype)


def _drop_axis(node: Node, axis: int) -> Node:
    if node.shape[axis] != 1:
        raise UntraceableError("it pairs the rows with an array of fixed length")
    return build.reshape(node, node.shape[:axis] + node.shape[axis + 1 :])


def align(values: Sequence[Any]) -> tuple[list[Node], int | None]:
    """Return nodes that broadcast as the values do, and where the rows stand in the result."""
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


def elementwise(name: str, *values: Any) -> Traced:
    nodes, row_axis = align(values)
    return Traced(build.apply(name, *nodes), row_axis)
