"""The Wald test between nested fits with robust errors, where the likelihood ratio fails."""

from typing import NamedTuple

import numpy as np

from downslope.problem.objective import Objective
from downslope.results.propagation import flat_values
from downslope.results.result import Result


class Wald(NamedTuple):
    statistic: (
        float  # Chi-square over its degrees of freedom, so that it follows an F distribution.
    )
    dof: float  # Those of the covariance.


def wald_test(small: Result, large: Result, objective: Objective | None, extra: int) -> Wald | None:
    """Test the `extra` parameters that the smaller model fixes, or leaves out as if they were zero.

    Return None if the models differ in another way. `objective` is the larger fit's, if it has one.
    """
    names, uncertainty = large.model.entry_names(), large.uncertainty
    values, free = _values_by_name(small), _free_names(small)
    has_ties = small.model.parameters.ties or large.model.parameters.ties
    if has_ties or not free <= _free_names(large):
        return None
    restricted = np.array([values.get(name, 0.0) for name in names])
    tested = np.isin(names, list(_free_names(large) - free))
    if objective is None:
        terms = {label for each in large.model.parameters.declared for label in each.labels}
        is_nested = set(names) <= values.keys() | terms
    else:
        is_nested = bool(np.isclose(objective.value(restricted), small.solution.loss, 1e-6, 0))
    errors = uncertainty.errors[tested]
    if not (is_nested and (np.isfinite(errors) & (errors > 0)).all()):
        return None
    root = uncertainty.factor[tested] / errors[:, None]  # Of the correlation matrix.
    distances = (large.solution.theta - restricted)[tested] / errors
    whitened, _, rank, _ = np.linalg.lstsq(root, distances, rcond=1e-6)
    if rank != extra:  # There are too few clusters for so many parameters.
        return None
    return Wald(float(whitened @ whitened) / extra, float(uncertainty.entry_dof[tested].min()))


def _values_by_name(result: Result) -> dict[str, float]:
    model = result.model
    (values,) = flat_values(model, model.parameters.named(result.solution.theta), 1)
    return {entry.name: values[entry.position] for entry in model.entries()}


def _free_names(result: Result) -> set[str]:
    layout = result.model.parameters
    return set(np.array(result.model.entry_names())[layout.low < layout.high].tolist())
