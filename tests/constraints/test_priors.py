import numpy as np
import pytest
from iminuit import Minuit
from numpy.testing import assert_allclose

import downslope as ds

FORMULA = "y ~ a*exp(-k*t) + c"


def numbers(fit):
    return [*fit.params.values(), *fit.stderr.values()]


def test_with_error_bars_a_prior_is_one_more_residual(decay, by_lmfit, tmp_path):
    def residuals(a, k, c):
        rows = (a * np.exp(-k * decay["t"]) + c - decay["y"]) / decay["bar"]
        return np.append(rows, (c - 1.2) / 0.05)

    _, peer = by_lmfit(residuals, scale_covar=False, a=2, k=1, c=1)
    expected = [getattr(x, what) for what in ("value", "stderr") for x in peer.params.values()]
    ds.fit(FORMULA, decay, sigma="bar")
    fit = ds.fit(FORMULA, decay, sigma="bar", priors={"c": (1.2, 0.05)})
    fit.save(tmp_path / "prior.fit")
    loaded = ds.load(tmp_path / "prior.fit")
    for each in (fit, loaded, loaded.resume(decay)):
        assert_allclose(numbers(each), expected, 1e-5)
        assert_allclose([each.chi_square, each.dof], [peer.chisqr, peer.nfree])
        assert "c = 1.2 ± 0.05" in str(each)
        assert "penalty" not in str(each)


def test_with_a_likelihood_it_agrees_with_iminuit():
    x = np.linspace(0, 2, 25)
    y = np.random.default_rng(3).poisson(np.exp(1 + 0.5 * x))

    def cost(a, b):
        return 2 * (np.exp(a + b * x) - y * (a + b * x)).sum() + ((b - 0.3) / 0.1) ** 2

    peer = Minuit(cost, a=1, b=0)
    peer.tol = 1e-6
    peer.migrad().hesse()
    data = {"x": x, "y": y}
    fit = ds.fit("y ~ exp(a + b*x)", data, loss="poisson", priors={"b": (0.3, 0.1)})
    assert_allclose(numbers(fit), [*peer.values, *peer.errors], 1e-3)


def test_without_error_bars_the_limits_are_a_free_and_a_fixed_parameter(decay):
    vague, sharp = (ds.fit(FORMULA, decay, priors={"c": (1.3, sd)}) for sd in (1e4, 1e-5))
    assert_allclose(numbers(vague), numbers(ds.fit(FORMULA, decay)), 1e-5)
    assert_allclose(numbers(sharp), numbers(ds.fit(FORMULA, decay, fixed={"c": 1.3})), 1e-4, 2e-5)
    assert_allclose(sharp.stderr["c"], 1e-5, 1e-4)


def test_the_unit_of_y_does_not_change_what_a_prior_counts_for(decay):
    fits = [
        ds.fit(FORMULA, decay | {"y": decay["y"] * unit}, priors={"k": (0.6, 0.05)})
        for unit in (1, 1e-6)
    ]
    assert_allclose(*([fit.params["k"], fit.stderr["k"]] for fit in fits), 1e-5)


@pytest.mark.parametrize("errors", ["auto", "sandwich"])
def test_a_prior_determines_what_the_rows_cannot(decay, errors):
    fit = ds.fit("y ~ gain*a*exp(-k*t) + c", decay, priors={"gain": (2, 0.1)}, errors=errors)
    assert_allclose([fit.params["gain"], fit.stderr["gain"]], [2, 0.1], 0.07)


def test_a_prior_on_a_tied_parameter_or_a_formula(decay):
    common = {"sigma": "bar", "tied": {"c": "a/2"}}
    priors = [{"a": (3, 0.02)}, {"c": (1.5, 0.01)}, {"a + c": (4.5, 0.03)}]
    first, *others = (numbers(ds.fit(FORMULA, decay, priors=x, **common)) for x in priors)
    assert_allclose(others, [first, first], 1e-6)


@pytest.mark.parametrize("priors", [{"m[b]": (0, 1)}, {"m": {"b": (0, 1)}}])
def test_a_prior_on_one_level(priors):
    data = {"g": ["a", "b", "b"], "y": [1.0, 2.0, 4.0]}
    assert_allclose(ds.fit("y ~ m[g]", data, sigma=1, priors=priors).params["m"], [1, 2])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"priors": {"z": (0, 1)}}, "priors names 'z'"),
        ({"priors": {"c": 1.0}}, "must be a pair"),
        ({"priors": {"c": (1, 0)}}, "positive standard deviation"),
        ({"priors": {"c": (1, 1)}, "fixed": {"c": 1}}, "is fixed"),
        ({"priors": {"c": (1, 1)}, "loss": "absolute"}, "as a penalty"),
    ],
)
def test_mistakes(decay, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ds.fit(FORMULA, decay, **keywords)


def test_a_prior_is_weighed_against_trials_and_not_rows():
    common = {"loss": "logit", "priors": {"b": (0, 0.3)}}
    counts = ds.fit("y ~ a + b*x", {"x": [0, 1], "y": [5, 14]}, trials=20, **common)
    y = np.r_[np.arange(20) < 5, np.arange(20) < 14]
    single = ds.fit("y ~ a + b*x", {"x": np.repeat([0, 1], 20), "y": y}, **common)
    assert_allclose(numbers(counts), numbers(single), 1e-6)
