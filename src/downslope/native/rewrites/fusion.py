"""Decides where a product and a sum may become one instruction, which rounds only once.

The last bit matters where a value meets a jump or the edge of a domain: in NumPy `30*0.1 - 3` is
not positive and `0.7**2 - 0.7*0.7` has a root, and fused they differ. Whatever leads to such an
operation is computed as NumPy computes it.
"""

from collections.abc import Sequence

from downslope.graph.nodes import Node
from downslope.native.rewrites.products import is_guard, is_map, zero_tested

_CONTINUOUS_EVERYWHERE = frozenset(
    {
        *("add", "subtract", "multiply", "negative", "square", "float", "hypot"),
        *("absolute", "maximum", "minimum", "exp", "exp2", "expm1", "expit", "logaddexp"),
        *("sin", "cos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "erf", "erfc", "ndtr"),
    }
)


def unfused_nodes(order: Sequence[Node]) -> frozenset[Node]:
    """Return the nodes of an ancestry whose last bit a later operation could turn into a jump."""
    unfused: set[Node] = set()
    for node in reversed(order):
        if node.over_rows:  # The order of its terms changes its last bits anyway.
            continue
        if node in unfused or node.type == "index":
            unfused.update(node.inputs)
        elif node.kind == "map" and not zero_tested(node):  # Whatever uses such a test decides.
            unfused.update(_sensitive_inputs(node))
    return frozenset(unfused)


def _sensitive_inputs(node: Node) -> tuple[Node, ...]:
    if node.detail == "where":
        return () if is_guard(node) else node.inputs[:1]
    if node.detail == "divide":
        return () if is_away_from_zero(node.inputs[1]) else node.inputs[1:]
    if node.detail in _CONTINUOUS_EVERYWHERE:
        return tuple(source for source in node.inputs if source.type == "bool")
    return node.inputs


def is_away_from_zero(node: Node) -> bool:
    """Return whether this is a positive constant plus what cannot be negative, like `1 + x**2`."""
    return is_map(node, "add") and any(
        a.kind == "constant" and (a.value > 0).all() and is_map(b, "square", "exp", "absolute")
        for a, b in (node.inputs, node.inputs[::-1])
    )
