"""Reads and builds the guarded products of the chain rule, in which zero wins over infinity."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from downslope.graph import build
from downslope.graph.nodes import ONE, ZERO, Node, ancestry, constant, dependents

_MINUS_ONE = constant(-1)
_MAX_FACTORS = 32  # Repeated squaring would otherwise double their number each time.


class Product(NamedTuple):
    """A product that is zero if any of its `absorbing` factors is, whatever the others are."""

    factors: tuple[Node, ...]
    absorbing: frozenset[Node] = frozenset()

    def only(self, is_kept: Callable[[Node], bool]) -> Product:
        return Product(
            tuple(filter(is_kept, self.factors)), frozenset(filter(is_kept, self.absorbing))
        )

    def times(self, other: Product) -> Product:
        return Product(self.factors + other.factors, self.absorbing | other.absorbing)

    def node(self) -> Node:
        value = reduce(partial(build.apply, "multiply"), self.factors, ONE)
        tested = [x for x in dict.fromkeys(self.factors) if x in self.absorbing]
        if not tested or len(set(self.factors)) == 1:
            return value
        tests = (build.convert(factor, "bool") for factor in tested)
        return build.apply("where", reduce(partial(build.apply, "logical_and"), tests), value, ZERO)


type Products = dict[Node, Product]


def is_map(node: Node, *names: str) -> bool:
    return node.kind == "map" and node.detail in names


def zero_tested(condition: Node) -> list[Node]:
    """Return a, b, ... if the condition is `(a != 0) & (b != 0) & ...`, and otherwise nothing."""
    if is_map(condition, "not_equal") and condition.inputs[1] is ZERO:
        return [condition.inputs[0]]
    sides = [zero_tested(x) for x in condition.inputs] if is_map(condition, "logical_and") else []
    return [node for side in sides for node in side] if all(sides) else []


def is_guard(node: Node) -> bool:
    """Return whether this is like `where(a != 0, a*b, 0)`, which is continuous in `a`."""
    if not is_map(node, "where") or node.inputs[2] is not ZERO:
        return False
    tested = set(zero_tested(node.inputs[0]))
    factors = ancestry([node.inputs[1]], lambda x: x not in tested and _passes_zero_on(x))
    return bool(tested) and tested.issubset(factors)


def _passes_zero_on(node: Node) -> bool:
    is_masked = is_map(node, "where") and node.inputs[2] is ZERO
    return is_masked or is_map(node, "multiply", "negative")


def products_in(order: Sequence[Node]) -> Products:
    """Split each scalar of an ancestry into its factors, in their order.

    A value stays whole if no row affects it, or if another kind of operation needs it for each
    row, as all the model's own values are needed.
    """
    links = {x for x in order if not x.shape and (is_map(x, "multiply", "negative") or is_guard(x))}
    tests = {x for x in order if zero_tested(x)}
    others = [x for x in order if x.per_row and x not in links and x not in tests]
    late = dependents(order, [x for x in order if x.over_rows])
    opened = {x for x in links if x.per_row or x in late}.difference(ancestry(others))
    products: Products = {}
    for node in order:
        product = _opened(node, products) if node in opened else None
        is_short = product and len(product.factors) <= _MAX_FACTORS
        products[node] = product if product and is_short else Product((node,))
    return products


def _opened(node: Node, products: Products) -> Product | None:
    if not is_map(node, "where"):
        left = Product((_MINUS_ONE,)) if is_map(node, "negative") else products[node.inputs[0]]
        return left.times(products[node.inputs[-1]])
    factors, absorbing = products[node.inputs[1]]
    tested = Counter(x for each in zero_tested(node.inputs[0]) for x in products[each].factors)
    if tested - Counter(factors):
        return None
    # A row's factor needs no guard against itself, nor against what is taken out of the sum.
    guarded = Counter(factors) - tested
    needed = (
        x
        for x in tested
        if x.kind != "constant" and any(y is not x and y.per_row >= x.per_row for y in guarded)
    )
    return Product(factors, absorbing.union(needed))
