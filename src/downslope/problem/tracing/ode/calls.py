"""What a model that is being traced calls in place of SciPy's `odeint` and `solve_ivp`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from downslope.graph import build
from downslope.graph.errors import UntraceableError
from downslope.graph.nodes import ZERO, Node
from downslope.graph.paths import traced_call
from downslope.graph.rebinding import holds_traced, replaces
from downslope.graph.tracer import Traced, lift
from downslope.problem.tracing.mixing import has_parameters, require_all_rows
from downslope.problem.tracing.ode.prepending import Prepended  # Not lazy: it registers rules.
lazy from downslope.problem.tracing.ode.integration import Accuracy
lazy from downslope.problem.tracing.ode.solution import Interface, OdeSolution
lazy from downslope.problem.tracing.ode.systems import TIME, separated, state_variable

_MAX_STATES = 200  # The Jacobian is dense.
_METHODS = ("RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA")
_ODEINT_TOLERANCE = 1.49012e-8
# Options that only help SciPy's solvers along, and so change nothing in an accurate solution.
_JACOBIAN_OPTIONS = {"Dfun", "col_deriv", "jac", "jac_sparsity"}
_ODEINT_OPTIONS = {"rtol", "atol", "hmax", "h0", "hmin", "mxstep", "mxordn", "mxords", "ml", "mu"}
_SOLVE_IVP_OPTIONS = {"rtol", "atol", "max_step", "first_step", "min_step", "lband", "uband"}


def _kept(options: Mapping[str, Any], known: set[str]) -> dict[str, Any]:
    """Return the options that bear on SciPy's result, with hashable values."""
    kept = {x: each for x, each in options.items() if each is not None}
    for name, value in kept.items():
        if name not in known | _JACOBIAN_OPTIONS or holds_traced([value]):
            raise UntraceableError(f"it gives the ODE solver the option {name}")
    return {x: tuple(each) if np.ndim(each) else each for x, each in kept.items() if x in known}


def _vector(value: Any, what: str) -> Node:
    vector = lift(np.atleast_1d(lift(value)))
    if vector.node.per_row or vector.ndim != 1:
        raise UntraceableError(f"{what} of its differential equation is not a vector")
    return build.convert(vector.node, "float")


class _Problem:
    """An initial value problem, whose right side `slope(t, y)` has been traced."""

    def __init__(
        self,
        slope: Callable[[Traced, Traced], Any],
        initial: Any,
        span: Node,
        accuracy: Accuracy,
        options: Mapping[str, object],
    ) -> None:
        self.initial, self.span = _vector(initial, "the initial state"), span
        if self.initial.size > _MAX_STATES:
            raise UntraceableError(f"its differential equation has over {_MAX_STATES} states")
        found = slope(Traced(TIME), Traced(state_variable(self.initial.size)))
        if isinstance(found, list | tuple):  # As `[-k * y]` is, for a state of one entry.
            found = build.flattened([build.convert(lift(x).node, "float") for x in found])
        node = _vector(Traced(found) if isinstance(found, Node) else found, "the right side")
        if node.shape != self.initial.shape:
            raise UntraceableError("the right side of its differential equation has another length")
        self.system, self.constants = separated(node)
        self.accuracy, self.options = accuracy, tuple(options.items())

    def at(self, times: Any, interface: Interface) -> Traced:
        """Return the solution, with a row for each time and a column for each state."""
        times = lift(times)
        node, has_rows = build.convert(times.node, "float"), times.row_axis is not None
        if times.ndim != 1 or node.per_row != has_rows:
            raise UntraceableError("the times of its differential equation are not a vector")
        if has_parameters(node) or has_parameters(self.span):
            raise UntraceableError("the times of its differential equation depend on a parameter")
        if has_rows:
            require_all_rows()
        solution = OdeSolution(self.system, self.accuracy, interface, self.options, has_rows)
        inputs = [node, self.span, self.initial, self.constants]
        return Traced(
            build.opaque(solution, inputs, node.shape + self.initial.shape), times.row_axis
        )


def _accuracy(relative: Any, absolute: Any, max_step: float) -> Accuracy:
    return Accuracy(float(np.min(relative)), float(np.min(absolute)), float(max_step or np.inf))


@replaces("scipy.integrate.odeint", always=True)
def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    args: tuple = (),
    Dfun: object = None,
    *,
    tfirst: bool = False,
    **options: Any,
) -> Traced | Prepended:
    def slope(time: Traced, state: Traced) -> Any:
        return traced_call(func, *((time, state) if tfirst else (state, time)), *args)

    if not isinstance(args, tuple):
        raise UntraceableError("the args that it gives odeint are not a tuple")
    flags = ("full_output", "printmessg")
    kept = _kept(
        {x: each for x, each in options.items() if x not in flags or each}, _ODEINT_OPTIONS
    )
    tolerances = (kept.get(name, _ODEINT_TOLERANCE) for name in ("rtol", "atol"))
    accuracy = _accuracy(*tolerances, kept.get("hmax", 0))  # type: ignore[call-arg]
    if not isinstance(t, Prepended):
        return _Problem(slope, y0, ZERO, accuracy, kept).at(t, "odeint")
    problem = _Problem(slope, y0, _vector(t.first, "the first time"), accuracy, kept)
    return Prepended(None, problem.at(t.rest, "odeint"))


@replaces("scipy.integrate.solve_ivp", always=True)
def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: object = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: object = None,
    vectorized: bool = False,
    args: Sequence[Any] | None = None,
    **options: Any,
) -> SimpleNamespace:
    """A solution that blows up is NaN, so this always reports success."""

    def slope(time: Traced, state: Traced) -> Any:
        given = () if args is None else tuple(args)
        if vectorized:
            return lift(traced_call(fun, time, state[:, None], *given)).ravel()
        return traced_call(fun, time, state, *given)

    if events is not None:
        raise UntraceableError("its differential equation has events")
    if method not in _METHODS or lift(y0).ndim != 1 or len(t_span) != 2:
        raise UntraceableError("it calls solve_ivp in an unusual way")
    kept: dict[str, Any] = _kept(options, _SOLVE_IVP_OPTIONS) | {"method": method}
    accuracy = _accuracy(kept.get("rtol", 1e-3), kept.get("atol", 1e-6), kept.get("max_step", 0))
    problem = _Problem(slope, y0, _vector(t_span, "the span"), accuracy, kept)
    result = SimpleNamespace(success=True, status=0, message="")
    if t_eval is not None:
        result.t, result.y = t_eval, problem.at(t_eval, "t_eval").T
    if dense_output:
        result.sol = partial(_dense_output, problem)
    return result


def _dense_output(problem: _Problem, times: Any) -> Traced:
    if lift(times).ndim:
        return problem.at(times, "dense_output").T
    return problem.at(lift(times)[None], "dense_output")[0]
