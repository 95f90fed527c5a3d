"""`fit_each`: one call for many independent fits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from downslope.api.fit import Fit, watching
from downslope.api.many.fits import Fits
from downslope.api.many.problems import BY_ROW, CommonArguments, Problems, common_objective
from downslope.api.many.runner import Runner, as_fitted
from downslope.api.many.splitting import along_axis, into_groups
from downslope.api.running import Running
from downslope.data.splits.axes import AlongAxis
from downslope.data.splits.split import Split, is_constant
from downslope.data.threads import reading_with
from downslope.methods.auto import Auto
from downslope.methods.solution import Method
from downslope.problem import partitions
from downslope.problem.constraints.priors import by_entry
from downslope.problem.objective import Objective
from downslope.problem.options import Options, check_keywords
from downslope.problem.parameters.layout import by_name
from downslope.problem.parameters.settings import Settings
from downslope.problem.parameters.settings_by_fit import SettingsByFit
from downslope.problem.rows.clustered import Clustered, Errors
from downslope.problem.rows.error_bars import as_keywords, from_keywords
from downslope.results.absent import Absent
from downslope.results.many.store import Results
lazy from downslope.api.many.distributed import first_usable_block, fit_blocks, measure_blocks


def fit_each(
    model: Callable[..., Any] | str,
    data: object,
    y: object = None,
    *,
    by: object = None,
    axis: int | str = -1,
    method: Method | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: bool | int | None = None,
    callback: Callable[[Fit], Any] | None = None,
    errors: Errors = "auto",
    **options: Any,
) -> Fits[Fit]:
    """Fit a model to each group of a table, or to each line of an array along an axis.

    Each fit gives what `fit` gives on the same rows, and takes the same keywords. One that cannot
    be made gets the status "failed", and the rest go on.

    Args:
        by: The column or columns whose labels define the groups, or a label for each row. For
            files with no column of that name, "file" makes a fit for each file.
        axis: Without `by`, the axis of `y` that is fitted: for xarray, also a dimension's name.
            `data`, `weights` and `sigma` are shared along that axis, or shaped like `y`.
        options: `init`, `fixed` and `bounds` take one value, or one for each fit: an array in the
            shape of the results, or a dict or series by key.
    """
    if options.get("checkpoint") is not None:
        raise TypeError("fit_each takes no checkpoint. Save its result with fits.save(path).")
    check_keywords(options, fit_each)
    by_row = {name: options.pop(name, None) for name in BY_ROW} | {"y": y}
    by_row |= as_keywords(options.pop("sigma_x", None))
    given = Settings(*(by_name(options.pop(x, None), x) for x in ("init", "bounds", "fixed")))
    if isinstance(errors, Clustered):
        by_row["clusters"] = errors.column
    call = CommonArguments(model, Options(**options))
    setup = {
        x: getattr(call.options, x) for x in ("loss", "penalty", "missing", "gradient", "engine")
    }
    setup |= {
        name: x if is_constant(x) else Absent(f"the array {name}") for name, x in by_row.items()
    }
    setup = from_keywords(setup) | {"priors": dict(by_entry(call.options.priors or {}))}
    setup |= {"method": Auto() if method is None else method, "seed": seed, "errors": errors}

    with reading_with(threads):
        if by is None:
            split: Split = along_axis(model, data, by_row, axis)
        else:
            split = into_groups(call, data, by_row, by, given)
    is_lazy = isinstance(split, AlongAxis) and any(map(partitions.is_dask, split.arrays))
    settings, first = _set_up(
        call, split, given, first_usable_block if is_lazy else common_objective
    )
    watcher = watching(callback)
    Running(first, setup, threads, False)  # Checks these keywords, once for all.
    problems = Problems(call, split, settings, first.model)
    results = Results.blank(first.model, len(split.edges) - 1, first.penalty.of_user)
    if is_lazy:
        objective_of = fit_blocks(problems, results, setup, watcher)
        measure = partial(measure_blocks, problems, results, setup)
    else:
        objective_of = problems.objective_of
        measure = partial(problems.keep_goodness, results, setup)
        runner = Runner(results, objective_of, setup, threads, progress, watcher)
        runner.run(problems.blocks(results, runner.can_batch))
    fitted = partial(as_fitted, objective_of, results, setup)
    return Fits(Fit, results, split.keys, setup, fitted, measure)


def _set_up(
    call: CommonArguments, split: Any, given: Settings, objective_for: Callable[..., Objective]
) -> tuple[SettingsByFit, Objective]:
    """Return the settings of the fits, and the objective of one of them.

    An array with an entry for each fit is taken so, unless the model needs the whole of it.
    """
    settings = SettingsByFit.of(given, split.keys)
    try:
        return settings, objective_for(call, split, settings)
    except (TypeError, ValueError) as error:
        if not settings.varying:
            raise _with_advice(error, given, split.keys.shape) from error.__cause__
        whole = SettingsByFit(given, {})
        try:
            return whole, objective_for(call, split, whole)
        except TypeError, ValueError:
            raise error from error.__cause__


def _with_advice(error: Exception, given: Settings, shape: tuple[int, ...]) -> Exception:
    """Point to an array that may have been meant as a value for each fit."""
    for what, values in (("init", given.init), ("fixed", given.fixed)):
        for name, value in values.items():
            if isinstance(value, np.ndarray | list) and "shape" in str(error):
                return ValueError(
                    f"{error} {what}[{name!r}] has shape {np.shape(value)}; a value for each fit "
                    f"needs {shape}."
                )
    return error
