"""Runs the iteration on some rows: wholly in machine code if they are few, else pass by pass."""

from collections.abc import Callable, Hashable
from functools import cached_property, lru_cache

import numpy as np

from downslope.graph.programs import Columns, Fold
from downslope.graph.routines import run_kernel
from downslope.methods.kmeans.assignment import PARTS, AssignmentStatistics, ClusterData
from downslope.methods.kmeans.iteration import OVERFLOWED, OVERSHOT, SETTLED, Iteration
from downslope.problem.engines import can_compile
lazy from downslope.native.drivers import output_name
lazy from downslope.native.kernels import NativeFold, layouts_of
lazy from downslope.native.routines import Routine

_MAX_COMPILED_WORK = 1 << 22  # Rows × clusters × columns. More would repay threads.
_MAX_COMPILED_VALUES = 1 << 14  # Of the centres.
_MAX_MERGES_BY_LOOPS = 1 << 17  # Clusters² × columns.


class Stepper:
    """Makes each pass from Python, so the rows may be of any kind and anywhere."""

    def __init__(self, k: int, width: int) -> None:
        self.iteration, self.width = Iteration(k, width), width
        self.clusters = self.iteration.clusters
        self.data: ClusterData | None = None

    def bind(self, data: ClusterData) -> None:
        self.data = data

    def release(self) -> None:
        """Let go of the rows."""
        self.data = None

    def run(self, max_steps: int) -> int:
        """Take at least one step and at most so many. Return what came of the last."""
        assert self.data is not None
        status = OVERSHOT
        while status == OVERSHOT:
            self.load(self.data.statistics(self.clusters.configuration))
            status = self._advance()
        return status

    def load(self, statistics: AssignmentStatistics) -> None:
        """Measure the clusters of an assignment."""
        clusters = self.clusters
        clusters.centres[:], clusters.part_weights[:] = (
            statistics.centres,
            statistics.weights.ravel(),
        )
        clusters.part_offsets[:] = statistics.offsets.reshape(-1, self.width)
        clusters.part_losses[:] = statistics.losses.ravel()
        self._measure()
        if clusters.k > 1 and clusters.k**2 * self.width > _MAX_MERGES_BY_LOOPS:
            clusters.find_merges_by_products()
        else:
            self._find_merges()

    def _compiled(self, method: Callable[..., int]) -> Callable[..., int]:
        return Routine(method, self.width) if can_compile() else method

    @cached_property
    def configure(self) -> Callable[..., int]:
        return self._compiled(self.clusters.configure)

    @cached_property
    def _measure(self) -> Callable[[], int]:
        return self._compiled(self.clusters.measure)

    @cached_property
    def _find_merges(self) -> Callable[[], int]:
        return self._compiled(self.clusters.find_merges)

    @cached_property
    def _advance(self) -> Callable[[], int]:
        return self._compiled(self.iteration.advance)


class CompiledStepper(Stepper):
    """Calls the compiled pass from machine code, and so takes many steps in one call."""

    def __init__(self, data: ClusterData, columns: Columns, idle: list[CompiledStepper]) -> None:
        super().__init__(data.k, data.point.width)
        self.idle, self.span, self.passes = idle, np.zeros(2, int), np.zeros(1, int)
        self.kernel = kernel = NativeFold(
            Fold(data.labelled_sums), columns, [np.empty(0, np.int32)]
        )
        self.labels_name = output_name(len(data.labelled_sums) - 1)
        self.code, (self.arguments, self.arena) = kernel.entry_point(self.span), kernel.pointers
        self.memory = kernel.arena[: len(kernel.arena) // 8 * 8].view(float)
        self.centres_at, self.normal_at, self.level_at, self.far_at = (
            kernel.positions(kernel.values[name]) for name in ("centres", "normal", "level", "far")
        )
        weights, offsets, losses = map(kernel.positions, kernel.results)
        self.weights_at, self.losses_at = weights.ravel(), losses.ravel()
        self.offsets_at = offsets.reshape(-1, self.width)
        self._run = Routine(self._steps, self.width)

    def bind(self, data: ClusterData) -> None:
        super().bind(data)
        labels = np.empty(data.count, np.int32) if data.labels is None else data.labels
        self.kernel.bind({**data.objective.rows.columns, self.labels_name: labels})
        self.span[1] = data.count
        for name, value in data.objective.shared_inputs().items():
            if name in self.kernel.values:
                self.kernel.values[name][...] = value

    def release(self) -> None:
        super().release()
        self.kernel.unbind()
        self.idle.append(self)

    def run(self, max_steps: int) -> int:
        assert self.data is not None
        before = int(self.iteration.counts[0])
        status = self._run(min(max_steps, self.iteration.capacity))
        self.data.objective.visits[0] += (int(self.iteration.counts[0]) - before) * self.data.count
        return status

    def _steps(self, max_steps: int) -> int:
        status = OVERSHOT
        while self.iteration.logged[0] < max_steps and status != SETTLED and status != OVERFLOWED:
            self._assign()
            self.clusters.measure()
            self.clusters.find_merges()
            status = self.iteration.advance()
        return status

    def _assign(self) -> None:
        """Do as `ClusterData.statistics` does."""
        clusters, memory, share = self.clusters, self.memory, 1 / self.span[1]
        for i in range(clusters.k):
            memory[self.centres_at[i]] = clusters.centres[i]
            memory[self.normal_at[i]] = clusters.normal[i]
            level = (clusters.through[i] - clusters.centres[i]) @ clusters.normal[i]
            memory[self.level_at[i]], memory[self.far_at[i]] = level, clusters.far[i]
        run_kernel(self.code, self.arguments, self.arena)
        for part in range(PARTS * clusters.k):
            clusters.part_weights[part] = share * memory[self.weights_at[part]]
            clusters.part_losses[part] = share * memory[self.losses_at[part]]
            clusters.part_offsets[part] = share * memory[self.offsets_at[part]]


def stepper_for(data: ClusterData) -> Stepper:
    """Return a stepper that is bound to the rows. `release` it afterwards."""
    objective, values = data.objective, data.k * data.point.width
    is_small = values <= _MAX_COMPILED_VALUES and data.count * values <= _MAX_COMPILED_WORK
    is_at_hand = objective.spans is None and objective.rows.is_local and data.origin is None
    engine, stepper = objective.engine, None
    if is_small and is_at_hand and engine.native and engine.dtype is np.float64 and can_compile():
        columns = objective.rows.columns
        idle = _idle((data.labelled_sums, layouts_of(columns)))
        try:
            stepper = idle.pop()
        except IndexError:
            with engine.preparing():
                stepper = CompiledStepper(data, columns, idle)
    bound = stepper or Stepper(data.k, data.point.width)
    bound.bind(data)
    return bound


@lru_cache(maxsize=8)
def _idle(_key: Hashable) -> list[CompiledStepper]:
    return []
