"""k-means beside scikit-learn and FAISS. Every peer also labels the rows, as `fit` does."""

from functools import partial

import faiss
import numpy as np
from sklearn.cluster import KMeans, MiniBatchKMeans
from sklearn.datasets import load_digits, load_iris, load_wine, make_blobs
from sklearn.metrics import pairwise_distances_argmin

import downslope as ds
from benchmarks.harness import Row, race, timed

AS_GOOD = 1e-3  # Of the inertia.


def blobs(rows, columns, clusters, spread=1.0, dtype=np.float64):
    X, _ = make_blobs(rows, columns, centers=clusters, cluster_std=spread, random_state=0)
    return X.astype(dtype)


def inertia(X, centres):
    centres = np.asarray(centres, float)
    return float(((X - centres[pairwise_distances_argmin(X.astype(float), centres)]) ** 2).sum())


def by_estimator(X, k, estimator, **options):
    return estimator(k, random_state=0, **options).fit(X).cluster_centers_


def by_faiss(X, k):
    X = np.asarray(X, np.float32)
    model = faiss.Kmeans(X.shape[1], k, min_points_per_centroid=1)
    model.train(X)
    model.assign(X)
    return model.centroids


def fit_row(job, X, k, target=None, peers=("KMeans", "MiniBatchKMeans", "FAISS")):
    known = {
        "KMeans": partial(by_estimator, X, k, KMeans),
        "KMeans, n_init=10": partial(by_estimator, X, k, KMeans, n_init=10),
        "MiniBatchKMeans": partial(by_estimator, X, k, MiniBatchKMeans, batch_size=4096),
        "FAISS": partial(by_faiss, X, k),
    }
    ours, chosen = partial(by_estimator, X, k, ds.KMeans), {name: known[name] for name in peers}
    return race(f"k-means, {job}", ours, chosen, partial(inertia, X), AS_GOOD, target)


def predict_row(job, X, k):
    ours = ds.KMeans(k).fit(X)
    theirs = KMeans(k, init=ours.cluster_centers_, max_iter=1).fit(X[: 20 * k])
    theirs.cluster_centers_ = ours.cluster_centers_
    for rows in (X, X[:1]):
        mine, peer = timed(partial(ours.predict, rows)), timed(partial(theirs.predict, rows))
        agree = np.mean(mine.result == peer.result) > 0.9999
        name = f"k-means predict, {len(rows):,} x {job}"
        yield Row(name, mine.best, "KMeans", peer.best, agree, mine.first)


def streamed(X, k, estimator):
    model = estimator(k, random_state=0)
    for chunk in np.split(X, len(X) // 1000):
        model.partial_fit(chunk)
    return model.cluster_centers_


def rows():
    million = blobs(1_000_000, 16, 64)
    yield fit_row("1M x 16, 64 distinct clusters", million, 64, 10)
    yield fit_row("1M x 16, 64 overlapping clusters", blobs(1_000_000, 16, 64, 4.0), 64, 10)
    yield fit_row("1M x 16, 64 clusters, float32", million.astype(np.float32), 64, 10)
    yield fit_row("1M x 2, 3 clusters", blobs(1_000_000, 2, 3), 3, 2)
    yield fit_row("100,000 x 16, 1,000 clusters", blobs(100_000, 16, 1000, dtype=np.float32), 1000)
    yield fit_row("20,000 x 784, 10 clusters", blobs(20_000, 784, 10, 30.0, np.float32), 10)
    yield fit_row("100,000 x 16 of noise, 64", np.random.default_rng(0).random((100_000, 16)), 64)
    small = ("KMeans", "KMeans, n_init=10")
    yield fit_row("10,000 x 8, 20 clusters", blobs(10_000, 8, 20, 2.0), 20, 1, small)
    yield fit_row("digits, 10 clusters", load_digits().data, 10, 1, small)
    yield fit_row("iris, 3 clusters", load_iris().data, 3, 1, small)
    yield fit_row("wine, 3 clusters", load_wine().data, 3, 1, small)
    yield fit_row("500 x 10, 8 clusters", blobs(500, 10, 8), 8, 1, small)
    yield from predict_row("16, 64 clusters", million, 64)
    stream = million[:200_000]
    yield race(
        "k-means partial_fit, 200 chunks of 1,000 x 16",
        partial(streamed, stream, 64, ds.KMeans),
        {"MiniBatchKMeans": partial(streamed, stream, 64, MiniBatchKMeans)},
        partial(inertia, stream),
        AS_GOOD,
        target=1,
    )
