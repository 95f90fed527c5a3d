"""Compares the graph of a model that solves an ODE with the user's function."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, ancestry
from downslope.graph.opaque import Opaque
from downslope.graph.rewrite import rebuild
from downslope.problem.agreement import largest_finite, same_values
lazy from downslope.problem.tracing.ode.solution import OdeSolution

_MAX_REMEMBERED = 64
_checked: WeakKeyDictionary[Node, list[np.ndarray]] = WeakKeyDictionary()


@graph_cache
def solutions_in(root: Node) -> list[OdeSolution]:
    calls = (x.detail for x in ancestry([root]) if x.kind == "opaque")
    return [each for each in calls if isinstance(each, OdeSolution)]


def agrees_with_scipy(
    root: Node, values: Callable[[Node], np.ndarray], traced: np.ndarray, direct: np.ndarray
) -> bool:
    """Return whether only the tolerance of the user's own solver parts `direct` from `traced`.

    If they are far apart, that solver is run as the user runs it, on the traced right side.
    """
    if same_values(traced, direct, 1e-6, 1e-6 * largest_finite(direct)):
        return True
    new: dict[Node, Node] = {}
    for node in ancestry([root]):
        new[node] = rebuild(node, new)
        if isinstance(node.detail, OdeSolution):
            call = Opaque(node.detail.by_scipy, [x.per_row for x in node.inputs])
            new[node] = build.opaque(call, new[node].inputs, node.shape)
    repeated, slack = values(new[root]), 1e-6 * largest_finite(direct)
    if not all(each.is_reproducible for each in solutions_in(root)):
        tolerance = max(each.accuracy.relative for each in solutions_in(root))
        slack += 5 * largest_finite(repeated - traced) + 10 * tolerance * largest_finite(direct)
    return same_values(repeated, direct, 1e-6, slack)


def checked_near(root: Node, theta: np.ndarray, check: Callable[[], bool]) -> bool:
    """Return `check()`, unless it has passed where each parameter was within a factor of two."""
    passed = _checked.get(root, [])
    for other in (x for x in passed if x.shape == theta.shape):
        if (abs(theta - other) <= np.minimum(abs(theta), abs(other))).all():
            return True
    if not check():
        return False
    _checked[root] = [theta.copy(), *passed][:_MAX_REMEMBERED]
    return True
