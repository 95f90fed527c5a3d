"""The policy: where to start, what to try when a descent falls short, and the verdict."""

import math
from dataclasses import replace

import numpy as np

from downslope.data.categories import listing
from downslope.graph.nodes import ZERO
from downslope.methods.journal import Entry, Journal
from downslope.methods.newton import relaxing
from downslope.methods.newton.curvature import has_layers, is_linear
from downslope.methods.newton.information import TOO_MANY, information_at
from downslope.methods.newton.kinks import Sharpening, has_corners, rounded, starts_rounded
from downslope.methods.newton.ladder import Solver, batch_sizes, climb
from downslope.methods.newton.starts import MOST_PARAMETERS, known_start, search
from downslope.methods.newton.surface import Point, Surface
from downslope.methods.newton.trust_region import Goal, Outcome, minimise
from downslope.methods.solution import Progress, Run, Solution, Status
from downslope.problem.losses import Softmax
from downslope.problem.objective import Objective
from downslope.problem.untraced import trial_points

NAME = "Auto: trust-region Gauss-Newton steps"
_SIZING_STEPS = 10  # Without a penalty, to see how large the parameters might be.
_PATIENCE = 20  # Steps, for a network.


def tolerance_for(rows: int) -> float:
    """In standard errors. On few rows further digits cost nothing; on many, each costs a pass."""
    return 1e-7 if rows <= 10_000 else 1e-4 if rows <= 200_000 else 0.03


def step_budget(rows: int) -> int:
    """NIST's hardest start takes over a thousand steps."""
    return 3000 if rows <= 10_000 else 300 if rows <= 200_000 else 60


def solve(
    objective: Objective, run: Run, tolerance: float | None = None, most_steps: int | None = None
) -> Solution:
    if objective.engine.dtype is not np.float64:  # Sums of products need the digits.
        objective = objective.on(objective.rows, dtype=np.float64)
    with np.errstate(all="ignore"):
        return _Attempts(objective, run, tolerance, most_steps).solution()


def _smoothly(objective: Objective, theta: np.ndarray, goal: Goal) -> Outcome:
    return minimise(Surface(objective), theta, goal)


def _exactly(objective: Objective, theta: np.ndarray, goal: Goal) -> Outcome:
    goal = replace(goal, most_steps=min(goal.most_steps, 100))
    return minimise(Surface(objective, exact=True), theta, goal)


