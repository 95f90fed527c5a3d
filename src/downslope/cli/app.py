"""The list of commands, and the one place where errors become messages."""

import atexit
import gc
import io
import re
import sys
import warnings
from typing import Any
lazy import traceback

import click
lazy from click.shell_completion import shell_complete

import downslope as ds
from downslope.cli import fitting, predicting, studying
from downslope.cli.groups import as_command
from downslope.cli.values import USERS_MODULE

BAD_INPUT, NO_FIT = 1, 3  # Exit codes. Click gives 2 for a command line that it cannot parse.

# The library's messages name Python's keywords. Here they name the options.
_RESPELLINGS = {
    r"`(encoding|separator|decimal|header|footer|sheet)`": r"--\1",
    r"`date_format`": "--date-format",
    r"date_format=\{'(.+)': '(.+)'\}": r"--date-format '\1=\2'",
    r"""\b(missing|loss|engine|sampling)=["'](\w+)["']""": r"--\1 \2",
    r"\bbatch_size=": "--batch-size ",
    r"\b(in|unless) init\b": r"\1 --init",
    r"^(init|bounds|fixed|weights|sigma|seed|threads|epochs|steps|by)(?= must| names|\[)": r"--\1",
    r"^trials(?= must| needs| names)": "--trials",
    r"^(batch|learning)_(size|rate)": r"--\1-\2",
    r'\bon="(\w+)"': r"--penalty-on \1",
    r"\bmodel=": "--model FILE.py:NAME",
}

_COMMANDS = (
    fitting.fit,
    predicting.predict,
    fitting.compare,
    fitting.resume,
    fitting.cluster,
    studying.study,
)
_SHELLS = ("bash", "zsh", "fish")


def _print_completion(context: click.Context, _: click.Parameter, shell: str | None) -> None:
    if shell is not None:
        source = f"{shell}_source"
        context.exit(
            shell_complete(context.command, {}, "downslope", "_DOWNSLOPE_COMPLETE", source)
        )


@click.group(
    commands=[as_command(each) for each in _COMMANDS],
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)
@click.version_option(ds.__version__, message="%(prog)s %(version)s")
@click.option(
    "--show-completion",
    type=click.Choice(_SHELLS),
    callback=_print_completion,
    expose_value=False,
    help="Print the script for a shell's completion.",
)
def app() -> None:
    """Fit models to files of any size, with no learning rate and no starting values.

    \b
    Examples:
      downslope fit decay.csv 'signal ~ a*exp(-k*t) + c' --save decay.fit
      downslope predict decay.fit new.csv --interval prediction
      downslope cluster points.csv -k 5 --plot clusters.png
      downslope study line.csv 'y ~ a*x + b' --learning-rates 0.01,0.1 --batch-sizes 10,100
      eval "$(downslope --show-completion bash)"
    """


def main(arguments: list[str] | None = None) -> None:
    """Run the command line, and exit."""
    atexit.register(gc.freeze)  # Collecting garbage at exit would take longer than a small fit.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(arguments, prog_name="downslope")
        except Exception as error:
            print(f"Error: {_explained(error)}", file=sys.stderr)
            sys.exit(NO_FIT if isinstance(error, ds.FitError) else BAD_INPUT)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _explained(error: Exception) -> str:
    """Return the message for a mistake of the user's.

    Any other error is ours, and keeps its traceback.
    """
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}" if error.filename else error.strerror
    if isinstance(error, MemoryError):
        return f"There is not enough memory. {error}"
    if isinstance(error, ValueError | TypeError | OSError | ds.FitError):
        message = str(error)
        for pattern, spelling in _RESPELLINGS.items():
            message = re.sub(pattern, spelling, message)
        return message
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__") == USERS_MODULE:
            place = f"line {line} of {frame.f_code.co_filename}"
            return f"Your function failed at {place}: {type(error).__name__}: {error}"
    raise error
