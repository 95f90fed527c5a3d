"""What a fit keeps of a user's function, whose globals and closure may change afterwards."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import NoneType
from typing import Any, Literal

import numpy as np

from downslope.data.rows import Rows
from downslope.graph.nodes import Node, ancestry

type InputKind = Literal["float", "bool", "index", "large", "sparse"]
"""How an input is traced. "large" is for whole numbers that a float might round."""


@dataclass(frozen=True)
class Trace:
    """A function's graph, and the kinds of input for which it was traced."""

    node: Node
    kinds: Mapping[str, InputKind]
    sample: Rows | None = None  # To check it on again at a solution. Never pickled.
    fingerprint: Hashable | None = None  # The function's, when it was traced. Never pickled.
    fitted: Node | None = None  # With inputs for the constants that vary. Never pickled.

    def __reduce__(self) -> tuple[Callable[..., Trace], tuple[Any, ...]]:
        # Inputs first, so that a deep graph does not make pickle recurse deeply.
        return _trace_ending, (ancestry([self.node]), self.kinds)


def _trace_ending(nodes: list[Node], kinds: Mapping[str, InputKind]) -> Trace:
    return Trace(nodes[-1], kinds)


@dataclass(frozen=True)
class RecordedCall:
    """One call of a function that has no graph, to be repeated before it is trusted again."""

    columns: Mapping[str, Any]
    theta: np.ndarray
    output: np.ndarray

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return NoneType, ()  # A pickled fit holds no rows.
