"""Penalties on the parameters, added to the mean loss."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.interpret import evaluate_variables
from downslope.graph.nodes import ZERO, Node, constant
from downslope.graph.rebinding import rebound
from downslope.problem.calls import SmallFunction, names_taken
from downslope.problem.parameters.layout import Parameters, as_numbers, uniform

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class ElasticNet:
    """alpha·(l1_ratio·‖w‖₁ + (1 − l1_ratio)/2·‖w‖²) for the parameters `on`.

    `on` defaults to the coefficients of a formula's `linear` term. An array `alpha` weighs each
    entry of a parameter.
    """

    alpha: Any
    l1_ratio: float = 0.5
    _: KW_ONLY
    on: Names = None

    def __post_init__(self) -> None:
        alpha = as_numbers(self.alpha, "alpha")
        if not ((alpha >= 0) & (alpha < np.inf)).all():
            raise ValueError(f"alpha must be zero or positive, not {self.alpha}.")
        if not 0 <= self.l1_ratio <= 1:
            raise ValueError(f"l1_ratio must lie between 0 and 1, not {self.l1_ratio}.")


class L2(ElasticNet):
    """alpha/2·‖w‖² for the parameters `on`."""

    def __init__(self, alpha: Any, on: Names = None) -> None:
        super().__init__(alpha, 0.0, on=on)


class L1(ElasticNet):
    """alpha·‖w‖₁ for the parameters `on`. It gives exact zeros."""

    def __init__(self, alpha: Any, on: Names = None) -> None:
        super().__init__(alpha, 1.0, on=on)


class Penalty:
    """All of a problem's penalties: `l1` and `l2` by entry of theta, and the user's `own`.

    `given` also holds the nodes of any terms that were added to `own`, such as the priors'.
    """

    def __init__(self, given: Any, parameters: Parameters) -> None:
        self.parameters = parameters
        self.l1 = self.l2 = uniform(0.0, parameters.size)
        self.terms: list[tuple[SmallFunction, Node]] = []  # The user's own, which add up to `own`.
        self.inputs: dict[Node, np.ndarray] = {}  # Of `own`, other than the parameters.
        self.constant = 0.0
        given = [] if given is None else given
        self.given = list(given) if isinstance(given, list | tuple) else [given]
        for each in self.given:
            if isinstance(each, ElasticNet):
                self._add_norms(each)
            elif callable(each) and not isinstance(each, type):
                function = self._of_parameters(each)
                self.terms.append((function, function.node()))
            else:
                raise TypeError(
                    "penalty must be ds.L2(alpha, on=...), ds.L1, ds.ElasticNet or a function, "
                    f"not {each!r}."
                )
        self.has_l1 = bool(self.given) and bool(self.l1.any())
        self.own = build.add_all([ZERO, *(node for _, node in self.terms)])
        self.own_slopes = [] if self.own is ZERO else _slopes(self.own, parameters.variables)

    @property
    def of_user(self) -> list[Any]:
        return [each for each in self.given if not isinstance(each, Node)]

    def with_term(self, term: Node, inputs: Mapping[Node, np.ndarray]) -> Penalty:
        """Return a copy that has this term, with these values of its inputs."""
        is_new = not any(each is term for each in self.given)
        changed = self.with_own(build.add_all([self.own, term]) if is_new else self.own, inputs)
        changed.given = [*self.given, term] if is_new else self.given
        return changed

    def with_own(self, own: Node, inputs: Mapping[Node, np.ndarray] | None = None) -> Penalty:
        """Return a copy with another graph for the user's part, and values for its inputs."""
        changed = copy.copy(self)
        changed.inputs = {**self.inputs, **(inputs or {})}
        changed.own, changed.own_slopes = own, _slopes(own, self.parameters.variables)
        return changed

    def with_term_called(self, position: int) -> Penalty:
        """Return a copy in which one of the user's functions is called, not traced."""
        terms, (function, _) = list(self.terms), self.terms[position]
        terms[position] = function, function.calling_node()
        added = [each for each in self.given if isinstance(each, Node)]
        changed = self.with_own(build.add_all([*(node for _, node in terms), *added]))
        changed.terms = terms
        return changed

    def _add_norms(self, norms: ElasticNet) -> None:
        layout = self.parameters
        if norms.on is None:
            names = [
                label for x in layout.declared if x.role == "coefficient" for label in x.labels
            ]
            if not names:
                raise ValueError('Say which parameters the penalty is on, as in on="w".')
        else:
            names = [norms.on] if isinstance(norms.on, str) else list(norms.on)
        alpha, values = np.zeros(layout.size), layout.named(layout.start)
        for name in names:
            levels = (
                [x for x in layout.places if x.startswith(f"{name}[")] if name not in values else []
            )
            for label in levels or [name]:
                place, shape = layout.place(label, "The penalty")
                if layout.ties and any(map(layout.is_tied, range(place.start, place.stop))):
                    raise ValueError(f"{label!r} is tied, so write its penalty as a function.")
                weights = np.broadcast_to(norms.alpha, shape).ravel()
                if place.start < layout.size:
                    alpha[place] = weights
                else:
                    fixed, ratio = np.ravel(values[label]), norms.l1_ratio
                    self.constant += weights @ (ratio * abs(fixed) + (1 - ratio) / 2 * fixed**2)
        self.l1, self.l2 = self.l1 + alpha * norms.l1_ratio, self.l2 + alpha * (1 - norms.l1_ratio)

    def _of_parameters(self, function: Callable[..., Any]) -> SmallFunction:
        layout = self.parameters
        nodes = {name: constant(value) for name, value in layout.named(layout.start).items()}
        fixed = layout.fixed_variables.values()
        nodes |= {
            x: node for x, node in layout.by_place(layout.nodes()).items() if node not in fixed
        }
        names = names_taken(function, nodes)
        for name in names:
            layout.place(name, "The penalty function")
        return SmallFunction(
            lambda *values: np.sum(rebound(function)(**dict(zip(names, values, strict=True)))),
            [nodes[name] for name in names],
        )

    def evaluate(self, nodes: Sequence[Node], theta: np.ndarray) -> list[np.ndarray]:
        layout = self.parameters
        inputs = (*layout.variables, *layout.fixed_variables.values(), *layout.constants)
        known = dict(zip(inputs, layout.inputs(theta).values(), strict=True))
        return evaluate_variables(nodes, known | self.inputs)

    def value(self, theta: np.ndarray) -> float:
        if not self.given:
            return 0.0
        own = self.evaluate([self.own], theta)[0] if self.own_slopes else self.own.value
        norms = (self.l2 * theta) @ theta / 2 + (self.l1 @ abs(theta) if self.has_l1 else 0)
        return float(norms + own + self.constant)

    def smooth_gradient(self, theta: np.ndarray) -> np.ndarray:
        """Return the gradient of everything but the L1 part."""
        own = self.evaluate(self.own_slopes, theta) if self.own_slopes else []
        return self.l2 * theta + (np.concatenate([each.ravel() for each in own]) if own else 0)

    def hessian(self, theta: np.ndarray) -> np.ndarray:
        if not self.own_slopes:
            return np.diag(self.l2)
        own = _curvature(self.own, self.parameters.variables)
        return np.diag(self.l2) + self.evaluate([own], theta)[0]


@graph_cache
def _slopes(own: Node, variables: tuple[Node, ...]) -> list[Node]:
    return gradient(own, variables)


@graph_cache
def _curvature(own: Node, variables: tuple[Node, ...]) -> Node:
    flat = build.flattened(_slopes(own, variables))
    return build.flattened(gradient(flat, variables, constant(np.eye(flat.size))), 1)
