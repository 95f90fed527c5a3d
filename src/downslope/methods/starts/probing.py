"""Learns the roles of an opaque model's parameters by calling it, from its symmetries.

If a change of x's units can be undone by scaling each parameter to a power, those powers are its
units. If a shift of x can be undone by shifting a parameter equally, that is a position. Both are
linear equations in the model's derivatives at any point, so x and theta are chosen near 1,
unless an entry has no effect at that size.
"""

import math

import numpy as np

from downslope.graph.nodes import Node, ancestry
from downslope.methods.starts.datasets import Datasets, main_input, plain_inputs
from downslope.methods.starts.guesses import Guesser
from downslope.methods.starts.residuals import strongest_frequencies
from downslope.methods.starts.roles import Roles
from downslope.problem.models.solver_limit import solvers_limited

_MAX_PROBED = 32  # Entries.
_STEPS = (1e-5, 1e-2)  # Relative. The second is for a noisy function, such as an ODE solver.
_SPAN = (0.2, 4.0)  # Of the x on which the model is probed.
_RANDOM_POINTS = 10  # At most of them a narrow or steep model is flat, and shows nothing.
# Relative changes in the model's values: under the first an entry is idle, and between the others
# it is neither faint nor saturated.
_IDLE_EFFECT, _MIN_EFFECT, _MAX_EFFECT = 1e-4, 0.01, 0.6
_FACTORS = [10.0 ** (sign * power) for power in range(40) for sign in (-1, 1)][1:]

type _Columns = dict[Node, np.ndarray]


@solvers_limited()
def probed_roles(data: Datasets, rng: np.random.Generator) -> Roles:
    """Return the roles for one fit. Where no symmetry holds, an entry is left without units."""
    objective, size = data.objective, data.objective.parameters.size
    graph, names = objective.graph, set(plain_inputs(objective)) - objective.model.unconverted
    inputs = [x for x in ancestry([graph.prediction]) if x.kind == "input" and x.per_row]
    columns = (*inputs, graph.target) if graph.target.per_row else tuple(inputs)
    has_units, is_threshold, is_periodic, is_linear = np.zeros((4, size), bool)
    powers, coupling = np.zeros((size, len(columns))), np.zeros((size, size), bool)
    roles = Roles(
        columns,
        powers,
        factor=np.ones(size),
        has_units=has_units,
        positions={},
        is_threshold=is_threshold,
        is_periodic=is_periodic,
        is_linear=is_linear,
        coupling=coupling,
    )
    if size > _MAX_PROBED:
        return roles
    random_points = Guesser(data, roles, rng).draw(_RANDOM_POINTS, 1.0)[0]
    probe = _Probe(data, [x for x in inputs if x.detail in names], rng)
    roles.factor[:] = probe.factor
    if graph.target.per_row:
        is_linear[:] = probe.linear_entries(random_points)
    main = next((x for x in probe.columns if x.detail == main_input(objective)), None)
    if main is not None and np.isfinite(probe.centre).all():
        coupling[:] = probe.coupling(is_linear)
        for step in _STEPS:
            if not (has_units | is_linear).all():
                probe.find_units(roles, main, step)
        probe.find_waves(roles, main)
    return Roles(**{name: vars(roles)[name] for name in Roles.__match_args__})  # Nothing cached.


