"""Small functions of the user's (losses, penalties, schedules, rules) as nodes."""

import annotationlib
import inspect
import math
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any
lazy import traceback

import numpy as np

from downslope.graph import build
from downslope.graph.errors import UntraceableError
from downslope.graph.interpret import evaluate
from downslope.graph.nodes import Node, column, variable
from downslope.graph.opaque import Opaque
from downslope.graph.paths import traced_call
from downslope.graph.rewrite import substitute
from downslope.graph.summaries import summaries_in
from downslope.graph.tracer import Traced, lift
from downslope.problem.agreement import same_but_for_rounding

LIBRARY = f"{Path(__file__).parents[1]}{os.sep}"  # The folder of our own code.
_TRIAL_ROWS = 7


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature, even if an annotation is imported only for type checking."""
    function = function.pyfunc if isinstance(function, np.vectorize) else function
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def names_taken(function: Callable[..., Any], known: Collection[str]) -> list[str]:
    """Return the arguments that a function needs, and those among the `known` that it takes."""
    arguments = signature_of(function).parameters.values()
    named = [x for x in arguments if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    names = [x.name for x in named if x.name in known or x.default is x.empty]
    takes_all = any(x.kind == x.VAR_KEYWORD for x in arguments)
    return list(dict.fromkeys([*names, *known])) if takes_all else names


class SmallFunction:
    """A function of some nodes that gives a number, or one for each row; and its graph, if any."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Node]) -> None:
        self.function, self.inputs = function, inputs
        self.arguments = [
            (column if node.per_row else variable)(f"argument {position}", node.shape)
            for position, node in enumerate(inputs)
        ]
        self.graph: Node | None
        try:
            stand_ins = (Traced(node, 0 if node.per_row else None) for node in self.arguments)
            self.graph = build.convert(lift(traced_call(function, *stand_ins)).node, "float")
        except Exception:  # Its real errors come out when it is called with arrays.
            self.graph = None
        if self.graph is not None and summaries_in((self.graph,)):
            self.graph = None  # Its arguments are not data, so these cannot be computed first.

    def __call__(self, *values: Any) -> np.ndarray:
        """Call it on copies, which it is free to write to."""
        with np.errstate(all="ignore"):
            return np.asarray(self.function(*(np.array(x, float)[()] for x in values)), float)

    def agrees(self, values: Sequence[np.ndarray]) -> bool:
        """Return whether it has a graph that gives what it returns for these values, rows first."""
        if self.graph is None:
            return False
        known = {
            node: np.moveaxis(value, 0, -1) if node.per_row else np.asarray(value)[..., None]
            for node, value in zip(self.arguments, values, strict=True)
        }
        (traced,) = evaluate([self.graph], known)
        try:
            traced, direct = np.broadcast_arrays(np.moveaxis(traced, -1, 0), self(*values))
        except Exception:
            return False
        return same_but_for_rounding(traced, direct)

    def trial_values(self) -> list[np.ndarray]:
        """Return arguments between 0 and 1, where most functions are defined."""
        values, used = [], 1
        for node in self.arguments:
            shape = (_TRIAL_ROWS, *node.shape) if node.per_row else node.shape
            counting = np.arange(used, used := used + math.prod(shape)).reshape(shape)
            values.append(0.5 + 0.45 * np.sin(counting**2.0))  # NumPy's generators load slowly.
        return values

    def traced_node(self) -> Node | None:
        if self.graph is None:
            return None
        return substitute([self.graph], dict(zip(self.arguments, self.inputs, strict=True)))[0]

    def calling_node(self) -> Node:
        return build.opaque(Opaque(self, [x.per_row for x in self.inputs]), self.inputs, ())

    def node(self, trials: Sequence[Sequence[np.ndarray]] = ()) -> Node:
        """Return its graph if that agrees with it on the `trials`, or else a calling node."""
        agrees = all(map(self.agrees, trials or [self.trial_values()]))
        return (self.traced_node() if agrees else None) or self.calling_node()


def trace_or_call(function: Callable[..., Any], inputs: Sequence[Node]) -> Node:
    return SmallFunction(function, inputs).node()


def users_line(error: BaseException) -> str | None:
    """Return the last line of the user's own code that ran before an error."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith(LIBRARY) and "site-packages" not in frame.filename:
            place = f"line {frame.lineno} of {Path(frame.filename).name}"
            return f"{place} ({frame.line})" if frame.line else place
    return None


def why_untraced(error: BaseException) -> str:
    reason = error if isinstance(error, UntraceableError) else "it needs ordinary arrays"
    line = users_line(error)
    return f"{reason}, at {line}" if line else str(reason)
