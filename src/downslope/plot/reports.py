"""Self-contained pages: a verdict, a table and pictures."""

import base64
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from downslope.plot import style
from downslope.plot.choice import suitable
from downslope.plot.curves import curve, predicted, residuals
from downslope.plot.histories import history, parameters, row_counts
from downslope.plot.landscapes import landscape
from downslope.plot.observations import Observations
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, StudyLike, entry_names
from downslope.plot.sweeps import draw_paths, sweep
from downslope.results.pages import render
from downslope.results.summary import Summary

_MAX_FOR_LANDSCAPE = 100  # Among more parameters, a slice through two says little.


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
    Path(path).write_text(page, encoding="utf-8")


def write_report(fit: FitLike, path: str | os.PathLike[str]) -> None:
    """Write a fit's page. One that holds no rows gets the pictures of its history alone."""
    title = f"Fit of {fit.result.model.definition.description}"
    summary = Summary.of(fit.result)
    write_page(path, _fit_pictures(fit), title=title, opening="summary.html", summary=summary)


def _fit_pictures(fit: FitLike) -> Iterator[Picture]:
    model, record = fit.result.model, fit.result.solution.history
    if fit.objective is not None:
        seen = Observations.of(fit)
        draw = suitable(seen)
        if draw is not history:
            yield Picture.of(draw(fit, data=seen, ax=detached_axes()), "The fit and the data.")
        if draw in (curve, predicted):
            caption = "The residuals. A pattern in them is something that the model misses."
            yield Picture.of(residuals(fit, data=seen, ax=detached_axes()), caption)
    if record is None:
        return
    yield Picture.of(history(fit, ax=detached_axes()), "The loss during the descent.")
    yield Picture.of(parameters(fit, ax=detached_axes()), "The parameters during the descent.")
    if fit.objective is not None and _has_landscape(model):
        caption = "The loss over two parameters, and the path from the start (the ring)."
        yield Picture.of(landscape(fit, ax=detached_axes()), caption)
    if record.row_counts is not None:
        yield Picture.of(row_counts(fit, ax=detached_axes()), "How often each row was drawn.")


def _has_landscape(model: Any) -> bool:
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
