"""The search for starting values: many guesses on a few rows, and steps for the best of them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from downslope.data.rows import is_sparse
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node
from downslope.graph.tracer import Traced
from downslope.methods.newton.curvature import dependence, is_linear
from downslope.methods.newton.guesses import Guesser
from downslope.methods.newton.kinks import WIDTHS, has_corners, is_piecewise_linear, rounded
from downslope.methods.newton.ladder import Freezer
from downslope.methods.newton.samples import clearer, tamed_by_fit, tamed_by_neighbours
from downslope.methods.newton.steps import Stepper
from downslope.methods.newton.surface import Surface
from downslope.methods.newton.trust_region import Goal, Outcome, minimise
from downslope.problem.losses import Squared
from downslope.problem.objective import Objective, RowGraph

MOST_PARAMETERS = 600  # Beyond this, a Hessian costs more than it saves.


class Round(NamedTuple):
    guesses: int
    tried: int  # The best guesses get a few steps,
    finished: int  # and the best of those get many.
    wild: float


# Each round runs only if the ones before left a pattern in the residuals, or did not agree.
_ROUNDS = (
    Round(24, 3, 3, 0.0),
    Round(128, 12, 4, 0.1),
    Round(512, 32, 6, 0.15),
    Round(1024, 48, 8, 0.3),
)
_LINEAR_STEPS, _FEW_STEPS, _MANY_STEPS = 8, 12, 150
_FEWEST_TO_CLEAR = 4  # Times the sample: with fewer rows, all of them show little more.
_TRIAL_POINTS = 12  # At most of them a narrow or steep model is flat, and shows nothing.
_MOST_CALLS = 25_000  # Of a function that cannot be traced: some seconds.


def known_start(objective: Objective, seed: int) -> np.ndarray:
    """The start, with a value found for each entry that has none."""
    layout = objective.parameters
    unknown = np.isnan(layout.start)
    if not unknown.any():
        return layout.start
    theta = np.clip(np.nan_to_num(layout.start), layout.low, layout.high)
    if layout.size > MOST_PARAMETERS or (
        is_linear(objective.graph) and _is_valid(objective, theta)
    ):
        return theta
    with np.errstate(all="ignore"):
        found = search(objective, theta, unknown, np.random.default_rng(seed))
    if found is None:
        names = dict.fromkeys(np.array(layout.entry_names())[unknown].tolist())
        raise ValueError(
            f"No starting values were found at which the model and its {objective.model.loss} loss "
            f"are finite. Give {', '.join(names)} in init."
        )
    return found


def _is_valid(objective: Objective, theta: np.ndarray) -> bool:
    graph = objective.graph
    return graph.loss.name not in ("poisson", "bernoulli", "own") or bool(
        np.isfinite(objective.sample(256, native=False).value(theta))
    )


def search(
    objective: Objective,
    theta: np.ndarray,
    unknown: np.ndarray,
    rng: np.random.Generator,
    rounds: int = len(_ROUNDS),
) -> np.ndarray | None:
    """The best point found by guessing the `unknown` entries."""
    if objective.traced:
        objective = replace(objective, graph=objective.traced)
    sample = objective.sample(max(256 if objective.calls_python else 2048, 8 * len(theta)))

    def best_for(rows: Objective | None) -> np.ndarray | None:
        return _Search(rows, theta, unknown, rng).run(rounds) if rows else None

    found = best_for(sample)
    if found is None or is_linear(objective.graph):
        return found
    loss = objective.graph.loss
    if loss.of_residual and not isinstance(loss, Squared):
        # The search is by least squares, which the outliers that called for this loss mislead.
        judge = sample.on(sample.rows, native=False)
        found = _lower(judge, found, best_for(tamed_by_neighbours(sample)))
        return _lower(judge, found, best_for(tamed_by_fit(sample, found)))
    if objective.count >= _FEWEST_TO_CLEAR * sample.count and _may_be_noise(sample, found, unknown):
        return _lower(objective, found, best_for(clearer(objective, sample)))
    return found


def _lower(objective: Objective, first: np.ndarray, second: np.ndarray | None) -> np.ndarray:
    if second is None:
        return first
    return second if objective.value(second) < np.fmin(objective.value(first), np.inf) else first


def _may_be_noise(sample: Objective, theta: np.ndarray, guessed: np.ndarray) -> bool:
    """Whether the sample says so little of a guess that it may have missed a weak feature."""
    surface = Surface(sample)
    point = surface.at(theta)
    if surface.is_exact or not point.is_finite:
        return False
    errors = point.dispersion**0.5 / point.quadratic.scale
    vague = point.quadratic.idle | Freezer(sample).beyond_linear_range(theta, errors)
    return bool((vague & guessed).any())


class _Search:
    def __init__(
        self, sample: Objective, theta: np.ndarray, unknown: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.theta, self.unknown, self.rng = theta, unknown, rng
        graph, variables = sample.graph, {}
        self.guesser = Guesser(sample.on(sample.rows, native=False), rng)
        if graph.loss.of_residual and not isinstance(graph.loss, Squared):
            squares = ((Traced(graph.prediction) - Traced(graph.target)) ** 2).sum().node
            sample = replace(sample, graph=replace(graph, loss=Squared(), unweighted=squares))
        elif is_piecewise_linear(graph):
            sample = replace(sample, graph=rounded(graph)[0])
            variables = {WIDTHS: np.full(len(rounded(graph)[1]), self.guesser.spreads[-1])}
        self.surface = Surface(sample, False, **variables)
        self.linear = self.linear_entries() & unknown
        # Fewer guesses where each costs a large factorisation, or many calls back to Python.
        self.thrift = max(1, len(theta) // 24) ** 2 * (3 if sample.calls_python else 1)
        self.first_visit = sample.visits[0]

    def linear_entries(self) -> np.ndarray:
        """Entries in which the model is jointly linear: they are solved for, and not guessed."""
        objective = self.surface.objective
        graph, chosen = objective.graph, np.zeros(len(self.theta), bool)
        if self.surface.is_exact or graph.loss.name in ("poisson", "bernoulli"):
            return chosen
        if objective.model.untraced is not None or objective.calls_python:
            return self.linear_by_trial()
        depends, kept = dependence(graph), list[int]()
        for number in range(len(depends)):
            if not depends[np.ix_([*kept, number], [*kept, number])].any():
                kept.append(number)
        return np.repeat(
            [number in kept for number in range(len(depends))], [x.size for x in graph.variables]
        )

    def linear_by_trial(self) -> np.ndarray:
        few, chosen = self.guesser.sample.sample(32), np.zeros(len(self.theta), bool)
        points = self.guesser.draw(_TRIAL_POINTS, 0)

        def is_straight(entries: np.ndarray) -> bool:
            has_moved = False
            for point in points:  # Through zero, since |a| is straight on either side of it.
                a, b, c = (
                    few.by_row([few.graph.prediction], np.where(entries, k * point, point))[0]
                    for k in (-1, 1, 3)
                )
                if np.isfinite(b).all():
                    change, bend = np.abs(c - a).max(), np.abs(a - 2 * b + c).max()
                    if not bend <= 1e-7 * change + 1e-13 * np.abs(a).max():
                        return False
                    has_moved |= change > 0
            return has_moved

        for entry in np.flatnonzero(self.unknown)[:24]:
            if is_straight(trial := chosen | (np.arange(len(chosen)) == entry)):
                chosen = trial
        return chosen

    @property
    def is_spent(self) -> bool:
        """Differences call a function twice for each entry, and second differences far more."""
        sample, calls = self.surface.objective, 2 * len(self.theta) + 2
        points = (sample.visits[0] - self.first_visit) / sample.count
        return sample.calls_python and points * calls ** (1 + self.surface.is_exact) > _MOST_CALLS

    def run(self, rounds: int) -> np.ndarray | None:
        if (self.linear == self.unknown).all() and (solved := self.completed(self.theta)):
            return solved[1]
        found: list[Outcome] = []
        for each in _ROUNDS[:rounds]:
            guesses = self.guesses(max(each.guesses // self.thrift, 8), each.wild, found)
            ranked = sorted(filter(None, map(self.completed, guesses)), key=lambda pair: pair[0])
            tries = max(each.tried // self.thrift, 3)
            if found:  # The best guesses often share one valley, so half come from further down.
                rest = ranked[tries // 2 : len(ranked) // 2]
                ranked[tries // 2 :] = rest[:: max(2 * len(rest) // tries, 1)]
            starts = [theta for _, theta in ranked[:tries]]
            if len(starts) > each.finished:
                tried = sorted(self.stepped(starts, _FEW_STEPS), key=self.rank)
                starts = [x.point.theta for x in tried[: each.finished]]
            if not found and self.surface.objective.calls_python:
                starts.append(guesses[0])  # With no units to go by, ones are as likely as any.
            for outcome in self.stepped(starts, _MANY_STEPS // self.thrift + _FEW_STEPS):
                found = sorted([*found, outcome], key=self.rank)
                if self.is_settled(found) or self.is_spent:
                    return self.with_plain_signs(found[0])
        return self.with_plain_signs(found[0]) if found else None

    def rank(self, outcome: Outcome) -> tuple[bool, float]:
        """A likelihood often falls without end outside its domain, so a minimum comes first."""
        may_be_bottomless = self.surface.objective.graph.loss.name in ("model", "own")
        return may_be_bottomless and outcome.verdict != "converged", outcome.total

    def guesses(self, count: int, wild: float, found: list[Outcome]) -> np.ndarray:
        left_over = self.residuals(found[0].point.theta) if found else None
        guesses = np.where(self.unknown, self.guesser.draw(count, wild, left_over), self.theta)
        if found:  # Half keep most of the best point: often only one peak or wave is misplaced.
            curved = self.unknown & ~self.linear
            kept = self.rng.random(guesses[::2].shape) > min(2 / max(curved.sum(), 1), 0.5)
            guesses[::2] = np.where(kept, found[0].point.theta, guesses[::2])
        else:
            guesses[0] = np.where(self.unknown, 1.0, self.theta)
            guesses[1:4] *= self.rng.random(guesses[1:4].shape) < np.where(self.unknown, 0.5, 1)
        layout = self.surface.objective.parameters
        return np.clip(guesses, layout.low, layout.high)

    def completed(self, guess: np.ndarray) -> tuple[float, np.ndarray] | None:
        """The guess with its linear entries solved for, and its loss."""
        objective = self.surface.objective
        layout = objective.parameters
        if objective.calls_python and not self.linear.any():
            total = self.surface.total_at(guess)
            self.first_visit += objective.count  # One call, and not a point's many.
            return (total, guess) if total < np.inf else None
        point = self.surface.at(np.clip(np.where(self.linear, 0, guess), layout.low, layout.high))
        if point.is_finite and self.linear.any():
            if isinstance(objective.graph.loss, Squared) and not objective.calls_python:
                step = Stepper(self.surface, point, ~self.linear).newton
                return (point.total - step.drop, step.to) if np.isfinite(step.drop) else None
            goal = Goal(1.0, _LINEAR_STEPS, lambda _: ~self.linear, precise=False, radius=np.inf)
            point = minimise(self.surface, point.theta, goal).point
        if not point.is_finite:
            point = self.surface.at(guess)
        return (point.total, point.theta) if point.is_finite else None

    def stepped(self, starts: list[np.ndarray], steps: int) -> Iterator[Outcome]:
        goal = Goal(0.02, steps, precise=False, radius=1.0)
        outcomes = (minimise(self.surface, theta, goal) for theta in starts)
        return (outcome for outcome in outcomes if outcome.point.is_finite)

    def is_settled(self, found: list[Outcome]) -> bool:
        best, objective = found[0], self.surface.objective
        is_squared = isinstance(objective.graph.loss, Squared)
        if is_squared and best.point.total <= 1e-20 * best.point.magnitude:
            return True
        agreeing = sum(x.total <= best.total + 0.01 * best.point.dispersion for x in found)
        is_clear = (
            best.verdict in ("converged", "unbounded")
            and not best.point.quadratic.idle.any()
            and best.point.quadratic.is_precise
        )
        if (
            is_clear
            and agreeing
            >= (1 if objective.count >= 500 else 2 if self.votes_needed < np.inf else 6)
            and not self.has_pattern(best.point.theta)
        ):
            return True
        return agreeing >= (self.votes_needed if is_clear else max(self.votes_needed, 8))

    @cached_property
    def votes_needed(self) -> float:
        """Descents that must agree. Waves and corners have wrong minima that many agree on."""
        units, curved = self.guesser.units, self.unknown & ~self.linear
        graph = self.surface.objective.graph
        wanders = [
            bool(place or wave) for place, wave in zip(units.places, units.waves, strict=True)
        ]
        wandering = np.repeat(wanders, [x.size for x in graph.variables])
        is_traced = graph.loss.of_residual and not self.surface.objective.calls_python
        is_cornered = is_traced and has_corners(replace(graph, unweighted=graph.prediction))
        if (wandering & curved).sum() > 1 or is_cornered:
            return np.inf
        return 8 if (wandering & curved).any() or curved.sum() > 2 else 3

    def residuals(self, theta: np.ndarray) -> np.ndarray | None:
        """The loss's slope in each row's first output, where that says what is left to explain."""
        sample, graph = self.surface.objective, self.surface.objective.graph
        if self.surface.is_exact or self.surface.variables:
            return None
        few = sample.on(sample.rows, native=False)
        (slopes,) = few.by_row(_loss_slope(graph), theta)
        return slopes.reshape(sample.count, -1)[:, 0]

    def has_pattern(self, theta: np.ndarray) -> bool:
        """Whether rows that are neighbours in some column have alike residuals."""
        residuals, sample = self.residuals(theta), self.guesser.sample
        if residuals is None or sample.count < 20:
            return True
        columns = [sample.rows.columns[name] for name in sample.model.shapes]
        for column in (x.reshape(len(x), -1)[:, 0] for x in columns if not is_sparse(x)):
            running = np.cumsum(residuals[np.argsort(column, kind="stable")])
            for window in (2, 8, 32)[: 1 + (sample.count >= 100) + (sample.count >= 400)]:
                sums = running[window:] - running[:-window]
                excess = (sums @ sums / len(sums)) / (
                    window * (residuals @ residuals) / len(running)
                ) - 1
                if not excess < 2 * (window / sample.count) ** 0.5:  # Some 2.5 standard deviations.
                    return True
        return False

    def with_plain_signs(self, best: Outcome) -> np.ndarray:
        """Where only its square matters, as with a width, an entry is given as positive."""
        theta = best.point.theta
        for entry in np.flatnonzero(
            self.unknown
            & ~self.linear
            & (theta < 0)
            & (-theta <= self.surface.objective.parameters.high)
        )[:32]:
            flipped = np.where(np.arange(len(theta)) == entry, -theta, theta)
            if self.surface.at(flipped).total == best.total:
                theta = flipped
        return theta


@graph_cache
def _loss_slope(graph: RowGraph) -> list[Node]:
    return gradient(graph.unweighted, [graph.prediction])
