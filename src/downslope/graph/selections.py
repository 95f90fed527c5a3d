"""Reading and assigning parts of arrays: `y[mask] = f(x[mask])`, `out[:, 0] = v`, `x[0]`."""

import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from downslope.graph import build, indexing
from downslope.graph.errors import MixesRowsError, UntraceableError
from downslope.graph.nodes import Coordinate, Node, constant
from downslope.graph.stand_ins import RULES, StandIn, numpy_functions
from downslope.graph.summaries import Call, Deferred, item_of, recorded, rows_in
from downslope.graph.tracer import Traced, elementwise, lift, write

_MAX_ASSIGNED_ENTRIES = 512  # Of one row. Each becomes a node of its own.
# NumPy's functions that work entry by entry on their first so many arguments.
_ELEMENTWISE: dict[object, int] = {np.isclose: 2, np.where: 3, np.clip: 3}
_ELEMENTWISE |= dict.fromkeys(
    numpy_functions("zeros_like ones_like empty_like full_like copy sinc round nan_to_num")
    | numpy_functions("real imag interp"),
    1,
)


@dataclass(frozen=True)
class _Positions:
    """What `np.where(mask)` gives, which as an index means the same as the mask."""

    mask: Traced


class MaskedValues(Deferred):
    """`values[mask]`. Arithmetic is done on all the values, and assignment keeps those selected."""

    precedence = 2

    def __init__(self, values: Traced, mask: Traced) -> None:
        self.values, self.mask = values, mask
        self.dtype, self.row_shape = values.dtype, values.shape[mask.ndim :]

    @property
    def call(self) -> Call:
        return Call(operator.getitem, recorded((self.values, self.mask)))

    def pairs_with(self, operand: Any) -> bool:
        """Return whether an operand has the same mask, or is the same for all it selects."""
        if isinstance(operand, MaskedValues):
            return operand.mask.node is self.mask.node and operand.ndim == self.ndim
        if isinstance(operand, Deferred) or getattr(operand, "row_axis", None) is not None:
            return False
        return np.ndim(operand) < self.ndim

    def apply(
        self, function: Callable[..., Any], args: Sequence[Any], **keywords: Any
    ) -> MaskedValues:
        """Return the same selection of an elementwise function of all the values."""
        result = function(*map(_values_of, args), **keywords)
        if not isinstance(result, Traced):
            raise UntraceableError("it selects complex numbers")
        return MaskedValues(result, self.mask)

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> MaskedValues:
        return MaskedValues(self.values.astype(dtype, copy=copy), self.mask)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **keywords: Any) -> Any:
        is_elementwise = method == "__call__" and ufunc.signature is None
        if is_elementwise and all(map(self.pairs_with, args)):
            if not keywords:
                return self.apply(ufunc, args)
            if keywords.keys() == {"out"} and keywords["out"][0] is self:
                self.apply(ufunc, args, out=self.values)
                return self
        return super().__array_ufunc__(ufunc, method, *args, **keywords)

    def __array_function__(
        self, function: Any, types: Collection[type], args: Any, keywords: Any
    ) -> Any:
        count = _ELEMENTWISE.get(function, 0)
        each, shared = (
            (args[1:], args[:1]) if function is np.polyval else (args[:count], args[count:])
        )
        is_plain = not any(isinstance(x, Deferred) for x in (*shared, *keywords.values()))
        if each and is_plain and all(map(self.pairs_with, each)) and "shape" not in keywords:
            return self.apply(function, args, **keywords)
        return super().__array_function__(function, types, args, keywords)


def _values_of(operand: object) -> Any:
    return operand.values if isinstance(operand, MaskedValues) else operand


def _is_mask(key: object) -> bool:
    return isinstance(key, Traced) and key.dtype == bool


def _first_axis(array: Traced, key: object) -> tuple[Any, tuple[Any, ...]]:
    """Split off a key's first item if it is a mask or picks from the rows; else that is None."""
    first, *rest = key if isinstance(key, tuple) and key else (key,)
    if isinstance(first, _Positions):
        first = first.mask
    if _is_mask(first):
        if first.shape != array.shape[: first.ndim] or (rest and first.ndim != 1):
            raise UntraceableError("it selects with a mask of another shape")
        if not all(isinstance(x, int | slice) for x in rest):
            raise UntraceableError("it selects with a mask and an array")
        return Traced(first.node, first.row_axis), tuple(rest)  # The user's mask may change.
    if array.row_axis != 0 or not all(isinstance(x, int | slice) for x in rest):
        return None, ()
    if isinstance(first, slice):
        return (None, ()) if all(x is None for x in _bounds(first)) else (first, tuple(rest))
    is_position = isinstance(first, int | np.integer) or (
        isinstance(first, Traced) and not first.ndim
    )
    return (first, tuple(rest)) if is_position and not isinstance(first, bool) else (None, ())


def _bounds(part: slice) -> tuple[Any, ...]:
    return part.start, part.stop, part.step


