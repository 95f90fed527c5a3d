"""What the graph of a model and its loss says about the problem: the facts that choose a solver."""

from functools import cached_property

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient, jacobian
from downslope.graph.nodes import Node, ancestry, dependents
from downslope.graph.operations import OPERATIONS
from downslope.graph.rewrite import narrow_extrema
from downslope.graph.tracer import Traced
from downslope.problem.objective import RowGraph


def is_step(node: Node) -> bool:
    """Return whether a node is piecewise constant, as `floor` and comparisons are."""
    return node.kind == "map" and not any(OPERATIONS[node.detail].partials)


def branches(node: Node) -> tuple[Traced, Traced] | None:
    """Return the two values between which a nonsmooth node switches, or None for other nodes."""
    if node.kind == "map" and node.detail in ("absolute", "maximum", "minimum", "where"):
        *_, last = values = [Traced(source) for source in node.inputs]
        return (last, -last) if len(values) == 1 else (values[-2], last)
    return None


class Structure:
    """The traits of one row's part in the objective. Each is worked out when first asked for."""

    def __init__(self, graph: RowGraph) -> None:
        self.graph = graph
        self.sizes = [node.size for node in graph.variables]
        self.has_target = graph.loss.target != "none"
        # Such as a rate of zero: a row that counts nothing pulls its prediction against it.
        self.has_domain_boundary = graph.loss.domain != (-np.inf, np.inf)

    @cached_property
    def jacobians(self) -> tuple[Node, ...]:
        """For each variable, the prediction's derivatives, of shape (outputs, entries)."""
        prediction = self.graph.prediction
        flat = narrow_extrema(build.reshape(prediction, (prediction.size,)))
        found = jacobian(flat, self.graph.variables)
        return tuple(build.reshape(x, (flat.size, x.size // flat.size)) for x in found)

    @cached_property
    def dependence(self) -> np.ndarray:
        """Entry (i, j) says whether the derivative in variable i changes with variable j."""
        variables = self.graph.variables
        needs = [set(ancestry([each])) for each in self.jacobians]
        stepped = set(ancestry(filter(is_step, ancestry([self.graph.prediction]))))
        changes = np.array([[node in each for node in variables] for each in needs])
        return changes | np.diag([node in stepped for node in variables])

    @cached_property
    def is_linear(self) -> bool:
        """Whether the prediction is linear in all the parameters together."""
        return self.has_target and not self.dependence.any()

    @cached_property
    def linear_entries(self) -> np.ndarray:
        """A set of entries of theta in which the prediction is linear while the rest are held."""
        chosen = np.zeros(len(self.sizes), bool)
        for number in range(len(chosen)):
            chosen[number] = True
            chosen[number] = not self.dependence[np.ix_(chosen, chosen)].any()
        return np.repeat(chosen, self.sizes)

    @cached_property
    def has_layers(self) -> bool:
        """Whether a matrix of parameters feeds further layers or factors, as in a network.

        Such a model has many equal minima, often at infinity, so none can be certified.
        """
        if not self.has_target:
            return False
        pairs = zip(self.graph.variables, self.dependence, strict=True)
        nonlinear = {node for node, row in pairs if row.any()}
        summed = (x.inputs[0] for x in ancestry([self.graph.prediction]) if x.kind == "reduce")
        products = (x for x in summed if x.kind == "map" and x.detail == "multiply")
        for factor in (x for product in products for x in product.inputs):
            table = factor.inputs[0] if factor.kind == "view" else factor
            is_whole = factor.per_row or factor.size == table.size
            if table in nonlinear and len(build.squeezed(table.shape)) > 1 and is_whole:
                return True
        return False

    @cached_property
    def picks_nearest(self) -> bool:
        """Whether a row's loss is the least of several, as in clustering."""
        node = self.graph.prediction
        return not self.has_target and node.kind == "reduce" and node.detail.how == "min"

    @cached_property
    def _loss_arguments(self) -> tuple[Node, ...]:
        return (self.graph.prediction,) if self.has_target else self.graph.variables

    @cached_property
    def loss_nodes(self) -> list[Node]:
        """The nodes between the prediction and the loss; for a model that is its own loss, all."""
        sources = self._loss_arguments
        order = ancestry([self.graph.unweighted], lambda node: node not in sources)
        moving = dependents(order, sources)
        return [node for node in order if node in moving and node not in sources]

    @cached_property
    def is_piecewise_linear(self) -> bool:
        """Whether the loss has nonsmooth points, and a derivative that changes nowhere else."""
        if not any(map(branches, self.loss_nodes)):
            return False
        sources = self._loss_arguments

        def is_continuous(node: Node) -> bool:
            is_sign = node.kind == "map" and node.detail == "sign"
            return node.type == "float" and not is_sign and node not in sources

        reached = ancestry(gradient(self.graph.unweighted, sources), is_continuous)
        return set(sources).isdisjoint(reached)

    @cached_property
    def has_nonsmooth_model(self) -> bool:
        """Whether the prediction has a corner or a jump in the parameters."""
        return self._is_nonsmooth(self.graph.prediction)

    @cached_property
    def is_nonsmooth(self) -> bool:
        """Whether the model or the loss has a corner or a jump in the parameters."""
        return self._is_nonsmooth(self.graph.unweighted)

    def _is_nonsmooth(self, root: Node) -> bool:
        return any(
            x.type != "float" or branches(x) or (x.kind == "reduce" and x.detail.how != "sum")
            for x in dependents(ancestry([root]), self.graph.variables)
        )


@graph_cache
def structure_of(graph: RowGraph) -> Structure:
    return Structure(graph)
