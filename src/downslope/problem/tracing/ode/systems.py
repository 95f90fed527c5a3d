"""The right-hand side of a system of differential equations, as a graph."""

from dataclasses import dataclass, replace

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.errors import UntraceableError
from downslope.graph.gradient import jacobian
from downslope.graph.nodes import ZERO, Node, ancestry, dependents, variable
from downslope.graph.operations import OPERATIONS
from downslope.graph.rewrite import substitute
from downslope.graph.tracer import Traced, lift

TIME = variable("time")


def state_variable(size: int) -> Node:
    return variable("state", (size,))


@dataclass(frozen=True)
class System:
    """d`state`/d`TIME` = `slope`, which also depends on the vector `constants`.

    A system with sensitivities has blocks of `order` entries: the original state, and then its
    derivative in each direction. It `has_moving_jump` if the slope is discontinuous in the state or
    the constants. Sensitivities would then miss the effect of moving the jump.
    """

    slope: Node
    constants: Node
    order: int
    has_moving_jump: bool

    @property
    def state(self) -> Node:
        return state_variable(self.slope.size)

    @property
    def is_heavy(self) -> bool:
        return self.slope.is_heavy


def separated(slope: Node) -> tuple[System, Node]:
    """Return the system with this slope, and the node of its constants.

    These are the largest parts of the graph that depend on neither time nor state.
    """
    order = ancestry([slope])
    if any(node.per_row or node.kind == "opaque" for node in order):
        raise UntraceableError("the right side of its differential equation uses other rows")
    moving = dependents(order, [TIME, state_variable(slope.size)])
    given = dependents(order, [x for x in order if x.kind == "input"])
    # Whole numbers and truth values are computed again from the floats that they come from.
    inside = ancestry([slope], lambda x: x in moving or x.type != "float" or x.kind == "view")
    parts = [x for x in inside if x in given and x not in moving and x.type == "float"]
    parts = [x for x in parts if x.kind != "view"]
    values = build.flattened(parts or [ZERO])
    constants = variable("constants", values.shape)
    ends = np.cumsum([x.size for x in parts]).tolist()
    pieces = {
        x: Traced(constants)[end - x.size : end].reshape(x.shape).node
        for x, end in zip(parts, ends, strict=True)
    }
    (slope,) = substitute([slope], pieces)
    if any(x.kind == "input" and x.type != "float" for x in ancestry([slope])):
        raise UntraceableError("the right side of its differential equation counts the rows")
    varying = dependents(ancestry([slope]), [state_variable(slope.size), constants])
    jumps = any(x.kind == "map" and not any(OPERATIONS[x.detail].partials) for x in varying)
    return System(slope, constants, slope.size, jumps), values


@graph_cache
def with_sensitivities(system: System, directions: int) -> System:
    """Return the system for a state and its derivatives: S′ = ∂f/∂y·S + ∂f/∂c·dc.

    Its constants are likewise the old ones followed by their derivatives.
    """
    old, blocks = (system.state, system.constants), 1 + directions
    new = [variable(x.detail, (blocks * x.size,)) for x in old]
    jets = [Traced(x).reshape(blocks, -1) for x in new]
    values = {x: jet[0].node for x, jet in zip(old, jets, strict=True)}
    slope, *partials = substitute([system.slope, *jacobian(system.slope, old)], values)
    change = lift(0)
    for partial, jet in zip(partials, jets, strict=True):
        # Zero wins over infinity, as where a root is taken of a state that starts at zero.
        factor, seed = Traced(partial), jet[1:, None]
        change += np.where(np.isfinite(factor) | (seed != 0), seed * factor, 0).sum(-1)
    return replace(system, slope=build.flattened([slope, change.node]), constants=new[1])


def conditions_on_time(system: System) -> list[Node]:
    """Return the truth values in the slope that depend on the time alone."""
    order = ancestry([system.slope])
    timed, others = dependents(order, [TIME]), dependents(order, [system.state, system.constants])
    return [x for x in order if x.type == "bool" and x in timed and x not in others]


@graph_cache
def state_jacobian(system: System) -> Node:
    """Return ∂f/∂y for the original state, flattened. Each further block has the same."""
    own = Traced(system.slope)[: system.order].node
    return Traced(jacobian(own, [system.state])[0])[:, : system.order].ravel().node
