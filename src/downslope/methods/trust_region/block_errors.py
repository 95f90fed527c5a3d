"""The covariance of shared and per-group parameters, in memory linear in the groups."""

from typing import NamedTuple

import numpy as np

from downslope.methods.trust_region.blocks import BlockMatrix
from downslope.methods.trust_region.evaluators import BlockEvaluator


class BlockCovariance(NamedTuple):
    """factor @ factor.T, plus each of `blocks` on its row of `entries`.

    An entry that a group lacks is given as the length of theta.
    """

    factor: np.ndarray  # A column for each shared parameter.
    entries: np.ndarray
    blocks: np.ndarray


def inverse_hessian(evaluator: BlockEvaluator, free: np.ndarray) -> BlockCovariance:
    """Return the inverse of the mean objective's Hessian over the free entries."""
    model = evaluator.model
    model.factor(free, 0.0, model.scale)
    root = model.schur.inverse_root[free[model.layout.shared]].T
    units = np.sqrt(model.count) / model.scale
    local = model.split(units)[1]
    return BlockCovariance(
        model.joined(root, -model.eliminated @ root) * units[:, None],
        model.layout.local,
        model.inverses * local[..., None] * local[:, None],
    )


def sandwich(evaluator: BlockEvaluator, inverse: BlockCovariance) -> BlockCovariance:
    """Return H⁻¹·M·H⁻¹, where M is the covariance of the mean gradient over independent rows.

    It is exact but between two different groups, which no single row or prediction involves.
    """
    model, count = evaluator.model, evaluator.model.count
    corner, border, blocks = BlockMatrix.of(evaluator.block_sums(model.theta, of_scores=True))
    top, local = inverse.factor[model.layout.shared], _rows(inverse.factor, inverse.entries)
    mixed = (border @ top + blocks @ local) / count**2  # The groups' rows of M @ factor.
    outer = corner @ top + np.tensordot(border, local, ([0, 1], [0, 1]))
    values, vectors = np.linalg.eigh(
        top.T @ outer / count**2 + np.tensordot(local, mixed, ([0, 1], [0, 1]))
    )
    is_kept = values > 1e-14 * values.max(initial=0)
    sizes, vectors = np.sqrt(values[is_kept]), vectors[:, is_kept]
    cross = inverse.blocks @ mixed @ (vectors / sizes)
    own = inverse.blocks @ blocks @ inverse.blocks / count**2 - cross @ cross.mT
    factor = inverse.factor @ (vectors * sizes) + model.joined(
        np.zeros((len(top), len(sizes))), cross
    )
    return BlockCovariance(factor, inverse.entries, own)


def _rows(matrix: np.ndarray, entries: np.ndarray) -> np.ndarray:
    return np.vstack([matrix, np.zeros(matrix.shape[1])])[entries]
