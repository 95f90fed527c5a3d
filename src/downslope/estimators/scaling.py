"""How a network scales its inputs and targets, in one fit or along a stream."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from downslope.data.rows import is_sparse
from downslope.problem.moments import Moments

# Running moments are slow to follow a stream whose scale jumps. So a chunk of enough rows, whose
# typical column is so many times larger or smaller, begins them anew.
_JUMP, _ENOUGH_ROWS = 20, 20


@dataclass(frozen=True)
class Scaling:
    """`(X - shift) * gain` has columns of ordinary size.

    A column that is mostly zeros keeps them, and is scaled by its other values: standardised,
    those would be outliers.
    """

    moments: Moments

    @classmethod
    def of(cls, X: Any, weights: np.ndarray | None, earlier: Scaling | None = None) -> Scaling:
        new = cls(Moments.of(X, weights))
        if earlier is None or (X.shape[0] >= _ENOUGH_ROWS and new._is_far_from(earlier)):
            return new
        return cls(earlier.moments + new.moments)

    def _is_far_from(self, other: Scaling) -> bool:
        mine, theirs = (x.moments.variance + x.moments.mean**2 for x in (self, other))
        in_use = (mine > 0) & (theirs > 0)
        ratio = np.sqrt(np.median(mine[in_use] / theirs[in_use])) if in_use.any() else 1
        return not 1 / _JUMP < ratio < _JUMP

    @cached_property
    def shift(self) -> np.ndarray:
        """What is taken from each column. It is smooth in the share of zeros, for streams' sake."""
        return np.maximum(2 * self.moments.filled - 1, 0) * self.moments.mean

    @cached_property
    def gain(self) -> np.ndarray:
        moments = self.moments
        return np.where(moments.varies, np.sqrt(moments.filled) / moments.scale, 0)

    @property
    def power(self) -> float:
        """The mean sum of squares of a scaled row."""
        moments = self.moments
        return float((moments.variance + (moments.mean - self.shift) ** 2) @ self.gain**2)

    def scaled_blocks(self, X: Any, dtype: Any) -> Any:
        """Return the input of a network from a Dask array."""
        if is_sparse(X._meta):
            return X.map_blocks(lambda block: self.table(block, dtype)["X"], meta=X._meta)
        return ((X - self.shift) * self.gain).astype(dtype)

    def table(self, X: Any, dtype: Any) -> dict[str, Any]:
        """Return the inputs of a network. Dense rows stay in place, and are scaled when read.

        The shift and gain are columns, not constants, so that other data needs no compiling.
        """
        if is_sparse(X):
            rows = scipy.sparse.csr_array(np.ones((X.shape[0], 1)))
            shifted = X - rows @ scipy.sparse.csr_array(self.shift[None])
            return {"X": (shifted @ scipy.sparse.diags_array(self.gain)).astype(dtype).tocsr()}
        numbers = {"shift": self.shift.astype(dtype), "gain": self.gain.astype(dtype)}
        return {"X": X} | {name: np.broadcast_to(x, X.shape) for name, x in numbers.items()}
