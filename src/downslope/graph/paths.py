"""Traces a Python function along each side of its `if` statements, and merges the results."""

import copy
import dis
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import Node
from downslope.graph.rebinding import SCOPE, Scope, rebound
from downslope.graph.tracer import RULES, NumberIndexedError, Traced, UntraceableError, lift

MAX_PATHS = 64
_OUT_OF_RANGE = (ArithmeticError, AssertionError, RuntimeError, ValueError)


@dataclass
class _Path:
    """The outcome of each condition in one run. Those past the `planned` ones are true."""

    planned: list[bool]
    outcomes: dict[Node, bool] = field(default_factory=dict)

    def decide(self, condition: Node) -> bool:
        if condition not in self.outcomes:
            depth = len(self.outcomes)
            if depth >= MAX_PATHS:
                raise _too_many_paths()
            self.outcomes[condition] = depth >= len(self.planned) or self.planned[depth]
        return self.outcomes[condition]


_PATH: ContextVar[_Path | None] = ContextVar("path", default=None)


def _too_many_paths() -> UntraceableError:
    return UntraceableError(f"its branches and loops make more than {MAX_PATHS} paths")


def _truth(value: Traced) -> bool:
    path = _PATH.get()
    if path is None or value.row_axis is not None or value.node.size != 1:
        raise UntraceableError("it branches on a traced value; np.where can be traced")
    condition = build.convert(build.reshape(value.node, ()), "bool")
    return bool(condition.value) if condition.kind == "constant" else path.decide(condition)


RULES["bool"] = _truth


def _is_deliberate(error: BaseException) -> bool:
    """Whether a `raise` or `assert` in a copied function made this error."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return (
        last is not None
        and type(last.tb_frame.f_globals) is not dict
        and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    )


def _merged(condition: Node, chosen: Any, other: Any) -> Any:
    if isinstance(chosen, list | tuple) and isinstance(other, list | tuple):
        return [_merged(condition, a, b) for a, b in zip(chosen, other, strict=True)]
    return np.where(Traced(condition), lift(chosen), lift(other))


def follow_branches(run: Callable[[], Any]) -> Any:
    """Return the result of `run` as one `where` over all the paths through it.

    A path on which the function raises an arithmetic or value error of its own gives NaN.
    """
    runs = 0

    def explore(planned: list[bool]) -> Any:
        nonlocal runs
        runs += 1
        if runs > MAX_PATHS:
            raise _too_many_paths()
        path = _Path(planned)
        with _PATH.set(path):  # type: ignore[attr-defined]
            try:
                result = run()
            except _OUT_OF_RANGE as error:
                if not path.outcomes or not _is_deliberate(error):
                    raise
                result = np.nan
        conditions, outcomes = list(path.outcomes), list(path.outcomes.values())
        for depth in reversed(range(len(planned), len(conditions))):
            result = _merged(conditions[depth], result, explore([*outcomes[:depth], False]))
        return result

    return explore([])


def _unshared(value: Any) -> Any:
    """A copy of a traced argument, so that what one run writes into it does not reach the next."""
    return copy.copy(value) if isinstance(value, Traced) else value


def traced_call(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Call a function with traced values: as it is if that works, and else as a rebound copy."""

    def call(callee: Callable[..., Any]) -> Any:
        return callee(*map(_unshared, args), **{k: _unshared(x) for k, x in keywords.items()})

    def call_copy() -> Any:
        with SCOPE.set(Scope()):  # type: ignore[attr-defined]
            return call(rebound(function))

    if SCOPE.get() is not None:  # A function that is being traced has passed this one on.
        return follow_branches(lambda: call(rebound(function)))
    try:
        return call(function)
    except NumberIndexedError:
        raise
    except Exception:
        return follow_branches(call_copy)
