"""The rows of one fit or of many, arranged so that a search can treat all the fits at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from downslope.data.rows import is_sparse, scattered_positions
from downslope.graph.caching import graph_cache
from downslope.graph.interpret import evaluate
from downslope.graph.nodes import DTYPES, Node, ancestry
from downslope.graph.numpy_engine import span_rows
from downslope.methods.trust_region.compiled import MAX_SIZE
from downslope.methods.trust_region.descent import DescentOptions, minimise_many
from downslope.problem.objective import Objective


@dataclass
class Datasets:
    """Each fit's rows follow those of the one before, in the order of the main input.

    `low`, `high` and each of `inputs` have a row for each fit.
    """

    objective: Objective
    lengths: np.ndarray
    low: np.ndarray
    high: np.ndarray
    inputs: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, objective: Objective) -> Datasets:
        """Return the rows of a single fit."""
        layout = objective.parameters
        single = cls(objective, np.array([objective.count]), layout.low[None], layout.high[None])
        return single.sorted()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, fits: np.ndarray) -> Datasets:
        """Return the fits at some ascending positions."""
        return self if len(fits) == len(self) else self.gathered(fits, self.spans[fits])

    def gathered(self, fits: np.ndarray, spans: np.ndarray, most: int | None = None) -> Datasets:
        """Return some fits with copies of these rows, or of `most` from all over each span."""
        lengths = spans[:, 1] - spans[:, 0]
        if most and lengths.max() > most:
            rows = np.concatenate([a + scattered_positions(b - a, most) for a, b in spans.tolist()])
            lengths = np.minimum(lengths, most)
        else:
            rows = span_rows(spans)
        inputs = {name: values[fits] for name, values in self.inputs.items()}
        objective = self.objective.on(self.objective.rows.take(rows))
        return Datasets(objective, lengths, self.low[fits], self.high[fits], inputs)

    def sorted(self) -> Datasets:
        objective, name = self.objective, main_input(self.objective)
        if name is None or objective.model.mixes_rows:
            return self
        x = objective.rows.columns[name].ravel()
        if not ((x[1:] < x[:-1]) & (self.owner[1:] == self.owner[:-1])).any():
            return self
        padded = np.where(self.is_row, self.padded(x), np.inf)
        order = (padded.argsort(1, kind="stable") + self.spans[:, :1])[self.is_row]
        return replace(self, objective=objective.on(objective.rows.take(order)))

    @cached_property
    def spans(self) -> np.ndarray:
        stops = self.lengths.cumsum()
        return np.array([stops - self.lengths, stops]).T

    @cached_property
    def owner(self) -> np.ndarray:
        """The fit of each row."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def is_row(self) -> np.ndarray:
        """Where a `padded` array holds rows."""
        return np.arange(self.lengths.max()) < self.lengths[:, None]

    @cached_property
    def is_compiled(self) -> bool:
        """Whether descents run in machine code, at a hundredth of their cost in Python."""
        objective = self.objective
        is_small = objective.parameters.size <= MAX_SIZE
        return is_small and objective.engine.compiles((objective.graph.unweighted,))

    def padded(self, values: np.ndarray) -> np.ndarray:
        """Return the rows' values with a line for each fit. Short lines repeat their last value."""
        if self.is_row.size == len(values):
            return values.reshape(self.is_row.shape)
        first, stop = self.spans.T[..., None]
        return values[np.minimum(first + np.arange(self.is_row.shape[1]), stop - 1)]

    def column(self, node: Node) -> np.ndarray:
        """Return a padded column. A matrix gives one of its entries for each row, in turn."""
        stored, count = self.objective.rows.columns[node.detail], self.objective.count
        if is_sparse(stored):
            stored = np.resize(stored.data, count)
        if stored.size != count:
            rows = np.arange(count)
            stored = stored.reshape(count, -1)[rows, rows % (stored.size // count)]
        return self.padded(stored.ravel().astype(float, copy=False))

    def evaluate(
        self, node: Node, thetas: np.ndarray, given: Mapping[Node, np.ndarray] | None = None
    ) -> np.ndarray:
        """Return a node's values, (entries, rows), with each fit at its own row of `thetas`.

        `given` has values in place of some nodes' own, with the rows last.
        """
        objective, columns = self.objective, self.objective.rows.columns
        if len(self) > 1 and objective.calls_python:  # A function takes one theta at a time.
            parts = []
            for one, theta, (a, b) in zip(self.singles, thetas, self.spans, strict=True):
                own = {x: value[..., a:b] for x, value in (given or {}).items()}
                parts.append(one.evaluate(node, theta[None], own))
            return np.hstack(parts)
        values, by_fit = dict(given or {}), dict(self.inputs)
        layout = objective.parameters
        for each, variable in zip(layout.moving, objective.graph.variables, strict=True):
            by_fit[variable.detail] = thetas[:, layout.slices[each.name]]
        for source in _inputs((node,), frozenset(values)):
            name = source.detail
            if source.per_row:
                if is_sparse(columns[name]):
                    (found,) = objective.on(objective.rows, native=False).by_row([node], thetas[0])
                    return found.reshape(objective.count, -1).T
                value = columns[name].astype(DTYPES[source.type], copy=False)
            elif name in by_fit:
                value = by_fit[name].reshape(len(self), *source.shape)
                value = value if len(self) == 1 else value.repeat(self.lengths, 0)
            else:
                value = np.asarray(objective.inputs(thetas[0])[name])[None]
            values[source] = value.transpose(*range(1, value.ndim), 0)
        (found,) = evaluate([node], values)
        if found.shape[-1] != objective.count:
            found = np.broadcast_to(found, (*node.shape, objective.count))
        return found.reshape(-1, objective.count)

    @cached_property
    def singles(self) -> Sequence[Datasets]:
        return [self[np.array([fit])] for fit in range(len(self))]

    def descend(
        self,
        fits: np.ndarray,
        starts: np.ndarray,
        options: DescentOptions,
        is_fixed: np.ndarray | None = None,
        share: float = 1.0,
    ) -> np.ndarray:
        """Descend from each start on the first `share` of its fit's rows."""
        low, high, spans = self.low[fits], self.high[fits], self.spans[fits]
        starts = np.minimum(np.maximum(starts, low), high)
        if is_fixed is not None:
            low, high = np.where(is_fixed, starts, low), np.where(is_fixed, starts, high)
        if share < 1:
            spans[:, 1] = spans[:, 0] + np.ceil(share * self.lengths[fits])
        inputs = {name: values[fits] for name, values in self.inputs.items()}
        return minimise_many(self.objective, starts, options, low, high, spans, inputs)


@graph_cache
def _inputs(roots: tuple[Node, ...], given: frozenset[Node]) -> list[Node]:
    order = ancestry(roots, lambda node: node not in given)
    return [node for node in order if node.kind == "input" and node not in given]


def plain_inputs(objective: Objective) -> list[str]:
    """Return the names of the inputs that hold one number for each row, and are not categories."""
    model, columns = objective.model, objective.rows.columns
    names = (x for x in model.shapes if x not in model.levels and not is_sparse(columns[x]))
    return [name for name in names if columns[name].size == objective.rows.count]


def main_input(objective: Objective) -> str | None:
    """Return the name of the input that takes the most values: the x of a curve."""
    names, columns = plain_inputs(objective), objective.rows.columns
    if len(names) < 2:
        return next(iter(names), None)
    return max(names, key=lambda name: len(np.unique(columns[name][:512])))
