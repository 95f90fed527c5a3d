"""Remembers step graphs, since building one takes longer than a small fit or a stream's chunk."""

import copy
import pickle
from collections.abc import Hashable
from functools import lru_cache

from downslope.methods.sgd.schedules import RateSchedule
from downslope.methods.sgd.step import Rule, StepGraph
from downslope.methods.sgd.stops import Box
from downslope.problem.objective import Objective

_MAX_PARAMETERS = 100_000  # A graph keeps arrays of this length alive.
_RUN_TIME_SETTINGS = {
    "learning_rate",
    "batch_size",
    "sampling",
    "epochs",
    "steps",
    "record",
    "stop",
}


def step_graph(rule: Rule, objective: Objective, records: bool = True) -> StepGraph:
    """Return the graph of a rule's steps on an objective, from the cache if it can be."""
    with objective.engine.preparing():
        key = _identity(rule, objective)
        known = [] if key is None else _graphs_for(key, records)
        graph = known[-1].adapted_to(objective) if known else None
        if graph is None:
            kept = copy.copy(rule)
            kept.stop = [*_boxes(rule)]  # Other rules are no part of the graph, and may hold rows.
            graph = StepGraph(kept, objective, records)
            known[:] = [graph]
        return graph


@lru_cache(maxsize=16)
def _graphs_for(key: Hashable, records: bool) -> list[StepGraph]:
    return []


def _identity(rule: Rule, objective: Objective) -> Hashable | None:
    """Return all that the graph depends on, or None if a user's own code hides that."""
    rate, penalty = rule.learning_rate, objective.penalty
    is_schedule = isinstance(rate, RateSchedule) and not any(map(callable, vars(rate).values()))
    if not _is_ours(rule) or (callable(rate) and not (is_schedule and _is_ours(rate))):
        return None
    if objective.parameters.is_bounded or penalty.own_slopes or objective.calls_python:
        return None
    if objective.parameters.size > _MAX_PARAMETERS:
        return None
    settings = [pair for pair in vars(rule).items() if pair[0] not in _RUN_TIME_SETTINGS]
    boxes = pickle.dumps([box.limits for box in _boxes(rule)]), tuple(objective.parameters.places)
    constants = penalty.constant, penalty.own, objective.engine.dtype, boxes
    return type(rule), repr(settings), rate if is_schedule else None, objective.graph, constants


def _boxes(rule: Rule) -> list[Box]:
    return [each for each in rule.stop if isinstance(each, Box)]


def _is_ours(thing: object) -> bool:
    return type(thing).__module__.startswith("downslope.")
