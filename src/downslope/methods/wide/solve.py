"""The policy: how near the optimum is near enough, and the verdict."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from downslope.data.categories import listing
from downslope.methods.newton.kinks import is_piecewise_linear
from downslope.methods.newton.solve import centres_classes, tolerance_for
from downslope.methods.solution import Progress, Run, Solution, Status, Trail
from downslope.methods.wide.corners import Corners
from downslope.methods.wide.search import Ending, Search
from downslope.methods.wide.space import Space
from downslope.methods.wide.sums import linear_core
from downslope.problem.engines import work_per_row
from downslope.problem.objective import Objective

NAME = "Auto: preconditioned L-BFGS steps"
_MOST_STEPS = 20_000
_MOST_TRAIL_CELLS = 1 << 19
_TIGHTEST, _TIGHTEST_AT_CORNERS, _LOOSEST = 1e-14, 1e-8, 1e-4  # Shares of the loss.
_MANY_ROWS = 300_000  # From here on, further digits cost more than they are worth.
# Where the loss falls without end, each Newton step adds one to some rows' scores however little
# it gains. Near a true minimum, a step that gains nothing moves nothing.
_RUNAWAY_SCORE, _NO_GAIN = 0.1, 1e-9


def solve(
    objective: Objective, run: Run, tolerance: float | None = None, most_steps: int | None = None
) -> Solution:
    """For an objective that has a `linear_core`."""
    with np.errstate(all="ignore"):
        return _Descent(objective, run, tolerance, most_steps or _MOST_STEPS).solution()


class _Descent:
    def __init__(
        self, objective: Objective, run: Run, tolerance: float | None, most_steps: int
    ) -> None:
        layout, graph = objective.parameters, linear_core(objective.graph)
        assert graph is not None
        engine = replace(objective.engine, dtype=np.float64)  # Differences need the digits.
        self.objective = replace(objective, graph=graph, engine=engine, passes={})
        self.run, self.tolerance = run, tolerance
        theta = np.clip(np.nan_to_num(layout.start), layout.low, layout.high)
        self.corners = None
        if is_piecewise_linear(objective.graph):
            self.corners = Corners(self.objective, theta)
            self.space = Space(self.corners.smooth, theta, **self.corners.variables)
        else:
            self.space = Space(self.objective, theta)
        start = self.space.start
        if not np.isfinite(start.loss) or not np.isfinite(start.gradient).all():
            raise objective.not_finite_error(theta)
        work = work_per_row([graph.unweighted], objective.rows) * objective.count
        self.search = Search(self.space, work, most_steps, self.record)
        self.entries, self.every = [self.entry(theta)], 1
        self.entries[0] = (0, 0.0, *self.entries[0][2:])
        self.is_free = (self.space.l1 == 0) & (self.space.l2 == 0)
        self.is_free &= np.isinf(self.space.low) | np.isinf(self.space.high)

    def relative_tolerance(self) -> float:
        rows, free = self.objective.count, np.count_nonzero(self.is_free)
        per_entry = (self.tolerance or tolerance_for(rows)) ** 2 / rows
        by_rows = _LOOSEST * min(rows / _MANY_ROWS, 1) ** 3
        if self.corners:
            return max(per_entry if self.tolerance else by_rows, _TIGHTEST_AT_CORNERS)
        if (
            2 * free > self.is_free.size
        ):  # With no penalty, a flat valley can hide much of the loss.
            return max(per_entry / 10, _TIGHTEST)
        overall = (self.tolerance or tolerance_for(_MANY_ROWS)) ** 2 * self.is_free.size / rows
        return max(overall if self.tolerance else min(overall, by_rows), _TIGHTEST)

    def descend(self) -> Ending | Status:
        search, relative = self.search, self.relative_tolerance()
        if self.corners:
            return self.corners.descend(search, relative)
        loss = self.objective.graph.loss
        if loss.of_residual or not self.is_free.any():
            return search.descend(0.0, relative)
        no_gain = _NO_GAIN / self.objective.count
        while (ending := search.descend(no_gain / 10, relative)) == "converged":
            if np.count_nonzero(self.is_free) > self.space.places.shape[1]:
                search.measure()
                if (ending := search.descend(no_gain / 10, relative)) != "converged":
                    break
            if not self.runs_away():
                break
            if relative * abs(search.point.loss) <= no_gain:
                return "unbounded"
            relative /= 1000
        return ending

    def free_step(self) -> np.ndarray:
        """The next step's part in the entries that nothing holds back."""
        space, position = self.space, self.search.point.position
        here = space.theta_of(position)[space.places]
        return (
            space.theta_of(position + self.search.direction)[space.places] - here
        ) * self.is_free

    def runs_away(self) -> bool:
        space, step = self.space, self.free_step()
        if np.count_nonzero(step) <= step.shape[1]:  # Intercepts move every row alike.
            return bool((abs(step) * np.sqrt(space.squares)).max() > _RUNAWAY_SCORE)
        theta, prediction = (
            space.theta_of(self.search.point.position),
            self.objective.graph.prediction,
        )
        (here,) = self.objective.by_row([prediction], theta)
        theta[space.places] += step
        (there,) = self.objective.by_row([prediction], theta)
        return bool(abs(there - here).max() > _RUNAWAY_SCORE)

    def theta(self) -> np.ndarray:
        theta = self.space.theta_of(self.search.point.position).copy()
        if centres_classes(self.objective):
            by_class = theta.reshape(-1, self.objective.graph.prediction.size)
            by_class -= by_class.mean(1, keepdims=True)
        return theta

    def entry(self, theta: np.ndarray) -> tuple[int, float, float, float, np.ndarray]:
        point, passes = self.search.point, self.objective.visits[0] / self.objective.count
        return self.search.steps, passes, point.loss, self.space.gradient_norm(point), theta

    def record(self, search: Search) -> bool:
        size, run = self.objective.parameters.size, self.run
        if search.steps % self.every == 0 and 2 * size <= _MOST_TRAIL_CELLS:
            self.entries.append(self.entry(self.theta()))
            if len(self.entries) * size > _MOST_TRAIL_CELLS:
                self.entries, self.every = self.entries[::2], 2 * self.every
        progress = Progress(
            None,
            search.point.loss,
            lambda: self.concluded("running", "the fit is under way"),
            lambda: self.trail(self.theta()),
        )
        if run.on_progress:
            run.on_progress(progress)
        return bool(run.on_epoch and run.on_epoch(progress))

    def trail(self, theta: np.ndarray) -> Trail:
        earlier = [entry for entry in self.entries if entry[0] < self.search.steps]
        step, epoch, loss, slope, points = map(
            np.array, zip(*earlier, self.entry(theta), strict=True)
        )
        strides = [0, *(np.linalg.norm(new - old) for old, new in itertools.pairwise(points))]
        return Trail(step, epoch, loss, slope, np.array(strides), points)

    def concluded(self, status: Status, verdict: str) -> Solution:
        theta = self.theta()
        loss = self.objective.value(theta) if self.corners else self.search.point.loss
        solution = Solution(
            theta, loss, status, verdict, NAME, self.search.steps, self.trail(theta)
        )
        solution.no_errors = "there are too many parameters for a covariance matrix"
        return solution

    def solution(self) -> Solution:
        match self.descend():
            case "converged":
                return self.concluded("converged", "a minimum, checked on all rows")
            case "interrupted":
                return self.concluded("stopped", "the callback ended the fit")
            case "unbounded":
                return self.concluded(
                    "unbounded",
                    f"the loss falls without end as {self.growing()} grow. A penalty or bounds "
                    "would give a finite answer",
                )
            case "stalled":
                return self.concluded(
                    "failed",
                    "no step lowers the loss, though its slope is not zero. Are the loss and the "
                    "penalty smooth? ds.L1 gives a penalty with exact zeros",
                )
        return self.concluded(
            "failed",
            f"the loss was still falling after {self.search.steps:,} steps. A penalty, or a "
            "stronger one, makes a wide problem easier",
        )

    def growing(self) -> str:
        """The parameters that the next step would move furthest."""
        layout, moves = self.objective.parameters, np.zeros(self.objective.parameters.size)
        moves[self.space.places] = abs(self.free_step())
        moves = moves > moves.max() / 10
        return listing(
            [name for name, (place, _) in layout.places.items() if moves[place].any()], 6
        )
