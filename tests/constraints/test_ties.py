import math
import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import downslope as ds

FORMULA = "y ~ a*exp(-k*t) + c"


def curve(t, a, k, c):
    return a * np.exp(-k * t) + c


@pytest.fixture
def groups():
    rng = np.random.default_rng(2)
    x, g = rng.uniform(0, 5, 60), np.repeat(["control", "sham", "treated"], 20)
    top = np.repeat([10.0, 12.0, 20.0], 20)
    return {"x": x, "g": g, "y": top * x / (1 + x) + rng.normal(0, 0.3, 60)}


@pytest.mark.parametrize("rule", ["a/2", lambda a: a / 2, lambda a: math.sqrt(a * a) / 2])
@pytest.mark.parametrize("model", [FORMULA, curve])
def test_a_tie_agrees_with_lmfit(decay, by_lmfit, model, rule):
    y, init = None if model == FORMULA else "y", {"a": 2.0, "k": 1.0, "c": 1.0}
    _, peer = by_lmfit(lambda **p: curve(decay["t"], **p) - decay["y"], a=2, k=1, c="a/2")
    ds.fit(model, decay, y, init=init)
    for _ in range(2):
        fit = ds.fit(model, decay, y, init=init, tied={"c": rule})
        assert list(fit.params) == ["a", "k", "c"]
        for name, found in peer.params.items():
            assert_allclose([fit.params[name], fit.stderr[name]], [found.value, found.stderr], 1e-5)
    assert_allclose(fit.covariance[2], fit.covariance[0] / 2)
    assert_allclose(fit.predict(decay), curve(decay["t"], **fit.params))
    assert_allclose(fit.history.params["c"], fit.history.params["a"] / 2)
    assert_allclose(fit.confint()["c"], np.divide(fit.confint()["a"], 2))
    assert_allclose(fit.derive("c + a").stderr, 1.5 * fit.stderr["a"])
    assert fit.dof == 28
    assert "tied" in str(fit)


def test_ties_may_use_ties_and_fixed_values_in_any_order(decay):
    formula = "y ~ a*exp(-k*t) + c + d*t"
    fit = ds.fit(formula, decay, tied={"d": "c*k/100", "c": "a/2"}, fixed={"k": 0.8})
    plain = ds.fit("y ~ a*(exp(-0.8*t) + 0.5 + 0.004*t)", decay)
    assert_allclose(fit.params["d"], 0.004 * plain.params["a"])
    assert_allclose(fit.stderr["d"], 0.004 * plain.stderr["a"])


def test_a_model_that_is_called_gets_the_tied_value(decay):
    fit = ds.fit(curve, decay, "y", tied={"c": "a/2"}, gradient="finite")
    assert_allclose(fit.stderr["c"], ds.fit(FORMULA, decay, tied={"c": "a/2"}).stderr["c"], 1e-5)


def test_one_level_is_tied_to_another(groups):
    fit = ds.fit("y ~ top[g]*x/(1 + x)", groups, tied={"top[treated]": "2*top[control]"})
    shape, g = groups["x"] / (1 + groups["x"]), groups["g"]
    columns = [shape * ((g == "control") + 2 * (g == "treated")), shape * (g == "sham")]
    peer = sm.OLS(groups["y"], np.transpose(columns)).fit()
    assert_allclose(fit.params["top"], [*peer.params, 2 * peer.params[0]])
    assert_allclose(fit.stderr["top"], [*peer.bse, 2 * peer.bse[0]])
    assert_allclose(fit.resume(groups).params["top"], fit.params["top"])


def test_an_array_is_tied_to_an_array(groups):
    fit = ds.fit("y ~ top[g]*x/(1 + x) + base[g]", groups, tied={"base": "top/100"})
    plain = ds.fit("y ~ top[g]*(x/(1 + x) + 0.01)", groups)
    assert_allclose(fit.stderr["base"], plain.stderr["top"] / 100)


def test_a_coefficient_of_linear_is_tied(decay):
    fit = ds.fit("y ~ linear(t, bar)", decay, tied={"bar": "-t"})
    peer = sm.OLS(decay["y"], sm.add_constant(decay["t"] - decay["bar"])).fit()
    assert_allclose([fit.params["bar"], fit.stderr["bar"]], [-peer.params[1], peer.bse[1]])


