"""The commands that end in a fit."""

from pathlib import Path
from typing import Annotated, Any

import downslope as ds
from downslope.cli import many, options, output, values
from downslope.cli.groups import Spelling
from downslope.cli.inference import InferenceOptions
from downslope.cli.options import (
    FileOptions,
    MethodOptions,
    OutputOptions,
    ProblemOptions,
    ProgressOptions,
)
lazy from downslope.data.writing import check_format

_ERRORS = "Standard errors: auto, classical, sandwich, clustered:COLUMN or none."
_FUNCTIONS = "The function that was fitted: one for all, or one for each fit."
_TRIALS = "With a binary loss, what the target counts successes out of."
_TABLE = "With --by, write a row for each fit: .csv, .tsv, .parquet, or - to print CSV."


def fit(
    arguments: options.PathsAndFormula,
    *,
    problem_options: ProblemOptions,
    trials: Annotated[options.Text, options.what("COLUMN|NUMBER", _TRIALS)] = None,
    errors: Annotated[str, options.what("KIND", _ERRORS)] = "auto",
    by: Annotated[options.Texts, options.what("COLUMNS", "Make a fit for each group.")] = (),
    by_file: Annotated[bool, options.what(None, "Make a fit for each file.")] = False,
    output_options: OutputOptions,
    inference_options: InferenceOptions,
    table_path: Annotated[options.File, options.output("FILE", _TABLE, "--output", "-o")] = None,
    save: options.Save = None,
    file_options: FileOptions,
    method_options: MethodOptions,
    seed: options.Seed = 0,
    progress_options: ProgressOptions,
) -> None:
    """Fit a formula, or a function of your own, to files.

    A FILE is CSV, TSV, aligned text, Parquet or xlsx; a glob; or - for standard input. In the
    FORMULA, names that are not columns are parameters. They need no starting values.

    \b
    Examples:
      downslope fit decay.csv 'signal ~ a*exp(-k*t) + c'
      downslope fit 'runs/*.parquet' 'y ~ a*x^b' --bounds b=0: --plot fit.png
      downslope fit sales.xlsx 'sold ~ linear(price, region)' --loss logit --save sold.fit
      downslope fit plates.csv 'od ~ top/(1 + exp(-r*(t - mid)))' --by well --output wells.csv
      downslope fit decay.csv --model model.py:decay --target signal --json
      downslope fit line.csv 'y ~ a*x + b' --method adam --learning-rate 0.01 --epochs 50
    """
    paths, model = problem_options.split(arguments)
    data, method = file_options.open(paths), method_options.chosen(method_options.method)
    groups = many.grouping(by, by_file)
    inference_options.check(is_many=bool(groups))
    if table_path is not None and not groups:
        raise ValueError("--output writes a row for each fit, so it needs --by or --by-file.")
    output.check_destinations(
        data, output_options, *{save, progress_options.checkpoint}, table_path
    )
    if table_path is not None:
        check_format(table_path)
    running: dict[str, Any] = progress_options.keywords() | {
        "method": method,
        "seed": seed,
        "threads": file_options.threads,
        "errors": _kind_of_errors(errors),
    }
    keywords: dict[str, Any] = problem_options.keywords()
    keywords["trials"] = options.number_or_text(trials)
    if groups:
        fits = ds.fit_each(model, data, by=groups, **keywords, **running)
        many.deliver(fits, output_options, save, table_path, inference_options)
        return
    with output.spinner("Reading", not progress_options.quiet):
        clusters = getattr(running["errors"], "column", None)
        problem = ds.Problem(model, data, clusters=clusters, **keywords)
    output.deliver(lambda: problem.fit(**running), output_options, save, inference_options)


def _kind_of_errors(text: str) -> str | ds.Clustered | None:
    kind, _, column = text.partition(":")
    if kind == "clustered" and column:
        return ds.Clustered(column)
    if text not in ("auto", "classical", "sandwich", "none"):
        raise ValueError(
            f"--errors must be auto, classical, sandwich, clustered:COLUMN or none, not {text!r}."
        )
    return None if text == "none" else text


def compare(
    saved: Annotated[options.Texts, Spelling(None, "SAVED...")],
    *,
    model: Annotated[options.Texts, options.what("FILE.py:NAME", _FUNCTIONS)] = (),
    as_json: Annotated[bool, options.output(None, "Print the table as JSON.", "--json")] = False,
) -> None:
    """Compare saved fits of the same rows, with the test between nested ones.

    \b
    Examples:
      downslope compare line.fit parabola.fit
    """
    models = [*model] if len(model) > 1 else [model[0] if model else None] * len(saved)
    if len(models) != len(saved):
        raise ValueError("Give --model once for all the fits, or once for each in their order.")
    fits: list[Any] = [*map(load, map(Path, saved), models, strict=True)]  # `compare` checks them.
    comparison = ds.compare(*fits)
    if as_json:
        output.print_json(comparison.table | {"notes": comparison.notes})
    else:
        output.print_text(comparison)


def resume(
    saved: options.Saved,
    paths: options.Paths,
    *,
    model: options.SavedModel = None,
    epochs: Annotated[options.Whole, options.how("N", "How many more passes.")] = None,
    steps: Annotated[options.Whole, options.how("N", "How many more updates.")] = None,
    output_options: OutputOptions,
    inference_options: InferenceOptions,
    save: options.Save = None,
    file_options: FileOptions,
    progress_options: ProgressOptions,
) -> None:
    """Go on from a saved fit or a checkpoint.

    With no budget, an interrupted run is finished: the result is that of an unbroken one.

    \b
    Examples:
      downslope resume run.fit big.parquet --checkpoint run.fit
      downslope resume line.fit line.csv --epochs 20 --save line.fit
    """
    inference_options.check()
    earlier, data = load(saved, model), file_options.open(paths)
    if not isinstance(earlier, ds.Fit):
        raise ValueError(f"{saved} holds many fits, and only a single fit can be resumed.")
    output.check_destinations(data, output_options, *{save, progress_options.checkpoint})
    output.deliver(
        lambda: earlier.resume(
            data,
            epochs=epochs,
            steps=steps,
            threads=file_options.threads,
            **progress_options.keywords(),
        ),
        output_options,
        save,
        inference_options,
    )


def load(saved: Path, model: str | None) -> ds.Fit | ds.Fits:
    return ds.load(saved, None if model is None else values.from_users_file(model, "--model"))


def cluster(
    paths: options.Paths,
    *,
    k: Annotated[int, options.what("N", "The number of clusters.", "--clusters", "-k")],
    columns: Annotated[options.Texts, options.what("NAMES", "By default, all of numbers.")] = (),
    weights: options.Weights = None,
    missing: options.Missing = "raise",
    output_options: OutputOptions,
    save: options.Save = None,
    file_options: FileOptions,
    seed: options.Seed = 0,
    quiet: options.Quiet = False,
) -> None:
    """Find k centres by k-means.

    The columns are taken as they are, unscaled. For each row's cluster, use --save and predict.

    \b
    Examples:
      downslope cluster points.csv -k 5 --plot clusters.png
      downslope cluster shops.xlsx -k 3 --columns sales,visits --save shops.fit
      downslope predict shops.fit shops.xlsx --keep name
    """
    data, names = file_options.open(paths), values.items(columns) or None
    output.check_destinations(data, output_options, save)
    output.deliver(
        lambda: ds.cluster(
            data,
            k,
            columns=names,
            weights=weights,
            missing=missing,
            seed=seed,
            threads=file_options.threads,
            progress=False if quiet else None,
        ),
        output_options,
        save,
    )
