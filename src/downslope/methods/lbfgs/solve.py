"""Fits a linear model by L-BFGS: the tolerance, and the test for an optimum at infinity."""

from dataclasses import replace

import numpy as np

from downslope.graph import build
from downslope.graph.tracer import Traced
from downslope.methods.finish import finish
from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.lbfgs.centred import CentredObjective
from downslope.methods.lbfgs.iteration import LBFGS, Evaluation
from downslope.methods.lbfgs.multipliers import AugmentedLagrangian
from downslope.methods.lbfgs.sums import column_means, linear_core
from downslope.methods.lbfgs.working_set import solve_on_working_sets, suits_working_sets
from downslope.methods.monitor import Monitor
from downslope.methods.plan import MANY_ROWS, default_tolerance, share_of_loss
from downslope.methods.solution import Solution
from downslope.methods.termination import Ending
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of
from downslope.problem.work import work_per_row

_NAME = "Auto: preconditioned L-BFGS steps"
_DEFAULT_STEPS = 20_000
_STEPS_BEFORE_WORKING_SETS = 300  # Each entry of a working set costs a pass, as a step does.
_TIGHTEST, _TIGHTEST_IF_NONSMOOTH, _LOOSEST = 1e-14, 1e-7, 1e-4  # Shares of the loss.
# Where the loss falls without end, each Newton step adds one to some rows' scores however little
# it gains. Near a true minimum, a step that gains nothing moves nothing.
_DIVERGING_SCORE, _NO_GAIN = 0.1, 1e-9


