"""Tracing of slices, gathers and the functions that rearrange an array's axes."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from downslope.graph import build
from downslope.graph.errors import MixesRowsError, UntraceableError
from downslope.graph.nodes import Coordinate, Node, constant
from downslope.graph.stand_ins import ROWS, RULES
from downslope.graph.tracer import Traced, align, lift


def _checked_index(positions: Node, extent: int) -> Node:
    if positions.type == "bool":
        raise UntraceableError("it selects with a mask; np.where can be traced")
    if positions.kind == "constant":
        np.empty(extent, bool)[positions.value.astype(int)]  # NumPy's own error if out of range.
    return build.apply("index", positions, constant(extent))


def look_up(table: Traced, position: Traced) -> Traced:
    """Return `table[position]`, for a position that is known to be in range."""
    index = build.apply("clamp", position.node, constant(len(table)))
    return Traced(build.view(table.node, (build.along(index),), index.shape), position.row_axis)


def _spelled_out(key: object, ndim: int) -> list[Any]:
    items = list(key) if isinstance(key, tuple) else [key]
    if not any(item is Ellipsis for item in items):
        items.append(Ellipsis)
    spare = ndim - sum(item is not None and item is not Ellipsis for item in items)
    if spare < 0:
        raise IndexError("too many indices")
    return [each for item in items for each in ([slice(None)] * spare if item is ... else [item])]


def getitem(array: Traced, key: object) -> Traced:
    items, source = _spelled_out(key, array.ndim), array.full
    if any(isinstance(item, bool | np.bool_) for item in items):
        raise UntraceableError("it selects with a mask; np.where can be traced")
    fancy = [i for i, item in enumerate(items) if item is not None and not isinstance(item, slice)]
    gathered = [i for i in fancy if not isinstance(items[i], int | np.integer)]
    indices, index_rows = align([items[i] for i in gathered])
    block = build.broadcast_shape(index.shape for index in indices)
    # NumPy puts the gathered axes where the indices stand, or first if those stand apart.
    block_at = fancy[0] if gathered and fancy[-1] - fancy[0] == len(fancy) - 1 else 0

    shape: list[int] = []
    mapping: list[Coordinate] = []
    row_axis, block_end = None, 0
    for position, item in enumerate(items):
        if position == block_at:
            if index_rows is not None:
                row_axis = len(shape) + index_rows
            shape.extend(block)
            block_end = len(shape)
        if item is None:
            shape.append(1)
        elif len(mapping) == array.row_axis:
            if not isinstance(item, slice) or item != slice(None) or index_rows is not None:
                raise MixesRowsError("it picks out particular rows")
            row_axis = len(shape)
            mapping.append(Coordinate())
        elif isinstance(item, slice):
            taken = range(source.shape[len(mapping)])[item]
            if not taken:
                raise UntraceableError("it takes an empty slice")
            mapping.append(Coordinate(taken.start, ((len(shape), taken.step),)))
            shape.append(len(taken))
        elif position in gathered:
            index = indices[gathered.index(position)]
            mapping.append(build.along(_checked_index(index, source.shape[len(mapping)])))
        else:
            mapping.append(Coordinate(range(source.shape[len(mapping)])[item]))

    def padded(key: object) -> Coordinate:
        if isinstance(key, Node):
            key = build.reshape(key, key.shape + (1,) * (len(shape) - block_end))
        return build.along(key)

    node = build.view(source, build.rekey(tuple(mapping), padded), tuple(shape))
    result = Traced(node, row_axis)
    result.may_be_array = key is ... or (isinstance(key, tuple) and any(x is ... for x in key))
    is_view = not gathered and (result.ndim or result.may_be_array)
    result.origin = array, key
    return result.sharing_with(array) if is_view else result.typed(array.dtype)


def take(array: Any, indices: object, axis: int | None = None) -> Any:
    array = lift(array)
    if axis is None:
        return ravel(array)[indices]
    return array[(slice(None),) * normalize_axis_index(axis, array.ndim) + (indices,)]


def take_along_axis(array: Any, indices: object, axis: int = -1) -> Traced:
    (table, positions), row_axis = align([array, indices])
    axis = Traced(table, row_axis).own_axis(axis)
    others = (*table.shape[:axis], 1, *table.shape[axis + 1 :])
    shape = build.broadcast_shape([others, positions.shape])
    mapping = list(build.aligned(others, shape))
    mapping[axis] = build.along(_checked_index(positions, table.shape[axis]))
    return Traced(build.view(table, tuple(mapping), shape), row_axis)


def transpose(array: Any, axes: Sequence[int] | None = None) -> Traced:
    array = lift(array)
    order = normalize_axis_tuple(range(array.ndim)[::-1] if axes is None else axes, array.ndim)
    row_axis = None if array.row_axis is None else order.index(array.row_axis)
    return Traced.from_full(build.transpose(array.full, order), row_axis).sharing_with(array)


def moveaxis(array: Traced, source: int, destination: int) -> Traced:
    order = list(range(array.ndim))
    order.insert(normalize_axis_index(destination, array.ndim), order.pop(source))
    return transpose(array, order)


def swapaxes(array: Traced, first: int, second: int) -> Traced:
    order = list(range(array.ndim))
    order[first], order[second] = order[second], order[first]
    return transpose(array, order)


def reshape(array: Traced, shape: Any) -> Traced:
    extents = list(extents_of(shape))
    row_axis = None
    if array.row_axis is not None:
        row_axis = extents.index(ROWS if ROWS in extents else -1)
        extents[row_axis] = 1
    extents = [operator.index(extent) for extent in extents]
    if -1 in extents:
        extents[extents.index(-1)] = array.node.size // -math.prod(extents)
    same_split = math.prod(extents[:row_axis]) == math.prod(array.node.shape[: array.row_axis])
    if row_axis is not None and not (same_split and math.prod(extents) == array.node.size):
        raise UntraceableError("it reshapes across rows")
    return Traced.from_full(build.reshape(array.full, tuple(extents)), row_axis).sharing_with(array)


def ravel(array: Traced) -> Traced:
    return reshape(array, -1)


def expand_dims(array: Any, axis: Any) -> Traced:
    array = lift(array)
    ndim = array.ndim + np.size(axis)
    added = normalize_axis_tuple(axis, ndim)
    return array[tuple(None if each in added else slice(None) for each in range(ndim))]


def squeeze(array: Traced, axis: Any = None) -> Traced:
    unit = [each for each, extent in enumerate(array.shape) if extent == 1]
    dropped = unit if axis is None else normalize_axis_tuple(axis, array.ndim)
    return reshape(array, [n for each, n in enumerate(array.shape) if each not in dropped])


def extents_of(shape: Any) -> tuple[Any, ...]:
    """Return a shape as a tuple, in which `ROWS` stands for `len(x)` too."""
    count = lift(ROWS).node
    return tuple(
        ROWS if n is ROWS or (isinstance(n, Traced) and n.node is count) else operator.index(n)
        for n in (shape if isinstance(shape, list | tuple) else [shape])
    )


def broadcast_to(array: Any, shape: Any) -> Traced:
    array, shape = lift(array), extents_of(shape)
    if shape.count(ROWS) > 1:
        raise UntraceableError("it pairs every row with every other")
    fixed = tuple(extent for extent in shape if extent is not ROWS)
    like = Traced(build.broadcast(constant(0), fixed), shape.index(ROWS) if ROWS in shape else None)
    (node, _), row_axis = align([array, like])
    node = build.broadcast(node, build.broadcast_shape([node.shape, fixed]))
    return Traced(node, row_axis).sharing_with(array)


def full_like(
    like: object,
    fill_value: object,
    dtype: DTypeLike | None = None,
    *,
    subok: bool = True,
    shape: Any = None,
) -> Any:
    like = lift(like)
    filled = broadcast_to(fill_value, like.shape if shape is None else shape)
    return filled.astype(like.dtype if dtype is None else dtype)


def _filled_with(value: int) -> Callable[..., Any]:
    return lambda like, *args, **keywords: full_like(like, value, *args, **keywords)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> Traced:
    lifted = [lift(array) for array in arrays]
    if len({(array.ndim, array.row_axis) for array in lifted}) > 1:
        raise UntraceableError("it joins arrays with rows to arrays without")
    nodes = [array.node for array in lifted]
    return Traced(build.concatenate(nodes, lifted[0].own_axis(axis)), lifted[0].row_axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> Traced:
    return concatenate([expand_dims(array, axis) for array in arrays], axis)


def _at_least(array: Any, ndim: int) -> Traced:
    array = lift(array)
    return array[(None,) * max(0, ndim - array.ndim)]


def _as_columns(array: Any) -> Traced:
    array = _at_least(array, 1)
    return array[:, None] if array.ndim == 1 else array


_RULES: dict[object, Callable[..., Any]] = {
    np.take: take,
    np.take_along_axis: take_along_axis,
    np.transpose: transpose,
    np.moveaxis: moveaxis,
    np.swapaxes: swapaxes,
    np.reshape: reshape,
    np.ravel: ravel,
    np.expand_dims: expand_dims,
    np.squeeze: squeeze,
    np.broadcast_to: broadcast_to,
    np.concatenate: concatenate,
    np.stack: stack,
    np.column_stack: lambda arrays: concatenate([_as_columns(each) for each in arrays], 1),
    np.vstack: lambda arrays: concatenate([_at_least(each, 2) for each in arrays]),
    np.hstack: lambda arrays: concatenate(
        [_at_least(each, 1) for each in arrays], int(np.ndim(arrays[0]) > 1)
    ),
    np.atleast_1d: lambda array: _at_least(array, 1),
    np.atleast_2d: lambda array: _at_least(array, 2),
    np.flip: lambda array, axis=None: array[
        tuple(
            slice(None, None, -1 if axis is None or each == axis % array.ndim else None)
            for each in range(array.ndim)
        )
    ],
    np.shape: lambda array: array.shape,
    np.ndim: lambda array: array.ndim,
    np.size: lambda array: array.size,
    np.copy: lambda array: Traced(array.node, array.row_axis),
    np.full_like: full_like,
    np.empty_like: _filled_with(0),
    np.zeros_like: _filled_with(0),
    np.ones_like: _filled_with(1),
}
RULES.update(_RULES)
