"""Parses the two sides of a formula. Nothing in them is ever given to `eval`."""

import ast
import operator
import re
import textwrap
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np

from downslope.data.columns import plain_label
from downslope.data.messages import counted
from downslope.graph.operations import OPERATIONS
from downslope.problem.formulas.foreign_syntax import check_call, check_operators
from downslope.problem.names import unknown

MAX_CHARACTERS = 50_000
MAX_OPERATORS = 1_000
MAX_BRACKETS = 50  # Inside one another.
MAX_SPLINE_SIZE = 50

_WORD = re.compile(
    r"""(?P<text>"[^"]*"|'[^']*')|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"""
    r"|`(?P<quoted>[^`]+)`|(?:np\.|numpy\.)?(?P<name>[^\W\d]\w*)"
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_R_NO_INTERCEPT = re.compile(r"(0|-1)\+linear\(.*\)|linear\(.*\)(-1|\+0)")


def negative(value: Any) -> Any:
    """Apply unary minus, to a comparison too, as Python does."""
    return -1.0 * value


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.USub: negative,
    ast.UAdd: lambda x: 1.0 * x,
    ast.BitAnd: np.logical_and,
    ast.BitOr: np.logical_or,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_ALIASES = {"abs": "absolute", "pow": "power", "mod": "remainder", "round": "rint"}
_ALIASES |= {"max": "maximum", "min": "minimum"}
_ALIASES |= {f"a{x}": f"arc{x}" for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_COMPOSITES = {"clip": 3, "sinc": 1, "heaviside": 2, "deg2rad": 1, "rad2deg": 1, "reciprocal": 1}
FUNCTIONS = sorted({*OPERATIONS, *_ALIASES, *_COMPOSITES} - {"float", "index", "clamp"})


class Instruction(NamedTuple):
    """Replaces the top `arity` values of a stack. Without a function, pushes `operand`."""

    function: Callable[..., Any] | None
    arity: int = 0
    operand: Any = None


class Name(NamedTuple):
    text: str


LINEAR = Name("linear(…)")


@dataclass
class Expression:
    text: str
    program: list[Instruction] = field(default_factory=list)
    indices: list[str] = field(default_factory=list)  # Names that stand alone in [brackets].
    tables: list[str] = field(default_factory=list)  # Names that stand before [brackets].
    compared_with_text: list[str] = field(default_factory=list)
    bases: list[str] = field(default_factory=list)  # Names raised to a power that is no number.

    @property
    def names(self) -> list[str]:
        operands = (each.operand for each in self.program)
        return list(dict.fromkeys(x.text for x in operands if isinstance(x, Name) and x != LINEAR))

    @property
    def bare_name(self) -> str | None:
        return self.names[0] if len(self.program) == 1 and self.names else None

    def __call__(self, values: Mapping[str, Any]) -> Any:
        stack: list[Any] = []
        for function, arity, operand in self.program:
            if function is None:
                stack.append(values[operand.text] if isinstance(operand, Name) else operand)
            else:
                stack[-arity:] = [function(*stack[-arity:])]
        return stack[0]


class Factor(NamedTuple):
    """A factor of a term of `linear`: an expression, `cat(column)` or `spline(expression, n)`."""

    expression: Expression
    kind: Literal["plain", "cat", "spline"] = "plain"
    reference: str | None = None  # The level that `cat` names.
    size: int = 1  # A spline's number of coefficients.

    @property
    def label(self) -> str:
        """Its part in the names of coefficients."""
        text = self.expression.text
        return f"spline({text}, {self.size})" if self.kind == "spline" else text

    @property
    def input(self) -> str:
        """The input that it is, if any. `cat` has its own, as the numbers may be used too."""
        if self.kind == "cat":
            return f"cat({self.label})"
        return (self.expression.bare_name or "") if self.kind == "plain" else ""


class Term(NamedTuple):
    """An argument of `linear`: the product of its factors."""

    text: str
    factors: list[Factor]

    @classmethod
    def of_column(cls, name: str) -> Term:
        return cls(name, [Factor(Expression(name, [Instruction(None, operand=Name(name))]))])

    @property
    def label(self) -> str:
        return self.factors[0].label if len(self.factors) == 1 else self.text

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(x for each in self.factors for x in each.expression.names))


class Formula(NamedTuple):
    text: str
    target: Expression | None
    expression: Expression
    terms: list[Term] | None  # Those of `linear`, if there is one.
    takes_the_rest: bool  # It holds three dots.
    has_bare_pi: bool


@lru_cache(maxsize=64)
def parse(text: str) -> Formula:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"The formula is longer than the limit of {MAX_CHARACTERS:,} characters.")
    parser = _Parser()
    plain = " ".join(_WORD.sub(parser.stand_in, text).replace("^", "**").split())
    _check_limits(plain)
    target, tilde, expression = plain.rpartition("~")
    if not tilde or "~" in target:
        raise ValueError(f"A formula has the form 'target ~ expression', with one ~: {text!r}.")
    if expression.strip() == ".":
        raise ValueError("To use all other columns, write linear(...), with the three dots.")
    left = parser.side(target) if target.strip() else None
    if parser.terms is not None:
        raise ValueError("linear(...) belongs on the right of the ~.")
    right = parser.side(expression)
    if not right.names and _R_NO_INTERCEPT.fullmatch(right.text):
        raise ValueError(
            "Here '- 1' and '+ 0' are plain arithmetic. To leave the intercept out of "
            "linear(...), fix it at zero: fixed={'intercept': 0}."
        )
    has_bare_pi = any(word[0] == "pi" for word in parser.words)
    return Formula(text, left, right, parser.terms, parser.takes_the_rest, has_bare_pi)


