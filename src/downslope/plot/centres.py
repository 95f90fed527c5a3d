"""Clusters, with their centres and the paths that the centres took."""

from collections.abc import Callable

import numpy as np
from scipy.spatial.distance import cdist

from downslope.plot import style
from downslope.plot.observations import Observations
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, Labels, Values, named_results, point_near
from downslope.problem.model import Model

_MAX_COLUMNS = 4096  # Wider rows, which are sparse as a rule, are not made dense for a picture.
_MAX_NUMBERED = 30
_MAX_ROWS_FOR_AXES = 500  # Enough to find two leading directions, and quick for any width.


def centres_name(model: Model, width: int) -> str | None:
    """Return the name of the parameter that holds the centres, one in each row."""
    if model.loss.target != "none" or width > _MAX_COLUMNS:
        return None
    shapes = {name: shape for name, (_, shape) in model.parameters.places.items()}
    return next((name for name, x in shapes.items() if len(x) == 2 and x[1] == width), None)


def clusters(
    fit: FitLike,
    *others: FitLike,
    data: object = None,
    ax: Axes = None,
    truth: Values | None = None,
    labels: Labels = None,
) -> Axes:
    """Draw the rows coloured by their nearest centre, and each centre with its path.

    More than two columns are shown along the rows' first two principal components.
    """
    shown = named_results((fit, *others), ["centres"] if not others and not labels else labels)
    seen = Observations.of(fit, data)
    name = centres_name(seen.model, seen.width)
    if name is None:
        raise ValueError(
            'Clusters need a fit with loss="model" and a parameter of shape (clusters, columns).'
        )
    titles, columns = zip(*seen.features(), strict=True)
    points = np.column_stack(columns)[:: style.stride_for(seen.rows.count)]
    project, titles = _projection(points, titles)
    centres = seen.model.parameters.named(fit.result.solution.theta)[name]
    nearest = cdist(points, centres).argmin(1)

    ax = style.axes_or_new(ax)
    places = project(points, nearest)
    for cluster in range(len(centres)):
        look = {"color": style.colour(cluster), "marker": style.marker(cluster)}
        x, y = places[nearest == cluster].T
        style.dots(ax, x, y, **look)
    for position, (label, result) in enumerate(shown):
        layout, record = result.model.parameters, result.solution.history
        ends = layout.named(result.solution.theta)[name]
        numbers = np.arange(len(ends))
        if record is not None:
            routes = project(layout.named(record.theta)[name], numbers)
            thickness = 1 if len(routes) < 100 else 0.3
            dashes = style.line_style(position)["linestyle"]
            ax.plot(*routes.transpose(2, 0, 1), color="black", lw=thickness, linestyle=dashes)
            look = {"color": "black", "fillstyle": "none", "label": "" if position else "start"}
            ax.plot(*routes[0].T, "o", markersize=6, **look)
        look = {"marker": style.marker(position - 1), "color": "black", "mec": "white"}
        ax.plot(*project(ends, numbers).T, ls="", ms=11, label=style.entry(label), **look)
    if len(centres) <= _MAX_NUMBERED:
        for cluster, place in enumerate(project(centres, np.arange(len(centres)))):
            look = {"textcoords": "offset points", "weight": "bold"}
            ax.annotate(str(cluster), place, (7, 7), path_effects=style.HALO, **look)
    if truth is not None:
        known = seen.model.parameters.named(point_near(fit.result, truth))[name]
        ax.plot(*project(known, cdist(known, centres).argmin(1)).T, label="truth", **style.TRUTH)
    note = style.sample_note(len(points), seen.total or seen.rows.count)
    return style.finish(ax, titles[0], titles[1], note)


def _projection(
    points: np.ndarray, titles: tuple[str, ...]
) -> tuple[Callable[[np.ndarray, np.ndarray], np.ndarray], tuple[str, ...]]:
    """Return a map from points and their clusters to the page, and the axes' titles."""
    if len(titles) == 1:
        return (lambda x, k: np.stack(np.broadcast_arrays(x[..., 0], k), -1)), (*titles, "cluster")
    if len(titles) == 2:
        return (lambda x, _: x), titles
    few = points[:: 1 + len(points) // _MAX_ROWS_FOR_AXES]
    middle = few.mean(0)
    # With the middle as one more row, there are two directions even for a single point.
    directions = np.linalg.svd(np.vstack([few, middle]) - middle, full_matrices=False)[2][:2]
    titles = ("first principal component", "second principal component")
    return (lambda x, _: (x - middle) @ directions.T), titles
