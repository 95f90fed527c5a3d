"""Random starting values, of the sizes that the data and the parameters' roles suggest.

Guesses have the shape (fits, guesses, entries).
"""

import math
from functools import cached_property

import numpy as np

from downslope.graph.nodes import Node
from downslope.methods.starts.datasets import Datasets
from downslope.methods.starts.residuals import prominence, standardised, strongest_frequencies
from downslope.methods.starts.roles import Roles

_SPECTRAL_PEAKS = 16


class PaddedColumn:
    """A padded column, and each fit's extent in it."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.low, self.high = np.fmin.reduce(values, 1)[:, None], np.fmax.reduce(values, 1)[:, None]
        self.size = np.maximum(self.high, -self.low)
        self.size[self.size == 0] = 1
        self.range = np.where(self.high > self.low, self.high - self.low, self.size)

    def at(self, rows: np.ndarray) -> np.ndarray:
        return self.values[np.arange(len(rows))[:, None], rows]


class Guesser:
    """Draws for every fit at once. Peaks and waves are sought where the `residuals` show them."""

    def __init__(
        self,
        data: Datasets,
        roles: Roles,
        rng: np.random.Generator,
        residuals: np.ndarray | None = None,
    ) -> None:
        self.data, self.roles, self.rng = data, roles, rng
        self._residuals, self._columns = residuals, dict[tuple[Node, int | None], PaddedColumn]()

    def column(self, node: Node, component: int | None = None) -> PaddedColumn:
        """Return an input, or one component of any node that depends on the inputs alone."""
        if (node, component) not in self._columns:
            data = self.data
            if component is None or (node.kind == "input" and node.size == 1):
                values = data.column(node)
            else:
                values = data.padded(data.evaluate(node, np.zeros(data.low.shape))[component])
                values = np.where(np.isfinite(values), values, np.nan)
            self._columns[node, component] = PaddedColumn(values)
        return self._columns[node, component]

    @cached_property
    def residuals(self) -> np.ndarray:
        if self._residuals is not None:
            return self._residuals
        data, target = self.data, self.data.objective.graph.target
        y = data.column(target) if target.per_row else np.zeros(data.is_row.shape)
        return standardised(data, y - y.mean(1, keepdims=True))

    def draw(self, count: int, uninformed_share: float, with_linear: bool = True) -> np.ndarray:
        """Return so many guesses for each fit.

        `uninformed_share` of the values ignore the entries' roles, in case those mislead.
        """
        roles, rng, shape = self.roles, self.rng, (len(self.data), count)
        drawn = np.empty((len(roles.factor), *shape))
        rows: dict[tuple[int, int], np.ndarray] = {}  # The coordinates of one centre share a row.
        turns: dict[int, np.ndarray] = {}  # The peaks of the periodogram along each column.
        for entry, term in enumerate(roles.terms.tolist()):
            if roles.is_linear[entry] and not with_linear:
                drawn[entry] = 1.0
            elif entry in roles.positions:
                place = roles.positions[entry]
                earlier = [i for i in range(entry) if roles.positions.get(i) == place]
                key = term, int((roles.terms[earlier] == term).sum())
                rows[key] = rows[key] if key in rows else self._prominent_rows(shape)
                drawn[entry] = self._position(self.column(*place), rows[key])
            elif roles.is_wave[entry]:
                drawn[entry] = self._wave(entry, shape, turns)
            elif roles.is_phase[entry]:
                drawn[entry] = rng.uniform(0, math.tau, shape) * roles.factor[entry]
            else:
                drawn[entry] = (
                    self._scale(entry, shape) if roles.has_units[entry] else self._uninformed(shape)
                )
            if uninformed_share and not roles.is_linear[entry]:
                is_uninformed = rng.random(shape) < uninformed_share
                drawn[entry] = np.where(is_uninformed, self._uninformed(shape), drawn[entry])
        guesses = drawn.transpose(1, 2, 0)
        is_negative = rng.random(guesses.shape) < 0.5 * (rng.random((*shape, 1)) < 0.5)
        return self._within_bounds(np.where(is_negative & ~roles.is_position, -guesses, guesses))

    def mutate(self, best: np.ndarray, fresh: np.ndarray) -> np.ndarray:
        """Return variations on each fit's best point: often only one peak or wave is misplaced."""
        rng, terms, best = self.rng, self.roles.terms, best[:, None]
        kind, one = rng.random((2, *fresh.shape[:2], 1))
        in_one_term = terms == (one * (terms.max() + 1)).astype(int)
        in_subset = rng.random(fresh.shape) * max(int((terms >= 0).sum()), 3) < 1.5
        is_fresh = np.where(kind < 0.55, in_one_term, in_subset & (kind < 0.8))
        # The rest move a little, since a term that stood for two must make room for the new one.
        reach = abs(best) * np.where(self.roles.is_wave, 0.03, 1)
        for entry, place in self.roles.positions.items():
            reach[..., entry] = self.column(*place).range / 5
        size = 10 ** rng.uniform(-2.5, -0.3, kind.shape)
        nudged = best + reach * size * rng.normal(size=fresh.shape)
        return self._within_bounds(np.where(is_fresh, fresh, nudged))

    def _rows(self, shape: tuple[int, int]) -> np.ndarray:
        return (self.rng.random(shape) * self.data.lengths[:, None]).astype(int)

    @cached_property
    def _cumulative_chances(self) -> np.ndarray:
        chances = prominence(self.residuals) * self.data.is_row
        chances += (0.7 * chances.mean(1, keepdims=True) + 1e-9) * self.data.is_row
        return (chances / chances.sum(1, keepdims=True)).cumsum()

    def _prominent_rows(self, shape: tuple[int, int]) -> np.ndarray:
        fits = np.arange(shape[0])[:, None]
        found = self._cumulative_chances.searchsorted(fits + self.rng.random(shape))
        width = self.data.is_row.shape[1]
        return np.minimum(np.maximum(found - fits * width, 0), width - 1)

    def _position(self, column: PaddedColumn, rows: np.ndarray) -> np.ndarray:
        """Return values near these rows, and some beyond the data, like the pole of 1/(x - a)."""
        kind, near, far = self.rng.random((3, *rows.shape))
        inside = column.at(rows) + column.range / self.data.lengths[:, None] * (2 * near - 1)
        beyond = column.range * 10 ** (3 * far - 2.5)
        outside = np.where(near < 0.6, column.low - beyond, column.high + beyond)
        return np.where((kind < 0.85) & np.isfinite(inside), inside, outside)

    def _scale(self, entry: int, shape: tuple[int, int]) -> np.ndarray:
        """Return values from lengths between the spacing of the rows and their range."""
        roles, target = self.roles, self.data.objective.graph.target
        kind, share = self.rng.random((2, *shape))
        values, has_length = np.full(shape, roles.factor[entry]), False
        for node, power in zip(roles.columns, roles.powers[entry].tolist(), strict=True):
            if power and node is target:
                values *= self.column(node).size ** power
            elif power:
                column, has_length = self.column(node), True
                finest = np.where(kind < 0.6, 0.02, 0.3 / self.data.lengths[:, None])
                widest = np.where(kind < 0.6, 1.5, 10)
                length = column.range * finest * (widest / finest) ** share
                seen = abs(column.at(self._rows(shape))) * 10 ** (share - 0.5)
                values *= np.where((kind > 0.8) & (seen > 0), seen, length) ** power
        return (
            values
            if has_length
            else values * 10 ** ((2 * share - 1) * np.where(kind < 0.7, 0.7, 2))
        )

    def _wave(self, entry: int, shape: tuple[int, int], turns: dict[int, np.ndarray]) -> np.ndarray:
        """Return frequencies or periods: mostly of the strongest waves in the residuals."""
        roles = self.roles
        number = int(np.flatnonzero(roles.powers[entry])[0])
        column, power = self.column(roles.columns[number]), roles.powers[entry, number]
        if number not in turns:
            turns[number] = strongest_frequencies(
                column.values, self.residuals, _SPECTRAL_PEAKS
            ).turns
        kind, rank, share = self.rng.random((3, *shape))
        peaks = np.take_along_axis(turns[number], (_SPECTRAL_PEAKS * rank**4).astype(int), 1)
        any_turns = 0.1 * (5 * self.data.lengths[:, None]) ** share
        # The strongest may be a harmonic; in a chirp, it is only some of the frequencies.
        near = np.where(
            kind < 0.6, peaks, peaks / np.where(kind < 0.7, 2 + (share < 0.3), 1 / share)
        )
        radians = math.tau * np.where(kind < 0.85, near, any_turns)
        if abs(power) != 1:
            radians = math.tau * peaks * share
        return roles.factor[entry] * column.range**power * radians ** -np.sign(power)

    def _uninformed(self, shape: tuple[int, int]) -> np.ndarray:
        """Return values near 1, like the data or their reciprocals, or of any size at all."""
        rng, nodes = self.rng, self.roles.columns
        share, rows = rng.uniform(-1, 1, shape), self._rows(shape)
        near_one = 10**share
        kinds = [near_one, near_one, 10 ** (5 * share - 1), 10 ** (25 * share)]
        for column in map(self.column, nodes[:2] + nodes[2:][-1:]):
            length = column.range * near_one / 6
            kinds += [column.at(rows), length, 1 / length, column.size * near_one / 2]
        return np.choose(rng.integers(len(kinds), size=shape), kinds)

    def _within_bounds(self, guesses: np.ndarray) -> np.ndarray:
        low, high = self.data.low[:, None], self.data.high[:, None]
        is_inside = (low <= guesses) & (guesses <= high)
        if is_inside.all():
            return guesses
        between = low + (high - low) * self.rng.random(guesses.shape)
        beyond = np.where(np.isfinite(low), low + abs(guesses), high - abs(guesses))
        moved = np.where(np.isfinite(between), between, beyond)
        mirrors = (low <= -guesses) & (-guesses <= high) & ~self.roles.is_position
        return np.where(is_inside, guesses, np.where(mirrors, -guesses, moved))