class _Probe:
    """Calls the model, always within its bounds, on inputs that are evenly spaced near 1."""

    def __init__(self, data: Datasets, inputs: list[Node], rng: np.random.Generator) -> None:
        self.data, self.low, self.high = data, data.low[0], data.high[0]
        self.columns: _Columns = {}
        for node in inputs:
            _, ranks = np.unique(data.column(node)[0], return_inverse=True)
            evenly = np.interp(ranks, [0, max(ranks.max(), 1)], _SPAN)
            self.columns[node] = evenly.reshape(*node.shape, -1)
        sizes = rng.permutation(np.geomspace(0.7, 2.3, len(self.low)))
        self.theta, self.factor = self._within_bounds(sizes), np.ones(len(sizes))
        if idle := self._idle_entries(self.theta):
            mirrored = self._within_bounds(3 - sizes)  # A window is empty if its ends are swapped.
            if len(fewer := self._idle_entries(mirrored)) < len(idle):
                self.theta, idle = mirrored, fewer
        for entry in idle:
            self._rescale(entry)
        self.centre = self(self.theta)

    def _within_bounds(self, sizes: np.ndarray) -> np.ndarray:
        theta = np.where(self.high <= 0, -sizes, sizes)
        inside = self.low + (self.high - self.low) * sizes / 3
        is_outside = (theta <= self.low) | (theta >= self.high)
        return np.where(is_outside & np.isfinite(inside), inside, theta).clip(self.low, self.high)

    def _effect(self, entry: int, theta: np.ndarray, here: np.ndarray) -> float:
        """Return the relative change in the model's values, `here`, when an entry grows a third."""
        return abs(self(self.scaled(entry, 1.3, theta)) - here).max() / abs(here).max()

    def _idle_entries(self, theta: np.ndarray) -> list[int]:
        free, here = np.flatnonzero(self.low < self.high).tolist(), self(theta)
        return [i for i in free if not self._effect(i, theta, here) > _IDLE_EFFECT]

    def _rescale(self, entry: int) -> None:
        """Find the size at which an entry has an effect, as E has in exp(-E/(1.4e-23*x))."""
        for factor in _FACTORS:
            theta = self.scaled(entry, factor)
            if not self.low[entry] < theta[entry] < self.high[entry]:
                continue
            if _MIN_EFFECT < self._effect(entry, theta, self(theta)) < _MAX_EFFECT:
                self.theta, self.factor[entry] = theta, factor
                return

    def __call__(self, theta: np.ndarray, columns: _Columns | None = None) -> np.ndarray:
        prediction, theta = self.data.objective.graph.prediction, theta.clip(self.low, self.high)
        given = self.columns if columns is None else columns
        try:
            return self.data.evaluate(prediction, theta[None], given).ravel()
        except Exception:  # It may work only on its own inputs, and then they alone are probed.
            if not given:
                raise
            return np.full(self.data.objective.count * prediction.size, np.nan)

    def scaled(self, entry: int, factor: float, theta: np.ndarray | None = None) -> np.ndarray:
        theta = (self.theta if theta is None else theta).copy()
        theta[entry] *= factor
        return theta

    def linear_entries(self, random_points: np.ndarray) -> np.ndarray:
        """Return entries in which the model is jointly linear, also through zero."""
        points = [(self.theta, self.columns), *((theta, {}) for theta in random_points)]

        def is_linear(entries: np.ndarray) -> bool:
            confirmed = 0
            for theta, columns in points:
                ends = (np.where(entries, k * theta, theta) for k in (-1, 3))
                left, right = (end.clip(self.low, self.high) for end in ends)
                a, b, c = (self(x, columns) for x in (left, (left + right) / 2, right))
                if np.isfinite(b).all():
                    change, curvature = abs(c - a).max(), abs(a - 2 * b + c).max()
                    if not curvature <= 1e-6 * change + 1e-13 * abs(a).max():
                        return False
                    if change > 0:
                        confirmed += 1
                if confirmed == 2:
                    break
            return confirmed > 0

        chosen = np.zeros(len(self.theta), bool)
        for entry in np.flatnonzero(self.low < self.high):
            if is_linear(trial := chosen | (np.arange(len(chosen)) == entry)):
                chosen = trial
        return chosen

    def coupling(self, is_linear: np.ndarray) -> np.ndarray:
        """Return whether the effect of each linear entry changes with each other entry."""
        found = np.zeros((len(is_linear),) * 2, bool)
        moved = {j: self(self.scaled(j, 1.3)) for j in np.flatnonzero(~is_linear).tolist()}
        for i in np.flatnonzero(is_linear).tolist():
            theta = self.scaled(i, 0.5)
            effect = self(theta) - self.centre
            for j, there in moved.items():
                change = self(self.scaled(j, 1.3, theta)) - there - effect
                found[i, j] = abs(change).max() > 1e-5 * abs(effect).max()
        return found

    def find_units(self, roles: Roles, main: Node, step: float) -> None:
        """Fill in the powers and positions of the entries for which the symmetries are clear."""

        def by_column(node: Node, change: np.ndarray | float) -> np.ndarray:
            moved = ({node: self.columns[node] + x * change} for x in (step, -step))
            below, above = (self(self.theta, self.columns | each) for each in moved)
            return above - below

        entries = range(len(self.theta))
        slopes = np.transpose(
            [self(self.scaled(i, 1 + step)) - self(self.scaled(i, 1 - step)) for i in entries]
        )
        changes = [by_column(node, values) for node, values in self.columns.items()]
        wanted = np.transpose([*changes, 2 * step * self.centre, by_column(main, 1.0)])
        if not np.isfinite(slopes.sum() + wanted.sum()):
            return
        sizes = np.linalg.norm(slopes, axis=0)
        scale = np.where(sizes > 0, sizes, 1)
        solved = np.linalg.lstsq(slopes / scale, wanted, rcond=1e-8)[0] / scale[:, None]
        misfit = np.linalg.norm(slopes @ solved - wanted, axis=0)
        holds = misfit <= 1e-2 * np.linalg.norm(wanted, axis=0)
        powers, shifts = solved[:, :-1] * holds[:-1], solved[:, -1] * self.theta * holds[-1]
        rounded = np.round(2 * powers) / 2
        is_clear = (abs(powers - rounded) < 0.05).all(1) & (sizes > 0) & holds[:-2].all()
        numbers = [roles.columns.index(node) for node in self.columns]
        numbers += [len(roles.columns) - 1] if self.data.objective.graph.target.per_row else []
        for i in np.flatnonzero(~roles.has_units).tolist():
            roles.has_units[i] = is_clear[i]
            roles.powers[i, numbers] = rounded[i, : len(numbers)] * is_clear[i]
            if not sizes[i] and step == _STEPS[0] and self.low[i] < self.high[i]:
                is_single = (self.centre.astype(np.float32) == self.centre).all()
                jumps = (self(self.scaled(i, 1.6)) != self.centre).any()
                roles.is_threshold[i] = roles.has_units[i] = jumps and not is_single
            if roles.is_threshold[i] or (abs(shifts[i] - 1) < 0.05 and not roles.is_linear[i]):
                roles.positions[i] = main, 0

    def find_waves(self, roles: Roles, main: Node) -> None:
        """Mark the frequencies and periods: those that make the model oscillate when scaled up."""
        x, column = self.columns[main].ravel(), roles.columns.index(main)
        turns = len(np.unique(x)) / 24  # So that a factor of 2π leaves four rows in each.
        rate = math.tau * turns / np.ptp(_SPAN)
        for i in np.flatnonzero((abs(roles.powers[:, column]) == 1) & ~roles.is_linear).tolist():
            if i in roles.positions or len(x) != len(self.centre):
                continue
            power = roles.powers[i, column]
            theta = self.scaled(i, self.factor[i] * rate**-power / abs(self.theta[i]))
            change = self(self.scaled(i, 1.001, theta)) - self(theta)
            signs = np.sign(change[abs(change) > 1e-6 * abs(change).max()])
            if np.count_nonzero(np.diff(signs)) > 2 + turns:
                found = strongest_frequencies(x[None], np.sign(change)[None], 1).turns[0, 0]
                usual = np.array([1, 2, math.pi, math.tau])
                factor = usual[abs(np.log(usual * turns / found)).argmin()]
                roles.is_periodic[i], roles.factor[i] = True, self.factor[i] * factor**power
                coupling = roles.coupling[roles.is_linear]
                partners = (coupling[:, [i]] & coupling).any(0)
                roles.is_periodic |= partners & ~roles.powers.any(1)
