"""What to try next when a descent ends anywhere but at a regular minimum."""

from dataclasses import replace
from functools import partial

import numpy as np

from downslope.graph.nodes import ZERO
from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.monitor import Monitor
from downslope.methods.plan import Attempt, Plan
from downslope.methods.starts.multistart import Start, search
from downslope.methods.starts.review import (
    FixedAtJumps,
    fixed_at_jumps,
    has_insignificant_entry,
    is_like_a_constant,
    settled_thresholds,
)
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import (
    DescentOptions,
    Outcome,
    minimise,
    minimise_with,
    needs_whitening,
)
from downslope.methods.trust_region.evaluators import BlockEvaluator, GaussNewtonEvaluator
from downslope.methods.trust_region.noise import descend_through_noise, differenced_call
from downslope.methods.trust_region.relaxations import (
    Barrier,
    Relaxation,
    SmoothedLoss,
    SmoothedPenalty,
)
from downslope.methods.trust_region_driver import diagnosis
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of
lazy from downslope.methods.trust_region_driver.continuation import Continuation

_SHORT_OF_A_MINIMUM = tuple(x for x in Attempt if x is not Attempt.FINITE_START)
NEXT_ATTEMPTS: dict[Ending, tuple[Attempt, ...]] = {
    Ending.STALLED: _SHORT_OF_A_MINIMUM,
    Ending.STEP_LIMIT: _SHORT_OF_A_MINIMUM,
    Ending.NOT_FINITE: (Attempt.ALL_ROWS, Attempt.RESTART, Attempt.FINITE_START),
    # The gradient also vanishes at saddles, on plateaus, and far out in the wrong valley.
    Ending.SADDLE: (Attempt.RESTART,),
    Ending.UNBOUNDED: (Attempt.RESTART,),
    Ending.CONVERGED: (Attempt.FOLLOW_VALLEY, Attempt.RESTART),  # If some entries are undetermined.
}
_FINAL = (Ending.NOT_FINITE, Ending.CALLBACK, Ending.PLATEAU)
_RESTARTED = (
    "The descent from the starting values found no clear minimum, so others were searched for."
)
_LIKE_A_CONSTANT = "The starting values led to a fit no better than a constant"
_CLEAR_GAIN = 12.5  # Dispersions: five standard errors, which a search of noise seldom gains.
_MIN_LEG, _LEG_WORK = 50, 500_000  # Evaluations; and those times the parameters squared.
_MAX_RESTARTS = 3
_SIZING = DescentOptions(1.0, 20)  # Without a penalty, to see how large the parameters might be.


