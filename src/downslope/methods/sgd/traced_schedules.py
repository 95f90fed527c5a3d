"""Traces a schedule of learning rates into the step, and calls it if the trace proves wrong."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import STEP, Node
from downslope.problem.calls import SmallFunction

_TRIAL_STEPS = [[np.array(step, float)] for step in (0, 1, 7, 60, 500, 4_000, 50_000, 2_000_000)]


def schedule_node(schedule: Callable[[Any], Any]) -> Node:
    """Return the schedule's rate at the loop's step."""
    return _of_step(schedule).node(_TRIAL_STEPS)


def _of_step(schedule: Callable[[Any], Any]) -> SmallFunction:
    return SmallFunction(schedule, [build.convert(STEP, "float")])


def with_schedule_called[Method](method: Method, steps: int) -> Method | None:
    """Return a copy that calls its schedule, if the schedule's trace is wrong within `steps`."""
    schedule = getattr(method, "learning_rate", None)
    if not callable(schedule) or type(schedule).__module__.startswith("downslope."):
        return None
    function = _of_step(schedule)
    taken = np.unique(np.linspace(0, max(steps - 1, 0), 8).round())
    if function.node(_TRIAL_STEPS).kind == "opaque" or all(
        function.agrees([np.array(x)]) for x in taken
    ):
        return None
    changed = copy.copy(method)
    # A stand-in cannot be turned into a float, so this is never traced.
    setattr(changed, "learning_rate", lambda step: schedule(np.float64(float(step))))  # noqa: B010
    return changed
