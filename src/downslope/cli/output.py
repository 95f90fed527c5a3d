"""What commands print and write."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any
lazy import json
lazy import threading

lazy import matplotlib
lazy import numpy as np
lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.spinner import Spinner

import downslope as ds
from downslope.cli.inference import InferenceOptions
from downslope.cli.options import OutputOptions
lazy from downslope.api.progress import PATIENCE
lazy from downslope.results.goodness import Criteria, keep_goodness
lazy from downslope.results.summary import Summary

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".eps", ".tif", ".tiff", ".webp")


def check_destinations(
    files: ds.Files, output_options: OutputOptions, *others: Path | None, saved: Path | None = None
) -> None:
    """Check, before any work is done, that each file can be written and is no input."""
    if output_options.plot is not None and output_options.plot.suffix.lower() not in _PICTURES:
        raise ValueError(f"--plot needs a name that ends in one of {', '.join(_PICTURES)}.")
    inputs = filter(None, [saved, *(source.name for source in files.sources)])
    taken = {os.path.realpath(path): "is read by this command" for path in inputs}
    for path in filter(None, [output_options.plot, output_options.report, *others]):
        if path.is_dir():
            raise ValueError(f"Cannot write {path}: it is a folder.")
        if not path.parent.is_dir():
            raise ValueError(f"Cannot write {path}: there is no folder {path.parent}.")
        if os.path.realpath(path) in taken:
            raise ValueError(f"Will not write {path}: it {taken[os.path.realpath(path)]}.")
        taken[os.path.realpath(path)] = "is named for two outputs"


@contextmanager
def spinner(activity: str, is_wanted: bool) -> Iterator[None]:
    """In a terminal, show that something is going on once it has lasted a second."""
    if not is_wanted or not sys.stderr.isatty():
        yield
        return
    done = threading.Event()

    def spin() -> None:
        if not done.wait(PATIENCE):
            console = Console(stderr=True)
            with Live(
                Spinner("dots", activity), console=console, transient=True, redirect_stdout=False
            ):
                done.wait()

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def print_text(result: object) -> None:
    """Print with control characters escaped, since labels from files must not drive a terminal."""
    print(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda x: repr(x[0])[1:-1], str(result)))


def print_json(value: object) -> None:
    print(json.dumps(_plain(value), indent=2, allow_nan=False, default=repr))


def _plain(value: object) -> Any:
    """Convert to JSON's types. It has no infinity and no NaN, so they become null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


def fit_as_dict(fit: ds.Fit) -> dict[str, Any]:
    keep_goodness(fit.result, fit.objective)
    summary, result = Summary.of(fit.result), fit.result
    return {
        "status": fit.status,
        "verdict": summary.headline,
        "params": fit.params,
        "stderr": fit.stderr,
        "columns": list(dict.fromkeys(x.column for x in result.model.definition.sources.values())),
        "errors": result.uncertainty.kind,
        "loss": fit.loss,
        "chi_square": fit.chi_square,
        **{
            name: value
            for name, value in asdict(Criteria.of(result)).items()
            if name != "parameters"
        },
        "dispersion": fit.dispersion,
        "rows": fit.rows,
        "dropped": fit.dropped,
        "classes": fit.classes,
        "levels": fit.levels,
        "method": result.solution.method,
        "steps": fit.steps,
        "passes": fit.passes,
        "seconds": fit.seconds,
        "notes": summary.notes,
    }


def deliver(
    run: Callable[[], ds.Fit],
    output_options: OutputOptions,
    save: Path | None,
    inference: InferenceOptions | None = None,
) -> None:
    """Run a fit, then print, save and draw it."""
    try:
        fit = run()
    except ds.FitError as error:
        if output_options.json and error.fit is not None:
            print_json(fit_as_dict(error.fit))
        raise
    try:
        additions = (inference or InferenceOptions()).for_fit(fit)
        if output_options.json:
            print_json(fit_as_dict(fit) | additions.keys)
        else:
            print_text("\n\n".join([str(fit), *additions.paragraphs]))
    finally:  # A reader that closed the pipe early must not cost the user the fit.
        if save is not None:
            fit.save(save)
        draw(fit, output_options)


def draw(result: Any, output_options: OutputOptions) -> None:
    """Write the picture and the page of a fit or a study."""
    if output_options.plot is not None or output_options.report is not None:
        matplotlib.use("agg")  # No window, even where there is a screen.
    if output_options.plot is not None:
        np.ravel(result.plot())[0].figure.savefig(output_options.plot, dpi=150, bbox_inches="tight")
    if output_options.report is not None:
        result.report(output_options.report)
