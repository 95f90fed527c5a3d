"""Splits a model that is a sum into its terms, to draw each one."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import Node, ancestry
from downslope.plot import style
from downslope.plot.style import Axes
from downslope.problem.tracing.prediction import output_node
from downslope.results.prediction import by_row
from downslope.results.result import Result


def summands(node: Node) -> list[Node]:
    """Return the terms that add up to a node, with their signs."""
    terms, pending = [], [(node, False)]
    while pending:
        each, is_negated = pending.pop()
        if each.kind == "map" and each.detail in ("add", "subtract"):
            first, second = each.inputs
            pending += [(second, is_negated != (each.detail == "subtract")), (first, is_negated)]
        else:
            terms.append(build.apply("negative", each) if is_negated else each)
    return terms


def mixture_components(node: Node) -> list[Node]:
    """Return each component's share of the density, if the node takes the logarithm of a sum."""
    for each in reversed(ancestry([node])):
        if each.kind == "map" and each.detail == "log" and each.per_row:
            (total,) = each.inputs
            return [build.apply("divide", term, total) for term in summands(total)]
    return []


def _term(split: Callable[[Node], list[Node]], position: int, node: Node) -> Node:
    return build.broadcast(split(node)[position], node.shape)


def _parameters_in(term: Node, result: Result) -> Iterator[str]:
    if term.kind == "map" and term.detail == "divide" and result.model.loss.target == "none":
        term = term.inputs[0]  # A component's share is named for the component.
    layout, used = result.model.parameters, set(ancestry([term]))
    nodes = layout.input_nodes()
    return (name for name in layout.places if nodes.get(name) in used)


def terms_at(
    result: Result, data: object, split: Callable[[Node], list[Node]] = summands
) -> list[tuple[str, np.ndarray]]:
    """Return each term's values for these rows, named by the parameters in it."""
    model = result.model
    terms = split(output_node(model, model.read(data)[0]))
    if len(terms) < 2:
        why = f"it could not be traced ({model.untraced})" if model.untraced else "it is not one"
        raise ValueError(f"terms=True needs a model that is a sum, and {why}.")
    return [
        (
            f"term {position + 1}: {', '.join(_parameters_in(term, result))}".removesuffix(": "),
            by_row(model, result.solution.theta, data, partial(_term, split, position)),
        )
        for position, term in enumerate(terms)
    ]


def draw_term(
    ax: Axes, x: np.ndarray, y: np.ndarray, position: int, name: str, **look: str
) -> None:
    look = {"color": style.colour(position + 1)} | look
    ax.plot(x, y, linestyle="--", linewidth=1.1, label=style.entry(name), **look)
