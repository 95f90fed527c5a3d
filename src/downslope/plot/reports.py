"""Self-contained pages: a verdict, a table and pictures."""

import base64
import io
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from downslope.data.atomic import replacing
from downslope.plot import style
from downslope.plot.choice import suitable
from downslope.plot.curves import CurvePlot, curve
from downslope.plot.diagnostics import predicted, residuals
from downslope.plot.histories import history, parameters, row_counts
from downslope.plot.inference import MAX_CORRELATED, correlated_entries, correlations
from downslope.plot.landscapes import landscape
from downslope.plot.observations import Observations
from downslope.plot.series import ColumnRoles
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, StudyLike, entry_names
from downslope.plot.sweeps import draw_paths, sweep
from downslope.problem.model import Model
from downslope.results.coefficients import coefficient_table
from downslope.results.pages import render
from downslope.results.result import Result
from downslope.results.summary import Summary, rounded

_MAX_FOR_LANDSCAPE = 100  # Among more parameters, a slice through two says little.
_MIN_LONG_STEPS = 200


class Picture(NamedTuple):
    caption: str
    encoded: str
    is_wide: bool

    @classmethod
    def of(cls, ax: Axes, caption: str) -> Picture:
        figure, content = np.ravel(ax)[0].figure, io.BytesIO()
        # The browser sets the words, so it does not matter which letters Matplotlib's font lacks.
        with matplotlib.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(content, format="svg", dpi=130, metadata={"Date": None})
        is_wide = figure.get_figwidth() > 1.5 * style.SIZE[0]
        return cls(caption, base64.b64encode(content.getvalue()).decode(), is_wide)


def detached_axes(*grid: int, figsize: tuple[float, float] = style.SIZE, **keywords: Any) -> Axes:
    """Return axes on a figure that pyplot does not know of, and so never shows or keeps."""
    return Figure(figsize, layout="constrained").subplots(*grid, **keywords)


def write_page(path: str | os.PathLike[str], pictures: Iterator[Picture], **values: Any) -> None:
    page = render("report.html", pictures=list(pictures), **values)
    with replacing(path) as file:
        file.write(page.encode())


def write_report(fit: FitLike, path: str | os.PathLike[str]) -> None:
    """Write a fit's page: its result, and then its descent if that is worth seeing."""
    result = fit.result
    title = f"Fit of {result.model.definition.description}"
    values = {"summary": Summary.of(result), "limits": _limits(result)}
    write_page(path, _fit_pictures(fit), title=title, opening="summary.html", **values)


def _limits(result: Result) -> dict[str, tuple[str, str]]:
    """Return the 95% interval and the p-value of each entry that has them, as text."""
    if result.uncertainty.why_none:
        return {}
    table = coefficient_table(result)
    rows = zip(*(table[x].tolist() for x in ("name", "stderr", "low", "high", "p")), strict=True)
    return {
        name: (
            f"{rounded(low, error)[0]} to {rounded(high, error)[0]}",
            "< 0.0001" if p < 1e-4 else f"{p:.2g}",
        )
        for name, error, low, high, p in rows
        if 0 < error < np.inf
    }


def _fit_pictures(fit: FitLike) -> Iterator[Picture]:
    result, solution = fit.result, fit.result.solution
    if fit.objective is not None:
        yield from _data_pictures(fit, Observations.of(fit))
    if result.model.parameters.size <= MAX_CORRELATED and len(correlated_entries(result)[0]) > 1:
        caption = "The correlations of the estimates. Near ±1, one can make up for the other."
        yield Picture.of(correlations(fit, ax=detached_axes()), caption)
    is_hand_set, is_long = solution.resume_state is not None, solution.steps >= _MIN_LONG_STEPS
    if is_hand_set or is_long or solution.status != "converged":
        yield from _descent_pictures(fit)


def _data_pictures(fit: FitLike, seen: Observations) -> Iterator[Picture]:
    draw, pattern = suitable(seen), "A pattern in the residuals is something that the model misses."
    if draw is curve and (roles := ColumnRoles.of(seen)):
        drawn = CurvePlot(roles, [("fit", fit.result)]).draw(None, detached_axes)
        if not np.ndim(drawn):
            yield Picture.of(drawn, f"The fit, the data and the residuals. {pattern}")
            return
        yield Picture.of(drawn, "The fit and the data, by group.")
    elif draw is not history:
        yield Picture.of(draw(fit, data=seen, ax=detached_axes()), "The fit and the data.")
    if draw in (curve, predicted):
        yield Picture.of(residuals(fit, data=seen, ax=detached_axes()), pattern)


def _descent_pictures(fit: FitLike) -> Iterator[Picture]:
    model, record = fit.result.model, fit.result.solution.history
    if record is None:
        return
    yield Picture.of(history(fit, ax=detached_axes()), "The loss during the descent.")
    yield Picture.of(parameters(fit, ax=detached_axes()), "The parameters during the descent.")
    if fit.objective is not None and _has_landscape(model):
        caption = "The loss over two parameters, and the path from the start (the ring)."
        yield Picture.of(landscape(fit, ax=detached_axes()), caption)
    if record.row_counts is not None:
        yield Picture.of(row_counts(fit, ax=detached_axes()), "How often each row was drawn.")


def _has_landscape(model: Model) -> bool:
    return len(entry_names(model, 2)) == 2 and model.parameters.size <= _MAX_FOR_LANDSCAPE


def write_study_report(study: StudyLike, path: str | os.PathLike[str]) -> None:
    title = f"Study of {study.objective.model.definition.description}"
    pictures = _study_pictures(study)
    write_page(path, pictures, title=title, opening="comparison.html", comparison=study.comparison)


def _study_pictures(study: StudyLike) -> Iterator[Picture]:
    captions = {"loss": "The loss at the end of each run."}
    if study.comparison.reached.any():
        captions = {
            "steps": "Steps until the stop rule was met.",
            "passes": "The work that those steps took.",
        }
    captions |= {"seconds": "The time of a run.", "seconds_per_step": "The time of a step."}
    for show, caption in captions.items():
        yield Picture.of(sweep(study, show, ax=detached_axes()), caption)
    if _has_landscape(study.objective.model):
        yield Picture.of(draw_paths(study, detached_axes, {}), "The path of each setting.")
