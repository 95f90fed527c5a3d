"""The path of a penalty: the coefficients and the cross-validated loss against its strength."""

from typing import Protocol

import numpy as np

from downslope.plot import style
from downslope.plot.style import Axes

_MAX_LINES = 200


class PathLike(Protocol):
    alpha_: float
    alphas_: np.ndarray
    coef_path_: np.ndarray
    scores_: np.ndarray
    scoring: object


def penalty_path(estimator: PathLike, ax: Axes = None) -> Axes:
    """Draw the path of a fitted `LinearRegressorCV` or `LinearClassifierCV`, on a pair of axes."""
    if not hasattr(estimator, "coef_path_"):
        raise TypeError("penalty_path takes a fitted LinearRegressorCV or LinearClassifierCV.")
    if ax is None:
        ax = style.new_axes(2, sharex=True, figsize=(style.SIZE[0], 1.5 * style.SIZE[1]))
    if np.size(ax) != 2:
        raise ValueError("ax must be a pair of axes: for the coefficients, and for the loss.")
    (upper, lower), alphas = np.ravel(ax), estimator.alphas_
    for each in (upper, lower):
        each.axvline(estimator.alpha_, color="black", linestyle=":", lw=1)
        if alphas.all():
            each.set_xscale("log")
        else:
            each.set_xscale("symlog", linthresh=alphas[alphas > 0].min(initial=1))
    _draw_coefficients(upper, estimator)
    _draw_scores(lower, estimator)
    return ax


def _draw_coefficients(ax: Axes, estimator: PathLike) -> None:
    """Name the coefficients that are largest at the chosen penalty; draw the next in grey."""
    width, alphas = estimator.coef_path_.shape[-1], estimator.alphas_
    path = estimator.coef_path_.reshape(len(alphas), -1)
    chosen = path[alphas.tolist().index(estimator.alpha_)]
    order = np.lexsort((-abs(path).max(0), -abs(chosen)))
    columns = getattr(estimator, "feature_names_in_", [f"x{i}" for i in range(width)])
    outputs = getattr(estimator, "classes_", range(path.shape[1] // width))
    named = len(style.COLOURS) - 1
    ax.plot(alphas, path[:, order[named:_MAX_LINES]], color=style.GREY, lw=0.6, alpha=0.5)
    for position, entry in enumerate(order[:named]):
        output, column = divmod(entry, width)
        name = (
            columns[column] if path.shape[1] == width else f"{columns[column]}: {outputs[output]}"
        )
        ax.plot(alphas, path[:, entry], label=style.entry(name), **style.line_style(position))
    count = f"{np.count_nonzero(chosen):,} of {len(chosen):,} coefficients are not zero"
    left_out = f"The largest {_MAX_LINES} are drawn" if len(chosen) > _MAX_LINES else ""
    style.finish(ax, "", "coefficient", f"At alpha = {estimator.alpha_:.3g}, {count}", left_out)


def _draw_scores(ax: Axes, estimator: PathLike) -> None:
    alphas, is_loss = estimator.alphas_, estimator.scoring is None
    values = -estimator.scores_ if is_loss else estimator.scores_
    mean, folds = values.mean(1), values.shape[1]
    ax.plot(alphas, mean, color=style.colour(0), marker=".", label=f"mean of {folds} folds")
    if folds > 1:
        error = values.std(1, ddof=1) / folds**0.5
        look = {"color": style.colour(0), "alpha": 0.2, "lw": 0, "label": "± one standard error"}
        ax.fill_between(alphas, mean - error, mean + error, **look)
    if is_loss and mean.max() > 10 * mean.min() > 0:
        ax.set_yscale("log")
    style.finish(ax, "alpha", f"{'loss' if is_loss else 'score'} on held-out rows")
