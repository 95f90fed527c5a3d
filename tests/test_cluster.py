"""Fits of Dask collections, on the local scheduler and on two worker processes."""

import os
import signal
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from curves import decay, errors, noisy_decay, values
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier

import downslope as ds

cloudpickle = pytest.importorskip("cloudpickle")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

UNEVEN = (0, 7, 250_000, 0, 49_993, 100_000)


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=50,
    ) as running:
        yield running


@pytest.fixture
def client(cluster):
    with distributed.Client(cluster) as connected:
        yield connected


@pytest.fixture(params=["local scheduler", "cluster"])
def scheduler(request):
    if request.param == "cluster":
        request.getfixturevalue("client")


def curve():
    """A model that workers can unpickle without importing the tests."""
    return lambda t, a, k, c: a * np.exp(-k * t) + c


def sorted_decay():
    t, y = noisy_decay(sum(UNEVEN))
    return t[np.argsort(t)], y[np.argsort(t)]


def assert_same_fit(remote, local):
    assert (remote.status, remote.rows, remote.dropped) == ("converged", local.rows, local.dropped)
    assert list(remote.params) == list(local.params)
    assert (np.abs(values(remote) - values(local)) < 0.05 * errors(local)).all()
    assert_allclose(errors(remote), errors(local), rtol=0.01)


def test_sorted_uneven_and_empty_partitions(scheduler):
    t, y = sorted_decay()
    weights = 1 + t
    remote = ds.fit(curve(), da.from_array(t, (UNEVEN,)), da.from_array(y, 90_000), weights=weights)
    assert_same_fit(remote, ds.fit(decay, t, y, weights=weights))
    assert remote.passes < 4

    lazy = remote.predict(da.from_array(t, (UNEVEN,)))
    assert isinstance(lazy, da.Array)
    assert_allclose(lazy.compute(), remote.predict(t))


def test_levels_classes_and_gaps_that_only_some_partitions_have(scheduler):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=30_000), "site": ["b"] * 29_000 + ["a", "c"] * 500})
    frame["y"] = np.where(frame["x"] + rng.logistic(size=30_000) > 0, "yes", "no")
    frame.loc[[5, 20_000], "x"] = np.nan
    frame = frame.sort_values("y", kind="stable", ignore_index=True)
    parts, keywords = dd.from_pandas(frame, npartitions=7), {"loss": "logit", "missing": "drop"}
    remote = ds.fit("y ~ linear(x, site)", parts, **keywords)
    assert_same_fit(remote, ds.fit("y ~ linear(x, site)", frame, **keywords))
    assert_array_equal(remote.classify(parts.dropna()).compute(), remote.classify(frame.dropna()))
    with pytest.raises(ValueError, match=r"x is missing \(NaN\) at row \d+ of partition \d"):
        ds.fit("y ~ linear(x, site)", parts, loss="logit")


def test_series_and_lazy_intervals():
    t, y = noisy_decay(3000)
    parts, local = dd.from_pandas(pd.DataFrame({"t": t, "y": y}), 3), ds.fit(decay, t, y)
    remote = ds.fit(decay, parts["t"], parts["y"])
    assert_same_fit(remote, local)
    for rows in (parts, parts["t"], da.from_array(t, ((0, 1000, 2000),))):
        low, high = local.interval(rows, kind="prediction")
        assert_allclose([low.compute(), high.compute()], local.interval(t, kind="prediction"))


def test_an_index_that_only_the_last_partition_reaches():
    frame = pd.DataFrame({"g": np.repeat([0, 1, 2], [9000, 999, 1])})
    frame["y"] = 1.0 + frame["g"]
    parts = dd.from_pandas(frame, npartitions=4)
    assert_allclose(ds.fit("y ~ level[g]", parts).params["level"], [1, 2, 3])
    with pytest.raises(ValueError, match="is 2 at row 2499 of partition 3"):
        ds.fit("y ~ level[g]", parts, init={"level": [0, 0]})


