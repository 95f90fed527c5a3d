"""Refuses a model that takes the sine of degrees, since it computes with the plain numbers."""

import re

from downslope.graph.nodes import Node, ancestry
from downslope.problem.model import Model

_NOT_RADIANS = re.compile(r"deg(ree)?|arc(min|sec)\w*|mas|hourangle|mrad|milliradian")


def check_angles(model: Model, prediction: Node) -> None:
    """Raise an error if a quantity such as degrees reaches `sin`, `cos` or `tan` unconverted."""
    angles = {x: unit for x, unit in (model.units or {}).items() if _NOT_RADIANS.fullmatch(unit)}
    for node in ancestry([prediction]) if angles else ():
        if node.kind == "map" and node.detail in ("sin", "cos", "tan"):
            for name, unit in angles.items():
                # As in cos(2*t) or sin(t/2). A conversion by hand has a factor such as π/180.
                factor = _factor_of(name, node.inputs[0])
                if factor and (4 * factor).is_integer():
                    raise ValueError(
                        f"{model.definition.sources[name].column} is in {unit}, but the model's "
                        f'{node.detail} would take it as radians. Convert it with .to("rad").'
                    )


def _factor_of(name: str, node: Node) -> float:
    """Return the constant by which an input is multiplied in a sum, or 0 if there is none."""
    if node.kind != "map" or not node.per_row:
        return float(node.kind == "input" and node.detail == name)
    first, last = node.inputs[0], node.inputs[-1]
    match node.detail:
        case "add" | "subtract" | "negative" | "float":
            return _factor_of(name, first) or _factor_of(name, last)
        case "multiply":
            number, other = (first, last) if _number(first) else (last, first)
            return _number(number) * _factor_of(name, other)
        case "divide" if _number(last):
            return _factor_of(name, first) / _number(last)
    return 0.0


def _number(node: Node) -> float:
    return float(node.value.item()) if node.kind == "constant" and node.size == 1 else 0.0
