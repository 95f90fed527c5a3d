"""Parameters with an entry for each group of rows, as `height` has in `height[sample]`."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from downslope.data.categories import Categories, as_categories, recode
from downslope.data.columns import LARGEST_EXACT
from downslope.data.rows import Rows, is_sparse
from downslope.graph.nodes import Shape
from downslope.problem.model import Model
from downslope.problem.rows.reading import require

type Indexes = Mapping[str, tuple[str, ...]]
"""For each parameter, the inputs that stand in its brackets."""

_PROBED_ROWS = 16


class _IndexProbe(np.float64):
    """A parameter's value, which notes what it is indexed with."""

    keys: list[Any]
    entry_shape: Shape

    @classmethod
    def of(cls, value: float, entry_shape: Shape) -> Self:
        probe = cls(value)
        probe.keys, probe.entry_shape = [], entry_shape
        return probe

    def __getitem__(self, key: object) -> Any:
        first, *rest = key if isinstance(key, tuple) else (key,)
        self.keys.append(first)
        entries = np.full((1, *self.entry_shape), float(self))
        return entries[np.zeros(getattr(first, "shape", ()), np.intp), *rest]


def find_indexes(model: Model, rows: Rows, entry_shapes: Mapping[str, Shape]) -> Indexes:
    """Call the model on a few rows, to see which inputs index the parameters that have no shape.

    Unlike tracing, this also sees fixed parameters, and past what cannot be traced.
    """
    layout = model.parameters
    params = layout.arguments(
        np.clip(np.nan_to_num(layout.start, nan=1.0), layout.low, layout.high)
    )
    probes = {
        each.name: _IndexProbe.of(params[each.name], entry_shapes.get(each.name, ()))
        for each in layout.declared
        if each.role == "own" and not each.shape
    }
    if not probes:
        return {}
    inputs = model.inputs(rows.scattered(_PROBED_ROWS).columns)
    # The model's real errors come out later, when its parameters have their shapes.
    with suppress(Exception), np.errstate(all="ignore"):
        model.definition(inputs, params | probes)
    found = {
        name: tuple(dict.fromkeys(filter(None, (_input_of(key, inputs) for key in probe.keys))))
        for name, probe in probes.items()
    }
    return {name: columns for name, columns in found.items() if columns}


def _input_of(key: object, inputs: Mapping[str, Any]) -> str | None:
    """Name the input that `key` is, or is a copy of, as `group.astype(int)` would be."""
    same = [name for name, values in inputs.items() if values is key]
    if not same and type(key) is np.ndarray:
        same = [
            name
            for name, values in inputs.items()
            if type(values) is np.ndarray and np.array_equal(values, key)
        ]
    return same[0] if len(same) == 1 else None


def as_levels(model: Model, rows: Rows, indexes: Indexes) -> tuple[Rows, dict[str, tuple]]:
    """Return the rows with every index as codes, and the levels of all categorical inputs.

    Inputs that index one parameter, as in `skill[home] - skill[away]`, share their levels.
    """
    names = list(dict.fromkeys(name for columns in indexes.values() for name in columns))
    titles = {name: model.definition.sources[name].column for name in names}
    levels = dict(model.levels)
    for name in names:
        if name not in levels:
            pieces = rows.each(partial(_whole_numbers, name, titles[name]))
            levels[name] = tuple(sorted(set().union(*pieces)))
    for linked in _linked(indexes.values()):
        if len({isinstance(levels[name][0], str) for name in linked}) > 1:
            columns = " and ".join(sorted(repr(titles[name]) for name in linked))
            raise ValueError(f"{columns} index one parameter, but only some of them hold text.")
        shared = {level for name in linked for level in levels[name]}
        levels |= dict.fromkeys(linked, tuple(sorted(shared)))
    changed = {name: levels[name] for name in names if levels[name] != model.levels.get(name)}
    return rows.mapped(partial(_recoded, model.levels, changed)) if changed else rows, levels


def _whole_numbers(name: str, title: str, rows: Rows) -> tuple[int, ...]:
    column = rows.columns[name]
    if is_sparse(column):
        raise TypeError(f"{title} is a sparse matrix, which cannot index a parameter.")
    if column.dtype.kind == "f":
        rule = f"{title} indexes a parameter, so must be text, categories or a whole number"
        require(column, lambda x: x % 1 == 0, rule, rows.locate)
        rule = f"{title} holds floats, which tell levels apart only under 2^53"
        require(column, lambda x: abs(x) < LARGEST_EXACT, rule, rows.locate)
    return as_categories(column).levels


def _linked(groups: Collection[tuple[str, ...]]) -> list[set[str]]:
    """Merge the groups that have a member in common, and return those with several members."""
    merged: list[set[str]] = []
    for group in groups:
        touching = [each for each in merged if not each.isdisjoint(group)]
        merged = [each for each in merged if each not in touching] + [set(group).union(*touching)]
    return [each for each in merged if len(each) > 1]


def _recoded(old: Mapping[str, tuple], new: Mapping[str, tuple], rows: Rows) -> Rows:
    columns = dict(rows.columns)
    for name, levels in new.items():
        column = Categories(columns[name], old[name]) if name in old else columns[name]
        columns[name] = recode(as_categories(column), levels, name)
    return replace(rows, columns=columns)
