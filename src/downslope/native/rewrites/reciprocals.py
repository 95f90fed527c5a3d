"""Turns divisions into products with a reciprocal that is computed less often, or anyway."""

from collections.abc import Sequence

from downslope.graph import build
from downslope.graph.nodes import ONE, Node, ancestry
from downslope.graph.rewrite import rebuild
from downslope.native.rewrites.fusion import is_away_from_zero, unfused_nodes
from downslope.native.rewrites.products import is_map


def with_reciprocals(roots: Sequence[Node]) -> list[Node]:
    """Rewrite each such quotient, unless its last bit matters."""
    order, new = ancestry(roots), dict[Node, Node]()
    quotients = [x for x in order if is_map(x, "divide") and x.per_row]
    if not quotients:
        return list(roots)
    inverted = {x.inputs[1] for x in quotients if x.inputs[0] is ONE}
    cheaper = {
        x
        for x in quotients
        if not (divisor := x.inputs[1]).per_row
        or (divisor in inverted and is_away_from_zero(divisor))
    } - unfused_nodes(order)
    for old in order:
        if old in cheaper:
            dividend, divisor = (new[x] for x in old.inputs)
            new[old] = build.apply("multiply", dividend, build.apply("divide", ONE, divisor))
        else:
            new[old] = rebuild(old, new)
    return [new[root] for root in roots]
