"""Rows that live in a Dask collection's partitions. Only samples and sums come to the client."""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
lazy import dask
lazy import dask.array
lazy import dask.dataframe
lazy import scipy.sparse
lazy from dask.core import flatten
lazy from dask.delayed import Delayed
lazy from dask.highlevelgraph import HighLevelGraph

from downslope.data.rows import Rows, is_sparse, scattered_positions
from downslope.data.units import unit_of, without_unit

NEEDS_LOCAL_STEPS = (
    "Steps in sequence cannot be spread over Dask partitions. For steps on each partition with "
    "averaging between rounds, use method=ds.LocalSteps(ds.Adam(...))."
)
MAX_GATHERED_BYTES = 1 << 26
_KEPT_SAMPLE = 4096  # Rows, which serve every smaller sample without another round.
_UNCHECKED = {"enforce_metadata": False, "transform_divisions": False, "align_dataframes": False}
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
    data = data[list(names)] if is_frame and names else data
    constants = {key: x for key, x in others.items() if not is_dask(x) and np.ndim(x) == 0}
    by_row = {key: _beside(data, x, key) for key, x in others.items() if key not in constants}
    parts, *other_parts = _joint_parts([data, *by_row.values()])
    for key, each in zip(by_row, other_parts, strict=True):
        if len(each) != len(parts):
            raise _not_aligned(key)
    return [
        (part, constants | dict(zip(by_row, rest, strict=True)))
        for part, *rest in zip(parts, *other_parts, strict=True)
    ]


def each_block(function: Callable[..., Any], X: Any, weights: Any = None) -> list[Any]:
    """Return `function(rows, their weights)` for each block that has rows."""
    if not is_dask(X):
        return [function(X, weights)]
    pieces = split(X, {} if weights is None else {"weights": weights}, ())
    return computed(
        [
            task(function, part, others.get("weights"))
            for (part, others), length in zip(pieces, X.chunks[0], strict=True)
            if length
        ]
    )


def aligned(*values: Any) -> list[Any]:
    """The values, with Dask frames and series rebuilt so that they share their tasks.

    Whatever is then derived from them, and computed together, has its rows in one order.
    """
    _check_shuffles(values)
    frames = {at: value for at, value in enumerate(values) if _is_dask_frame(value)}
    if len(frames) > 1 and len({frame.npartitions for frame in frames.values()}) == 1:
        tuples = _side_by_side(list(frames.values()))
        frames = {
            at: tuples.map_partitions(operator.itemgetter(place), meta=frame._meta, **_UNCHECKED)
            for place, (at, frame) in enumerate(frames.items())
        }
    return [frames.get(at, value) for at, value in enumerate(values)]


def in_memory(*values: Any) -> tuple[Any, ...]:
    """The values, with Dask collections computed together so that their rows stay aligned."""
    if not any(map(is_dask, values)):
        return values
    return dask.compute(*aligned(*values), traverse=False, optimize_graph=False)


def gathered(
    columns: Mapping[Any, Any], names: Sequence[str], others: Mapping[str, Any]
) -> tuple[dict[Any, Any], dict[str, Any]]:
    """The named `columns` of a dict, and the `others`, in memory."""
    keys = [key for key in columns if str(key) in names]
    values = iter(in_memory(*(columns[key] for key in keys), *others.values()))
    return {key: next(values) for key in keys}, {key: next(values) for key in others}


def whole_rows(array: Any) -> Any:
    """A Dask array whose blocks each hold all the columns."""
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1)) if array.ndim > 1 else array


def _delayed_parts(collection: Any, fused: bool = True) -> list[Any]:
    """An array's tasks, once `fused`, are no longer shared with other collections."""
    if hasattr(collection, "chunks"):
        return list(whole_rows(collection).to_delayed(optimize_graph=fused).ravel())
    return list(collection.to_delayed())


def _is_dask_frame(value: Any) -> bool:
    return is_dask(value) and hasattr(value, "map_partitions")


def _joint_parts(collections: Sequence[Any]) -> list[list[Any]]:
    """Each collection's partitions, from one task graph.

    Optimised apart, each would get its own copy of a shuffle, whose order of rows differs from run
    to run, and might have its files merged into other partitions.
    """
    if len(collections) == 1:
        return [_delayed_parts(collections[0])]
    _check_shuffles(collections)
    if not any(map(_is_dask_frame, collections)):
        return _joint_blocks([whole_rows(each) for each in collections])
    if not all(map(_is_dask_frame, collections)) or len({x.npartitions for x in collections}) > 1:
        return [_delayed_parts(each, fused=False) for each in collections]
    tuples = _side_by_side(collections).to_delayed()
    return [[each[at] for each in tuples] for at in range(len(collections))]


