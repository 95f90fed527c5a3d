"""The default method: makes a plan for the problem, and runs its solvers."""

import math
from dataclasses import dataclass

from downslope.graph.caching import graph_cache
from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.monitor import Monitor
from downslope.methods.plan import Plan, ProblemTraits, Solver, plan_for
from downslope.methods.smoothing import smoothed
from downslope.methods.solution import Run, Solution
from downslope.methods.termination import Ending
from downslope.methods.trust_region.block_sums import block_layout
from downslope.methods.trust_region.sparsity import row_width
from downslope.methods.trust_region_driver.solve import solve as solve_by_trust_region
from downslope.problem.blas import one_blas_thread
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.structure import structure_of
from downslope.problem.tracing.ode.checking import solutions_in
from downslope.problem.work import outline
lazy from downslope.methods.kmeans.solve import is_k_means, solve as solve_k_means
lazy from downslope.methods.lbfgs.solve import solve as solve_by_lbfgs
lazy from downslope.methods.lbfgs.sums import linear_core
lazy from downslope.methods.schedule_free.solve import (
    ScheduleFreeAdam,
    solve as solve_by_schedule_free_adam,
)
lazy from downslope.methods.sgd.stops import Plateau
lazy from downslope.methods.trust_region.relaxations import penalty_corners


@dataclass(frozen=True)
class Auto:
    """Picks its own solver, steps and batches, and ends at the optimum or says that it did not.

    Args:
        tolerance: The distance from the optimum at which to stop, in standard errors. By default
            1e-7 on up to 10,000 rows, 1e-4 on up to 200,000, and 0.03 beyond, or where
            a linear model has tens of millions of cells.
        steps: A limit on the steps of the whole fit.
        stop: A `Plateau`, for early stopping. The fit then takes schedule-free Adam's steps.
    """

    tolerance: float | None = None
    steps: int | None = None
    stop: Plateau | None = None

    def __post_init__(self) -> None:
        for name in ("tolerance", "steps"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}.")
        if not isinstance(self.stop, Plateau | None):
            raise TypeError(f"Auto's stop takes a ds.Plateau, not {self.stop!r}.")
        if self.steps is not None:
            if self.steps % 1:
                raise ValueError(f"steps must be a whole number, not {self.steps}.")
            object.__setattr__(self, "steps", int(self.steps))

    def plan(self, objective: Objective, errors: bool = True) -> Plan:
        if self.stop:
            return Plan((Solver.SCHEDULE_FREE,))
        penalty = objective.penalty
        return _plan(
            objective.graph,
            objective.count,
            objective.graph.loss.target == "none" and is_k_means(objective),
            bool(penalty.given),
            penalty.has_l1,
            bool(penalty.own_slopes),
            bool(penalty.own_slopes and penalty_corners(objective)),
            not objective.model.mixes_rows,
            objective.rows.is_local,
            errors,
            self.tolerance,
        )

    def minimise(self, objective: Objective, run: Run) -> Solution:
        plan = self.plan(objective, run.errors)
        monitor = Monitor(objective, run, "Auto", self.steps)
        for number, solver in enumerate(plan.solvers):
            match solver:
                case Solver.TRUST_REGION:
                    solution = solve_by_trust_region(objective, monitor, plan)
                case Solver.LBFGS:
                    steps = None if number else plan.lbfgs_steps
                    with one_blas_thread(with_scipy=True):
                        solution = solve_by_lbfgs(objective, monitor, self.tolerance, steps)
                case Solver.SCHEDULE_FREE:
                    options = ScheduleFreeAdam.stopping_at(self.stop) if self.stop else None
                    solution = solve_by_schedule_free_adam(
                        objective, monitor, self.tolerance, options
                    )
                case Solver.K_MEANS:
                    solution = solve_k_means(objective, monitor, self.tolerance)
            if monitor.ending not in (Ending.STALLED, Ending.STEP_LIMIT) or not monitor.steps_left:
                break
            if math.isfinite(solution.loss):  # The next solver goes on from there.
                objective = objective.with_parameters(start=solution.theta)
        return solution


@graph_cache
def _plan(
    graph: RowGraph,
    rows: int,
    is_clustering: bool,
    has_penalty: bool,
    has_l1: bool,
    has_own_penalty: bool,
    has_nonsmooth_penalty: bool,
    can_sample: bool,
    is_local: bool,
    wants_errors: bool,
    tolerance: float | None,
) -> Plan:
    structure, loss = structure_of(graph), graph.loss
    if is_clustering:
        return plan_for(ProblemTraits(rows, sum(structure.sizes), is_k_means=True), tolerance)
    core = linear_core(graph)
    blocks = None if has_own_penalty else block_layout(graph)
    is_narrow = blocks or sum(structure.sizes) <= MAX_PARAMETERS
    profile = ProblemTraits(
        rows,
        sum(structure.sizes),
        graph.prediction.size,
        row_width(graph) if is_narrow else sum(structure.sizes),
        len(blocks.shared) if blocks else None,
        is_linear=core == graph,
        has_linear_core=core is not None,
        is_convex=core == graph and loss.is_convex and not has_own_penalty,
        has_layers=core is None and structure.has_layers,
        picks_nearest=structure.picks_nearest,
        is_opaque=outline((graph.unweighted,)).calls_python,
        solves_ode=bool(solutions_in(graph.prediction)),
        has_target=structure.has_target,
        has_bounded_loss=loss.is_convex and not has_penalty,
        is_least_squares=loss.is_quadratic,
        is_piecewise_linear=structure.is_piecewise_linear,
        has_smoothing_width=loss.smoothing_width > 0,
        has_nonsmooth_loss=not loss.is_likelihood and bool(smoothed(graph)[1]),
        has_l1=has_l1,
        has_nonsmooth_penalty=has_nonsmooth_penalty,
        has_domain_boundary=structure.has_domain_boundary,
        can_sample=can_sample,
        has_costly_passes=not is_local,
        wants_errors=wants_errors,
    )
    return plan_for(profile, tolerance)
