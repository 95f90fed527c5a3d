"""The objective at many points that differ in a few parameters, in one compiled loop."""

from collections.abc import Sequence

import numpy as np

from downslope.data.rows import Rows
from downslope.graph import build
from downslope.graph.gradient import gradient
from downslope.graph.nodes import ROW_COUNT, STEP, Node, column, variable
from downslope.graph.programs import Cursor, Loop
from downslope.graph.rewrite import narrow_extrema, substitute
from downslope.graph.tracer import Traced
from downslope.plot.style import sample_note
from downslope.problem.objective import Objective, loss_sums
from downslope.problem.work import outline, work_per_row

_ALL_ROWS_UP_TO = 4000  # So many take a tenth of a second on a full grid.
_SAMPLE_ROWS = 1000
_MIN_AFFECTED = 50  # Rows of a sample that each parameter must bear on.
_POINTS_AT_ONCE = 512  # Python sees Ctrl-C between them.
_COSTLY_WORK = 1 << 20  # Operations for one point, beyond which a full grid takes many seconds.
_SHARE = column("`share`")


class LossGrid:
    """The objective along some `entries` of theta, with the others as in `centre`."""

    def __init__(
        self, objective: Objective, centre: np.ndarray, entries: Sequence[int], rows: int | None
    ) -> None:
        self.objective, self.centre, self.entries = objective, centre, list(entries)
        graph = objective.graph
        self.row_loss = narrow_extrema(graph.weighted(graph.unweighted))
        sample, shares = self._sample(rows)
        self.note = sample_note(sample.count, objective.count)

        points = variable("points", (_POINTS_AT_ONCE, len(self.entries)))
        loss = Traced(self._loss_at(Traced(points)[Traced(STEP)])) * Traced(_SHARE)
        mean = Traced(build.total(loss.node)) / Traced(ROW_COUNT)
        loop = Loop((), (mean.node,), dtype=objective.engine.dtype)
        self.rows = Rows({**sample.rows.columns, _SHARE.detail: shares}, sample.count)
        self.kernel = sample.engine.loop_kernel(loop, self.rows, False, sample.count)
        for name, value in objective.inputs(centre).items():
            if name in self.kernel.values:
                self.kernel.values[name][...] = value
        work = work_per_row(loop.records, self.rows) * sample.count
        work += outline(loop.records).shared_size
        self.is_costly = work > _COSTLY_WORK or not sample.engine.compiles(loop.records)

    def _loss_at(self, point: Traced) -> Node:
        """Return a row's loss, with the entries taken from `point`."""
        layout, moved = self.objective.parameters, {}
        for parameter, node in zip(layout.moving, layout.variables, strict=True):
            place, value = layout.slices[parameter.name], Traced(node)
            for axis, entry in enumerate(self.entries):
                if place.start <= entry < place.stop:
                    is_entry = np.arange(place.start, place.stop).reshape(node.shape) == entry
                    value = np.where(is_entry, point[axis], value)  # type: ignore[assignment]
            moved[node] = value.node
        return substitute([self.row_loss], moved)[0]

    def _sample(self, rows: int | None) -> tuple[Objective, np.ndarray]:
        """Return some rows, weighted so that their loss and gradient at the centre are exact.

        Unweighted, a sample has a minimum of its own, many standard errors from the fit's.
        """
        objective = self.objective
        count = rows or (_SAMPLE_ROWS if objective.count > _ALL_ROWS_UP_TO else _ALL_ROWS_UP_TO)
        point = variable("point", (len(self.entries),))
        loss = self._loss_at(Traced(point))
        while (sample := objective.sample(count)).count < objective.count:
            losses, gradients = sample.on(sample.rows, native=False).by_row(
                [loss, *gradient(loss, [point])], self.centre, point=self.centre[self.entries]
            )
            affected = np.count_nonzero(gradients, axis=0).min()
            if rows or affected >= _MIN_AFFECTED or count > 100 * _SAMPLE_ROWS:
                return sample, _calibrated(np.column_stack([losses, gradients]), self._means())
            count *= 4
        return sample, np.ones(sample.count)

    def _means(self) -> np.ndarray:
        """Return the loss and its gradient along the entries at the centre, on all rows."""
        total, *gradients = self.objective.sums(loss_sums(self.objective.graph, True))(self.centre)
        along = np.concatenate([each.ravel() for each in gradients])[self.entries]
        return np.append(total, along) / self.objective.count

    def __call__(self, *coordinates: np.ndarray) -> np.ndarray:
        """Return the objective, or NaN, given an array for each entry."""
        grid = np.stack(np.broadcast_arrays(*coordinates), -1)
        points = grid.reshape(-1, len(self.entries))
        losses, count = np.empty((len(points), 1)), self.rows.count
        for first in range(0, len(points), _POINTS_AT_ONCE):
            some = points[first : first + _POINTS_AT_ONCE]
            if "points" in self.kernel.values:  # The loss may not depend on them.
                self.kernel.values["points"][: len(some)] = some
            cursor, log = Cursor(count, count), losses[first : first + len(some)]
            self.kernel(cursor, len(some) * count, None, 0, log)
        if self.objective.penalty.given:
            theta = self.centre.copy()
            for point, loss in zip(points, losses, strict=True):
                theta[self.entries] = point
                loss += self.objective.penalty.value(theta)
        return np.where(np.isfinite(losses), losses, np.nan).reshape(grid.shape[:-1])


def _calibrated(values: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return the weights nearest to 1 that give the rows of `values` these `means`."""
    if not (np.isfinite(values).all() and np.isfinite(means).all()):
        return np.ones(len(values))
    spread = np.where(values.std(0) > 0, values.std(0), 1)
    centred, gap = (values - values.mean(0)) / spread, (means - values.mean(0)) / spread
    change = np.linalg.lstsq(centred.T / len(values), gap, rcond=1e-6)[0]
    return np.maximum(1 + change, 0)
