"""Finds starting values for many fits of one model at once. They try one another's solutions."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from downslope.data.rows import scattered_positions
from downslope.graph.nodes import constant
from downslope.methods.starts.centring import Centring
from downslope.methods.starts.datasets import Datasets
from downslope.methods.starts.guesses import Guesser
from downslope.methods.starts.halving import Multistart
from downslope.methods.starts.probing import probed_roles
from downslope.methods.starts.projection import Projection
from downslope.methods.starts.roles import Roles, traced_roles
from downslope.methods.starts.samples import with_smoothing
from downslope.methods.starts.symmetry import canonical
from downslope.problem.objective import Objective
from downslope.problem.structure import structure_of

SAMPLE_ROWS = 2048
_PILOTS = 4  # Fits that get a whole search first.
_MAX_BLOCK_ROWS = 1 << 19
AS_GOOD = 2.0  # Dispersions. A total that is higher by this lies two standard errors away.
_DISTINCT = 4.0  # Standard errors between two minima.
_MAX_RIVALS = 6


def roles_of(data: Datasets, rng: np.random.Generator) -> Roles:
    if data.objective.calls_python:
        return probed_roles(data[np.array([0])], rng)
    layout = data.objective.parameters
    values = layout.fixed_inputs() | {name: each[0] for name, each in data.inputs.items()}
    nodes = (*layout.fixed_variables.values(), *layout.constants)
    fixed = tuple((x, constant(values[x.detail])) for x in nodes)
    return traced_roles(data.objective.graph, fixed)


class Search:
    """A multistart on data that were prepared for it, and its results in the model's terms."""

    def __init__(
        self,
        data: Datasets,
        starts: np.ndarray,
        rng: np.random.Generator,
        max_visits: float = np.inf,
        roles: Roles | None = None,
    ) -> None:
        self.data, self.roles = data, roles or roles_of(data, rng)
        self.unknown = np.isnan(starts).all(0)
        self.centring = Centring(data, np.isnan(starts))
        prepared = with_smoothing(self.centring.data)
        self.multistart = Multistart(prepared, self.roles, starts, rng, max_visits)

    def run(self, pilots: Search | None = None) -> Self:
        if pilots is None:
            self.multistart.run()
        else:  # A pattern that they all show is the model's fault, and no search will remove it.
            usual = max(1.0, 1.5 * float(np.median(pilots.multistart.pattern)))
            self.multistart.run(usual, self._warm_starts(pilots))
        return self

    def _warm_starts(self, pilots: Search) -> np.ndarray:
        """Return the pilot fits' solutions for every fit, scaled and shifted to its own data."""
        roles, rng = self.roles, self.multistart.rng
        ours, theirs = (Guesser(x.data, roles, rng) for x in (self, pilots))
        solutions = np.nan_to_num(pilots.multistart.best["theta"], nan=1.0)
        guesses = np.tile(solutions, (len(self.data), 1, 1))
        for entry in np.flatnonzero(~roles.is_linear).tolist():
            if place := roles.positions.get(entry):
                new, old = ours.column(*place), theirs.column(*place)
                guesses[..., entry] = (
                    new.low + new.range * (solutions[:, entry] - old.low.T) / old.range.T
                )
                continue
            for node, power in zip(roles.columns, roles.powers[entry], strict=True):
                if power:
                    ratio = ours.column(node).range / theirs.column(node).range.T
                    guesses[..., entry] *= ratio**power
        return guesses

    def solutions(self) -> np.ndarray:
        """Return each fit's best point in canonical form, or NaN where none was finite."""
        best = self.multistart.best
        is_found = best["total"][:, None] < np.inf
        return np.where(is_found, self._canonical(np.where(is_found, best["theta"], 1.0)), np.nan)

    def _canonical(self, thetas: np.ndarray) -> np.ndarray:
        project = self.multistart.project
        if not self.centring.changes:
            return canonical(project, self.roles, thetas, self.unknown)
        thetas = self.centring.undo(canonical(project, self.roles, thetas, self.unknown))
        if self.roles.is_phase.any():  # Undoing has turned the phases many times round.
            project = Projection(with_smoothing(self.data), self.roles.is_linear)
            thetas = canonical(project, self.roles, thetas, self.unknown)
        return thetas

    def rival(self) -> np.ndarray | None:
        """Return a minimum of the first fit that is as good as its best, but not equivalent."""
        best, project = self.multistart.best[0], self.multistart.project
        if not best["is_regular"] or self.data.objective.graph.loss.target == "none":
            return None
        own, variance = best["theta"], best["dispersion"] + 1e-20 * best["magnitude"]
        errors = np.sqrt(np.square(best["inverse_root"]).sum(0) * variance / best["count"])
        margin = np.where(self.roles.is_threshold, np.inf, _DISTINCT * errors + 1e-4 * abs(own))
        for found in self.multistart.finalists:
            thetas, excess = found["theta"], (found["total"] - best["total"]) / variance
            is_rival = (
                found["is_regular"] & (excess < AS_GOOD) & (abs(thetas - own) > margin).any(1)
            )
            if not is_rival.any():
                continue
            # Signs, the order of like terms, whole turns and aliases change nothing that is fitted.
            order = abs(own).argsort()
            has_same_sizes = (abs(np.sort(abs(thetas)) - abs(own)[order]) <= margin[order]).all(1)
            is_rival &= (excess > 0.01) | ~(has_same_sizes | self.roles.is_periodic.any())
            for theta in thetas[is_rival][:_MAX_RIVALS]:
                ours, theirs = (
                    canonical(project, self.roles, x[None], self.unknown) for x in (own, theta)
                )
                if (abs(ours - theirs) > margin).any():
                    return self._canonical(theta[None])[0]
        return None


