"""Decides which of a formula's names are columns, and catches those that were meant to be."""

import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from downslope.data.messages import listing
from downslope.data.tables import Table, match_name
from downslope.problem.formulas.syntax import LINEAR, Expression, Formula, Name
from downslope.problem.names import abbreviated, lookalike, no_column


def columns_in(
    expression: Expression, columns: Sequence[str], named: Collection[str], taken: Collection[str]
) -> dict[str, str]:
    """Match names to columns: exactly, or else to a free column in another letter case.

    `named` are known to be parameters, and `taken` are columns with another job. Single letters
    must match exactly, since `t` and `T` are often different things.
    """
    names = expression.names
    free = [column for column in columns if column not in taken and column not in names]
    spellings = Counter(name.casefold() for name in names)
    found = {}
    for name in names:
        if name in columns:
            found[name] = name
        elif len(name) > 1 and name not in named and spellings[name.casefold()] == 1:
            column = None if name in expression.tables else match_name(name, free)
            found |= {name: column} if column else {}
    return found


def check_parameters(
    formula: Formula,
    parameters: Sequence[str],
    named: Collection[str],
    table: Table,
    unused: Sequence[str],
) -> None:
    """Refuse `parameters` that are likelier to be missing columns, unless they are `named`."""
    expression = formula.expression
    for name in expression.compared_with_text:
        if name in parameters:
            raise no_column(name, "The formula", table)
    unnamed = [name for name in parameters if name not in named]
    misplaced = _misplaced(expression, parameters) if unused and unnamed else ()
    for name in unnamed:
        column = lookalike(name, unused) or (
            abbreviated(name, unused) if name in misplaced else None
        )
        if column is not None:
            raise ValueError(
                f"The formula's {name!r} is not a column, but looks like the column {column!r}. "
                "Correct it, or name it in init if it is a parameter."
            )
    for name in expression.indices:
        if name in unnamed:
            raise no_column(name, "The formula", table)
    is_constant = expression.bare_name is not None  # As in `y ~ c`.
    if unnamed and parameters == expression.names and not is_constant and formula.terms is None:
        raise ValueError(
            f"None of {listing(parameters)} in the formula is a column. The columns that it "
            f"could use are {listing(unused)}.{table.hint}"
        )
    if "e" in expression.bases and "e" in unnamed:
        raise ValueError(
            "Write e^x as exp(x). If the formula's 'e' is a parameter, name it in init."
        )


class _Subexpression(NamedTuple):
    """What is known of a subexpression."""

    uses_column: bool
    offsets: frozenset[str] = frozenset()  # Parameters that only shift it, and occur nowhere else.
    adds_bare_column: bool = False


def _misplaced(expression: Expression, parameters: Collection[str]) -> set[str]:
    """Find the parameters that stand where a column would make more sense.

    They are added to a column that has no coefficient, as in R's `educ + experience`, or cannot be
    told apart from another parameter, as in `b*educ`.
    """
    counts = Counter(each.operand for each in expression.program if isinstance(each.operand, Name))
    misplaced: set[str] = set()
    stack: list[_Subexpression] = []
    for function, arity, operand in expression.program:
        if function is None:
            is_name = isinstance(operand, Name)
            if is_name and operand.text in parameters:
                stack.append(
                    _Subexpression(False, frozenset([operand.text] if counts[operand] == 1 else []))
                )
            else:
                stack.append(
                    _Subexpression(is_name, adds_bare_column=is_name and operand != LINEAR)
                )
            continue
        parts = stack[-arity:]
        part = _Subexpression(any(each.uses_column for each in parts))
        if function is operator.add or not part.uses_column:
            offsets = frozenset().union(*(each.offsets for each in parts))
            part = _Subexpression(
                part.uses_column, offsets, any(each.adds_bare_column for each in parts)
            )
        if len(part.offsets) > 1 or part.adds_bare_column:
            misplaced |= part.offsets
        stack[-arity:] = [part]
    return misplaced
