"""Turns the constants that vary from one fit of a model to the next into run-time inputs.

A loop such as `for T in temperatures: fit(lambda x, a: a * exp(-x / T), ...)` traces graphs that
differ only in a number. From the second on they become one graph, and share its machine code.
"""

from typing import NamedTuple

import numpy as np

from downslope.graph.caching import bounded_insert
from downslope.graph.nodes import Node, ancestry, variable
from downslope.graph.rewrite import substitute


class Generalised(NamedTuple):
    """A graph, and the values of the inputs that stand in for its constants."""

    node: Node
    constants: dict[Node, np.ndarray]


# For each outline of a graph, a hash of each constant that has not yet varied, and else None.
# Any constant may become an input, so a collision does no harm, and hashes keep nothing alive.
_steady: dict[int, list[int | None]] = {}


def generalised(root: Node, source: object) -> Generalised:
    """Replace the constants that have had other values in graphs like this, from this source."""
    order = ancestry([root])
    extents = {x.inputs[1] for x in order if x.kind == "map" and x.detail == "index"}
    constants = [
        x for x in order if x.kind == "constant" and x.type == "float" and x not in extents
    ]
    if not constants:
        return Generalised(root, {})
    place, blanked = {node: at for at, node in enumerate(order)}, set(constants)
    outline = [(x in blanked or x.detail, x.shape, *map(place.get, x.inputs)) for x in order]
    key, hashes = hash((source, *outline)), [hash(x.detail) for x in constants]
    earlier = _steady.get(key, hashes)
    steady = [new if new == old else None for new, old in zip(hashes, earlier, strict=False)]
    bounded_insert(_steady, key, steady)
    inputs = {
        node: variable(f"constant {at}", node.shape)
        for at, (node, kept) in enumerate(zip(constants, steady, strict=False))
        if kept is None
    }
    if not inputs:
        return Generalised(root, {})
    (general,) = substitute([root], inputs)
    return Generalised(general, {new: old.value for old, new in inputs.items()})
