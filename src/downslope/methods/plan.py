"""The default method's plan for a fit: a pure function of the problem's traits and the options."""

from enum import StrEnum
from typing import NamedTuple

from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.trust_region.working_set import working_rows

_MAX_RESCUED = 2000  # Parameters, for which Newton's method takes over where L-BFGS crawls.
_MAX_UNCERTIFIABLE = 100  # Parameters of a network or of clusters, which take hundreds of steps.
# Products in a Hessian that takes so little time that its further digits are free. On few rows, a
# piecewise linear loss takes L-BFGS thousands of steps.
_CHEAP_HESSIAN, CHEAP_NONSMOOTH_HESSIAN = 4e6, 4e7
# Columns at which the two solvers take equally long, with full Hessians and with subsampled ones.
_MAX_COLUMNS, _MAX_SUBSAMPLED_COLUMNS = 80, 400
_GROWTH = 8  # Of samples. Faster growth often costs a third pass over all the rows.
_MIN_SAMPLE, _SAMPLE_PER_PARAMETER, _HESSIAN_SAMPLE_PER_PARAMETER = 512, 16, 100
_MAX_WORK, _MAX_OPAQUE_CALLS = 2e9, 20_000  # In a whole fit that keeps failing: some seconds.
# From so many rows or operations in a pass, further digits cost more than they are worth.
MANY_ROWS, _MUCH_WORK = 300_000, 1e8
_ODE_TOLERANCE = 1e-4  # Further digits would be those of the integration's error.
_MAX_UNSAMPLED_OPAQUE = 100_000  # Rows. Steps on samples are steered by Python.


class Solver(StrEnum):
    TRUST_REGION = "trust region"
    LBFGS = "L-BFGS"
    SCHEDULE_FREE = "schedule-free Adam"
    K_MEANS = "k-means"


class Attempt(StrEnum):
    """What the trust-region solver can try after a descent that fell short, in that order."""

    FOLLOW_VALLEY = "follow valley"  # By profiling, for a minimum far along it or at infinity.
    BARRIER = "barrier"  # For an optimum on the boundary of the loss's domain.
    SMOOTHING = "smoothing"  # For a loss that has corners between curved pieces.
    EXACT_HESSIAN = "exact Hessian"  # For large residuals, or a Jacobian that vanishes.
    ALL_ROWS = "all rows"  # A sample can destroy a good start.
    RESTART = "restart"  # From a search for other starting values.
    FINITE_START = "finite start"  # The same, though there is only one minimum to find.


class ProblemTraits(NamedTuple):
    """All that a plan depends on. `problem.structure` explains the traits of the model."""

    rows: int
    size: int  # Parameters.
    outputs: int = 1
    row_width: int = 0  # Parameters that one row depends on.
    shared: int | None = None  # If its Hessian has a block for each group, the parameters of none.
    is_k_means: bool = False
    is_linear: bool = False
    has_linear_core: bool = False  # Linear but for a link, such as exp.
    is_convex: bool = False
    has_layers: bool = False
    picks_nearest: bool = False
    is_opaque: bool = False
    solves_ode: bool = False
    has_target: bool = True
    has_bounded_loss: bool = True  # It has a lower bound, and no penalty holds parameters back.
    is_least_squares: bool = False
    is_piecewise_linear: bool = False
    has_smoothing_width: bool = False  # Huber's loss, which may be all but piecewise linear.
    has_nonsmooth_loss: bool = False
    has_l1: bool = False
    has_nonsmooth_penalty: bool = False
    has_domain_boundary: bool = False
    can_sample: bool = True  # The model does not mix rows.
    has_costly_passes: bool = False  # Each is a round over a cluster.
    wants_errors: bool = True


