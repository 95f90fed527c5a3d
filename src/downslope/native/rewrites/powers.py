"""Splits each power of a row's value in two: its base's logarithm, and the rest.

The halves each fit in registers, and the power's derivative uses the same logarithm.
"""

from collections.abc import Sequence

from downslope.graph.nodes import Node, ancestry, make
from downslope.graph.rewrite import rebuild


def with_shared_logarithms(roots: Sequence[Node]) -> list[Node]:
    """Rewrite a float64 graph. The new operations are known only to `lowering`."""
    order, new = ancestry(roots), dict[Node, Node]()
    bases = {x.inputs[0] for x in order if x.kind == "map" and x.detail == "power"}
    for old in order:
        node = new[old] = rebuild(old, new)
        is_sharer = old.kind == "map" and old.detail in ("power", "log")
        if is_sharer and old.inputs[0] in bases and old.inputs[0].per_row:
            base = node.inputs[0]
            high, low = (_like(base, f"log, {part}", base) for part in ("high", "low"))
            parts = (high, low) if old.detail == "power" else (high,)
            new[old] = _like(node, f"{old.detail}, from parts", *node.inputs, *parts)
    return [new[root] for root in roots]


def _like(node: Node, operation: str, *inputs: Node) -> Node:
    return make("map", operation, inputs, node.shape, "float", node.per_row)
