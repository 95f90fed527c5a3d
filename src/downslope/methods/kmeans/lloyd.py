"""The public method for k-means."""

from dataclasses import dataclass, field

from downslope.methods.kmeans.solve import DEFAULT_STEPS, NAME, Assignment, is_k_means, solve
from downslope.methods.monitor import Monitor
from downslope.methods.solution import Run, Solution
from downslope.problem.names import unknown
from downslope.problem.objective import Objective

STARTS = ("init", "k-means++", "random")


@dataclass(frozen=True)
class Lloyd:
    """Minimises `((X[:, None] - centres)**2).sum(2).min(1)`, leaving no cluster empty.

    Args:
        start: "init" starts at the problem's values, and keeps to all rows. "k-means++" and
            "random" draw rows, and do most of the work on samples.
        steps: A limit on the steps.
        tolerance: Stop when the squares of a step sum to less than this share of a column's mean
            variance. By default it stops when a step gains under 4e-6 of the loss or, on up to
            10,000 rows, when no row changes its cluster.
    """

    start: str = "init"
    steps: int = DEFAULT_STEPS
    tolerance: float | None = None
    into: Assignment | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.start not in STARTS:
            raise unknown(self.start, "start", "a kind of start", STARTS)
        for name in ("steps", "tolerance"):
            if getattr(self, name) is not None and not getattr(self, name) >= 0:
                raise ValueError(f"{name} must not be negative, but is {getattr(self, name)}.")

    def minimise(self, objective: Objective, run: Run) -> Solution:
        if not is_k_means(objective):
            raise ValueError(
                "Lloyd fits only ((X[:, None] - centres)**2).sum(2).min(1), with loss='model' and "
                "no penalty or bounds. For a variant use ds.Adam or its like."
            )
        monitor = Monitor(objective, run, NAME, self.steps)
        return solve(objective, monitor, start=self.start, min_shift=self.tolerance, into=self.into)
