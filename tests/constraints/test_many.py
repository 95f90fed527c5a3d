import numpy as np
import pytest
from numpy.testing import assert_allclose

import downslope as ds

FORMULA = "y ~ a*exp(-k*t) + c"


@pytest.fixture
def runs(decay):
    table = {name: np.tile(x, 2) for name, x in decay.items()} | {"run": np.repeat([0, 1], 30)}
    table["y"][30:] += np.random.default_rng(0).normal(0, 0.1, 30)
    table["dt"] = np.where(np.arange(60) == 5, np.nan, 0.03)
    return table


def assert_alike(fits, key, alone):
    for name in alone.params:
        expected = alone.params[name], alone.stderr[name]
        assert_allclose([fits.params[name][key], fits.stderr[name][key]], expected, 1e-5)
        assert_allclose([fits[key].params[name], fits[key].stderr[name]], expected, 1e-5)
    assert fits[key].dof == alone.dof


@pytest.mark.parametrize(
    "keywords",
    [
        {"tied": {"c": "a*k"}},
        {"priors": {"c": (1.3, 0.05)}},
        {"priors": {"c": (1.3, 0.05)}, "sigma": "bar"},
        {"sigma": "bar", "sigma_x": 0.03},
        {"sigma": "bar", "sigma_x": {"t": "dt"}, "missing": "drop"},
    ],
    ids=str,
)
def test_each_fit_is_what_it_would_be_alone(runs, keywords):
    fits = ds.fit_each(FORMULA, runs, by="run", **keywords)
    for run in (0, 1):
        own = {name: x[runs["run"] == run] for name, x in runs.items()}
        assert_alike(fits, run, alone := ds.fit(FORMULA, own, **keywords))
        assert fits[run].resume(own).params == pytest.approx(alone.params, 1e-5)


def test_a_tie_uses_each_fits_own_fixed_value(runs, tmp_path):
    fits = ds.fit_each(FORMULA, runs, by="run", tied={"c": "a*k"}, fixed={"k": {0: 0.7, 1: 0.9}})
    fits.save(tmp_path / "runs.fit")
    own = {name: x[30:] for name, x in runs.items()}
    alone = ds.fit(FORMULA, own, tied={"c": "a*k"}, fixed={"k": 0.9})
    for each in (fits, ds.load(tmp_path / "runs.fit")):
        assert_alike(each, 1, alone)
        assert_allclose(each.derive("2*c").stderr[1], 2 * alone.stderr["c"], 1e-5)
        assert_allclose(each.predict(own), alone.predict(own), 1e-6)


def test_cells_have_their_own_error_bars_and_drop_only_themselves():
    def model(t, a, b):
        return np.stack([a * t, a + b * t], 1)

    rng, t = np.random.default_rng(1), np.tile(np.arange(6.0), 2)
    y, bars = model(t, 1, 2) + rng.normal(0, 0.1, (12, 2)), rng.uniform(0.1, 1, (12, 2))
    for y[8, 1] in (5.0, np.nan):
        fits = ds.fit_each(model, t, y, by=np.repeat([0, 1], 6), sigma=bars, missing="drop")
        assert_alike(fits, 1, ds.fit(model, t[6:], y[6:], sigma=bars[6:], missing="drop"))


def test_a_covariance_is_refused(runs):
    with pytest.raises(ValueError, match="sigma"):
        ds.fit_each(FORMULA, runs, by="run", sigma=np.eye(60))
