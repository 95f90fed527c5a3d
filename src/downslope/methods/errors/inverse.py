"""Inverts the Hessian over the entries that are free and the directions that the data resolve."""

from typing import NamedTuple

import numpy as np

from downslope.methods.solution import Information
from downslope.methods.trust_region.whitening import Spectrum


class Inverse(NamedTuple):
    """The pseudo-inverse of the Hessian is root @ root.T.

    Attributes:
        directions: The columns of `root`, in the coordinates of `Information.root`.
        null_space: The directions that the data cannot determine, of length 1 once multiplied by
            `scale`.
        undetermined: The entries that take part in those.
    """

    root: np.ndarray
    directions: np.ndarray
    null_space: np.ndarray
    scale: np.ndarray
    undetermined: np.ndarray


def pseudo_inverse(information: Information) -> Inverse:
    assert information.root is not None
    is_unused = information.is_unused & ~information.is_active
    free = ~information.is_active & ~is_unused
    root = information.root[:, free]
    spectrum = Spectrum(root, np.hypot.reduce(root, axis=0))
    resolved = spectrum.resolved(information.resolution)
    undetermined, scale = is_unused.copy(), np.ones(len(free))
    undetermined[free], scale[free] = spectrum.undetermined(information.resolution), spectrum.scale
    vectors = np.zeros((len(free), len(resolved)))
    vectors[free] = spectrum.right / spectrum.scale[:, None]
    return Inverse(
        vectors[:, resolved] / spectrum.values[resolved],
        spectrum.left[:, resolved],
        np.hstack([vectors[:, ~resolved], np.eye(len(free))[:, is_unused]]),
        scale,
        undetermined,
    )
