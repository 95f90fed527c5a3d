"""A level with no events has a rate of zero, however the model is written."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import downslope as ds

COUNTS = {"g": list("aaabbbccc"), "x": [0, 1, 2] * 3, "y": [4, 6, 5, 0, 0, 0, 9, 12, 9]}


@pytest.fixture(scope="module")
def without_the_level():
    return smf.poisson("y ~ g + x", pd.DataFrame(COUNTS).query("g != 'b'")).fit(disp=False)


@pytest.mark.parametrize("init", [None, {"rate": np.array([1.0, 0.0, 1.0])}])
def test_each_rate_is_its_levels_mean(init):
    fit = ds.fit("y ~ rate[g]", COUNTS, loss="poisson", init=init)
    assert fit.status == "converged"
    assert fit.params["rate"] == pytest.approx([5, 0, 10], abs=1e-6)
    assert fit.stderr["rate"] == pytest.approx(np.sqrt([5 / 3, np.nan, 10 / 3]), nan_ok=True)


def test_a_shared_slope_comes_from_the_other_levels(without_the_level):
    fit = ds.fit("y ~ rate[g]*exp(b*x)", COUNTS, loss="poisson")
    assert fit.params["b"] == pytest.approx(without_the_level.params["x"], abs=1e-6)
    assert fit.stderr["b"] == pytest.approx(without_the_level.bse["x"])


def test_under_a_log_link_its_coefficient_is_unbounded(without_the_level):
    with pytest.warns(ds.UnboundedWarning, match=r"g\[b\]"):
        fit = ds.fit("y ~ exp(linear(g, x))", COUNTS, loss="poisson")
    assert fit.status == "unbounded"
    assert np.isnan(fit.stderr["g[b]"])
    assert fit.stderr["x"] == pytest.approx(without_the_level.bse["x"])


def test_many_levels_of_which_some_have_no_events():
    counts = np.random.default_rng(0).poisson(0.5, (1000, 4))
    table = {"g": np.arange(1000).repeat(4), "y": counts.ravel()}
    fit = ds.fit("y ~ rate[g]", table, loss="poisson")
    means = counts.mean(1)
    assert fit.params["rate"] == pytest.approx(means, abs=1e-6)
    assert fit.stderr["rate"][means > 0] == pytest.approx(np.sqrt(means[means > 0] / 4), 1e-4)
    assert np.isnan(fit.stderr["rate"][means == 0]).all()
