"""Constructors for each kind of node. They share, fold and merge as they build."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce as fold_left
from typing import Any

import numpy as np

from downslope.graph.nodes import (
    ONE,
    ROW_COUNT,
    ZERO,
    Coordinate,
    IndexMap,
    Node,
    Reduction,
    Scattering,
    Shape,
    Type,
    constant,
    make,
)
from downslope.graph.operations import EXACT, OPERATIONS

_MINUS_ONE = constant(-1)
_LARGEST_UNROLLED_POWER = 16
_INEXACT = {whole: name for name, whole in EXACT.items()}


def broadcast_shape(shapes: Iterable[Shape]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        if shape and shape != result:
            width = max(len(result), len(shape))
            left, right = ((1,) * (width - len(each)) + each for each in (result, shape))
            if any(1 not in (a, b) and a != b for a, b in zip(left, right, strict=True)):
                raise ValueError(f"shapes {result} and {shape} cannot be broadcast together")
            result = tuple(b if a == 1 else a for a, b in zip(left, right, strict=True))
    return result


def convert(node: Node, type: Type) -> Node:
    if node.type == type:
        return node
    if type == "bool":
        return apply("not_equal", node, ZERO)
    if node.kind == "constant":
        return constant(node.value, type)
    return make("map", "float", (node,), node.shape, "float", node.per_row)


def apply(name: str, *args: Node) -> Node:
    """Apply an elementwise operation, with NumPy's broadcasting."""
    operation = OPERATIONS[name]
    if name == "float":
        return convert(args[0], "float")
    if name == "index" and args[0].kind == "map" and args[0].detail == "float":
        args = (args[0].inputs[0], args[1])
    if name in _INEXACT and any(arg.type != "index" for arg in args):
        return _inexact(_INEXACT[name], *args)
    # Whole numbers must not pass through floats.
    if name not in _INEXACT and (name != "index" or args[0].type != "index"):
        args = tuple(convert(arg, type) for arg, type in zip(args, operation.takes, strict=True))
    if all(arg.kind == "constant" for arg in args):
        with np.errstate(all="ignore"):
            return constant(operation.function(*(arg.value for arg in args)), operation.gives)
    if name == "sqrt" and args[0].kind == "map" and args[0].detail == "square":
        return apply("absolute", *args[0].inputs)  # Methods know this corner.
    simpler = _simplify(name, *args) if len(args) == 2 else None
    if simpler is not None:
        return simpler
    shape = broadcast_shape(arg.shape for arg in args)
    return make("map", name, args, shape, operation.gives, any(arg.per_row for arg in args))


def _inexact(name: str, a: Node, b: Node) -> Node:
    """Apply an operation on whole numbers, after floats were substituted for some."""
    if name != "floor_divide":
        return apply(name, a, b)
    return apply("rint", apply("divide", apply("subtract", a, apply("remainder", a, b)), b))


def _simplify(name: str, a: Node, b: Node) -> Node | None:
    if name == "multiply":
        for factor, other in ((a, b), (b, a)):
            if factor is ONE:
                return other
            if factor is _MINUS_ONE:
                return apply("negative", other)
    elif name == "add" and a is ZERO:
        return b
    elif (name in ("add", "subtract") and b is ZERO) or (name == "divide" and b is ONE):
        return a
    elif name == "power" and b.kind == "constant" and not b.shape:
        return _small_power(a, float(b.value))
    return None


def _small_power(base: Node, exponent: float) -> Node | None:
    if not 0 < abs(exponent) <= _LARGEST_UNROLLED_POWER or (2 * exponent) % 1:
        return None
    if exponent < 0:
        return apply("divide", ONE, apply("power", base, constant(-exponent)))
    if exponent in (0.5, 1):
        return base if exponent == 1 else apply("sqrt", base)
    if exponent % 2 == 0:
        return apply("square", apply("power", base, constant(exponent / 2)))
    return apply("multiply", apply("power", base, constant(exponent - 1)), base)


