"""The loss on held-out rows, in the history, its picture and the report."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import downslope as ds

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 8))
Y = np.sin(X[:, 0]) + RNG.normal(0, 0.7, 400)
TRAINING, HELD_OUT = (X[:150], Y[:150]), (X[150:], Y[150:])
INIT = {"W": RNG.normal(0, 0.3, (8, 24)), "w": np.zeros(24)}


def network(X, W, w):
    return np.tanh(X @ W) @ w


def held_out_loss(fit):
    return np.mean((network(HELD_OUT[0], **fit.params) - HELD_OUT[1]) ** 2)


def test_a_hand_set_run_records_it(tmp_path):
    method = ds.Adam(0.01, epochs=6, stop=ds.Plateau(20, HELD_OUT))
    fit = ds.fit(network, *TRAINING, init=INIT, method=method)
    history = fit.history
    assert history.validation_epoch.tolist() == list(range(7))
    assert history.validation_loss[0] == pytest.approx(np.mean(HELD_OUT[1] ** 2))
    assert history.validation_loss.min() == pytest.approx(held_out_loss(fit))
    assert f"{history.validation_loss.min():.6g} on held-out rows" in str(fit)

    lines = {x.get_label(): x for x in ds.plot.history(fit, ax=Figure().subplots()).lines}
    assert np.array_equal(lines["held-out rows"].get_ydata(), history.validation_loss)
    fit.save(tmp_path / "a.fit")
    loaded = ds.load(tmp_path / "a.fit", model=network)
    assert np.array_equal(loaded.history.validation_loss, history.validation_loss)
    resumed = fit.resume(*TRAINING, epochs=2, method=method)
    assert resumed.history.validation_epoch.tolist() == list(range(9))


def test_a_network_estimator_records_it():
    fitted = ds.MLPRegressor((8,), alpha=0, early_stopping=True).fit(X, Y)
    assert len(fitted.validation_loss_) == fitted.n_iter_ + 1
    assert fitted.validation_loss_.min() < fitted.validation_loss_[0]


def test_auto_stops_early(tmp_path):
    plain = ds.fit(network, *TRAINING, init=INIT)
    early = ds.fit(network, *TRAINING, init=INIT, method=ds.Auto(stop=ds.Plateau(5, HELD_OUT)))
    assert held_out_loss(early) < 0.7 * held_out_loss(plain)
    assert early.history.validation_loss.min() == pytest.approx(held_out_loss(early))
    assert plain.history.validation_loss is None
    assert "that of the training rows" in str(plain)
    early.save(tmp_path / "a.fit")
    assert "on held-out rows" in str(ds.load(tmp_path / "a.fit", model=network))
