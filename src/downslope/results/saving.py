"""Saves and loads a fit: everything that it knows, but no code and no rows. See docs/format.md."""

import os
from collections.abc import Callable
from typing import Any

from downslope.methods.kmeans.model import NearestCentre
from downslope.results.absent import Absent
from downslope.results.archive import copied, require, write_archive
from downslope.results.goodness import keep_goodness
from downslope.results.recipes import described, rebuilt
from downslope.results.result import Fitted, Goodness, Result, Setup
from downslope.results.saved_models import read_model, saved_model
from downslope.results.saved_solutions import read_solution, saved_solution
from downslope.results.schema import Json, SavedFit, SavedGoodness, SavedTotals


def save(path: str | os.PathLike[str], fitted: Fitted) -> None:
    result, objective, setup = fitted
    keep_goodness(result, objective)
    # The history of k-means starts at centres that are rows of the data.
    history_holds_rows = isinstance(result.model.definition, NearestCentre)
    saved = SavedFit(
        model=saved_model(result.model, result.solution.theta),
        solution=saved_solution(result.solution, whole_history=not history_holds_rows),
        penalties=described(result.penalties),
        totals=copied(result, SavedTotals),
        goodness=copied(result.goodness, SavedGoodness) if result.goodness else None,
        setup={name: described(value) for name, value in setup.items()},
    )
    write_archive(path, saved)


def read_fit(saved: SavedFit, function: Callable[..., Any] | None) -> tuple[Result, Setup]:
    _check_totals(saved)
    result = copied(
        saved.totals,
        Result,
        model=read_model(saved.model, saved.solution.theta, function),
        solution=read_solution(saved.solution),
        penalties=rebuilt(saved.penalties),
        goodness=saved.goodness and copied(saved.goodness, Goodness),
    )
    return result, read_setup(saved.setup)


def _check_totals(saved: SavedFit) -> None:
    totals, information = saved.totals, saved.solution.information
    require(0 < totals.counted <= totals.rows < 1 << 62, "the number of rows")
    require(totals.precision is None or totals.precision > 0, "the sum of the error bars")
    checksums = saved.goodness.checksums.values() if saved.goodness else ()
    require(all(each.shape == (2,) for each in checksums), "the sums of the columns")
    if information is not None and information.kind == "error bars":
        require(totals.precision, "the kind of errors")


def read_setup(saved: dict[str, Json]) -> Setup:
    setup = {name: rebuilt(value) for name, value in saved.items()}
    require(not setup or setup.keys() >= {"method", "seed", "errors", "y"}, "the setup")
    rules = getattr(setup.get("method"), "stop", None)
    for rule in rules if isinstance(rules, list) else [rules]:  # Text would name a file to read.
        validation = getattr(rule, "validation", None)
        require(isinstance(validation, float | Absent | None), "the validation share")
    return setup
