"""The solution of a system of differential equations, as a node with exact derivatives."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, override

import numpy as np
import scipy

from downslope.graph import build
from downslope.graph.nodes import ZERO, Node
from downslope.graph.opaque import ColumnFunction, Opaque, after_first, jet_of
from downslope.graph.tracer import Traced
lazy from downslope.problem.tracing.ode.integration import (
    TOLERANCE,
    Accuracy,
    integrate,
    kernel_for,
)
lazy from downslope.problem.tracing.ode.systems import System, with_sensitivities

type Interface = Literal["odeint", "t_eval", "dense_output"]


@dataclass(frozen=True)
class OdeSolution(ColumnFunction):
    """A function of the times, the span, the initial state and the system's constants.

    The span is a start and an end; or a start alone; or a number, if the times give both.
    The solution is NaN throughout if it blows up, or if SciPy would refuse the times.

    Attributes:
        interface: Says which times SciPy accepts.
        options: The keywords of the user's call that bear on SciPy's result.
        has_rows: Whether the times are a column. If not, their axis comes just before the state's.
        base: The solution to which this one adds sensitivities.
    """

    system: System
    accuracy: Accuracy
    interface: Interface
    options: tuple[tuple[str, object], ...]
    has_rows: bool
    base: OdeSolution | None = None

    shares_work = True

    @property
    @override
    def mixes_rows(self) -> bool:
        return self.has_rows

    @override
    def function(self, *args: np.ndarray) -> np.ndarray:
        times, span, state, constants = args
        times = times.astype(np.float64, copy=False)
        start = span.item(0) if span.ndim else times.item(0)
        end = span.item(1) if span.size == 2 else times.item(-1)
        ahead = times if end >= start else -times
        order = np.argsort(ahead) if self.interface == "dense_output" else slice(None)
        if self._accepts(ahead[order], *((start, end) if end >= start else (-start, -end))):
            states = integrate(self.system, start, times[order], state, constants, self.accuracy)
        else:
            states = np.full((len(times), state.size), np.nan)
        if self.interface == "dense_output":
            states[order] = states.copy()
        states = states.reshape(len(times), *state.shape)
        return states if self.has_rows else np.moveaxis(states, 0, -2)

    def _accepts(self, times: np.ndarray, start: float, end: float) -> bool:
        """Return whether SciPy accepts these times for a span that runs forwards."""
        follows = np.greater if self.interface == "t_eval" else np.greater_equal
        is_sorted = np.count_nonzero(follows(times[1:], times[:-1])) == len(times) - 1
        may_go_on = self.interface == "dense_output"
        return is_sorted and start <= times[0] and (times[-1] <= end or may_go_on)

    @override
    def tangent(self, node: Node, tangents: Sequence[Node | None]) -> Node:
        times, span, *vectors = node.inputs
        if tangents[0] or tangents[1]:
            raise ValueError("The solution of an ODE cannot be differentiated in its times.")
        system, count = self.system, next(filter(None, tangents)).shape[0]
        if system.has_moving_jump:
            return self._differenced_tangent(node, tangents, count)
        jets = [
            jet_of(x, tangent or build.broadcast(ZERO, (count, *x.shape)))
            for x, tangent in zip(vectors, tangents[2:], strict=True)
        ]
        wider = replace(self, system=with_sensitivities(system, count), base=self)
        return after_first(build.opaque(wider, [times, span, *jets], (1 + count, *node.shape)))

    def _differenced_tangent(self, node: Node, tangents: Sequence[Node | None], count: int) -> Node:
        terms = [
            Traced(tangent).reshape(count, -1)
            @ Traced(_differenced(self).slopes(node, position)).reshape(-1, node.size)
            for position, tangent in enumerate(tangents)
            if tangent
        ]
        return build.reshape(build.add_all([x.node for x in terms]), (count, *node.shape))

    def by_scipy(self, *args: np.ndarray) -> np.ndarray:
        """Return what the user's own call of SciPy gives, if the right side was traced rightly."""
        times, span, state, constants = args
        kernel, options = kernel_for(self.system, self.system.slope), dict(self.options)
        kernel.constants[:] = constants

        def slope(time: float, state: np.ndarray) -> np.ndarray:
            kernel.time[0], kernel.state[:] = time, state
            kernel.run()
            return kernel.result.copy()

        with warnings.catch_warnings(action="ignore"):
            if self.interface == "odeint":
                given = np.append(span, times) if span.ndim else times
                return scipy.integrate.odeint(slope, state, given, tfirst=True, **options)[
                    span.ndim :
                ]
            found = scipy.integrate.solve_ivp(slope, span, state, dense_output=True, **options)
        return found.sol(times).T

    @property
    def is_reproducible(self) -> bool:
        """Whether SciPy's steps stay the same when the last digits of the slope change."""
        return dict(self.options).get("method") in ("RK23", "RK45", "DOP853")


@lru_cache(12)
def _differenced(solution: OdeSolution) -> Opaque:
    per_row = [solution.has_rows, False, False, False]
    return Opaque(solution.function, per_row, noise=10 * TOLERANCE)
