"""What the rows' weights stand for: nothing, trials or exposures, or shares of a population."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np

from downslope.data.rows import row_slices
from downslope.problem.rows.reading import SIGMA, TARGET, TRIALS, WEIGHTS, Reading, row_weight

# A rate that was saved to a few digits gives its count back to within both of these.
_MAX_ROUNDING, _MAX_RELATIVE_ROUNDING = 0.05, 0.005


class Weighting(NamedTuple):
    """Facts about the weights, and about a target that a likelihood takes for counts.

    Attributes:
        lightest, heaviest: The extremes of the weights that are not zero, with error bars.
        has_fractions: Some target is a proportion or a rate, not a whole number.
        makes_counts: Each target times its weight is whole, and so is each number of trials.
        is_aggregated: The rows cannot be single observations with whole sampling weights.
    """

    lightest: float = 1.0
    heaviest: float = 1.0
    has_fractions: bool = False
    makes_counts: bool = True
    is_aggregated: bool = False

    @property
    def is_uniform(self) -> bool:
        return self.heaviest <= self.lightest

    @property
    def are_trials(self) -> bool:
        """Whether the weights are numbers of trials or exposures, so that their scale matters."""
        return self.makes_counts and self.is_aggregated

    @property
    def fits_likelihood(self) -> bool:
        """Whether a likelihood of counts can describe the rows."""
        return self.are_trials or (self.is_uniform and not self.has_fractions)

    @classmethod
    def merged(cls, parts: Iterable[Self]) -> Self:
        lightest, heaviest, fractions, counts, aggregated = zip(*[*parts] or [cls()], strict=True)
        return cls(min(lightest), max(heaviest), any(fractions), all(counts), any(aggregated))


def has_fractions(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return False
    parts = (values[part] for part in row_slices(values, len(values)))
    return any((np.rint(each) != each).any() for each in parts)


def weighting_of(
    columns: Mapping[str, np.ndarray], has_shares: bool, has_counts: bool
) -> Weighting:
    """Describe the rows, whose target may hold proportions, or counts and rates."""
    keys = [key for key in (WEIGHTS, SIGMA) if key in columns]
    y = columns[TARGET] if has_shares or has_counts else None
    if not keys:
        are_rates = y is not None and has_fractions(y)
        return Weighting(has_fractions=are_rates, makes_counts=not are_rates)
    first = columns[keys[0]]
    return Weighting.merged(
        weighting_of_rows(
            row_weight({key: columns[key][part].astype(float) for key in keys}),
            None if y is None else y[part],
            has_shares,
        )
        for part in row_slices(first, len(first))
    )


def weighting_of_rows(
    weights: np.ndarray, y: np.ndarray | None = None, has_shares: bool = False
) -> Weighting:
    """As `weighting_of`, for so few rows that their weights are at hand."""
    lightest = weights.min() or weights.min(where=weights > 0, initial=np.inf)
    extremes = float(lightest), float(weights.max())
    are_whole = bool((np.rint(weights) == weights).all())
    if y is None:
        return Weighting(*extremes, makes_counts=are_whole)
    counts = y.T * weights
    slack = np.minimum(_MAX_RELATIVE_ROUNDING * counts, _MAX_ROUNDING)
    slack += 4 * np.finfo(y.dtype if y.dtype.kind == "f" else float).eps * counts
    makes_counts = bool((abs(counts - np.rint(counts)) <= slack).all())
    are_rates = has_fractions(y[weights > 0])
    return Weighting(
        *extremes,
        has_fractions=are_rates,
        makes_counts=makes_counts and (are_whole or not has_shares),
        is_aggregated=are_rates or not are_whole,
    )


def use_trials(reading: Reading) -> None:
    """Turn successes out of trials into proportions, weighted by the trials."""
    count, titles = reading.count(), reading.titles
    for key in reading.columns.keys() & {TARGET, TRIALS, WEIGHTS}:
        values = reading.columns[key]
        if not isinstance(values, np.ndarray) or values.size != count:
            raise ValueError(f"With trials, {titles[key]} needs one number for each row.")
        reading.columns[key] = values.reshape(count).astype(float, copy=False)
        reading.require(key, lambda x: x >= 0, "must not be negative")
    reading.require(TRIALS, lambda x: x == np.rint(x), "must be a whole number of trials")
    reading.require(TARGET, lambda x: x == np.rint(x), "must be a whole number of successes")
    successes, trials = reading.columns[TARGET], reading.columns.pop(TRIALS)
    for row in np.flatnonzero(successes > trials)[:1]:
        raise ValueError(
            f"{titles[TARGET]} has {successes[row]:g} successes out of {trials[row]:g} trials at "
            f"{reading.locate(int(row))}."
        )
    reading.columns[TARGET] = successes / np.maximum(trials, 1)
    reading.columns[WEIGHTS] = reading.columns.get(WEIGHTS, 1.0) * trials
    titles.setdefault(WEIGHTS, titles[TRIALS])
