"""The default method."""

from __future__ import annotations

from dataclasses import dataclass

from downslope.methods.newton.solve import solve
from downslope.methods.solution import Run, Solution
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
        return solve(objective, run, self.tolerance, self.steps)
