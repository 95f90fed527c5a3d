"""Saved fits: everything that a fit knows, but no code and no rows. See docs/saving.md."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from downslope.methods.clusters.model import NearestCentre
from downslope.methods.solution import Information, Solution, Trail
from downslope.results.archive import fields_of, read_archive, require, write_archive
from downslope.results.recipes import Absent, described, rebuilt
from downslope.results.result import Result
from downslope.results.saved_models import model_document, read_model

Setup = dict[str, Any]  # The keywords that a fit was made with, as far as going on needs them.


def save(path: str | os.PathLike[str], result: Result, setup: Setup) -> None:
    document = {
        "model": model_document(result.model, result.solution.theta),
        "solution": _without_rows(result),
        "penalties": described(result.penalties),
        "totals": fields_of(result, but=("model", "solution", "penalties")),
        "setup": {name: described(value) for name, value in setup.items()},
    }
    write_archive(path, document)


def _without_rows(result: Result) -> Solution:
    """The history of k-means starts at centres that are rows of the data, so it is left out."""
    solution, trail = result.solution, result.solution.trail
    if trail is None or not isinstance(result.model.definition, NearestCentre):
        return solution
    series = fields_of(trail, but=["row_counts"])
    last: dict[str, Any] = {name: None if x is None else x[-1:] for name, x in series.items()}
    return replace(solution, trail=replace(trail, **last))


def load(path: str | os.PathLike[str], function: Callable[..., Any] | None) -> tuple[Result, Setup]:
    with read_archive(path) as archive:
        document = archive.document
        solution = archive.record(Solution, document["solution"])
        result = archive.record(
            Result,
            document["totals"],
            model=read_model(archive, document["model"], solution.theta, function),
            solution=solution,
            penalties=list(rebuilt(document["penalties"])),
        )
        _check(result)
        setup = {name: rebuilt(value) for name, value in document["setup"].items()}
        require(not setup or setup.keys() >= {"method", "seed", "errors", "y"}, "the setup")
        for rule in getattr(setup.get("method"), "stop", ()):  # Text would name a file to read.
            validation = getattr(rule, "validation", None)
            require(isinstance(validation, float | Absent | None), "the validation share")
        return result, setup


def _check(result: Result) -> None:
    """That the parts fit together, so that nothing fails later and far from its cause."""
    solution, size = result.solution, result.model.parameters.size
    require(0 < result.counted <= result.rows < 1 << 62, "the number of rows")
    require(result.precision is None or result.precision > 0, "the sum of the error bars")
    if solution.trail is not None:
        _check_trail(solution.trail, size)
    if solution.information is not None:
        _check_information(solution.information, size)
        require(result.precision or solution.information.kind != "error bars", "the kind of errors")
    if mark := solution.bookmark:
        counts = (mark.position, mark.step, mark.rows - 1, mark.average_from, mark.last_step)
        require(mark.seed >= 0 and all(0 <= x <= 1 << 62 for x in counts), "the place to resume at")


def _check_trail(trail: Trail, size: int) -> None:
    series = (trail.step, trail.epoch, trail.loss, trail.gradient_norm, trail.step_norm)
    count = trail.step.size
    require(count and all(each.shape == (count,) for each in series), "the history")
    points = (each for each in (trail.theta, trail.gradient) if each is not None)
    require(all(each.shape == (count, size) for each in points), "the history")


def _check_information(information: Information, size: int) -> None:
    root, masks = information.root, (information.held, information.idle)
    halves = (information.bread, information.meat) if information.kind == "sandwich" else ()
    require(
        root.shape[1:] == (size,)
        and root.dtype == float
        and np.isfinite(root).all()
        and information.resolution >= 0
        and all(each.shape == (size,) and each.dtype == bool for each in masks)
        and all(each is not None and each.shape == (len(root),) * 2 for each in halves)
        and (information.classes == 0 or size % information.classes == 0 < information.classes),
        "the curvature",
    )
