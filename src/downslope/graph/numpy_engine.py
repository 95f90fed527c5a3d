"""Runs folds and loops with NumPy: the native engine's reference, and the home of opaque nodes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from downslope.graph.caching import graph_cache
from downslope.graph.interpret import Values, evaluate
from downslope.graph.nodes import DTYPES, ENTRIES, ROW_COUNT, STEP, Node, ancestry
from downslope.graph.programs import Columns, Cursor, Fold, Loop

_CHUNK_CELLS = 1 << 21  # Of the widest value, so that memory stays bounded.
_CHUNK_ROWS = 1 << 14  # Narrow values stay in cache.


class _Inventory(NamedTuple):
    variables: list[Node]
    columns: list[Node]
    totals: list[Node]
    chunk: int


@graph_cache
def _inventory(roots: tuple[Node, ...]) -> _Inventory:
    order = ancestry(roots)
    inputs = [node for node in order if node.kind == "input" and node not in (ROW_COUNT, STEP)]
    widest = max((abs(node.size) for node in order if node.per_row), default=1)
    return _Inventory(
        [node for node in inputs if not node.per_row],
        [node for node in inputs if node.per_row],
        [node for node in order if node.over_rows],
        int(np.clip(_CHUNK_CELLS // widest, 1, _CHUNK_ROWS)),
    )


def _read(nodes: Sequence[Node], columns: Columns, rows: Any) -> tuple[Values, int]:
    """Return the columns' values at some rows, and the length to which sparse ones are padded."""
    taken = {node: columns[node.detail][rows] for node in nodes}
    ragged = {node: np.diff(taken[node].indptr) for node in nodes if ENTRIES in node.shape}
    entries = max((int(counts.max(initial=1)) for counts in ragged.values()), default=0)
    for node, block in taken.items():
        if node in ragged:
            padded: np.ndarray = np.zeros((block.shape[0], entries), DTYPES[node.type])
            stored = block.indices if node.type == "index" else block.data
            padded[np.arange(entries) < ragged[node][:, None]] = stored
            taken[node] = padded.T
        elif isinstance(block, np.ndarray):  # A sparse block goes to an opaque node as it is.
            taken[node] = np.moveaxis(block.astype(DTYPES[node.type], copy=False), 0, -1)
    return taken, entries


def _known(
    roots: tuple[Node, ...], variables: Mapping[str, Any], count: int, step: int = 0
) -> Values:
    known: Values = {ROW_COUNT: np.array([count]), STEP: np.array([step])}
    for node in _inventory(roots).variables:
        known[node] = np.asarray(variables[node.detail], DTYPES[node.type])[..., None]
    return known


def _add_up(
    roots: tuple[Node, ...],
    columns: Columns,
    known: Values,
    chunks: Sequence[Any],
    out: Sequence[np.ndarray] = (),
) -> Values:
    """Return the sums over rows. Roots that have rows are written to `out`."""
    inventory, written = _inventory(roots), [root for root in roots if root.per_row]
    sums = [np.zeros((*node.shape, 1)) for node in inventory.totals]
    for rows in chunks:
        block, entries = _read(inventory.columns, columns, rows)
        results = evaluate([*inventory.totals, *written], known | block, entries)
        for so_far, part in zip(sums, results, strict=False):
            with np.errstate(all="ignore"):
                so_far += part
        for target, part in zip(out, results[len(sums) :], strict=True):
            target[rows] = np.moveaxis(part, -1, 0)
    return dict(zip(inventory.totals, sums, strict=True))


def _finished(roots: tuple[Node, ...], known: Values) -> list[np.ndarray]:
    shared = evaluate([root for root in roots if not root.per_row], known)
    return [np.array(value[..., 0], np.float64) for value in shared]


class NumPyFold:
    def __init__(
        self, fold: Fold, columns: Columns, out: Sequence[np.ndarray] = (), whole: bool = False
    ) -> None:
        """With `whole`, rows are never split into chunks: the model mixes them."""
        self.roots, self.columns, self.out = fold.outputs, columns, out
        self.chunk = 1 << 62 if whole else _inventory(self.roots).chunk

    def __call__(
        self, values: Mapping[str, Any], spans: np.ndarray, order: np.ndarray | None = None
    ) -> list[np.ndarray]:
        chunks: list[Any]
        if len(spans) == 1:
            chunks = [
                slice(start, min(start + self.chunk, stop))
                for first, stop in spans.tolist()
                for start in range(first, stop, self.chunk)
            ]
        else:
            rows = span_rows(spans)
            chunks = [rows[start : start + self.chunk] for start in range(0, len(rows), self.chunk)]
        chunks = chunks if order is None else [order[rows] for rows in chunks]
        known = _known(self.roots, values, int((spans[:, 1] - spans[:, 0]).sum()))
        return _finished(
            self.roots, known | _add_up(self.roots, self.columns, known, chunks, self.out)
        )


def span_rows(spans: np.ndarray) -> np.ndarray:
    """Return every row number in some (start, stop) spans."""
    lengths = spans[:, 1] - spans[:, 0]
    return np.repeat(spans[:, 1] - lengths.cumsum(), lengths) + np.arange(lengths.sum())


class NumPyLoop:
    def __init__(
        self,
        loop: Loop,
        columns: Columns,
        whole: bool = False,
        add_up: Callable[..., Values] | None = None,
    ) -> None:
        """`add_up(values, start, count, order)` gives a batch's sums, if another engine is to."""
        self.loop, self.columns, self.add_up = loop, columns, add_up
        self.roots = (*(new for _, new in loop.updates), *loop.records)
        self.chunk = 1 << 62 if whole else _inventory(self.roots).chunk
        everything = (*self.roots, *dict(loop.updates), *filter(None, [loop.stop]))
        self.values = {
            node.detail: np.zeros(node.shape) for node in _inventory(everything).variables
        }

    def __call__(
        self, cursor: Cursor, end: int, order: np.ndarray | None, first: int, log: np.ndarray
    ) -> None:
        while cursor.position < end and not cursor.stopped and cursor.recorded < len(log):
            # A batch is never split between calls: Python sees Ctrl-C between chunks anyway.
            start = cursor.position % cursor.rows
            count = min(cursor.batch_size, cursor.rows - start)
            known = _known(self.roots, self.values, count, cursor.step)
            sums = self.sums(
                known, start if order is None else cursor.position - first, count, order
            )
            results = _finished(self.roots, known | sums)
            for (variable, _), value in zip(self.loop.updates, results, strict=False):
                self.values[variable.detail][...] = value
            cursor.position += count
            cursor.step += 1
            if self.loop.stop is not None:
                stop = (self.loop.stop,)
                cursor.stopped = bool(_finished(stop, _known(stop, self.values, 0, cursor.step))[0])
            if self.loop.records and cursor.step % cursor.record_every == 0:
                records = results[len(self.loop.updates) :]
                log[cursor.recorded] = np.concatenate([each.ravel() for each in records])
                cursor.recorded += 1

    def sums(self, known: Values, start: int, count: int, order: np.ndarray | None) -> Values:
        if self.add_up is not None:
            found = self.add_up(self.values, start, count, order)
            return {node: value[..., None] for node, value in found.items()}
        batch = np.arange(start, start + count) if order is None else order[start : start + count]
        chunks = [batch[at : at + self.chunk] for at in range(0, count, self.chunk)]
        return _add_up(self.roots, self.columns, known, chunks)