def _check_shuffles(values: Sequence[Any]) -> None:
    """Refuse arrays that have shuffles of their own, since each gives its rows another order."""
    arrays = [x for x in values if is_dask(x) and hasattr(x, "chunks")]
    shuffles = set(filter(None, map(_shuffles_in, arrays)))
    if shuffles:
        shuffles.update(filter(None, map(_shuffles_in, filter(_is_dask_frame, values))))
    if len(shuffles) > 1:
        raise ValueError(
            "Arrays that are made one by one from a shuffled, sorted or merged Dask frame have "
            "their rows in different orders. Give the frame and its columns, or persist() it first."
        )


def _shuffles_in(collection: Any) -> frozenset[str]:
    if _is_dask_frame(collection):
        layers = [collection.optimize().__dask_graph__()]
    else:
        layers = [x for x in collection.__dask_graph__().layers.values() if x.is_materialized()]
    names = {key[0] for layer in layers for key in layer if isinstance(key, tuple)}
    return frozenset(name for name in names if name.startswith(("diskshuffle", "p2pshuffle")))


def _joint_blocks(arrays: Sequence[Any]) -> list[list[Any]]:
    """As each array's `to_delayed`, but optimised as one. `dask.optimize` takes them one by one."""
    keys = [list(flatten(each.__dask_keys__())) for each in arrays]
    merged = HighLevelGraph.merge(*(each.__dask_graph__() for each in arrays))
    layer = f"blocks-{dask.base.tokenize(*arrays)}"
    graph = HighLevelGraph.from_collections(layer, dask.array.optimize(merged, keys))
    return [[Delayed(key, graph, layer=layer) for key in own] for own in keys]


def _side_by_side(frames: Sequence[Any]) -> Any:
    """A collection in which each partition is a tuple of the frames' partitions."""
    return dask.dataframe.map_partitions(_as_tuple, *frames, meta=(None, object), **_UNCHECKED)


def _as_tuple(*parts: Any) -> tuple[Any, ...]:
    return parts


def _beside(data: Any, value: Any, key: str) -> Any:
    """`value` as a Dask collection, in the blocks of `data` if their lengths are known."""
    lengths = getattr(data, "chunks", [[np.nan]])[0]
    has_length = not is_dask(value) or np.isfinite(getattr(value, "chunks", [[np.nan]])[0]).all()
    if not (has_length and np.isfinite(lengths).all()):
        if not is_dask(value):
            raise _not_aligned(key)
        return value
    if not is_dask(value):
        if unit := unit_of(value):
            raise TypeError(f"Beside Dask data, give {key.strip('`')} without its unit, {unit}.")
        is_masked = np.ma.is_masked(value := without_unit(value))
        value = dask.array.from_array(value if is_masked else np.asarray(value), asarray=False)
    if len(value) != sum(lengths):
        raise ValueError(
            f"The data has {sum(lengths):,} rows, but {key.strip('`')} has {len(value):,}."
        )
    return value.rechunk({0: lengths})


def _not_aligned(key: str) -> ValueError:
    return ValueError(
        f"{key.strip('`')} must be a column name, or a Dask collection in the same partitions as "
        "the data."
    )


@dataclass(frozen=True)
class Partitions(Rows):
    """`parts` are delayed `Rows`. `columns` has no rows, and shows only their types and shapes."""

    parts: Sequence[Any] = ()
    counts: Sequence[int] = ()
    is_local: ClassVar[bool] = False

    @classmethod
    def of(cls, parts: Sequence[Any], counts: Sequence[int]) -> Partitions:
        """Fetch the sample that is kept, and with it the columns' types, in one round."""
        sample = cls({}, sum(counts), parts=parts, counts=counts)._kept_sample
        whole = cls(
            sample.take(np.empty(0, np.intp)).columns, sum(counts), parts=parts, counts=counts
        )
        vars(whole)["_kept_sample"] = sample
        return whole

    @functools.cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.counts])

    @property
    def most_gathered(self) -> int:
        row_bytes = sum(
            x.dtype.itemsize * (64 if is_sparse(x) else int(np.prod(x.shape[1:])))
            for x in self.columns.values()
        )
        return MAX_GATHERED_BYTES // row_bytes

    def each(self, function: Callable[[Rows], Any]) -> list[Any]:
        call = shared(function)
        return computed([task(_call, call, part) for part in self.parts])

    def folded(self, function: Callable[[Rows], Any], combine: Callable[..., Any]) -> Any:
        call = shared(function)
        return folded(combine, [task(_call, call, part) for part in self.parts])

    def mapped(self, function: Callable[[Rows], Rows]) -> Rows:
        call = shared(function)
        parts = kept_on_workers([task(_call, call, part) for part in self.parts])
        return replace(self, columns=function(Rows(self.columns, 0)).columns, parts=parts)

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
