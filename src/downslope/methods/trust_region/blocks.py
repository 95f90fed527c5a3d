"""Newton's steps for a block-diagonal Hessian with a border, in time linear in the groups.

With A the shared parameters' part, D the groups' blocks and B the border between them, each group
is eliminated, which leaves the Schur complement A − Bᵀ·D⁻¹·B for the shared parameters.
"""

import math
from typing import NamedTuple, override

import numpy as np

from downslope.methods.trust_region.block_sums import BlockLayout, BlockSums
from downslope.methods.trust_region.quadratic import MIN_EIGENVALUE, QuadraticModel


class BlockMatrix(NamedTuple):
    shared: np.ndarray
    border: np.ndarray
    blocks: np.ndarray

    @classmethod
    def of(cls, sums: BlockSums[np.ndarray]) -> BlockMatrix:
        """Complete the upper triangles that were summed."""
        has_shared = sums.shared.ndim > 0
        shared = sums.shared if has_shared else np.zeros((0, 0))
        border = sums.border if has_shared else np.zeros((*sums.blocks.shape[:2], 0))
        shared, blocks = (np.triu(x) + np.triu(x, 1).mT for x in (shared, sums.blocks))
        return cls(shared, border, blocks)

    def scaled(self, shared: np.ndarray, local: np.ndarray) -> BlockMatrix:
        """Return the matrix with each row and column multiplied by a factor."""
        down, across = local[..., None], local[:, None]
        return BlockMatrix(
            self.shared * shared * shared[:, None],
            self.border * down * shared,
            self.blocks * down * across,
        )


class BlockModel(QuadraticModel):
    """A quadratic model whose Hessian, with a unit diagonal, is kept in parts."""

    def __init__(self, size: int, layout: BlockLayout) -> None:
        super().__init__(size, is_dense=False)
        self.layout, self.schur = layout, QuadraticModel(len(layout.shared))
        self.parts: BlockMatrix
        # The last factorisation: D⁻¹ and D⁻¹·B over the free entries, and the blocks' spectra.
        self.inverses = self.eliminated = self.eigenvalues = self.eigenvectors = np.zeros(0)

    def split(self, vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the shared entries, and a row for each group with zeros for what it lacks."""
        return vector[self.layout.shared], np.append(vector, vector.dtype.type(0))[
            self.layout.local
        ]

    def joined(self, shared: np.ndarray, local: np.ndarray) -> np.ndarray:
        """The inverse of `split`, for vectors or for matrices with entries on their first axis."""
        whole = np.zeros((len(self.theta) + 1, *shared.shape[1:]), shared.dtype)
        whole[self.layout.shared], whole[self.layout.local] = shared, local
        return whole[:-1]

    def set_hessian(self, parts: BlockMatrix) -> None:
        """Take H, and scale it to a unit diagonal."""
        diagonal = self.joined(parts.shared.diagonal(), parts.blocks.diagonal(0, 1, 2))
        self.sensitivity[:] = np.sqrt(abs(diagonal))
        self.scale[:] = self.sensitivity + (diagonal == 0)
        self.is_unused[:] = self.is_frozen[:] = (diagonal == 0) & (self.gradient == 0)
        self.parts = parts.scaled(*self.split(1 / self.scale))

    def dense_hessian(self) -> np.ndarray:
        shared, local, (corner, border, blocks) = self.layout.shared, self.layout.local, self.parts
        whole = np.zeros((len(self.theta) + 1,) * 2)
        whole[np.ix_(shared, shared)], whole[local[..., None], local[:, None]] = corner, blocks
        whole[local[..., None], shared] = whole[shared, local[..., None]] = border
        return whole[:-1, :-1]

    @override
    def times(self, step: np.ndarray) -> np.ndarray:
        (shared, local), (corner, border, blocks) = self.split(self.scale * step), self.parts
        top = corner @ shared + np.tensordot(local, border, 2)
        return self.joined(top, border @ shared + np.matvec(blocks, local)) * self.scale

    @override
    def factor(self, free: np.ndarray, damping: float, metric: np.ndarray) -> None:
        shared, local = self.split(free)
        corner, border, blocks = self.parts.scaled(shared, local)
        extra = self.split(np.square(math.sqrt(damping) * metric / self.scale))[1]
        diagonal = np.where(local, extra, 1)[..., None] * np.eye(local.shape[1])
        self.eigenvalues, self.eigenvectors = _eigh(blocks + diagonal)
        vectors = self.eigenvectors * local[..., None]
        reciprocals = 1 / np.maximum(self.eigenvalues, MIN_EIGENVALUE)
        self.inverses = (vectors * reciprocals[:, None]) @ vectors.mT
        self.eliminated = self.inverses @ border
        self.schur.hessian[:] = corner - np.tensordot(border, self.eliminated, ([0, 1], [0, 1]))
        self.schur.factor(shared, damping, (metric / self.scale)[self.layout.shared])
        self.inflation = max(self.schur.inflation, reciprocals.max())

    @override
    def solve(self, vector: np.ndarray) -> np.ndarray:
        shared, local = self.split(vector / self.scale)
        top = self.schur.solve(shared - np.tensordot(local, self.eliminated, 2))
        return (
            self.joined(top, np.matvec(self.inverses, local) - self.eliminated @ top) / self.scale
        )


def _eigh(blocks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if blocks.shape[1] == 1:  # As for fixed effects. LAPACK would be called for each number.
        return blocks[:, 0], np.ones_like(blocks)
    values, vectors = np.linalg.eigh(blocks)
    return values, vectors
