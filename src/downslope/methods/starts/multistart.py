"""The search for starting values: many guesses on a few rows, and steps for the best of them."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from downslope.data.rows import is_sparse
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node
from downslope.graph.tracer import Traced
from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.smoothing import smoothed, with_smooth_loss
from downslope.methods.starts.guesses import Guesser
from downslope.methods.starts.samples import clearer, tamed_by_fit, tamed_by_neighbours
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import Options, minimise_many
from downslope.methods.trust_region.sampling import Freezer
from downslope.problem.losses import Squared
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.structure import structure_of


class Round(NamedTuple):
    guesses: int
    tried: int  # The best guesses get a few steps,
    finished: int  # and the best of those get many.
    wild: float


# Each round runs only if the ones before left a pattern in the residuals, or did not agree.
_ROUNDS = (
    Round(24, 3, 3, 0.0),
    Round(128, 24, 6, 0.1),
    Round(512, 96, 12, 0.15),
    Round(1024, 192, 16, 0.3),
)
_LINEAR_STEPS, _FEW_STEPS, _MANY_STEPS = 8, 12, 150
_MIN_TO_CLEAR = 4  # Times the sample: with fewer rows, all of them show little more.
_TRIAL_POINTS = 12  # At most of them a narrow or steep model is flat, and shows nothing.
_MAX_CALLS = 25_000  # Of a function that cannot be traced: some seconds.


def known_start(objective: Objective, seed: int) -> np.ndarray:
    """The start, with a value found for each entry that has none."""
    layout = objective.parameters
    unknown = np.isnan(layout.start)
    if not unknown.any():
        return layout.start
    theta = np.clip(np.nan_to_num(layout.start), layout.low, layout.high)
    if layout.size > MAX_PARAMETERS or (
        structure_of(objective.graph).is_linear and _is_valid(objective, theta)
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
    return (graph.loss.is_convex and not structure_of(graph).has_domain_boundary) or bool(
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
    if found is None or structure_of(objective.graph).is_linear:
        return found
    loss = objective.graph.loss
    if loss.of_residual and not isinstance(loss, Squared):
        # The search is by least squares, which the outliers that called for this loss mislead.
        judge = sample.on(sample.rows, native=False)
        found = _lower(judge, found, best_for(tamed_by_neighbours(sample)))
        return _lower(judge, found, best_for(tamed_by_fit(sample, found)))
    if objective.count >= _MIN_TO_CLEAR * sample.count and _may_be_noise(sample, found, unknown):
        return _lower(objective, found, best_for(clearer(objective, sample)))
    return found


def _lower(objective: Objective, first: np.ndarray, second: np.ndarray | None) -> np.ndarray:
    if second is None:
        return first
    return second if objective.value(second) < np.fmin(objective.value(first), np.inf) else first


def _may_be_noise(sample: Objective, theta: np.ndarray, guessed: np.ndarray) -> bool:
    """Whether the sample says so little of a guess that it may have missed a weak feature."""
    (point,) = minimise_many(sample, theta[None], Options(0.0, 1))
    if point["is_exact"] or point["ending"] == Ending.NOT_FINITE:
        return False
    errors = point["dispersion"] ** 0.5 / (point["sensitivity"] + point["is_unused"])
    vague = point["is_unused"] | Freezer(sample).beyond_linear_range(theta, errors)
    return bool((vague & guessed).any())


class _Search:
    def __init__(
        self, sample: Objective, theta: np.ndarray, unknown: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.theta, self.unknown, self.rng = theta, unknown, rng
        graph = sample.graph
        self.guesser = Guesser(sample.on(sample.rows, native=False), rng)
        if graph.loss.of_residual and not isinstance(graph.loss, Squared):
            squares = ((Traced(graph.prediction) - Traced(graph.target)) ** 2).sum().node
            sample = replace(sample, graph=replace(graph, loss=Squared(), unweighted=squares))
        elif structure_of(graph).is_piecewise_linear:
            widths = np.full(len(smoothed(graph)[1]), self.guesser.spreads[-1])
            sample = with_smooth_loss(sample, widths)
        self.sample, self.structure = sample, structure_of(sample.graph)
        self.linear = self.linear_entries() & unknown
        # Fewer guesses where each costs a large factorisation, or many calls back to Python.
        self.thrift = max(1, len(theta) // 24) ** 2 * (3 if sample.calls_python else 1)
        self.first_visit = sample.visits[0]

    def linear_entries(self) -> np.ndarray:
        """Entries in which the model is jointly linear: they are solved for, and not guessed."""
        objective = self.sample
        chosen = np.zeros(len(self.theta), bool)
        if not self.structure.has_target or self.structure.has_domain_boundary:
            return chosen
        if objective.model.untraced is not None or objective.calls_python:
            return self.linear_by_trial()
        return self.structure.linear_entries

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
        sample, calls = self.sample, 2 * len(self.theta) + 2
        points = (sample.visits[0] - self.first_visit) / sample.count
        return (
            sample.calls_python and points * calls ** (2 - self.structure.has_target) > _MAX_CALLS
        )

    def run(self, rounds: int) -> np.ndarray | None:
        if (self.linear == self.unknown).all() and len(solved := self.completed(self.theta[None])):
            return solved[0]
        found: list[np.void] = []
        for each in _ROUNDS[:rounds]:
            guesses = self.guesses(max(each.guesses // self.thrift, 8), each.wild, found)
            ranked = list(self.completed(guesses))
            tries = max(each.tried // self.thrift, 3)
            if found:  # The best guesses often share one valley, so half come from further down.
                rest = ranked[tries // 2 : len(ranked) // 2]
                ranked[tries // 2 :] = rest[:: max(2 * len(rest) // tries, 1)]
            starts = ranked[:tries]
            if len(starts) > each.finished:
                starts = [x["theta"] for x in self.stepped(starts, _FEW_STEPS)[: each.finished]]
            if not found and self.sample.calls_python:
                starts.append(guesses[0])  # With no units to go by, ones are as likely as any.
            for start in starts:
                outcomes = self.stepped([start], _MANY_STEPS // self.thrift + _FEW_STEPS)
                found = sorted([*found, *outcomes], key=self.rank)
                if found and (self.is_settled(found) or self.is_spent):
                    return self.with_plain_signs(found[0])
        return self.with_plain_signs(found[0]) if found else None

    def rank(self, outcome: np.void) -> tuple[bool, float]:
        """A likelihood often falls without end outside its domain, so a minimum comes first."""
        may_be_bottomless = not self.sample.graph.loss.is_convex
        return may_be_bottomless and outcome["ending"] != Ending.CONVERGED, outcome["total"]

    def guesses(self, count: int, wild: float, found: list[np.void]) -> np.ndarray:
        left_over = self.residuals(found[0]["theta"]) if found else None
        guesses = np.where(self.unknown, self.guesser.draw(count, wild, left_over), self.theta)
        if found:  # Half keep most of the best point: often only one peak or wave is misplaced.
            curved = self.unknown & ~self.linear
            kept = self.rng.random(guesses[::2].shape) > min(2 / max(curved.sum(), 1), 0.5)
            guesses[::2] = np.where(kept, found[0]["theta"], guesses[::2])
        else:
            guesses[0] = np.where(self.unknown, 1.0, self.theta)
            guesses[1:4] *= self.rng.random(guesses[1:4].shape) < np.where(self.unknown, 0.5, 1)
        layout = self.sample.parameters
        return np.clip(guesses, layout.low, layout.high)

    def completed(self, guesses: np.ndarray) -> np.ndarray:
        """Return the guesses with their linear entries solved for, lowest loss first."""
        layout = self.sample.parameters
        if self.linear.any():
            starts = np.clip(np.where(self.linear, 0, guesses), layout.low, layout.high)
            low, high = (np.where(self.linear, x, starts) for x in (layout.low, layout.high))
            options = Options(1.0, _LINEAR_STEPS, first_radius=np.inf)
            outcomes = minimise_many(self.sample, starts, options, low, high)
            totals, solved = outcomes["total"], outcomes["theta"]
        else:
            totals, solved = np.full(len(guesses), np.inf), guesses.copy()
        for number in np.flatnonzero(totals == np.inf):
            solved[number] = guesses[number]
            totals[number] = self.sample.value(guesses[number]) * self.sample.count
            self.first_visit += self.sample.count  # One call, and not a point's many.
        return solved[np.argsort(totals)[: np.isfinite(totals).sum()]]

    def stepped(self, starts: list[np.ndarray], steps: int) -> list[np.void]:
        options = Options(0.02, steps, first_radius=1.0)
        outcomes = minimise_many(self.sample, np.array(starts), options)
        return sorted(outcomes[outcomes["total"] < np.inf], key=self.rank)

    def is_settled(self, found: list[np.void]) -> bool:
        best, objective = found[0], self.sample
        if objective.graph.loss.is_quadratic and best["total"] <= 1e-20 * best["magnitude"]:
            return True
        agreeing = sum(x["total"] <= best["total"] + 0.01 * best["dispersion"] for x in found)
        is_clear = best["is_regular"] or best["ending"] == Ending.UNBOUNDED
        if (
            is_clear
            and agreeing
            >= (1 if objective.count >= 500 else 2 if self.votes_needed < np.inf else 6)
            and not self.has_pattern(best["theta"])
        ):
            return True
        return agreeing >= (self.votes_needed if is_clear else max(self.votes_needed, 8))

    @cached_property
    def votes_needed(self) -> float:
        """Descents that must agree. Waves and corners have wrong minima that many agree on."""
        units, curved = self.guesser.units, self.unknown & ~self.linear
        graph = self.sample.graph
        wanders = [
            bool(place or wave) for place, wave in zip(units.places, units.waves, strict=True)
        ]
        wandering = np.repeat(wanders, [x.size for x in graph.variables])
        is_traced = graph.loss.of_residual and not self.sample.calls_python
        is_cornered = is_traced and self.structure.has_nonsmooth_model
        if (wandering & curved).sum() > 1 or is_cornered:
            return np.inf
        return 8 if (wandering & curved).any() or curved.sum() > 2 else 3

    def residuals(self, theta: np.ndarray) -> np.ndarray | None:
        """The loss's slope in each row's first output, where that says what is left to explain."""
        sample, graph = self.sample, self.sample.graph
        if not self.structure.has_target:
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

    def with_plain_signs(self, best: np.void) -> np.ndarray:
        """Where only its square matters, as with a width, an entry is given as positive."""
        theta = best["theta"]
        for entry in np.flatnonzero(
            self.unknown & ~self.linear & (theta < 0) & (-theta <= self.sample.parameters.high)
        )[:32]:
            flipped = np.where(np.arange(len(theta)) == entry, -theta, theta)
            if self.sample.value(flipped) == self.sample.value(theta):
                theta = flipped
        return theta


@graph_cache
def _loss_slope(graph: RowGraph) -> list[Node]:
    return gradient(graph.unweighted, [graph.prediction])
