"""Translates the Python functions of a routine to LLVM functions, statement by statement."""

import ast
import builtins
import inspect
import sys
from collections.abc import Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from downslope.graph.routines import NATIVE_VERSIONS, run_kernel
from downslope.native.ir import Value
from downslope.native.routines import expressions
from downslope.native.routines.expressions import ELEMENTWISE, OPERATORS, elementwise, entry
from downslope.native.routines.values import (
    Attribute,
    Function,
    Lazy,
    Record,
    Stored,
    Word,
    WordTable,
)


class Signature(NamedTuple):
    name: str
    element: str | None  # Of the result.
    rank: int


class Module:
    """The functions of one routine. Each is translated once for each kind of arguments."""

    def __init__(self, table: WordTable) -> None:
        self.table = table
        self.signatures: dict[tuple, Signature] = {}
        self.declarations: dict[str, str] = {}
        self.definitions: list[str] = []
        self.sources: dict[str, dict[int, ast.FunctionDef]] = {}  # By module, then by line.

    def definition(self, function: FunctionType) -> ast.FunctionDef:
        if (name := function.__module__) not in self.sources:
            tree = ast.parse(inspect.getsource(sys.modules[name]))
            scopes = [tree, *(x for x in tree.body if isinstance(x, ast.ClassDef))]
            found = (x for scope in scopes for x in scope.body if isinstance(x, ast.FunctionDef))  # type: ignore[attr-defined]
            self.sources[name] = {x.lineno: x for x in found}
        return self.sources[name][function.__code__.co_firstlineno]

    def call(self, code: Function, function: FunctionType, args: Sequence[Any]) -> Any:
        """Write a call. Arrays are passed by address, and objects are known when compiling."""
        args = [expressions.stored(code, x) if isinstance(x, Lazy) else x for x in args]
        key = (function, *map(_kind, args))
        if key not in self.signatures:
            self.signatures[key] = _Translator(self, NATIVE_VERSIONS.get(function, function)).write(
                args
            )
        name, element, rank = self.signatures[key]
        result = code.temporary(element, rank) if element and rank else None
        passed = [code.arguments, code.size, *(x for x in (*args, result) if _is_passed(x))]
        listed = ", ".join(str(getattr(each, "pointer", each)) for each in passed)
        if element and not rank:
            return code.emit(f"call {element} @{name}({listed})", element)
        code.lines.append(f"call void @{name}({listed})")
        return result

    def define(self, code: Function, head: str, last: str) -> None:
        self.declarations |= code.declarations
        self.definitions += [f"define {head} nounwind {{", *code.locals, *code.lines, last, "}"]


def _is_passed(arg: Any) -> bool:
    return isinstance(arg, Value | Stored)


def _kind(arg: Any) -> tuple:
    return (arg.element, getattr(arg, "rank", 0)) if _is_passed(arg) else arg.path


