"""Inverts a Hessian of shared and per-group parameters, in memory linear in the groups."""

import math

import numpy as np

from downslope.methods.solution import GroupedInverse
from downslope.methods.trust_region.blocks import BlockModel

_MIN_EIGENVALUE = 1e-11  # Of a matrix with a unit diagonal. Under it lies the sums' rounding.
_MIN_SHARE = 1e-4  # Of an entry in a flat direction, from which it is undetermined.


def grouped_inverse(model: BlockModel, free: np.ndarray) -> GroupedInverse:
    """Return the inverse of the mean loss's Hessian over the `free` entries that have an effect."""
    is_unused, free = free & model.is_unused, free & ~model.is_unused
    model.factor(free, 0.0, model.scale)
    is_shared_free, is_local_free = model.split(free)

    values, found = np.linalg.eigh(model.schur.hessian[np.ix_(is_shared_free, is_shared_free)])
    vectors = np.eye(len(is_shared_free))[:, is_shared_free] @ found
    directions = model.joined(vectors, -model.eliminated @ vectors)
    is_kept = values > _MIN_EIGENVALUE
    flat = abs(directions[:, ~is_kept])
    undetermined = is_unused | (flat > _MIN_SHARE * flat.max(0, initial=0)).any(1)

    is_flat = model.eigenvalues[:, None] <= _MIN_EIGENVALUE
    within = model.eigenvectors * is_local_free[..., None]
    is_open = (abs(within * is_flat) > _MIN_SHARE).any(2)
    undetermined |= model.joined(np.zeros_like(is_shared_free), is_open)
    roots = within / np.sqrt(np.where(is_flat, np.inf, model.eigenvalues[:, None]))

    units = math.sqrt(model.count) / model.scale
    return GroupedInverse(
        directions[:, is_kept] / np.sqrt(values[is_kept]) * units[:, None],
        model.layout.local,
        roots * model.split(units)[1][..., None],
        undetermined,
        int(is_kept.sum() + is_local_free.sum() - is_flat.sum()),
    )
