"""The interface of a model's definition, and models written as functions."""

import inspect
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass
from numbers import Real
from types import MappingProxyType
from typing import Any, Protocol

from downslope.data.messages import listing
from downslope.data.tables import Table
from downslope.problem.calls import signature_of
from downslope.problem.models.calling import call_model
from downslope.problem.models.levels import ByLevel, with_levels_looked_up
from downslope.problem.names import no_column
from downslope.problem.parameters.layout import Parameter

Levels = Mapping[str, tuple]


@dataclass(frozen=True)
class InputSource:
    """Where one of a model's inputs comes from: a column, and what it may hold."""

    column: str
    holds: str = "either"  # Or "numbers", "labels", "text", or "categories", even if numbers.


class Definition(Protocol):
    description: str
    sources: dict[str, InputSource]  # By the name of the input.
    constants: dict[str, Any]

    def parameters(self, levels: Levels, classes: int | None) -> list[Parameter]:
        """Return the parameters, as numbers unless the definition fixes their shape."""

    def __call__(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Any: ...


def is_definition(model: object) -> bool:
    return hasattr(model, "sources") and hasattr(model, "parameters")


def arguments_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if not callable(function):
        raise TypeError(
            f"The model must be a function or a formula, not {type(function).__name__}."
        )
    return list(signature_of(function).parameters.values())


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


class FunctionModel:
    by_level: ByLevel = MappingProxyType({})
    starts: Mapping[str, float] = MappingProxyType({})  # The defaults that are fitted.
    # For a subclass that is made before the call: all that it depends on besides its function.
    variant: Hashable | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        columns: Collection[str] | None,
        named: Collection[str],
        may_fit_defaults: bool = False,
    ) -> None:
        """`columns` are the table's, or None for an array; `named` are the names given values.

        With `may_fit_defaults`, a function whose other arguments all have defaults is fitted in
        those that are numbers.
        """
        self.function = function
        self.description = getattr(function, "__name__", type(function).__name__)
        arguments = arguments_of(function)
        if any(each.kind == each.VAR_POSITIONAL for each in arguments):
            raise TypeError(
                f"{self.description} takes *args. Name each parameter, or take one array and give "
                "it a shape in init."
            )
        open_ended = any(each.kind == each.VAR_KEYWORD for each in arguments)
        arguments = [each for each in arguments if each.kind != each.VAR_KEYWORD]
        names = [each.name for each in arguments]
        self.positional = [each.name for each in arguments if each.kind == each.POSITIONAL_ONLY]
        inputs = names[:1] if columns is None else [name for name in names if name in columns]
        if not inputs:
            raise ValueError(
                f"No argument of {self.description}({', '.join(names)}) is named like a column"
                + (f": {listing(list(columns))}." if columns else ".")
                + " To pass data to the first argument whatever its name, give it as an array."
            )
        self.sources = {name: InputSource(name) for name in inputs}
        defaults = {x.name: x.default for x in arguments if x.name not in inputs}
        if may_fit_defaults and not any(x is inspect.Parameter.empty for x in defaults.values()):
            self.starts = {name: float(x) for name, x in defaults.items() if _is_number(x)}
        self.constants = {
            name: default
            for name, default in defaults.items()
            if default is not inspect.Parameter.empty and name not in {*named, *self.starts}
        }
        self.names = [name for name in names if name not in inputs and name not in self.constants]
        self.names += [name for name in named if open_ended and name not in names]

    def parameters(self, levels: Levels, classes: int | None) -> list[Parameter]:
        return [Parameter(name, default=self.starts.get(name, math.nan)) for name in self.names]

    def __call__(self, inputs: Mapping[str, Any], params: Mapping[str, Any]) -> Any:
        return self.call(self.function, inputs, params)

    def call(
        self, function: Callable[..., Any], inputs: Mapping[str, Any], params: Mapping[str, Any]
    ) -> Any:
        """Call the model, or another function with its arguments."""
        inputs, params = with_levels_looked_up(self.by_level, inputs, params)
        if not self.positional:
            return call_model(function, (), {**inputs, **params}, inputs.values())
        values = {**inputs, **params} | {
            x: self.constants[x] for x in self.positional if x in self.constants
        }
        return call_model(
            function, [values.pop(x) for x in self.positional], values, inputs.values()
        )


def column_named(name: str, table: Table, where: str) -> str:
    column = table.match(name)
    if column is None:
        raise no_column(name, where, table)
    return column
