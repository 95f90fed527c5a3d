"""Picks the picture that suits a fit."""

from collections.abc import Callable
from typing import Any

from downslope.plot.centres import centres_name, clusters
from downslope.plot.classes import classifier
from downslope.plot.curves import curve, has_curve, predicted
from downslope.plot.histories import history
from downslope.plot.observations import Observations
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike


def suitable(seen: Observations) -> Callable[..., Axes]:
    """Return the picture for a fit; `history` if its output cannot be drawn over the rows."""
    model = seen.model
    if model.loss.target == "none":
        return clusters if centres_name(model, seen.width) else history
    if model.classes is not None:
        return classifier if seen.y.size == seen.rows.count else history
    if seen.y.shape[1:] != model.output_shape:
        return history
    return curve if has_curve(seen) else predicted


def picture(
    fit: FitLike, data: Any = None, y: Any = None, ax: Axes = None, **keywords: Any
) -> Axes:
    """Draw the fit over its rows, or over `data` and `y`. Without rows, draw its history.

    `others=[...]` overlays more fits; the other keywords go to the picture that is chosen.
    """
    fits = (fit, *keywords.pop("others", ()))
    if fit.objective is None and data is None and y is None:
        return history(*fits, ax=ax, **keywords)
    seen = Observations.of(fit, data, y)
    draw = suitable(seen)
    return draw(*fits, ax=ax, **keywords, **({} if draw is history else {"data": seen}))