def _check_limits(plain: str) -> None:
    depth = np.cumsum([(each in "([{") - (each in ")]}") for each in plain] or [0])
    if depth.max() > MAX_BRACKETS:
        raise ValueError(f"The formula nests brackets deeper than the limit of {MAX_BRACKETS}.")
    if len(re.findall(r"\*\*|[-+*/%@&|<>=!\[.(]", plain)) > MAX_OPERATORS:
        raise ValueError(f"The formula has more than the limit of {MAX_OPERATORS:,} operations.")


class _Parser:
    """Each word becomes a stand-in such as `_3`, so that `lambda` or `°C` can name a column."""

    def __init__(self) -> None:
        self.words: list[re.Match[str]] = []
        self.terms: list[Term] | None = None
        self.takes_the_rest = False
        self.levels: set[ast.AST] = set()  # Text that stands where it may.

    def stand_in(self, match: re.Match[str]) -> str:
        self.words.append(match)
        return f" _{len(self.words) - 1} "

    def spelled(self, source: str | ast.AST) -> str:
        text = source if isinstance(source, str) else ast.get_source_segment(self.source, source)
        packed = (text or "").replace("**", "^").replace(" ", "").replace(",", ", ")
        return re.sub(r"_(\d+)", lambda match: self.words[int(match[1])][0], packed)

    def word(self, node: ast.AST, kind: str) -> str | None:
        return self.words[int(node.id[1:])][kind] if isinstance(node, ast.Name) else None

    def name(self, node: ast.AST) -> str | None:
        return self.word(node, "quoted") or self.word(node, "name")

    def side(self, source: str) -> Expression:
        self.source = source.strip()
        try:
            if "#" in source or not source.isascii():
                raise SyntaxError
            return self.expression(ast.parse(self.source, mode="eval").body)
        except SyntaxError, MemoryError, RecursionError:
            words = re.sub(r"_(\d+)", lambda match: self.words[int(match[1])][0], source)
            check_operators(self.spelled(source))
            shown = textwrap.shorten(words, 80)
            raise ValueError(
                f"Cannot read {shown!r} in the formula. Check its brackets and operators, and put "
                "`backticks` around a column name with spaces or signs in it."
            ) from None

    def expression(self, root: ast.expr) -> Expression:
        result = Expression(self.name(root) or self.spelled(root))
        pending: list[ast.expr] = [root]
        while pending:  # In reverse, and without recursion: a long sum is a deep tree.
            instruction, operands = self.instruction(pending.pop(), result)
            result.program.append(instruction)
            pending += operands
        result.program.reverse()
        return result

    def instruction(self, node: ast.expr, within: Expression) -> tuple[Instruction, list[ast.expr]]:
        if isinstance(node, ast.Call):
            arguments = [self.spelled(each) for each in (*node.args, *node.keywords)]
            self.check_is_function(self.spelled(node.func).rpartition(".")[2], arguments)
        match node:
            case ast.Name():
                return Instruction(None, operand=self.operand(node)), []
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                for name, text in ((left, right), (right, left)):
                    if (
                        isinstance(op, ast.Eq | ast.NotEq)
                        and self.name(name)
                        and self.word(text, "text")
                    ):
                        if not _DATE.match(self.spelled(text)[1:]):
                            within.compared_with_text.append(self.name(name) or "")
                        self.levels.add(text)
                        compare = partial(_compare_with_text, _OPERATORS[type(op)])
                        return Instruction(compare, 2), [name, text]
                if isinstance(op, ast.Pow) and not self.word(right, "number"):
                    within.bases += filter(None, [self.word(left, "name")])
                return Instruction(_OPERATORS[type(op)], 2), [left, right]
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return Instruction(_OPERATORS[type(op)], 1), [operand]
            case ast.Subscript(ast.Name() as table, index):
                within.tables.append(self.name(table) or self.spelled(table))
                within.indices += filter(None, [self.name(index)])
                return Instruction(_subscript, 2), [table, index]
            case ast.Call(ast.Name() as function, args, []) if (
                self.word(function, "name") == "linear"
            ):
                self.read_linear(args)
                return Instruction(None, operand=LINEAR), []
            case ast.Call(ast.Name() as function, args, []):
                called = self.spelled(function).rpartition(".")[2]
                return Instruction(_function(called, len(args)), len(args)), args
        raise ValueError(
            f"A formula cannot hold {self.spelled(node)!r}: it has only columns, parameters, "
            "numbers, arithmetic and NumPy's functions. Odd column names need `backticks`."
        )

    @staticmethod
    def check_is_function(name: str, arguments: list[str]) -> None:
        examples = {"cat": "linear(x, cat(month))", "spline": "linear(spline(x, 4), z)"}
        if name in examples:
            raise ValueError(
                f"{name}() must be a term of linear(...), or a factor of one, as in "
                f"{examples[name]}."
            )
        check_call(name, arguments)

    def operand(self, node: ast.Name) -> Any:
        if number := self.word(node, "number"):
            is_exact = number.isdecimal() and len(number) < 20 and 2**53 < int(number) < 2**63
            return int(number) if is_exact else np.float64(number)  # As a time in nanoseconds.
        if text := self.word(node, "text"):
            return text[1:-1] if node in self.levels else _days_since_1970(text[1:-1])
        return np.float64(np.pi) if self.word(node, "name") == "pi" else Name(self.name(node) or "")

    def read_linear(self, args: list[ast.expr]) -> None:
        if self.terms is not None:
            raise ValueError("A formula can have only one linear(...); put all its terms in one.")
        self.terms = []
        for arg in args:
            match arg:
                case ast.Constant():  # The three dots: every other literal has a stand-in.
                    self.takes_the_rest = True
                case ast.BinOp(op=ast.Add()) if len(args) == 1 and self.is_sum_of_names(arg):
                    raise ValueError("Separate the terms of linear(...) with commas, not with +.")
                case _:
                    factors = [self.factor(each) for each in _factors_of(arg)]
                    self.terms.append(Term(self.name(arg) or self.spelled(arg), factors))

    def factor(self, node: ast.expr) -> Factor:
        match node:
            case ast.Call(function) if self.word(function, "name") == "cat":
                return self.category(node)
            case ast.Call(function) if self.word(function, "name") == "spline":
                return self.spline(node)
        return Factor(self.expression(node))

    def category(self, call: ast.Call) -> Factor:
        if call.keywords or len(call.args) not in (1, 2):
            raise ValueError(
                'cat() takes a column and perhaps a reference level, as in cat(group, "control"), '
                f"not {self.spelled(call)}."
            )
        column, *levels = call.args
        if (expression := self.expression(column)).bare_name is None:
            raise ValueError(f"cat() takes one column, not {self.spelled(column)!r}.")
        references = [
            text[1:-1] if (text := self.word(x, "text")) else self.name(x) or self.spelled(x)
            for x in levels
        ]
        return Factor(expression, "cat", references[0] if references else None)

    def spline(self, call: ast.Call) -> Factor:
        size = self.spelled(call.args[1]) if len(call.args) == 2 and not call.keywords else ""
        if not size.isdecimal() or not 1 <= int(size) <= MAX_SPLINE_SIZE:
            raise ValueError(
                f"spline() takes a column and a number of coefficients from 1 to {MAX_SPLINE_SIZE},"
                f" as in spline(x, 4), not {self.spelled(call)}."
            )
        return Factor(self.expression(call.args[0]), "spline", size=int(size))

    def is_sum_of_names(self, node: ast.expr) -> bool:
        kinds = (ast.Add, ast.BinOp, ast.Load)
        return all(isinstance(each, kinds) or self.name(each) for each in ast.walk(node))


