"""Rewrites the sums over rows in a step of descent, so that the step takes few cycles.

A model of scalar parameters has a gradient of many scalar sums, each of a long product. The factors
that all rows share are taken out of the sums, and the sums are kept together in one vector.
"""

import operator
from collections.abc import Sequence
from functools import partial

from downslope.graph import build
from downslope.graph.nodes import ONE, ROW_COUNT, Coordinate, Node, ancestry, constant
from downslope.graph.rewrite import rebuild
from downslope.native.rewrites.products import Product, Products, products_in


def with_packed_sums(roots: Sequence[Node], updates: int) -> list[Node]:
    """Rewrite the scalar sums that the first `updates` roots need."""
    products = products_in(ancestry(roots[:updates]))
    terms = _terms(products)
    if len(terms) < 2:
        return list(roots)
    places = {total: (Coordinate(i),) for i, total in enumerate(terms)}
    pieces = [(terms[total].only(lambda x: x.per_row).node(), places[total]) for total in terms]
    sums = build.scatter(pieces, (len(terms),), over_rows=True)
    new = {x: _scaled(build.view(sums, places[x], ()), _shared_part(terms[x])) for x in terms}
    for node in ancestry(roots):
        if node in products and (scales := _scales_if_joined(node, terms, products)):
            new[node] = _scaled(sums, build.flattened(scales))
        elif node not in new:
            new[node] = rebuild(node, new)
    return [new[root] for root in roots]


def _scales_if_joined(node: Node, terms: Products, products: Products) -> list[Node]:
    """Return the factor of each sum, if the node only joins multiples of them all, in order."""
    if node.kind != "scatter" or node.shape != (len(terms),) or not node.detail.tiles:
        return []
    scales = []
    for piece, (total, term) in zip(node.inputs, terms.items(), strict=False):
        if piece.kind != "view" or piece.size != 1:
            return []
        whole = products[piece.inputs[0]]
        rest = whole.only(partial(operator.is_not, total))
        is_late = any(x.over_rows for x in ancestry(rest.factors))
        if is_late or len(rest.factors) != len(whole.factors) - 1:
            return []
        scales.append(_shared_part(term.times(rest)))
    return scales


def for_one_row(roots: Sequence[Node], updates: int) -> list[Node]:
    """Drop the sums over rows, so that a step's whole work can fuse and stay in registers."""
    order = ancestry(roots)
    depths: dict[Node, int] = {}
    for node in order:
        depths[node] = 1 + max((depths[x] for x in node.inputs), default=0)
    terms = _terms(products_in(ancestry(roots[:updates])))
    new = {total: _deepest_last(term, depths) for total, term in terms.items()}
    new[ROW_COUNT] = constant(1, "index")
    for node in order:
        rebuilt = rebuild(node, new)
        if rebuilt.over_rows and rebuilt.kind == "reduce":
            rebuilt = build.reduce(rebuilt.inputs[0], "sum", rebuilt.detail.axes)
        elif rebuilt.over_rows:
            rebuilt = build.scatter(build.parts(rebuilt), rebuilt.shape)
        new.setdefault(node, rebuilt)
    return [new[root] for root in roots]


def _terms(products: Products) -> Products:
    """Return each sum of a scalar over rows, with that scalar as a product."""
    totals = (x for x in products if x.over_rows and x.kind == "reduce" and not x.inputs[0].shape)
    return {total: products[total.inputs[0]] for total in totals}


def _shared_part(term: Product) -> Node:
    """Return the product of the factors that all rows share, with the constants folded first."""
    factors, absorbing = term.only(lambda x: not x.per_row)
    return Product(tuple(sorted(factors, key=lambda x: x.kind != "constant")), absorbing).node()


def _scaled(sums: Node, scale: Node) -> Node:
    is_constant = all(x.kind != "input" for x in ancestry([scale]))
    return Product((sums, scale), frozenset(() if is_constant else (sums, scale))).node()


def _deepest_last(term: Product, depths: dict[Node, int]) -> Node:
    """Multiply by the factor that is ready last, such as the residual, after all the others."""
    by_row = term.only(lambda x: x.per_row)
    last, scale = max(by_row.factors, key=depths.__getitem__), _shared_part(term)
    others = [scale] * (scale is not ONE) + list(by_row.factors)
    others.remove(last)
    absorbing = term.absorbing | ({scale} if term.absorbing - by_row.absorbing else set())
    return Product((*others, last), absorbing).node()
