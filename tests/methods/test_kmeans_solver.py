import subprocess
import sys

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import public_data
import pytest
import scipy.sparse
from hypothesis import given, settings, strategies as st
from scipy.spatial.distance import cdist

import downslope as ds
from downslope.api.clusters import cluster
from downslope.methods.kmeans.lloyd import Lloyd


def k_means(X, centres):
    return ((X[:, None] - centres) ** 2).sum(2).min(1)


def three_groups():
    rng, angles = np.random.default_rng(0), np.linspace(np.pi / 6, 7 * np.pi / 6, 3)
    return np.vstack([[np.cos(s), np.sin(s)] + 0.2 * rng.normal(size=(50, 2)) for s in angles])


THREE_GROUPS_OPTIMUM = 0.0806194


def loss_of_groups(X, groups):
    return sum(((X[groups == x] - X[groups == x].mean(0)) ** 2).sum() for x in set(groups)) / len(X)


@pytest.mark.parametrize("case", public_data.index("clusters/reference.json"))
def test_public_sets_reach_their_reference(case):
    X = pd.read_csv(case["path"])[["x0", "x1"]].to_numpy(float)
    for rows in (X, X[np.argsort(X[:, 0])]):
        for seed in range(3):
            assert cluster(rows, case["k"], seed=seed).loss < 1.005 * case["mean_squared_distance"]


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_the_users_own_function_is_fitted_from_any_start(engine):
    X = three_groups()
    for seed in range(30):
        start = {"centres": np.random.default_rng(seed).normal(size=(3, 2))}
        fit = ds.fit(k_means, X, init=start, loss="model", method=Lloyd(), engine=engine)
        assert fit.status == "converged"
        assert fit.loss == pytest.approx(THREE_GROUPS_OPTIMUM, rel=1e-6)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (lambda X, centres: abs(X[:, None] - centres).sum(2).min(1), {}),
        (k_means, {"penalty": ds.L2(0.1, on="centres")}),
        (k_means, {"bounds": {"centres": (0, 1)}}),
    ],
)
def test_other_objectives_are_refused(model, options):
    start = {"centres": np.eye(2)}
    with pytest.raises(ValueError, match="Lloyd fits only"):
        ds.fit(model, three_groups(), init=start, loss="model", method=Lloyd(), **options)


def test_the_history_leads_from_the_start_to_the_centres():
    X = three_groups()
    problem = ds.Problem(k_means, X, init={"centres": X[:3]}, loss="model")
    fit = problem.fit(Lloyd())
    path = fit.history.params["centres"]
    assert list(fit.history.step) == list(range(fit.steps + 1))
    np.testing.assert_array_equal(path[0], X[:3])
    np.testing.assert_array_equal(path[-1], fit.params["centres"])
    assert fit.history.loss[0] == pytest.approx(k_means(X, X[:3]).mean())
    slope = problem.gradient({"centres": X[:3]})["centres"]
    assert fit.history.gradient_norm[0] == pytest.approx(np.linalg.norm(slope))


def test_a_budget_or_a_callback_ends_the_fit():
    X = np.random.default_rng(0).random((2000, 2))
    problem = ds.Problem(k_means, X, init={"centres": X[:3]}, loss="model")
    short, stopped = problem.fit(Lloyd(steps=2)), problem.fit(Lloyd(), callback=lambda fit: True)
    assert (short.status, short.steps, stopped.status, stopped.steps) == ("budget", 2, "stopped", 1)
    owners = cdist(X, X[:3]).argmin(1)
    np.testing.assert_allclose(
        stopped.params["centres"], [X[owners == x].mean(0) for x in range(3)]
    )
    assert short.loss == pytest.approx(k_means(X, short.params["centres"]).mean())


def test_small_distant_groups_that_every_sample_misses_are_found():
    rng = np.random.default_rng(1)
    groups = rng.integers(3, size=300_000)
    groups[rng.choice(len(groups), 12, replace=False)] = np.repeat([3, 4, 5, 6], 3)
    means = np.array([[0, 0], [9, 0], [0, 9], [3e3, 0], [-3e3, 0], [0, 3e3], [2e3, 2e3]])
    X = means[groups] + rng.normal(size=(len(groups), 2))
    for seed in range(3):
        assert cluster(X, 7, seed=seed).loss < 1.0001 * loss_of_groups(X, groups)


