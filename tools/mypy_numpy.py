"""A mypy plugin that infers each nested argument of a NumPy call once.

NumPy's functions have up to 80 overloads, and mypy infers an argument again for each of them, so
a line like `np.square(a - b) / n` can take a minute. The arguments are still checked against every
overload.
"""

from collections.abc import Callable

from mypy.checker import TypeChecker
from mypy.nodes import CallExpr, ComparisonExpr, Context, IndexExpr, OpExpr, UnaryExpr
from mypy.options import Options
from mypy.plugin import FunctionSigContext, MethodSigContext, Plugin
from mypy.types import CallableType

type Call = FunctionSigContext | MethodSigContext

# Literals, comprehensions and lambdas are left out: their types depend on what is expected.
_NESTED = (CallExpr, ComparisonExpr, IndexExpr, OpExpr, UnaryExpr)


class InferOnce(Plugin):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._first_overload: dict[Context, object] = {}

    def get_function_signature_hook(self, fullname: str) -> Callable[[Call], CallableType] | None:
        return self._fix_argument_types if fullname.startswith("numpy.") else None

    get_method_signature_hook = get_function_signature_hook

    def _fix_argument_types(self, call: Call) -> CallableType:
        """Runs for each overload. The first one infers anew, since mypy may check a line twice."""
        assert isinstance(call.api, TypeChecker)
        checker, signature = call.api.expr_checker, call.default_signature
        first = self._first_overload.setdefault(call.context, signature.definition)
        for argument in (x for group in call.args for x in group if isinstance(x, _NESTED)):
            if first is signature.definition or argument not in checker.type_overrides:
                checker.type_overrides.pop(argument, None)
                checker.type_overrides[argument] = checker.accept(argument)
        return signature


def plugin(version: str) -> type[Plugin]:
    return InferOnce
