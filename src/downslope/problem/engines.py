"""Chooses an engine, and runs it over fixed chunks of rows on any number of threads."""

import importlib.util
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from downslope.data.rows import Rows, is_sparse
from downslope.data.threads import available_threads, in_order
from downslope.graph.nodes import Node, ancestry
from downslope.graph.numpy_engine import NumPyFold, NumPyLoop, span_rows
from downslope.graph.programs import CUT, Fold, FoldKernel, Loop, LoopKernel
from downslope.problem import partitions
from downslope.problem.partitions import Partitions
from downslope.problem.work import chunk_rows, outline
lazy from downslope.native.jit import can_execute
lazy from downslope.native.kernels import NativeFold, NativeLoop
lazy from downslope.native.staging import StagedFold

_MIN_CHUNKS = 4  # In a batch, for it to be worth threads.


@cache
def can_compile() -> bool:
    return importlib.util.find_spec("llvmlite") is not None and can_execute()


@dataclass
class Engine:
    native: bool
    dtype: type = np.float64
    whole: bool = False  # The model mixes rows, so they must never be split.
    threads: int | None = None
    compiling: list[float] = field(default_factory=lambda: [0.0])  # Seconds; its copies share it.

    def compiles(self, roots: tuple[Node, ...]) -> bool:
        return self.native and not outline(roots).calls_python and can_compile()

    @contextmanager
    def preparing(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.compiling[0] += time.perf_counter() - began

    def fold_kernel(self, fold: Fold, rows: Rows, out: Sequence[np.ndarray]) -> FoldKernel:
        columns = _used(fold.outputs, rows)
        if self.compiles(fold.outputs):
            with self.preparing():
                return NativeFold(fold, columns, out)
        is_plain = not (out or fold.ordered) and fold.dtype is np.float64
        is_dense = columns and not any(map(is_sparse, columns.values()))
        if self.native and is_plain and is_dense and can_compile():
            with self.preparing():
                return StagedFold(fold, columns, self.whole)
        return NumPyFold(fold, columns, out, self.whole)

    def loop_kernel(self, loop: Loop, rows: Rows, ordered: bool, batch_size: int) -> LoopKernel:
        if isinstance(rows, Partitions):
            raise TypeError(partitions.NEEDS_LOCAL_STEPS)
        roots = (*(new for _, new in loop.updates), *loop.records)
        if not self.compiles(roots):
            return NumPyLoop(loop, _used(roots, rows), self.whole)
        if (
            batch_size > CUT
            and not loop.sparse
            and batch_size >= _MIN_CHUNKS * chunk_rows(roots, rows)
        ):
            return NumPyLoop(loop, {}, add_up=_BatchSums(self, roots, rows, ordered))
        with self.preparing():
            return NativeLoop(loop, _used(roots, rows), ordered, batch_size == 1)


def _used(roots: tuple[Node, ...], rows: Rows) -> dict[str, Any]:
    used = outline(roots).columns
    columns = {name: column for name, column in rows.columns.items() if name in used}
    if any(column.shape[0] < rows.count for column in columns.values()):  # Native code trusts it.
        raise TypeError(
            "This method needs its rows in one place, and cannot run on Dask partitions."
        )
    return columns


class Pass:
    """Sums over rows. Chunks depend on the problem alone and are added in order, so the result
    has the same bits on any number of threads. Python sees Ctrl-C between chunks.
    """

    def __init__(
        self,
        engine: Engine,
        outputs: Sequence[Node],
        rows: Rows,
        out: Sequence[np.ndarray] = (),
        ordered: bool = False,
    ) -> None:
        """Outputs without rows must be linear in the sums over rows. The others go to `out`."""
        self.engine, self.rows, self.outputs, self.out = engine, rows, tuple(outputs), out
        self.ordered, self.idle = ordered, list[FoldKernel]()
        self.everything = np.array([[0, rows.count]])
        self.chunk = rows.count if engine.whole else chunk_rows(self.outputs, rows)

    def __call__(
        self,
        values: Mapping[str, Any],
        spans: np.ndarray | None = None,
        order: np.ndarray | None = None,
    ) -> list[np.ndarray]:
        """Return the outputs that have no rows, over all rows or over some spans.

        The spans of an `ordered` pass are of positions in `order`, which lists the rows.
        """
        spans = self.everything if spans is None else spans
        if isinstance(self.rows, Partitions):
            return self.on_workers(self.rows, values, spans)
        if not self.idle:  # Here, so that threads do not each compile it.
            self.idle.append(self.new_kernel())
        chunks = [spans] if self.rows.count <= self.chunk else split_spans(spans, self.chunk)
        if len(chunks) == 1:
            return self.on_chunk(values, chunks[0], order)
        # The user's own function may not be safe to call from two threads.
        threads = (
            1 if outline(self.outputs).calls_python else self.engine.threads or available_threads()
        )
        return _added(in_order(lambda chunk: self.on_chunk(values, chunk, order), chunks, threads))

    def new_kernel(self) -> FoldKernel:
        return self.engine.fold_kernel(
            Fold(self.outputs, self.engine.dtype, self.ordered), self.rows, self.out
        )

    def on_chunk(
        self, values: Mapping[str, Any], spans: np.ndarray, order: np.ndarray | None
    ) -> list[np.ndarray]:
        try:
            kernel = self.idle.pop()
        except IndexError:
            kernel = self.new_kernel()
        results = kernel(values, spans, order)
        self.idle.append(kernel)
        return results

    def on_workers(
        self, rows: Partitions, values: Mapping[str, Any], spans: np.ndarray
    ) -> list[np.ndarray]:
        """Make the pass on a cluster: each worker compiles the graph, and sends back sums."""
        written = [(array.shape[1:], array.dtype) for array in self.out]
        job = partitions.shared(
            (replace(self.engine, threads=1), self.outputs, dict(values), written)
        )
        reached = rows.spans_by_part(spans)
        tasks = [partitions.task(_on_partition, job, part, own) for part, _, own in reached]
        if not self.out:
            return partitions.folded(_added_parts, tasks)[0]
        results = partitions.computed(tasks)
        for (_, start, own), (_, arrays) in zip(reached, results, strict=True):
            for target, array in zip(self.out, arrays, strict=True):
                target[start + span_rows(own)] = array[span_rows(own)]
        return _added_parts(*results)[0]


def _on_partition(job: tuple[Any, ...], rows: Rows, spans: np.ndarray) -> tuple[list, list]:
    engine, outputs, values, written = job
    out = [np.empty((rows.count, *shape), dtype) for shape, dtype in written]
    return Pass(engine, outputs, rows, out)(values, spans), out


def _added_parts(*results: tuple[list, list]) -> tuple[list, list]:
    return _added([each.copy() for each in sums] for sums, _ in results), []


def _added(results: Iterator[list[np.ndarray]]) -> list[np.ndarray]:
    sums = next(results)
    with np.errstate(all="ignore"):
        for parts in results:
            for so_far, part in zip(sums, parts, strict=True):
                so_far += part
    return sums


class _BatchSums:
    """A batch so large that threads repay themselves is summed as a pass."""

    def __init__(self, engine: Engine, roots: tuple[Node, ...], rows: Rows, ordered: bool) -> None:
        self.sums = Pass(engine, [x for x in ancestry(roots) if x.over_rows], rows, ordered=ordered)

    def __call__(
        self, values: Mapping[str, Any], start: int, count: int, order: np.ndarray | None
    ) -> dict[Node, np.ndarray]:
        found = self.sums(values, np.array([[start, start + count]]), order)
        return dict(zip(self.sums.outputs, found, strict=True))


def split_spans(spans: np.ndarray, most: int) -> list[np.ndarray]:
    """Split spans into groups with about `most` rows in each."""
    if len(spans) == 1:
        edges = np.append(np.arange(spans[0, 0], spans[0, 1], most), spans[0, 1])
        return list(np.column_stack([edges[:-1], edges[1:]])[:, None]) or [spans]
    before = np.cumsum(spans[:, 1] - spans[:, 0]) // most
    return np.split(spans, np.flatnonzero(np.diff(before)) + 1)