def _factors_of(node: ast.expr) -> list[ast.expr]:
    factors, pending = [], [node]
    while pending:
        match pending.pop():
            case ast.BinOp(left, ast.Mult(), right):
                pending += [right, left]
            case other:
                factors.append(other)
    return factors


def _compare_with_text(compare: Callable[..., Any], column: object, text: str) -> Any:
    """Compare a column with text. For numbers or dates, that is the value which it spells."""
    if hasattr(column, "levels"):
        return compare(column, text)
    try:
        value = np.float64(text)
    except ValueError:
        value = _days_since_1970(text)
    return compare(column, value)


def _days_since_1970(text: str) -> np.float64:
    """Return a date as the number that a column of dates holds for it."""
    if _DATE.match(text):
        with suppress(ValueError):
            return np.float64(plain_label(datetime.fromisoformat(text)))
    raise ValueError(
        f"Text can only be compared with a column of text, as in group == {text!r}, or be a date "
        "such as '2024-01-31'."
    )


def _subscript(table: Any, index: Any) -> Any:
    if isinstance(index, np.ndarray) and index.dtype == bool:  # A formula has no masks.
        index = index.astype(np.intp)
    return table[int(index) if isinstance(index, float) and index.is_integer() else index]


def _function(name: str, arity: int) -> Callable[..., Any]:
    if name not in FUNCTIONS:
        if name == "ln":
            raise ValueError("The natural logarithm is written log(...).")
        error = unknown(name, "The formula", "a function that formulas have", FUNCTIONS)
        raise ValueError(f"{error} A column name with brackets in it needs `backticks`.")
    operation = OPERATIONS.get(_ALIASES.get(name, name))
    needed = len(operation.takes) if operation else _COMPOSITES[name]
    if arity != needed:
        raise ValueError(f"{name}() takes {counted(needed, 'argument')}, not {arity}.")
    return operation.function if operation else getattr(np, name)
