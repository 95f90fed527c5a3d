"""The command `study`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import downslope as ds
from downslope.cli import options, output, values
from downslope.cli.options import (
    FileOptions,
    MethodOptions,
    OutputOptions,
    ProblemOptions,
    Text,
    Texts,
)
lazy from downslope.data.writing import write_columns


def _varied(metavar: str, help: str) -> object:
    return options.option("What to vary", metavar, help)


@dataclass
class StudyOptions:
    learning_rates: Annotated[Text, _varied("RATES", "As in 0.001,0.01,0.1.")] = None
    batch_sizes: Annotated[Text, _varied("SIZES", "As in 1,32,1000.")] = None
    samplings: Annotated[Texts, _varied("NAMES", "As in shuffle,replace.")] = ()
    against: Annotated[Texts, _varied("NAME", "Another method to compare with --method.")] = ()
    repeats: Annotated[int, _varied("N", "Runs of each setting, with different seeds.")] = 1
    scale_rate: Annotated[Text, _varied("linear|sqrt", "Scale rates with the batch size.")] = None


def study(
    arguments: options.PathsAndFormula,
    *,
    study_options: StudyOptions,
    problem_options: ProblemOptions,
    output_options: OutputOptions,
    to: Annotated[
        Path | None, options.output("FILE", "Write all runs to CSV or Parquet.", "--output", "-o")
    ] = None,
    file_options: FileOptions,
    method_options: MethodOptions,
    seed: options.Seed = 0,
) -> None:
    """Compare learning rates, batch sizes and methods.

    The method is sgd unless --method names another. A run that diverges is recorded as such.

    \b
    Examples:
      downslope study line.csv 'y ~ a*x + b' --learning-rates 0.01,0.1,1 --batch-sizes 10,100
      downslope study line.csv 'y ~ a*x + b' --learning-rates 0.01,0.1 --against adam \\
          --init a=0,b=0 --stop box:a=2.9:3.1,b=6.9:7.1 --epochs 500 --report study.html
    """
    paths, model = problem_options.split(arguments)
    data = file_options.open(paths)
    output.check_destinations(data, output_options, to)
    rates = values.numbers(study_options.learning_rates, "--learning-rates")
    batches = values.numbers(study_options.batch_sizes, "--batch-sizes")
    names = [method_options.method or "sgd", *study_options.against]
    if rates is None and method_options.learning_rate is None and "sgd" in names:
        raise ValueError("Give the rates to try, as in --learning-rates 0.001,0.01,0.1.")
    first_rate = {"learning_rate": rates[0]} if rates else {}
    methods = [method_options.chosen(name, **first_rate) for name in names]
    with output.spinner("Running the study", True):
        result = ds.study(
            problem_options.problem(model, data),
            methods,
            rates,
            batches,
            study_options.repeats,
            samplings=values.items(study_options.samplings) or None,
            scale_rate=study_options.scale_rate,
            seed=seed,
            threads=file_options.threads,
        )
    if output_options.json:
        output.print_json(_as_dict(result))
    else:
        output.print_text(result)
    if to is not None:
        write_columns(result.table, to)
    output.draw(result, output_options)


def _as_dict(result: Any) -> dict[str, Any]:
    """Return the study, with the keys of a fit's JSON for the best setting's first run."""
    comparison = result.comparison
    place = comparison.settings.index(comparison.best) if comparison.best else 0
    fit = output.fit_as_dict(result.fits[place * comparison.repeats])
    return fit | {"verdict": comparison.headline, "best": result.best, "table": result.table}
