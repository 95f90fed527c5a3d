"""Traces a Python function along each side of its `if` statements, and merges the results."""

import copy
import dis
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import numpy as np

from downslope.graph import build
from downslope.graph.errors import NeedsNumberError, NumberIndexedError, UntraceableError
from downslope.graph.nodes import Node, ancestry
from downslope.graph.rebinding import SCOPE, Scope, is_copied, rebound
from downslope.graph.rewrite import rebuild
from downslope.graph.stand_ins import RULES
from downslope.graph.tracer import Traced

MAX_PATHS = 64
_TOO_MANY_PATHS = f"its branches and loops make more than {MAX_PATHS} paths"
_OUT_OF_RANGE = (ArithmeticError, AssertionError, RuntimeError, ValueError)


MASK_OF: WeakKeyDictionary[Node, Node] = WeakKeyDictionary()
"""For each condition that says whether a mask holds for any row, that mask."""


@dataclass
class _BranchPath:
    """The outcome of each condition in one run. Those past the `planned` ones are true."""

    planned: list[bool]
    outcomes: dict[Node, bool] = field(default_factory=dict)
    refusal: UntraceableError | None = None

    def decide(self, condition: Node) -> bool:
        if condition not in self.outcomes:
            depth = len(self.outcomes)
            if depth >= MAX_PATHS:
                refuse_run(_TOO_MANY_PATHS)
            self.outcomes[condition] = depth >= len(self.planned) or self.planned[depth]
        return self.outcomes[condition]


_PATH: ContextVar[_BranchPath | None] = ContextVar("path", default=None)


def refuse_run(reason: str) -> NoReturn:
    """Raise `UntraceableError`, and raise it again after the run if the function catches it."""
    error, path = UntraceableError(reason), _PATH.get()
    if path is not None:
        path.refusal = error
    raise error


def _decide(condition: Node) -> bool:
    path = _PATH.get()
    if path is None:
        raise UntraceableError("it branches on a traced value; np.where can be traced")
    return path.decide(condition)


def _truth(value: Traced) -> bool:
    if value.row_axis is not None or value.node.size != 1:
        raise NeedsNumberError("it branches on an array; np.where can be traced")
    condition = build.convert(build.reshape(value.node, ()), "bool")
    return bool(condition.value) if condition.kind == "constant" else _decide(condition)


RULES["bool"] = _truth


def _is_deliberate(error: BaseException) -> bool:
    """Return whether a `raise` or `assert` in a copied function made this error."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return (
        last is not None
        and is_copied(last.tb_frame)
        and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    )


def _without(mask: Node, root: Node) -> Node:
    """Return what a graph computes for a row where `mask` is false."""
    new: dict[Node, Node] = {}
    for node in ancestry([root]):
        is_masked = node.kind == "map" and node.detail == "where" and node.inputs[0] is mask
        other = build.broadcast(new[node.inputs[2]], node.shape) if is_masked else None
        new[node] = other or rebuild(node, new)
    return new[root]


def _merged(condition: Node, chosen: Any, other: Any) -> Any:
    if isinstance(chosen, list | tuple) and isinstance(other, list | tuple):
        return [_merged(condition, a, b) for a, b in zip(chosen, other, strict=True)]
    if condition in MASK_OF and isinstance(chosen, Traced) and isinstance(other, Traced):
        # `if mask.any()` often only skips work that an empty mask would make void.
        some, none = (_without(MASK_OF[condition], each.node) for each in (chosen, other))
        if some is none and chosen.shape == other.shape:
            return chosen
    if isinstance(chosen, Traced) and isinstance(other, Traced) and chosen.full is other.full:
        return chosen
    return np.where(Traced(condition), chosen, other)


def follow_branches(run: Callable[[], Any]) -> Any:
    """Return the result of `run` as one `where` over all the paths through it.

    A path on which the function raises an arithmetic or value error of its own gives NaN.
    """
    runs = 0

    def explore(planned: list[bool]) -> Any:
        nonlocal runs
        runs += 1
        if runs > MAX_PATHS:
            refuse_run(_TOO_MANY_PATHS)
        path = _BranchPath(planned)
        with _PATH.set(path):
            try:
                result = run()
            except _OUT_OF_RANGE as error:
                if not path.outcomes or not _is_deliberate(error):
                    raise
                result = np.nan
        if path.refusal is not None:
            raise path.refusal
        conditions, outcomes = list(path.outcomes), list(path.outcomes.values())
        for depth in reversed(range(len(planned), len(conditions))):
            result = _merged(conditions[depth], result, explore([*outcomes[:depth], False]))
        return result

    return explore([])


def _unshared(value: object) -> Any:
    """Copy a traced argument, so that what one run writes into it does not reach the next."""
    return copy.copy(value) if isinstance(value, Traced) else value


def traced_call(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call a function with traced values: as it is if that works, and else as a rebound copy."""

    def call(callee: Callable[..., Any]) -> Any:
        return callee(*map(_unshared, args), **{k: _unshared(x) for k, x in keywords.items()})

    def call_copy() -> Any:
        with SCOPE.set(Scope()):
            return call(rebound(function))

    if SCOPE.get() is not None:  # A function that is being traced has passed this one on.
        return follow_branches(lambda: call(rebound(function)))
    try:
        return call(function)
    except NumberIndexedError:
        raise
    except Exception:
        return follow_branches(call_copy)