def test_a_large_sorted_file_takes_few_passes_and_any_threads_give_the_same_bits(tmp_path):
    rng, groups = np.random.default_rng(2), np.repeat(np.arange(12), 40_000)
    X = 20 * rng.normal(size=(12, 6))[groups] + rng.normal(size=(len(groups), 6))
    np.save(tmp_path / "rows.npy", X)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    one, three = (cluster(mapped, 12, threads=threads) for threads in (1, 3))
    assert one.loss == pytest.approx(loss_of_groups(X, groups), rel=1e-9)
    assert one.passes < 3
    np.testing.assert_array_equal(one.params["centres"], three.params["centres"])


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.integers(5, 40), st.booleans(), st.booleans())
def test_centres_are_the_means_of_clusters_and_none_is_empty(seed, distinct, weighted, sparse):
    rng = np.random.default_rng(seed)
    points = rng.standard_cauchy((distinct, 3)) * (rng.random((distinct, 3)) < [1, 0.5, 0.5])
    X = np.repeat(points, rng.zipf(1.5, distinct).clip(1, 200), 0)
    weights = rng.lognormal(0, 2, len(X)) if weighted else np.ones(len(X))
    data = scipy.sparse.csr_array(X) if sparse else X
    fit = cluster(data, 5, weights=weights if weighted else None, seed=seed)
    centres, found = fit.params["centres"], fit.classify(data)
    np.testing.assert_array_equal(found, cdist(X, centres).argmin(1))
    assert set(found) == set(range(5))
    means = [np.average(X[found == x], 0, weights[found == x]) for x in range(5)]
    np.testing.assert_allclose(centres, means, atol=1e-8)
    assert fit.loss == pytest.approx(np.average(k_means(X, centres), weights=weights), abs=1e-8)


def test_a_file_is_clustered_by_its_columns_of_numbers(tmp_path):
    path = tmp_path / "shops.csv"
    path.write_text("name,size (m2),centres,w\na,0,0,1\nb,4,0,3\nc,9,,1\nd,50,7,1\ne,50,9,1\n")
    with pytest.raises(ValueError, match=r"centres is missing .* line 4"):
        cluster(path, 2)
    fit = cluster(path, 2, weights="w", missing="drop")
    centres = fit.params["centres"]
    assert (sorted(centres.tolist()), fit.dropped) == ([[3, 0], [50, 8]], 1)
    small = centres[:, 0].argmin()
    assert list(fit.classify(path)) == [small, small, -1, 1 - small, 1 - small]
    assert fit.predict({"centres": [2], "size (m2)": [3]}) == [4]
    assert sorted(cluster(path, 2, ["size (m2)"]).params["centres"].flat) == [13 / 3, 50]


def as_frame(blocks):
    frame = dask.dataframe.from_dask_array(blocks, columns=["x", "y"])
    return frame.assign(name="shop")


def as_sparse(blocks):
    return blocks.map_blocks(scipy.sparse.csr_array, meta=scipy.sparse.csr_array((0, 2)))


@pytest.mark.parametrize("form", [lambda blocks: blocks, as_frame, as_sparse])
def test_sorted_uneven_and_empty_partitions_give_the_groups(form):
    rng, groups = np.random.default_rng(3), np.repeat(np.arange(4), [20_000, 9000, 990, 10])
    X = np.array([[0, 0], [30, 0], [0, 30], [900, 900]])[groups] + rng.normal(size=(30_000, 2))
    data = form(dask.array.from_array(X, chunks=((7, 0, 19_000, 10_993), 2)))
    fit = cluster(data, 4)
    assert fit.loss == pytest.approx(loss_of_groups(X, groups))
    owners = cdist(X, fit.params["centres"]).argmin(1)
    np.testing.assert_array_equal(fit.classify(data).compute(), owners)


TABLE = {"x": [1.0, 2, 3], "name": ["a", "b", "c"]}


@pytest.mark.parametrize(
    ("data", "k", "options", "message"),
    [
        (TABLE, 0, {}, "whole number"),
        (TABLE, 2.5, {}, "whole number"),
        (TABLE, 4, {}, "4 clusters need as many rows, but there are 3"),
        (TABLE, 2, {"weights": [0, 0, 1]}, "1 with any weight"),
        (TABLE, 2, {"columns": ["x", "x"]}, "twice"),
        (TABLE, 2, {"columns": ["z"]}, "'z'"),
        (TABLE, 2, {"columns": ["name"]}, "name"),
        ({"name": ["a", "b"]}, 1, {}, "No column of numbers"),
        ({"X": np.eye(3)}, 3, {}, "one number for each row"),
        (np.arange(5.0), 2, {}, "rows and columns"),
        (1e200 * np.eye(3), 2, {}, "overflow"),
    ],
)
def test_bad_input_is_explained(data, k, options, message):
    with pytest.raises(ValueError, match=message):
        cluster(data, k, **options)


def test_scikit_learn_is_not_imported():
    code = (
        "import sys; from downslope.api.clusters import cluster;"
        "cluster({'x': [1, 2, 9]}, 2); sys.exit('sklearn' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
