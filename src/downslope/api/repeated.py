"""Repeats the commonest small fit with as little Python as it can.

That is least squares from a start, perhaps with weights, error bars or fixed values.
Such a descent takes a few microseconds, and the layers around it twenty times that. So a call that
is like an earlier one goes straight to the machine code. If that ends at a regular minimum which
the function confirms, the parameters and their errors are known, and the rest of the fit is built
only when it is asked for. In every other case the call is made in the usual way.
"""

import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, override

import numpy as np

from downslope.api.fit import Fit
from downslope.api.running import Running
from downslope.data.rows import Rows
from downslope.graph.caching import bounded_insert
from downslope.methods.auto import Auto
from downslope.methods.monitor import Monitor
from downslope.methods.plan import Solver
from downslope.methods.solution import Kind, Run
from downslope.methods.starts.review import is_like_a_constant
from downslope.methods.trust_region.compiled import Program
from downslope.methods.trust_region.descent import (
    DescentOptions,
    Outcome,
    minimise_at_once,
    program_of,
)
from downslope.methods.trust_region.iteration import MANY_ROWS
from downslope.methods.trust_region.noise import first_leg, is_final
from downslope.methods.trust_region_driver.solve import NAME, after_last_step, conclude
from downslope.problem.model import Model
from downslope.problem.models.definitions import FunctionModel
from downslope.problem.models.snapshots import Trace
from downslope.problem.objective import Objective, updated
from downslope.problem.options import Options
from downslope.problem.templates import ProblemArguments, Template, look_up, templates_for
from downslope.problem.tracing.summaries import with_summaries
from downslope.problem.tracing.untraced import with_recorded_call
from downslope.problem.verification import MAX_CALLED_ROWS, has_mean_loss
from downslope.results.uncertainty import classical_scale

KEYWORDS = frozenset(("init", "weights", "sigma", "fixed"))  # Those that a shortcut can take.
_NO_OPTIONS = Options()
_COST_OF_A_MISS = 4  # A wasted descent on an untraced function undoes the savings of so many hits.


class RepeatedMinimum(NamedTuple):
    objective: Objective  # For a call with no `Options`, it lacks the rows and the function.
    rows: Rows
    record: np.void  # Of `batch.outcome_type`.
    log: np.ndarray
    theta: np.ndarray
    loss: float

    @property
    def factor(self) -> np.ndarray:
        """The covariance is factor @ factor.T."""
        count, precision = self.rows.count, self.objective.precision
        kind: Kind = "residuals" if precision is None else "error bars"
        scale = classical_scale(kind, self.loss, count - len(self.theta), count, precision, 1.0)
        return self.record["inverse_root"].T * scale


class Shortcut:
    """What the calls with one key have in common."""

    max_rows = MAX_CALLED_ROWS

    def __init__(
        self, template: Template, program: Program, options: DescentOptions, setup: dict
    ) -> None:
        self.template, self.program, self.options, self.setup = template, program, options, setup
        self.model = template.objective.model
        layout, snapshot = self.model.parameters, self.model.snapshot
        self.must_trace = isinstance(snapshot, Trace) and not snapshot.fingerprint
        self.constants = layout.fixed_inputs()
        self.names = [name for name in layout.places if name not in layout.fixed]

    def minimise(
        self,
        function: object,
        data: object,
        y: object,
        start: Sequence[float],
        given: Options | None = None,
    ) -> RepeatedMinimum | None:
        """Return the minimum, or None if anything about the call or its descent is irregular.

        `given` holds any weights, error bars and fixed values.
        """
        inputs: Mapping[str, np.ndarray | float]
        if given or self.must_trace:
            objective = self.template.filled(
                ProblemArguments(function, data, y, given or _NO_OPTIONS), self.max_rows
            )
            if objective is None:
                return None
            rows, inputs = objective.rows, objective.shared_inputs()
        else:
            if (clean := self.template.rows(data, y, most=self.max_rows)) is None:
                return None
            rows, objective = clean, self.template.objective
            if summaries := self.model.summaries:
                objective = updated(objective, variables=with_summaries(summaries, rows)[1])
            inputs = {**objective.variables, **self.constants}
        if rows.count <= len(start):
            return None
        if (found := minimise_at_once(self.program, rows, start, self.options, inputs)) is None:
            return None
        record, log = found
        if is_like_a_constant(objective, rows, record):
            return None
        point = self._checked_point(function, objective.model, rows, record)
        return point and RepeatedMinimum(objective, rows, record, log, *point)

    @np.errstate(all="ignore")
    def _checked_point(
        self, function: object, model: Model, rows: Rows, record: np.void
    ) -> tuple[np.ndarray, float] | None:
        """Return the solution and its loss, if the descent's end can be trusted."""
        theta, loss = record["theta"], float(record["total"]) / rows.count
        if not model.snapshot:
            return theta, loss
        assert isinstance(model.definition, FunctionModel)
        assert callable(function)
        inputs, params = model.inputs(rows.columns), model.parameters.arguments(theta)
        call = partial(model.definition.call, function, inputs, params)
        return (theta, loss) if has_mean_loss(call, model, rows, loss) else None

    def fit(
        self,
        function: object,
        data: object,
        y: object,
        init: dict[str, float],
        given: Options | None = None,
    ) -> Fit | None:
        began = time.perf_counter()
        if self.must_trace and not given:
            given = Options(init)
        found = self.minimise(function, data, y, [*map(init.get, self.names)], given)  # type: ignore[list-item]
        if found is None:
            return None
        fit, init, seconds = object.__new__(_DeferredFit), init.copy(), time.perf_counter() - began
        layout = found.objective.model.parameters
        vars(fit).update(
            params=layout.named(found.theta),
            stderr=layout.named(np.hypot.reduce(found.factor, axis=1, initial=0.0), fixed=0.0),
            loss=found.loss,
            status="converged",
            complete=lambda: self._whole_fit(function, None if given else init, found, seconds),
        )
        return fit

    def _whole_fit(
        self, function: object, init: dict | None, found: RepeatedMinimum, seconds: float
    ) -> Fit:
        """`init` is None if the objective of `found` is whole already."""
        objective = found.objective
        if init is not None:
            objective = self.template.objective_on(found.rows, function, init)
        running = Running(objective, dict(self.setup), progress=False)
        own = running.objective
        own.visits[0] = own.count * int(found.record["evaluations"])
        monitor = Monitor(own, Run(), NAME)
        monitor.extend(found.log)
        solution = conclude(own, monitor, Outcome(found.record, own))
        if own.model.untraced:
            own.model = with_recorded_call(own.model, found.rows, solution.theta)
        result = running.result(solution)
        result.seconds = seconds
        return Fit(result, objective, running.setup)


