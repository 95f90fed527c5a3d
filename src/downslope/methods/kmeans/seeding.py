"""Draws the first centres from a sample, as in k-means++ (Arthur and Vassilvitskii, 2007)."""

import numpy as np

from downslope.data.rows import is_sparse
from downslope.graph.nodes import ONE
from downslope.methods.kmeans.assignment import ClusterData
from downslope.methods.kmeans.model import coordinates
from downslope.methods.kmeans.points import nearest

# k-means++ draws one centre at a time. Adding this share in each round needs only log(k) rounds,
# and swaps mend the few places that get two centres.
_GROWTH = 0.5


def draw_centres(sample: ClusterData, rng: np.random.Generator, spread: bool) -> np.ndarray:
    """Draw rows by weight and, to `spread` them, by squared distance from the earlier ones."""
    objective, k = sample.objective, sample.k
    theta, weight = objective.parameters.start, objective.graph.weight
    weights = np.ones(sample.count) if weight is ONE else objective.by_row([weight], theta)[0]
    distances = np.ones(sample.count)
    measure = objective.sums([nearest(sample.point, k).squared_distance.node], [distances])
    centres, drawn = np.empty((k, sample.point.width)), 0
    while drawn < k:
        if drawn:
            centres[drawn:] = centres[0]  # Repeats change no distance, and let one kernel serve.
            measure(theta, centres=centres, origin=sample.origin)
        count = min(max(int(_GROWTH * drawn), 1), k - drawn) if spread else k
        # The largest of these keys are a draw without replacement.
        keys = weights * distances / rng.exponential(size=sample.count)
        centres[drawn : drawn + count] = _points(sample, np.argpartition(keys, -count)[-count:])
        drawn += count
    return centres


def _points(sample: ClusterData, positions: np.ndarray) -> np.ndarray:
    columns = sample.objective.rows.columns
    points = coordinates([columns[name][positions] for name in sample.objective.model.shapes])
    return points.toarray() if is_sparse(points) else points
