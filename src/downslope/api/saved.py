"""`load`, the inverse of `Fit.save`."""

import os
from collections.abc import Callable
from typing import Any

from downslope.api.fit import Fit
from downslope.results import saving


def load(path: str | os.PathLike[str], model: Callable[..., Any] | None = None) -> Fit:
    """Read a saved fit or a checkpoint. Nothing in the file is executed.

    Args:
        model: The function that was fitted. A fit of a formula, or of clusters, needs none.
    """
    result, setup = saving.load(path, model)
    return Fit(result, setup=setup)
