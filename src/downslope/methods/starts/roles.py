"""Reads from a model's graph what each parameter does, and so what values it is likely to take.

Terms that are added share their units, and the argument of `exp` has none. That gives linear
equations for each parameter's units, as powers of those of the columns and the target. The model's
constants enter the same equations by their logarithms.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from downslope.graph.caching import graph_cache
from downslope.graph.nodes import ZERO, Node, ancestry, dependents
from downslope.problem.objective import RowGraph
from downslope.problem.structure import is_step, structure_of

SUMS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}
_COMPARISONS = {"less", "less_equal", "greater", "greater_equal"}
_REMAINDERS = {"remainder", "fmod"}
_SAME_UNITS = {
    "add",
    "subtract",
    "maximum",
    "minimum",
    "hypot",
    "arctan2",
    "voigt_profile",
    "where",
}
_SAME_UNITS |= _COMPARISONS | _REMAINDERS
_POWERS = {"multiply": (1, 1), "divide": (1, -1), "square": (2,), "sqrt": (0.5,), "cbrt": (1 / 3,)}
_POWERS |= dict.fromkeys(("negative", "absolute", "float"), (1,))
# For each periodic function, the radians in one unit of its argument.
_RADIANS = dict.fromkeys(("sin", "cos", "j0", "j1", "y0", "y1"), 1.0) | {"tan": 2.0}
_RADIANS |= dict.fromkeys(("floor", "ceil", "rint", *_REMAINDERS), math.tau)
_WEAK, _STRONG = 1e-2, 1e5  # Weights of equations, for where they conflict.
_GUARD = 1e-8  # A smaller constant that is added or compared only keeps a value from zero.


@dataclass
class Roles:
    """What is known of each entry of theta.

    An entry `has_units` if it is about `factor` × the product of the `columns` to its `powers`.
    For a wave that is exact, with the length of one radian for the column.
    """

    columns: tuple[Node, ...]
    powers: np.ndarray  # (entries, columns)
    factor: np.ndarray
    has_units: np.ndarray
    positions: dict[int, tuple[Node, int]]  # The data that an entry lies among, and its component.
    is_threshold: np.ndarray  # A position at which the model may jump.
    is_periodic: np.ndarray  # It stands in the argument of a periodic function.
    is_linear: np.ndarray
    coupling: np.ndarray  # Whether the derivative in entry i changes with entry j.

    @cached_property
    def is_position(self) -> np.ndarray:
        return np.isin(np.arange(len(self.factor)), list(self.positions))

    @cached_property
    def is_wave(self) -> np.ndarray:
        """Frequencies, periods and rates of chirp."""
        has_one_column = np.count_nonzero(self.powers, axis=1) == 1
        return self.is_periodic & self.has_units & has_one_column & ~self.is_position

    @cached_property
    def is_phase(self) -> np.ndarray:
        return self.is_periodic & self.has_units & ~self.powers.any(1) & ~self.is_position

    @cached_property
    def terms(self) -> np.ndarray:
        """A label that nonlinear entries share if the same linear ones multiply them; else -1."""
        labels: dict[bytes, int] = {}
        keys = [column.tobytes() for column in self.coupling[self.is_linear].T]
        found = np.full(len(keys), -1)
        for entry in np.flatnonzero(~self.is_linear):
            found[entry] = labels.setdefault(keys[entry], len(labels))
        return found


def can_jump(node: Node) -> bool:
    return is_step(node) or (node.kind == "map" and node.detail in _REMAINDERS)


@graph_cache
def traced_roles(graph: RowGraph, fixed: tuple[tuple[Node, Node], ...]) -> Roles:
    """`fixed` pairs the nodes of fixed parameters with constants of their values."""
    order, structure = ancestry([graph.prediction]), structure_of(graph)
    variables, sizes = graph.variables, structure.sizes
    columns = tuple(
        x for x in dict.fromkeys([*order, graph.target]) if x.kind == "input" and x.per_row
    )
    periodic = [x for x in order if x.kind == "map" and x.detail in _RADIANS and x.per_row]
    solution, has_units = _solve_units(graph, order, columns, periodic, dict(fixed))
    in_waves, in_steps = (set(ancestry(x)) for x in (periodic, filter(is_step, order)))
    places, first = _positions(order, variables), 0
    positions: dict[int, tuple[Node, int]] = {}
    for node in variables:
        if data := places.get(node):
            positions |= {first + i: (data, i % data.size) for i in range(node.size)}
        first += node.size
    owner = np.repeat(np.arange(len(variables)), sizes)
    index, size = np.concatenate([np.arange(x) for x in sizes]), np.repeat(sizes, sizes)
    # Arrays of one size most likely pair up, as the heights and centres of peaks do.
    is_paired = (size != size[:, None]) | (index == index[:, None])
    return Roles(
        columns,
        solution[owner, :-1].round(2),
        np.exp(solution[owner, -1]),
        has_units[owner],
        positions,
        np.array([x in places and x in in_steps - in_waves for x in variables])[owner],
        np.array([x in in_waves for x in variables])[owner],
        structure.linear_entries & structure.has_target,
        structure.dependence[np.ix_(owner, owner)] & is_paired,
    )


def _solve_units(
    graph: RowGraph,
    order: list[Node],
    columns: tuple[Node, ...],
    periodic: list[Node],
    fixed: dict[Node, Node],
) -> tuple[np.ndarray, np.ndarray]:
    """Return each variable's powers of the columns and log factor, and whether they are settled."""
    # A power with a varying exponent has units of its own, as has a call back to Python.
    loose = [x for x in order if x.kind == "opaque" or (x.kind == "map" and x.detail == "power")]
    free = len(graph.variables) + len(loose)
    *basis, log = np.eye(free + len(columns) + 1)
    symbols, none = dict(zip([*graph.variables, *loose, *columns], basis, strict=True)), 0 * log
    units, varying = {ZERO: none}, dependents(order, symbols)
    equations, bases = [none], dict[Node, np.ndarray]()
    for node in order:
        name = node.detail if node.kind == "map" else fixed.get(node, node).kind
        args, units[node] = [units[x] for x in node.inputs], none
        inputs = [fixed.get(x, x) for x in node.inputs]
        if name in _SAME_UNITS:
            sides = [x for x in node.inputs[-2:] if not _is_guard(fixed.get(x, x))] or [ZERO]
            varied = [x for x in sides if x in varying] or sides
            weight = 1 if varied == sides else _WEAK
            equations.append(weight * (units[sides[0]] - units[sides[-1]]))
            if name != "arctan2" and node.type != "bool":
                units[node] = -units[varied[0]] if name == "voigt_profile" else units[varied[0]]
        elif name in _POWERS:
            units[node] = np.dot(_POWERS[name], args)
        elif name == "power" and inputs[1].kind == "constant" and inputs[1].size == 1:
            units[node] = args[0] * np.nan_to_num(inputs[1].value.item(), posinf=0, neginf=0)
        elif name == "power":  # Its base is a pure number, or like another with that exponent.
            units[node], twin = symbols[node], bases.setdefault(node.inputs[1], args[0])
            equations += [args[1], _WEAK * (args[0] - twin), _WEAK**2 * args[0]]
        elif node in symbols:
            units[node] = symbols[node]
        elif name == "constant" and node.type == "float":
            largest = abs(fixed.get(node, node).value).max(initial=0)
            units[node] = log * math.log(largest) if 0 < largest < math.inf else none
        elif node.kind == "map" and not name.startswith("whole"):
            equations += args if node.type == "float" else []
        elif args:
            units[node] = args[0]
    seen: set[Node] = set()
    for node in periodic:  # The first of several harmonics sets the frequency's factor.
        inside = set(ancestry([node])) & set(graph.variables)
        if not inside <= seen:
            divisor = units[node.inputs[1]] if node.detail in _REMAINDERS else none
            to_radians = log * math.log(_RADIANS[node.detail]) - divisor
            equations += [
                _STRONG * (units[x] + to_radians) for x in flattened(node.inputs[0], SUMS)
            ]
        seen |= inside
    if graph.loss.target != "none":
        is_like_y = graph.loss.of_residual or graph.loss.name in ("poisson", "own")
        equations.append(units[graph.prediction] - (symbols[graph.target] if is_like_y else none))
    left, right = np.split(np.array(equations), [free], axis=1)
    inverse, count = np.linalg.pinv(left, rtol=1e-11), len(graph.variables)
    return (inverse @ -right)[:count], np.isclose((inverse @ left).diagonal(), 1)[:count]


def _is_guard(node: Node) -> bool:
    return node.kind == "constant" and not (abs(node.value) > _GUARD).any()


def _positions(order: list[Node], variables: tuple[Node, ...]) -> dict[Node, Node]:
    """Return the data that each variable is subtracted from or compared with, as a centre is."""
    moving, found = dependents(order, variables), {}
    for node in order:
        if node.kind == "map" and (node.detail == "subtract" or node.detail in _COMPARISONS):
            for own, other in (node.inputs, node.inputs[::-1]):
                own = own.inputs[0] if own.kind == "view" else own
                if own in variables and other.per_row and other not in moving and other.size > 0:
                    found[own] = other
    return found


def flattened(node: Node, signs: dict[str, tuple[int, ...]], sign: int = 1) -> dict[Node, int]:
    """Return the terms of a sum, or the factors of a product, with their signs or powers."""
    if node.kind != "map" or node.detail not in signs:
        return {node: sign}
    pairs = zip(node.inputs, signs[node.detail], strict=True)
    return {part: s for x, by in pairs for part, s in flattened(x, signs, sign * by).items()}
