"""Random starting values, of the sizes that the data and the model's units suggest."""

import numpy as np

from downslope.data.rows import is_sparse
from downslope.graph import build
from downslope.graph.gradient import gradient
from downslope.methods.starts.units import units_of
from downslope.problem.objective import Objective


class Guesser:
    def __init__(self, sample: Objective, rng: np.random.Generator) -> None:
        self.sample, self.rng = sample, rng
        self.residuals: np.ndarray | None = None
        self.units = units = units_of(sample.graph)
        stored = [sample.rows.columns[node.detail] for node in units.columns]
        self.data = [np.asarray(x.data if is_sparse(x) else x, float) for x in stored] or [
            np.ones(1)
        ]
        self.sizes = np.array([np.abs(x).max(initial=0) or 1.0 for x in self.data])
        self.spreads = np.array(
            [x.std() or size for x, size in zip(self.data, self.sizes, strict=True)]
        )
        places = list(dict.fromkeys(filter(None, units.places)))
        zeros = np.zeros(sample.parameters.size)
        self.places = dict(zip(places, sample.by_row(places, zeros), strict=True)) if places else {}

    def draw(self, count: int, wild: float, residuals: np.ndarray | None = None) -> np.ndarray:
        """`wild` is the share of values that ignore the units, in case those mislead.

        `residuals` are those of the best fit so far: peaks and waves are sought where they are.
        """
        layout, rng = self.sample.parameters, self.rng
        self.residuals = (
            residuals if residuals is not None and np.isfinite(residuals).all() else None
        )
        drawn = np.empty((count, layout.size))
        for number, each in enumerate(layout.moving):
            shape = (count, each.size)
            values = (
                self.by_units(number, shape) if self.units.is_known[number] else self.blindly(shape)
            )
            values = np.where(rng.random(shape) < wild, self.blindly(shape), values)
            drawn[:, layout.slices[each.name]] = values
        drawn *= (
            np.where(rng.random(drawn.shape) < 0.5 * (rng.random((count, 1)) < 0.5), -1, 1)
            ** self.signed()
        )
        return self.within_bounds(drawn)

    def signed(self) -> np.ndarray:
        sizes = [node.size for node in self.sample.graph.variables]
        return np.repeat([place is None for place in self.units.places], sizes)

    def by_units(self, number: int, shape: tuple[int, int]) -> np.ndarray:
        rng, place, powers = self.rng, self.units.places[number], self.units.powers[number]
        if place is not None:
            values = self.places[place].reshape(len(self.places[place]), -1)
            if shape[1] % values.shape[1] == 0:  # Whole rows, as the centres of clusters need.
                chances = (
                    None
                    if self.residuals is None
                    else self.residuals**2 + np.mean(self.residuals**2)
                )
                size = (shape[0], shape[1] // values.shape[1])
                picked = rng.choice(
                    values,
                    size,
                    p=None if chances is None or not chances.any() else chances / chances.sum(),
                )
            else:
                picked = rng.choice(values.ravel(), shape)
            return picked.reshape(shape) + values.std() * rng.normal(size=shape) * rng.choice(
                [0.02, 0.02, 0.02, 2], shape
            )
        if (
            self.units.waves[number] is not None
            and np.abs(powers).tolist().count(1) == np.count_nonzero(powers) == 1
        ):
            return self.by_spectrum(number, shape)
        scale = np.where(
            rng.random(shape) < 0.6, np.prod(self.spreads**powers), np.prod(self.sizes**powers)
        )
        # Features are more often narrower than the data's range than wider.
        return scale * 10 ** (rng.uniform(-1, 1, shape) - 0.4 * np.clip(powers.sum(), -2, 2))

    def by_spectrum(self, number: int, shape: tuple[int, int]) -> np.ndarray:
        """A frequency or a period: mostly one of the strongest in the data, else any."""
        rng, powers, angle = self.rng, self.units.powers[number], self.units.waves[number]
        column = int(np.flatnonzero(powers)[0])
        x, count = self.data[column], self.sample.count
        turns = 10 ** rng.uniform(-1, np.log10(count / 2), shape)  # Over the whole range of x.
        signal = self.data[-1] if self.residuals is None else self.residuals
        if x.shape == signal.shape == (count,) and np.ptp(x) > 0:
            strongest = _strongest_waves(x, signal)
            turns = np.where(
                rng.random(shape) < 0.7,
                strongest[(len(strongest) * rng.random(shape) ** 3).astype(int)],
                turns,
            )
        # The model's own factor, such as 2π, shows in the angle's slope with all parameters at 1.
        assert angle is not None
        ones = np.ones(self.sample.parameters.size)
        as_real = build.convert(self.units.columns[column], "float")
        (slope,) = self.sample.by_row(gradient(angle, [as_real]), ones)
        factor = np.median(np.abs(slope)) or 1.0
        return (2 * np.pi * turns / (np.ptp(x) or 1.0) / factor) ** -powers[column]

    def blindly(self, shape: tuple[int, int]) -> np.ndarray:
        rng = self.rng
        column = rng.integers(len(self.data), size=shape)
        near_one, spread = 10 ** rng.uniform(-1, 1, shape), self.spreads[column]
        seen = np.stack([rng.choice(x.ravel() if x.size else [0], shape) for x in self.data])
        families = [
            near_one,
            np.take_along_axis(seen, column[None], 0)[0],
            spread * near_one / 3,
            near_one / spread,
            self.sizes[column] * near_one / 2,
            10 ** rng.uniform(-6, 4, shape),
        ]
        return np.choose(rng.integers(len(families), size=shape), families)

    def within_bounds(self, drawn: np.ndarray) -> np.ndarray:
        layout = self.sample.parameters
        if not layout.is_bounded:
            return drawn
        low, high = layout.low, layout.high
        between = low + (high - low) * self.rng.random(drawn.shape)
        inside = np.where(
            np.isfinite(between),
            between,
            np.where(np.isfinite(low), low + abs(drawn), high - abs(drawn)),
        )
        return np.where((low <= drawn) & (drawn <= high), drawn, inside)


def _strongest_waves(x: np.ndarray, signal: np.ndarray) -> np.ndarray:
    """The periodogram's highest peaks, in turns over the range of x, strongest first."""
    along, cells, padding = (x - x.min()) / np.ptp(x), 8 * len(x), 8
    level = signal - np.polynomial.Polynomial.fit(along, signal, 1)(along)
    gridded = np.bincount(np.rint(along * cells).astype(int), level, cells + 1)
    # Beyond one turn for every two rows, evenly spaced data shows only aliases.
    power = np.abs(np.fft.rfft(gridded, padding * cells))[: padding * len(x) // 2 + 2]
    peaks = 1 + np.flatnonzero((power[1:-1] >= power[:-2]) & (power[1:-1] >= power[2:]))
    return np.append(peaks[np.argsort(-power[peaks])[:8]] / padding, 0.5)
