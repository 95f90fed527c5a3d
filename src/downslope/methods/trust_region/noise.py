"""Descents on a model whose values carry noise of their own, as those of an adaptive solver do."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from downslope.graph import build
from downslope.graph.caching import graph_cache
from downslope.graph.nodes import Node, ancestry
from downslope.graph.opaque import Opaque
from downslope.graph.rewrite import substitute
from downslope.methods.termination import Ending
from downslope.methods.trust_region.descent import DescentOptions, Outcome
from downslope.methods.trust_region.iteration import ACCEPTABLE_DECREMENT
from downslope.problem.objective import Objective, RowGraph

type Descend = Callable[[Objective, np.ndarray, DescentOptions], Outcome]

_EVALUATIONS = 12  # A descent that needs more may be lost in noise.
_MAX_ROUNDS = 8
_PROBE_POINTS, _PROBE_ROWS = 6, 2048
# Relative noise: the first leaves the usual steps good enough, and the second is that of float32.
_ROUNDING, _FULL_PRECISION = 1e-12, 1e-6
_NEXT_TO_NONE = 1e-15  # It makes the differences central, and hardly changes their steps.
_MAX_PROBE_STEP = 1e-2  # Relative to a parameter.
_smooth: WeakSet[Opaque] = WeakSet()  # Those that had no noise at a minimum.


class ModelNoise(NamedTuple):
    relative: float  # To the model's values.
    shift: float  # How far it can move the minimum, in standard errors.


@graph_cache
def differenced_call(graph: RowGraph) -> Node | None:
    """Return the node that calls the model, if the steps of its differences are ours to choose."""
    calls = (x for x in ancestry([graph.prediction]) if isinstance(x.detail, Opaque))
    return next((x for x in calls if not (x.detail.step or x.detail.exact)), None)


def first_leg(objective: Objective, options: DescentOptions) -> DescentOptions | None:
    """Return the options of a descent that `is_final` may accept, if the model is known smooth."""
    call = differenced_call(objective.graph)
    is_smooth = call is not None and call.detail in _smooth
    return options._replace(max_evaluations=_EVALUATIONS) if is_smooth else None


def _is_tight(outcome: Outcome, options: DescentOptions) -> bool:
    return outcome.is_regular and bool(outcome.record["decrement"] <= options.tolerance)


def is_final(outcome: Outcome, options: DescentOptions) -> bool:
    """Return whether, for a model without noise, forward differences may have the last word."""
    return _is_tight(outcome, options) and not _is_faint(outcome)


def descend_through_noise(
    objective: Objective,
    theta: np.ndarray,
    options: DescentOptions,
    descend: Descend,
    can_pause: bool,
) -> Outcome:
    """Descend, measure the model's noise, and go on with difference steps that outreach it."""
    call = differenced_call(objective.graph)
    assert call is not None
    first = options._replace(max_evaluations=_EVALUATIONS) if can_pause else options
    outcome = descend(objective, theta, first)
    is_tight, is_done = _is_tight(outcome, options), is_final(outcome, options)
    was_paused = can_pause and outcome.ending is Ending.STEP_LIMIT
    is_at_rest = outcome.ending in (Ending.CONVERGED, Ending.STALLED)
    if (is_done and call.detail in _smooth) or not (was_paused or is_at_rest):
        return outcome
    options, noise = options._replace(first_radius=1.0), _noise_at(outcome, is_tight)
    if noise.relative:
        return _with_longer_steps(objective, outcome, noise, options, descend)
    # Forward differences must not have the last word here.
    if outcome.ending is Ending.STALLED or (is_tight and not is_done):
        return _with_longer_steps(
            objective, outcome, ModelNoise(_NEXT_TO_NONE, 0.0), options, descend
        )
    if was_paused:
        return descend_through_noise(objective, outcome.theta, options, descend, can_pause=False)
    if is_tight:
        _smooth.add(call.detail)
    return outcome


