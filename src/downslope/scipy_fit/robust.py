"""SciPy's robust losses, and the covariance that it gives for them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from downslope.api.fit import Fit
from downslope.graph import build
from downslope.graph.gradient import jacobian
from downslope.problem.rows.reading import TARGET, WEIGHTS


class RobustLoss(NamedTuple):
    """A function of the squared residual, and its first two derivatives."""

    value: Callable[[Any], Any]
    derivatives: Callable[[np.ndarray], Any]

    def by_row(self, prediction: object, target: object) -> Any:
        """Return each row's loss. `target` has two columns: y, and one over its scale."""
        return self.value(_scaled_residuals(prediction, target) ** 2)


_ROBUST = {
    "soft_l1": RobustLoss(
        lambda z: 2 * z / (np.sqrt(1 + z) + 1), lambda z: ((1 + z) ** -0.5, -0.5 * (1 + z) ** -1.5)
    ),
    "huber": RobustLoss(
        lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1),
        lambda z: (z.clip(1) ** -0.5, np.where(z <= 1, 0, -0.5 * z.clip(1) ** -1.5)),
    ),
    "cauchy": RobustLoss(np.log1p, lambda z: (1 / (1 + z), -1 / (1 + z) ** 2)),
    "arctan": RobustLoss(np.arctan, lambda z: (1 / (1 + z**2), -2 * z / (1 + z**2) ** 2)),
}


def robust_loss(keywords: Mapping[str, Any]) -> RobustLoss | None:
    loss = keywords.get("loss", "linear")
    if callable(loss):  # It returns its values and both derivatives.
        return RobustLoss(lambda z: loss(z)[0], lambda z: loss(z)[1:])
    if loss != "linear" and loss not in _ROBUST:
        raise ValueError(f"`loss` must be 'linear', one of {', '.join(_ROBUST)}, or a callable.")
    return _ROBUST.get(loss)


def _scaled_residuals(prediction: Any, target: Any) -> Any:
    return (prediction - target[:, 0]) * target[:, 1]


def robust_covariance(
    fit: Fit, loss: RobustLoss, scale: float, absolute_sigma: bool
) -> np.ndarray | None:
    """Return the pseudo-inverse of JᵀJ, with each row weighted by the loss's curvature there."""
    objective, theta = fit.objective, fit.result.solution.theta
    assert objective is not None
    graph = objective.graph
    by_variable = jacobian(graph.prediction, graph.variables)
    flat = build.flattened(by_variable, len(graph.prediction.shape))
    prediction, rows = objective.by_row([graph.prediction, flat], theta)
    target = objective.rows.columns[TARGET]
    is_used = objective.rows.columns.get(WEIGHTS, np.ones(len(target))) > 0
    squares = _scaled_residuals(prediction.ravel(), target)[is_used] ** 2
    first, second = loss.derivatives(squares)
    epsilon = np.finfo(float).eps
    curvature = np.maximum(first + 2 * second * squares, epsilon)
    weights = np.sqrt(curvature) * target[is_used, 1] * scale
    weighted = rows.reshape(len(target), -1)[is_used] * weights[:, None]
    spare = len(squares) - len(theta)
    if not np.isfinite(weighted).all() or (spare <= 0 and not absolute_sigma):
        return None
    inverse = np.linalg.pinv(weighted, rtol=epsilon * max(weighted.shape))
    variance = 1.0 if absolute_sigma else scale**2 * loss.value(squares).sum() / spare
    return variance * inverse @ inverse.T