class Attempts:
    """The descents of one fit. They share its monitor and its budget."""

    def __init__(self, objective: Objective, monitor: Monitor, plan: Plan, start: Start) -> None:
        self.objective, self.monitor, self.plan, self.start = objective, monitor, plan, start.theta
        self.options = DescentOptions(
            plan.tolerance,
            plan.max_evaluations,
            max_visits=objective.visits[0] + plan.max_passes * objective.count,
        )
        self.restarts = 0  # That led to a better outcome.
        self.has_searched = start.was_searched
        self.was_given = not start.was_searched
        self.notes = [] if start.rival is None else [_rival_note(objective, start.rival)]

    def run(self) -> Outcome:
        """Descend from the start, and return the best that any further attempts make of it."""
        outcome = self.descend(self.start)
        if self.plan.samples and self._has_lost_a_feature(outcome):
            outcome = self.descend(self.start, by_samples=False)
        if not outcome.is_regular:
            outcome = self._with_thresholds(outcome)
            outcome = self._at_jumps(outcome) if self.has_searched else outcome
            outcome = self._at_jumps(self.recover(outcome))
        return outcome if self.has_searched else self._beyond_a_constant(outcome)

    def descend(self, theta: np.ndarray, by_samples: bool = True) -> Outcome:
        """Make the planned descent from a start."""
        objective, plan = self.objective, self.plan
        is_staged = bool(plan.samples or plan.smooth_loss or plan.smooth_penalty)
        descend = partial(self._by_stages, by_samples) if is_staged else self._at_once
        if objective.graph.is_heavy and differenced_call(objective.graph):
            outcome = descend_through_noise(objective, theta, self.options, descend, not is_staged)
        else:
            outcome = descend(objective, theta, self.options)
        return self._judged(outcome)

    def _at_once(self, objective: Objective, theta: np.ndarray, options: DescentOptions) -> Outcome:
        length = max(_LEG_WORK // len(theta) ** 2, _MIN_LEG)
        is_short = 2 * length >= options.max_evaluations
        if is_short or self.plan.patience or structure_of(objective.graph).is_linear:
            return minimise(objective, theta, options, self.monitor)
        return self._until_it_crawls(objective, theta, options, length)

    def _until_it_crawls(
        self, objective: Objective, theta: np.ndarray, options: DescentOptions, length: int
    ) -> Outcome:
        """Descend in legs, and give up after one that gains nothing and comes no nearer its end.

        With many parameters a step takes milliseconds, and one that runs away never arrives.
        """
        leg = options._replace(max_evaluations=length)
        outcome = minimise(objective, theta, leg, self.monitor)
        for _ in range(options.max_evaluations // length):
            has_budget = self.monitor.steps_left and objective.visits[0] < options.max_visits
            if outcome.ending is not Ending.STEP_LIMIT or not has_budget:
                break
            last, outcome = outcome, minimise(objective, outcome.theta, leg, self.monitor)
            has_gained = last.total - outcome.total > 0.01 * last.dispersion
            is_nearer = outcome.record["decrement"] < last.record["decrement"] / 10
            if outcome.ending is Ending.STEP_LIMIT and not (has_gained or is_nearer):
                left = min(options.max_visits, objective.visits[0] + _MIN_LEG * objective.count)
                self.options = self.options._replace(max_visits=left)
                cheap = tuple(x for x in self.plan.attempts if x is Attempt.EXACT_HESSIAN)
                self.plan = self.plan._replace(attempts=cheap)
                break
        return outcome

    def _by_stages(
        self, by_samples: bool, objective: Objective, theta: np.ndarray, options: DescentOptions
    ) -> Outcome:
        plan = self.plan
        relaxations: list[Relaxation] = [SmoothedLoss(objective, theta)] if plan.smooth_loss else []
        if plan.smooth_penalty:
            free = replace(objective, penalty=objective.penalty.with_own(ZERO))
            free = relaxations[0].relaxed(free) if relaxations else free
            relaxations.append(SmoothedPenalty(objective, minimise(free, theta, _SIZING).theta))
        sizes = plan.samples if by_samples else ()
        stages = Continuation(objective, self.monitor, relaxations)
        return stages.over_samples(theta, options, sizes, plan)

    def recover(self, outcome: Outcome) -> Outcome:
        """Make the attempts that the table and the plan allow, and return the best outcome."""
        tried: set[Attempt] = set()
        while self.monitor.steps_left and self.objective.visits[0] < self.options.max_visits:
            allowed = (x for x in NEXT_ATTEMPTS.get(outcome.ending, ()) if x in self.plan.attempts)
            attempt = next((x for x in allowed if x not in tried), None)
            if attempt is None or outcome.is_regular:
                break
            tried.add(attempt)
            other = self._attempt(attempt, outcome)
            if other and _is_better(other, outcome):
                outcome = other
                if attempt is Attempt.FOLLOW_VALLEY and outcome.ending is Ending.CONVERGED:
                    tried.discard(attempt)  # It may have converged only to within rounding error.
                if attempt in (Attempt.RESTART, Attempt.FINITE_START):
                    self.restarts += 1
                    tried = {Attempt.ALL_ROWS}
                    tried |= {attempt} if self.restarts == _MAX_RESTARTS else set()
                    self.notes = [_RESTARTED] if self.was_given else []
                    outcome = self._with_thresholds(outcome)
        return outcome

    def _has_lost_a_feature(self, outcome: Outcome) -> bool:
        """Return whether samples, which miss a narrow peak, led to a worse fit than the start."""
        objective = self.objective
        if outcome.ending in _FINAL or structure_of(objective.graph).is_linear:
            return False
        is_suspect = not outcome.is_regular or has_insignificant_entry(outcome.record)
        can_go_on = outcome.objective is objective and self.monitor.steps_left > 0
        return is_suspect and can_go_on and objective.value(self.start) < outcome.loss

    def _with_thresholds(self, outcome: Outcome) -> Outcome:
        """Move thresholds, which have no slope, between their best two rows, and hold them."""
        if outcome.is_regular or outcome.ending in _FINAL or not self.monitor.steps_left:
            return outcome
        if outcome.ending is Ending.NOISE and not outcome.record["is_unused"].any():
            return outcome  # Every entry has a slope, and a solver may take for ever when probed.
        fixed = settled_thresholds(self.objective, outcome.theta, self.monitor.run.seed)
        return self._with_fixed(fixed) or outcome

    def _at_jumps(self, outcome: Outcome) -> Outcome:
        if outcome.ending is not Ending.STALLED or not self.monitor.steps_left:
            return outcome
        return self._with_fixed(fixed_at_jumps(self.objective, outcome.theta)) or outcome

    def _with_fixed(self, fixed: FixedAtJumps | None) -> Outcome | None:
        """Go on with these entries fixed, if the others then have a regular minimum."""
        if fixed is None:
            return None
        free, self.objective = self.objective, fixed.objective
        outcome = self.descend(fixed.theta)
        if not outcome.is_regular:
            self.objective = free
            return None
        self.notes += fixed.notes
        return outcome

    def _beyond_a_constant(self, outcome: Outcome) -> Outcome:
        """Search for other starting values if the minimum fits no better than a constant does."""
        objective, layout = self.objective, self.objective.parameters
        if not (
            outcome.ending is Ending.CONVERGED
            and is_like_a_constant(objective, objective.rows, outcome.record)
            and self.monitor.steps_left
        ):
            return outcome
        other = self._restart(outcome.theta, layout.low < layout.high)
        gain = (outcome.total - other.total) / outcome.dispersion if other else 0.0
        if other and other.ending is Ending.CONVERGED and gain > _CLEAR_GAIN:
            self.notes.append(_LIKE_A_CONSTANT + ", so others were searched for.")
            return other
        self.notes.append(_LIKE_A_CONSTANT + ", and a search found none that is clearly better.")
        return outcome

    def _attempt(self, attempt: Attempt, last: Outcome) -> Outcome | None:
        objective, monitor, theta = self.objective, self.monitor, last.theta
        exact = self.options._replace(exact=True, max_evaluations=200)
        match attempt:
            case Attempt.FOLLOW_VALLEY:
                return self._follow_valley(last)
            case Attempt.BARRIER:
                return self._with_barrier(theta, exact._replace(exact=len(theta) <= MAX_PARAMETERS))
            case Attempt.SMOOTHING:
                stages = Continuation(objective, monitor, [SmoothedLoss(objective, theta)])
                return stages.over_widths(objective, theta, self.options)
            case Attempt.EXACT_HESSIAN:
                return minimise(objective, theta, exact, monitor)
            case Attempt.ALL_ROWS:
                return self.descend(self.start, by_samples=False)
        layout = objective.parameters
        has_converged = last.ending is Ending.CONVERGED
        unknown = diagnosis.undetermined(last) if has_converged else layout.low < layout.high
        return self._restart(theta, unknown) if unknown.any() else None

    def _with_barrier(self, theta: np.ndarray, options: DescentOptions) -> Outcome:
        """Approach the boundary from inside. A point that is on it cannot be the start."""
        objective, layout, barrier = self.objective, self.objective.parameters, Barrier()
        relaxed = barrier.relaxed(objective)
        if not np.isfinite(relaxed.value(theta)):
            rng = np.random.default_rng(self.monitor.run.seed)
            found = search(relaxed, theta, layout.low < layout.high, rng, options.max_visits)
            theta = theta if found is None else found.theta
        return Continuation(objective, self.monitor, [barrier]).over_widths(
            objective, theta, options
        )

    def _restart(self, theta: np.ndarray, unknown: np.ndarray) -> Outcome | None:
        rng = np.random.default_rng([self.monitor.run.seed, self.monitor.steps])
        self.has_searched |= bool(unknown.all())
        found = search(self.objective, theta, unknown, rng, self.options.max_visits)
        return None if found is None else self.descend(found.theta)

    def _follow_valley(self, last: Outcome) -> Outcome | None:
        found = diagnosis.follow_valley(last, self.options)
        if found is None:
            return None
        theta, is_endless = found
        if not is_endless:
            return self.descend(theta, by_samples=False)
        last.ending, last.record["is_diverging"] = (
            Ending.UNBOUNDED,
            abs(theta) > 2 * abs(last.theta),
        )
        return None

    def _judged(self, outcome: Outcome) -> Outcome:
        """Whiten blocks that lost digits, if they are few. Name the endings that nothing mends."""
        objective, theta = outcome.objective, outcome.theta
        if (
            isinstance(outcome.evaluator, BlockEvaluator)
            and len(theta) <= MAX_PARAMETERS
            and needs_whitening(outcome)
        ):
            outcome = minimise_with(
                GaussNewtonEvaluator(objective), theta, self.options, self.monitor
            )
        if outcome.ending in (Ending.STALLED, Ending.STEP_LIMIT):
            if self.plan.patience and self.monitor.steps and self.monitor.steps_left:
                outcome.ending = Ending.PLATEAU
            elif outcome.ending is Ending.STALLED and diagnosis.is_model_noise(outcome):
                outcome.ending = Ending.NOISE
        return outcome


def _rival_note(objective: Objective, rival: np.ndarray) -> str:
    pairs = zip(objective.model.entry_names(), rival.tolist(), strict=True)
    values = ", ".join(f"{name} = {value:.6g}" for name, value in pairs)
    return f"A different minimum fits about as well: {values}. Use init or bounds to choose."


def _is_better(new: Outcome, old: Outcome) -> bool:
    """Return whether `new` has the lower loss, or has a verdict at a loss that is nearly as low.

    A loss of the user's may fall without end outside its domain, so there a minimum always wins.
    """
    if new.ending is Ending.CALLBACK:
        return True
    is_minimum, was_minimum = (x.ending is Ending.CONVERGED for x in (new, old))
    if is_minimum != was_minimum and not new.objective.graph.loss.is_convex:
        return is_minimum
    verdicts = (Ending.CONVERGED, Ending.UNBOUNDED)
    if old.ending not in verdicts and new.ending in verdicts:
        # Next to a barrier, the curvature is so large that the dispersion all but vanishes.
        return new.total <= old.total + 0.01 * max(new.dispersion, old.dispersion)
    return new.total < old.total - 1e-6 * old.dispersion - 100 * old.record["noise"]
