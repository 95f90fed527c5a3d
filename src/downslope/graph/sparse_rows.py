"""The stand-in for a sparse matrix."""

from downslope.graph import build
from downslope.graph.nodes import ENTRIES, column
from downslope.graph.stand_ins import ROWS, Placeholder
from downslope.graph.tracer import Traced, lift


class SparseRows(Placeholder):
    """A traced sparse matrix. It can only be multiplied by a dense array on its right."""

    ndim = 2

    def __init__(self, name: str, width: int) -> None:
        self.values = column(name, (ENTRIES,))
        self.positions = column(name, (ENTRIES,), "index")
        self.shape = (ROWS, width)

    def __matmul__(self, dense: object) -> Traced:
        table = lift(dense)
        if table.row_axis is not None or table.shape[:1] != self.shape[1:] or table.ndim > 2:
            raise ValueError(f"cannot multiply shapes {self.shape} and {table.shape}")
        rest = table.node.shape[1:]
        spread = (ENTRIES,) + (1,) * len(rest)
        mapping = (
            build.along(build.reshape(self.positions, spread)),
            *[build.along(1)] * len(rest),
        )
        taken = build.view(table.node, mapping, (ENTRIES, *rest))
        products = build.apply("multiply", build.reshape(self.values, spread), taken)
        return Traced(build.reduce(products, "sum", [0]), 0)

    dot = __matmul__
