"""Reads `tied`: checks its names, orders its rules, and traces them."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
lazy import graphlib

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import Node, ancestry, column
from downslope.graph.paths import traced_call
from downslope.graph.rewrite import substitute
from downslope.graph.tracer import Traced, lift
from downslope.problem.calls import SmallFunction
from downslope.problem.constraints.quantities import Quantity, QuantityRule
from downslope.problem.formulas.syntax import FUNCTIONS, MAX_CHARACTERS
from downslope.problem.model import Model
from downslope.problem.names import unknown
from downslope.problem.parameters.layout import Parameter, Parameters
from downslope.problem.parameters.settings import Settings
from downslope.problem.parameters.ties import Ties


def with_tied_as_fixed(settings: Settings, tied: Mapping[str, QuantityRule]) -> Settings:
    """Return the settings with each tied name fixed, at a value that stands in for its own."""
    for keyword, given in (("fixed", settings.fixed), ("bounds", settings.bounds)):
        for name in given.keys() & tied.keys():
            raise ValueError(f"{name!r} is tied, so it cannot also be in {keyword}.")
    stand_ins = {}
    for name in tied:
        match settings.bounds.get(name.partition("[")[0]):
            case (int() | float() | None as low, int() | float() | None as high):
                stand_ins[name] = float(np.clip(1.0, low, high))
            case _:
                stand_ins[name] = 1.0
    return replace(settings, fixed={**settings.fixed, **stand_ins})


def check_tied_names(tied: Mapping[str, QuantityRule], declared: list[Parameter]) -> None:
    known = [label for each in declared for label in each.labels or [each.name]]
    for name in tied:
        if name not in known and name.partition("[")[0] not in known:
            raise unknown(name, "tied", "a parameter of the model", known)


def with_ties(model: Model, tied: Mapping[str, QuantityRule]) -> Parameters:
    """Return the model's parameters with these ties. The tied names must be fixed already."""
    layout = copy.copy(model.parameters)
    layout.ties = None
    nodes = layout.nodes()
    quantities = {name: Quantity(rule, model, f"tied[{name!r}]") for name, rule in tied.items()}
    positions = {name: _positions(_named(name, model), layout)[0] for name in tied}
    rules = {}
    for name in _in_order(quantities, positions, layout):
        function = traced(quantities[name], layout.by_place(nodes), f"tied[{name!r}]")
        value, own = function.traced_node(), positions[name]
        assert value is not None
        if value.shape not in (own.shape, ()):
            raise ValueError(
                f"tied[{name!r}] gives shape {value.shape}, but {name} has {own.shape}."
            )
        _assign(nodes, layout, own, value)
        rule = tied[name]
        rules[name] = (
            rule if isinstance(rule, str) else _formula(function, quantities[name]) or rule
        )
    layout.ties = _as_ties(rules, nodes, layout, np.concatenate(list(positions.values()), None))
    return layout


def _named(name: str, model: Model) -> Quantity:
    """Return the quantity that is one parameter or entry."""
    return Quantity(name if "[" in name else f"`{name}`", model, "tied")


def traced(quantity: Quantity, nodes: Mapping[str, Node], where: str) -> SmallFunction:
    """Return a quantity as a function of its arguments' nodes, whose graph has been checked."""
    arguments = quantity.arguments_from(lambda name: Traced(nodes[name]))

    def call(*values: Any) -> Any:
        named = dict(zip(arguments, values, strict=True))
        is_traced = any(isinstance(each, Traced) for each in values)
        return traced_call(quantity.function, **named) if is_traced else quantity.function(**named)

    function = SmallFunction(call, [each.node for each in arguments.values()])
    trial = function.trial_values()
    if not function.agrees(trial):
        try:
            function(*trial)
        except Exception as error:
            raise ValueError(f"{where} failed: {type(error).__name__}: {error}") from error
        raise ValueError(
            f"{where} cannot be traced. Write it with NumPy's functions, or inside the model."
        )
    return function


def _positions(quantity: Quantity, layout: Parameters) -> list[np.ndarray]:
    """Return, for each of a quantity's arguments, its positions among all the values."""

    def of(name: str) -> np.ndarray:
        place, shape = layout.places[name]
        return np.arange(place.start, place.stop).reshape(shape)

    return [np.asarray(each) for each in quantity.arguments_from(of).values()]


def _in_order(
    quantities: Mapping[str, Quantity], positions: Mapping[str, np.ndarray], layout: Parameters
) -> list[str]:
    """Return the tied names, each after those that its rule uses."""
    owners: dict[int, str] = {}
    for name, own in positions.items():
        for position in own.ravel().tolist():
            if owners.setdefault(position, name) != name:
                raise ValueError(f"tied has rules for both {owners[position]!r} and {name!r}.")
    needs = {
        name: [owners[at] for x in _positions(quantity, layout) for at in x.flat if at in owners]
        for name, quantity in quantities.items()
    }
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        cycle = " needs ".join(reversed(error.args[1]))
        raise ValueError(
            f"The ties form a cycle: {cycle}. Leave one of these parameters free."
        ) from None


def _assign(nodes: dict[str, Node], layout: Parameters, positions: np.ndarray, value: Node) -> None:
    """Put a value at some positions, which lie in one declared parameter."""
    name = next(x for x, part in layout.slices.items() if part.start <= positions.min() < part.stop)
    whole = nodes[name]
    is_tied = np.isin(layout.slices[name].start + np.arange(whole.size), positions)
    if is_tied.all():
        nodes[name] = build.broadcast(value, whole.shape)
    else:
        nodes[name] = lift(
            np.where(is_tied.reshape(whole.shape), Traced(value), Traced(whole))
        ).node


def _as_ties(
    rules: Mapping[str, QuantityRule],
    nodes: Mapping[str, Node],
    layout: Parameters,
    positions: np.ndarray,
) -> Ties:
    inputs = layout.nodes()
    flat = Traced(build.flattened([nodes[name] for name in layout.slices]))
    all_values = column("all values", flat.shape)
    parts = {
        node: Traced(all_values)[layout.slices[name]].reshape(node.shape).node
        for name, node in inputs.items()
    }
    (tied_values,) = substitute([flat[positions].node], parts)
    changed = {name: node for name, node in nodes.items() if node is not inputs[name]}
    return Ties(rules, changed, positions, all_values, tied_values)


def _formula(function: SmallFunction, quantity: Quantity) -> str | None:
    """Spell a function of single numbers as a formula, which a saved fit can hold."""
    assert function.graph is not None
    texts = {x: f"`{name}`" for x, name in zip(function.arguments, quantity.arguments, strict=True)}
    for node in ancestry([function.graph]):
        operands = [texts[source] for source in node.inputs]
        if node.shape or sum(map(len, operands)) > MAX_CHARACTERS // 8:
            return None
        if node.kind == "constant" and np.isfinite(node.value):
            texts[node] = repr(float(node.value))
        elif node.kind == "map" and node.detail == "float":
            texts[node] = f"multiply(1, {operands[0]})"
        elif node.kind == "map" and node.detail in FUNCTIONS:
            texts[node] = f"{node.detail}({', '.join(operands)})"
        elif node not in texts:
            return None
    return texts[function.graph]