@pytest.mark.parametrize("rule", ["a/2 + 0*k", lambda a, k: a / 2 if k > 0 else np.exp(a)])
def test_ties_are_saved_without_code(decay, rule, tmp_path):
    fit = ds.fit(FORMULA, decay, tied={"c": rule})
    fit.save(tmp_path / "tied.fit")
    for again in (ds.load(tmp_path / "tied.fit"), pickle.loads(pickle.dumps(fit))):
        assert again.params == fit.params
        assert again.stderr == pytest.approx(fit.stderr)
        assert_allclose(again.predict(decay), fit.predict(decay))
        resumed = again.resume({name: x[::2] for name, x in decay.items()})
        assert resumed.params["c"] == resumed.params["a"] / 2 != fit.params["c"]


def test_a_penalty_sees_the_tied_value(decay):
    on_c = ds.fit(FORMULA, decay, tied={"c": "a/2"}, penalty=lambda c: 0.04 * c**2)
    on_a = ds.fit(FORMULA, decay, tied={"c": "a/2"}, penalty=lambda a: 0.01 * a**2)
    assert on_c.params == pytest.approx(on_a.params)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tied": {"a": "2*c", "c": "a/2"}}, "cycle: . needs . needs ."),
        ({"tied": {"a": "a + 1"}}, "cycle: a needs a"),
        ({"tied": {"c": "b/2"}}, r"tied\['c'\] names 'b', which is not a parameter"),
        ({"tied": {"c": lambda b: b}}, r"tied\['c'\] names 'b'"),
        ({"tied": {"c": "2*t"}}, "names 't', which is not a parameter"),
        ({"tied": {"z": "a/2"}}, "tied names 'z'"),
        ({"tied": {"c": 2.0}}, "must be a formula or a function"),
        ({"tied": {"c": "a/2"}, "fixed": {"c": 1}}, "cannot also be in fixed"),
        ({"tied": {"c": "a/2"}, "bounds": {"c": (0, 1)}}, "cannot also be in bounds"),
        ({"tied": {"c": "a/2"}, "penalty": ds.L2(1, on="c")}, "is tied"),
        ({"tied": {"c": lambda a: a.nothing}}, "failed: AttributeError"),
    ],
)
def test_mistakes(decay, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ds.fit(FORMULA, decay, **keywords)


@pytest.mark.parametrize("fixed", [{"top[treated]": 21}, {"top": {"treated": 21}}])
def test_values_by_printed_name_or_by_level(groups, fixed):
    fit = ds.fit(
        "y ~ top[g]*x/(1 + x)",
        groups,
        fixed=fixed,
        bounds={"top[sham]": (None, 11)},
        init={"top[control]": 3},
    )
    assert_allclose(fit.params["top"][1:], [11, 21])
    assert fit.stderr["top"][2] == 0
    assert fit.history.params["top"][0, 0] == 3


def test_an_untraced_function_takes_the_ties_of_each_fit():
    def line(t, a, b):
        return a * np.require(t) + b

    t = np.arange(10.0)
    y = 2 * t + 1
    for ratio in (0.5, 3):
        fit = ds.fit(line, t, y, tied={"b": f"{ratio}*a"}, init={"a": 1.0})
        assert not fit.compiled
        assert fit.params["a"] == pytest.approx((t + ratio) @ y / np.sum((t + ratio) ** 2))


def test_a_picture_of_other_rows_keeps_the_ties():
    t = np.linspace(0, 4, 20)
    table = {"t": t, "y": curve(t, 10, 1, 5) + 0.1 * np.cos(7 * t)}
    fit = ds.fit(FORMULA, table, sigma=0.1, tied={"c": "a/2"})
    ax = ds.plot.residuals(fit, data=table, ax=Figure().subplots())
    drawn = ax.collections[0].get_offsets()[:, 1]
    assert_allclose(drawn, (table["y"] - fit.predict(table)) / 0.1, atol=1e-9)
