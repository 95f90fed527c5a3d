"""Finds sparse updates that need no array for the gradient, which would double the cache misses."""

from collections.abc import Sequence

from downslope.graph import build
from downslope.graph.nodes import ENTRIES, IndexMap, Node, ancestry
from downslope.graph.tracer import Traced


def as_increments(
    scattered: Node, updates: Sequence[tuple[Node, Node]], tables: set[Node]
) -> tuple[Node, IndexMap] | None:
    """Return what to add where, if the one update is `variable - number * scattered`.

    `tables` are the variables that change while the increments are computed.
    """
    if len(updates) != 1 or scattered.kind != "scatter":
        return None
    ((variable, new),), ((values, mapping), *others) = updates, build.parts(scattered)
    if others or ENTRIES not in values.shape:
        return None
    recomputed = ancestry([values], lambda node: node.kind in ("map", "view"))
    if any(node.size > 1 or node in tables for node in recomputed):
        return None
    if new.kind != "map" or new.detail != "subtract" or new.inputs[0] is not variable:
        return None
    factor = _factor_of(scattered, new.inputs[1])
    return None if factor is None else ((-factor * Traced(values)).node, mapping)


def _factor_of(array: Node, product: Node) -> Traced | float | None:
    """Return the number by which `product` multiplies `array`, if that is all that it does."""
    if product is array:
        return 1.0
    if product.kind == "map" and product.detail == "multiply":
        for number, rest in (product.inputs, product.inputs[::-1]):
            if not number.shape and (factor := _factor_of(array, rest)) is not None:
                return Traced(number) * factor
    return None
