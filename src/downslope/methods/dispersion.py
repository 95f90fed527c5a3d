"""Estimates the negative binomial's alpha by maximum likelihood.

Alpha and the mean are orthogonal in Fisher's information, so fitting each in turn converges in a
few rounds (Lawless, 1987). Any method then minimises the objective at that alpha.
"""

import math
from dataclasses import replace

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.gradient import gradient
from downslope.graph.nodes import Node
from downslope.graph.tracer import Traced
from downslope.methods.auto import Auto
from downslope.methods.plan import default_tolerance
from downslope.methods.solution import Run
from downslope.problem.losses import ALPHA, MIN_ALPHA, Loss, NegativeBinomial
from downslope.problem.objective import Objective, RowGraph, updated

_MAX_ROUNDS = _MAX_NEWTON_STEPS = 50
_MAX_STEP = 2.0  # In the logarithm of alpha.
_MIN_TOLERANCE = 1e-6  # Standard errors.


def with_estimated_alpha(objective: Objective, seed: int) -> Objective:
    """Return the objective, and its model, at the estimate of alpha."""
    alpha = estimate_alpha(objective, seed)
    return with_alpha_of(objective, NegativeBinomial(alpha, is_estimate=True))


def with_alpha_of(objective: Objective, loss: Loss) -> Objective:
    variables = {**objective.variables, **loss.run_time_inputs}
    return updated(objective, model=updated(objective.model, loss=loss), variables=variables)


def estimate_alpha(objective: Objective, seed: int) -> float:
    """Return the alpha that is likeliest jointly with the parameters."""
    tolerance = max(default_tolerance(objective.count), _MIN_TOLERANCE)
    layout, alpha = objective.parameters, None
    trial = updated(objective, engine=replace(objective.engine, dtype=np.float64), passes={})
    for _ in range(_MAX_ROUNDS):
        theta = layout.start
        if layout.size:
            theta = Auto().minimise(trial, Run(seed, errors=False)).theta
        alpha, distance = _best_alpha(trial, theta, alpha, tolerance)
        variables = {**trial.variables, **NegativeBinomial(alpha, True).run_time_inputs}
        trial = updated(trial.with_parameters(start=theta), variables=variables)
        if distance <= tolerance:
            break
    return 1.0 if alpha is None else alpha  # The fit itself will say why it fails.


@np.errstate(all="ignore")
def _best_alpha(
    objective: Objective, theta: np.ndarray, start: float | None, tolerance: float
) -> tuple[float | None, float]:
    """Return the likeliest alpha at `theta`, and its distance from `start` in standard errors.

    It takes Newton's steps in the logarithm of alpha. None means that the means are not finite.
    """
    sums = objective.sums([_sums(objective.graph)])
    alpha = start or 1.0
    for step_number in range(_MAX_NEWTON_STEPS):
        (found,) = sums(theta, **{ALPHA.detail: alpha})
        if not np.isfinite(found).all():
            return start, 0.0
        score, information, excess, squares = found.tolist()
        if excess <= 0 and score <= 0:  # The counts scatter no more than Poisson's do.
            return 0.0, 0.0 if start == 0 else math.inf
        if not step_number and not start and excess > 0:
            alpha = max(excess / squares, MIN_ALPHA)  # By the method of moments.
            continue
        step = score / information if information > 0 else math.copysign(_MAX_STEP, score)
        alpha *= math.exp(min(max(step, -_MAX_STEP), _MAX_STEP))
        # The error after a short step is about its square.
        if information > 0 and step**2 * math.sqrt(information) <= tolerance and abs(step) < 0.1:
            return alpha, abs(math.log(alpha / start)) * information**0.5 if start else math.inf
    return alpha, 0.0


@graph_cache
def _sums(graph: RowGraph) -> Node:
    """Return the score and information in log(alpha), and the sums of (y − m)² − y and of m²."""
    mean, y = graph.loss.mean(Traced(graph.prediction)), Traced(graph.target)

    def in_log_alpha(value: Traced) -> Traced:
        return Traced(ALPHA) * Traced(gradient(value.node, [ALPHA])[0])

    score = in_log_alpha(NegativeBinomial().alpha_terms(mean, y).sum())
    by_row = (score, -in_log_alpha(score), ((y - mean) ** 2 - y).sum(), (mean**2).sum())
    return build.flattened([build.total(graph.weighted(each.node)) for each in by_row])
