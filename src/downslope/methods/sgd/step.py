"""One step of a hand-set method as a graph: gradient, penalty, rule, bounds, average, records."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import ROW_COUNT, STEP, ZERO, Node, ancestry, dependents, variable
from downslope.graph.opaque import Opaque
from downslope.graph.programs import Loop
from downslope.graph.rewrite import substitute
from downslope.graph.tracer import Traced, lift
from downslope.methods.sgd.schedules import LearningRate
from downslope.methods.sgd.stops import Box, StopRule
from downslope.methods.sgd.traced_schedules import schedule_node
from downslope.problem.objective import Objective, loss_sums

RATE, AVERAGE_FROM = variable("learning rate"), variable("average from")
_MAX_SMALL = 16  # So many parameters share a vector register or two, and have gradients logged.


class Rule(Protocol):
    learning_rate: LearningRate
    average: bool | int
    lazy: bool
    stop: list[StopRule]

    def init(self, params: np.ndarray) -> tuple[Any, ...]: ...
    def update(self, params: Any, gradient: Any, state: Any, rate: Any, step: Any) -> Any: ...
    def result(self, params: np.ndarray, state: Any) -> np.ndarray: ...


@dataclass
class ParameterBlock:
    """Entries of theta that the rule sees as one array."""

    entries: np.ndarray | slice
    params: Node
    members: list[int]  # Positions among the moving parameters.
    state: tuple[Node, ...] = ()
    mean: Node | None = None

    def of(self, flat: np.ndarray) -> np.ndarray:
        return flat[self.entries].reshape(self.params.shape)

    def setting(self, flat: np.ndarray) -> Any:
        """Return the block's part, as one number if all agree, to spare the loop an array."""
        values = flat[self.entries]
        return values[0] if values.strides == (0,) or (values == values[0]).all() else self.of(flat)


