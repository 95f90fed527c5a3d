import pickle
import tracemalloc

import numpy as np
import pandas as pd
import public_data
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist
from sklearn import cluster
from sklearn.datasets import make_blobs
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

import downslope as ds

X, GROUPS = make_blobs(6000, 4, centers=6, center_box=(-30, 30), random_state=0)
MEANS = np.array([X[rows].mean(0) for rows in np.equal.outer(range(6), GROUPS)])
INERTIA = ((X - MEANS[GROUPS]) ** 2).sum()


def excused(_):
    names = (f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse"))
    return dict.fromkeys(names, "Repeated rows change the random start, and so the labels' order.")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@parametrize_with_checks([ds.KMeans()], expected_failed_checks=excused)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def streamed(chunks, k=6, **options):
    model = ds.KMeans(k, **options)
    for chunk in chunks:
        model.partial_fit(chunk)
    return model


@pytest.mark.parametrize(
    "form",
    [np.asarray, np.asfortranarray, pd.DataFrame, scipy.sparse.csr_array, scipy.sparse.coo_matrix],
)
def test_every_form_of_the_data_gives_the_groups(form):
    data = form(X)
    model = ds.KMeans(6).fit(data)
    distances = cdist(X, model.cluster_centers_)
    assert adjusted_rand_score(model.labels_, GROUPS) == 1
    assert model.inertia_ == pytest.approx(INERTIA) == -model.score(data)
    np.testing.assert_array_equal(model.labels_, distances.argmin(1))
    np.testing.assert_array_equal(model.predict(data), model.labels_)
    np.testing.assert_allclose(model.transform(data), distances, rtol=1e-9)


@pytest.mark.parametrize(
    ("form", "dtype", "scale", "offset"),
    [
        (np.asarray, np.float32, 1, 1e5),
        (np.asarray, np.float32, 1e25, 0),
        (np.asarray, np.float32, 1e-25, 0),
        (np.asarray, np.float64, 1, 1e12),
        (np.asarray, np.float64, 1e-120, 0),
        (scipy.sparse.csr_array, np.float64, 1, 1e9),
        (scipy.sparse.csr_array, np.float32, 1, 1e5),
    ],
)
def test_units_and_offsets_cost_no_accuracy(form, dtype, scale, offset):
    rows = (scale * X + offset).astype(dtype)
    model = ds.KMeans(6).fit(form(rows))
    distances, expected = model.transform(form(rows)), cdist(rows, model.cluster_centers_)
    assert model.cluster_centers_.dtype == distances.dtype == dtype
    assert adjusted_rand_score(model.labels_, GROUPS) == 1
    assert model.inertia_ / scale**2 == pytest.approx(INERTIA, rel=1e-3)
    np.testing.assert_allclose(distances, expected, rtol=1e-5)


def test_a_float32_fill_value_gets_a_cluster_of_its_own():
    rows = np.vstack([X, np.full(4, 9.97e36)]).astype(np.float32)
    assert ds.KMeans(7).fit(rows).inertia_ == pytest.approx(INERTIA, rel=1e-4)


def test_letters_are_clustered_better_than_by_scikit_learn():
    path = public_data.FOLDER / "tables" / "letter.parquet"
    if not path.exists():
        pytest.skip(f"{path} is absent")
    rows = pd.read_parquet(path).select_dtypes("number").to_numpy(float)[:, :16]
    with threadpool_limits(1):
        ours, theirs = (
            [kind(26, random_state=seed).fit(rows).inertia_ for seed in range(5)]
            for kind in (ds.KMeans, cluster.KMeans)
        )
    assert np.mean(ours) < np.mean(theirs)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_no_cluster_is_empty_among_duplicates(form):
    rows = np.full((50_000, 4), 0.1)
    rows[[3, 17, 20_001, 20_002, 49_999]] = X[:5]
    model = ds.KMeans(6).fit(form(rows))
    assert sorted(np.bincount(model.labels_)) == [1, 1, 1, 1, 1, 49_995]
    with pytest.warns(ConvergenceWarning, match="distinct rows, 6, .* clusters, 8"):
        assert ds.KMeans(8).fit(form(rows)).inertia_ == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("options", [{"max_iter": 1}, {"method": ds.SGD(0.05)}, {}])
def test_no_cluster_is_empty_after_a_start_far_from_the_rows(options):
    start = np.vstack([X[:2], np.full((4, 4), 1e6)])
    assert set(ds.KMeans(6, init=start, **options).fit(X).labels_) == set(range(6))


def test_weights_act_as_repeats():
    repeats = np.random.default_rng(0).integers(4, size=len(X))
    repeated = ds.KMeans(6).fit(np.repeat(X, repeats, 0))
    weighted = ds.KMeans(6).fit(X, sample_weight=repeats)
    assert weighted.inertia_ == pytest.approx(repeated.inertia_)
    assert weighted.score(X, sample_weight=repeats) == pytest.approx(-repeated.inertia_)
    assert cdist(weighted.cluster_centers_, repeated.cluster_centers_).min(1).max() < 1e-9


def test_rows_without_weight_attract_no_centre():
    weights = np.zeros(len(X))
    weights[:6] = 1
    centres = ds.KMeans(6).fit(X, sample_weight=weights).cluster_centers_
    assert cdist(X[:6], centres).min(1).max() < 1e-9


@pytest.mark.parametrize("options", [{"max_iter": 1}, {"tol": 0}, {"tol": 1e3}])
def test_a_given_start_means_what_it_does_in_scikit_learn(options):
    ours, theirs = (
        kind(6, init=MEANS + 3, **options).fit(X) for kind in (ds.KMeans, cluster.KMeans)
    )
    np.testing.assert_allclose(ours.cluster_centers_, theirs.cluster_centers_)
    assert ours.n_iter_ == theirs.n_iter_


@pytest.mark.parametrize(
    "init", ["random", X[:6].tolist(), lambda X, n_clusters, random_state: X[:n_clusters]]
)
def test_every_kind_of_start_finds_the_groups(init):
    assert ds.KMeans(6, init=init).fit(X).inertia_ == pytest.approx(INERTIA)


def test_seeds_repeat_and_more_attempts_keep_the_best():
    noise = np.random.default_rng(0).random((3000, 4))
    first, again, other = (ds.KMeans(12, random_state=x).fit(noise).inertia_ for x in (1, 1, 2))
    assert first == again != other
    assert ds.KMeans(12, random_state=1, n_init=10).fit(noise).inertia_ < first


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_a_hand_set_method_takes_its_own_steps(form):
    method = ds.SGD(0.5, batch_size=len(X), epochs=1)
    start = MEANS + 1
    expected = start - np.bincount(GROUPS)[:, None] / len(X)
    model = ds.KMeans(6, init=start, method=method).fit(form(X))
    np.testing.assert_allclose(model.cluster_centers_, expected)
    assert model.score(X) == pytest.approx(-model.inertia_)
    before = model.inertia_
    assert INERTIA < model.partial_fit(form(X)).inertia_ < before


def test_cells_stored_in_pieces_are_added_up():
    whole = scipy.sparse.csr_array(X)
    parts = (np.repeat(whole.data / 2, 2), np.repeat(whole.indices, 2), 2 * whole.indptr)
    pieces = scipy.sparse.csr_array(parts, X.shape)
    assert ds.KMeans(6).fit(pieces).inertia_ == pytest.approx(INERTIA)
    assert pieces.nnz == 2 * X.size


def test_wide_sparse_rows_need_little_more_memory_than_their_centres():
    narrow, columns = scipy.sparse.csr_array(X), np.array([5, 70_000, 70_001, 999_999])
    parts = (narrow.data, columns[narrow.indices], narrow.indptr.astype(np.int64))
    wide = scipy.sparse.csr_array(parts, (len(X), 1_000_000))
    tracemalloc.start()
    model = ds.KMeans(6).fit(wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * model.cluster_centers_.nbytes
    assert model.inertia_ == pytest.approx(INERTIA)
    np.testing.assert_allclose(model.transform(wide), cdist(X, model.cluster_centers_[:, columns]))
    assert -streamed([wide[:3000], wide[3000:]]).score(wide) == pytest.approx(INERTIA)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rows_are_neither_copied_nor_kept(dtype):
    rows = make_blobs(400_000, 16, centers=6, random_state=0)[0].astype(dtype)
    ds.KMeans(6).fit(rows)
    tracemalloc.start()
    model = ds.KMeans(6).fit(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * model.labels_.nbytes
    assert len(pickle.dumps(model.partial_fit(rows[:5000]))) < model.labels_.nbytes + 20_000


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("order", [np.arange(len(X)), np.argsort(GROUPS), np.argsort(X[:, 0])])
def test_a_stream_in_any_order_finds_the_groups(form, order):
    model = streamed(map(form, np.split(X[order], 40)))
    assert -model.score(X) == pytest.approx(INERTIA, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_a_stream_follows_a_change_of_scale(scale):
    rows = np.vstack([X, scale * X])
    model = streamed(np.split(rows, 60), k=7)
    assert (
        -model.score(rows) < 1.01 * cluster.KMeans(7, n_init=5, random_state=0).fit(rows).inertia_
    )


def test_a_stream_takes_single_rows_and_weights_and_survives_pickling():
    model = streamed([X[:100], *X[100:200, None]])
    copy = pickle.loads(pickle.dumps(model))
    for each in (model, copy):
        each.partial_fit(X[200:400], sample_weight=np.full(200, 3.0))
    np.testing.assert_array_equal(model.cluster_centers_, copy.cluster_centers_)
    weights, owners = np.repeat([1, 3], 200), model.predict(X[:400])
    means = [np.average(X[:400][owners == x], 0, weights[owners == x]) for x in range(6)]
    np.testing.assert_allclose(model.cluster_centers_, means)


def test_a_frames_names_are_checked():
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = ds.KMeans(2).set_output(transform="pandas").fit(frame)
    assert list(model.transform(frame)) == ["kmeans0", "kmeans1"]
    for call in (model.predict, model.partial_fit):
        with pytest.raises(ValueError, match="feature names"):
            call(frame[list("dcba")])


def test_a_grid_search_over_a_pipeline_runs_in_workers():
    pipeline = make_pipeline(StandardScaler(), ds.KMeans())
    search = GridSearchCV(pipeline, {"kmeans__n_clusters": [2, 6]}, cv=2, n_jobs=2).fit(X)
    assert adjusted_rand_score(search.predict(X), GROUPS) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 0}, "n_clusters"),
        ({"n_clusters": 11}, "11 clusters need as many rows"),
        ({"init": "best"}, "init"),
        ({"init": X[:3]}, r"init has shape \(3, 4\)"),
        ({"init": np.full((8, 4), np.nan)}, "init contains NaN"),
        ({"max_iter": 0}, "max_iter"),
        ({"tol": -1}, "tol"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(ValueError, match=message):
        ds.KMeans(**options).fit(X[:10])


@pytest.mark.parametrize("k", [2, 3])
def test_topics_are_found_from_any_seed(k):
    rng = np.random.default_rng(0)
    common = 1 / np.arange(1, 2001) / np.sum(1 / np.arange(1, 2001))
    chances = [(common + rng.permutation(common)) / 2 for _ in range(k)]
    topics = np.arange(100 * k) % k
    counts = scipy.sparse.csr_array(np.array([rng.multinomial(20, chances[x]) for x in topics]))
    X = TfidfTransformer().fit_transform(counts)
    for seed in range(20):
        assert adjusted_rand_score(topics, ds.KMeans(k, random_state=seed).fit_predict(X)) > 0.8
