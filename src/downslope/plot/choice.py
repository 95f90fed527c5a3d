"""Picks the picture that suits a fit."""

from collections.abc import Callable
from typing import Any

from downslope.plot.centres import centres_name, clusters
from downslope.plot.classes import classifier
from downslope.plot.curves import curve, has_curve
from downslope.plot.densities import density, has_density, is_likelihood
from downslope.plot.diagnostics import predicted
from downslope.plot.histories import history
from downslope.plot.observations import Observations
from downslope.plot.series import ColumnRoles
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike
from downslope.problem.rows.weighting import has_fractions


def suitable(seen: Observations) -> Callable[..., Axes]:
    """Return the picture for a fit; `history` if its output cannot be drawn over the rows."""
    model = seen.model
    if model.loss.target == "none":
        if centres_name(model, seen.width):
            return clusters
        return density if has_density(seen) and is_likelihood(seen) else history
    if model.classes is not None and not _suits_probability_curve(seen):
        return classifier if seen.y.size == seen.rows.count else history
    if seen.y.shape[1:] != model.output_shape:
        return history
    return curve if has_curve(seen) else predicted


def _suits_probability_curve(seen: Observations) -> bool:
    """Return whether y holds proportions, or all but one of several columns are constant."""
    if not seen.has_probabilities:
        return False
    if has_fractions(seen.y):
        return True
    roles = ColumnRoles.of(seen)
    return seen.width > 1 and roles is not None and not roles.groups


def picture(
    fit: FitLike, data: object = None, y: object = None, ax: Axes = None, **keywords: Any
) -> Axes:
    """Draw the fit over its rows, or over `data` and `y`. Without rows, draw its history.

    `others=[...]` overlays more fits; the other keywords go to the picture that is chosen.
    """
    fits = (fit, *keywords.pop("others", ()))
    if fit.objective is None and data is None and y is None:
        return history(*fits, ax=ax, **keywords)
    seen = Observations.of(fit, data, y)
    draw = suitable(seen)
    may_be_curve = draw is predicted or (draw is classifier and seen.has_probabilities)
    if may_be_curve and any(keywords.get(name) for name in ("x", "by", "terms")):
        draw = curve
    return draw(*fits, ax=ax, **keywords, **({} if draw is history else {"data": seen}))
