"""How much work a graph is for each row, and so how many rows make a chunk."""

from collections.abc import Sequence
from typing import NamedTuple

from downslope.data.rows import Rows, is_sparse
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import ENTRIES, Node, ancestry

# Operations in a chunk. The least takes a millisecond, against microseconds for a call. Large sums
# need more, to outweigh clearing and adding them; the most still lets Ctrl-C through.
_MIN_WORK, _WORK_PER_SUM, _MAX_WORK = 1 << 23, 512, 1 << 30
_SPARSE_COST = 8  # An operation on a stored entry misses the cache and uses no vectors.


class Outline(NamedTuple):
    columns: frozenset[str]
    calls_python: bool
    dense_work: int  # Operations for one row.
    sparse_work: int  # Operations for one stored entry of a sparse row.
    shared_size: int

    def work(self, entries_per_row: float) -> float:
        return self.dense_work + _SPARSE_COST * self.sparse_work * entries_per_row


@graph_cache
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


def chunk_rows(roots: tuple[Node, ...], rows: Rows) -> int:
    work = min(max(_MIN_WORK, _WORK_PER_SUM * outline(roots).shared_size), _MAX_WORK)
    return max(int(work / work_per_row(roots, rows)) // 256, 1) * 256