class Plan(NamedTuple):
    """Each solver runs only if the one before it failed. Most fields are for the trust region."""

    solvers: tuple[Solver, ...]
    lbfgs_steps: int | None = None  # After so many, Hessians would have been cheaper.
    tolerance: float = 0.0
    samples: tuple[int, ...] = ()  # The sizes of those that come before all the rows.
    subsample_hessian: bool = False
    smooth_loss: bool = False
    working_sets: bool = False  # Whether later stages keep only the rows near the loss's corners.
    smooth_penalty: bool = False
    patience: int = 0  # Steps. If not zero, a plateau ends the fit.
    attempts: tuple[Attempt, ...] = ()
    max_evaluations: int = 0  # In one descent.
    max_passes: float = 0.0  # In the whole fit.

    def __str__(self) -> str:
        def shown(value: object) -> str:
            return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)

        fields = self._asdict().items()
        return "\n".join(f"{name.replace('_', ' ')}: {shown(x)}" for name, x in fields if x)


def plan_for(problem: ProblemTraits, tolerance: float | None = None) -> Plan:
    """Return the plan. The user's `tolerance` binds its solvers, and chooses none."""
    samples = _samples(problem)
    subsample = _can_subsample_hessian(problem, max(samples, default=0))
    solvers = _solvers(problem, subsample)
    is_raced = solvers[:2] == (Solver.LBFGS, Solver.TRUST_REGION)
    size, is_small = problem.size, problem.size <= MAX_PARAMETERS
    smooth_loss = problem.is_piecewise_linear or problem.has_smoothing_width
    is_relaxed = smooth_loss or problem.has_nonsmooth_penalty
    allowed = {
        Attempt.FOLLOW_VALLEY: is_small and problem.has_bounded_loss and not problem.is_linear,
        Attempt.BARRIER: problem.has_domain_boundary and (is_small or problem.shared is not None),
        Attempt.SMOOTHING: problem.has_nonsmooth_loss and not is_relaxed,
        Attempt.EXACT_HESSIAN: problem.has_target
        and is_small
        and not (is_relaxed or problem.is_opaque),
        Attempt.ALL_ROWS: bool(samples),
        Attempt.RESTART: not problem.is_convex and is_small,
        Attempt.FINITE_START: problem.is_convex,
    }
    # NIST's hardest start takes over a thousand steps.
    evaluations = 3000 if problem.rows <= 10_000 else 400 if problem.rows <= 200_000 else 120
    least = _ODE_TOLERANCE if problem.solves_ode else 0.0
    return Plan(
        solvers,
        lbfgs_steps=max(500, 2 * size, size**2 // 300)
        if is_raced and not problem.is_piecewise_linear
        else None,
        tolerance=tolerance or max(default_tolerance(problem.rows), least),
        samples=samples,
        subsample_hessian=subsample and not is_relaxed,
        smooth_loss=smooth_loss,
        working_sets=_uses_working_sets(problem),
        smooth_penalty=problem.has_nonsmooth_penalty,
        patience=20 if problem.has_layers else 0,
        attempts=tuple(attempt for attempt in Attempt if allowed[attempt]),
        max_evaluations=evaluations,
        max_passes=_max_passes(problem, evaluations),
    )


def default_tolerance(rows: int) -> float:
    """Return a distance in standard errors. On many rows, each further digit costs a pass."""
    return 1e-7 if rows <= 10_000 else 1e-4 if rows <= 200_000 else 0.03


def share_of_loss(rows: int, work: float, tolerance: float | None = None) -> float:
    """Return the share of a linear model's loss that stands for a distance in standard errors.

    By default that distance is looser where a pass takes much `work`.
    """
    usual = default_tolerance(MANY_ROWS if work > _MUCH_WORK else rows)
    return (tolerance or usual) ** 2 / rows / 10


def _solvers(problem: ProblemTraits, can_subsample_hessian: bool) -> tuple[Solver, ...]:
    size = problem.size
    if problem.is_k_means:
        return (Solver.K_MEANS,)
    # An active set of thousands, or as many rows at corners, is found sooner by L-BFGS.
    is_combinatorial = problem.is_convex and (problem.has_l1 or problem.is_piecewise_linear)
    if problem.shared is not None and not is_combinatorial and not problem.has_layers:
        return (Solver.TRUST_REGION, Solver.LBFGS) if problem.is_convex else (Solver.TRUST_REGION,)
    is_uncertifiable = problem.has_layers or problem.picks_nearest
    if not problem.has_linear_core:
        is_large = size > (_MAX_UNCERTIFIABLE if is_uncertifiable else MAX_PARAMETERS)
        return (Solver.SCHEDULE_FREE,) if is_large else (Solver.TRUST_REGION,)
    if not problem.is_convex:
        return (Solver.LBFGS,) if size > MAX_PARAMETERS else (Solver.TRUST_REGION,)
    if size > _MAX_RESCUED:
        return (Solver.LBFGS,)
    if size <= MAX_PARAMETERS and _repays_hessians(problem, can_subsample_hessian):
        return Solver.TRUST_REGION, Solver.LBFGS
    return Solver.LBFGS, Solver.TRUST_REGION, Solver.LBFGS


def _repays_hessians(problem: ProblemTraits, can_subsample: bool) -> bool:
    """Return whether a linear model is fitted sooner by a few Hessians than by twenty gradients."""
    cheap = CHEAP_NONSMOOTH_HESSIAN if problem.is_piecewise_linear else _CHEAP_HESSIAN
    if problem.rows * problem.outputs * problem.size**2 <= cheap or problem.has_costly_passes:
        return True
    if problem.is_piecewise_linear:  # Then only the rows near corners need Hessians.
        return _uses_working_sets(problem) and problem.size <= _MAX_COLUMNS
    if problem.outputs > 1:
        return False
    most = _MAX_SUBSAMPLED_COLUMNS if can_subsample else _MAX_COLUMNS
    return problem.size <= most or problem.wants_errors  # Errors need one Hessian anyway.


def _samples(problem: ProblemTraits) -> tuple[int, ...]:
    """Return the sizes of the samples. Few rows cost less than the steps that samples add."""
    if problem.rows <= 10_000 or not problem.can_sample or problem.has_nonsmooth_penalty:
        return ()
    if problem.is_opaque and problem.rows <= _MAX_UNSAMPLED_OPAQUE:
        return ()
    least = max(_MIN_SAMPLE, _SAMPLE_PER_PARAMETER * problem.size / problem.outputs**0.5)
    sizes = (problem.rows // _GROWTH**power for power in range(20, 0, -1))
    return tuple(size for size in sizes if size >= least)


def _can_subsample_hessian(problem: ProblemTraits, sample: int) -> bool:
    # Below these widths a Hessian costs less than the further gradients. Least squares needs one.
    is_wide = problem.row_width >= (64 if problem.is_least_squares else 12)
    has_rows = sample >= _HESSIAN_SAMPLE_PER_PARAMETER * problem.size
    is_dense = problem.shared is None
    return problem.is_linear and is_wide and is_dense and has_rows and not problem.has_costly_passes


def _uses_working_sets(problem: ProblemTraits) -> bool:
    can_gather = not (problem.has_costly_passes or problem.is_opaque) and problem.shared is None
    is_worth_it = 4 * working_rows(problem.rows, problem.size) < problem.rows and _samples(problem)
    return problem.is_piecewise_linear and problem.has_target and can_gather and bool(is_worth_it)


def _max_passes(problem: ProblemTraits, evaluations: int) -> float:
    """Return a budget that lets cheap problems try everything, and costly ones a few descents."""
    if problem.is_opaque:
        return _MAX_OPAQUE_CALLS / (2 * problem.size + 2)
    if problem.is_convex:  # It needs no second start, but smoothing has many stages.
        return 10.0 * evaluations
    work = (
        problem.rows * problem.row_width**2
        + (problem.size if problem.shared is None else problem.shared) ** 3
    )
    return min(max(_MAX_WORK / work, 400.0), 10.0 * evaluations)
