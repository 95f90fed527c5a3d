"""The commands that end in a fit."""

from typing import Annotated

import typer

from downslope.cli import options, output
from downslope.cli.options import Posing, Reading, Showing, Stepping, Watching

FilesAndFormula = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE... FORMULA",
        help="CSV, TSV, aligned text, Parquet or xlsx; globs; - for standard input. "
        "Then the formula, unless --model is given.",
    ),
]


def fit(
    arguments: FilesAndFormula,
    *,
    posing: Posing,
    errors: Annotated[
        str, options.what("auto|sandwich|none", "The kind of standard errors.")
    ] = "auto",
    showing: Showing,
    save: options.Save = None,
    reading: Reading,
    stepping: Stepping,
    seed: options.Seed = 0,
    watching: Watching,
) -> None:
    """Fit a formula, or a function of your own, to files.

    In a formula, names that are not columns are parameters. They need no starting values.

    \b
    Examples:
      downslope fit decay.csv 'signal ~ a*exp(-k*t) + c'
      downslope fit 'runs/*.parquet' 'y ~ a*x^b' --bounds b=0: --plot fit.png
      downslope fit sales.xlsx 'sold ~ linear(price, region)' --loss logit --save sold.fit
      downslope fit decay.csv --model model.py:decay --target signal --json
      downslope fit line.csv 'y ~ a*x + b' --method adam --learning-rate 0.01 --epochs 50
    """
    paths, model = posing.split(arguments)
    data, method = reading.open(paths), stepping.chosen(stepping.method)
    written = [showing.plot, showing.report, save, watching.checkpoint]
    output.check_destinations(dict.fromkeys(written), output.input_names(data))
    problem = posing.problem(model, data)
    output.deliver(
        lambda: problem.fit(
            method,
            seed=seed,
            threads=reading.threads,
            errors=None if errors == "none" else errors,
            **watching.keywords(),
        ),
        showing,
        save,
    )
