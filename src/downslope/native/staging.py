"""Runs sums over rows as machine code though their graph has opaque nodes.

Python calls those nodes' functions first, in stages, and stores the results as further columns. The
machine code sees only columns, so models of one shape share it.
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple, override

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import DTYPES, ROW_COUNT, Node, ancestry, column, variable
from downslope.graph.numpy_engine import span_rows
from downslope.graph.opaque import FORWARD_WILL_DO, RowFunction, with_values_from_jets
from downslope.graph.programs import Columns, Fold
from downslope.graph.rewrite import substitute
from downslope.native.drivers import output_name
from downslope.native.kernels import NativeFold

_CHUNK_CELLS = 1 << 17  # Of all the stored columns, so that they stay in cache.
_SAMPLE_ROWS = 2048  # On which the steps of differences are chosen for all the chunks.
_CALLBACK = ctypes.CFUNCTYPE(None)  # It ignores the arguments of `run_kernel`.


class _Stage(NamedTuple):
    """Opaque nodes that need nothing of one another, each with the input that stands for it."""

    arguments: tuple[Node, ...]  # Those of their inputs that have to be computed.
    calls: list[tuple[Node, Node]]


class _Plan(NamedTuple):
    stages: list[_Stage]
    outputs: tuple[Node, ...]  # With one more, which gives every variable a place in the memory.
    stored: list[Node]  # The columns that the stages write.
    results: frozenset[str]  # The names of the variables that they write.


def _argument(stage: int, position: int, node: Node) -> Node:
    return column(f"argument {position} of stage {stage}", node.shape)


@graph_cache
def _plan(outputs: tuple[Node, ...]) -> _Plan:
    roots, stages, stored = with_values_from_jets(outputs), list[_Stage](), list[Node]()
    while calls := [x for x in ancestry(roots) if x.kind == "opaque"]:
        ready = [x for x in calls if all(y.kind != "opaque" for y in ancestry(x.inputs))]
        results = {
            x: (column if x.per_row else variable)(f"result {i} of stage {len(stages)}", x.shape)
            for i, x in enumerate(ready)
        }
        needed = dict.fromkeys(x for node in ready for x in node.inputs)
        arguments = tuple(x for x in needed if x.kind not in ("input", "constant"))
        stored += [_argument(len(stages), i, x) for i, x in enumerate(arguments) if x.per_row]
        stored += [x for x in results.values() if x.per_row]
        stages.append(_Stage(arguments, list(results.items())))
        roots = substitute(roots, results)
    everything = ancestry(x for stage in stages for call in stage.calls for x in call)
    variables = [x for x in everything if x.kind == "input" and not x.per_row]
    last = build.flattened([build.convert(x, "float") for x in (ROW_COUNT, *variables)])
    written = frozenset(x.detail for stage in stages for _, x in stage.calls)
    return _Plan(stages, (*roots, last), stored, written)


class StagedFold(NativeFold):
    """A fold of sums over dense rows. With `whole`, the rows are never split into chunks."""

    def __init__(self, fold: Fold, columns: Columns, whole: bool = False) -> None:
        self.plan, self.given, self.capacity = _plan(fold.outputs), columns, 0
        width = sum(x.size for x in self.plan.stored) + 1
        self.chunk = 1 << 62 if whole else max(_CHUNK_CELLS // width, 256)
        self.forward: dict[Node, Callable[..., None]] = {}  # Stand-ins, which remember steps.
        self.is_descending = False
        self.error: BaseException | None = None
        self.folds: list[NativeFold | None] = []
        self.stored: dict[str, np.ndarray] = {}
        self.rows = slice(0, 0)  # For which the stages are bound.
        first = self._with_stored({name: each[:2] for name, each in columns.items()})
        for number, stage in enumerate(self.plan.stages):
            out = list(self._written(number).values())
            self.folds.append(NativeFold(Fold(stage.arguments), first, out) if stage[0] else None)
        super().__init__(Fold(self.plan.outputs), first)
        self.results.pop()
        self.bound: slice | None = None

    def _written(self, number: int) -> dict[str, np.ndarray]:
        """Return the arrays for a stage's computed columns, by the names that its fold has."""
        return {
            output_name(i): self.stored[_argument(number, i, node).detail]
            for i, node in enumerate(self.plan.stages[number].arguments)
            if node.per_row
        }

    def _with_stored(self, columns: Columns) -> dict[str, np.ndarray]:
        """Return the columns, packed, with room for as many rows in the stored ones."""
        count = max(map(len, columns.values()))
        if count >= self.capacity:  # Always two rows or more, so that the layout stays the same.
            self.capacity = count + 1
            self.stored = {
                x.detail: np.moveaxis(np.zeros((*x.shape, self.capacity)), -1, 0)
                for x in self.plan.stored
            }
        return {name: np.ascontiguousarray(x) for name, x in columns.items()} | self.stored

    @override
    def bind(self, columns: Columns) -> None:
        columns = self._with_stored({x: columns[x] for x in self.given})
        super().bind(columns)
        for number, fold in enumerate(self.folds):
            if fold:
                fold.bind(columns | self._written(number))
        self.rows = slice(0, 0)

    @override
    def unbind(self) -> None:
        super().unbind()
        for fold in filter(None, self.folds):
            fold.unbind()
        self.calls: list[list[Callable[[], None]]] = []

    def _prepare(self, start: int, stop: int) -> None:
        """Find each call's function, arguments and place for its result, for a span of rows."""
        self.rows, self.stage_span = slice(start, stop), np.array([[start, stop]])
        if self.is_descending:
            self._use_forward_differences(in_chunks=False)
        self.calls = []
        for number, (stage, fold) in enumerate(zip(self.plan.stages, self.folds, strict=True)):
            shared = iter(fold.results if fold else ())
            computed = {
                x: self._place(_argument(number, i, x)) if x.per_row else next(shared)
                for i, x in enumerate(stage.arguments)
            }
            self.calls.append([])
            for node, result in stage.calls:
                args = [computed[x] if x in computed else self._place(x) for x in node.inputs]
                fill = self.forward.get(node) or partial(_fill, node.detail.function)
                self.calls[-1].append(partial(fill, self._place(result), *args))

    def _use_forward_differences(self, in_chunks: bool) -> None:
        nodes = (node for stage in self.plan.stages for node, _ in stage.calls)
        self.forward = {
            x: x.detail.forward(in_chunks) for x in nodes if getattr(x.detail, "forward", None)
        }

    def _place(self, node: Node) -> np.ndarray:
        if node.kind == "constant":
            return node.value
        if not node.per_row:
            return self.values[node.detail]
        return self.columns[node.detail][self.rows].astype(DTYPES[node.type], copy=False)

    def _run_stages(self, start: int, stop: int) -> None:
        if start != self.rows.start or stop != self.rows.stop:
            self._prepare(start, stop)
        for fold, calls in zip(self.folds, self.calls, strict=True):
            if fold:
                fold(self.values, self.stage_span)
            for call in calls:
                call()

    def _run_on(self, rows: slice | np.ndarray, count: int) -> None:
        if not (isinstance(rows, slice) and rows == self.bound):
            self.bind({name: each[rows] for name, each in self.given.items()})
            self.bound = rows if isinstance(rows, slice) else None
        self._run_stages(0, count)

    @override
    def __call__(
        self, values: Mapping[str, object], spans: np.ndarray, order: np.ndarray | None = None
    ) -> list[np.ndarray]:
        for name, place in self.values.items():
            place[...] = values.get(name, 0)  # The stages give the others.
        totals = [np.zeros(result.shape) for result in self.results]
        chunks, self.forward = list(_chunks(spans, self.chunk)), {}
        if len(chunks) > 1 and values.get(FORWARD_WILL_DO):
            self._use_forward_differences(in_chunks=True)
        with np.errstate(all="ignore"):
            if self.forward:
                sample = np.linspace(spans[0, 0], spans[-1, 1] - 1, _SAMPLE_ROWS).astype(int)
                self._run_on(sample, _SAMPLE_ROWS)
            for rows, count in chunks:
                self._run_on(rows, count)
                parts = super().__call__(self.values, self.stage_span)
                for total, part in zip(totals, parts, strict=True):
                    total += part
        return totals

    @override
    def entry_point(self, span: np.ndarray) -> int:
        """The routine must be `guarded`. Differences may then remember their steps."""
        super().entry_point(span)
        self.given, self.is_descending = dict.fromkeys(self.given), True
        # A generator resumes inside its `try`, where a function could be interrupted before it.
        evaluations = self._evaluations(span)
        next(evaluations)
        self.callback = _CALLBACK(evaluations.__next__)
        return ctypes.cast(self.callback, ctypes.c_void_p).value or 0

    def guarded(self, routine: Callable[..., int]) -> Callable[..., int]:
        """Return the routine, such that it raises any error that a function did while it ran."""

        def run(*arguments: int) -> int:
            with np.errstate(all="ignore"):
                result = routine(*arguments)
            if self.error is not None:
                raise self.error
            return result

        return run

    def _evaluations(self, span: np.ndarray) -> Iterator[None]:
        while True:
            try:
                yield
                if self.error is None:
                    self._run_stages(*span.tolist())
                    self.compiled.code.run(*self.pointers)
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                self.error = error  # With sums of NaN from now on, the routine soon ends.
                for result in self.results:
                    result[...] = np.nan


def _fill(function: RowFunction, out: np.ndarray, *args: np.ndarray) -> None:
    out[...] = function(*args)


def _chunks(spans: np.ndarray, most: int) -> Iterator[tuple[slice | np.ndarray, int]]:
    """Yield groups of the spans' rows, each with its length."""
    if len(spans) == 1:
        first, stop = spans[0].tolist()
        for start in range(first, stop, most):
            yield slice(start, min(start + most, stop)), min(most, stop - start)
    else:
        rows = span_rows(spans)
        for start in range(0, len(rows), most):
            yield rows[start : start + most], min(most, len(rows) - start)
