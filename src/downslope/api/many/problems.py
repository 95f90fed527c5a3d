"""The problems of `fit_each`: objectives for one fit's rows, and for a block of fits together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from downslope.api.many.runner import FitBlock, as_fitted, keep_goodness_of
from downslope.data.categories import Categories, as_categories
from downslope.data.splits.split import Part, Split, blocks
from downslope.graph.nodes import ancestry
from downslope.methods.many import Jobs
from downslope.problem.assemble import assemble, define
from downslope.problem.formulas.definition import names_in, table_for
from downslope.problem.losses import as_loss
from downslope.problem.model import Model
from downslope.problem.models.complex_values import complex_target
from downslope.problem.models.definitions import Definition
from downslope.problem.objective import Objective
from downslope.problem.options import Options
from downslope.problem.parameters.settings import Settings
from downslope.problem.parameters.settings_by_fit import SettingsByFit
from downslope.problem.rows.error_bars import from_keywords, leave_out_missing_cells
from downslope.problem.rows.reading import (
    CLUSTERS,
    SIGMA,
    TARGET,
    TRIALS,
    WEIGHTS,
    Reading,
    read_for_fit,
)
from downslope.problem.rows.screening import unusable_rows
from downslope.problem.tracing.summaries import inputs_for_spans
from downslope.results.many.store import Results, has_knots
from downslope.results.result import Setup

# The keywords that can hold rows.
BY_ROW = {"y": TARGET, "weights": WEIGHTS, "sigma": SIGMA, "trials": TRIALS, "clusters": CLUSTERS}
BLOCK_ROWS = 1 << 18  # Enough to hide the Python around a block, and few enough to stay in cache.
_MAX_FIRST_TRIES = 8  # If the model cannot be set up for so many fits, the fault is the model's.
_ALL_MISSING = "Every row has a missing value."


class NoUsableRowsError(ValueError):
    """No fit has a row on which the model could be set up."""


@dataclass(frozen=True)
class CommonArguments:
    """What all the fits have in common. Its options hold nothing that belongs to rows or fits."""

    model: Any
    options: Options

    def definition(self, part: Part, settings: Settings) -> Definition:
        taken = [value for value in part.by_row.values() if isinstance(value, str)]
        table = table_for(self.model, part.data, names_in(self.model) + taken)
        return define(self.model, table, settings, taken)

    def reading(self, definition: Definition, part: Part) -> Reading:
        given = {name: x for name, x in part.by_row.items() if x is not None}
        extras = {BY_ROW.get(name, f"`{name}`"): x for name, x in given.items()}
        if (pairs := complex_target(part.data, given.get("y"))) is not None:
            extras[TARGET] = pairs
        table = table_for(definition, part.data, ())
        return read_for_fit(definition, part.data, table, as_loss(self.options.loss), extras)

    def objective(self, part: Part, settings: Settings, common: Model | None = None) -> Objective:
        """Return the objective on some rows, with the levels and shapes of a `common` model."""
        by_row = from_keywords(part.by_row)
        y = by_row.pop("y")
        given: dict[str, Any] = {
            "init": settings.init,
            "bounds": settings.bounds,
            "fixed": settings.fixed,
        }
        options = replace(self.options, **by_row, **given)
        return assemble(self.model, part.data, y, options, common)


@dataclass
class Problems:
    """`common` is the model whose levels, classes and shapes all the fits share."""

    call: CommonArguments
    split: Split
    settings: SettingsByFit
    common: Model

    def objective_of(self, fit: int) -> Objective:
        part = self.split.part(_rows_of(self.split, slice(fit, fit + 1)))
        settings, common = self.settings.at(fit), self.common
        if has_knots(common):  # A new definition takes them from these rows.
            definition = self.call.definition(part, settings)
            vars(definition)["by_level"] = getattr(common.definition, "by_level", {})
            common = replace(common, definition=definition)
        return self.call.objective(part, settings, common)

    def blocks(
        self, results: Results, can_batch: Callable[[Objective], bool]
    ) -> Iterator[FitBlock]:
        """Yield the fits in blocks, and note in `results` what is known before they are solved."""
        common, layout, settings = self.common, self.common.parameters, self.settings
        for name in settings.names("fixed") & layout.fixed.keys():
            results.fixed[name] = np.full((len(results), *layout.places[name][1]), np.nan)
        if any(role != "init" for role, _ in settings.varying):
            results.set_limits(slice(None), layout.low, layout.high)
        has_own_columns = has_knots(common) or any(node.per_row for node in common.summaries)
        is_batched = not (common.untraced or common.mixes_rows or has_own_columns)
        for fits in blocks(self.split.edges, BLOCK_ROWS):
            block = self._block(fits, results, is_batched)
            if block.jobs is not None and not can_batch(block.jobs.objective):
                block, is_batched = FitBlock(fits), False
            yield block

    def keep_goodness(self, results: Results, setup: Setup) -> None:
        """Read the rows again, and add each fit's goodness to its results."""
        has_batches = len(results.solutions) + len(results.reasons) < len(results)
        scratch = Results.blank(self.common, len(results), [])
        again = self.blocks(scratch, lambda _: True) if has_batches else ()
        keep_goodness_of(results, again, partial(as_fitted, self.objective_of, results, setup))

    def _block(self, fits: slice, results: Results, is_batched: bool) -> FitBlock:
        screened = _Screened(self.call, self.common.definition, self.split, fits)
        dropped = screened.count(screened.missing)
        is_empty = dropped == screened.sizes
        for at in np.flatnonzero(is_empty).tolist():
            results.reasons[fits.start + at] = (
                _ALL_MISSING if dropped[at] else "The data has no rows."
            )
        settings = self.settings.only(fits)
        limits = settings.limits(self.common.parameters, len(dropped))
        is_fine = limits.is_valid & ~is_empty & (screened.count(screened.invalid) == 0)
        if self.call.options.missing == "drop":
            results.columns["dropped"][fits] = dropped
        if self.call.options.missing != "drop" or self.common.summaries:  # These see every row.
            is_fine &= dropped == 0
        if not (is_batched and is_fine.any()):
            return FitBlock(fits)

        members = np.flatnonzero(is_fine)
        try:
            part = screened.part_with(is_fine)
            objective = self.call.objective(part, settings.at(int(members[0])), self.common)
        except TypeError, ValueError:  # Each fit on its own will tell whether it is to blame.
            return FitBlock(fits)
        fixed = {name: settings.varying["fixed", name][members] for name in settings.names("fixed")}
        inputs = {f"fixed {name}": values for name, values in fixed.items()}
        taken = {node.detail for node in ancestry([objective.graph.prediction]) if not node.inputs}
        if fixed and (objective.penalty.given or not inputs.keys() <= taken):  # As constants.
            return FitBlock(fits)
        for name, values in fixed.items():
            results.fixed[name].T[..., fits.start + members] = values.T
        if "low" in results.columns:
            results.set_limits(fits, limits.low, limits.high)
        stops = np.cumsum((screened.sizes - dropped)[members])
        spans = np.column_stack([np.append(0, stops[:-1]), stops])
        inputs |= inputs_for_spans(objective.model, objective.rows, spans)
        starts, low, high = (each[members] for each in limits[:3])
        return FitBlock(
            fits, Jobs(objective, spans, starts, low, high, inputs), fits.start + members
        )