def _get(array: Traced, key: object) -> Any:
    first, rest = _first_axis(array, key)
    if first is None:
        return indexing.getitem(array, key)
    values = indexing.getitem(array, (slice(None), *rest)) if rest else array
    if _is_mask(first):
        return MaskedValues(values.copy(), first)
    if not isinstance(first, slice):
        return item_of(values, first)
    if isinstance(first.step, StandIn) or (first.step or 1) < 0:
        call = Call(operator.getitem, recorded((values, first)))
        return Deferred(call, values.dtype, values.node.shape)
    view = Traced(values.node, 0).sharing_with(array)
    view.origin = array, key
    return MaskedValues(view, rows_in(first))


def _set(array: Traced, key: object, value: object) -> None:
    written = _values_of(value)
    if isinstance(written, Traced) and written.has_stale_origin(array, key):
        array.ignore_last_write()  # `array[key] += ...` has written to a view, and now copies it.
    if not (array.ndim or array.may_be_array):
        raise TypeError("a number does not support item assignment")
    first, rest = _first_axis(array, key)
    if first is not None:
        key = (slice(None), *rest) if rest else ...
        value = _where_selected(indexing.getitem(array, key), first, value)
    write(array, _with_entries(array, key, lift(value).astype(array.dtype)))


def _where_selected(old: Traced, first: Any, value: Any) -> Any:
    if not _is_mask(first):
        if isinstance(first, slice) and (isinstance(first.step, StandIn) or (first.step or 1) < 0):
            raise MixesRowsError("it assigns to rows in reverse")
        if not isinstance(first, slice | int):
            raise MixesRowsError("it assigns to a particular row")
        first = rows_in(first if isinstance(first, slice) else slice(first, first + 1 or None))
    if not MaskedValues(old, first).pairs_with(value):
        raise MixesRowsError("it assigns values to other rows than their own")
    mask = first[(..., *[None] * (old.ndim - first.ndim))] if old.ndim > first.ndim else first
    return np.where(mask, lift(_values_of(value)).astype(old.dtype), old)


def _with_entries(array: Traced, key: Any, value: Traced) -> Traced:
    """Return `array` with `value` at a constant key that takes every row."""
    target = indexing.getitem(array, key)
    filled = indexing.broadcast_to(value, target.shape)
    if filled.shape != target.shape:
        raise UntraceableError("it assigns an array of another shape")
    if key is ... or (isinstance(key, slice) and key == slice(None)):
        return filled
    if array.node.size > _MAX_ASSIGNED_ENTRIES:
        raise UntraceableError("it assigns to a part of a large array")
    positions = np.arange(array.node.size).reshape(array.full.shape)[key]
    entries = _entries(array.node)
    for position, entry in zip(np.ravel(positions), _entries(filled.node), strict=True):
        entries[position] = entry
    if all(entry.kind == "constant" for entry in entries):
        joined = constant([entry.value for entry in entries])
    else:
        joined = build.flattened(entries)
    return Traced(build.reshape(joined, array.node.shape), array.row_axis).typed(array.dtype)


def _entries(node: Node) -> list[Node]:
    """Return each entry as a node. Those of an earlier assignment are taken from its parts."""
    source = node.inputs[0] if node.kind == "view" else node
    if source.kind == "scatter" and len(source.inputs) == node.size:
        parts = [build.reshape(x, ()) for x in source.inputs if x.size == 1]
        if len(parts) == node.size and build.reshape(build.flattened(parts), node.shape) is node:
            return parts
    picked = (build.view(node, tuple(map(Coordinate, at)), ()) for at in np.ndindex(node.shape))
    return [_folded(entry) for entry in picked]


def _folded(entry: Node) -> Node:
    if entry.kind != "view" or len(entry.inputs) > 1 or entry.inputs[0].kind != "constant":
        return entry
    return constant(entry.inputs[0].value[*(at.offset for at in entry.detail)], entry.type)


def _piecewise(
    x: Any, condlist: object, funclist: Sequence[Any], *args: Any, **keywords: Any
) -> Traced:
    x = lift(x)
    masks = [
        lift(each).astype(bool)
        for each in (condlist if isinstance(condlist, list | tuple) else [condlist])
    ]
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(np.stack(masks), axis=0))
    result = indexing.full_like(x, 0)
    result.may_be_array = True
    for mask, piece in zip(masks, funclist, strict=True):
        result[mask] = piece(x[mask], *args, **keywords) if callable(piece) else piece
    return result


def _nonzero(mask: Traced) -> tuple[_Positions]:
    return (_Positions(mask.astype(bool)),)


def _where(condition: Any, *choices: Any) -> Any:
    return elementwise("where", condition, *choices) if choices else _nonzero(condition)


def _copyto(destination: Traced, source: Any, *, where: Any = True) -> None:
    write(destination, lift(np.where(where, source, destination)))


_RULES: dict[object, Callable[..., Any]] = {
    "getitem": _get,
    "setitem": _set,
    np.piecewise: _piecewise,
    np.where: _where,
    np.nonzero: _nonzero,
    np.copyto: _copyto,
}
RULES.update(_RULES)
