"""The default method."""

from dataclasses import dataclass

from downslope.methods.kmeans import solve as kmeans
from downslope.methods.lbfgs import solve as lbfgs
from downslope.methods.lbfgs.sums import linear_core
from downslope.methods.monitor import Monitor
from downslope.methods.newton import solve as newton
from downslope.methods.newton.borrowing import can_borrow
from downslope.methods.newton.curvature import has_layers, picks_nearest
from downslope.methods.newton.kinks import is_piecewise_linear
from downslope.methods.newton.ladder import batch_sizes
from downslope.methods.newton.starts import MOST_PARAMETERS
from downslope.methods.schedule_free import solve as schedule_free
from downslope.methods.solution import Run, Solution
from downslope.problem.losses import OwnLoss
from downslope.problem.objective import Objective
from downslope.problem.partitions import Partitions

_SMALL_HESSIAN_WORK = 4e6  # Products: about a millisecond, so Newton's further digits are free.
SMALL_WORK_AT_CORNERS = 4e7  # On few rows, corners take L-BFGS thousands of steps.
_MAX_FOR_A_RESCUE = 2000  # Parameters for which Newton takes over where L-BFGS crawls.
_MAX_RAGGED = 100  # Parameters of a network or of clusters, which take Newton hundreds of steps.
_MAX_COLUMNS_FOR_NEWTON = 80  # Measured on correlated columns, where the two take equally long.
_MAX_COLUMNS_FOR_BORROWING = 400  # The same, if only a batch of the rows needs Hessians.


@dataclass(frozen=True)
class Auto:
    """Picks its own steps and batches, and ends at the optimum or says that it did not.

    Args:
        tolerance: The distance from the optimum at which to stop, in standard errors. By default
            1e-7 on up to 10,000 rows, 1e-4 on up to 200,000, and 0.03 beyond, or where
            a linear model has tens of millions of cells.
        steps: A limit on the steps over all rows. With one, a descent that falls short is final.
    """

    tolerance: float | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("tolerance", "steps"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")
        if self.steps is not None:
            if self.steps % 1:
                raise ValueError(f"steps must be a whole number, not {self.steps}.")
            object.__setattr__(self, "steps", int(self.steps))

    def minimise(self, objective: Objective, run: Run) -> Solution:
        monitor = Monitor(objective, run, "Auto", self.steps)
        if kmeans.is_k_means(objective):
            return kmeans.solve(objective, monitor, self.tolerance)
        graph, size = objective.graph, objective.parameters.size
        core = linear_core(graph)
        is_ragged = has_layers(graph) or picks_nearest(graph)
        if core is None and size > (_MAX_RAGGED if is_ragged else MOST_PARAMETERS):
            return schedule_free.solve(objective, monitor, self.tolerance)
        is_convex = core == graph and not isinstance(graph.loss, OwnLoss)
        is_convex &= not objective.penalty.own_slopes
        attempts: list[tuple[object, int | None]]
        if size > (_MAX_FOR_A_RESCUE if is_convex else MOST_PARAMETERS):
            attempts = [(lbfgs.solve, self.steps)]
        elif not is_convex:
            attempts = [(newton.solve, self.steps)]
        else:
            attempts = [(newton.solve, self.steps), (lbfgs.solve, None)]
            if size > MOST_PARAMETERS or not _repays_hessians(objective, run):
                attempts.insert(0, (lbfgs.solve, self.steps or _patience(objective)))
        for solve, steps in attempts:
            if solve is lbfgs.solve:
                solution = lbfgs.solve(objective, monitor, self.tolerance, steps)
            else:
                solution = newton.solve(objective, run, self.tolerance, steps)
            if solution.status != "failed" or self.steps is not None:
                break
        return solution


def _patience(objective: Objective) -> int | None:
    """The steps after which Hessians would have been cheaper. At corners they never are."""
    size = objective.parameters.size
    return None if is_piecewise_linear(objective.graph) else max(500, 2 * size, size**2 // 300)


def _repays_hessians(objective: Objective, run: Run) -> bool:
    """Whether a linear model is fitted sooner by a few Hessians than by some twenty gradients."""
    graph, size = objective.graph, objective.parameters.size
    outputs = graph.prediction.size
    small = SMALL_WORK_AT_CORNERS if is_piecewise_linear(graph) else _SMALL_HESSIAN_WORK
    if objective.count * outputs * size**2 <= small:
        return True
    if isinstance(objective.rows, Partitions):  # Each pass is a round over the cluster.
        return True
    if outputs > 1 or is_piecewise_linear(graph):
        return False
    if size <= _MAX_COLUMNS_FOR_NEWTON or run.errors:  # Errors need one Hessian anyway.
        return True
    largest_batch = max(batch_sizes(objective), default=0)
    return size <= _MAX_COLUMNS_FOR_BORROWING and can_borrow(objective, largest_batch)
