"""The default method."""

from __future__ import annotations

from dataclasses import dataclass

from downslope.methods import adaptive
from downslope.methods.newton import solve as newton
from downslope.methods.newton.starts import MOST_PARAMETERS
from downslope.methods.solution import Run, Solution
from downslope.methods.wide import solve as wide
from downslope.methods.wide.sums import linear_core
from downslope.problem.objective import Objective


@dataclass(frozen=True)
class Auto:
    """Picks its own steps and batches, and ends at the optimum or says that it did not.

    Args:
        tolerance: The distance from the optimum at which to stop, in standard errors. By default
            1e-7 on up to 10,000 rows, 1e-4 on up to 200,000, and 0.03 beyond.
        steps: A limit on the steps over all rows. With one, a descent that falls short is final.
    """

    tolerance: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("tolerance", "steps"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")

    def minimise(self, objective: Objective, run: Run) -> Solution:
        if objective.parameters.size <= MOST_PARAMETERS:
            return newton.solve(objective, run, self.tolerance, self.steps)
        if linear_core(objective.graph) is not None:
            return wide.solve(objective, run, self.tolerance, self.steps)
        return adaptive.solve(objective, run)
