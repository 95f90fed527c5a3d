"""Reads from a model's graph what its parameters are measured in, to guess their size.

Terms that are added share their units, and the argument of `exp` has none. That gives linear
equations for each parameter's units, as powers of those of the columns and the target.
"""

from typing import NamedTuple

import numpy as np

from downslope.graph.caching import graph_cache
from downslope.graph.nodes import ZERO, Node, ancestry, dependents
from downslope.problem.objective import RowGraph

_ALIKE = {
    "add",
    "subtract",
    "maximum",
    "minimum",
    "hypot",
    "remainder",
    "fmod",
    "arctan2",
    "voigt_profile",
}
_ALIKE |= {"less", "less_equal", "greater", "greater_equal"}
_POWERS = {"multiply": (1, 1), "divide": (1, -1), "square": (2,), "sqrt": (0.5,), "cbrt": (1 / 3,)}
_POWERS |= dict.fromkeys(("negative", "absolute", "float"), (1,))


class Units(NamedTuple):
    columns: tuple[Node, ...]
    powers: np.ndarray  # (variables, columns)
    is_known: np.ndarray  # Whether the equations settle a variable's units.
    places: tuple[Node | None, ...]  # The data that a variable is subtracted from, like a centre.
    waves: tuple[Node | None, ...]  # The angle of a sine or cosine that it stands in.


@graph_cache
def units_of(graph: RowGraph) -> Units:
    order = ancestry([graph.prediction])
    columns = tuple(
        x for x in dict.fromkeys([*order, graph.target]) if x.kind == "input" and x.per_row
    )
    # A power with a varying exponent has units of its own, as has a call back to Python.
    loose = [x for x in order if x.kind == "opaque" or (x.kind == "map" and x.detail == "power")]
    unknowns = [*graph.variables, *loose]
    symbols = dict(zip([*unknowns, *columns], np.eye(len(unknowns) + len(columns)), strict=True))
    none = np.zeros(len(symbols))
    units: dict[Node, np.ndarray] = {}
    equations = [none]
    for node in order:
        name = node.detail if node.kind == "map" else node.kind
        args = [units[x] for x in node.inputs]
        if name == "where" or name in _ALIKE:
            sides = [x for x in node.inputs[-2:] if x is not ZERO] or [ZERO]
            varied = [x for x in sides if x.kind != "constant"] or sides
            # A constant beside a column, as in T - 273.15, is in that column's units.
            beside_data = len(varied) < len(sides) and not units[varied[0]][: len(unknowns)].any()
            equations += [units[sides[0]] - units[sides[-1]]] * (not beside_data)
            units[node] = none if name == "arctan2" or node.type == "bool" else units[varied[0]]
            units[node] = -units[node] if name == "voigt_profile" else units[node]
        elif name in _POWERS:
            units[node] = np.dot(_POWERS[name], args)
        elif name == "power" and node.inputs[1].kind == "constant" and node.inputs[1].size == 1:
            units[node] = args[0] * np.nan_to_num(node.inputs[1].value.item(), posinf=0, neginf=0)
        elif node in symbols:
            units[node] = symbols[node]
            equations += args[1:] if name == "power" else []
        elif node.kind == "map":
            equations += (
                [arg for arg in args if arg[: len(unknowns)].any()] if node.type == "float" else []
            )
            units[node] = none
        else:
            units[node] = args[0] if args else none
    for node in loose:  # A ratio raised to a varying power is most likely a pure number.
        if node.kind == "map" and units[node.inputs[0]][: len(unknowns)].any():
            equations += [1e-3 * units[node.inputs[0]]]
    if graph.loss.target != "none":
        on_scale = graph.loss.of_residual or graph.loss.name in ("poisson", "own")
        equations.append(units[graph.prediction] - (symbols[graph.target] if on_scale else none))

    left, right = np.split(np.array(equations), [len(unknowns)], axis=1)
    inverse, count = np.linalg.pinv(left), len(graph.variables)
    is_known = np.isclose((inverse @ left).diagonal(), 1)[:count]
    angles = [
        x.inputs[0] for x in order if x.kind == "map" and x.detail in ("sin", "cos") and x.per_row
    ]
    inside = {node: angle for angle in angles for node in ancestry([angle])}
    return Units(
        columns,
        (inverse @ -right)[:count].round(2),
        is_known,
        _places(order, graph.variables),
        tuple(inside.get(node) for node in graph.variables),
    )


def _places(order: list[Node], variables: tuple[Node, ...]) -> tuple[Node | None, ...]:
    moving, places = dependents(order, variables), {}
    for node in order:
        if node.kind == "map" and node.detail in (
            "subtract",
            "less",
            "greater",
            "less_equal",
            "greater_equal",
        ):
            for own, other in (node.inputs, node.inputs[::-1]):
                own = own.inputs[0] if own.kind == "view" else own
                if own in variables and other.per_row and other not in moving:
                    places[own] = other
    return tuple(places.get(node) for node in variables)