def test_batches_too_large_to_gather_stay_on_the_workers(monkeypatch):
    monkeypatch.setattr("downslope.problem.partitions.MAX_GATHERED_BYTES", 50_000)
    t, y = sorted_decay()
    assert_same_fit(ds.fit(decay, da.from_array(t, (UNEVEN,)), y), ds.fit(decay, t, y))


def test_a_model_that_cannot_be_traced(client):
    t, y = noisy_decay(20_000)
    model = lambda t, a, k, c: a * scipy.stats.expon.sf(np.require(k * t)) + c  # noqa: E731
    remote = ds.fit(model, da.from_array(t, 6000), y, init={"a": 2, "k": 1, "c": 0})
    assert_same_fit(remote, ds.fit(decay, t, y))
    with pytest.raises(ValueError, match="all its rows at once"):
        ds.fit(lambda t, a: a * np.cumsum(t), da.from_array(t, 6000), y)
    centred = lambda t, a, b: a * (t - t.mean()) + b  # noqa: E731
    assert_same_fit(ds.fit(centred, da.from_array(t, 6000), y), ds.fit(centred, t, y))


def test_local_steps(scheduler):
    t, y = noisy_decay(sum(UNEVEN))
    problem = ds.Problem(curve(), da.from_array(t, (UNEVEN,)), y, init={"a": 1, "k": 1, "c": 0})
    with pytest.raises(TypeError, match="LocalSteps"):
        problem.fit(ds.Adam())
    fit = problem.fit(ds.LocalSteps(ds.Adam(0.002, batch_size=64), rounds=4))
    assert fit.loss == pytest.approx(ds.fit(decay, t, y).loss, rel=0.01)
    with pytest.raises(ds.FitError, match="Lower the learning rate"):
        problem.fit(ds.LocalSteps(ds.SGD(50.0)))


def test_one_full_batch_step_a_round_is_gradient_descent():
    t, y = sorted_decay()
    init, whole = {"a": 1, "k": 1, "c": 0}, {"batch_size": len(t), "momentum": 0.5}
    local_steps = ds.LocalSteps(ds.SGD(0.1, **whole), rounds=5)
    remote = ds.fit(decay, da.from_array(t, (UNEVEN,)), y, init=init, method=local_steps)
    plain = ds.fit(decay, t, y, init=init, method=ds.SGD(0.1, steps=5, **whole))
    assert_allclose(values(remote), values(plain), rtol=1e-12)


def made_on_workers(rows):
    rng = da.random.default_rng(0)
    t = rng.uniform(0, 5, rows, chunks=500_000)
    return t, 2.5 * da.exp(-1.3 * t) + 0.5 + rng.normal(0, 0.05, rows, chunks=500_000)


def test_the_client_holds_no_more_for_more_rows(client, monkeypatch):
    monkeypatch.setattr("downslope.problem.partitions.MAX_GATHERED_BYTES", 1 << 20)
    ds.fit(curve(), *made_on_workers(1_000_000))
    tracemalloc.start()
    fit = ds.fit(curve(), *made_on_workers(10_000_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (np.abs(values(fit) - [2.5, 1.3, 0.5]) < 5 * errors(fit)).all()
    assert peak < 0.1 * 16 * fit.rows


def test_a_worker_killed_in_mid_fit(client):
    t, y = made_on_workers(3_000_000)
    victims = list(client.run(os.getpid).values())[:1]

    def kill_one(_):
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)

    remote = ds.fit(curve(), t, y, callback=kill_one)
    assert not victims
    assert_same_fit(remote, ds.fit(decay, t.compute(), y.compute()))


def sorted_classes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(40_000, 3)) * [1, 100, 0.01] + [0, 500, 0]
    scores = (X - X.mean(0)) / X.std(0) @ rng.normal(size=(3, 3)) + rng.gumbel(size=X.shape)
    order = np.argsort(scores.argmax(1))
    return X[order], np.array(["a", "b", "c"])[scores.argmax(1)[order]], scores[order, 0]


