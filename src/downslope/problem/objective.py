"""What a method minimises: the weighted mean of the rows' losses, plus the penalty."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from downslope.data.rows import Rows
from downslope.data.scratch import allocate
from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient, jacobian
from downslope.graph.nodes import ONE, ZERO, Node, variable
from downslope.graph.numpy_engine import span_rows
from downslope.graph.rewrite import narrow_extrema
from downslope.problem.engines import Engine, Pass
from downslope.problem.links import link_advice
from downslope.problem.losses import Loss
from downslope.problem.model import Model
from downslope.problem.parameters.layout import Parameters
from downslope.problem.partitions import Partitions
from downslope.problem.penalties import Penalty
from downslope.problem.rows.weighting import Weighting
from downslope.problem.work import outline
lazy from downslope.problem.constraints.priors import STRENGTH, Priors

MEAN_WEIGHT = variable("mean weight")


@dataclass(frozen=True)
class RowGraph:
    """One row's part in the objective. Equal for equal models, so it keys caches of graphs."""

    variables: tuple[Node, ...]
    prediction: Node  # What the loss takes: for `expit` under "bernoulli", the score inside.
    target: Node
    weight: Node  # Of mean 1.
    loss: Loss
    unweighted: Node  # The loss, summed over a row's outputs.
    cell_weights: Node = ONE  # Shaped like the target. They are part of `unweighted`.

    def __hash__(self) -> int:
        return id(self.unweighted)

    @property
    def is_heavy(self) -> bool:
        return self.unweighted.is_heavy

    def weighted(self, node: Node) -> Node:
        """Multiply by the row's weight.

        A weight of zero cancels even a value that is not finite.
        """
        return _times(self.weight, node)

    def by_cell(self, node: Node) -> Node:
        """Return a value for each of a row's outputs, times that output's weight."""
        return _times(self.cell_weights, node)


def _times(weight: Node, node: Node) -> Node:
    if weight is ONE:
        return node
    return build.apply("where", weight, build.apply("multiply", weight, node), ZERO)


@graph_cache
def loss_sums(graph: RowGraph, with_gradient: bool) -> tuple[Node, ...]:
    """Return the sum of the losses over rows, and then its gradient for each variable."""
    loss = narrow_extrema(graph.weighted(graph.unweighted))
    slopes = gradient(loss, graph.variables, summed=True) if with_gradient else []
    return (build.total(loss), *slopes)


def updated[T](original: T, **changes: object) -> T:
    """Return a shallow copy with some attributes changed: `replace`, at a fifth of its cost."""
    copy = object.__new__(type(original))
    copy.__dict__ = original.__dict__ | changes
    return copy


def _no_data(*_: Any) -> Objective:
    raise TypeError("This objective cannot read other data.")


