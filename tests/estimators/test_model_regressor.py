"""`ModelRegressor` fits what its formula says, and predicts on the scale of y."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.metrics import r2_score

import downslope as ds

RNG = np.random.default_rng(0)
X = pd.DataFrame({"x": RNG.uniform(0, 2, 200), "hours": RNG.uniform(1, 3, 200)})
LINE = 0.5 + 0.7 * X.x


@pytest.mark.parametrize(
    ("left", "y"),
    [
        ("wage", LINE),
        ("log(wage)", np.exp(LINE)),
        ("log10(wage + 1)", 10**LINE - 1),
        ("-sqrt(wage)/2 + 3", (2 * (3 - LINE)) ** 2),
        ("1/wage", 1 / LINE),
        ("-log(1/wage - 1)", 1 / (1 + np.exp(-LINE))),
        ("log(wage/hours)", np.exp(LINE) * X.hours),
    ],
)
def test_the_left_side_is_fitted_and_undone(left, y):
    model = ds.ModelRegressor(f"{left} ~ a + b*x").fit(X, y)
    assert model.params_ == pytest.approx({"a": 0.5, "b": 0.7})
    assert_allclose(model.predict(X), y)


@pytest.mark.parametrize("left", ["abs(wage)", "wage^2", "wage > 0", "wage*wage"])
def test_a_left_side_that_loses_y_is_refused(left):
    with pytest.raises(ValueError, match="wage cannot be recovered"):
        ds.ModelRegressor(f"{left} ~ a + b*x").fit(X, LINE - 1)


def test_the_target_is_not_among_the_other_columns():
    model = ds.ModelRegressor("wage ~ linear(...)").fit(X.assign(wage=LINE), LINE)
    assert list(model.params_) == ["intercept", "x", "hours"]


@pytest.mark.parametrize(
    ("loss", "family", "y"),
    [
        ("log_poisson", sm.families.Poisson(), RNG.poisson(np.exp(LINE))),
        ("logit", sm.families.Binomial(), RNG.binomial(1, LINE / 2)),
    ],
)
def test_the_link_of_a_loss_is_undone(loss, family, y):
    expected = sm.GLM(y, sm.add_constant(X.x), family).fit().predict()
    model = ds.ModelRegressor("y ~ linear(x)", loss=loss).fit(X, y)
    assert_allclose(model.predict(X), expected, rtol=1e-5)
    assert model.score(X, y) == pytest.approx(r2_score(y, expected), rel=1e-4)


def test_a_stream_keeps_its_levels():
    model = ds.ModelRegressor("y ~ m[month]")
    model.partial_fit(pd.DataFrame({"month": [5, 5, 9, 9]}), [1, 3, 10, 12])
    model.partial_fit(pd.DataFrame({"month": [9, 9]}), [13, 13])
    assert_allclose(model.params_["m"], [2, 12])
