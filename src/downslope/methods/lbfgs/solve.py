"""The policy: how near the optimum is near enough, and the verdict."""

import itertools
from dataclasses import replace

import numpy as np

from downslope.data.categories import listing
from downslope.methods.lbfgs.corners import Corners
from downslope.methods.lbfgs.search import Ending, Search
from downslope.methods.lbfgs.space import Space
from downslope.methods.lbfgs.sums import linear_core
from downslope.methods.newton.information import TOO_MANY, information_at
from downslope.methods.newton.kinks import is_piecewise_linear
from downslope.methods.newton.solve import centres_classes, tolerance_for
from downslope.methods.newton.starts import MOST_PARAMETERS
from downslope.methods.solution import Progress, Run, Solution, Status, Trail
from downslope.problem.objective import Objective
from downslope.problem.work import work_per_row

NAME = "Auto: preconditioned L-BFGS steps"
_MOST_STEPS = 20_000
_MOST_TRAIL_CELLS = 1 << 19
_TIGHTEST, _TIGHTEST_AT_CORNERS, _LOOSEST = 1e-14, 1e-7, 1e-4  # Shares of the loss.
# From so many rows or operations in a pass, further digits cost more than they are worth.
_MANY_ROWS, _MUCH_WORK = 300_000, 1e8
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
        self.work = work_per_row([graph.unweighted], objective.rows) * objective.count
        self.search = Search(self.space, self.work, most_steps, self.record, trust=1.0)
        self.entries, self.every = [self.entry(theta)], 1
        self.entries[0] = (0, 0.0, *self.entries[0][2:])
        self.is_free = (self.space.l1 == 0) & (self.space.l2 == 0)
        self.is_free &= np.isinf(self.space.low) | np.isinf(self.space.high)
        self.growing = np.zeros(layout.size, bool)  # The entries that go to infinity.

    def relative_tolerance(self) -> float:
        rows, size = self.objective.count, self.is_free.size
        # Without a penalty a flat valley can hide much of the loss, so the tolerance then bounds
        # the whole distance, and otherwise only that of a typical entry.
        has_valleys = 2 * np.count_nonzero(self.is_free) > size or size <= MOST_PARAMETERS
        if has_valleys and not self.corners:
            usual = tolerance_for(_MANY_ROWS if self.work > _MUCH_WORK else rows)
            return max((self.tolerance or usual) ** 2 / rows / 10, _TIGHTEST)
        share = (self.tolerance or tolerance_for(_MANY_ROWS)) ** 2 * size / rows
        if self.tolerance is None:
            share = min(share, _LOOSEST * min(rows / _MANY_ROWS, 1) ** 3)
        return max(share, _TIGHTEST_AT_CORNERS if self.corners else _TIGHTEST)

    def descend(self) -> Ending | Status:
        search, relative = self.search, self.relative_tolerance()
        if self.corners:
            return self.corners.descend(search, self.space, relative)
        loss = self.objective.graph.loss
        if loss.of_residual or not self.is_free.any():
            return search.descend(0.0, relative)
        no_gain = _NO_GAIN / self.objective.count
        has_free_columns = np.count_nonzero(self.is_free) > self.is_free.shape[1]
        while (ending := search.descend(no_gain / 10, relative)) == "converged":
            if has_free_columns:  # Curvature fades as rows are classified beyond doubt.
                search.measure()
                ending = search.descend(no_gain / 10, relative)
            step = self.free_step()
            saturated = self.space.saturated & self.is_free
            if ending != "converged" or not (saturated.any() or self.moves_scores(step)):
                break
            if saturated.any() or relative * abs(search.point.loss) <= no_gain:
                self.growing[self.space.places] = saturated | (abs(step) > abs(step).max() / 10)
                return "unbounded"
            relative /= 1000
        return ending

    def free_step(self) -> np.ndarray:
        """The next step's part in the entries that nothing holds back."""
        space, position = self.space, self.search.point.position
        here = space.theta_of(position)[space.places]
        there = space.theta_of(position + self.search.direction)[space.places]
        return (there - here) * self.is_free

    def moves_scores(self, step: np.ndarray) -> bool:
        space, scores = self.space, [self.objective.graph.prediction]
        if np.count_nonzero(step) <= step.shape[1]:  # Intercepts move every row alike.
            return bool((abs(step) * np.sqrt(space.squares)).max(initial=0) > _RUNAWAY_SCORE)
        theta = space.theta_of(self.search.point.position)
        (here,) = self.objective.by_row(scores, theta)
        theta[space.places] += step
        (there,) = self.objective.by_row(scores, theta)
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
        if len(theta) > MOST_PARAMETERS:
            solution.no_errors = TOO_MANY
        elif status != "converged":
            solution.no_errors = "the fit did not end at an optimum"
        elif self.run.errors:
            solution.information = information_at(self.objective, solution, self.run.sandwich)
        if solution.information and centres_classes(self.objective):
            solution.information.classes = self.objective.graph.prediction.size
        return solution

    def solution(self) -> Solution:
        match self.descend():
            case "converged":
                return self.concluded("converged", "a minimum, checked on all rows")
            case "interrupted":
                return self.concluded("stopped", "the callback ended the fit")
            case "unbounded":
                places = self.objective.parameters.places.items()
                names = [name for name, (place, _) in places if self.growing[place].any()]
                return self.concluded(
                    "unbounded",
                    f"the loss falls without end as {listing(names, 6)} grow. A penalty or bounds "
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
