"""Runs a batch of descents in machine code: the compiled iteration calls the compiled sums."""

import sys
import time
from collections.abc import Callable, Mapping
from functools import lru_cache

import numpy as np

from downslope.data.rows import is_sparse
from downslope.graph.nodes import ZERO, Node
from downslope.graph.programs import Columns, Fold
from downslope.graph.routines import run_kernel
from downslope.methods.trust_region.batch import Batch
from downslope.methods.trust_region.iteration import traits_of
from downslope.methods.trust_region.quadratic import QuadraticModel
from downslope.methods.trust_region.sums import (
    L1,
    L2,
    PENALTY_OF_FIXED,
    Sums,
    exact_sums,
    gauss_newton_sums,
    penalised,
)
from downslope.problem.objective import Objective, RowGraph
from downslope.problem.work import outline
lazy from downslope.native.kernels import NativeFold, layouts_of
lazy from downslope.native.routines import Routine
lazy from downslope.native.staging import StagedFold

MAX_SIZE = 64  # Parameters. Beyond this, LAPACK's factorisations outweigh Python's overhead.
_MAX_BATCH_VALUES = 1 << 14  # Of all the Hessians in a batch, so that it stays in cache.
# Code for one number of parameters takes a second to compile, and saves a quarter of each job.
_JOBS_BEFORE_SPECIALISING, _MAX_SPECIALISED = 50_000, 6