class _Attempts:
    def __init__(
        self, objective: Objective, run: Run, tolerance: float | None, most_steps: int | None
    ) -> None:
        self.objective, self.run, self.layout = objective, run, objective.parameters
        rows = objective.count
        self.goal = Goal(
            tolerance or tolerance_for(rows),
            most_steps or step_budget(rows),
            on_step=self.record,
            on_start=self.note_start,
        )

        self.goal.patience = _PATIENCE * has_layers(objective.graph)
        self.persists = most_steps is None
        self.steps = 0
        self.notes: list[str] = []
        self.start = self.latest = known_start(objective, run.seed)
        self.journal = Journal(Entry(0, 0.0, np.nan, self.start, gradient=self.start * np.nan))
        self.is_convex = (
            is_linear(objective.graph)
            and objective.graph.loss.name != "own"
            and not objective.penalty.own_slopes
        )

    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.run.seed, self.steps])

    def descend(self, theta: np.ndarray, by_ladder: bool = True) -> Outcome:
        objective, graph = self.objective, self.objective.graph
        solver: Solver = Sharpening(objective, theta) if starts_rounded(graph) else _smoothly
        if relaxing.penalty_corners(objective):
            free = replace(objective, penalty=objective.penalty.with_own(ZERO))
            sizes = solver(free, theta, Goal(1.0, _SIZING_STEPS)).point.theta
            relaxed = relaxing.with_round_penalties(objective, sizes)
            return relaxing.approach(objective, relaxed, theta, solver, self.goal)
        if by_ladder and batch_sizes(objective):
            outcome = climb(objective, theta, solver, self.goal, self.rng())
        else:
            outcome = solver(objective, theta, self.goal)
        if outcome.verdict in ("stalled", "budget") and self.goal.patience and self.steps:
            outcome.verdict = "plateau"
        if outcome.verdict not in ("stalled", "budget") or not self.persists:
            return outcome
        if relaxing.has_walls(objective):
            relaxed = relaxing.with_barriers(objective)
            walled = relaxing.approach(objective, relaxed, outcome.point.theta, _exactly, self.goal)
            if walled.verdict == "converged":
                return walled
        theta = outcome.point.theta
        if solver is _smoothly and rounded(graph)[1] and not graph.loss.is_likelihood:
            outcome = _better(outcome, Sharpening(objective, theta)(objective, theta, self.goal))
        if (
            outcome.verdict in ("stalled", "budget")
            and not outcome.surface.is_exact
            and solver is _smoothly
        ):
            # Large residuals, or a slope that vanishes at the optimum, need the whole Hessian.
            outcome = _better(outcome, _exactly(objective, theta, self.goal))
        if outcome.verdict == "stalled" and has_corners(graph) and self.is_cornered(outcome):
            outcome.verdict = "converged"
        return outcome

    def is_cornered(self, outcome: Outcome) -> bool:
        """At a corner the slope never vanishes, so only trial can show that it is a minimum."""
        point, layout = outcome.point, self.layout
        if not outcome.distance < 1 + len(point.theta) ** 0.5:
            return False
        errors = point.quadratic.inverse * point.dispersion**0.5
        least = self.objective.value(point.theta) - 1e-4 * point.dispersion / point.count
        trials = (point.theta + size * each for each in errors.T for size in (0.01, -0.01))
        return not any(
            self.objective.value(np.clip(x, layout.low, layout.high)) < least for x in trials
        )

    def doubtful(self, outcome: Outcome) -> np.ndarray | None:
        """The entries to guess anew: the slope also vanishes at saddles and on plateaus."""
        if outcome.verdict in ("interrupted", "plateau") or not self.persists:
            return None
        everything = self.layout.low < self.layout.high
        if outcome.verdict == "not finite":
            return everything
        if self.is_convex:
            return None
        if outcome.verdict != "converged" or self.is_saddle(outcome):
            return everything
        model = outcome.point.quadratic
        unsure = model.idle & everything
        if not model.is_precise or model.basis is not None:
            free = everything & ~model.idle
            unsure[free] = model.spectrum(free).undetermined(
                max(outcome.surface.resolution(outcome.point), 1e-10)
            )
        point = outcome.point
        if not point.is_exact:  # A peak far from the data has slopes that are tiny, but not zero.
            effects = np.abs(point.theta) * model.sensitivity
            unsure |= everything & (effects < 1e-8 * point.dispersion**0.5) & (point.theta != 0)
        return unsure if unsure.any() else None

    def is_saddle(self, outcome: Outcome) -> bool:
        point, step = outcome.point, outcome.step
        free = ~point.quadratic.idle if step is None or step.free is None else step.free
        return point.is_exact and point.quadratic.curves_down(free)

    def is_flat(self, outcome: Outcome) -> bool:
        """A dead spot, unless the fit is perfect or the loss is the same at other points too."""
        point = outcome.point
        if not point.quadratic.idle.all() or not point.total or self.layout.is_bounded:
            return False
        if starts_rounded(self.objective.graph):  # Its minimum may be a level stretch.
            return False
        trials = trial_points(self.objective.model)
        return any(self.objective.value(theta) != point.loss for theta in trials)

    def best_outcome(self) -> Outcome:
        outcome = self.descend(self.start)
        if outcome.verdict in ("stalled", "budget", "not finite") and batch_sizes(self.objective):
            outcome = _better(outcome, self.descend(self.start, by_ladder=False))
        for _ in range(3):
            entries = self.doubtful(outcome)
            guess = (
                None
                if entries is None
                else search(self.objective, outcome.point.theta, entries, self.rng(), rounds=3)
            )
            if guess is None:
                break
            other = self.descend(guess)
            margin = (
                1e-6 * outcome.point.dispersion + 100 * outcome.point.noise
                if outcome.point.is_finite
                else 0
            )
            is_rescue = outcome.verdict != "converged" and _better(outcome, other) is other
            if not (is_rescue or other.total < outcome.total - margin):
                break
            outcome = other
            self.notes = [
                "The descent from the starting values found no clear minimum, so others were "
                "searched for."
            ]
        if outcome.verdict == "not finite":
            raise self.objective.not_finite_error(self.start)
        return outcome

    def record(self, point: Point) -> bool:
        self.steps += 1
        self.latest = point.theta
        self.journal.add(self.entry(point))
        run = self.run
        if run.on_progress is None and run.on_epoch is None:
            return False

        def snapshot() -> Solution:
            loss = self.objective.value(point.theta)
            trail = self.journal.trail()
            return Solution(
                point.theta, loss, "running", "the fit is under way", NAME, self.steps, trail
            )

        progress = Progress(None, point.loss, snapshot, self.journal.trail)
        if run.on_progress:
            run.on_progress(progress)
        return bool(run.on_epoch and point.count == self.objective.count and run.on_epoch(progress))

    def entry(self, point: Point) -> Entry:
        slope, passes = (
            point.gradient / point.count,
            self.objective.visits[0] / self.objective.count,
        )
        return Entry(
            self.steps, passes, point.loss, point.theta, math.hypot(*slope.tolist()), slope
        )

    def solution(self) -> Solution:
        objective = self.objective
        outcome = self.best_outcome()
        point, step = outcome.point, outcome.step
        theta, loss = point.theta, point.loss
        solved = outcome.surface.objective
        is_rounded = solved.graph is not objective.graph or solved.penalty is not objective.penalty
        if (
            outcome.verdict == "converged"
            and step is not None
            and not is_rounded
            and self.can_take(outcome)
        ):
            theta, loss = step.to, (point.total - step.drop) / point.count
        elif is_rounded or point.count != objective.count:
            loss = objective.value(theta)
        theta = self.centred(theta)
        self.steps += theta is not self.latest
        last = self.entry(point)._replace(loss=loss, theta=theta) if self.steps else None
        status, verdict = self.verdict(outcome)
        name = NAME + " on growing random batches" * bool(batch_sizes(objective))
        solution = Solution(
            theta,
            loss,
            status,
            verdict,
            name,
            self.steps,
            self.journal.trail(last),
            notes=self.notes,
        )
        solution.no_errors = (
            "there is no finite optimum"
            if status == "unbounded"
            else "the fit did not end at an optimum"
        )
        if len(theta) > MOST_PARAMETERS:
            solution.no_errors = TOO_MANY
        elif solved.penalty is not objective.penalty:
            solution.no_errors = "the penalty has corners"
        elif relaxing.has_walls(objective) and (is_rounded or self.is_walled_in(outcome)):
            solution.no_errors = "the model reaches its limit at some row; a bound would avoid that"
        elif status == "converged" and self.run.errors:
            solution.information = information_at(
                objective, solution, self.run.sandwich, (outcome.surface, point)
            )
        if solution.information and centres_classes(objective):
            solution.information.classes = objective.graph.prediction.size
        return solution

    def note_start(self, point: Point) -> None:
        entries = self.journal.entries
        if math.isnan(entries[0].loss):
            entries[0] = self.entry(point)._replace(step=0, epoch=0.0, theta=self.start)

    def is_walled_in(self, outcome: Outcome) -> bool:
        """Against a wall the curvature is so large that every step looks negligible."""
        step, layout = outcome.step, self.layout
        if step is None or not self.run.errors:
            return False
        beyond = np.clip(outcome.point.theta + 10 * step.change, layout.low, layout.high)
        return not np.isfinite(self.objective.value(beyond))

    def can_take(self, outcome: Outcome) -> bool:
        """Whether the last Newton step is so short that the loss which it predicts is exact."""
        assert outcome.step is not None
        point = outcome.point
        is_exact = (
            self.is_convex
            and self.objective.graph.loss.name == "squared"
            and outcome.step.drop <= 1e-2 * point.total
        )
        return point.count > 10_000 and (is_exact or outcome.distance <= self.goal.distance)

    def centred(self, theta: np.ndarray) -> np.ndarray:
        """Only differences between classes matter to softmax, so `linear` centres them."""
        objective = self.objective
        if not centres_classes(objective):
            return theta
        by_class = theta.reshape(-1, objective.graph.prediction.size)
        return (by_class - by_class.mean(1, keepdims=True)).ravel()

    def verdict(self, outcome: Outcome) -> tuple[Status, str]:
        advice = "Try other starting values, bounds, or a model with fewer parameters"
        match outcome.verdict:
            case "converged" if self.is_saddle(outcome):
                return (
                    "failed",
                    "it came to a saddle, where the slope is zero but the loss is no minimum. "
                    f"{advice}",
                )
            case "converged" if self.is_flat(outcome):
                return "failed", f"no parameter has any effect where it ended. {advice}"
            case "converged":
                return "converged", "a minimum, checked on all rows"
            case "plateau":
                return "stopped", "the loss has levelled off; a network's minimum cannot be checked"
            case "interrupted":
                return "stopped", "the callback ended the fit"
            case "unbounded":
                names = listing(np.array(self.layout.entry_names())[outcome.running].tolist(), 6)
                cause = (
                    " The classes can be separated;"
                    * ("classes" in self.objective.graph.loss.target)
                    or " Perhaps"
                )
                return (
                    "unbounded",
                    f"the loss falls without end as {names} grow.{cause} a penalty or bounds "
                    "would give a finite answer",
                )
            case "stalled":
                return (
                    "failed",
                    "no step lowers the loss, though its slope is not zero. Is the model smooth "
                    f"in its parameters? {advice}",
                )
        return (
            "failed",
            f"the loss was still falling after {self.steps:,} steps; a parameter may be going to "
            f"infinity. {advice}",
        )


def centres_classes(objective: Objective) -> bool:
    layout, penalty = objective.parameters, objective.penalty
    is_plain = not (layout.is_bounded or layout.fixed or penalty.has_l1 or penalty.own_slopes)
    from_formula = all(each.role != "own" for each in layout.declared)
    return (
        isinstance(objective.graph.loss, Softmax)
        and is_plain
        and from_formula
        and is_linear(objective.graph)
    )


def _better(first: Outcome, second: Outcome) -> Outcome:
    """The lower one; but a verdict is worth a trifle of loss."""
    trifle = (
        1e-2 * second.point.dispersion
        if second.verdict in ("converged", "unbounded", "interrupted")
        else 0
    )
    return second if second.total <= first.total + trifle else first
