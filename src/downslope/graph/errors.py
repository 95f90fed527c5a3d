"""The reasons why a function cannot be traced."""

from downslope.graph.nodes import Node


class UntraceableError(TypeError):
    """The function did something that a graph cannot express."""


class MixesRowsError(UntraceableError):
    """One row's result depends on other rows."""

    def __init__(self, reason: str = "it combines different rows") -> None:
        super().__init__(reason)


class NumberIndexedError(IndexError):
    """A single number was indexed by a traced value, so it should have been an array."""

    def __init__(self, number: Node, index: Node) -> None:
        super().__init__("a single number cannot be indexed")
        self.number, self.index = number, index


class NeedsNumberError(UntraceableError):
    """An array was used where Python takes only one number, as in `if x > 0` or `math.exp(x)`."""
