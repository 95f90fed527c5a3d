"""The first centres, from a sample: by k-means++ (Arthur and Vassilvitskii, 2007), or spectral."""

import numpy as np
import scipy

from downslope.graph.nodes import ONE
from downslope.methods.kmeans.assignment import ClusterData
from downslope.methods.kmeans.model import coordinates
from downslope.methods.kmeans.points import nearest

type Points = np.ndarray | scipy.sparse.csr_array

# k-means++ draws one centre at a time. Adding this share in each round needs only log(k) rounds,
# and swaps mend the few places that get two centres.
_GROWTH = 0.5
_SPARE_COMPONENTS, _POWER_ITERATIONS = 4, 8


def draw_centres(sample: ClusterData, rng: np.random.Generator, spread: bool) -> np.ndarray:
    """Draw rows by weight and, to `spread` them, by squared distance from the earlier ones."""
    objective, k = sample.objective, sample.k
    theta, weights = objective.parameters.start, _weights(sample)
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
        points = _points(sample, np.argpartition(keys, -count)[-count:])
        centres[drawn : drawn + count] = _dense(points)
        drawn += count
    return centres


def spectral_centres(sample: ClusterData, rng: np.random.Generator) -> np.ndarray | None:
    """Divide the rows in the space of their first k − 1 principal components, and return the means.

    The clusters' means span that space, and it leaves out nearly all the noise (Vempala and Wang,
    2004). Rows go to the nearest of k corners that a pivoted QR factorisation picks (Damle, Minden
    and Ying, 2019). Returns None if a cluster would be empty.
    """
    X, k, weights = _points(sample, np.arange(sample.count)), sample.k, _weights(sample)
    shares = (weights / weights.sum())[:, None]
    roots, dtype = np.sqrt(shares), np.result_type(X.dtype, np.float32)  # So X is not converted.

    def times_gram(vectors: np.ndarray) -> np.ndarray:
        """Multiply by the weighted products of the centred rows."""
        centred = roots * (vectors - roots * (roots.T @ vectors))
        product = X @ (X.T @ centred.astype(dtype))
        return roots * (product - shares.T @ product)

    basis = rng.normal(size=(sample.count, k + _SPARE_COMPONENTS))
    for _ in range(_POWER_ITERATIONS):
        basis = np.linalg.qr(times_gram(basis)).Q
    components = basis @ np.linalg.eigh(basis.T @ times_gram(basis)).eigenvectors[:, :-k:-1]
    embedded = np.hstack([roots, components])
    corners = scipy.linalg.qr(embedded.T, mode="r", pivoting=True)[1][:k]
    labels = (embedded @ scipy.linalg.polar(embedded[corners].T)[0]).argmax(1)
    members = shares * (labels[:, None] == np.arange(k))
    if not members.any(0).all():
        return None
    return (X.T @ (members / members.sum(0)).astype(dtype)).T.astype(float)


def _weights(sample: ClusterData) -> np.ndarray:
    objective = sample.objective
    if objective.graph.weight is ONE:
        return np.ones(sample.count)
    return objective.by_row([objective.graph.weight], objective.parameters.start)[0]


def _points(sample: ClusterData, positions: np.ndarray) -> Points:
    columns = sample.objective.rows.columns
    return coordinates([columns[name][positions] for name in sample.objective.model.shapes])


def _dense(points: Points) -> np.ndarray:
    return points if isinstance(points, np.ndarray) else points.toarray()
