"""Rewrites of whole graphs: substitution, and narrowing a minimum to the entry that attains it."""

from collections import Counter
from collections.abc import Iterable
from functools import cache

from downslope.graph import build
from downslope.graph.nodes import Coordinate, IndexMap, Node, Shape, ancestry


def rebuild(node: Node, new: dict[Node, Node]) -> Node:
    """Return the same operation on the new inputs."""
    inputs = [new[source] for source in node.inputs]
    if inputs == list(node.inputs):
        return node

    def moved(mapping: IndexMap) -> IndexMap:
        return build.rekey(mapping, lambda key: build.along(new.get(key, key)))

    match node.kind:
        case "map":
            return build.apply(node.detail, *inputs)
        case "view":
            return build.view(inputs[0], moved(node.detail), node.shape)
        case "reduce":
            return build.reduce(inputs[0], *node.detail)
        case "scatter":
            pieces = [(new[values], moved(mapping)) for values, mapping in build.parts(node)]
            return build.scatter(pieces, node.shape, node.detail.over_rows, node.detail.tiles)
    return build.opaque(node.detail, inputs, node.shape)


def substitute(roots: Iterable[Node], replacements: dict[Node, Node]) -> list[Node]:
    roots = list(roots)
    new = dict(replacements)
    for node in ancestry(roots, lambda each: each not in replacements):
        if node not in new:
            new[node] = rebuild(node, new)
    return [new[root] for root in roots]


def pick(root: Node, mapping: IndexMap, shape: Shape, opened: set[Node]) -> Node:
    """Return a view of `root` that computes only the entries it takes, of the nodes in `opened`."""

    @cache
    def push(node: Node, mapping: IndexMap, shape: Shape) -> Node:
        if node in opened and build.index_nodes(mapping):
            if node.kind == "map":
                args = (push(x, build.restrict(mapping, x.shape), shape) for x in node.inputs)
                return build.apply(node.detail, *args)
            if node.kind == "reduce" and node.detail.how == "sum" and not node.over_rows:
                return through_sum(node, mapping, shape)
        return build.view(node, mapping, shape)

    def through_sum(node: Node, mapping: IndexMap, shape: Shape) -> Node:
        (source,), summed = node.inputs, node.detail.axes
        wide = shape + tuple(source.shape[axis] for axis in summed)

        def widened(key: int | Node) -> Coordinate:
            if isinstance(key, Node):
                key = build.reshape(key, key.shape + (1,) * len(summed))
            return build.along(key)

        kept = iter(build.rekey(mapping, widened))
        inner = tuple(
            build.along(len(shape) + summed.index(axis)) if axis in summed else next(kept)
            for axis in range(len(source.shape))
        )
        return build.reduce(push(source, inner, wide), "sum", range(len(shape), len(wide)))

    return push(root, mapping, shape)


def narrow_extrema(root: Node) -> Node:
    """Turn each `min` or `max` into a gather at its position, so the gradient skips the losers.

    Where the candidates have other uses, they all need a gradient anyway and nothing is gained.
    """
    order = ancestry([root])
    uses = Counter(source for node in order for source in node.inputs)
    new: dict[Node, Node] = {}
    for old in order:
        node = new[old] = rebuild(old, new)
        is_extremum = node.kind == "reduce" and node.detail.how in ("min", "max")
        if is_extremum and node.per_row and uses[old.inputs[0]] == 1:
            (source,), (axis,) = node.inputs, node.detail.axes
            mapping = [build.along(kept) for kept in range(len(node.shape))]
            mapping.insert(axis, build.along(build.reduce(source, f"arg{node.detail.how}", [axis])))
            opened = {each for each in ancestry([source]) if each.per_row}
            new[old] = pick(source, tuple(mapping), node.shape, opened)
    return new[root]
