"""Rows that live in a Dask collection's partitions. Only samples and sums come to the client."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import dask
lazy import dask.array
lazy import scipy.sparse

from downslope.data.rows import Rows, is_sparse, scattered_positions

NEEDS_LOCAL_STEPS = (
    "Steps in sequence cannot be spread over Dask partitions. For steps on each partition with "
    "averaging between rounds, use method=ds.LocalSteps(ds.Adam(...))."
)
MOST_GATHERED_BYTES = 1 << 26
_KEPT_SAMPLE = 4096  # Rows, which serve every smaller sample without another round.
_FAN_IN = 16  # Sums are added in a tree, so that no one process receives them all.


def is_dask(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] in ("dask", "dask_expr")


def task(function: Callable[..., Any], *args: Any) -> Any:
    return dask.delayed(function, pure=False)(*args)


def shared(value: Any) -> Any:
    """A value that many tasks take: sent once, and not searched for collections."""
    return dask.delayed(value, pure=False, traverse=False)


def computed(tasks: Sequence[Any]) -> list[Any]:
    return list(dask.compute(*tasks))


def kept_on_workers(tasks: Sequence[Any]) -> list[Any]:
    """A cluster keeps them, and spills to disk; the local scheduler would fill the memory."""
    try:
        sys.modules["distributed"].default_client()
    except KeyError, ValueError:
        return list(tasks)
    return list(dask.persist(*tasks))


def folded(combine: Callable[..., Any], tasks: Sequence[Any]) -> Any:
    """`combine(*results)`, in an order that depends on the partitions alone."""
    while len(tasks) > 1:
        tasks = [task(combine, *tasks[at : at + _FAN_IN]) for at in range(0, len(tasks), _FAN_IN)]
    return computed(tasks)[0]


def split(
    data: Any, others: Mapping[str, Any], names: Sequence[str]
) -> list[tuple[Any, dict[str, Any]]]:
    """Each partition, with the same rows of the `others`. A frame keeps only `names`."""
    is_frame = hasattr(data, "columns") and data.ndim == 2  # A series has `columns` too.
    parts = _delayed_parts(data[list(names)] if is_frame and names else data)
    beside = {key: _aligned(value, data, len(parts), key) for key, value in others.items()}
    return [
        (part, {key: each[at] for key, each in beside.items()}) for at, part in enumerate(parts)
    ]


def whole_rows(array: Any) -> Any:
    """A Dask array whose blocks each hold all the columns."""
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1)) if array.ndim > 1 else array


def _delayed_parts(collection: Any) -> list[Any]:
    if hasattr(collection, "chunks"):
        return list(whole_rows(collection).to_delayed().ravel())
    return list(collection.to_delayed())


def _aligned(value: Any, data: Any, count: int, key: str) -> list[Any]:
    if isinstance(value, str) or (not is_dask(value) and np.ndim(value) == 0):
        return [value] * count
    lengths = getattr(data, "chunks", [[np.nan]])[0]
    if np.isfinite(lengths).all() and (
        not is_dask(value) or np.isfinite(getattr(value, "chunks", [[np.nan]])[0]).all()
    ):
        value = dask.array.asarray(value if is_dask(value) else np.asarray(value))
        if len(value) != sum(lengths):
            raise ValueError(
                f"The data has {sum(lengths):,} rows, but {key.strip('`')} has {len(value):,}."
            )
        value = value.rechunk({0: lengths})
    parts = _delayed_parts(value) if is_dask(value) else []
    if len(parts) != count:
        raise ValueError(
            f"{key.strip('`')} must be a column name, or a Dask collection in the same partitions "
            "as the data."
        )
    return parts


@dataclass(frozen=True)
class Partitions(Rows):
    """`parts` are delayed `Rows`. `columns` has no rows, and shows only their types and shapes."""

    parts: Sequence[Any] = ()
    counts: Sequence[int] = ()

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.counts])

    @property
    def most_gathered(self) -> int:
        row_bytes = sum(
            x.dtype.itemsize * (64 if is_sparse(x) else int(np.prod(x.shape[1:])))
            for x in self.columns.values()
        )
        return MOST_GATHERED_BYTES // row_bytes

    def each(self, function: Callable[[Rows], Any]) -> list[Any]:
        call = shared(function)
        return computed([task(_call, call, part) for part in self.parts])

    def folded(self, function: Callable[[Rows], Any], combine: Callable[..., Any]) -> Any:
        call = shared(function)
        return folded(combine, [task(_call, call, part) for part in self.parts])

    def take(self, positions: np.ndarray) -> Rows:
        """`positions` are in order."""
        own = np.split(positions, np.searchsorted(positions, self.starts[1:-1]))
        wanted = zip(self.parts, own, self.starts, strict=False)
        return joined(
            computed([task(Rows.take, part, at - start) for part, at, start in wanted if len(at)])
        )

    def scattered(self, most: int) -> Rows:
        if most <= _KEPT_SAMPLE:
            return self._kept_sample.scattered(most)
        return self.take(scattered_positions(self.count, most))

    @functools.cached_property
    def _kept_sample(self) -> Rows:
        return self.take(scattered_positions(self.count, _KEPT_SAMPLE))

    def spans_by_part(self, spans: np.ndarray) -> list[tuple[Any, int, np.ndarray]]:
        """Each partition that the spans reach: where it starts, and its part of them."""
        found = []
        for part, start, count in zip(self.parts, self.starts.tolist(), self.counts, strict=False):
            own = np.clip(spans - start, 0, count)
            if (own[:, 1] > own[:, 0]).any():
                found.append((part, start, own[own[:, 1] > own[:, 0]]))
        return found


def _call(function: Callable[[Rows], Any], rows: Rows) -> Any:
    return function(rows)


def joined(pieces: Sequence[Rows]) -> Rows:
    def join(arrays: list[Any]) -> Any:
        if is_sparse(arrays[0]):
            return scipy.sparse.vstack(arrays, "csr")
        return np.concatenate(arrays)

    columns = {name: join([each.columns[name] for each in pieces]) for name in pieces[0].columns}
    return Rows(columns, sum(each.count for each in pieces))


def lazily(
    function: Callable[[Any], np.ndarray], data: Any, shape: tuple[int, ...], dtype: Any
) -> Any:
    """A Dask array of `function` of each partition, with rows of `shape`."""

    def of_part(part: Any) -> np.ndarray:
        return function(part) if part.shape[0] else np.empty((0, *shape), dtype)

    call, parts = shared(of_part), _delayed_parts(data)
    lengths = data.chunks[0] if hasattr(data, "chunks") else [np.nan] * len(parts)
    blocks = [
        dask.array.from_delayed(task(_call, call, part), (length, *shape), dtype)
        for part, length in zip(parts, lengths, strict=True)
    ]
    return dask.array.concatenate(blocks, allow_unknown_chunksizes=True)
