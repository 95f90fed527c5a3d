"""Fits a Dask array block by block, where each block lives. Only results come back."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
lazy import dask.array

from downslope.api.many.problems import (
    CommonArguments,
    NoUsableRowsError,
    Problems,
    common_objective,
)
from downslope.api.many.runner import Runner
from downslope.api.running import Callback
from downslope.data.splits.axes import AlongAxis, Separate
from downslope.problem import partitions
from downslope.problem.model import Model
from downslope.problem.objective import Objective
from downslope.problem.parameters.settings_by_fit import SettingsByFit
from downslope.results.many.store import Results
from downslope.results.result import Setup


class _DaskBlock(NamedTuple):
    positions: np.ndarray  # Of its fits among all, in the shape of the chunk.
    arrays: list[Any]  # Delayed, in the order of `AlongAxis.arrays`.


def _chunks(split: AlongAxis) -> Iterator[_DaskBlock]:
    """Cut every array at the same places, which leave each fit's rows whole."""
    shape, holders = split.keys.shape, split.holders
    lazy_arrays = [x.values for x in holders if isinstance(x, Separate) and _is_lazy(x)]
    whole = dict.fromkeys(range(len(shape), len(shape) + 1), -1)
    sizes = lazy_arrays[-1].rechunk(whole).chunks[: len(shape)] if lazy_arrays else shape
    grids = []
    for holder in holders:
        if isinstance(holder, Separate):
            chunks = (*sizes, *[-1] * (holder.values.ndim - len(shape)))
            array = dask.array.asanyarray(holder.values).rechunk(chunks)
            grids.append(array.to_delayed().reshape(array.numblocks[: len(shape)]))
            edges = [np.cumsum([0, *each]) for each in array.chunks[: len(shape)]]
        else:
            grids.append(holder.values if _is_lazy(holder) else partitions.shared(holder.values))
    positions = np.arange(np.prod(shape)).reshape(shape)
    for index in itertools.product(*(range(len(each) - 1) for each in edges)):
        own = positions[*(slice(x[i], x[i + 1]) for x, i in zip(edges, index, strict=True))]
        if own.size:
            yield _DaskBlock(own, [x[index] if isinstance(x, np.ndarray) else x for x in grids])


def _is_lazy(holder: Any) -> bool:
    return partitions.is_dask(holder.values)


def _emptied(split: AlongAxis) -> AlongAxis:
    return split.with_arrays([None] * len(split.arrays), ())


def first_usable_block(
    call: CommonArguments, split: AlongAxis, settings: SettingsByFit
) -> Objective:
    """Return `common_objective` of the first block that has usable rows."""
    for chunk in _chunks(split):
        own = split.with_arrays(partitions.computed(chunk.arrays), chunk.positions.shape)
        try:
            return common_objective(call, own, settings.only(chunk.positions.ravel()))
        except NoUsableRowsError as error:
            last = error
    raise last


def fit_blocks(
    problems: Problems,
    results: Results,
    setup: Setup,
    callback: Callback | None,
) -> Callable[[int], Objective]:
    """Fill in `results`, and return a function that fetches one fit's objective."""
    split, settings = problems.split, problems.settings
    assert isinstance(split, AlongAxis)
    common = _Common(problems.call, _emptied(split), results.model, setup, callback)
    _update_by_chunk(problems, results, common, _fit_chunk)

    def objective_of(fit: int) -> Objective:
        index = tuple(slice(at, at + 1) for at in np.unravel_index(fit, split.keys.shape))
        lines = [x.values[index] if isinstance(x, Separate) else x.values for x in split.holders]
        own = split.with_arrays(list(partitions.in_memory(*lines)), (1,) * len(index))
        alone = replace(problems, split=own, settings=settings.only(slice(fit, fit + 1)))
        return alone.objective_of(0)

    return objective_of


def measure_blocks(problems: Problems, results: Results, setup: Setup) -> None:
    """Add each fit's goodness to its results, from the rows where they live."""
    assert isinstance(problems.split, AlongAxis)
    common = _Common(problems.call, _emptied(problems.split), problems.common, setup, None)
    with suppress(Exception):  # The cluster may have closed. The fits can still be saved.
        _update_by_chunk(problems, results, common, _measure_chunk, results.only)


def _update_by_chunk(
    problems: Problems,
    results: Results,
    common: _Common,
    work: Callable[..., Results],
    *selectors: Callable[[np.ndarray], object],
) -> None:
    """Run a task for each chunk. Each selector gives it one more argument, from its positions."""
    assert isinstance(problems.split, AlongAxis)
    chunks, shared = list(_chunks(problems.split)), partitions.shared(common)
    selectors = (problems.settings.only, *selectors)
    tasks = [
        partitions.task(
            work,
            shared,
            chunk.arrays,
            chunk.positions.shape,
            *(partitions.shared(select(chunk.positions.ravel())) for select in selectors),
        )
        for chunk in chunks
    ]
    for chunk, found in zip(chunks, partitions.computed(tasks), strict=True):
        results.add_all(chunk.positions.ravel(), found)


class _Common:
    """What every task needs. Dask would look inside a tuple or a dataclass."""

    def __init__(
        self,
        call: CommonArguments,
        split: AlongAxis,
        model: Model,
        setup: Setup,
        callback: Callback | None,
    ) -> None:
        self.call, self.split, self.model = call, split, model
        self.setup, self.callback = setup, callback


def _fit_chunk(
    common: _Common, arrays: list[Any], shape: tuple[int, ...], settings: SettingsByFit
) -> Results:
    split = common.split.with_arrays(arrays, tuple(shape))
    problems = Problems(common.call, split, settings, common.model)
    results = Results.blank(common.model, len(split.edges) - 1, [])
    runner = Runner(results, problems.objective_of, common.setup, 1, False, common.callback)
    runner.run(problems.blocks(results, runner.can_batch))
    return results


def _measure_chunk(
    common: _Common,
    arrays: list[Any],
    shape: tuple[int, ...],
    settings: SettingsByFit,
    results: Results,
) -> Results:
    split = common.split.with_arrays(arrays, tuple(shape))
    Problems(common.call, split, settings, common.model).keep_goodness(results, common.setup)
    return results
