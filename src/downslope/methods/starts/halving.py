"""The multistart: rounds of guesses, narrowed by successive halving, until the best has settled."""

from typing import NamedTuple

import numpy as np

from downslope.methods.starts.datasets import Datasets
from downslope.methods.starts.guesses import Guesser
from downslope.methods.starts.projection import Projection
from downslope.methods.starts.residuals import pattern_strength, residuals_at, strongest_frequencies
from downslope.methods.starts.roles import Roles
from downslope.methods.starts.thresholds import place_thresholds
from downslope.methods.termination import Ending
from downslope.methods.trust_region.batch import outcome_type
from downslope.methods.trust_region.descent import DescentOptions
from downslope.problem.structure import structure_of
from downslope.problem.work import outline


class Round(NamedTuple):
    guesses: int
    short: int  # The best guesses get a short descent,
    long: int  # and the best of those a long one.
    uninformed_share: float = 0.15


COMPILED_ROUNDS = (
    Round(48, 8, 2, 0),
    Round(256, 48, 8),
    Round(1024, 192, 16),
    *(Round(4096, 512, 32),) * 3,
)
PYTHON_ROUNDS = (Round(48, 3, 2, 0), Round(128, 8, 2), *(Round(384, 16, 3),) * 4)
_SHORT = DescentOptions(0.02, 12, first_radius=1.0)
_LONG = DescentOptions(0.02, 150, first_radius=1.0)
_MAX_WORK = 2e10  # Operations in the search for one fit: about a second.
_MAX_PYTHON_CALLS = 20_000
_MAX_BLOCK_VALUES = 1 << 22  # Of all the outcomes that are held at once.
_SAME = 0.05  # Of the dispersion. Totals that differ by less count as the same minimum.
_MIN_ROWS_FOR_PATTERN = 20
# The strength of a pattern that noise sometimes reaches, and of one that it does not.
_DOUBTFUL_PATTERNS = (1, 2)
# Rounds without a gain after which a search ends: by the doubt about the best fit, and by
# the model's ruggedness.
_PATIENCE = np.array([[0, 0, 1], [1, 1, 2], [1, 2, 3]])


