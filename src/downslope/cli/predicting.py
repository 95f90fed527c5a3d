"""The command `predict`."""

from pathlib import Path
from typing import Annotated, Literal

from downslope.cli import options, output, values
from downslope.cli.fitting import load
from downslope.cli.options import FileOptions, OutputOptions, Text, Texts
lazy from downslope.api.batches import Wanted, predictions
lazy from downslope.data.categories import UnseenLevelError
lazy from downslope.data.writing import write_table

_DESTINATION = "A .csv, .tsv or .parquet file; by default, CSV on standard output."
_SIGMA = "The new rows' error bars, for a prediction interval."
_UNSEEN = "What a level that the fit has not seen gives: an error, no value, or the average level."


def predict(
    saved: options.Saved,
    paths: options.Paths,
    *,
    model: options.SavedModel = None,
    to: Annotated[Path | None, options.output("FILE", _DESTINATION, "--output", "-o")] = None,
    keep: Annotated[Texts, options.output("NAMES", "Input columns to copy; * for all.")] = (),
    interval: Annotated[Text, options.output("confidence|prediction", "Add low and high.")] = None,
    level: Annotated[float, options.output("SHARE", "The interval's; 0.95 by default.")] = 0.95,
    sigma: Annotated[Text, options.output("COLUMN|NUMBER", _SIGMA)] = None,
    unseen: Annotated[Literal["raise", "nan", "average"], options.output(None, _UNSEEN)] = "raise",
    file_options: FileOptions,
) -> None:
    """Apply a saved fit to files: one output row for each input row.

    A classifier gives each row's class and probabilities, and k-means its cluster. Where the model
    gives a logarithm or log-odds, the columns named mean are on the scale of y.

    \b
    Examples:
      downslope predict decay.fit new.csv --keep t --interval prediction
      downslope predict sold.fit 'offers/*.parquet' --keep id -o scores.parquet
      downslope predict decay.fit new.csv --model model.py:decay
    """
    if sigma is not None and interval != "prediction":
        raise ValueError("--sigma is for --interval prediction.")
    fit, data = load(saved, model), file_options.open(paths)
    to = None if str(to) == "-" else to
    output.check_destinations(data, OutputOptions(), to, saved=saved)
    wanted = Wanted(values.items(keep), interval, level, options.number_or_text(sigma), unseen)
    with output.spinner("Predicting", to is not None):
        try:
            write_table(predictions(fit, data, wanted), to)
        except UnseenLevelError as error:
            if error.advice:
                error.advice = "To predict for such rows all the same, use --unseen nan or average."
            raise
