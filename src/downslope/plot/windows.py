"""Which parameters a landscape shows, over what ranges, and where the others are held."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope.plot.subjects import Values, entries_named, entry_names, point_near
from downslope.problem.objective import Objective
from downslope.results.result import Result

Over = Mapping[str, Any] | Sequence[str] | None

_ERRORS_SHOWN = 4  # Standard errors on each side of a fit.
_ROOM = 0.4  # Beyond the fit, as a share of the paths' extent, so that the far slope shows.
_LARGEST = 1e30
_MAX_GROWTH = 10  # Times the first loss: a diverging path leaves the picture there.


@dataclass
class Window:
    names: list[str]
    entries: list[int]
    limits: np.ndarray  # (low, high) for each entry.
    centre: np.ndarray  # All of theta.
    truth: np.ndarray | None  # The entries alone.
    note: str

    @classmethod
    def of(
        cls,
        objective: Objective,
        results: Sequence[Result],
        count: int,
        over: Over,
        ranges: Mapping[str, Any],
        at: Values | None = None,
        truth: Values | None = None,
    ) -> Window:
        """Choose `count` parameters: those in `over` and `ranges`, and then the first ones."""
        model, layout = objective.model, objective.parameters
        over = [over] if isinstance(over, str) else over or ()
        asked = {**(over if isinstance(over, Mapping) else dict.fromkeys(over)), **ranges}
        given = {
            entry: (label, _checked(name, pair))
            for name, pair in asked.items()
            for label, entry in entries_named(model, [name]).items()
        }
        for label, entry in entries_named(model, entry_names(model, count)).items():
            if len(given) < count:
                given.setdefault(entry, (label, None))
        if len(given) != count:
            have = (
                f"{len(given)} were named" if len(given) > count else f"the model has {len(given)}"
            )
            raise ValueError(f"This picture is over {count} parameters, but {have}.")
        if any(x.model.parameters.places != layout.places for x in results):
            raise ValueError("The fits must have the same parameters as the problem.")

        entries = list(given)
        best = min(results, key=lambda x: x.solution.loss, default=None)
        centre = _centre(objective, best, at or {}, {i: pair for i, (_, pair) in given.items()})
        known = None if truth is None else _replaced(objective, centre, truth)[entries]
        framed = [x for x in results if x.solution.status != "diverged"] or results
        visited = [centre[entries], *(_bounded_path(x)[:, entries] for x in framed)]
        points = np.vstack(visited if known is None else [*visited, known])
        errors = np.zeros(count) if best is None else best.uncertainty.errors[entries]
        limits = _around(points, centre[entries], errors)
        limits = np.clip(limits, layout.low[entries, None], layout.high[entries, None])
        for axis, (_, pair) in enumerate(given.values()):
            limits[axis] = limits[axis] if pair is None else pair
        where = "as given" if at else "at their starting values" if best is None else "at the fit"
        note = f"Other parameters are held {where}" if layout.size > count else ""
        return cls([label for label, _ in given.values()], entries, limits, centre, known, note)

    def path(self, result: Result) -> np.ndarray:
        """Return a row for each finite recorded step, ending at the fit."""
        solution = result.solution
        points = _recorded(result)[:, self.entries]
        if solution.status != "diverged":  # An average, or the best point, is not the last step.
            points = np.vstack([points, solution.theta[self.entries]])
        far = 1e6 * np.ptp(self.limits, axis=1)
        return points[(abs(points - self.limits[:, 0]) < far).all(1)]


def _checked(name: str, pair: Any) -> tuple[float, float] | None:
    if pair is None:
        return None
    try:
        low, high = map(float, pair)
    except TypeError, ValueError:
        raise TypeError(
            f"The range of {name!r} must be a pair (low, high), not {pair!r}."
        ) from None
    if not -np.inf < low < high < np.inf:
        raise ValueError(f"The range of {name!r} must be finite and rise, but is {pair!r}.")
    return low, high


def _replaced(objective: Objective, theta: np.ndarray, values: Values) -> np.ndarray:
    layout = objective.parameters
    known = {x: value for x, value in layout.named(theta).items() if np.isfinite(value).all()}
    return layout.flatten(known | dict(values))


def _centre(
    objective: Objective, best: Result | None, at: Values, ranges: Mapping[int, Any]
) -> np.ndarray:
    if best is not None:
        return point_near(best, at)
    layout = objective.parameters
    theta = layout.start.copy()
    for entry, pair in ranges.items():
        if pair is not None and not pair[0] <= theta[entry] <= pair[1]:
            theta[entry] = np.mean(pair)
    for name, value in layout.named(theta).items():
        if name not in at and np.isnan(value).any():
            raise ValueError(
                f"The picture needs a value for {name!r}. Give it a fit, or at={{{name!r}: ...}}."
            )
    return _replaced(objective, theta, at)


def _recorded(result: Result) -> np.ndarray:
    record = result.solution.history
    return result.solution.theta[None] if record is None else record.theta


def _bounded_path(result: Result) -> np.ndarray:
    """Return the points that the window should hold, without those of a divergence."""
    points, record = _recorded(result), result.solution.history
    if record is not None and result.solution.status == "diverged":
        is_bounded = record.loss <= _MAX_GROWTH * abs(record.loss[0])
        # A recorded loss belongs to the point before its step, so the first wild point is kept.
        points = points[: max(np.logical_and.accumulate(is_bounded).sum(), 1)]
        points = points[(abs(points) < _LARGEST).all(1)]
    return np.vstack([points, result.solution.theta])


def _around(points: np.ndarray, centre: np.ndarray, errors: np.ndarray) -> np.ndarray:
    extent = np.ptp(points, axis=0)
    reach = np.maximum(_ROOM * extent, _ERRORS_SHOWN * np.nan_to_num(errors, posinf=0))
    is_lost = reach <= 1e-9 * abs(centre)  # Nothing says what the scale is, but the value itself.
    reach = np.where(is_lost, np.where(centre == 0, 1, abs(centre) / 2), reach)
    low = np.minimum(points.min(0) - extent / 10, centre - reach)
    high = np.maximum(points.max(0) + extent / 10, centre + reach)
    return np.column_stack([low, high])
