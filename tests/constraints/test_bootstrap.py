import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal

import downslope as ds
from downslope.problem.rows.reading import SIGMA, TARGET

FORMULA = "y ~ a*exp(-k*t) + c"


def test_each_resample_is_scipys_fit_of_its_rows(decay):
    fits = ds.fit(FORMULA, decay, sigma="bar").bootstrap(50)
    assert len(fits) == 50
    for key in (0, 49):
        rows = fits[key].objective.rows.columns
        assert len(rows["t"]) == 30 > len(set(rows["t"]))
        found, covariance = scipy.optimize.curve_fit(
            lambda t, a, k, c: a * np.exp(-k * t) + c,
            rows["t"],
            rows[TARGET],
            sigma=rows[SIGMA],
            absolute_sigma=True,
        )
        assert_allclose([x[key] for x in fits.params.values()], found, 1e-5)
        assert_allclose(list(fits[key].stderr.values()), np.sqrt(covariance.diagonal()), 1e-4)


def test_one_seed_gives_one_sequence_of_resamples(decay, tmp_path):
    fit = ds.fit(FORMULA, decay, tied={"c": "a/2"})
    fit.save(tmp_path / "decay.fit")
    first, other = (fit.bootstrap(20, seed).params for seed in (0, 1))
    assert_array_equal(fit.bootstrap(40).params["k"][:20], first["k"])
    assert_allclose(first["c"], first["a"] / 2)
    assert not np.isin(first["k"], other["k"]).any()
    again = ds.load(tmp_path / "decay.fit").bootstrap(20, data=decay)
    assert_allclose(again.params["k"], first["k"], 1e-6)


def test_intervals_agree_with_scipys_percentiles():
    y = np.random.default_rng(7).exponential(size=40)
    peer = scipy.stats.bootstrap([y], np.mean, method="percentile", rng=0).confidence_interval
    fit = ds.fit("y ~ m", {"y": y})
    assert_allclose(fit.confint(method="bootstrap")["m"], peer, atol=0.15 * fit.stderr["m"])


def test_whole_clusters_are_resampled():
    rng, sizes = np.random.default_rng(8), np.tile([4, 6, 8], 10)
    school = rng.permutation(np.repeat(np.arange(30), sizes))
    data = {"school": school, "y": rng.normal(size=30)[school] + rng.normal(0, 0.2, len(school))}
    fit = ds.fit("y ~ m", data, errors=ds.Clustered("school"))
    fits = fit.bootstrap(1000)
    assert_allclose(fits.params["m"].std(), fit.stderr["m"], 0.1)
    times = (fits[3].objective.rows.columns[TARGET] == data["y"][:, None]).sum(1)
    assert all(len(set(times[school == each])) == 1 for each in range(30))


def test_a_loss_with_corners_is_resampled_one_fit_at_a_time():
    y = np.random.default_rng(9).normal(size=21)
    fits = ds.fit("y ~ m", {"y": y}, loss="absolute").bootstrap(5)
    medians = [np.median(fits[key].objective.rows.columns[TARGET]) for key in fits]
    assert_allclose(fits.params["m"], medians, atol=1e-4)


def test_mistakes(decay):
    with pytest.raises(ValueError, match="n must be a whole number"):
        ds.fit(FORMULA, decay).bootstrap(0)
    with pytest.raises(ValueError, match="cannot be resampled"):
        ds.fit(FORMULA, decay, sigma=np.eye(30) + 0.1).bootstrap(10)


def test_a_prior_is_measured_again_in_each_resample(decay):
    fit = ds.fit("y ~ gain*a*exp(-k*t) + c", decay, sigma="bar", priors={"gain": (2, 0.1)})
    assert_allclose(fit.bootstrap(60).params["gain"].std(), 0.1, 0.25)