def _with_longer_steps(
    objective: Objective,
    outcome: Outcome,
    noise: ModelNoise,
    options: DescentOptions,
    descend: Descend,
) -> Outcome:
    """Descend until only the noise is left. If that matters to the answer, end in NOISE."""
    for _ in range(_MAX_ROUNDS):
        graph = _with_noise(objective.graph, math.ceil(math.log10(noise.relative)))
        noisy = replace(objective, graph=graph, passes={})
        # The loss cannot judge a step that is shorter than about the root of the shift.
        reach = min(4 * math.sqrt(noise.shift), 0.3 if _matters(noise) else ACCEPTABLE_DECREMENT)
        evaluations = _EVALUATIONS // 2 if _matters(noise) else _EVALUATIONS
        own = options._replace(tolerance=max(options.tolerance, reach), max_evaluations=evaluations)
        again = descend(noisy, outcome.theta, own)
        if again.ending is Ending.NOT_FINITE:
            return outcome
        gain, outcome = outcome.total - again.total, again
        outcome.objective = objective if again.objective is noisy else again.objective
        if not gain > 10 * outcome.dispersion:
            break
        noise = max(_noise_at(outcome), ModelNoise(noise.relative / 100, 0.0))
        if (
            outcome.ending is Ending.CONVERGED
            and outcome.record["decrement"] <= ACCEPTABLE_DECREMENT
        ):
            break
    decrement = outcome.record["decrement"]
    if outcome.ending is Ending.STEP_LIMIT and decrement <= ACCEPTABLE_DECREMENT:
        # Its steps no longer help, so it is held to the tolerance of a stall.
        outcome = descend(noisy, outcome.theta, own._replace(tolerance=ACCEPTABLE_DECREMENT))
        outcome.objective = objective if outcome.objective is noisy else outcome.objective
    is_near = decrement < (1 + len(outcome.theta) ** 0.5) * (1 + noise.shift)
    is_short = outcome.ending in (Ending.STALLED, Ending.STEP_LIMIT) and is_near
    if is_short or (outcome.ending is Ending.CONVERGED and _matters(noise)):
        outcome.ending, outcome.is_regular = Ending.NOISE, False
    return outcome


def _is_faint(outcome: Outcome) -> bool:
    """Return whether no parameter is known to one digit. Errors in slopes then move them most."""
    variances = np.square(outcome.record["inverse_root"]).sum(0) * outcome.dispersion
    return bool((np.square(outcome.theta) * outcome.objective.count < 100 * variances).all())


def _matters(noise: ModelNoise) -> bool:
    return noise.relative > _FULL_PRECISION and noise.shift > ACCEPTABLE_DECREMENT


@graph_cache
def _with_noise(graph: RowGraph, exponent: int) -> RowGraph:
    call = differenced_call(graph)
    assert call is not None
    noisy = build.opaque(replace(call.detail, noise=10.0**exponent), call.inputs, call.shape)
    prediction, unweighted = substitute([graph.prediction, graph.unweighted], {call: noisy})
    return replace(graph, prediction=prediction, unweighted=unweighted)


def _noise_at(outcome: Outcome, is_tight: bool = False) -> ModelNoise:
    """Return any noise found. Curvature hides it at long spacings, and smooth pieces at short."""
    spacings = [1.0] if is_tight else [1.0, 0.15, 0.02]
    is_slow = outcome.ending is Ending.STEP_LIMIT and outcome.record["decrement"] < 3
    if is_slow or outcome.ending is Ending.STALLED:
        spacings.append(8.0)
    found = (_noise_along_line(outcome, spacing) for spacing in spacings)
    return next((noise for noise in found if noise.relative > _ROUNDING), ModelNoise(0.0, 0.0))


def _noise_along_line(outcome: Outcome, spacing: float) -> ModelNoise:
    """Measure the noise at points that lie about `spacing` standard errors apart.

    Differences of rising order fall away for a smooth function, and level off at its noise (Moré
    and Wild, 2011). Medians over the rows pass over the few that meet a corner.
    """
    objective, theta, size = outcome.objective, outcome.theta, len(outcome.theta)
    layout, call = objective.parameters, differenced_call(objective.graph)
    assert call is not None
    errors = math.sqrt(outcome.dispersion) / outcome.record["sensitivity"]
    step = np.fmin(spacing * errors, _MAX_PROBE_STEP * abs(theta)) * (
        1 + np.cos(np.arange(size) ** 2) / 3
    )
    step = np.maximum(step, 1e-9 * abs(theta)) * np.where(np.arange(size) % 3 == 1, -1, 1)
    ends = theta + _PROBE_POINTS * step
    step[(ends < layout.low) | (ends > layout.high)] = 0
    sample = objective.sample(_PROBE_ROWS, native=False)
    values = np.array([sample.by_row([call], theta + i * step)[0] for i in range(_PROBE_POINTS)])
    values = values.reshape(_PROBE_POINTS, -1)
    values = values[:, np.isfinite(values).all(0) & (np.ptp(values, axis=0) > 0)]
    if not values.size:
        return ModelNoise(0.0, 0.0)
    lower, noise = (
        1.5 * np.median(abs(np.diff(values, order, axis=0))) / math.comb(2 * order, order) ** 0.5
        for order in (_PROBE_POINTS - 3, _PROBE_POINTS - 1)
    )
    if noise < lower / 10:
        return ModelNoise(0.0, 0.0)
    # Rows share a solver's errors, so their effects add up, as those of a parameter do.
    scatter = math.sqrt(outcome.dispersion / objective.count)
    return ModelNoise(noise / abs(values).max(), noise / scatter if scatter else math.inf)