def search_each(
    data: Datasets,
    starts: np.ndarray,
    rng: np.random.Generator,
    max_visits: float = np.inf,
    roles: Roles | None = None,
) -> np.ndarray:
    """Return a solution for each fit. A few get a whole search, and the rest begin from theirs."""
    roles = roles or roles_of(data, rng)
    chosen = scattered_positions(len(data), _PILOTS)
    if len(data) <= _PILOTS:
        return Search(data, starts, rng, max_visits, roles).run().solutions()
    pilots = Search(data[chosen], starts[chosen], rng, max_visits, roles).run()
    solutions = np.empty(starts.shape)
    per_block = max(_MAX_BLOCK_ROWS // int(data.lengths.max()), 1)
    for first in range(0, len(data), per_block):
        fits = np.arange(first, min(first + per_block, len(data)))
        solutions[fits] = (
            Search(data[fits], starts[fits], rng, max_visits, roles).run(pilots).solutions()
        )
    return solutions


def starts_for_many(
    objective: Objective,
    spans: np.ndarray,
    starts: np.ndarray,
    low: np.ndarray | None,
    high: np.ndarray | None,
    inputs: Mapping[str, np.ndarray] | None,
    seed: int,
) -> np.ndarray:
    """Return `starts` with its NaNs replaced, or with a row of NaN where no finite start was found.

    The other arguments are those of `minimise_many`. Every span must hold a row.
    """
    fits, layout = np.flatnonzero(np.isnan(starts).any(1)), objective.parameters
    if not fits.size:
        return starts
    low = np.broadcast_to(layout.low if low is None else low, starts.shape)
    high = np.broadcast_to(layout.high if high is None else high, starts.shape)
    structure = structure_of(objective.graph)
    if structure.is_linear and objective.graph.loss.is_convex and not structure.has_domain_boundary:
        return np.nan_to_num(starts).clip(low, high)
    everything = Datasets(objective, spans[:, 1] - spans[:, 0], low, high, inputs or {})
    data = everything.gathered(
        fits, spans[fits], None if objective.model.mixes_rows else SAMPLE_ROWS
    )
    found = starts.copy()
    with np.errstate(all="ignore"):
        found[fits] = search_each(data.sorted(), starts[fits], np.random.default_rng(seed))
    return found