@np.errstate(all="ignore")
def solve(
    objective: Objective,
    monitor: Monitor,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Solution:
    """Minimise an objective that has a `linear_core`, to `tolerance` standard errors.

    `max_steps` limits this solver's share of the monitor's budget.
    """
    monitor.method_name = _NAME
    limit = max_steps or monitor.max_steps or _DEFAULT_STEPS
    return _LinearFit(objective, monitor, min(limit, monitor.steps_left)).solve(tolerance)


def _inside_domain(objective: Objective, theta: np.ndarray) -> np.ndarray:
    """Return a start at which the loss is finite, if `theta` is not one and a simple one is.

    The intercept moves until the predictions have the mean of y. Without one, all columns do.
    """
    if np.isfinite(objective.value(theta)):
        return theta
    layout, graph = objective.parameters, objective.graph
    _, means, squares = column_means(objective, theta, by_curvature=False)
    is_constant = (means != 0) & (squares - means**2 <= 1e-9 * squares)
    is_moved = is_constant if is_constant.any() else means != 0
    residual = (Traced(graph.target) - Traced(graph.prediction)).mean()
    (total,) = objective.sums([build.total(graph.weighted(residual.node))])(theta)
    step = np.where(is_moved, total / objective.count / is_moved.sum() / means, 0)
    return np.clip(theta + step, layout.low, layout.high)


class _LinearFit:
    def __init__(self, objective: Objective, monitor: Monitor, max_steps: int) -> None:
        layout, graph = objective.parameters, linear_core(objective.graph)
        assert graph is not None
        engine = replace(objective.engine, dtype=np.float64)  # Differences need the digits.
        self.objective = replace(objective, graph=graph, engine=engine, passes={})
        self.monitor = monitor
        theta = np.clip(np.nan_to_num(layout.start), layout.low, layout.high)
        if structure_of(objective.graph).has_domain_boundary:
            theta = _inside_domain(self.objective, theta)
        self.lagrangian = None
        if structure_of(objective.graph).is_piecewise_linear:
            self.lagrangian = AugmentedLagrangian(self.objective, theta)
            space = CentredObjective(self.lagrangian.smooth, theta, **self.lagrangian.variables)
        else:
            space = CentredObjective(self.objective, theta)
        self.space, start = space, space.start
        if not np.isfinite(start.loss) or not np.isfinite(start.gradient).all():
            raise objective.not_finite_error(theta)
        monitor.start(theta, start.loss, space.gradient_norm(start))
        self.work = work_per_row([graph.unweighted], objective.rows) * objective.count
        self.lbfgs = LBFGS(space, start, self.work, max_steps, self._on_step, min_scaling=1.0)
        is_unbounded = np.isinf(space.low) | np.isinf(space.high)
        self.is_free = (space.l1 == 0) & (space.l2 == 0) & is_unbounded
        self.diverging = np.zeros(layout.size, bool)

    def solve(self, tolerance: float | None) -> Solution:
        relative = self._relative_tolerance(tolerance)
        if self.lagrangian:
            ending = self.lagrangian.descend(self.lbfgs, self.space, relative)
        elif suits_working_sets(self.space):
            ending = self._descend_under_l1(relative)
        else:
            ending = self._descend(relative)
        theta = self._theta()
        loss = self.objective.value(theta) if self.lagrangian else self.lbfgs.point.loss
        names = []
        if ending is Ending.UNBOUNDED:
            places = self.objective.parameters.places.items()
            names = [name for name, (place, _) in places if self.diverging[place].any()]
        return finish(self.monitor, ending, theta, loss, names=names)

    def _relative_tolerance(self, tolerance: float | None) -> float:
        """Convert a distance in standard errors to a share of the loss."""
        rows, size = self.objective.count, self.is_free.size
        # Without a penalty a flat valley can hide much of the loss, so the tolerance then bounds
        # the whole distance, and otherwise only that of a typical entry.
        has_valleys = 2 * np.count_nonzero(self.is_free) > size or size <= MAX_PARAMETERS
        if has_valleys and not self.lagrangian:
            return max(share_of_loss(rows, self.work, tolerance), _TIGHTEST)
        share = (tolerance or default_tolerance(MANY_ROWS)) ** 2 * size / rows
        if tolerance is None:
            share = min(share, _LOOSEST * min(rows / MANY_ROWS, 1) ** 3)
        return max(share, _TIGHTEST_IF_NONSMOOTH if self.lagrangian else _TIGHTEST)

    def _descend(self, relative: float) -> Ending:
        if self.objective.graph.loss.of_residual or not self.is_free.any():
            return self.lbfgs.descend(0.0, relative)
        return self._descend_or_diverge(relative)

    def _descend_under_l1(self, relative: float) -> Ending:
        """Change to Newton's steps if L-BFGS crawls, as it does on strongly correlated columns."""
        lbfgs, budget = self.lbfgs, self.lbfgs.max_steps
        lbfgs.max_steps = min(budget, _STEPS_BEFORE_WORKING_SETS)
        ending = self._descend(relative)
        if ending not in (Ending.STEP_LIMIT, Ending.STALLED) or lbfgs.steps >= budget:
            return ending
        lbfgs.max_steps = budget
        if (position := solve_on_working_sets(self.space)) is None:
            return self._descend(relative)
        self.monitor.method_name = f"{_NAME}, then Newton's steps on a working set"
        lbfgs.point = self.space.at(position)
        return self._on_step(lbfgs.point) or Ending.CONVERGED

    def _descend_or_diverge(self, relative: float) -> Ending:
        """Tighten the tolerance until the next step moves no score, or gains nothing by it."""
        lbfgs, no_gain = self.lbfgs, _NO_GAIN / self.objective.count
        has_free_columns = np.count_nonzero(self.is_free) > self.is_free.shape[1]
        while (ending := lbfgs.descend(no_gain / 10, relative)) is Ending.CONVERGED:
            if has_free_columns:  # Curvature fades as rows are classified beyond doubt.
                lbfgs.refresh()
                ending = lbfgs.descend(no_gain / 10, relative)
            step, saturated = self._free_step(), self.space.saturated & self.is_free
            if ending is not Ending.CONVERGED or not (saturated.any() or self._moves_scores(step)):
                break
            if saturated.any() or relative * abs(lbfgs.point.loss) <= no_gain:
                self.diverging[self.space.places] = saturated | (abs(step) > abs(step).max() / 10)
                return Ending.UNBOUNDED
            relative /= 1000
        return ending

    def _free_step(self) -> np.ndarray:
        """Return the next step's part in the entries that no penalty or bound holds back."""
        space, position = self.space, self.lbfgs.point.position
        here = space.theta_of(position)[space.places]
        there = space.theta_of(position + self.lbfgs.direction)[space.places]
        return (there - here) * self.is_free

    def _moves_scores(self, step: np.ndarray) -> bool:
        space, scores = self.space, [self.objective.graph.prediction]
        if np.count_nonzero(step) <= step.shape[1]:  # Intercepts move every row alike.
            return bool((abs(step) * np.sqrt(space.squares)).max(initial=0) > _DIVERGING_SCORE)
        theta = space.theta_of(self.lbfgs.point.position)
        (here,) = self.objective.by_row(scores, theta)
        theta[space.places] += step
        (there,) = self.objective.by_row(scores, theta)
        return bool(abs(there - here).max() > _DIVERGING_SCORE)

    def _theta(self) -> np.ndarray:
        return self.space.theta_of(self.lbfgs.point.position).copy()

    def _on_step(self, point: Evaluation) -> Ending:
        return self.monitor.step(self._theta, point.loss, self.space.gradient_norm(point))
