"""What `fit` prints and writes when it makes a fit for each group or file."""

import sys
from pathlib import Path
from typing import Any

import downslope as ds
from downslope.cli import output, values
from downslope.cli.inference import InferenceOptions
from downslope.cli.options import OutputOptions
lazy from downslope.data.splits.groups import BY_FILE
lazy from downslope.data.writing import write_columns


def grouping(by: tuple[str, ...], by_file: bool) -> list[str]:
    """Return the `by` of `fit_each`, which is empty for a single fit."""
    return list(dict.fromkeys([*([BY_FILE] if by_file else []), *values.items(by)]))


def deliver(
    fits: ds.Fits,
    options: OutputOptions,
    save: Path | None,
    table: Path | None,
    inference: InferenceOptions,
) -> None:
    """Print, save and draw the fits. It is an error only if all of them failed."""
    is_piped, columns = str(table) == "-", dict(fits.table)
    try:
        additions = inference.for_fits(fits)
        columns |= additions.columns
        if is_piped:
            write_columns(columns, None)
        elif options.json:
            output.print_json(_as_dict(fits) | additions.keys)
        else:
            output.print_text("\n\n".join([str(fits), *additions.paragraphs]))
    finally:  # A reader that closed the pipe early must not cost the user the fits.
        if table is not None and not is_piped:
            write_columns(columns, table)
        if save is not None:
            fits.save(save)
        output.draw(fits, options)
    if len(fits.reasons) == len(fits):
        raise ds.FitError("Every fit failed.")
    if fits.reasons and (is_piped or options.json):
        print(f"Warning: {len(fits.reasons):,} of {len(fits):,} fits failed.", file=sys.stderr)


def _as_dict(fits: ds.Fits) -> dict[str, Any]:
    columns = fits.index.columns
    labels = [(x.astype(str) if x.dtype.kind == "M" else x).tolist() for x in columns.values()]
    return {
        "by": list(columns),
        "keys": labels[0] if len(labels) == 1 else list(zip(*labels, strict=True)),
        **{name: getattr(fits, name) for name in ("status", "params", "stderr", "loss", "rows")},
        "reasons": [fits.reasons.get(key) for key in fits.keys],
    }