def along(axis: Any) -> Coordinate:
    return Coordinate(0, ((axis, 1),))


def aligned(shape: Shape, target: Shape) -> IndexMap:
    """Return the mapping by which NumPy broadcasts `shape` to `target`."""
    pad = len(target) - len(shape)
    return tuple(Coordinate() if n == 1 else along(pad + axis) for axis, n in enumerate(shape))


def index_nodes(*mappings: IndexMap) -> tuple[Node, ...]:
    keys = (key for mapping in mappings for each in mapping for key, _ in each.terms)
    return tuple(dict.fromkeys(key for key in keys if isinstance(key, Node)))


def rekey(mapping: IndexMap, replace: Callable[[Any], Coordinate]) -> IndexMap:
    """Put a coordinate in place of each axis or index node."""
    result = []
    for offset, terms in mapping:
        strides: dict[int | Node, int] = {}
        for key, stride in terms:
            inner = replace(key)
            offset += stride * inner.offset
            for inner_key, inner_stride in inner.terms:
                strides[inner_key] = strides.get(inner_key, 0) + stride * inner_stride
        result.append(Coordinate(offset, tuple(strides.items())))
    return tuple(result)


def restrict(mapping: IndexMap, shape: Shape) -> IndexMap:
    """Return the part of a mapping that applies to a broadcast operand of `shape`."""
    tail = mapping[len(mapping) - len(shape) :]
    return tuple(Coordinate() if n == 1 else each for n, each in zip(shape, tail, strict=True))


def _without_unit_axes(mapping: IndexMap, shape: Shape) -> IndexMap:
    return rekey(
        mapping,
        lambda key: along(key) if isinstance(key, Node) or shape[key] != 1 else Coordinate(),
    )


def view(source: Node, mapping: IndexMap, shape: Shape) -> Node:
    """Return `result[i] = source[mapping(i)]`: a slice, transpose, broadcast or gather."""
    mapping = _without_unit_axes(mapping, shape)
    if source.kind == "view":
        outer = mapping
        mapping = rekey(
            source.detail,
            lambda key: (
                along(view(key, restrict(outer, key.shape), shape))
                if isinstance(key, Node)
                else outer[key]
            ),
        )
        source = source.inputs[0]
    if shape == source.shape and mapping == aligned(shape, shape):
        return source
    inputs = (source, *index_nodes(mapping))
    return make("view", mapping, inputs, shape, source.type, any(x.per_row for x in inputs))


def broadcast(source: Node, shape: Shape) -> Node:
    return source if source.shape == shape else view(source, aligned(source.shape, shape), shape)


def squeezed(shape: Shape) -> Shape:
    return tuple(n for n in shape if n != 1)


def reshape(source: Node, shape: Shape) -> Node:
    if source.shape == shape:
        return source
    if squeezed(source.shape) == squeezed(shape):
        axes = (axis for axis, n in enumerate(shape) if n != 1)
        return view(
            source,
            tuple(Coordinate() if n == 1 else along(next(axes)) for n in source.shape),
            shape,
        )
    if source.size != np.prod(shape):
        raise ValueError(f"cannot reshape {source.shape} into {shape}")
    if len(squeezed(source.shape)) > 1:
        source = scatter([(source, (_flat_position(source.shape),))], (source.size,), tiles=True)
    return view(reshape(source, (source.size,)), (_flat_position(shape),), shape)


def _flat_position(shape: Shape) -> Coordinate:
    return Coordinate(
        0, tuple((axis, int(np.prod(shape[axis + 1 :]))) for axis in range(len(shape)))
    )


def transpose(source: Node, order: Sequence[int]) -> Node:
    mapping = tuple(along(order.index(axis)) for axis in range(len(order)))
    return view(source, mapping, tuple(source.shape[axis] for axis in order))


