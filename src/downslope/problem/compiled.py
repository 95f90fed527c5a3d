"""Tells whether a fit's model ran as machine code."""

from collections.abc import Mapping

from downslope.graph.nodes import ancestry
from downslope.problem.calls import SmallFunction
from downslope.problem.engines import can_compile
from downslope.problem.model import Model
from downslope.problem.objective import Objective


def ran_compiled(model: Model, options: Mapping[str, object], objective: Objective | None) -> bool:
    """Return whether a fit's model ran as machine code.

    `objective` is None for a loaded fit, which is then judged by its model and options.
    """
    is_wanted = options.get("engine") != "numpy" and options.get("gradient", "auto") == "auto"
    if model.untraced is not None or not is_wanted or not can_compile():
        return False
    # A loss that is called in Python takes the model with it.
    nodes = ancestry([objective.graph.unweighted]) if objective else []
    called = (getattr(x.detail, "function", None) for x in nodes if x.kind == "opaque")
    return not any(isinstance(function, SmallFunction) for function in called)
