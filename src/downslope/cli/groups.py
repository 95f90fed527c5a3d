"""Groups of options: written once as a dataclass, shared by commands, and headed in the help."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each dataclass argument as options of the command."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for argument in inspect.signature(command).parameters.values():
        if dataclasses.is_dataclass(argument.annotation):
            groups[argument.name] = argument.annotation
            flat += inspect.signature(groups[argument.name]).parameters.values()
        else:
            flat.append(argument)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{x.name: values.pop(x.name) for x in dataclasses.fields(group)})
        command(**values)

    by_keyword = [each.replace(kind=each.KEYWORD_ONLY) for each in flat]
    run.__signature__ = inspect.Signature(by_keyword)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run


class SectionedCommand(TyperCommand):
    """Plain help under headings. Typer's own headings need Rich, which is slow to import."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        def heading(option: Any) -> str:
            is_argument = option.param_type_name == "argument"
            return "Arguments" if is_argument else getattr(option, "rich_help_panel", "") or "Other"

        for title, options in itertools.groupby(self.get_params(ctx), heading):
            with formatter.section(title):
                formatter.write_dl(list(filter(None, (x.get_help_record(ctx) for x in options))))
