"""Each row's loss and its first two derivatives in the scores, by one compiled pass."""

import threading
from functools import lru_cache

import numpy as np

from downslope.data.rows import Rows
from downslope.graph.nodes import ONE, Node, column
from downslope.graph.tracer import Traced
from downslope.methods.lbfgs.sums import loss_derivatives
from downslope.methods.smoothing import WIDTHS, smoothed
from downslope.problem.engines import Engine, Pass
from downslope.problem.losses import Loss
from downslope.problem.objective import RowGraph
from downslope.problem.structure import structure_of

_BUFFER_VALUES = 1 << 12


def graph_of_scores(loss: Loss, scores: Node, weight: Node = ONE) -> RowGraph:
    """Return the graph of a row's loss, given its vector of scores and the column "y"."""
    target = column("y", () if loss.target == "classes" else scores.shape)
    losses = loss(Traced(scores, 0), Traced(target, 0))
    total = losses.sum(1) if losses.ndim > 1 else losses
    return RowGraph((), scores, target, weight, loss, total.node)


class _Evaluator:
    """A pass that stays bound to its own buffers, since binding one outlasts a small chunk."""

    def __init__(self, loss: Loss, outputs: int) -> None:
        scores = column("scores", (outputs,))
        graph = graph_of_scores(loss, scores)
        target = graph.target
        graph, gaps = smoothed(graph) if structure_of(graph).is_piecewise_linear else (graph, ())
        nodes = [graph.unweighted, *(each.node for each in loss_derivatives(graph))]
        self.length, self.widths = _BUFFER_VALUES // outputs + 1, np.zeros(max(len(gaps), 1))
        self.scores, self.y = (np.zeros((self.length, *x.shape)) for x in (scores, target))
        self.results = [np.zeros((self.length, *x.shape)) for x in nodes if x.per_row]
        rows = Rows({"scores": self.scores, "y": self.y}, self.length)
        self.run = Pass(Engine(native=True, threads=1), nodes, rows, self.results)
        self.spans = self.run.everything

    def __call__(
        self, scores: np.ndarray, y: np.ndarray, width: float, inputs: dict[str, float]
    ) -> list[np.ndarray]:
        count = len(y)
        if count > self.length:
            blocks = (slice(first, first + self.length) for first in range(0, count, self.length))
            parts = zip(*(self(scores[x], y[x], width, inputs) for x in blocks), strict=True)
            has_rows = [True] * len(self.results) + [False]
            return [
                np.concatenate(x, -1) if by_row else x[0]
                for x, by_row in zip(parts, has_rows, strict=False)
            ]
        if count != self.spans[0, 1]:
            self.spans = np.array([[0, count]])
        self.widths[:], self.scores[:count], self.y[:count] = width, scores, y
        constants = self.run({WIDTHS: self.widths, **inputs}, self.spans)
        found = [each[:count].T.copy() for each in self.results]
        # Only the curvature can be the same for all rows.
        return found + [each.reshape(-1, 1) for each in constants]


@lru_cache(maxsize=64)
def _evaluator(loss: Loss, outputs: int, _thread: int) -> _Evaluator:
    return _Evaluator(loss, outputs)


def row_derivatives(
    loss: Loss, scores: np.ndarray, y: np.ndarray, width: float
) -> list[np.ndarray]:
    """Return the losses, and the first and second derivatives with the rows on the last axis.

    The corners of a piecewise linear loss are rounded over `width`.
    """
    evaluator = _evaluator(loss.for_graph(), scores.shape[1], threading.get_ident())
    return evaluator(scores, y, width, loss.run_time_inputs)
