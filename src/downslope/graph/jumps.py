"""Has NumPy's own routines compute what decides a jump in the data, as in `log(x) >= log(3)`.

Machine code has other routines, and multiplies powers out. They differ from NumPy's in the last
bit, which puts a row that lies on a threshold on its other side.
"""

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, ancestry, constant, dependents
from downslope.graph.operations import AS_NUMPY
from downslope.graph.rewrite import rebuild

type Power = tuple[Node, float]

_JUMPS = frozenset(
    {
        *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
        *("floor", "ceil", "trunc", "rint", "sign", "remainder", "fmod", "index"),
    }
)
_EXACT_POWERS = (1, 2, -1, 0.5)  # NumPy does not call `pow` for these either.


@graph_cache
def with_exact_jumps(roots: tuple[Node], parameters: tuple[Node, ...]) -> Node:
    """Return a graph whose jumps, where no parameter moves them, fall as they do in NumPy."""
    order = ancestry(roots)
    moving = dependents(order, parameters)
    jumps = [x for x in order if x.kind == "map" and x.detail in _JUMPS and x not in moving]
    exact: dict[Node, Node] = {}
    powers: dict[Node, Power] = {}
    for node in ancestry(jumps):
        base, exponent = powers[node] = _as_power(node, powers)
        if exponent not in _EXACT_POWERS:
            exact[node] = build.apply(AS_NUMPY["power"], exact[base], constant(exponent))
        elif node.kind == "map" and node.detail in AS_NUMPY:
            exact[node] = build.apply(AS_NUMPY[node.detail], *(exact[x] for x in node.inputs))
        else:
            exact[node] = rebuild(node, exact)
    new = {jump: exact[jump] for jump in jumps}
    for node in order:
        new[node] = new.get(node) or rebuild(node, new)
    return new[roots[0]]


def _as_power(node: Node, known: dict[Node, Power]) -> Power:
    """Return the base and exponent of the power that was multiplied out into this node."""
    if node.kind == "map" and node.detail in ("square", "multiply", "divide", "sqrt"):
        inner = node.inputs[-1] if node.detail == "divide" else node.inputs[0]
        base, exponent = known[inner]
        exponent = {
            "square": 2 * exponent,
            "multiply": exponent + 1,
            "divide": -exponent,
            "sqrt": 0.5,
        }[node.detail]
        if build.apply("power", base, constant(exponent)) is node:
            return base, exponent
    return node, 1
