"""Steps from a scientist's and an analyst's work, in which several features meet."""

import datetime
import re

import astropy.units
import dask.dataframe
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.integrate import odeint

import downslope as ds
from downslope.problem.formulas import syntax


@pytest.fixture(scope="module")
def visits():
    rng = np.random.default_rng(0)
    day, age = rng.integers(0, 30, 900), rng.uniform(0, 9, 900)
    site = rng.choice(["north", "south", "west"], 900)
    mean = 0.2 + 0.3 * day + age * (1 + (site == "west")) - 0.05 * age**2
    table = pd.DataFrame({"day": day, "age": age, "site": site, "n": rng.poisson(mean)})
    return table.assign(date=(pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")).astype(str))


def test_a_date_stays_a_number_when_it_labels_the_clusters(visits, tmp_path):
    visits.to_csv(tmp_path / "visits.csv")
    theirs = smf.ols("n ~ day", visits).fit(cov_type="cluster", cov_kwds={"groups": visits.day})
    for data in (visits, tmp_path / "visits.csv"):
        fit = ds.fit("n ~ linear(date)", data, errors=ds.Clustered("date"))
        assert fit.params["date"] == pytest.approx(theirs.params["day"])
        assert fit.stderr["date"] == pytest.approx(theirs.bse["day"])


def test_a_formula_takes_quoted_dates(visits):
    fit = ds.fit("n ~ linear(date - '2024-01-01', date >= '2024-01-15')", visits)
    theirs = smf.ols("n ~ day + I(1*(day >= 14))", visits).fit()
    assert list(fit.params.values()) == pytest.approx(theirs.params.tolist())
    with pytest.raises(ValueError, match="or be a date"):
        ds.fit("n ~ linear(date > '2024-13-01')", visits)


def test_text_is_compared_with_the_date_or_number_that_it_spells(visits, tmp_path):
    visits.to_csv(tmp_path / "visits.csv")
    theirs = smf.ols("n ~ day + I(1*(day == 1)) + I(1*(day == 5))", visits).fit()
    for data in (visits, visits.astype({"date": "M8[s]"}), tmp_path / "visits.csv"):
        fit = ds.fit("n ~ linear(date - '2024-01-01', date == '2024-01-02', '5' == day)", data)
        assert list(fit.params.values()) == pytest.approx(theirs.params.tolist())
    with pytest.raises(ValueError, match="a column of text"):
        ds.fit("n ~ linear(day == 'first')", visits)


def test_a_saved_fit_that_compared_dates_as_labels_opens(visits, tmp_path, monkeypatch):
    formula = "n ~ a + b*(date == '2024-01-03')"
    with monkeypatch.context() as patch:  # As version 0.1.0 parsed it.
        patch.setattr(syntax, "_DATE", re.compile("no date"))
        fit = ds.fit(formula, visits)
        fit.save(tmp_path / "labels.fit")
    syntax.parse.cache_clear()
    assert fit.levels
    assert ds.load(tmp_path / "labels.fit").predict(visits) == pytest.approx(fit.predict(visits))


def test_arrays_with_shuffles_of_their_own_are_refused(visits):
    frame = dask.dataframe.from_pandas(visits[["day", "age", "n"]], npartitions=2).shuffle("day")
    x, y = frame.age.values, frame.n.values
    with pytest.raises(ValueError, match="different orders"):
        ds.fit(lambda x, a: a * x, x, y)
    with pytest.raises(ValueError, match="different orders"):
        ds.LinearRegressor().fit(frame[["age"]], y)
    assert ds.fit(lambda x, a: a * x, x, 2 * x).params["a"] == pytest.approx(2)


def test_a_derived_quantity_reads_the_names_that_the_report_prints(visits):
    fit = ds.fit("n ~ linear(age, age^2, site, age*site, log(day + 1))", visits)
    b = fit.params
    expected = {
        "-age/(2*age^2)": -b["age"] / (2 * b["age^2"]),
        "age ** 2": b["age^2"],
        "age + age * site[west]": b["age"] + b["age*site[west]"],
        "exp(log(day + 1))": np.exp(b["log(day+1)"]),
        "(age)*site[west]": b["age"] * b["site[west]"],
        "age^2.0 + age^20": b["age"] ** 2 + b["age"] ** 20,
    }
    for text, value in expected.items():
        assert fit.derive(text).value == pytest.approx(value), text


def test_nested_fits_are_compared_with_their_robust_errors(visits, tmp_path):
    def compared(small, large, **fixed):
        errors = ds.Clustered("day")
        fits = ds.fit(small, visits, errors=errors, **fixed), ds.fit(large, visits, errors=errors)
        fits[1].save(tmp_path / "large.fit")
        return ds.compare(*fits), ds.compare(fits[0], ds.load(tmp_path / "large.fit"))

    theirs = smf.ols("n ~ age + site", visits).fit("pinv", "cluster", {"groups": visits.day})
    large = "n ~ linear(age, site)"
    for test, found in [
        (theirs.f_test(np.eye(4)[1:3]), compared("n ~ linear(age)", large)),
        (theirs.f_test("age = 1"), compared(large, large, fixed={"age": 1})),
    ]:
        for each in found:
            assert each.table["statistic"][1] == pytest.approx(test.fvalue)
            assert each.table["p"][1] == pytest.approx(test.pvalue)
    for each in compared("n ~ a*age", "n ~ a*age^power"):  # The power is 1 there, and not 0.
        assert np.isnan(each.table["p"]).all()


def test_overdispersion_that_varies_does_not_exaggerate_a_comparison():
    rng = np.random.default_rng(0)
    table = {"x": rng.uniform(0, 4, 600), "z": rng.normal(size=600)}
    table["n"] = rng.poisson(rng.gamma(1, np.exp(1 + table["x"])))
    formulas = "n ~ linear(x)", "n ~ linear(x, z)", "n ~ linear(spline(x, 2), z)"
    fits = [ds.fit(each, table, loss="log_poisson") for each in formulas]
    assert "sandwich" in str(fits[1])
    p = ds.compare(*fits).table["p"]
    assert p[1] == pytest.approx(fits[1].table["p"][-1])
    deviance = fits[1].deviance - fits[2].deviance
    dispersion = np.square(fits[2].residuals(kind="pearson")).sum() / fits[2].dof
    assert p[2] == pytest.approx(scipy.stats.f.sf(deviance / dispersion, 1, fits[2].dof), 1e-3)


def test_an_exponential_that_overflows_in_dates_says_what_to_subtract(visits):
    table = visits.assign(y=np.exp(-0.1 * visits.day))[:12]
    with pytest.raises(ds.FitError, match="Shift it, as in date - 197"):
        ds.fit("y ~ a*exp(-k*date)", table)


def test_the_sine_of_degrees_is_refused():
    degrees = np.linspace(0, 180, 20)
    table = {"t": degrees * astropy.units.deg, "y": 2 * np.cos(2 * np.deg2rad(degrees - 30))}
    with pytest.raises(ValueError, match="t is in deg, but the model's cos would take it as rad"):
        ds.Problem("y ~ a*cos(2*(t - shift))", table)
    for angle in ("deg2rad(t - 30)", "(t - 30)*pi/180", "w*(t - 30)"):
        problem = ds.Problem(f"y ~ a*cos(2*{angle}) + 0*w", table)
        assert problem.loss({"a": 2, "w": np.pi / 180}) == pytest.approx(0)


def test_a_short_pulse_in_a_differential_equation_is_not_missed():
    def dosed(t, rate, k):
        return odeint(lambda y, t: rate * (7.3 < t < 7.32) - k * y, [1.0], t)[:, 0]

    t = np.linspace(0, 24, 40)
    y = np.exp(-0.2 * t) + (t > 7.32) * 500 * (1 - np.exp(-0.004)) * np.exp(-0.2 * (t - 7.32))
    fit = ds.fit(dosed, t, y, init={"rate": 80, "k": 0.1})
    assert fit.params == pytest.approx({"rate": 100, "k": 0.2}, 1e-4)


def test_collinear_booleans_are_undetermined(visits):
    table = visits.assign(old=visits.age > 5, flag=1 * (visits.age > 5))
    assert ds.fit("n ~ linear(day, old, flag)", table).stderr["old"] == np.inf


def test_counts_with_the_identity_link_need_no_start():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"x": rng.uniform(size=5000), "g": rng.choice(list("abc"), 5000)})
    table.loc[1, "x"] = -0.5  # A line through a sample is negative at this row.
    table["n"] = 1 + rng.poisson(5 + 300 * table.x.clip(0))
    fit = ds.fit("n ~ linear(x, g)", table, loss="poisson")
    design = sm.add_constant(np.c_[table.x, table.g == "b", table.g == "c"])
    n, mean = table.n.to_numpy(), fit.predict(table)
    score, curvature = design.T @ (n / mean - 1), design.T * n / mean**2 @ design
    assert score @ np.linalg.solve(curvature, score) < 1e-8  # Squared standard errors.


