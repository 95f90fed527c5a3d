"""Estimators with a hand-set method stop by held-out rows."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, mean_squared_error

import downslope as ds

RNG = np.random.default_rng(0)
X = 100 + 10 * RNG.normal(size=(300, 10))
Y = 50 * X[:, 0] + 1000 * RNG.normal(size=300)
LABELS = np.where(Y > 5000, "high", "low")
NETWORKS = [(ds.MLPRegressor, Y), (ds.MLPClassifier, LABELS)]


def error(model, X, y):
    if hasattr(model, "classes_"):
        return log_loss(y, model.predict_proba(X))
    return mean_squared_error(y, model.predict(X))


@pytest.mark.parametrize(("network", "y"), NETWORKS)
def test_early_stopping_applies_to_a_hand_set_method(network, y):
    method = ds.Adam(0.01, epochs=300)
    early = network(early_stopping=True, method=method).fit(X[:150], y[:150])
    late = network(method=method).fit(X[:150], y[:150])
    assert early.n_iter_ < 60 < late.n_iter_
    assert error(early, X[150:], y[150:]) < error(late, X[150:], y[150:])
    assert method.stop == []


@pytest.mark.parametrize(("network", "y"), NETWORKS)
def test_a_plateau_on_given_rows_returns_the_best_epoch(network, y):
    def fitted(**budget):
        return network(method=ds.Adam(0.003, **budget)).fit(X[:150], y[:150])

    stopped = fitted(epochs=300, stop=ds.Plateau(3, validation=(X[150:], y[150:]), tolerance=0))
    epochs = range(1, stopped.n_iter_ + 1)
    least = min(error(fitted(epochs=count), X[150:], y[150:]) for count in epochs)
    assert error(stopped, X[150:], y[150:]) == pytest.approx(least)


def test_a_linear_classifier_reads_the_labels_of_given_rows():
    rows = (X - 100) / 10
    flipped = np.where(LABELS == "high", "low", "high")
    method = ds.SGD(0.1, epochs=50, stop=ds.Plateau(2, validation=(rows, flipped)))
    assert not ds.LinearClassifier(method=method).fit(rows, LABELS).coef_.any()


@pytest.mark.parametrize(
    "estimator",
    [
        ds.LinearRegressor(alpha=-1),
        ds.LinearClassifier(loss="squared"),
        ds.MLPRegressor(max_iter=1.5),
        ds.KMeans(random_state="seed"),
    ],
)
def test_a_mistaken_argument_is_named(estimator):
    with pytest.raises(ValueError, match=f"parameter of {type(estimator).__name__} must be"):
        estimator.fit(X, Y > 5000)
