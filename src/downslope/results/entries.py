"""The single numbers in a model's parameters, by the names that reports print."""

import numpy as np

from downslope.problem.model import Model


def entries_of(model: Model) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return, for a name such as `k` or `top[treated]`, its parameter and its index there."""
    entries = {}
    for name, (_, shape) in model.parameters.places.items():
        labels = model.entry_labels(name, shape)
        for index in np.ndindex(shape):
            inside = ", ".join(str(axis[i]) for axis, i in zip(labels, index, strict=True))
            entries[f"{name}[{inside}]" if shape else name] = name, index
    return entries
