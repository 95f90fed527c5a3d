"""Finds parameters that belong to groups of rows, and sums their Hessian block by block.

In `a[g]*exp(-k*t) + c[g]`, no row involves two groups. So the Hessian has a small block for each
group on its diagonal, and a border for the shared parameters, such as k; the rest is zero.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import ZERO, Coordinate, Node
from downslope.graph.tracer import Traced
from downslope.methods.trust_region.sparsity import JacobianPiece, jacobian_pieces
from downslope.methods.trust_region.sums import (
    loss_derivatives,
    scattered_gradient,
    totals_of,
    without_unweighted_rows,
)
from downslope.problem.objective import RowGraph

MIN_BLOCK_SIZE = 150  # Parameters. A dense Hessian of fewer takes no longer, and can be whitened.
_MAX_SHARED, _MAX_BORDER_VALUES = 600, 1 << 25


class BlockLayout(NamedTuple):
    group: Node  # Each row's.
    shared: np.ndarray  # Entries of theta.
    # For each group, its entries of theta. One that it lacks, as a reference level does, is given
    # as the length of theta.
    local: np.ndarray
    shared_pieces: list[JacobianPiece]  # Their starts count among the shared entries.
    local_values: list[Traced]  # A row's derivative in each of its group's entries.


class BlockSums[T](NamedTuple):
    """As `sums.Sums`, with the Hessian in three parts."""

    totals: T
    gradient: T
    by_entry: T
    shared: T  # (shared, shared); only its upper triangle is summed.
    border: T  # (groups, local, shared)
    blocks: T  # (groups, local, local)


@graph_cache
def block_layout(graph: RowGraph) -> BlockLayout | None:
    """Return the layout by the groups that have the most parameters, if it is worth using."""
    sizes = [node.size for node in graph.variables]
    size = sum(sizes)
    if size < MIN_BLOCK_SIZE or graph.prediction.size > 1 or graph.loss.target == "none":
        return None
    lengths = dict(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
    by_array: dict[int, list[JacobianPiece]] = defaultdict(list)
    for piece in jacobian_pieces(graph):
        by_array[piece.start].append(piece)
    arrays_by_group: dict[Node, list[int]] = defaultdict(list)
    for start, pieces in by_array.items():
        if (lookup := pieces[0].lookup) and all(each.lookup == lookup for each in pieces):
            arrays_by_group[lookup.group].append(start)
    if not arrays_by_group:
        return None
    group, starts = max(arrays_by_group.items(), key=lambda x: sum(lengths[at] for at in x[1]))

    lookups = [lookup for start in starts if (lookup := by_array[start][0].lookup)]
    positions = np.arange(max(x.groups for x in lookups))[:, None] + [x.offset for x in lookups]
    exists = (positions >= 0) & (positions < [lengths[start] for start in starts])
    local = np.where(exists, positions + starts, size)
    shared = np.setdiff1d(np.arange(size), local)
    if len(shared) > min(_MAX_SHARED, size / 2) or local.size * len(shared) > _MAX_BORDER_VALUES:
        return None
    shared_pieces = [
        piece._replace(start=int(np.searchsorted(shared, start)))
        for start, pieces in by_array.items()
        if start not in starts
        for piece in pieces
    ]
    values = [Traced(build.add_all([x.values.node for x in by_array[start]])) for start in starts]
    return BlockLayout(group, shared, local, shared_pieces, values)


@graph_cache
def block_sums(graph: RowGraph) -> BlockSums[Node]:
    """Return the sums of l″·JᵀJ in its parts, with the loss and its gradient."""
    layout = block_layout(graph)
    assert layout is not None
    first, second = loss_derivatives(graph, for_steps=True)
    score = Traced(graph.weighted(first.node))
    factor = Traced(graph.weighted(second.node))[0, 0]
    pieces = [
        x._replace(values=without_unweighted_rows(graph, x.values)) for x in layout.shared_pieces
    ]
    local = [without_unweighted_rows(graph, each) for each in layout.local_values]
    group, (groups, width), count = (
        build.along(layout.group),
        layout.local.shape,
        len(layout.shared),
    )

    def summed(parts: Sequence[tuple[Traced, tuple[Coordinate, ...]]], *shape: int) -> Node:
        pairs = [(values.node, mapping) for values, mapping in parts]
        if not pairs:  # Nothing is shared.
            return ZERO
        return build.scatter(pairs, shape, True)

    shared = [
        ((factor * a.values)[:, None] * b.values, (a.place(0), b.place(1)))
        for a, b in itertools.product(pieces, repeat=2)
        if a.start <= b.start
    ]
    border = [
        (factor * value * piece.values, (group, Coordinate(i), piece.place(0)))
        for (i, value), piece in itertools.product(enumerate(local), pieces)
    ]
    blocks = [
        ((factor * a * b)[0], (group, Coordinate(i), Coordinate(j)))
        for (i, a), (j, b) in itertools.combinations_with_replacement(enumerate(local), 2)
    ]
    return BlockSums(
        totals_of(graph, first, second),
        *scattered_gradient(graph, score),
        summed(shared, count, count),
        summed(border, groups, width, count),
        summed(blocks, groups, width, width),
    )