class UntracedShortcut(Shortcut):
    """For a function that the machine code calls back, and that has been seen to have no noise."""

    max_rows = MANY_ROWS

    def __init__(
        self,
        template: Template,
        program: Program,
        options: DescentOptions,
        setup: dict,
        function: object,
    ) -> None:
        super().__init__(template, program, options, setup)
        self.function = function
        self.credit = 0  # The savings so far, less the cost of descents in vain.

    @override
    def minimise(
        self,
        function: object,
        data: object,
        y: object,
        start: Sequence[float],
        given: Options | None = None,
    ) -> RepeatedMinimum | None:
        if function is not self.function or self.credit < 0 or given:
            return None
        found = super().minimise(function, data, y, start)
        self.credit += 1 if found else -_COST_OF_A_MISS
        return found

    @override
    @np.errstate(all="ignore")
    def _checked_point(
        self, function: object, model: Model, rows: Rows, record: np.void
    ) -> tuple[np.ndarray, float] | None:
        outcome = Outcome(record, updated(self.template.objective, rows=rows, count=rows.count))
        if not is_final(outcome, self.options):
            return None
        return after_last_step(outcome) or (outcome.theta, outcome.loss)

    @override
    def fit(
        self,
        function: object,
        data: object,
        y: object,
        init: dict[str, float],
        given: Options | None = None,
    ) -> Fit | None:
        """Return a whole fit, which records what the function returns before that can change."""
        fit = super().fit(function, data, y, init, given)
        return fit.complete() if isinstance(fit, _DeferredFit) else None


class _DeferredFit(Fit):
    """A fit that has its parameters and errors, and gets its other attributes on first use."""

    complete: Callable[[], Fit]

    def __getattr__(self, name: str) -> object:
        if complete := vars(self).get("complete"):
            vars(self).update(vars(complete()))
            vars(self).pop("complete", None)
        return object.__getattribute__(self, name)

    def __reduce__(self) -> tuple:
        return object.__new__, (Fit,), self.__getstate__()


_shortcuts: dict[Hashable, Shortcut] = {}


def shortcut_for(model: object, key: Hashable) -> Shortcut | None:
    """`key` is all that the shortcut depends on besides the model."""
    return look_up(_shortcuts, model, key)


def remember(key: Hashable, call: ProblemArguments, fit: Fit) -> None:
    """Let later calls with this key take a shortcut, if this call's fit shows that they can."""
    for of_model, template in templates_for(call):
        known = _shortcuts.get((of_model, key))
        if not (known and known.template is template) and (new := _shortcut(template, fit)):
            bounded_insert(_shortcuts, (of_model, key), new)


def _shortcut(template: Template, fit: Fit) -> Shortcut | None:
    objective = fit.objective
    if objective is None or objective.count > MANY_ROWS:
        return None
    if objective.graph != template.objective.graph:
        return None
    layout, plan = objective.parameters, Auto().plan(objective)
    options = DescentOptions(plan.tolerance, plan.max_evaluations)
    program = program_of(objective, options)
    are_numbers = not (layout.is_bounded or any(shape for _, shape in layout.places.values()))
    has_one_start = are_numbers and layout.size and not math.isnan(layout.start.sum())
    has_only_summaries = len(objective.variables) == len(objective.model.summaries)
    is_plain = has_one_start and has_only_summaries and not objective.model.output_shape
    if not (program and is_plain and plan.solvers[0] is Solver.TRUST_REGION):
        return None
    setup, definition = dict(fit.setup), objective.model.definition
    if objective.model.untraced:
        first = first_leg(objective, options)
        is_quick = first and fit.passes <= first.max_evaluations
        if not (first and is_quick and isinstance(definition, FunctionModel)):
            return None
        return UntracedShortcut(template, program, first, setup, definition.function)
    is_small = objective.count <= MAX_CALLED_ROWS and not program.outline.calls_python
    return Shortcut(template, program, options, setup) if is_small else None