def reduce(
    source: Node, how: Any, axes: Iterable[int], over_rows: bool = False, upper: bool = False
) -> Node:
    if over_rows and not source.per_row:  # As when rows pick from an array of one entry.
        return total(reduce(source, how, axes))
    axes = tuple(sorted(axes))
    shape = tuple(n for axis, n in enumerate(source.shape) if axis not in axes)
    source = convert(source, "float")
    type: Type = "index" if how.startswith("arg") else "float"
    if not over_rows and all(source.shape[axis] == 1 for axis in axes):
        return reshape(source, shape) if type == "float" else broadcast(constant(0, type), shape)
    if (
        how == "sum"
        and source.kind == "reduce"
        and source.detail == ("sum", source.detail.axes, False, False)
    ):
        inner, (source,) = source.detail.axes, source.inputs
        kept = [axis for axis in range(len(source.shape)) if axis not in inner]
        axes = tuple(sorted((*inner, *(kept[axis] for axis in axes))))
    detail = Reduction(how, axes, over_rows, upper)
    return make("reduce", detail, (source,), shape, type, source.per_row and not over_rows)


def total(source: Node, upper: bool = False) -> Node:
    """Return the sum over the rows of a batch."""
    if not source.per_row:
        return apply("multiply", source, ROW_COUNT)
    if source.kind == "scatter" and not source.detail.tiles:
        return scatter(parts(source), source.shape, over_rows=True)
    if source.kind == "view" and squeezed(source.shape) == squeezed(source.inputs[0].shape):
        inner = source.inputs[0]
        if reshape(inner, source.shape) is source:  # Look through unit axes, to merge with a sum.
            return reshape(total(inner, upper), source.shape)
    return reduce(source, "sum", (), over_rows=True, upper=upper)


def scatter(
    pieces: Sequence[tuple[Node, IndexMap]],
    shape: Shape,
    over_rows: bool = False,
    tiles: bool = False,
) -> Node:
    """Add up `result[mapping(i)] += values[i]` for each piece, starting from zeros."""
    mappings = tuple(_without_unit_axes(mapping, values.shape) for values, mapping in pieces)
    inputs = (*(convert(values, "float") for values, _ in pieces), *index_nodes(*mappings))
    has_rows = any(source.per_row for source in inputs)
    if over_rows and not has_rows:
        return total(scatter(pieces, shape))
    detail = Scattering(mappings, over_rows, tiles)
    return make("scatter", detail, inputs, shape, "float", has_rows and not over_rows)


def parts(node: Node) -> list[tuple[Node, IndexMap]]:
    """Return a scatter's values, each with its mapping."""
    return list(zip(node.inputs, node.detail.mappings, strict=False))


def concatenate(sources: Sequence[Node], axis: int) -> Node:
    if len({source.shape[:axis] + source.shape[axis + 1 :] for source in sources}) > 1:
        raise ValueError("arrays to be joined differ in shape")
    if len(sources) == 1:
        return sources[0]
    pieces, start = [], 0
    for source in sources:
        mapping = [along(each) for each in range(len(source.shape))]
        mapping[axis] = Coordinate(start, ((axis, 1),))
        pieces.append((source, tuple(mapping)))
        start += source.shape[axis]
    shape = sources[0].shape
    return scatter(pieces, (*shape[:axis], start, *shape[axis + 1 :]), tiles=True)


def add_all(terms: Sequence[Node]) -> Node:
    return fold_left(lambda a, b: apply("add", a, b), terms)


def opaque(function: object, inputs: Sequence[Node], shape: Shape) -> Node:
    """Return a node that calls back to Python; see `graph.opaque`."""
    return make("opaque", function, tuple(inputs), shape, "float", any(x.per_row for x in inputs))


def flattened(nodes: Sequence[Node], lead: int = 0) -> Node:
    """Lay arrays end to end along one axis, after the `lead` axes that they share."""
    flat = [reshape(x, (*x.shape[:lead], int(np.prod(x.shape[lead:])))) for x in nodes]
    return concatenate(flat, lead)