class _Translator(ast.NodeVisitor):
    """Visiting an expression gives its value; visiting a statement writes it."""

    def __init__(self, module: Module, function: FunctionType) -> None:
        self.module, self.function, self.code = module, function, Function(module.table)
        self.names: dict[str, Any] = {}
        self.owned: set[str] = set()  # Names with storage of their own, which can be rebound.
        self.loop_ends: list[str] = []
        self.exit = self.code.name()
        self.result: Stored | None = None

    def write(self, args: Sequence[Any]) -> Signature:
        code, definition = self.code, self.module.definition(self.function)
        head = ["ptr noalias %arguments", "i64 %size"]
        for name, arg in zip((each.arg for each in definition.args.args), args, strict=True):
            if _is_passed(arg):
                value = Value(code, f"%.{name}", "ptr" if isinstance(arg, Stored) else arg.element)
                head.append(str(value))
                arg = Stored(value, arg.element, arg.rank) if isinstance(arg, Stored) else value
            self.bind(name, arg, is_alias=not isinstance(arg, Value))
        self.block(definition.body)
        code.lines += [f"br label %{self.exit}", f"{self.exit}:"]
        result, returned = self.result, "void"
        if result and result.rank:
            head.append("ptr %result")
        elif result:
            returned = str(result.read(()))
        name = f"{self.function.__name__}.{len(self.module.definitions)}"
        head_text = f"internal {returned.split()[0]} @{name}({', '.join(head)})"
        self.module.define(code, head_text, f"ret {returned}")
        return Signature(name, result.element, result.rank) if result else Signature(name, None, 0)

    def generic_visit(self, node: ast.AST) -> None:
        raise NotImplementedError(f"{self.function.__qualname__} has `{ast.unparse(node)}`")

    def value(self, node: ast.expr) -> Any:
        """An expression's value, with any number read from its place."""
        found = self.visit(node)
        if isinstance(found, int | float):
            return expressions.literal(self.code, found)
        return found.read(()) if isinstance(found, Stored) and not found.rank else found

    def condition(self, node: ast.expr) -> Value:
        return self.value(node).to("i1")

    # Statements

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self.visit(statement)

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Assign(self, node: ast.Assign) -> None:
        (target,) = node.targets
        if isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple):
            pairs = list(zip(target.elts, node.value.elts, strict=True))
        else:
            pairs = [(target, node.value)]
        for (target, source), value in zip(pairs, [self.value(x) for _, x in pairs], strict=True):
            is_alias = not isinstance(value, Value | Lazy) and not _makes_array(source)
            self.assign(target, value, is_alias)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        value = self.value(ast.BinOp(node.target, node.op, node.value))
        self.store(self.visit(node.target), value)

    def assign(self, target: ast.expr, value: Any, is_alias: bool) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, value, is_alias)
            return
        place = self.visit(target)
        if isinstance(target, ast.Attribute) and place.rank:  # Python would rebind it.
            self.generic_visit(target)
        self.store(place, value)

    def store(self, place: Stored | _Picked, value: Any) -> None:
        with self.code.each(place.rank) as index:
            place.write(index, entry(value, index))

    def bind(self, name: str, value: Any, is_alias: bool) -> None:
        if name in self.names and (is_alias or name not in self.owned):
            raise NotImplementedError(f"{self.function.__qualname__} rebinds the array {name}")
        if name in self.names:
            self.store(self.names[name], value)
        elif is_alias:
            self.names[name] = value
        else:
            self.owned.add(name)
            self.names[name] = expressions.stored(self.code, value, self.new_place)

    def new_place(self, element: str, rank: int) -> Stored:
        if rank:
            return self.code.temporary(element, rank)
        return Stored(self.code.local("i8" if element == "i1" else element), element, 0)

    def visit_Return(self, node: ast.Return) -> None:
        def result(element: str, rank: int) -> Stored:
            if self.result is None:
                given = Stored(Value(self.code, "%result", "ptr"), element, rank)
                self.result = given if rank else self.new_place(element, 0)
            return self.result

        if node.value:
            expressions.stored(self.code, self.value(node.value), result)
        self.code.jump(self.exit)

    def visit_If(self, node: ast.If) -> None:
        condition = self.condition(node.test)
        with self.code.when(condition):
            self.block(node.body)
        if node.orelse:
            with self.code.when(~condition):
                self.block(node.orelse)

    def visit_While(self, node: ast.While) -> None:
        with self.code.forever() as end:
            self.code.jump(end, unless=self.condition(node.test))
            self.loop_body(node, end)

    def visit_For(self, node: ast.For) -> None:
        if not (isinstance(node.iter, ast.Call) and self.visit(node.iter.func) is range):
            self.generic_visit(node.iter)
        *_, start, stop = self.code.typed(0, "i64"), *map(self.value, node.iter.args)  # type: ignore[attr-defined]
        counter = expressions.stored(self.code, start, self.new_place)
        with self.code.forever() as end:
            position = counter.read(())
            self.code.jump(end, unless=position < stop)
            self.assign(node.target, position, is_alias=False)
            self.loop_body(node, end)
            counter.write((), position + 1)

    def loop_body(self, node: ast.While | ast.For, end: str) -> None:
        if node.orelse:
            self.generic_visit(node)
        self.loop_ends.append(end)
        self.block(node.body)
        self.loop_ends.pop()

    def visit_Break(self, _: ast.Break) -> None:
        self.code.jump(self.loop_ends[-1])

    # Expressions

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        scopes = (self.names, self.function.__globals__, vars(builtins))
        return next(scope for scope in scopes if node.id in scope)[node.id]

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if isinstance(owner, Attribute):
            return owner.member(self.code, node.attr)
        if isinstance(owner, Lazy | Stored | _Picked):
            self.generic_visit(node)
        return getattr(owner, node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        array = self.visit(node.value)
        match node.slice:
            case ast.Slice(None, None, None):
                return array
            case ast.Tuple([ast.Slice(None, None, None), ast.Constant(None)]):
                return Lazy(2, lambda index: array.read(index[:1]))
        keys = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        first, *others = map(self.value, keys)
        if isinstance(array, Record):
            return array.field(self.code, first)
        if isinstance(array, Attribute):
            return array.record(self.code, first)
        return array.part((first, *others)) if isinstance(first, Value) else _Picked(array, first)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        operands = [self.value(node.left), self.value(node.right)]
        if isinstance(node.op, ast.MatMult):
            return expressions.product(self.code, *operands)
        return self.apply(node, node.op, operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.apply(node, node.op, [self.value(node.operand)])

    def visit_Compare(self, node: ast.Compare) -> Any:
        left, *rest = map(self.value, (node.left, *node.comparators))
        result = self.apply(node, node.ops[0], [left, rest[0]])
        for operator, a, b in zip(node.ops[1:], rest, rest[1:], strict=False):
            result &= self.apply(node, operator, [a, b])
        return result

    def apply(self, node: ast.expr, operator: ast.AST, operands: Sequence[Any]) -> Any:
        if type(operator) not in OPERATORS:
            self.generic_visit(node)
        return elementwise(OPERATORS[type(operator)], operands)

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        result = expressions.stored(self.code, self.condition(node.values[0]), self.new_place)
        for later in node.values[1:]:
            so_far = result.read(())
            with self.code.when(so_far if isinstance(node.op, ast.And) else ~so_far):
                result.write((), self.condition(later))
        return result.read(())

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        """Both sides are computed, so neither may have an effect."""
        operands = [self.condition(node.test), self.value(node.body), self.value(node.orelse)]
        return elementwise(expressions.choose, operands)

    def visit_Call(self, node: ast.Call) -> Any:
        if node.keywords:
            self.generic_visit(node)
        if isinstance(node.func, ast.Attribute) and node.func.attr in _ARRAY_METHODS:
            array = self.value(node.func.value)
            if node.func.attr == "diagonal":
                return Lazy(1, lambda index: array.read(index * 2))
            return expressions.reduced(self.code, node.func.attr, array)
        function, args = self.visit(node.func), [self.value(arg) for arg in node.args]
        if isinstance(function, Attribute) and isinstance(function.example, MethodType):
            owner = Attribute(function.path[:-1], function.example.__self__)
            function, args = function.example.__func__, [owner, *args]
        if function is len:
            return self.code.size
        if function is run_kernel:
            address, *pointers = (arg.cast("inttoptr", "ptr") for arg in args)
            self.code.lines.append(f"call void {address.text}({', '.join(map(str, pointers))})")
            return None
        if function in ELEMENTWISE:
            return elementwise(ELEMENTWISE[function], args)
        if not isinstance(function, FunctionType):
            self.generic_visit(node)
        return self.module.call(self.code, function, args)


_ARRAY_METHODS = {"diagonal", *expressions.REDUCTIONS}


def _makes_array(node: ast.expr) -> bool:
    """Whether an expression gives a new array, and not a view of one that has a name."""
    return isinstance(node, ast.Call | ast.BinOp)


class _Picked(Lazy):
    """`array[positions]`, for an array of positions."""

    def __init__(self, array: Stored, positions: Lazy | Stored) -> None:
        super().__init__(positions.rank, lambda index: array.read((positions.read(index),)))
        self.write = lambda index, value: array.write((positions.read(index),), value)


def translate(
    function: FunctionType, example: object, size: int | None = None
) -> tuple[str, list[Word]]:
    """Return the text of `run(table)` for a method, and the words that follow the reserved ones.

    The table begins with the arguments and the size. The result replaces its first word. A given
    `size` is a constant of the code.
    """
    table = WordTable(reserved=function.__code__.co_argcount)
    module, code = Module(table), Function(table)
    *arguments, code.size = (
        code.load(code.offset(code.arguments, "i64", slot), "i64") for slot in range(table.reserved)
    )
    if size is not None:
        code.size = code.typed(size, "i64")
    code.store(code.arguments, module.call(code, function, [Attribute((), example), *arguments]))
    module.define(code, "void @run(ptr %arguments, ptr %unused)", "ret void")
    return "\n".join([*module.declarations.values(), *module.definitions]), list(table.slots)
