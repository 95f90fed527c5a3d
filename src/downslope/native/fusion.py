"""Decides where a product and a sum may become one instruction, which rounds only once.

The last bit matters where a value meets a jump or the edge of a domain: in NumPy `30*0.1 - 3` is
not positive and `0.7**2 - 0.7*0.7` has a root, and fused they differ. Whatever leads to such an
operation is computed as NumPy computes it.
"""

from collections.abc import Sequence

from downslope.graph.nodes import ZERO, Node

_CONTINUOUS_EVERYWHERE = frozenset(
    {
        *("add", "subtract", "multiply", "negative", "square", "float", "hypot"),
        *("absolute", "maximum", "minimum", "exp", "exp2", "expm1", "expit", "logaddexp"),
        *("sin", "cos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "erf", "erfc", "ndtr"),
    }
)


def unfused_nodes(order: Sequence[Node]) -> frozenset[Node]:
    """The nodes of an ancestry whose last bit a later operation could turn into a jump."""
    unfused: set[Node] = set()
    guards = {x.inputs[0] for x in order if _guards_a_product(x)}
    for node in reversed(order):
        if node.over_rows:  # The order of its terms changes its last bits anyway.
            continue
        if node in unfused or node.type == "index":
            unfused.update(node.inputs)
        elif node.kind == "map" and node not in guards:
            unfused.update(_sensitive_inputs(node))
    return frozenset(unfused)


def _sensitive_inputs(node: Node) -> tuple[Node, ...]:
    if node.detail == "where":
        return () if _guards_a_product(node) else node.inputs[:1]
    if node.detail == "divide":
        return node.inputs[1:]
    if node.detail in _CONTINUOUS_EVERYWHERE:
        return tuple(source for source in node.inputs if source.type == "bool")
    return node.inputs


def _is_zero_test(node: Node) -> bool:
    return node.kind == "map" and node.detail == "not_equal" and node.inputs[1] is ZERO


def _guards_a_product(node: Node) -> bool:
    """Whether this is a derivative's `where(a != 0, a*b, 0)`, which is continuous in `a`."""
    if node.kind != "map" or node.detail != "where":
        return False
    condition, product, otherwise = node.inputs
    if otherwise is not ZERO or not _is_zero_test(condition):
        return False
    if _guards_a_product(product):
        product = product.inputs[1]
    is_product = product.kind == "map" and product.detail == "multiply"
    return is_product and condition.inputs[0] in product.inputs
