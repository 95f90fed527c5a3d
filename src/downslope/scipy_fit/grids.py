"""Coordinates from `np.meshgrid`, for a function that flattens the image which it computes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from downslope.problem.agreement import same_but_for_rounding


class Grid(NamedTuple):
    """As a list of `points`, a grid has a row for each value of `ydata`, like any other data."""

    function: Callable[..., Any]
    coordinates: np.ndarray  # The first axis is that of the dimensions.

    @classmethod
    def of(cls, function: Callable[..., Any], xdata: object, count: int) -> Self | None:
        if not isinstance(xdata, np.ndarray) or xdata.ndim < 3:
            return None
        return cls(function, xdata) if math.prod(xdata.shape[1:]) == count else None

    @property
    def points(self) -> np.ndarray:
        return self.coordinates.reshape(len(self.coordinates), -1)

    @np.errstate(all="ignore")
    def is_pointwise_at(self, params: ArrayLike) -> bool:
        """Return whether the function gives the same values for the points as for the grid."""
        try:
            on_grid, on_points = (
                np.ravel(self.function(x.copy(), *np.ravel(params)))
                for x in (self.coordinates, self.points)
            )
            return on_grid.shape == on_points.shape and same_but_for_rounding(on_grid, on_points)
        except Exception:  # It needs the grid, or else the fit will show the error.
            return False
