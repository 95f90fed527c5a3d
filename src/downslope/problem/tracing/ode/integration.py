"""Solves a system at given times: in machine code where there is a compiler, or else in Python."""

from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from downslope.graph.caching import graph_cache
from downslope.graph.interpret import evaluate, evaluate_variables
from downslope.graph.nodes import Node, ancestry, column
from downslope.graph.programs import Fold
from downslope.graph.rewrite import substitute
from downslope.graph.routines import run_kernel
from downslope.problem.engines import can_compile
from downslope.problem.tracing.ode.radau import Radau
from downslope.problem.tracing.ode.runge_kutta import RungeKutta
from downslope.problem.tracing.ode.stepping import IntegrationStatus, Kernel, Path
from downslope.problem.tracing.ode.systems import TIME, System, conditions_on_time, state_jacobian
lazy from downslope.native.kernels import NativeFold
lazy from downslope.native.routines import Routine

TOLERANCE = 1e-9
_SENSITIVITY_TOLERANCE = 1e-6  # Loose, so that the state alone sets nearly all the steps.
_STEPS_PER_CALL = 5000  # After so many, Python sees Ctrl-C.
_MIN_STEPS_IF_FORCED = 40  # Longer steps could miss a pulse in an input.
_SCANNED_TIMES = 1 << 14


class Accuracy(NamedTuple):
    """What a call asked for. It is only ever exceeded."""

    relative: float = TOLERANCE
    absolute: float = np.inf
    max_step: float = np.inf


class InterpretedKernel:
    """Computes a node of a system with NumPy."""

    def __init__(self, system: System, node: Node) -> None:
        self.node, self.result = node, np.zeros(node.size)
        self.inputs = {x: np.zeros(x.shape) for x in (TIME, system.state, system.constants)}
        self.time, self.state, self.constants = (x.reshape(-1) for x in self.inputs.values())

    def run(self) -> None:
        (self.result[:],) = evaluate_variables([self.node], self.inputs)


class CompiledKernel:
    """The same in machine code. A routine."""

    def __init__(self, system: System, node: Node) -> None:
        self.fold = fold = NativeFold(Fold((node,)), {})
        self.code, (self.arguments, self.arena) = fold.compiled.code.address, fold.pointers
        self.time, self.state, self.constants = (
            fold.values.get(x.detail, np.zeros(x.shape)).reshape(-1)
            for x in (TIME, system.state, system.constants)
        )
        (self.result,) = fold.results

    def run(self) -> None:
        run_kernel(self.code, self.arguments, self.arena)


def kernel_for(system: System, node: Node) -> Kernel:
    return (CompiledKernel if can_compile() else InterpretedKernel)(system, node)


class Integrator:
    """Solves one system at up to `capacity` times. One thread may use it at a time."""

    def __init__(self, system: System, capacity: int) -> None:
        self.system = system
        self.path = Path(kernel_for(system, system.slope), system.order, capacity)
        self.explicit = self._compiled(RungeKutta(self.path).run)
        self.outputs, self.accuracy = self.path.outputs["value"], Accuracy(0.0)
        self.depends_on_time = TIME in ancestry([system.slope])

    def _compiled(self, method: Callable[[int], int]) -> Callable[[int], int]:
        size = self.system.slope.size
        return Routine(method, size, specialises=True) if can_compile() else method

    @cached_property
    def implicit(self) -> tuple[Radau, Callable[[int], int]]:
        jacobian = kernel_for(self.system, state_jacobian(self.system))
        radau = Radau(self.path, jacobian, self.system.order)
        return radau, self._compiled(radau.run)

    def solve(
        self,
        start: float,
        times: np.ndarray,
        state: np.ndarray,
        constants: np.ndarray,
        accuracy: Accuracy,
    ) -> np.ndarray:
        """Return the states at `times`, which lead away from `start`; all NaN if it blows up."""
        path, count, end = self.path, len(times), times.item(-1)
        if accuracy != self.accuracy:
            self.accuracy, order = accuracy, self.system.order
            path.relative[:order] = min(max(accuracy.relative, 1e-13), TOLERANCE)
            path.relative[order:], path.absolute[order:] = _SENSITIVITY_TOLERANCE, np.inf
            path.absolute[:order] = accuracy.absolute
        longest = _longest_step(self.system, start, end) if self.depends_on_time else np.inf
        path.max_step[0] = min(accuracy.max_step, longest)
        path.times[:count], path.count[0], path.steps[0] = times, count, 0
        path.span[0], path.span[1] = start, end
        path.state[:], path.kernel.constants[:] = state.ravel(), constants.ravel()
        progress = _to_the_end(self.explicit)
        if progress == IntegrationStatus.STIFF:
            radau, run = self.implicit
            radau.jacobian.constants[:], radau.last_step[0] = path.kernel.constants, 0
            progress = _to_the_end(run)
        found = self.outputs[:count]
        return found.copy() if progress == IntegrationStatus.ENDED else np.full(found.shape, np.nan)


@lru_cache(16)
def _longest_step(system: System, start: float, end: float) -> float:
    """Return a step that cannot pass over a pulse, such as that of `rate * (7.3 < t < 7.4)`."""
    longest = abs(end - start) / _MIN_STEPS_IF_FORCED
    if not (conditions := conditions_on_time(system)):
        return longest
    times, rows = np.linspace(start, end, _SCANNED_TIMES), column("times")
    values = evaluate(substitute(conditions, {TIME: rows}), {rows: times})
    changes = np.vstack([np.diff(each.reshape(-1, len(times))) for each in values]).any(0)
    return min(longest, abs(np.diff(times[1:][changes])).min(initial=np.inf))


def _to_the_end(run: Callable[[int], int]) -> int:
    while (progress := run(_STEPS_PER_CALL)) == IntegrationStatus.RUNNING:
        pass
    return progress


@graph_cache
def _idle_integrators(system: System, capacity: int) -> list[Integrator]:
    return []


def integrate(
    system: System,
    start: float,
    times: np.ndarray,
    state: np.ndarray,
    constants: np.ndarray,
    accuracy: Accuracy,
) -> np.ndarray:
    """`Integrator.solve`, by one that no other thread is using."""
    capacity = 1 << max(len(times).bit_length(), 8)
    idle = _idle_integrators(system, capacity)
    try:
        integrator = idle.pop()
    except IndexError:
        integrator = Integrator(system, capacity)
    states = integrator.solve(start, times, state, constants, accuracy)
    idle.append(integrator)
    return states
