"""Reverse-mode differentiation. A gradient is just more nodes."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import (
    ONE,
    ZERO,
    IndexMap,
    Node,
    Shape,
    ancestry,
    constant,
    dependents,
    variable,
)
from downslope.graph.opaque import ColumnFunction
from downslope.graph.operations import OPERATIONS
from downslope.graph.rewrite import substitute
from downslope.graph.tracer import Traced, lift


def gradient(
    output: Node, sources: Sequence[Node], seed: Node = ONE, *, summed: bool = False
) -> list[Node]:
    """Return the derivatives of `(seed * output).sum()` with respect to each source, for one row.

    With `summed`, they are added up over the rows. A seed may have extra leading axes, which the
    results keep: an identity matrix gives the Jacobian.
    """
    lead = seed.shape[: max(0, len(seed.shape) - len(output.shape))]
    return _Sweep(output, sources, lead, summed).run(build.broadcast(seed, lead + output.shape))


def jacobian(output: Node, sources: Sequence[Node]) -> list[Node]:
    """Return, for each source, one row's derivatives, of shape `output.shape + source.shape`."""
    return gradient(output, sources, constant(np.eye(output.size).reshape(output.shape * 2)))


class _Sweep:
    """One pass backwards through a graph. A *share* is one term of a node's cotangent."""

    def __init__(self, output: Node, sources: Sequence[Node], lead: Shape, summed: bool) -> None:
        self.output, self.sources, self.lead, self.summed = output, sources, lead, summed
        self.leaves = set(sources)
        self.order = ancestry([output], lambda node: node not in self.leaves)
        self.varying = {node for node in dependents(self.order, sources) if node.type == "float"}
        self.finite: dict[Node, bool] = {}
        # Each share comes with whether it is one row's and must still be summed over the batch.
        self.shares: dict[Node, list[tuple[Node, bool]]] = defaultdict(list)
        self.unbounded: set[Node] = set()  # Nodes whose cotangent may be infinite.

    def run(self, seed: Node) -> list[Node]:
        self.shares[self.output].append((seed, self.summed and not self.output.per_row))
        for node in reversed(self.order):
            if node in self.varying and node in self.shares and node not in self.leaves:
                for source, share in self.pull_back(node, self.cotangent(node)):
                    crosses = self.summed and node.per_row and not source.per_row
                    self.shares[source].append((share, crosses))
                    if node in self.unbounded:
                        self.unbounded.add(source)
        return [self.cotangent(source) for source in self.sources]

    def cotangent(self, node: Node) -> Node:
        """Add up a node's shares, alike ones first, so that there are few sums and scatters."""
        shape = self.lead + node.shape
        alike: dict[tuple, list[Node]] = defaultdict(list)
        for share, crosses in self.shares[node]:
            adds_up = share.kind == "scatter" and not share.detail.tiles
            alike[share.shape, crosses, adds_up and ("scatter", share.over_rows)].append(share)
        terms = []
        for (wide, crosses, scatters), shares in alike.items():
            if scatters:
                pieces = [piece for share in shares for piece in build.parts(share)]
                term = build.scatter(pieces, wide, over_rows=scatters[1])
            else:
                term = build.add_all(shares)
            term = self.unbroadcast(term, shape)
            terms.append(build.total(term) if crosses else term)
        return build.add_all(terms) if terms else build.broadcast(ZERO, shape)

    def unbroadcast(self, share: Node, shape: Shape) -> Node:
        start, own = len(self.lead), shape[len(self.lead) :]
        padded = (1,) * (len(share.shape) - len(shape)) + own
        axes = [start + axis for axis, n in enumerate(padded) if n != share.shape[start + axis]]
        return build.reshape(build.reduce(share, "sum", axes), shape)

    def pull_back(self, node: Node, cotangent: Node) -> Iterator[tuple[Node, Node]]:
        """Yield each varying input of a node, with its share of the node's cotangent."""
        if isinstance(node.detail, ColumnFunction):
            yield from self.through_columns(node, cotangent)
            return
        through: Callable[[Node, int, Node], Node | None] = {
            "map": self.through_map,
            "view": self.through_view,
            "scatter": self.through_scatter,
            "reduce": self.through_reduce,
            "opaque": self.through_opaque,
        }[node.kind]
        for position, source in enumerate(node.inputs):
            if source in self.varying:
                share = through(node, position, cotangent)
                if share is not None:
                    yield source, share

    def through_map(self, node: Node, position: int, cotangent: Node) -> Node | None:
        rule = OPERATIONS[node.detail].partials[position]
        if rule is None:
            return None
        partial = lift(rule(Traced(node), *map(Traced, node.inputs))).node
        if partial.type == "bool":
            return build.apply("where", partial, cotangent, ZERO)
        # Zero wins over infinity and NaN: sqrt(d*t) at t = 0, or a root that `where` guards.
        product = build.apply("multiply", cotangent, partial)
        if node in self.unbounded and partial.kind != "constant":
            product = build.apply("where", partial, product, ZERO)
        if not self.is_finite(partial):
            product = build.apply("where", cotangent, product, ZERO)
            if node.detail not in ("exp", "multiply", "square"):  # Theirs are finite if they are.
                self.unbounded.add(node.inputs[position])
        return product

    def is_finite(self, root: Node) -> bool:
        """Return whether a value stays finite for finite inputs of ordinary size."""
        for node in ancestry([root], lambda each: each not in self.finite):
            if node not in self.finite:
                growth = OPERATIONS[node.detail].growth if node.kind == "map" else "tame"
                tame = growth == "tame" and all(self.finite[source] for source in node.inputs)
                if node.kind == "constant":
                    tame = bool(np.isfinite(node.value).all())
                self.finite[node] = tame or growth == "bounded"
        return self.finite[root]

    def with_lead(self, mapping: IndexMap) -> IndexMap:
        count = len(self.lead)
        shifted = build.rekey(
            mapping, lambda key: build.along(key if isinstance(key, Node) else key + count)
        )
        return (*map(build.along, range(count)), *shifted)

    def through_view(self, node: Node, _: int, cotangent: Node) -> Node:
        mapping, shape = self.with_lead(node.detail), self.lead + node.inputs[0].shape
        whole = {build.along(axis): axis for axis in range(len(cotangent.shape))}
        kept = [whole.get(each) for each, n in zip(mapping, shape, strict=True) if n != 1]
        axes = [axis for axis in kept if axis is not None]
        extents = tuple(cotangent.shape[axis] for axis in axes)
        if len(set(axes)) < len(kept) or extents != build.squeezed(shape):
            return build.scatter([(cotangent, mapping)], shape)
        # Only a transpose and a broadcast, whose reverse needs no scatter.
        summed = build.reduce(cotangent, "sum", set(range(len(cotangent.shape))) - set(axes))
        return build.reshape(build.transpose(summed, [sorted(axes).index(a) for a in axes]), shape)

    def through_scatter(self, node: Node, position: int, cotangent: Node) -> Node:
        mapping = self.with_lead(node.detail.mappings[position])
        return build.view(cotangent, mapping, self.lead + node.inputs[position].shape)

    def through_reduce(self, node: Node, _: int, cotangent: Node) -> Node:
        (source,), (how, axes, *_) = node.inputs, node.detail
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(source.shape))
        spread = build.broadcast(
            build.reshape(cotangent, self.lead + kept), self.lead + source.shape
        )
        if how == "sum":
            return spread
        counting = constant(np.arange(source.shape[axes[0]]))
        positions = build.view(counting, (build.along(axes[0]),), source.shape)
        winner = build.reshape(build.reduce(source, f"arg{how}", axes), kept)
        return build.apply("where", build.apply("equal", positions, winner), spread, ZERO)

    def through_opaque(self, node: Node, position: int, cotangent: Node) -> Node:
        share = self.contracted(cotangent, node.detail.slopes(node, position))
        return build.reshape(share, self.lead + node.inputs[position].shape)

    def through_columns(self, node: Node, cotangent: Node) -> Iterator[tuple[Node, Node]]:
        """Go straight to the sources, by forward derivatives, since other rows have a part."""
        reached = set(ancestry([node], lambda each: each not in self.leaves))
        sources = [source for source in self.sources if source in reached]
        if any(source.per_row for source in sources):
            raise ValueError("The model combines rows, so it has no slope in one row's input.")
        for group in [sources] if node.detail.shares_work else [[x] for x in sources]:
            varying = dependents(self.order, group)
            tangents = [_tangent(x, group) if x in varying else None for x in node.inputs]
            shares, end = Traced(self.contracted(cotangent, node.detail.tangent(node, tangents))), 0
            for source in group:
                share = shares[..., end : (end := end + source.size)].node
                yield source, build.reshape(share, self.lead + source.shape)

    def contracted(self, cotangent: Node, slopes: Node) -> Node:
        """Return the product of a cotangent and slopes of shape `(k, *shape)`, as `(*lead, k)`."""
        start = len(self.lead)
        spread = build.reshape(cotangent, (*self.lead, 1, *slopes.shape[1:]))
        products = build.apply("where", spread, build.apply("multiply", spread, slopes), ZERO)
        return build.reduce(products, "sum", range(start + 1, len(products.shape)))


def _tangent(node: Node, sources: Sequence[Node]) -> Node:
    """Return the derivatives in each entry of the sources, which come on the first axis."""
    if node.size <= sum(source.size for source in sources):
        rank = len(node.shape)
        return build.transpose(build.flattened(jacobian(node, sources), rank), [rank, *range(rank)])
    # A gradient is linear in its seed, and its own Jacobian in that seed is the transpose.
    seed = variable("seed", node.shape)
    (found,) = jacobian(build.flattened(gradient(node, sources, seed)), [seed])
    return substitute([found], {seed: build.broadcast(ONE, node.shape)})[0]