class Multistart:
    """The search for some fits. `starts` is NaN where unknown, and `best` has the outcomes."""

    def __init__(
        self,
        data: Datasets,
        roles: Roles,
        starts: np.ndarray,
        rng: np.random.Generator,
        max_visits: float = np.inf,
    ) -> None:
        self.data, self.roles, self.starts, self.rng = data, roles, starts, rng
        self.best = np.zeros(len(data), outcome_type(starts.shape[1]))
        self.best["theta"], self.best["total"] = np.nan, np.inf
        self.hits, self.stale = np.zeros((2, len(data)), int)
        self.residuals, self.pattern = np.zeros(data.is_row.shape), np.zeros(len(data))
        self.finalists: list[np.ndarray] = []  # Of the first fit.
        self.max_visits = min(max_visits, data.objective.visits[0] + self._budget())
        self.project = Projection(data, roles.is_linear)
        self.is_fixed = roles.is_threshold if data.objective.calls_python else None
        curved = np.isnan(starts).any(0) & ~roles.is_linear
        features = int((curved & (roles.is_position | roles.is_wave)).sum())
        is_nonsmooth = structure_of(data.objective.graph).has_nonsmooth_model
        self.ruggedness = min(features + is_nonsmooth + bool((~roles.has_units & curved).any()), 2)

    def _budget(self) -> float:
        """Return the rows that the search may visit."""
        objective, size = self.data.objective, self.starts.shape[1]
        rows = objective.count / len(self.data)
        per_row = outline((objective.graph.unweighted,)).work(size) * (size + 1) + size**2
        evaluations = _MAX_WORK / (rows * per_row + size**3)
        if not self.data.is_compiled:
            calls = 2 * size + 2 if objective.model.untraced else 4  # By differences, or exactly.
            evaluations = min(evaluations, _MAX_PYTHON_CALLS / calls)
        return max(evaluations, 100) * objective.count

    def run(self, usual_pattern: float = 1.0, warm_starts: np.ndarray | None = None) -> None:
        """Search until every fit has settled, or the budget is spent.

        Args:
            usual_pattern: The strength of pattern in the residuals that raises no doubt.
            warm_starts: Guesses from other fits' solutions, which get a small round of their own.
        """
        data, size = self.data, self.starts.shape[1]
        rounds = COMPILED_ROUNDS if data.is_compiled else PYTHON_ROUNDS
        active = np.arange(len(data))
        for number, full in enumerate(
            rounds if warm_starts is None else (Round(6, 2, 1, 0), *rounds)
        ):
            if (each := self._affordable(full, active)) is None:
                return
            per_block = max(_MAX_BLOCK_VALUES // (each.guesses * (2 * size**2 + 40)), 1)
            for first in range(0, len(active), per_block):
                fits = active[first : first + per_block]
                self._round(
                    fits, each, None if warm_starts is None or number else warm_starts[fits]
                )
            active = active[~self._is_settled(active, usual_pattern, warm_starts is not None)]
            if not active.size:
                return

    def _affordable(self, full: Round, fits: np.ndarray) -> Round | None:
        """Return the round, cut down to what is left of the budget."""
        data = self.data
        left = (self.max_visits - data.objective.visits[0]) / data.lengths[fits].sum()
        needed = full.guesses * (2 if data.is_compiled else 0.5) + 12 * full.short + 40 * full.long
        share = min(left / needed, 1)
        if left < 20 or (share < 0.1 and self.finalists):
            return None
        guesses, short, long = (max(int(share * count), 1) for count in full[:3])
        return Round(guesses, short, long, full.uninformed_share)

    def _round(self, fits: np.ndarray, each: Round, warm_starts: np.ndarray | None) -> None:
        data, starts = self.data[fits], self.starts[fits]
        guesses = self._guesses(data, fits, each)
        guesses = guesses if warm_starts is None else np.hstack([warm_starts, guesses])
        unknown, (_, count, size) = np.isnan(starts)[:, None], guesses.shape
        guesses = np.where(unknown, guesses, starts[:, None]).reshape(-1, size)
        thetas, totals = self.project(fits.repeat(count), guesses, unknown.any((0, 1)), rough=True)
        lines = np.arange(len(fits))[:, None]
        kept = totals.reshape(-1, count).argsort(1)[:, : each.short]
        thetas = thetas.reshape(-1, count, size)[lines, kept]
        if self.roles.is_wave.any() and self.finalists and data.is_compiled:
            thetas = np.hstack([thetas, self._extended(fits, thetas)])
        jobs = fits[:, None].repeat(thetas.shape[1], 1)
        found = self._descend(jobs.ravel(), thetas.reshape(-1, size), _SHORT).reshape(jobs.shape)
        is_top = self._order(found).argsort(1) < each.long
        if (going := is_top & (found["ending"] == Ending.STEP_LIMIT)).any():
            found[going] = self._descend(jobs[going], found["theta"][going], _LONG)
        if self.roles.is_threshold.any():
            project = self.project if data is self.data else Projection(data, self.roles.is_linear)
            leaders = found["theta"][lines[:, 0], self._order(found)[:, 0]]
            placed = self._descend(fits, place_thresholds(project, self.roles, leaders), _LONG)
            found = np.hstack([placed[:, None], found])
        self._record(data, fits, found)

    def _guesses(self, data: Datasets, fits: np.ndarray, each: Round) -> np.ndarray:
        squares, best = self.project.squares, self.best[fits]
        view = data if squares is None or squares is self.data else squares[fits]
        needs_linear = squares is not self.data  # As a last resort, if solving for them fails.
        guesses = Guesser(view, self.roles, self.rng).draw(
            each.guesses, each.uninformed_share, needs_linear
        )
        if not self.finalists:
            # Ones are as likely as any, for a model that says nothing of its units.
            guesses[:, 0] = np.clip(1.0, data.low, data.high)
        elif (has_best := best["total"] < np.inf).any():
            guesser = Guesser(
                view, self.roles, self.rng, self.residuals[fits, : data.is_row.shape[1]]
            )
            fresh = guesser.draw(each.guesses // 2, each.uninformed_share, needs_linear)
            guesses[has_best, : fresh.shape[1]] = guesser.mutate(best["theta"], fresh)[has_best]
        return guesses

    def _extended(self, fits: np.ndarray, thetas: np.ndarray) -> np.ndarray:
        """Return points fitted to ever more of the rows: on a few, a wave's phase cannot slip."""
        jobs, points = fits.repeat(thetas.shape[1]), thetas.reshape(-1, thetas.shape[2])
        for share in (0.125, 0.25, 0.5):
            if share * self.data.lengths[fits].min() >= 3 * thetas.shape[2]:
                options = _SHORT._replace(max_evaluations=8)
                points = self.data.descend(jobs, points, options, self.is_fixed, share)["theta"]
        return points.reshape(thetas.shape)

    def _descend(self, fits: np.ndarray, thetas: np.ndarray, options: DescentOptions) -> np.ndarray:
        data = self.data
        left = (self.max_visits - data.objective.visits[0]) / data.lengths[fits].sum()
        evaluations = int(np.clip(left, 1, options.max_evaluations))
        return data.descend(
            fits, thetas, options._replace(max_evaluations=evaluations), self.is_fixed
        )

    def _order(self, outcomes: np.ndarray) -> np.ndarray:
        """Return each line's order, best first.

        A likelihood often falls without end at the edge of its domain, so there minima come first.
        """
        if self.data.objective.graph.loss.is_convex:
            return outcomes["total"].argsort(1, kind="stable")
        return np.lexsort((outcomes["total"], outcomes["ending"] != Ending.CONVERGED))

    def _record(self, data: Datasets, fits: np.ndarray, found: np.ndarray) -> None:
        """Keep each fit's best outcome, how often it has been found, and what it leaves over."""
        self.finalists.append(found[0])
        old, lines = self.best[fits], np.arange(len(fits))
        pair = np.stack([old, found[lines, self._order(found)[:, 0]]], 1)
        self.best[fits] = best = pair[lines, self._order(pair)[:, 0]]
        margin = _SAME * best["dispersion"] + 100 * best["noise"]
        is_same = abs(old["total"] - best["total"]) <= margin
        hits = (abs(found["total"] - best["total"][:, None]) <= margin[:, None]).sum(1)
        self.hits[fits] = np.where(is_same, self.hits[fits], 0) + hits
        self.stale[fits] = np.where(is_same, self.stale[fits] + 1, 0)
        if is_same.all():
            return
        residuals = residuals_at(
            data, np.where(np.isnan(best["theta"]), 1, best["theta"]).clip(data.low, data.high)
        )
        self.residuals[fits, : residuals.shape[1]] = residuals
        self.pattern[fits] = pattern_strength(residuals, data.lengths)
        for number in np.flatnonzero(self.roles.powers[self.roles.is_wave].any(0)):
            peaks = strongest_frequencies(data.column(self.roles.columns[number]), residuals, 1)
            self.pattern[fits] = np.maximum(self.pattern[fits], peaks.strength)

    def _is_settled(
        self, fits: np.ndarray, usual_pattern: float, has_warm_starts: bool
    ) -> np.ndarray:
        best, graph, hits = self.best[fits], self.data.objective.graph, self.hits[fits]
        is_found = best["total"] < np.inf
        is_exact = graph.loss.is_quadratic & (best["total"] <= 1e-20 * best["magnitude"])
        is_sound = best["is_regular"]
        if self.roles.is_threshold.any():  # It never has a slope.
            has_unused = best["is_unused"][:, ~self.roles.is_threshold].any(1)
            is_sound = (best["ending"] == Ending.CONVERGED) & ~has_unused
        can_tell = graph.target.per_row & (self.data.lengths[fits] >= _MIN_ROWS_FOR_PATTERN)
        pattern = np.where(
            can_tell, self.pattern[fits] / usual_pattern, np.where(hits >= 4, 0, 1.5)
        )
        doubt = np.where(is_sound, np.digitize(pattern, _DOUBTFUL_PATTERNS), 2)
        stale = self.stale[fits]
        has_waited = (stale >= _PATIENCE[doubt, self.ruggedness]) & (hits + stale >= 2 + doubt)
        return is_found & (is_exact | has_waited | ((doubt == 0) & has_warm_starts))
