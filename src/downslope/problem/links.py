"""Advice for a formula that lacks the link which its loss usually has."""

import operator

import numpy as np

from downslope.problem.formulas.definition import FormulaModel
from downslope.problem.losses import Poisson
from downslope.problem.model import Model
lazy from downslope.problem.formulas.syntax import LINEAR


def link_advice(model: Model) -> list[str]:
    """Return a note if `linear(...)`, but for offsets, is itself a mean that must be positive."""
    definition, loss = model.definition, model.loss
    if not isinstance(definition, FormulaModel) or loss.domain != (0, np.inf):
        return []
    is_linear: list[bool] = []  # For each value on the expression's stack.
    for function, arity, operand in definition.formula.expression.program:
        if function is None:
            is_linear.append(operand is LINEAR)
        else:
            is_sum = function in (operator.add, operator.sub)
            is_linear[-arity:] = [is_sum and any(is_linear[-arity:])]
    if not is_linear[0]:
        return []
    remedy = 'use loss="log_poisson"' if isinstance(loss, Poisson) else "write exp(linear(...))"
    return [
        f"Under the {loss.name} loss, linear(...) is the mean itself (the identity link). For the "
        f"usual log link, {remedy}."
    ]
