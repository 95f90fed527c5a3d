"""Chooses an engine, and runs folds over fixed chunks of rows on any number of threads."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from downslope.data.rows import Rows, is_sparse
from downslope.data.threads import available_threads
from downslope.graph.nodes import ENTRIES, Node, ancestry
from downslope.graph.numpy_engine import NumPyFold, NumPyLoop
from downslope.graph.programs import Fold, FoldKernel, Loop, LoopKernel

# Operations in a chunk. The least takes a millisecond, against microseconds for a call. Large sums
# need more, to outweigh clearing and adding them; the most still lets Ctrl-C through.
_LEAST_WORK, _WORK_PER_SUM, _MOST_WORK = 1 << 23, 512, 1 << 30
_SPARSE_COST = 8  # An operation on a stored entry misses the cache and uses no vectors.


class Outline(NamedTuple):
    columns: frozenset[str]
    calls_python: bool
    dense_work: int  # Operations for one row.
    sparse_work: int  # Operations for one stored entry of a sparse row.
    shared_size: int

    def work(self, entries_per_row: float) -> float:
        return self.dense_work + _SPARSE_COST * self.sparse_work * entries_per_row


@lru_cache(maxsize=512)
def outline(roots: tuple[Node, ...]) -> Outline:
    order = ancestry(roots)
    working = [x for x in order if x.per_row and x.kind in ("map", "input")]
    return Outline(
        frozenset(x.detail for x in order if x.kind == "input" and x.per_row),
        any(x.kind == "opaque" for x in order),
        sum(x.size for x in working if ENTRIES not in x.shape) + 1,
        sum(-x.size for x in working if ENTRIES in x.shape),
        sum(x.size for x in order if not x.per_row and x.kind != "view"),
    )


def work_per_row(roots: Sequence[Node], rows: Rows) -> float:
    shape = outline(tuple(roots))
    entries = sum(x.nnz for x in rows.columns.values() if is_sparse(x)) if shape.sparse_work else 0
    return shape.work(entries / max(rows.count, 1))


@cache
def can_compile() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


@dataclass
class Engine:
    native: bool
    dtype: type = np.float64
    whole: bool = False  # The model mixes rows, so they must never be split.
    threads: int | None = None
    compiling: list[float] = field(default_factory=lambda: [0.0])  # Seconds; its copies share it.

    def compiles(self, roots: tuple[Node, ...]) -> bool:
        return self.native and can_compile() and not outline(roots).calls_python

    @contextmanager
    def preparing(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.compiling[0] += time.perf_counter() - began

    def fold_kernel(
        self, outputs: tuple[Node, ...], rows: Rows, out: Sequence[np.ndarray]
    ) -> FoldKernel:
        fold, columns = Fold(outputs, self.dtype), _used(outputs, rows)
        if not self.compiles(outputs):
            return NumPyFold(fold, columns, out, self.whole)
        with self.preparing():
            from downslope.native.kernels import NativeFold

            return NativeFold(fold, columns, out)

    def loop_kernel(self, loop: Loop, rows: Rows, ordered: bool, one_row: bool) -> LoopKernel:
        roots = (*(new for _, new in loop.updates), *loop.records)
        if not self.compiles(roots):
            return NumPyLoop(loop, _used(roots, rows), self.whole)
        with self.preparing():
            from downslope.native.kernels import NativeLoop

            return NativeLoop(loop, _used(roots, rows), ordered, one_row)


def _used(roots: tuple[Node, ...], rows: Rows) -> dict[str, Any]:
    used = outline(roots).columns
    return {name: column for name, column in rows.columns.items() if name in used}


class Pass:
    """Sums over rows. Chunks depend on the problem alone and are added in order, so the result
    has the same bits on any number of threads. Python sees Ctrl-C between chunks.
    """

    def __init__(
        self, engine: Engine, outputs: Sequence[Node], rows: Rows, out: Sequence[np.ndarray] = ()
    ) -> None:
        """Outputs without rows must be linear in the sums over rows. The others go to `out`."""
        self.engine, self.rows, self.outputs = engine, rows, tuple(outputs)
        self.make: Callable[[], FoldKernel] = lambda: engine.fold_kernel(self.outputs, rows, out)
        self.idle = [self.make()]
        self.everything = np.array([[0, rows.count]])
        work = min(max(_LEAST_WORK, _WORK_PER_SUM * outline(self.outputs).shared_size), _MOST_WORK)
        self.chunk = (
            rows.count
            if engine.whole
            else max(int(work / work_per_row(outputs, rows)) // 256, 1) * 256
        )

    def __call__(
        self, values: Mapping[str, Any], spans: np.ndarray | None = None
    ) -> list[np.ndarray]:
        spans = self.everything if spans is None else spans
        chunks = [spans] if self.rows.count <= self.chunk else split_spans(spans, self.chunk)
        if len(chunks) == 1:
            return self.on_chunk(values, chunks[0])
        # The user's own function may not be safe to call from two threads.
        threads = (
            1 if outline(self.outputs).calls_python else self.engine.threads or available_threads()
        )
        results = in_order(lambda chunk: self.on_chunk(values, chunk), chunks, threads)
        sums = next(results)
        with np.errstate(all="ignore"):
            for parts in results:
                for so_far, part in zip(sums, parts, strict=True):
                    so_far += part
        return sums

    def on_chunk(self, values: Mapping[str, Any], spans: np.ndarray) -> list[np.ndarray]:
        try:
            kernel = self.idle.pop()
        except IndexError:
            kernel = self.make()
        results = kernel(values, spans)
        self.idle.append(kernel)
        return results


def split_spans(spans: np.ndarray, most: int) -> list[np.ndarray]:
    """Groups of spans with about `most` rows in each."""
    if len(spans) == 1:
        edges = np.append(np.arange(spans[0, 0], spans[0, 1], most), spans[0, 1])
        return list(np.column_stack([edges[:-1], edges[1:]])[:, None]) or [spans]
    before = np.cumsum(spans[:, 1] - spans[:, 0]) // most
    return np.split(spans, np.flatnonzero(np.diff(before)) + 1)


def in_order(function: Callable[[Any], Any], items: Sequence[Any], threads: int) -> Iterator[Any]:
    """`map` on threads, with only a few results waiting at any time."""
    if threads == 1 or len(items) == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(threads)  # One for each call, so that a fork inherits none.
    try:
        ahead = 4 * threads
        waiting = [pool.submit(function, item) for item in items[:ahead]]
        for position in range(len(items)):
            waiting += [
                pool.submit(function, item)
                for item in items[position + ahead : position + ahead + 1]
            ]
            yield waiting.pop(0).result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # So that Ctrl-C need not wait.
