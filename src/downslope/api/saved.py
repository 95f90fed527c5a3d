"""`load`, the inverse of `Fit.save`."""

import os
from collections.abc import Callable
from typing import Any

from downslope.api.fit import Fit
from downslope.results.archive import read_archive
from downslope.results.saving import read_fit
from downslope.results.schema import SavedFits
lazy from downslope.api.many.fits import Fits
lazy from downslope.results.many.saving import read_many


def load(path: str | os.PathLike[str], model: Callable[..., Any] | None = None) -> Fit | Fits[Fit]:
    """Read a saved fit, saved `Fits` or a checkpoint. Nothing in the file is executed.

    Args:
        model: The function that was fitted. A fit of a formula, or of clusters, needs none.
    """
    with read_archive(path) as archive:
        saved = archive.content()
        if isinstance(saved, SavedFits):
            return Fits(Fit, *read_many(saved, model))
        result, setup = read_fit(saved, model)
    return Fit(result, setup=setup)
