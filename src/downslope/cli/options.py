"""The options that commands share, and the library's arguments that they stand for."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import downslope as ds
from downslope.cli import values
from downslope.cli.groups import Spelling
lazy from downslope.data.scratch import FOLDER_VARIABLE
lazy from downslope.data.threads import checked_threads, reading_threads
lazy from downslope.problem.losses import LOSSES

Text = str | None
Texts = tuple[str, ...]
Whole = int | None
File = Path | None


def option(heading: str, metavar: str | None, help: str, *names: str) -> Spelling:
    return Spelling(heading, metavar, help, names)


def without_none(**settings: Any) -> dict[str, Any]:
    return {name: setting for name, setting in settings.items() if setting is not None}


files = partial(option, "Reading files")
what = partial(option, "What to fit")
how = partial(option, "How to fit it")
running = partial(option, "Running")
output = partial(option, "Output")


@dataclass
class FileOptions:
    """The options for reading files."""

    encoding: Annotated[str, files("NAME", "If not UTF-8: cp1252, utf-16, ...")] = "utf-8"
    separator: Annotated[Text, files("SIGN", "One character, 'tab' or 'space'.")] = None
    decimal: Annotated[Text, files("SIGN", "'.' or ','; allows grouped thousands.")] = None
    header: Annotated[Text, files("LINE|NAMES", "The names' line, or names as in t,y.")] = None
    footer: Annotated[Whole, files("LINES", "Leave out so many lines below the data.")] = None
    sheet: Annotated[Text, files("NAME", "A workbook's sheet, or its number.")] = None
    date_format: Annotated[Texts, files("[COLUMN=]FORMAT", "As in %d/%m/%y, or year=%Y.")] = ()
    scratch: Annotated[File, files("FOLDER", "Where the columns of large files are kept.")] = None
    threads: Annotated[Whole, files("N", "Use at most N cores, also for fitting.")] = None

    def open(self, paths: Sequence[str]) -> ds.Files:
        """Return the files as a table.

        Also sets the scratch folder and the threads for this process.
        """
        if self.scratch is not None:
            if not self.scratch.is_dir():
                raise ValueError(f"--scratch names {self.scratch}, which is not a folder.")
            os.environ[FOLDER_VARIABLE] = str(self.scratch)
        reading_threads.set(checked_threads(self.threads))
        header: Any = self.header
        if header is not None:
            header = int(header) if header.isdecimal() else [x.strip() for x in header.split(",")]
        return ds.Files(
            *paths,
            encoding=self.encoding,
            separator=self.separator,
            decimal=self.decimal,
            header=header,
            footer=self.footer,
            sheet=self.sheet,
            date_format=self._date_formats(),
        )

    def _date_formats(self) -> str | dict[str, str] | None:
        pairs = [re.fullmatch("([^%]+)=(.*)", text) for text in self.date_format]
        if all(pairs):
            return {pair[1]: pair[2] for pair in pairs if pair} or None
        if len(pairs) > 1:
            raise ValueError("Name the column of each --date-format, as in year=%Y.")
        return self.date_format[0]


Weights = Annotated[Text, what("COLUMN", "A weight for each row.")]
Missing = Annotated[Literal["raise", "drop"], what(None, "Whether a missing value is an error.")]
_LOSSES = (
    "squared (the default), absolute, huber:DELTA, quantile:Q, epsilon_insensitive:EPSILON, "
    "poisson, bernoulli, log_poisson, logit, gamma, tweedie:POWER, negative_binomial, softmax, "
    "hinge, model, or FILE.py:NAME."
)
_PENALTIES = "l2:ALPHA, l1:ALPHA, elastic_net:ALPHA,L1_RATIO, or FILE.py:NAME."


@dataclass
class ProblemOptions:
    """The options that define the problem: the model, its loss and its limits."""

    model: Annotated[Text, what("FILE.py:NAME", "Your own function, not a formula.")] = None
    target: Annotated[Text, what("COLUMN", "What --model predicts.", "--target", "-y")] = None
    init: Annotated[Texts, what("NAME=VALUE", "Starting values: a=1,k=0.5 or w=[0,0].")] = ()
    bounds: Annotated[Texts, what("NAME=LOW:HIGH", "Limits: k=0:10, or k=0: for one.")] = ()
    fixed: Annotated[Texts, what("NAME=VALUE", "Parameters to hold still.")] = ()
    tied: Annotated[Texts, what("NAME=FORMULA", "Parameters that follow others: b=a/2.")] = ()
    prior: Annotated[Texts, what("NAME=MEAN:SD", "Outside measurements: c=0.5:0.05.")] = ()
    loss: Annotated[str, what("NAME", _LOSSES)] = "squared"
    penalty: Annotated[Texts, what("NAME:ALPHA", _PENALTIES)] = ()
    penalty_on: Annotated[Texts, what("NAMES", "By default, the terms of linear(...).")] = ()
    weights: Weights = None
    sigma: Annotated[Text, what("COLUMN|NUMBER", "Known error bars.")] = None
    sigma_x: Annotated[Texts, what("[INPUT=]COLUMN|NUMBER", "Error bars on an input.")] = ()
    missing: Missing = "raise"
    gradient: Annotated[str, what("NAME", "auto, finite, finite:STEP or FILE.py:NAME.")] = "auto"
    dtype: Annotated[Literal["float64", "float32"], what(None, "Of the rows.")] = "float64"
    engine: Annotated[Literal["native", "numpy"] | None, what(None, "Compile, or not.")] = None

    def split(self, arguments: Texts) -> tuple[Sequence[str], Any]:
        """Return the paths and the model, from `FILE... FORMULA`."""
        *paths, last = arguments
        if self.model is not None:
            if self.target is None and self.loss != "model":
                raise ValueError("With --model, name the column that it predicts with --target.")
            return arguments, values.from_users_file(self.model, "--model")
        if not paths or "~" not in last:
            raise ValueError(
                "Give the files and then a formula in quotes, as in: data.csv 'y ~ a*x + b'."
            )
        return paths, last

    def problem(self, model: Any, data: ds.Files) -> ds.Problem:
        return ds.Problem(model, data, **self.keywords())

    def _sigma_x(self) -> Any:
        if len(self.sigma_x) == 1 and "=" not in self.sigma_x[0]:
            return number_or_text(self.sigma_x[0])
        given = values.formulas(self.sigma_x, "--sigma-x", "t=0.1")
        return {name: number_or_text(text) for name, text in given.items()} or None

    def keywords(self) -> dict[str, Any]:
        on = values.items(self.penalty_on) or None
        penalties = {"l2": ds.L2, "l1": ds.L1, "elastic_net": ds.ElasticNet}
        gradients: dict[str, Any] = {"auto": lambda: "auto", "finite": ds.Differences}
        if on and not self.penalty:
            raise ValueError("--penalty-on needs a --penalty.")
        return dict(  # noqa: C408
            y=self.target,
            init=values.by_name(self.init, "--init", "k=0.5"),
            bounds=values.by_name(self.bounds, "--bounds", "k=0:10"),
            fixed=values.by_name(self.fixed, "--fixed", "c=0"),
            tied=values.formulas(self.tied, "--tied", "b=a/2") or None,
            priors=values.by_name(self.prior, "--prior", "c=0.5:0.05") or None,
            sigma_x=self._sigma_x(),
            loss=values.built(self.loss, "--loss", LOSSES),
            penalty=[values.built(x, "--penalty", penalties, on=on) for x in self.penalty],
            weights=self.weights,
            sigma=number_or_text(self.sigma),
            missing=self.missing,
            gradient=values.built(self.gradient, "--gradient", gradients),
            dtype=self.dtype,
            engine=self.engine,
        )


def number_or_text(text: str | None) -> float | str | None:
    number = values.value(text or "")
    return number if type(number) in (int, float) else text


Epochs = Annotated[Whole, how("N", "Passes over the rows; 10 if no budget is given.")]
Steps = Annotated[Whole, how("N", "A limit on the updates.")]
_METHODS = (
    "auto (the default, which needs nothing below), sgd, adam, adagrad, rmsprop, or FILE.py:NAME. "
    "Further settings follow a colon: adam:beta1=0.8, auto:tolerance=1e-3."
)
_RATES = (
    "A number, inverse_power:RATE,POWER, exponential:RATE,FACTOR,EVERY, "
    "step_decay:RATE,FACTOR,EVERY, cosine:RATE,STEPS, warm_up:RATE,STEPS, or FILE.py:NAME."
)
_STOPS = "plateau:PATIENCE[,SHARE_HELD_OUT], gradient_norm:TOLERANCE, or box:a=LOW:HIGH,..."


@dataclass
class MethodOptions:
    """The options that choose a method and its settings."""

    method: Annotated[Text, how("NAME", _METHODS)] = None
    learning_rate: Annotated[Text, how("RATE", _RATES)] = None
    batch_size: Annotated[Whole, how("N", "Rows in each step; 32 by default.")] = None
    epochs: Epochs = None
    steps: Steps = None
    sampling: Annotated[Text, how("NAME", "shuffle, replace, sequential or blocks.")] = None
    momentum: Annotated[float | None, how("SHARE", "For sgd.")] = None
    nesterov: Annotated[bool, how(None, "Nesterov's form of momentum.")] = False
    stop: Annotated[Texts, how("RULE", _STOPS)] = ()
    average: Annotated[bool, how(None, "Give the second half's mean point.")] = False
    average_from: Annotated[Whole, how("STEP", "Give the mean point from this step on.")] = None
    lazy: Annotated[bool, how(None, "Update only what a batch touches.")] = False
    record: Annotated[Text, how("N|all", "Keep every Nth step in the history.")] = None

    def chosen(self, name: str | None, **defaults: Any) -> Any:
        """Return the method `name` with these settings. None leaves the choice to the library."""
        rules = {"sgd": ds.SGD, "adam": ds.Adam, "adagrad": ds.AdaGrad, "rmsprop": ds.RMSProp}
        settings = self._settings()
        kind = (name or "auto").partition(":")[0].lower()
        if kind == "auto":
            for key in sorted(settings.keys() - {"steps"}):
                raise ValueError(
                    f"--{key.replace('_', '-')} is for hand-set methods. Add --method sgd or "
                    "--method adam, or leave it to the default method."
                )
            if name is None and not settings:
                return None
        else:
            settings = defaults | settings
        if kind == "sgd" and "learning_rate" not in settings and ":" not in (name or ""):
            raise ValueError("--method sgd needs a --learning-rate.")
        if kind in rules and kind != "sgd" and settings.keys() & {"momentum", "nesterov"}:
            raise ValueError(f"--momentum and --nesterov are for --method sgd, not {kind}.")
        return values.built(name or "auto", "--method", {"auto": ds.Auto, **rules}, **settings)

    def _settings(self) -> dict[str, Any]:
        schedules = {
            "inverse_power": ds.InversePower,
            "exponential": ds.Exponential,
            "step_decay": ds.StepDecay,
            "cosine": ds.Cosine,
            "warm_up": ds.WarmUp,
        }
        stops = {"plateau": ds.Plateau, "gradient_norm": ds.GradientNorm, "box": ds.Box}
        rate = number_or_text(self.learning_rate)
        if isinstance(rate, str):
            rate = values.built(rate, "--learning-rate", schedules)
        return without_none(
            learning_rate=rate,
            batch_size=self.batch_size,
            epochs=self.epochs,
            steps=self.steps,
            sampling=self.sampling,
            momentum=self.momentum,
            nesterov=self.nesterov or None,
            stop=[values.built(each, "--stop", stops) for each in self.stop] or None,
            average=(self.average or None) if self.average_from is None else self.average_from,
            lazy=self.lazy or None,
            record=number_or_text(self.record),
        )


Seed = Annotated[int, running("N", "One seed gives one result; 0 by default.")]
Quiet = Annotated[bool, running(None, "Show no progress bar.", "--quiet", "-q")]


@dataclass
class ProgressOptions:
    """The options for progress and checkpoints."""

    checkpoint: Annotated[File, running("FILE", "Keep saving the fit here, to resume.")] = None
    table: Annotated[Whole, running("N", "Show every Nth step on standard error.")] = None
    quiet: Quiet = False

    def keywords(self) -> dict[str, Any]:
        progress = False if self.quiet and self.table is None else self.table
        return without_none(progress=progress, checkpoint=self.checkpoint)


@dataclass
class OutputOptions:
    """The options for printing and drawing a result."""

    json: Annotated[bool, output(None, "Print the result as JSON.")] = False
    plot: Annotated[File, output("FILE", "Draw a picture: .png, .svg or .pdf.")] = None
    report: Annotated[File, output("FILE", "Write one self-contained HTML page.")] = None


Paths = Annotated[Texts, Spelling(None, "FILE...")]
PathsAndFormula = Annotated[Texts, Spelling(None, "FILE... FORMULA")]
Saved = Annotated[Path, Spelling(None, "SAVED")]
SavedModel = Annotated[Text, what("FILE.py:NAME", "The function, if the fit is of your own.")]
Save = Annotated[File, output("FILE", "Save the fit, for predict and resume.")]
