"""A formula or function of the parameters: a tie, what a prior is on, or a derived quantity."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from downslope.problem.calls import names_taken
from downslope.problem.formulas.syntax import parse
from downslope.problem.model import Model
from downslope.problem.names import unknown

type QuantityRule = str | Callable[..., Any]
type EntryIndex = tuple[str, tuple[int, ...]]  # A parameter, and an index into it.

_ENTRY = r"`[^`]*`|[^\W\d]\w*\[[^\[\]]*\]"


class Quantity:
    """A formula, or a function whose arguments are named like parameters.

    Attributes:
        function: Takes the `arguments` by name.
        arguments: For each name that it uses, the parameter or entry that this stands for.
    """

    def __init__(self, rule: QuantityRule, model: Model, where: str = "The quantity") -> None:
        places = model.parameters.places
        known = {x.name: (x.parameter, x.at) for x in model.entries()}
        known |= {name: (name, ()) for name in places}
        self.function: Callable[..., Any]
        if isinstance(rule, str):
            formula = parse("~" + _with_names_quoted(rule, known))
            if formula.terms is not None:
                raise ValueError(f"{where} holds linear(...), which belongs in a model.")
            names = formula.expression.names
            self.function = lambda **values: formula.expression(values)
        elif callable(rule):
            names, self.function = names_taken(rule, places), rule
        else:
            raise TypeError(
                f"{where} must be a formula or a function of the parameters, not {rule!r}."
            )
        for name in names:
            if name not in known:
                is_array = any(each.startswith(f"{name.partition('[')[0]}[") for each in known)
                choices = known if is_array else places
                raise unknown(name, where, "a parameter of the model", choices)
        self.arguments = {name: known[name] for name in names}

    def arguments_from(self, value_of: Callable[[str], Any]) -> dict[str, Any]:
        """Return what `function` takes, given a way to get each parameter's value."""
        pairs = self.arguments.items()
        return {name: value_of(of)[index] if index else value_of(of) for name, (of, index) in pairs}


def _with_names_quoted(rule: str, known: Mapping[str, EntryIndex]) -> str:
    """Put backticks around each name that the report prints, such as `age^2` or `x*g[wet]`.

    These would otherwise be read as arithmetic on other coefficients. The longest name wins.
    """

    def packed(text: str) -> str:
        return re.sub(r"\s", "", text).replace("**", "^")

    def pattern(name: str) -> str:
        signs = re.findall(r"\w+|\S", name)
        return r"\s*".join(r"(?:\^|\*\*)" if x == "^" else re.escape(x) for x in signs)

    text = packed(rule)
    names = [x for x in known if not x.isidentifier() and "`" not in x and packed(x) in text]
    names.sort(key=len, reverse=True)
    spelled = "".join(rf"(?<![\w.])({pattern(name)})(?![\w.\[])|" for name in names)

    def quoted(match: re.Match[str]) -> str:
        return f"`{names[match.lastindex - 1]}`" if match.lastindex else _quoted(match[0], known)

    return re.sub(spelled + _ENTRY, quoted, rule)


def _quoted(text: str, known: Mapping[str, EntryIndex]) -> str:
    """Make one name of an entry such as `top[treated]`."""
    name = re.sub(r"\s*,\s*", ", ", re.sub(r"""\s*["']\s*""", "", text))
    return next((f"`{x}`" for x in (text, name) if x in known), text)