class StepGraph:
    """The loop that takes a rule's steps. It holds no rows, and without `records` logs nothing."""

    def __init__(self, rule: Rule, objective: Objective, records: bool = True) -> None:
        self.rule, self.layout = rule, objective.parameters
        self.has_own_penalty = bool(objective.penalty.own_slopes)
        self.is_entrywise = self._looks_at_entries_alone()
        self.blocks = self._blocks()
        self.updates: dict[Node, Node] = {}
        self.numbers = self._numbers(objective)
        self.sparse: list[tuple[Node, tuple[Node, ...]]] = []
        schedule = rule.learning_rate
        self.step = Traced(build.convert(STEP, "float"))
        self.rate = Traced(RATE)
        if callable(schedule):
            self.rate = self.rate * Traced(schedule_node(schedule))

        penalty = objective.penalty
        own = [penalty.own, *(penalty.own_slopes or [ZERO] * len(self.layout.moving))]
        roots = substitute([*loss_sums(objective.graph, True), *own], self._views())
        (total, *sums), (own_value, *own_gradient) = roots[: len(own)], roots[len(own) :]
        self.per_row = 1 / Traced(ROW_COUNT)
        loss = Traced(total) * self.per_row + Traced(own_value) + penalty.constant
        gradients = []
        for block in self.blocks:
            params = Traced(block.params)
            l1, l2 = self._strength(block, "L1"), self._strength(block, "L2")
            summed = self._joined(block, sums)
            gradient = Traced(summed) * self.per_row
            if penalty.own_slopes:
                gradient = gradient + Traced(self._joined(block, own_gradient))
            if l1 is not None:
                loss = loss + (l1 * abs(params)).sum()
            if l2 is not None:
                loss = loss + (l2 / 2 * params**2).sum()
                gradient = gradient + l2 * params
            gradients.append(self._update(block, gradient, l1, summed))
        self.new_values = tuple(self.updates.values())
        self.loop = Loop(
            tuple(self.updates.items()),
            self._records(loss, gradients) if records else (),
            self._stop(),
            tuple(self.sparse),
            objective.engine.dtype,
        )

    def _numbers(self, objective: Objective) -> dict[str, Any]:
        """Return the run-time inputs, which let other rows or another alpha use the same code."""
        numbers, penalty = objective.shared_inputs(), objective.penalty
        for block in self.blocks if penalty.given else ():
            for kind, by_entry in (("L1", penalty.l1), ("L2", penalty.l2)):
                if np.any(strength := block.setting(by_entry)):
                    numbers[f"{block.params.detail}, {kind}"] = strength
        return numbers

    def _strength(self, block: ParameterBlock, kind: str) -> Traced | None:
        name = f"{block.params.detail}, {kind}"
        return Traced(variable(name, self.numbers[name].shape)) if name in self.numbers else None

    def adapted_to(self, objective: Objective) -> StepGraph | None:
        """Return a copy for an objective with the same row graph; None if its penalties differ."""
        adapted = copy.copy(self)
        adapted.layout, adapted.numbers = objective.parameters, self._numbers(objective)
        mine, theirs = ({x: np.shape(n) for x, n in y.numbers.items()} for y in (self, adapted))
        return adapted if mine == theirs else None

    def _blocks(self) -> list[ParameterBlock]:
        """Group the small parameters in one block; or all, if the rule looks across entries."""
        layout, limit = self.layout, _MAX_SMALL if self.is_entrywise else np.inf
        small = [
            i
            for i, each in enumerate(layout.moving)
            if each.size <= limit and len(layout.moving) > 1
        ]
        blocks = [
            ParameterBlock(layout.slices[each.name], layout.variables[i], [i])
            for i, each in enumerate(layout.moving)
            if i not in small
        ]
        if small:
            entries = np.concatenate([np.r_[layout.slices[layout.moving[i].name]] for i in small])
            blocks.append(
                ParameterBlock(entries, variable("small parameters", entries.shape), small)
            )
        blocks.sort(key=lambda block: block.members[0])
        for block in blocks:
            name, first = block.params.detail, self.rule.init(block.of(np.zeros(layout.size)))
            block.state = tuple(
                variable(f"{name}, state {i}", np.shape(x)) for i, x in enumerate(first)
            )
            if self.rule.average is not False:
                block.mean = variable(f"{name}, mean", block.params.shape)
        return blocks

    def _looks_at_entries_alone(self) -> bool:
        """Return whether the rule updates each entry from its own gradient and state."""
        shapes = [(3,), (3,), (), (), *map(np.shape, self.rule.init(np.zeros(3)))]
        outputs = self._apply_rule(
            *(variable(f"trial {i}", shape) for i, shape in enumerate(shapes))
        )
        is_elementwise = all(x.kind in ("input", "constant", "map") for x in ancestry(outputs))
        return is_elementwise and all(shape == (3,) for shape in shapes[4:])

    def _apply_rule(self, *inputs: Node) -> list[Node]:
        """Trace the rule from (params, gradient, rate, step, *state) to [params, *state]."""

        def call(params: Any, gradient: Any, rate: Any, step: Any, *state: Any) -> list[Any]:
            moved, new_state = self.rule.update(params, gradient, state, rate, step)
            return [moved, *new_state]

        shapes = [inputs[0].shape, *(each.shape for each in inputs[4:])]
        try:
            results = [lift(each).node for each in call(*map(Traced, inputs))]
            return [build.broadcast(x, shape) for x, shape in zip(results, shapes, strict=True)]
        except NotImplementedError:
            raise
        except Exception:  # Its real errors come out when it is called with arrays.
            calls = (lambda *args, i=i: call(*map(np.array, args))[i] for i in range(len(shapes)))
            return [
                build.opaque(Opaque(each, [False] * len(inputs)), inputs, shape)
                for each, shape in zip(calls, shapes, strict=True)
            ]

    def _views(self) -> dict[Node, Node]:
        views = {}
        for block in self.blocks:
            start, flat = 0, Traced(block.params)
            for node in (self.layout.variables[member] for member in block.members):
                if node is not block.params:
                    views[node] = build.reshape(flat[start : start + node.size].node, node.shape)
                start += node.size
        return views

    @staticmethod
    def _joined(block: ParameterBlock, nodes: Sequence[Node]) -> Node:
        own = [nodes[member] for member in block.members]
        return (
            own[0] if own[0].shape == block.params.shape and len(own) == 1 else build.flattened(own)
        )

    def _update(self, block: ParameterBlock, gradient: Any, l1: Any, summed: Node) -> Traced:
        """Note the block's new values, and return the gradient that the rule was given."""
        params, layout = Traced(block.params), self.layout
        low, high = block.setting(layout.low), block.setting(layout.high)
        if l1 is not None:  # Zero holds an entry until its gradient outweighs the penalty.
            at_zero = gradient - np.clip(gradient, -l1, l1)
            gradient = np.where(params == 0, at_zero, gradient + l1 * np.sign(params))
        if np.any(low == high):
            gradient = np.where(low == high, 0, gradient)
        inputs = (block.params, gradient.node, self.rate.node, self.step.node, *block.state)
        results: list[Any] = [Traced(node) for node in self._apply_rule(*inputs)]
        moved, *state = results
        if l1 is not None:  # A step that would cross zero ends there.
            side = np.where(params == 0, -gradient, params)
            moved = np.where((moved * side <= 0) & (l1 > 0), 0, moved)
        if np.any(np.isfinite(low)) or np.any(np.isfinite(high)):
            moved = np.clip(moved, low, high)
        new = dict(zip((block.params, *block.state), (moved, *state), strict=True))
        lazy = self.rule.lazy and self._is_scattered(summed)
        if lazy:
            new = {
                old: np.where(Traced(summed) != 0, value, Traced(old)) for old, value in new.items()
            }
        self.updates |= {old: value.node for old, value in new.items()}
        if block.mean is not None:
            count = np.maximum(self.step + 1 - Traced(AVERAGE_FROM), 1)
            mean = Traced(block.mean)
            self.updates[block.mean] = (mean + (new[block.params] - mean) * (1 / count)).node
        elif self._is_scattered(summed) and not self.has_own_penalty:
            plain = gradient.node is (Traced(summed) * self.per_row).node
            if lazy or (plain and self._rests_without_gradient()):
                self.sparse.append((summed, tuple(new)))
        return gradient

    def _is_scattered(self, summed: Node) -> bool:
        """Return whether rows pick a few entries, by the data alone."""
        if summed.kind != "scatter" or not summed.over_rows or not self.is_entrywise:
            return False
        indices = [build.index_nodes(mapping) for mapping in summed.detail.mappings]
        order = ancestry(index for each in indices for index in each)
        simple = all(node.kind in ("input", "constant", "map", "view") for node in order)
        return (
            all(indices)
            and simple
            and not dependents(order, [x.params for x in self.blocks]) & set(order)
        )

    def _rests_without_gradient(self) -> bool:
        """Return whether a zero gradient changes nothing, so that sparse updates are exact."""
        params = np.linspace(0.3, 1.7, 3)
        state = tuple(params + i for i in range(len(self.rule.init(params))))
        moved, new_state = self.rule.update(params.copy(), np.zeros(3), state, 0.1, 5.0)
        return np.array_equal([moved, *new_state], [params, *state])

    def _records(self, loss: Traced, gradients: list[Traced]) -> tuple[Node, ...]:
        """Return what is logged: loss, squared norms of gradient and step, theta and gradient."""
        moved = [Traced(self.updates[block.params]) for block in self.blocks]
        gradient_norm = sum((gradient**2).sum() for gradient in gradients)
        step_norm = sum(
            ((new - Traced(x.params)) ** 2).sum() for new, x in zip(moved, self.blocks, strict=True)
        )
        shown = gradients if self.layout.size <= _MAX_SMALL else []
        return tuple(lift(each).node for each in (loss, gradient_norm, step_norm, *moved, *shown))

    def _stop(self) -> Node | None:
        inside_any = None
        for box in (rule for rule in self.rule.stop if isinstance(rule, Box)):
            low, high = box.edges(self.layout)
            outside = 0
            for block in self.blocks:
                point = Traced(block.mean or block.params)
                outside += (~((point >= block.setting(low)) & (point <= block.setting(high)))).sum()
            inside = lift(outside) == 0
            inside_any = inside if inside_any is None else inside_any | inside
        return None if inside_any is None else inside_any.node

    def first_values(self, theta: np.ndarray) -> dict[str, Any]:
        """Return the loop's variables at the start of a run from `theta`."""
        values: dict[str, Any] = {}
        for block in self.blocks:
            first = (block.of(theta), *self.rule.init(block.of(theta)), block.of(theta))
            nodes = (block.params, *block.state, block.mean)
            values |= {
                node.detail: x for node, x in zip(nodes, first, strict=True) if node is not None
            }
        return values

    def settings(self, rule: Rule, average_from: int) -> dict[str, Any]:
        rate = 1.0 if callable(rule.learning_rate) else rule.learning_rate
        return self.numbers | {RATE.detail: rate, AVERAGE_FROM.detail: average_from}

    def theta(self, values: dict[str, np.ndarray]) -> np.ndarray:
        """Return the point to report, given the loop's variables."""
        theta = np.empty(self.layout.size)
        for block in self.blocks:
            params = values[(block.mean or block.params).detail]
            state = tuple(values[x.detail] for x in block.state)
            theta[block.entries] = self.rule.result(params, state).ravel()
        return theta

    def in_order(self, recorded: np.ndarray) -> np.ndarray:
        """Put columns that are in the blocks' order in the order of theta."""
        members = [member for block in self.blocks for member in block.members]
        if members == sorted(members):
            return recorded
        ordered, start = np.empty_like(recorded), 0
        for block in self.blocks:
            ordered[:, block.entries] = recorded[:, start : start + block.params.size]
            start += block.params.size
        return ordered
