"""A model written as a formula, and the columns that it finds in a table."""

import copy
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

from downslope.data.inputs import as_formula_table, as_table
from downslope.data.rows import Rows
from downslope.data.tables import Table
from downslope.graph.nodes import Shape
from downslope.problem.models.definitions import (
    InputSource,
    Levels,
    arguments_of,
    column_named,
    is_definition,
)
from downslope.problem.models.levels import ByLevel, with_levels_looked_up
from downslope.problem.parameters.layout import Parameter
lazy from downslope.problem.formulas.columns import check_parameters, columns_in
lazy from downslope.problem.formulas.splines import Knots, knots_for
lazy from downslope.problem.formulas.syntax import LINEAR, Expression, Factor, Formula, Term, parse
lazy from downslope.problem.formulas.terms import LinearPredictor


class FormulaModel:
    by_level: ByLevel = MappingProxyType({})

    def __init__(
        self, text: str, table: Table, named: Collection[str], taken: Collection[str] = ()
    ) -> None:
        """`taken` are columns with another job, such as the weights."""
        self.description = text
        self.constants: dict[str, Any] = {}
        formula = parse(text)
        if formula.has_bare_pi and "pi" in table.names:
            raise ValueError("A column is named pi. Write `pi` for it, and np.pi for 3.14159.")
        self.sources: dict[str, InputSource] = {}
        self.target_columns = _columns_of(formula.target, table) if formula.target else {}
        taken = {*taken, *self.target_columns.values()}
        columns = columns_in(formula.expression, table.names, named, taken)
        self.names = [name for name in formula.expression.names if name not in columns]
        self._use(formula.expression, columns)
        self.terms: dict[str, Term] = {}
        for term in formula.terms or ():
            self._add_term(term, _columns_of(term, table))
        used = taken | {source.column for source in self.sources.values()}
        unused = [name for name in table.names if name not in used]
        for name in unused if formula.takes_the_rest else ():
            self._add_term(Term.of_column(name), {name: name})
        unused = [] if formula.takes_the_rest else unused
        check_parameters(formula, self.names, named, table, unused)
        self._check_has_parameters(formula)
        self.columns = list(table.names)
        # What a fit learns from its rows: by spline, and by the input of each ordered category.
        self.knots: dict[str, Knots] = {}
        self.orders: dict[str, tuple] = {}
        self.per_class: Shape = ()
        self._linear: LinearPredictor | None = None

    @property
    def formula(self) -> Formula:
        return parse(self.description)

    @property
    def factors(self) -> list[Factor]:
        """Those of all the terms of `linear`."""
        return [factor for term in self.terms.values() for factor in term.factors]

    def for_rows(
        self, rows: Rows, levels: Levels, orders: Mapping[str, tuple], weights: str
    ) -> FormulaModel:
        """Return a copy with the knots and the order of levels that these rows give.

        One that has been fitted keeps its own. `weights` is the key of that column, if any.
        """
        learnt = copy.copy(self)
        if self._linear is None:
            splines = {x.label: x for x in self.factors if x.kind == "spline"}
            learnt.knots = {x: knots_for(splines[x], rows, levels, weights) for x in splines}
            inputs = [x.input for x in self.factors if x.input in orders and x.input in levels]
            learnt.orders = {name: orders[name] for name in inputs}
        return learnt

    def _use(
        self, expression: Expression, columns: Mapping[str, str], holds: str = "numbers"
    ) -> None:
        _check_tables(expression, columns)
        for name, column in ((x, columns[x]) for x in expression.names if x in columns):
            as_text = name in expression.compared_with_text
            role = "labels" if as_text else "either" if name in expression.indices else holds
            if name not in self.sources or self.sources[name].holds == "either":
                self.sources[name] = InputSource(column, role)

    def _add_term(self, term: Term, columns: Mapping[str, str]) -> None:
        if term.text in self.terms:
            raise ValueError(f"linear(...) has the term {term.label!r} twice.")
        self.terms[term.text] = term
        for factor in term.factors:
            if factor.kind == "spline" and not factor.expression.names:
                raise ValueError(f"{factor.label} in the formula uses no column.")
            if factor.kind == "cat":
                self.sources[factor.input] = InputSource(columns[factor.label], "categories")
            else:
                self._use(factor.expression, columns, "either" if factor.input else "numbers")

    def _check_has_parameters(self, formula: Formula) -> None:
        if formula.terms is not None and "intercept" in (*self.names, *self.terms):
            raise ValueError("linear(...) has its own 'intercept'; give the other another name.")
        if formula.terms is None and not self.names:
            target = formula.target.text if formula.target else ""
            raise ValueError(
                "The formula has no parameters: all its names are columns. For a coefficient on "
                f"each, write '{target} ~ linear({', '.join(formula.expression.names)})'."
            )

    def parameters(self, levels: Levels, classes: int | None) -> list[Parameter]:
        own = [Parameter(name) for name in self.names]
        if self.formula.terms is None:
            return own
        self.per_class = (classes,) if classes else ()
        numbers = {name for names in self.by_level.values() for name in names}
        levels = {name: each for name, each in levels.items() if name not in numbers}
        terms = list(self.terms.values())
        self._linear = LinearPredictor(terms, levels, self.orders, self.knots, self.per_class)
        return [*self._linear.parameters, *own]

    def __call__(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Any:
        inputs, params = with_levels_looked_up(self.by_level, inputs, params)
        values = {**params, **inputs}
        if self.per_class:  # Scores have an axis of classes, for which columns must make room.
            expression = self.formula.expression
            values |= {x: inputs[x][:, None] for x in expression.names if x in inputs}
        if self._linear is not None:
            values[LINEAR.text] = self._linear(inputs, params)
        return self.formula.expression(values)


def _columns_of(expression: Expression | Term, table: Table) -> dict[str, str]:
    """Return the column for each name, in any letter case. Each must have one."""
    if not expression.names:
        raise ValueError(f"{expression.text!r} in the formula uses no column.")
    columns = {name: column_named(name, table, "The formula") for name in expression.names}
    if isinstance(expression, Expression):
        _check_tables(expression, columns)
    return columns


def _check_tables(expression: Expression, columns: Collection[str]) -> None:
    for name in expression.tables:
        if name in columns or name not in expression.names:
            raise ValueError(f"Only a parameter can stand before [brackets], and {name} is none.")


def table_for(model: object, data: object, wanted: Collection[str]) -> Table | None:
    """Return the table in which a model finds its columns, or None for a plain array."""
    is_formula = isinstance(model, str | FormulaModel)
    return (as_formula_table if is_formula else as_table)(data, wanted)


def names_in(model: Any) -> list[str]:
    """Return every name that a model mentions, columns and parameters alike."""
    if is_definition(model) and not isinstance(model, FormulaModel):
        return [source.column for source in model.sources.values()]
    if not isinstance(model, str | FormulaModel):
        return [each.name for each in arguments_of(model)]
    formula = parse(model) if isinstance(model, str) else model.formula
    parts = filter(None, [formula.target, formula.expression, *(formula.terms or ())])
    return [name for part in parts for name in part.names]
