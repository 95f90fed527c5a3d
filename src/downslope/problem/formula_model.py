"""A model written as a formula, and the columns that it finds in a table."""

import itertools
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from downslope.data.inputs import as_formula_table, as_table
from downslope.data.tables import Table
from downslope.graph.nodes import Shape
from downslope.problem.definitions import Levels, Source, arguments_of, column_named, is_definition
from downslope.problem.formula_names import check_parameters, columns_in
from downslope.problem.levels import ByLevel, with_levels_looked_up
from downslope.problem.parameters import Parameter
from downslope.problem.syntax import LINEAR, Expression, Formula, Instruction, Name, parse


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
        self.sources: dict[str, Source] = {}
        self.target_columns = _columns_of(formula.target, table) if formula.target else {}
        taken = {*taken, *self.target_columns.values()}
        columns = columns_in(formula.expression, table.names, named, taken)
        self.names = [name for name in formula.expression.names if name not in columns]
        self._use(formula.expression, columns)
        self.terms: list[tuple[str, Expression]] = []
        for term in formula.terms or ():
            self._add_term(term, _columns_of(term, table))
        used = taken | {source.column for source in self.sources.values()}
        unused = [name for name in table.names if name not in used]
        for name in unused if formula.takes_the_rest else ():
            self._add_term(Expression(name, [Instruction(None, operand=Name(name))]), {name: name})
        unused = [] if formula.takes_the_rest else unused
        check_parameters(formula, self.names, named, table, unused)
        self._check_has_parameters(formula)
        self.columns = list(table.names)
        self.runs: list[tuple[Parameter, list[Expression]]] = []
        self.per_class: Shape = ()

    @property
    def formula(self) -> Formula:
        return parse(self.description)

    def _use(
        self, expression: Expression, columns: Mapping[str, str], holds: str = "numbers"
    ) -> None:
        _check_tables(expression, columns)
        for name, column in columns.items():
            as_text = name in expression.compared_with_text
            role = "labels" if as_text else "either" if name in expression.indices else holds
            if name not in self.sources or self.sources[name].holds == "either":
                self.sources[name] = Source(column, role)

    def _add_term(self, term: Expression, columns: Mapping[str, str]) -> None:
        label = term.bare_name or term.text  # As the formula spells it, whatever the file does.
        if term.is_category:  # An input of its own: the formula may use the numbers too.
            term = Expression(label, [Instruction(None, operand=Name(f"cat({label})"))])
            self.sources[f"cat({label})"] = Source(columns[label], "categories")
        else:
            self._use(term, columns, "either" if term.bare_name else "numbers")
        if any(label == seen and term.names == other.names for seen, other in self.terms):
            raise ValueError(f"linear(...) has the term {label!r} twice.")
        self.terms.append((label, term))

    def _check_has_parameters(self, formula: Formula) -> None:
        if formula.terms is not None and "intercept" in (*self.names, *dict(self.terms)):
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
        self.runs = []
        numbers = {name for names in self.by_level.values() for name in names}
        levels = {name: each for name, each in levels.items() if name not in numbers}
        # Neighbouring numeric terms share one array, and so one product.
        for category, run in itertools.groupby(
            self.terms, lambda x: x[1].bare_name in levels and x[1].bare_name
        ):
            labels, terms = zip(*run, strict=True)
            name = f"levels of {category}" if category else f"terms from {labels[0]}"
            if category:
                labels = tuple(f"{labels[0]}[{level}]" for level in levels[category][1:])
            if labels:
                parameter = Parameter(name, (len(labels), *self.per_class), labels, "coefficient")
                self.runs.append((parameter, list(terms)))
        return [Parameter("intercept", self.per_class, role="intercept"), *dict(self.runs), *own]

    def __call__(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Any:
        inputs, params = with_levels_looked_up(self.by_level, inputs, params)
        values = {**params, **inputs}
        if self.per_class:  # Scores have an axis of classes, for which columns must make room.
            expression = self.formula.expression
            values |= {x: inputs[x][:, None] for x in expression.names if x in inputs}
        if self.formula.terms is not None:
            values[LINEAR.text] = self._linear(inputs, params)
        return self.formula.expression(values)

    def _linear(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Any:
        total = params["intercept"]
        for parameter, terms in self.runs:
            coefficients = params[parameter.name]
            if parameter.name.startswith("levels of"):
                with_reference = np.concatenate([np.zeros((1, *self.per_class)), coefficients])
                total = total + with_reference[terms[0](inputs)]
            else:
                total = total + np.stack([term(inputs) for term in terms], 1) @ coefficients
        return total


def _columns_of(expression: Expression, table: Table) -> dict[str, str]:
    """For names that must be columns, where another letter case will do."""
    if not expression.names:
        raise ValueError(f"{expression.text!r} in the formula uses no column.")
    columns = {name: column_named(name, table, "The formula") for name in expression.names}
    _check_tables(expression, columns)
    return columns


def _check_tables(expression: Expression, columns: Collection[str]) -> None:
    for name in expression.tables:
        if name in columns or name not in expression.names:
            raise ValueError(f"Only a parameter can stand before [brackets], and {name} is none.")


def table_for(model: Any, data: Any, wanted: Collection[str]) -> Table | None:
    """The table in which a model finds its columns, or None for a plain array."""
    is_formula = isinstance(model, str | FormulaModel)
    return (as_formula_table if is_formula else as_table)(data, wanted)


def names_in(model: Any) -> list[str]:
    """Every name that a model mentions, columns and parameters alike."""
    if is_definition(model) and not isinstance(model, FormulaModel):
        return [source.column for source in model.sources.values()]
    if not isinstance(model, str | FormulaModel):
        return [each.name for each in arguments_of(model)]
    formula = parse(model) if isinstance(model, str) else model.formula
    parts = filter(None, [formula.target, formula.expression, *(formula.terms or ())])
    return [name for part in parts for name in part.names]