class CompiledEvaluator:
    """Writes theta into a compiled fold's memory, runs it, and reads the sums. A routine.

    Each job has its own span of rows, and its own values of the first `job_inputs` inputs.
    """

    def __init__(
        self, kernel: NativeFold, variables: tuple[Node, ...], is_exact: bool, capacity: int
    ) -> None:
        size = sum(node.size for node in variables)
        self.model, self.is_exact = QuadraticModel(size), is_exact
        self.max_singular_steps = sys.maxsize if is_exact else 8
        self.arguments, self.arena = kernel.pointers
        words = kernel.arena[: len(kernel.arena) // 8 * 8]
        self.memory, self.whole_numbers = words.view(float), words.view(int)
        self.spare = len(words) // 8 - 1  # Takes the inputs that the sums do not depend on.

        self.theta, self.is_fixed = np.zeros(size), np.zeros(size, bool)
        self.theta_at = np.concatenate([self.place(kernel, x.detail, x.size) for x in variables])
        totals, self.gradient_at, hessian, *others = map(kernel.positions, kernel.results)
        self.hessian_at = np.triu(hessian) + np.triu(hessian, 1).T
        self.by_entry_at = others[0] if is_exact else self.gradient_at
        self.totals_at, self.totals = np.resize(totals, 4), np.zeros(4)
        self.count_at = self.spare if kernel.count is None else int(kernel.positions(kernel.count))

        self.span, self.spans = np.zeros(2, int), np.zeros(2 * capacity, int)
        self.code, self.only_span = kernel.entry_point(self.span), self.span[None]
        most = sum(value.size for value in kernel.values.values()) + 1
        self.job_inputs = np.zeros(1, int)
        self.inputs_at, self.inputs = np.zeros(most, int), np.zeros(most * capacity)

    def place(self, kernel: NativeFold, name: str, size: int) -> np.ndarray:
        value = kernel.values.get(name)
        return np.full(size, self.spare) if value is None else kernel.positions(value).ravel()

    def select(self, job: int, is_fixed: np.ndarray) -> int:
        self.is_fixed[:] = is_fixed
        self.span[0], self.span[1] = self.spans[2 * job], self.spans[2 * job + 1]
        self.whole_numbers[self.count_at] = self.span[1] - self.span[0]
        for i in range(self.job_inputs[0]):
            self.memory[self.inputs_at[i]] = self.inputs[job * self.job_inputs[0] + i]
        return self.span[1] - self.span[0]

    def loss_at(self, theta: np.ndarray) -> float:
        self.theta[:] = theta
        self.memory[self.theta_at] = theta
        run_kernel(self.code, self.arguments, self.arena)
        total = self.memory[self.totals_at[0]]
        return total if np.isfinite(total) else np.inf

    def evaluate(self, theta: np.ndarray) -> float:
        total = self.loss_at(theta)
        derivatives = self.memory[self.gradient_at] + self.memory[self.hessian_at.diagonal()]
        return total if (np.isfinite(derivatives) | self.is_fixed).all() else np.inf

    def last_gradient(self) -> np.ndarray:
        return np.where(self.is_fixed, 0.0, self.memory[self.gradient_at])

    def update_model(self) -> None:
        model, is_fixed = self.model, self.is_fixed
        for i in range(4):
            self.totals[i] = self.memory[self.totals_at[i]]
        model.theta[:], model.total = self.theta, self.totals[0]
        model.count = self.span[1] - self.span[0]
        model.gradient[:] = self.last_gradient()
        model.hessian[:] = np.where(is_fixed | is_fixed[:, None], 0.0, self.memory[self.hessian_at])
        model.normalise()
        by_entry = np.where(is_fixed, 0.0, self.memory[self.by_entry_at])
        model.measure(self.totals, by_entry, self.is_exact)


class Program:
    """The sums of one objective, with the solvers that have been compiled for them and are idle."""

    def __init__(self, graph: RowGraph, own_penalty: Node | None, is_exact: bool) -> None:
        sums: Sums[Node] = exact_sums(graph) if is_exact else gauss_newton_sums(graph, False)
        if own_penalty is not None:
            sums = penalised(sums, own_penalty, graph.variables)
        self.variables, self.is_exact = graph.variables, is_exact
        self.outputs = tuple(node for node in sums if node is not ZERO)
        self.outline, self.size = outline(self.outputs), sum(x.size for x in graph.variables)
        self.traits = traits_of(graph, is_exact, own_penalty not in (None, ZERO))
        self.row_work = int(self.outline.work(self.size))
        self.idle: dict[tuple, list[CompiledSolver]] = {}
        self.jobs_given = 0

    def work(self, rows: int) -> int:
        """Return roughly the operations in one iteration."""
        return rows * self.row_work + self.size**3 + 1000

    def solver(self, rows: Columns, is_single: bool) -> CompiledSolver:
        """Return a solver that reads these columns. `release` it afterwards."""
        columns = {name: rows[name] for name in rows if name in self.outline.columns}
        idle = self.idle.setdefault((is_single, layouts_of(columns)), [])
        try:
            solver = idle.pop()
        except IndexError:
            return CompiledSolver(self, columns, is_single, idle)
        solver.kernel.bind(columns)
        return solver

    def solver_for(self, objective: Objective, is_single: bool) -> CompiledSolver:
        """Return a solver with the objective's rows and run-time inputs."""
        began = time.perf_counter()
        solver, penalty = self.solver(objective.rows.columns, is_single), objective.penalty
        objective.engine.compiling[0] += time.perf_counter() - began
        if solver.inputs:
            values = {L1: penalty.l1, L2: penalty.l2, PENALTY_OF_FIXED: penalty.constant}
            values |= objective.shared_inputs()
            for name, place in solver.inputs.items():
                place[...] = values[name]
        return solver


def program_for(objective: Objective, is_exact: bool) -> Program | None:
    """Return the objective's program, or None if it calls back to Python on sparse rows."""
    graph, penalty = objective.graph, objective.penalty
    own = penalty.own if penalty.given else None
    is_heavy = graph.is_heavy or penalty.own.is_heavy
    calls_python = is_heavy and outline((graph.unweighted, penalty.own)).calls_python
    if calls_python and any(map(is_sparse, objective.rows.columns.values())):
        return None
    return _program(graph, own, is_exact)


_program = lru_cache(12)(Program)  # Each keeps its machine code alive.


class CompiledSolver:
    """A batch with its machine code. One thread may use it at a time."""

    def __init__(
        self,
        program: Program,
        columns: Columns,
        is_single: bool,
        idle: list[CompiledSolver],
    ) -> None:
        size = program.size
        capacity = 1 if is_single else max(_MAX_BATCH_VALUES // size**2, 1)
        kind = StagedFold if program.outline.calls_python else NativeFold
        self.kernel, self.idle = kind(Fold(program.outputs), columns), idle
        self.evaluator = CompiledEvaluator(
            self.kernel, program.variables, program.is_exact, capacity
        )
        self.batch = Batch(self.evaluator, program.traits, size, capacity)
        self.program, self.routine = program, Routine(self.batch.run, size)
        self.run: Callable[..., int] = self.routine
        names = self.kernel.values.keys() - {node.detail for node in program.variables}
        if program.outline.calls_python:
            assert isinstance(self.kernel, StagedFold)
            self.kernel.bind(columns)
            self.run, names = self.kernel.guarded(self.run), names - self.kernel.plan.results
        self.inputs = {name: self.kernel.values[name] for name in names}

    def set_rows(self, count: int, spans: np.ndarray | None = None) -> None:
        """Give the first job `count` rows: those in some spans, or else the first."""
        self.evaluator.spans[1] = count
        if spans is not None:
            self.kernel.use_spans(spans)

    @property
    def rows_by_entry(self) -> np.ndarray:
        """`Sums.by_entry` of the last evaluation."""
        _, _, _, *counted = self.kernel.results
        return counted[0] if counted else ZERO.value

    def set_jobs(self, spans: np.ndarray, inputs: Mapping[str, np.ndarray]) -> None:
        """Give each job its (start, stop) of rows, and its own row of each of these inputs."""
        evaluator, count, program = self.evaluator, len(spans), self.program
        program.jobs_given += count
        if program.jobs_given > _JOBS_BEFORE_SPECIALISING and program.size <= _MAX_SPECIALISED:
            self.routine.specialise()
        evaluator.spans[: 2 * count] = spans.ravel()
        names = [name for name in inputs if name in self.inputs]
        places = [self.kernel.positions(self.inputs[name]).ravel() for name in names]
        evaluator.job_inputs[0] = width = sum(map(len, places))
        if names:
            evaluator.inputs_at[:width] = np.concatenate(places)
            values = np.hstack([inputs[name].reshape(count, -1) for name in names])
            evaluator.inputs[: values.size] = values.ravel()

    def release(self) -> None:
        """Let go of the rows, and wait for the next fit."""
        self.kernel.unbind()
        self.kernel.use_spans(self.evaluator.only_span)
        self.idle.append(self)