def _rows_of(split: Split, fits: slice) -> slice:
    return slice(int(split.edges[fits.start]), int(split.edges[fits.stop]))


class _Screened:
    """The rows of some fits, with those marked that have a missing or an invalid value."""

    def __init__(
        self, call: CommonArguments, definition: Definition, split: Split, fits: slice
    ) -> None:
        self._split, self._rows = split, _rows_of(split, fits)
        self.sizes = np.diff(split.edges[fits.start : fits.stop + 1])
        self.part = split.part(self._rows)
        self.reading = call.reading(definition, self.part)
        loss = as_loss(call.options.loss)
        if call.options.missing == "drop":
            leave_out_missing_cells(self.reading, loss)
        self.missing, self.invalid = unusable_rows(self.reading, loss)

    def count(self, rows: np.ndarray) -> np.ndarray:
        """Return how many of these rows each fit has."""
        fits = np.searchsorted(np.cumsum(self.sizes), rows, "right")
        return np.bincount(fits, minlength=len(self.sizes))

    @cached_property
    def is_usable(self) -> np.ndarray:
        usable = np.ones(self.sizes.sum(), bool)
        usable[self.missing] = usable[self.invalid] = False
        return usable

    def usable_rows(self, chosen: np.ndarray) -> np.ndarray:
        return self._rows.start + np.flatnonzero(self.is_usable & np.repeat(chosen, self.sizes))

    def part_with(self, chosen: np.ndarray) -> Part:
        """Return the usable rows of the `chosen` fits."""
        is_whole = chosen.all() and not len(self.missing)
        return self.part if is_whole else self._split.part(self.usable_rows(chosen))

    def first_of_each_label(self, name: str) -> dict[Any, int]:
        column = as_categories(self.reading.columns[name])
        usable = np.flatnonzero(self.is_usable)
        codes, firsts = np.unique(column.codes[usable], return_index=True)
        rows = self._rows.start + usable[firsts // int(np.prod(column.codes.shape[1:]))]
        return {column.levels[code]: row for code, row in zip(codes, rows.tolist(), strict=True)}


def common_objective(call: CommonArguments, split: Split, settings: SettingsByFit) -> Objective:
    """Return the objective of some fit, but with the levels and classes of all of them."""
    definition = call.definition(split.any_row(), settings.common)
    errors: list[Exception] = []
    for fit, rows, labelled in _candidates(call, definition, split, settings):
        try:
            return _with_every_level(call, definition, split, settings.at(fit), rows, labelled)
        except (TypeError, ValueError) as error:
            errors.append(error)
            if len(errors) == _MAX_FIRST_TRIES:
                break
    if errors:
        raise errors[0]
    try:  # For its message.
        call.objective(split.part(_rows_of(split, slice(0, 1))), settings.at(0))
    except ValueError as error:
        raise NoUsableRowsError(f"No fit has a row that can be used. {error}") from None
    raise NoUsableRowsError("No fit has a row that can be used.")


def _candidates(
    call: CommonArguments, definition: Definition, split: Split, settings: SettingsByFit
) -> Iterator[tuple[int, np.ndarray, set[str]]]:
    """Yield the fits with the most usable rows, with those rows and the columns of labels."""
    has_classes = "classes" in as_loss(call.options.loss).target
    for fits in blocks(split.edges, BLOCK_ROWS // 16):
        screened = _Screened(call, definition, split, fits)
        columns = screened.reading.columns
        labelled = {name for name, each in columns.items() if isinstance(each, Categories)}
        labelled |= {TARGET} & columns.keys() if has_classes and TRIALS not in columns else set()
        labelled -= {CLUSTERS}
        usable = screened.sizes - screened.count(np.flatnonzero(~screened.is_usable))
        for name in settings.names("fixed"):
            values = settings.varying["fixed", name][fits]
            usable *= np.isfinite(values).reshape(len(values), -1).all(1)
        for at in np.argsort(-usable, kind="stable")[: _MAX_FIRST_TRIES // 2].tolist():
            if usable[at]:
                yield fits.start + at, screened.usable_rows(np.arange(len(usable)) == at), labelled


def _with_every_level(
    call: CommonArguments,
    definition: Definition,
    split: Split,
    settings: Settings,
    rows: np.ndarray,
    labelled: set[str],
) -> Objective:
    """Return the objective on these rows and on one for each level that they lack."""
    examples: dict[tuple[str, Any], int] = {}
    own = _labels_in(call.reading(definition, split.part(rows)), labelled)
    for fits in blocks(split.edges, BLOCK_ROWS) if labelled else ():
        screened = _Screened(call, definition, split, fits)
        for name in labelled:
            for label, row in screened.first_of_each_label(name).items():
                if (name, label) not in own:
                    examples.setdefault((name, label), row)
    more = np.union1d(rows, list(examples.values())).astype(int)
    objective = call.objective(split.part(more), settings)
    if indexes := objective.model.levels.keys() - labelled:  # Whole numbers, as in a[month].
        return _with_every_level(call, definition, split, settings, rows, labelled | indexes)
    return objective


def _labels_in(reading: Reading, names: set[str]) -> set[tuple[str, Any]]:
    return {(name, x) for name in names for x in as_categories(reading.columns[name]).levels}
