"""The terms of `linear(...)`: which coefficients they have, and the sum that those give.

A term is a product of numbers, splines and categories. A product with categories has a cell for
each combination of their levels, in treatment coding: a cell has a coefficient unless the terms of
lower order already decide its value.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from downslope.data.categories import composed
from downslope.graph.indexing import look_up
from downslope.graph.nodes import Shape
from downslope.graph.tracer import Traced, lift
from downslope.problem.formulas.splines import Knots, basis
from downslope.problem.formulas.syntax import Factor, Term
from downslope.problem.models.levels import Array, with_average_entries
from downslope.problem.models.text import TextArray, TracedText
from downslope.problem.names import unknown
from downslope.problem.parameters.layout import Parameter

MAX_CELLS = 1_000_000  # In a product of categories.

type Arrays = Mapping[str, Array]


class _Category(NamedTuple):
    input: str
    label: str
    levels: tuple  # Sorted, as the input's codes count them.
    order: list[int]  # The codes in the order of the coefficients, the reference first.


class _NumericProduct(NamedTuple):
    """A product of numeric factors, which has several columns if some are splines."""

    factors: list[Factor]
    knots: Mapping[str, Knots]

    def labels(self) -> list[tuple[str, ...]]:
        """Return, for each column, the label of each factor."""
        by_factor = (
            [f"{x.label}[{k + 1}]" for k in range(x.size)] if x.kind == "spline" else [x.label]
            for x in self.factors
        )
        return list(itertools.product(*by_factor))

    def columns(self, inputs: Arrays) -> list[Array]:
        by_factor = [self._columns_of(factor, inputs) for factor in self.factors]
        return [functools.reduce(operator.mul, each) for each in itertools.product(*by_factor)]

    def _columns_of(self, factor: Factor, inputs: Arrays) -> list[Array]:
        value = factor.expression(inputs)
        if factor.kind != "spline":
            return [value]
        matrix = basis(value, self.knots[factor.label])
        return [matrix[:, k] for k in range(factor.size)]


@dataclass
class _Slopes:
    """Neighbouring numeric terms, which share one array of coefficients and so one product."""

    parameter: Parameter
    terms: list[_NumericProduct]

    def __call__(self, inputs: Arrays, coefficients: Array) -> Array:
        return np.stack([x for term in self.terms for x in term.columns(inputs)], 1) @ coefficients


@dataclass
class _Cells:
    """The coefficients of a product with categories, for one column of its numeric factors."""

    parameter: Parameter
    categories: list[_Category]
    positions: np.ndarray  # By the cell's codes: its coefficient counted from 1, or 0 for none.
    numbers: _NumericProduct
    column: int

    def __call__(self, inputs: Arrays, coefficients: Array) -> Array:
        per_class = self.parameter.shape[1:]
        effects = self._effects(inputs, np.concatenate([np.zeros((1, *per_class)), coefficients]))
        if not self.numbers.factors:
            return effects
        value = self.numbers.columns(inputs)[self.column]
        return effects * (value[:, None] if per_class and np.ndim(value) else value)

    def _effects(self, inputs: Arrays, values: Array) -> Array:
        columns = [cast("TracedText | TextArray", inputs[x.input]) for x in self.categories]
        counts, positions = tuple(len(each.levels) for each in columns), self.positions
        if counts != positions.shape:  # The rows hold levels that the fit has not seen.
            table = values[positions]
            for axis, count in enumerate(counts):
                table = with_average_entries(table, count, axis)
            values = table.reshape(-1, *self.parameter.shape[1:])
            positions = np.arange(math.prod(counts))
        elif positions.all():  # The codes themselves then index it, which shows the blocks.
            values, positions = values[1:], positions - 1
        cell = columns[0].codes
        for each in columns[1:]:
            cell = cell * len(each.levels) + each.codes
        if not np.array_equal(positions.ravel(), np.arange(positions.size)):
            cell = _entries(positions.ravel(), cell)
        return _entries(values, cell)


def _entries(table: Array, at: Array) -> Array:
    if not isinstance(at, Traced):
        return table[at]
    if table.ndim == 1 and at.node.kind != "input":  # Saves a pass that would check its range.
        return look_up(lift(table), at)
    return lift(table)[at]


class LinearPredictor:
    """The value of `linear(...)` for given levels, knots and number of classes."""

    def __init__(
        self,
        terms: Sequence[Term],
        levels: Mapping[str, tuple],
        orders: Mapping[str, tuple],
        knots: Mapping[str, Knots],
        per_class: Shape,
    ) -> None:
        """`orders` has the levels of each ordered category, in that order."""
        self._per_class, self._knots = per_class, knots
        self._categories = _categories(terms, levels, orders)
        free_cells = self._free_cells(terms)
        self._parts: list[_Slopes | _Cells] = []
        for is_numeric, run in itertools.groupby(terms, lambda term: term.text not in free_cells):
            if is_numeric:
                self._parts.append(self._slopes(list(run)))
            else:
                self._parts += [x for term in run for x in self._cells(term, free_cells[term.text])]

    @property
    def parameters(self) -> list[Parameter]:
        intercept = Parameter("intercept", self._per_class, role="intercept")
        return [intercept, *(part.parameter for part in self._parts)]

    def __call__(self, inputs: Arrays, params: Arrays) -> Array:
        total = params["intercept"]
        for part in self._parts:
            total = total + part(inputs, params[part.parameter.name])
        return total

    def _split(self, term: Term) -> tuple[list[_Category], _NumericProduct]:
        categories = [
            self._categories[x.input] for x in term.factors if x.input in self._categories
        ]
        numbers = [x for x in term.factors if x.input not in self._categories]
        return categories, _NumericProduct(numbers, self._knots)

    def _coefficients(self, name: str, labels: Sequence[str]) -> Parameter:
        return Parameter(name, (len(labels), *self._per_class), tuple(labels), "coefficient")

    def _slopes(self, terms: list[Term]) -> _Slopes:
        products = [self._split(term)[1] for term in terms]
        labels: list[str] = []
        for term, product in zip(terms, products, strict=True):
            has_spline = any(x.kind == "spline" for x in term.factors)
            labels += map("*".join, product.labels()) if has_spline else [term.label]
        return _Slopes(self._coefficients(f"terms from {labels[0]}", labels), products)

    def _free_cells(self, terms: Sequence[Term]) -> dict[str, np.ndarray]:
        """Return, for each term with categories, which of its cells get a coefficient.

        An earlier term with the same numeric factors decides those cells in which every category
        that it lacks is at its reference.
        """
        earlier: dict[tuple[str, ...], list[set[str]]] = {(): [set()]}  # The intercept.
        found = {}
        for term in sorted(terms, key=lambda term: len(self._split(term)[0])):
            categories, numbers = self._split(term)
            labels = [each.label for each in categories]
            if categories:
                free = found[term.text] = np.ones(_checked_shape(term, categories), bool)
                for known in earlier.get(tuple(sorted(x.label for x in numbers.factors)), ()):
                    free[*(slice(None) if label in known else 0 for label in labels)] = False
            # A spline includes the straight line in its argument.
            spanned = ({x.label, x.expression.text} for x in numbers.factors)
            for factors in itertools.product(*spanned):
                earlier.setdefault(tuple(sorted(factors)), []).append(set(labels))
        return found

    def _cells(self, term: Term, is_free: np.ndarray) -> Iterator[_Cells]:
        """Yield the coefficients of a term with categories.

        `is_free` has each category's levels in the order of its coefficients.
        """
        categories, numbers = self._split(term)
        codes = [np.take(x.order, at) for x, at in zip(categories, is_free.nonzero(), strict=True)]
        positions = np.zeros(is_free.shape, np.intp)
        positions[*codes] = np.arange(1, is_free.sum() + 1)
        of_cells = [
            [f"{each.label}[{each.levels[code]}]" for code in own.tolist()]
            for each, own in zip(categories, codes, strict=True)
        ]
        for column, of_numbers in enumerate(numbers.labels() if is_free.any() else ()):
            by_kind = {True: iter(of_cells), False: map(itertools.repeat, of_numbers)}
            by_factor = [next(by_kind[x.input in self._categories]) for x in term.factors]
            labels = list(map("*".join, zip(*by_factor, strict=False)))
            owner = term.factors[0].input if len(term.factors) == 1 else f"{term.text}, {column}"
            parameter = self._coefficients(f"levels of {owner}", labels)
            yield _Cells(parameter, categories, positions, numbers, column)


def _checked_shape(term: Term, categories: Sequence[_Category]) -> Shape:
    shape = tuple(len(each.levels) for each in categories)
    if len({each.label for each in categories}) < len(categories):
        raise ValueError(f"The term {term.text} multiplies a category by itself.")
    if len(shape) > 1 and math.prod(shape) > MAX_CELLS:
        raise ValueError(
            f"The term {term.text} has {math.prod(shape):,} combinations of levels, and the limit "
            f"is {MAX_CELLS:,}. Make one column of the combinations that occur."
        )
    return shape


def _categories(
    terms: Sequence[Term], levels: Mapping[str, tuple], orders: Mapping[str, tuple]
) -> dict[str, _Category]:
    """Return the categories by their inputs. A column has one reference level in all its terms."""
    factors = [x for term in terms for x in term.factors if x.input in levels]
    references: dict[str, str] = {}
    for factor in (x for x in factors if x.reference is not None):
        assert factor.reference is not None
        if (other := references.setdefault(factor.label, factor.reference)) != factor.reference:
            raise ValueError(
                f"The formula gives {factor.label} two reference levels, {other!r} and "
                f"{factor.reference!r}."
            )
    found = {}
    for factor in factors:
        own = levels[factor.input]
        ranks = {level: rank for rank, level in enumerate(orders.get(factor.input, ()))}
        order = np.argsort([ranks.get(x, len(ranks)) for x in own], kind="stable").tolist()
        if factor.label in references:
            first = _code_of(references[factor.label], own, factor.label)
            order = [first, *(code for code in order if code != first)]
        found[factor.input] = _Category(factor.input, factor.label, own, order)
    return found


def _code_of(reference: str, levels: tuple, label: str) -> int:
    spellings = [composed(str(level)) for level in levels]
    for spelling in (composed(reference), f"{reference}.0", reference.removesuffix(".0")):
        if spelling in spellings:
            return spellings.index(spelling)
    raise unknown(reference, "cat()", f"a level of {label}", spellings)
