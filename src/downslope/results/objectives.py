"""Builds the objective of a finished fit again, on the same rows or on others."""

from typing import Any

from downslope.problem.assemble import assemble
from downslope.problem.formulas.definition import FormulaModel
from downslope.problem.objective import Objective
from downslope.problem.options import Options
from downslope.results.result import Result


def objective_of(result: Result, data: object, y: object, **options: Any) -> Objective:
    """Return the objective that starts at a fit's parameters, and has its bounds and ties."""
    model = result.model
    layout, definition = model.parameters, model.definition
    tied, params = layout.ties.rules if layout.ties else {}, layout.named(result.solution.theta)
    settings = Options(
        init={name: value for name, value in params.items() if name not in layout.fixed},
        bounds=layout.bounds,
        fixed={name: value for name, value in layout.fixed.items() if name not in tied},
        tied=tied,
        **options,
    )
    given = definition.description if isinstance(definition, FormulaModel) else definition
    return assemble(given, data, y, settings, earlier=model)
