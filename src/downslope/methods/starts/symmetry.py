"""Chooses one way round for equivalent minima: widths and slopes positive, like terms in order.

Each change is kept only if, with the linear entries solved again, it leaves the loss as it was.
"""

import itertools
import math

import numpy as np

from downslope.graph.nodes import ancestry
from downslope.methods.starts.datasets import Datasets
from downslope.methods.starts.projection import Projection
from downslope.methods.starts.roles import Roles

_MAX_ENTRIES = 64


def canonical(
    project: Projection, roles: Roles, thetas: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """Return each fit's point in its canonical form. Only the `free` entries may change."""
    if len(free) > _MAX_ENTRIES:
        return thetas
    thetas, curved = thetas.copy(), free & ~roles.is_linear

    def change_where(wanted: np.ndarray, changed: np.ndarray, is_plainer: bool = False) -> None:
        if not (fits := np.flatnonzero(wanted)).size:
            return
        both = project(np.tile(fits, 2), np.vstack([thetas[fits], changed[fits]]), free)
        (before, after), points = both.totals.reshape(2, -1), both.thetas[len(fits) :]
        is_kept = (abs(after - before) <= 1e-6 * abs(before) + _rounding(project)[fits]) & (
            after < np.inf
        )
        is_kept &= (points[:, curved] == changed[fits][:, curved]).all(1)  # Not cut by a bound.
        if is_plainer:
            is_kept &= (points < 0)[:, roles.is_linear].sum(1) < (thetas[fits] < 0)[
                :, roles.is_linear
            ].sum(1)
        thetas[fits[is_kept]] = points[is_kept]

    def turn(entry: int, half: np.ndarray | float, low: np.ndarray | float) -> None:
        """Make a wave's amplitude positive, and bring its phase within one period of `low`."""
        changed = thetas.copy()
        changed[:, entry] += half
        has_negative = (thetas[:, roles.is_linear & roles.coupling[:, entry]] < 0).any(1)
        change_where(has_negative & np.isfinite(half), changed, is_plainer=True)
        changed, beyond = thetas.copy(), thetas[:, entry] - low
        changed[:, entry] = low + beyond % (2 * half)
        change_where(((beyond < 0) | (beyond > 2 * half)) & np.isfinite(half), changed)

    data, entries, signed = project.data, np.arange(len(free)), curved & ~roles.is_position
    for entry in np.flatnonzero(signed & ~roles.is_phase & (thetas < 0).any(0)).tolist():
        alone, term = entries == entry, signed & (roles.terms == roles.terms[entry])
        # A frequency takes its phase with it, and a width perhaps its skew.
        for flipped in (
            alone,
            *(alone | (entries == x) for x in np.flatnonzero(term & ~alone)[:4]),
        ):
            change_where(thetas[:, entry] < 0, np.where(flipped, -thetas, thetas))
    for entry in np.flatnonzero(curved & roles.is_phase).tolist():
        half = math.pi * roles.factor[entry]
        turn(entry, half, -half)
    for entry in np.flatnonzero(curved & roles.is_periodic & roles.is_position).tolist():
        node, component = roles.positions[entry]
        first = np.nanmin(data.padded(data.evaluate(node, thetas)[component]), 1)
        turn(entry, _half_period(data, thetas, entry), first)
    for first, second in _like_terms(roles, curved):
        swapped = thetas.copy()
        swapped[:, first], swapped[:, second] = thetas[:, second], thetas[:, first]
        change_where(thetas[:, first[0]] > thetas[:, second[0]], swapped)
    return thetas


def _half_period(data: Datasets, thetas: np.ndarray, entry: int) -> np.ndarray:
    """Return for each fit the shift of an entry that turns its slowest wave by half a cycle."""
    shifted = thetas + (np.arange(thetas.shape[1]) == entry)
    half = np.full(len(thetas), np.nan)
    for node in ancestry([data.objective.graph.prediction]):
        if node.kind == "map" and node.detail in ("sin", "cos") and node.per_row:
            before, after = (data.evaluate(node.inputs[0], x)[0] for x in (thetas, shifted))
            radians = abs(data.padded(after - before)[:, 0])
            half = np.fmax(half, math.pi / np.where(radians > 0, radians, np.nan))
    return half


def _rounding(project: Projection) -> np.ndarray:
    """Return the differences in each fit's total that rounding alone can make."""
    data, target = project.data, project.data.objective.graph.target
    return 1e-16 * np.square(data.column(target)).sum(1) if target.per_row else np.zeros(len(data))


def _like_terms(roles: Roles, curved: np.ndarray) -> list[tuple[list[int], list[int]]]:
    """Return the pairs of terms whose entries have the same roles. The first is the sort key."""

    def role(entry: int) -> tuple:
        return not roles.is_position[entry], not roles.is_wave[entry], *-abs(roles.powers[entry])

    labels = sorted(set(roles.terms[curved].tolist()))
    if len(labels) < 2:
        return []
    terms = [sorted(np.flatnonzero(curved & (roles.terms == x)).tolist(), key=role) for x in labels]
    pairs = itertools.combinations(terms, 2)
    return [(a, b) for a, b in pairs if list(map(role, a)) == list(map(role, b))]
