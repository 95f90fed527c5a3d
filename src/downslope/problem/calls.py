"""Small functions of the user's (losses, penalties, schedules, rules) as nodes."""

import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import Node, Shape
from downslope.graph.opaque import Opaque
from downslope.graph.tracer import Traced, UntraceableError, lift

_LIBRARY = str(Path(__file__).parents[1])


def with_rows(node: Node) -> Traced:
    return Traced(node, 0 if node.per_row else None)


def trace_or_call(function: Callable[..., Any], inputs: Sequence[Node], shape: Shape = ()) -> Node:
    """The function's graph; if it cannot be traced, a node of `shape` that calls it."""
    try:
        return lift(function(*map(with_rows, inputs))).node
    except Exception:  # Its real errors come out when it is called with arrays.
        call = Opaque(lambda *args: np.asarray(function(*args), float), [x.per_row for x in inputs])
        return build.opaque(call, inputs, shape)


def users_line(error: BaseException) -> str | None:
    """The last line of the user's own code that ran before an error."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(_LIBRARY) and "site-packages" not in frame.filename:
            place = f"line {frame.lineno} of {Path(frame.filename).name}"
            return f"{place} ({frame.line})" if frame.line else place
    return None


def why_untraced(error: BaseException) -> str:
    reason = error if isinstance(error, UntraceableError) else "it needs ordinary arrays"
    line = users_line(error)
    return f"{reason}, at {line}" if line else str(reason)