@pytest.mark.parametrize(
    "estimator",
    [
        ds.LinearRegressor(),
        ds.LinearRegressor("quantile", quantile=0.8),
        ds.LinearClassifier(class_weight="balanced"),
        ds.LinearClassifier("hinge"),
        ds.ModelRegressor(lambda X, a, b: a * X[:, 0] + b),
    ],
    ids=["squared", "quantile", "softmax", "hinge", "model"],
)
def test_estimators_fit_and_predict_where_the_rows_live(estimator, client):
    X, labels, numbers = sorted_classes()
    y, weights = labels if is_classifier(estimator) else numbers, 1 + (X[:, 0] > 0)
    spread = da.from_array(X, ((0, 7, 30_000, 9_993), 2))
    remote = clone(estimator).fit(spread, da.from_array(y, 9000), da.from_array(weights, 5000))
    local = clone(estimator).fit(X, y, weights)
    assert isinstance(remote.predict(spread), da.Array)
    method = "decision_function" if is_classifier(estimator) else "predict"
    assert_allclose(getattr(remote, method)(spread), getattr(local, method)(X), atol=2e-3)
    assert len(cloudpickle.dumps(remote)) < 20_000


def test_estimators_take_frames_and_name_what_is_wrong():
    X, labels, _ = sorted_classes()
    frame = pd.DataFrame(X, columns=list("uvw")).assign(label=labels)
    spread = dd.from_pandas(frame, npartitions=3)
    remote = ds.LinearClassifier().fit(spread[list("uvw")], spread["label"])
    local = ds.LinearClassifier().fit(frame[list("uvw")], labels)
    assert list(remote.feature_names_in_) == list("uvw")
    assert (
        np.mean(remote.predict(spread[list("uvw")]).compute() == local.predict(frame[list("uvw")]))
        > 0.999
    )
    assert remote.partial_fit(frame[list("uvw")][:50], labels[:50]).coef_ == pytest.approx(
        local.coef_, rel=0.1
    )
    with pytest.raises(ValueError, match="feature names"):
        remote.predict(spread[list("vuw")])
    X[-1, 0] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        ds.LinearClassifier().fit(da.from_array(X, 9000), labels)


def test_k_means_on_partitions_that_each_hold_other_clusters(scheduler):
    centres = np.arange(12.0).reshape(6, 2) * 10
    X = np.repeat(centres, 5000, 0) + np.random.default_rng(0).normal(size=(30_000, 2))
    spread = da.from_array(X, ((0, 7, 20_000, 9_993), 2))
    remote = ds.KMeans(6).fit(spread)
    means = X.reshape(6, -1, 2).mean(1)
    assert_allclose(np.sort(remote.cluster_centers_, 0), means)
    assert remote.inertia_ == pytest.approx(((X.reshape(6, -1, 2) - means[:, None]) ** 2).sum())
    assert_array_equal(remote.labels_, remote.predict(X))
    assert remote.transform(spread).shape == (30_000, 6)
    assert_allclose(np.sort(ds.cluster(spread, 6).params["centres"], 0), means)


def test_a_network_by_local_steps():
    X = np.random.default_rng(0).normal(size=(8000, 2)) * [1, 1000]
    y = 50 * abs(X[:, 0]) + X[:, 1] / 20
    spread, method = da.from_array(X, 2000), ds.LocalSteps(ds.Adam(0.01))
    assert ds.MLPRegressor(16, method=method).fit(spread, y).score(X, y) > 0.99
    assert ds.MLPClassifier(16, method=method).fit(spread, y > 40).score(X, y > 40) > 0.97
    with pytest.raises(TypeError, match="LocalSteps"):
        ds.MLPRegressor().fit(spread, y)
