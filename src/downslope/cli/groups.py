"""Makes Click commands of annotated functions.

An argument whose type is a dataclass stands for a group of options, which commands can share.
"""

import dataclasses
import inspect
import itertools
import signal
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import click


class Spelling(NamedTuple):
    """How a parameter appears on the command line. With no heading it is positional."""

    heading: str | None
    metavar: str | None
    help: str = ""
    names: tuple[str, ...] = ()


class Option(click.Option):
    heading: str


class Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)  # What shells expect. Click would give 1.

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        for title, group in itertools.groupby(options, lambda x: getattr(x, "heading", "Other")):
            with formatter.section(title):
                formatter.write_dl(list(filter(None, (x.get_help_record(ctx) for x in group))))


def as_command(function: Callable[..., None]) -> Command:
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for argument in inspect.signature(function).parameters.values():
        if dataclasses.is_dataclass(argument.annotation):
            groups[argument.name] = argument.annotation
            flat += inspect.signature(groups[argument.name]).parameters.values()
        else:
            flat.append(argument)

    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{x.name: values.pop(x.name) for x in dataclasses.fields(group)})
        function(**values)

    parameters = [_as_click(each) for each in flat]
    return Command(function.__name__, callback=run, params=parameters, help=function.__doc__)


def _as_click(argument: inspect.Parameter) -> click.Parameter:
    kind, spelling = get_args(argument.annotation)
    if get_origin(kind) in (Union, UnionType):  # Something, or None.
        kind = get_args(kind)[0]
    repeats = get_origin(kind) is tuple
    kind = get_args(kind)[0] if repeats else kind
    settings: dict[str, Any] = {"type": kind, "metavar": spelling.metavar}
    if get_origin(kind) is Literal:
        settings["type"] = click.Choice(get_args(kind))
    elif kind is Path or spelling.heading is None:  # The shell completes these as files.
        settings["type"] = click.Path(readable=False, path_type=kind)
    if spelling.heading is None:
        return click.Argument([argument.name], True, nargs=-1 if repeats else 1, **settings)
    is_required = argument.default is argument.empty
    settings |= {"required": True} if is_required else {"default": argument.default}
    names = spelling.names or [f"--{argument.name.replace('_', '-')}"]
    option = Option(
        [*names, argument.name],
        help=spelling.help,
        multiple=repeats,
        is_flag=kind is bool or None,
        **settings,
    )
    option.heading = spelling.heading
    return option
