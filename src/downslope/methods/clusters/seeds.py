"""First centres, drawn from a sample of the rows."""

from __future__ import annotations

import numpy as np

from downslope.data.rows import is_sparse
from downslope.methods.clusters.model import coordinates
from downslope.methods.clusters.survey import Cloud

# k-means++ draws one centre at a time. Drawing this share more in each round needs only log(k)
# rounds, and swaps mend the few places that get two.
_GROWTH = 0.5


def draw_centres(sample: Cloud, rng: np.random.Generator, spread: bool) -> np.ndarray:
    """Rows drawn by weight and, to `spread` them, by squared distance from the earlier ones."""
    objective, k = sample.objective, sample.k
    (weights,) = objective.by_row([objective.graph.weight], objective.parameters.start)
    chances, distances = weights, np.empty(sample.count)
    centres, drawn = np.empty((k, sample.point.width)), 0
    while drawn < k:
        count = min(max(int(_GROWTH * drawn), 1), k - drawn) if spread else k
        # The largest of these keys are a draw without replacement.
        keys = chances / rng.exponential(size=sample.count)
        chosen = np.argpartition(keys, -count)[-count:]
        centres[drawn : drawn + count] = _points(sample, chosen)
        drawn += count
        if drawn < k:
            centres[drawn:] = centres[0]  # Repeats change no distance, and keep one kernel.
            chances = weights * sample.write(sample.graphs.distance, centres, distances)
    return centres


def _points(sample: Cloud, positions: np.ndarray) -> np.ndarray:
    columns = sample.objective.rows.columns
    points = coordinates([columns[name][positions] for name in sample.objective.model.shapes])
    return points.toarray() if is_sparse(points) else points
