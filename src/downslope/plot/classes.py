"""A classifier over its data: its curve, its boundary, or its table of mistakes."""

import numpy as np
from matplotlib.colors import ListedColormap

from downslope.plot import scales, style
from downslope.plot.observations import Observations
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, Labels, Values, overlays
from downslope.results import prediction
from downslope.results.result import Result

_GRID = 200  # Points along each side of the plane, for a boundary without visible corners.
_MAX_CLASSES_NAMED = 20
Shown = list[tuple[str, Result]]


def classifier(
    fit: FitLike,
    *others: FitLike,
    data: object = None,
    y: object = None,
    ax: Axes = None,
    truth: Values | None = None,
    labels: Labels = None,
    logx: bool | None = None,
) -> Axes:
    """Draw for one column the curve, for two the boundary, and for more the confusion matrix.

    The title gives the accuracy of each fit, and of the `truth`, on the rows shown.
    """
    shown = overlays((fit, *others), labels, truth)
    if any(result.model.classes is None for _, result in shown):
        raise ValueError("This picture needs a loss of classes, such as 'logit' or 'softmax'.")
    seen = Observations.of(fit, data, y)
    if seen.y.size != seen.rows.count:
        raise ValueError("This picture needs one class for each row.")
    actual = seen.y.ravel().round().astype(np.intp)
    chosen = [_scores(result, seen.data()).argmax(1) for _, result in shown]
    accuracies = [
        f"{np.mean(each == actual):.1%}"
        + (f" ({style.printable(name, 30)})" if len(shown) > 1 else "")
        for (name, _), each in zip(shown, chosen, strict=True)
    ]
    ax = style.axes_or_new(ax)
    is_plain = not seen.groups and not seen.model.needs_all_rows
    if is_plain and seen.width in (1, 2) and len(_classes(seen)) <= len(style.COLOURS):
        x = seen.features()[0].values
        if seen.width == 1 and (scales.suits_log_x(x) if logx is None else logx):
            scales.set_log_scale(ax, "x", x)
        titles = (_curves if seen.width == 1 else _boundaries)(seen, shown, actual, ax)
    else:
        titles = _confusion(seen, actual, chosen[0], ax)
    accuracy = "Accuracy " + ", ".join(accuracies)
    if seen.are_fitted:
        accuracy += " on the training rows"
    return style.finish(ax, *titles, accuracy, seen.note)


def _classes(seen: Observations) -> tuple:
    return seen.model.classes or ()


def _scores(result: Result, data: object) -> np.ndarray:
    """Return a score for each class. The highest in a row is the class chosen."""
    output = prediction.predict(result, data)
    if result.model.loss.target == "classes":
        return output
    margin = output.ravel() - result.model.loss.class_boundary
    return np.column_stack([-margin, margin])


def _dots_by_class(
    seen: Observations, actual: np.ndarray, ax: Axes, x: np.ndarray, y: np.ndarray
) -> None:
    stride = style.stride_for(len(actual))
    for code, label in enumerate(_classes(seen)):
        members = np.flatnonzero(actual == code)[::stride]
        look = {"color": style.colour(code), "marker": style.marker(code)}
        name = style.entry(f"{seen.model.target} = {label}")
        style.dots(ax, x[members], y[members], label=name, **look)


def _curves(seen: Observations, shown: Shown, actual: np.ndarray, ax: Axes) -> tuple[str, str]:
    ((title, x),) = seen.features()
    places, classes = seen.along(x, ax.xaxis), _classes(seen)
    data = seen.data_at(places[:, None])
    is_softmax = seen.model.loss.target == "classes"
    has_chances = all(result.model.loss.is_likelihood for _, result in shown)
    # Under softmax each class has a row of dots beneath the curves.
    heights = -0.05 * (1 + actual) if is_softmax else seen.y.ravel()
    _dots_by_class(seen, actual, ax, x, heights if has_chances else 2 * heights - 1)
    for position, (name, result) in enumerate(shown):
        values = (prediction.probability if has_chances else prediction.predict)(result, data)
        for code, line in enumerate(values.reshape(len(places), -1).T):
            look = style.line_style(position) | {"color": style.colour(code)}
            if not is_softmax:
                look["color"] = style.colour(position + 2) if position else "black"
            is_named = code == 0 and (len(shown) > 1 or not is_softmax)
            ax.plot(places, line, label=style.entry(name) if is_named else "", **look)
    if not is_softmax:
        ax.axhline(0.5 if has_chances else 0, color=style.GREY, lw=0.6)
    which = "each class" if is_softmax else f"{seen.model.target} = {classes[1]}"
    return title, f"{'probability' if has_chances else 'score'} of {which}"


def _boundaries(seen: Observations, shown: Shown, actual: np.ndarray, ax: Axes) -> tuple[str, str]:
    across, up = seen.features()
    _dots_by_class(seen, actual, ax, across.values, up.values)
    left, right, bottom, top = ax.axis()
    grid = np.meshgrid(np.linspace(left, right, _GRID), np.linspace(bottom, top, _GRID))
    data, count = seen.data_at(np.stack(grid, -1).reshape(-1, 2)), len(_classes(seen))
    for position, (name, result) in enumerate(shown):
        scores = _scores(result, data).T.reshape(-1, _GRID, _GRID)
        dashes = style.line_style(position)["linestyle"]
        for code in range(1, len(scores)):  # The first class borders only on the others.
            lead = np.ma.masked_invalid(scores[code] - np.delete(scores, code, 0).max(0))
            if lead.count() and lead.min() < 0 < lead.max():
                ax.contour(*grid, lead, [0], colors="black", linewidths=1.2, linestyles=dashes)
        ax.plot([], [], color="black", linestyle=dashes, label=style.entry(name))
        if position == 0:
            winner = np.ma.masked_where(np.isnan(scores).any(0), scores.argmax(0))
            tints = {"cmap": ListedColormap(style.COLOURS[:count]), "vmin": 0, "vmax": count - 1}
            ax.pcolormesh(*grid, winner, alpha=0.12, zorder=0, rasterized=True, **tints)
    return across.title, up.title


def _confusion(
    seen: Observations, actual: np.ndarray, chosen: np.ndarray, ax: Axes
) -> tuple[str, str]:
    classes = _classes(seen)
    counts = np.zeros((len(classes), len(classes)), int)
    np.add.at(counts, (actual, chosen), 1)
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="share of the observed class")
    if len(classes) <= _MAX_CLASSES_NAMED:
        is_crowded = sum(len(str(each)) for each in classes) > 40
        slant = {"rotation": 45, "ha": "right"} if is_crowded else {}
        style.name_ticks(ax.xaxis, range(len(classes)), classes, **slant)
        style.name_ticks(ax.yaxis, range(len(classes)), classes)
        for row, column in np.argwhere(counts):
            ink = "white" if shares[row, column] > 0.5 else "black"
            look = {"ha": "center", "va": "center", "size": min(10, 80 / len(classes))}
            ax.text(column, row, f"{counts[row, column]:,}", color=ink, **look)
    return f"predicted {seen.model.target}", f"observed {seen.model.target}"