def test_a_row_at_which_the_model_has_no_value_is_described(visits):
    with pytest.raises(ValueError, match=r"at row \d+ the model gives nan for .*day = 0\."):
        ds.fit("n ~ linear(age, log(day))", visits)


def test_new_rows_may_share_single_values(visits):
    fit = ds.fit("n ~ linear(age, site, date)", visits)
    full = fit.predict({"age": [1, 2], "site": ["west"] * 2, "date": ["2024-02-01"] * 2})
    for date in ("2024-02-01", datetime.date(2024, 2, 1), pd.Timestamp("2024-02-01")):
        assert fit.predict({"site": "west", "date": date, "age": [1, 2]}) == pytest.approx(full)
    assert fit.predict({"age": 1, "site": "west", "date": "2024-02-01"}) == pytest.approx(full[:1])
    with pytest.raises(ValueError, match="single value"):
        ds.fit("n ~ linear(site)", {"n": [1, 2], "site": "west"})


def test_an_estimator_gives_advice_that_it_can_take(visits):
    with pytest.raises(ValueError, match="Drop or impute"):
        ds.ModelRegressor("n ~ a*age").fit(visits.assign(age=visits.age.shift()), visits.n)


@pytest.mark.parametrize("period", ["12", "period"])
def test_a_seasonal_peak_comes_back_one_way_round(period):
    month, rng = np.arange(1.0, 25), np.random.default_rng(0)
    y = 20 + 3 * np.cos(2 * np.pi * (month - 7) / 12) + rng.normal(0, 0.1, (12, 24))
    table = {"month": np.tile(month, 12), "y": y.ravel(), "site": np.arange(12).repeat(24)}
    formula = f"y ~ level + height*cos(2*pi*(month - peak)/{period})"
    fits = ds.fit_each(formula, table, by="site")
    assert fits.params["height"] == pytest.approx(3, abs=0.2)
    assert fits.params["peak"] == pytest.approx(7, abs=0.2)


def test_panels_have_a_figure_as_one_picture_does(visits):
    plt.switch_backend("agg")
    axes = ds.fit("n ~ linear(age, site)", visits).plot(by="site")
    assert axes.figure is axes[0].figure
    plt.close("all")


def test_only_a_model_that_keeps_its_values_is_drawn_between_its_rows():
    def solved(t, a, k):
        return odeint(lambda y, _: -k * y, [a], t)[:, 0]

    def summed(t, a, k):
        return a - np.cumsum(k * np.exp(-t))

    plt.switch_backend("agg")
    t = np.arange(8.0)
    y = 3 * np.exp(-t) + 0.01 * np.cos(9 * t)
    for model, is_smooth in ((solved, True), (summed, False)):
        fit = ds.fit(model, t, y, init={"a": 3, "k": 1})
        places, values = fit.plot(band=None).lines[-1].get_data()
        assert (len(places) > len(t)) == is_smooth
        assert np.interp(t, places, values) == pytest.approx(fit.predict(t), abs=1e-6)
    plt.close("all")