@dataclass
class Objective:
    model: Model
    graph: RowGraph
    penalty: Penalty
    rows: Rows
    engine: Engine
    mean_weight: float = 1.0
    counted: int = 0  # Rows whose weight is not zero.
    precision: float | None = None  # With error bars, the sum of 1/sigma² over the rows.
    dropped: int = 0
    weighting: Weighting = field(default_factory=Weighting)
    clusters: int = 0  # How many the rows fall into, for clustered errors.
    traced: RowGraph | None = None  # Of the model alone, if `graph` calls it or rescales residuals.
    priors: Priors | None = None  # Their term is among the penalty's.
    for_other_data: Callable[..., Objective] = field(default=_no_data, repr=False)  # (data, y)
    # Values of the graph's further inputs, such as smoothing widths, by name.
    variables: Mapping[str, np.ndarray | float] = field(default_factory=dict)
    spans: np.ndarray | None = None  # The (start, stop) of the rows in use, if not all are.
    visits: list[int] = field(default_factory=lambda: [0])  # Rows evaluated, by its copies too.
    passes: dict[tuple[Node, ...], Pass] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        spans = self.spans
        self.count = self.rows.count if spans is None else int((spans[:, 1] - spans[:, 0]).sum())

    @property
    def parameters(self) -> Parameters:
        return self.model.parameters

    @property
    def calls_python(self) -> bool:
        return outline((self.graph.unweighted,)).calls_python

    def on(self, rows: Rows, **engine: Any) -> Objective:
        """Return the same objective on other rows, perhaps with other engine settings."""
        changed = replace(self.engine, **engine)
        counted = self.counted if rows is self.rows else rows.count
        return replace(self, rows=rows, counted=counted, spans=None, engine=changed, passes={})

    def for_one_run(self, threads: int | None) -> Objective:
        """Return a copy with its own counters, so that fits of one problem can run side by side."""
        engine = updated(self.engine, threads=threads, compiling=[0.0])
        return updated(self, engine=engine, visits=[0], passes={})

    def with_parameters(self, **changes: object) -> Objective:
        """Return a copy whose `parameters` have other attributes, such as `start` or `low`."""
        model = updated(self.model, parameters=updated(self.parameters, **changes))
        return replace(self, model=model)

    def with_penalty_term(self, term: Node, inputs: Mapping[Node, np.ndarray]) -> Objective:
        """Return a copy whose penalty has this term, with these values of its inputs."""
        variables = {**self.variables, **{node.detail: x for node, x in inputs.items()}}
        return replace(self, penalty=self.penalty.with_term(term, inputs), variables=variables)

    @property
    def chi_square_unit(self) -> float:
        """What a unit of chi-square, or of deviance, adds to the mean loss at a dispersion of 1."""
        if self.graph.loss.is_quadratic:
            return 1 / (self.precision or self.counted)
        return 1 / (
            2 * (self.mean_weight * self.count if self.weighting.are_trials else self.counted)
        )

    @property
    def prior_strength(self) -> float:
        return float(self.penalty.inputs[STRENGTH])

    def prior_slopes(self, theta: np.ndarray) -> np.ndarray:
        """Return the Jacobian of the priors' residuals."""
        assert self.priors is not None
        slopes = jacobian(self.priors.residuals, self.parameters.variables)
        return self.penalty.evaluate([build.flattened(slopes, 1)], theta)[0]

    def with_prior_strength(self, strength: float) -> Objective:
        """Return a copy in which a unit of the priors' chi-square adds so much to the loss."""
        assert self.priors is not None
        shifts = self.priors.shifts
        values = np.asarray(self.variables.get(shifts.detail, np.zeros(shifts.shape)))
        inputs = {STRENGTH: np.array(strength), shifts: values}
        return self.with_penalty_term(self.priors.penalty, inputs)

    def part(self, count: int, rng: np.random.Generator) -> Objective:
        """Return the objective on about `count` random rows, in short runs from all over.

        They are read in place, unless they live on a cluster and are few enough to gather.
        """
        if count >= self.rows.count or self.model.mixes_rows:
            return self
        run = min(max(count // 256, 1), 2048)
        edges = np.arange(count // run + 1) * self.rows.count // (count // run)
        starts = edges[:-1] + (rng.random(len(edges) - 1) * (np.diff(edges) - run + 1)).astype(int)
        spans = np.column_stack([starts, starts + run])
        if isinstance(self.rows, Partitions) and count <= self.rows.most_gathered:
            return self.on(self.rows.take(span_rows(spans)))
        return replace(self, spans=spans)

    def parts(self, counts: Sequence[int], rng: np.random.Generator) -> Iterator[Objective]:
        """Yield a `part` of each size. Those gathered from a cluster take one round in all."""
        most = self.rows.most_gathered if isinstance(self.rows, Partitions) else 0
        largest = max((count for count in counts if count <= most), default=0)
        gathered = self.part(largest, rng) if largest else self
        for count in counts:
            yield (gathered if count <= largest else self).part(count, rng)

    def sample(self, most: int, **engine: Any) -> Objective:
        """Return the objective on a copy of a few rows from all over the data."""
        return self.on(self.rows if self.model.mixes_rows else self.rows.scattered(most), **engine)

    def shared_inputs(self) -> dict[str, Any]:
        """Return the values of the graph's run-time inputs, other than theta's."""
        fixed = self.parameters.fixed_inputs()
        return {MEAN_WEIGHT.detail: self.mean_weight, **fixed, **self.variables}

    def inputs(self, theta: np.ndarray) -> dict[str, Any]:
        return self.parameters.inputs(theta) | self.shared_inputs()

    def sums(
        self, outputs: Sequence[Node], out: Sequence[np.ndarray] = ()
    ) -> Callable[..., list[np.ndarray]]:
        """Return a function `(theta, **variables)` that makes one pass over the rows in use."""
        key = tuple(outputs)
        over_rows = self.passes.get(key) or Pass(self.engine, key, self.rows, out)
        if not out:
            self.passes[key] = over_rows

        def run(theta: np.ndarray, **more: Any) -> list[np.ndarray]:
            self.visits[0] += self.count
            return over_rows(self.inputs(theta) | more, self.spans)

        return run

    def by_row(self, nodes: Sequence[Node], theta: np.ndarray, **more: Any) -> list[np.ndarray]:
        """Return each node's value for every row. Meant for samples, or for narrow values."""
        out = [allocate((self.rows.count, *node.shape), np.float64) for node in nodes]
        written = [array for array, node in zip(out, nodes, strict=True) if node.per_row]
        shared = iter(self.sums(nodes, written)(theta, **more))
        for array, node in zip(out, nodes, strict=True):
            if not node.per_row:
                array[...] = next(shared)
        return out

    def value(self, theta: np.ndarray) -> float:
        (total,) = self.sums(loss_sums(self.graph, False))(theta)
        return float(total) / self.count + self.penalty.value(theta)

    def value_and_smooth_gradient(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the objective, and its gradient without any L1 penalty."""
        total, *slopes = self.sums(loss_sums(self.graph, True))(theta)
        slope = np.concatenate([np.empty(0), *(each.ravel() for each in slopes)]) / self.count
        if self.penalty.given:
            slope += self.penalty.smooth_gradient(theta)
        return float(total) / self.count + self.penalty.value(theta), slope

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        return self.value_and_smooth_gradient(theta)[1] + self.penalty.l1 * np.sign(theta)

    def not_finite_error(self, theta: np.ndarray) -> ValueError:
        nodes = [self.graph.weighted(self.graph.unweighted), self.graph.prediction]
        light = self.without_rows()

        def first_bad(rows: Rows) -> str:
            if light.calls_python:  # An error of the model's own says more than its NaN does.
                light.model.checked_call(rows, light.parameters.arguments(theta))
            losses, predictions = light.on(rows, native=False).by_row(nodes, theta)
            bad = np.flatnonzero(~np.isfinite(losses))[:1]
            return "".join(
                f": at {rows.locate(int(row))} the model gives {predictions[row]}"
                + light.model.describe_row(rows, int(row))
                for row in bad
            )

        place = next(filter(None, self.rows.each(first_bad)), "")
        return ValueError(
            f"The {self.model.loss} loss, or its slope, is not finite at the starting values"
            f"{place}. Choose other values in init, or correct that row."
            + "".join(f" {advice}" for advice in link_advice(self.model))
        )

    def without_rows(self) -> Objective:
        """Return a copy that is light enough to send to a worker, which has its own rows."""
        return replace(self.on(Rows({}, 0), threads=1), for_other_data=_no_data, visits=[0])
