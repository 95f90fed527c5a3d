"""Evaluates a graph with NumPy. Each value carries its rows on an extra, last axis."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import ENTRIES, IndexMap, Node, Shape, ancestry
from downslope.graph.operations import OPERATIONS

Values = dict[Node, Any]


def evaluate(roots: Sequence[Node], values: Values, entries: int = 0) -> list[np.ndarray]:
    """Return the roots' values, given those of the inputs (and of any other nodes) in `values`.

    `entries` is the length to which sparse rows were padded.
    """
    known = dict(values)
    with np.errstate(all="ignore"):
        for node in _steps(tuple(roots), frozenset(values)):
            known[node] = _EVALUATORS[node.kind](node, known, entries)
    return [known[root] for root in roots]


def evaluate_variables(roots: Sequence[Node], values: Mapping[Node, Any]) -> list[np.ndarray]:
    """Evaluate a graph without rows, on plain arrays."""
    lifted = {node: np.asarray(value)[..., None] for node, value in values.items()}
    return [value[..., 0] for value in evaluate(roots, lifted)]


@graph_cache
def _steps(roots: tuple[Node, ...], given: frozenset[Node]) -> list[Node]:
    order = [node for node in ancestry(roots, lambda each: each not in given) if node not in given]
    needed = {source for node in order for source in _factors(node) or node.inputs} | set(roots)
    return [node for node in order if node in needed]


def _factors(node: Node) -> tuple[Node, ...]:
    """Return the factors of a sum of products, which `einsum` adds up without storing them."""
    if node.kind == "reduce" and node.detail.how == "sum":
        (source,) = node.inputs
        if source.kind == "map" and source.detail == "multiply":
            return source.inputs
    return ()


def _sized(shape: Shape, entries: int) -> Shape:
    return tuple(entries if n == ENTRIES else n for n in shape)


def _positions(mapping: IndexMap, shape: Shape, known: Values) -> tuple[Any, ...]:
    def term(key: int | Node) -> np.ndarray:
        if isinstance(key, Node):
            return known[key]
        return np.arange(shape[key]).reshape((-1,) + (1,) * (len(shape) - key))

    return tuple(offset + sum(term(key) * by for key, by in terms) for offset, terms in mapping)


def _view(node: Node, known: Values, entries: int) -> np.ndarray:
    source, shape = np.ascontiguousarray(known[node.inputs[0]]), _sized(node.shape, entries)
    if len(node.inputs) > 1:
        taken = source[*_positions(node.detail, shape, known), np.arange(source.shape[-1])]
        return np.broadcast_to(taken, (*shape, taken.shape[-1]))
    start, strides = 0, [0] * len(shape)
    for (offset, terms), stride in zip(node.detail, source.strides, strict=False):
        start += offset * stride
        for axis, by in terms:
            strides[axis] += by * stride
    full = (*shape, source.shape[-1])
    return np.ndarray(full, source.dtype, source, start, (*strides, source.strides[-1]))


def _reduce(node: Node, known: Values, _: int) -> np.ndarray:
    how, axes, over_rows, _upper = node.detail
    rank = len(node.inputs[0].shape)
    factors = [known[factor] for factor in _factors(node)]
    if factors:
        labelled = [x for each in factors for x in (each, range(rank + 1 - each.ndim, rank + 1))]
        kept = [axis for axis in range(rank + (not over_rows)) if axis not in axes]
        result = np.einsum(*labelled, kept)
    else:
        along = (*axes, rank) if over_rows else axes if how == "sum" else axes[0]
        result = getattr(known[node.inputs[0]], how)(along)
    return result[..., None] if over_rows else result


def _scatter(node: Node, known: Values, entries: int) -> np.ndarray:
    rows = max(known[source].shape[-1] for source in node.inputs)
    result = np.zeros((*_sized(node.shape, entries), 1 if node.over_rows else rows))
    row = np.zeros(rows, np.intp) if node.over_rows else np.arange(rows)
    for source, mapping in build.parts(node):
        values = known[source]
        positions = _positions(mapping, values.shape[:-1], known)
        if node.detail.tiles:
            places = [np.broadcast_to(each, (*values.shape[:-1], 1))[..., 0] for each in positions]
            result[*places] = values
        else:
            *places, values = np.broadcast_arrays(*positions, row, values)
            np.add.at(result, tuple(places), values)
    return result


def _opaque(node: Node, known: Values, _: int) -> np.ndarray:
    args = [_rows_first(known[x]) if x.per_row else known[x][..., 0] for x in node.inputs]
    result = node.detail.function(*args)
    return np.moveaxis(result, 0, -1) if node.per_row else np.asarray(result)[..., None]


def _rows_first(value: object) -> Any:
    return np.moveaxis(value, -1, 0) if isinstance(value, np.ndarray) else value


_EVALUATORS: dict[str, Callable[[Node, Values, int], np.ndarray]] = {
    "constant": lambda node, known, _: node.value[..., None],
    "map": lambda node, known, _: OPERATIONS[node.detail].function(
        *(known[x] for x in node.inputs)
    ),
    "view": _view,
    "reduce": _reduce,
    "scatter": _scatter,
    "opaque": _opaque,
}
