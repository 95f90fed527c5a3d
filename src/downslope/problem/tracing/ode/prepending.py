"""Tracing of the usual way to start `odeint` before the first row: prepend a time, and drop it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope.graph.errors import MixesRowsError, UntraceableError
from downslope.graph.rebinding import replaces_instances
from downslope.graph.stand_ins import RULES, StandIn, holds_traced
from downslope.graph.tracer import Traced, lift


@dataclass(frozen=True, eq=False)
class Prepended(StandIn):
    """An array with one more row in front. Without `first`, that row can only be dropped."""

    first: Traced | None
    rest: Traced

    def __getitem__(self, key: Any) -> Traced | Prepended:
        rows, *others = key if isinstance(key, tuple) else (key,)
        if not isinstance(rows, slice) or rows not in (slice(None), slice(1, None)):
            raise MixesRowsError("it picks out particular rows")
        rest = self.rest[:, *others]
        return Prepended(None, rest) if rows.start is None else rest

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise MixesRowsError("it joins arrays with rows to arrays without")


def _prepended(first: Any, rest: Any) -> Prepended | None:
    if not (isinstance(rest, Traced) and rest.row_axis == 0 and rest.ndim == 1):
        return None
    if isinstance(first, StandIn) and not isinstance(first, Traced):
        return None
    first = lift(first)
    is_number = not first.node.per_row and first.row_axis is None and first.node.size == 1
    return Prepended(first.reshape(1), rest) if is_number else None


def _trace_prepending(function: Callable[..., Any], parts: Callable[..., tuple | None]) -> None:
    """`parts` gives the two arrays that a call joins, or None if it does something else."""
    usual = RULES.get(function)

    def rule(*args: Any, **keywords: Any) -> Any:
        pair = None if keywords else parts(*args)
        if pair and len(pair) == 2 and (joined := _prepended(*pair)) is not None:
            return joined
        if usual is None:
            raise MixesRowsError(f"{function.__name__} is not supported")
        return usual(*args, **keywords)

    RULES[function] = rule


def _inserted(array: Any, place: Any, value: Any, *_: Any) -> tuple | None:
    return (value, array) if type(place) is int and place == 0 else None


for _join in (np.concatenate, np.hstack):
    _trace_prepending(
        _join, lambda arrays, *_: tuple(arrays) if type(arrays) in (list, tuple) else None
    )
_trace_prepending(np.append, lambda first, rest, *_: (first, rest))
_trace_prepending(np.insert, _inserted)


class _Concatenator:
    """Stands for `np.r_`."""

    def __getitem__(self, key: object) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not holds_traced(parts):
            return np.r_[key]
        if any(isinstance(each, slice | str) for each in parts):
            raise UntraceableError("it gives np.r_ a range or a directive")
        return np.concatenate([x if np.ndim(x) else lift(x).reshape(1) for x in parts])


replaces_instances("numpy", "RClass")(lambda _: _Concatenator())
