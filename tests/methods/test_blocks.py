"""Shared and per-group parameters together, for any number of groups."""

import tracemalloc

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.stats
from numpy.testing import assert_allclose

import downslope as ds
from downslope.methods.trust_region.descent import DescentOptions, minimise
from downslope.methods.trust_region_driver.diagnosis import undetermined

START = {"a": 1.5, "k": 1, "c": 0}


def decays(groups, rows=8):
    rng = np.random.default_rng(groups)
    g, t = np.repeat(np.arange(groups), rows), rng.uniform(0, 5, groups * rows)
    y = rng.uniform(1, 3, groups)[g] * np.exp(-0.8 * t) + rng.normal(size=groups)[g]
    return {"g": g, "t": t, "y": y + rng.normal(0, 0.05, len(t)) * (1 + t / 3)}


def jacobian_and_residuals(data, a, k, c):
    g, t = data["g"], data["t"]
    falling, one_hot = np.exp(-k * t), scipy.sparse.eye_array(len(a), format="csr")[g]
    parts = one_hot * falling[:, None], (-a[g] * t * falling)[:, None], one_hot
    return scipy.sparse.hstack(parts, format="csr"), a[g] * falling + c[g] - data["y"]


@pytest.mark.parametrize("groups", [100, 400])
@pytest.mark.parametrize("least", [None, 1.5])
def test_the_optimum_meets_its_conditions(groups, least):
    data = decays(groups)
    fit = ds.fit("y ~ a[g]*exp(-k*t) + c[g]", data, init=START, bounds={"a": (least, None)})
    jacobian, residuals = jacobian_and_residuals(data, **fit.params)
    gradient = jacobian.T @ residuals
    is_held = np.append(fit.params["a"] == least, np.zeros(groups + 1, bool))
    assert fit.status == "converged"
    assert is_held.any() == bool(least)
    assert (gradient[is_held] > 0).all()
    assert_allclose(gradient[~is_held], 0, atol=1e-6)


def test_memory_is_linear_in_the_groups():
    data = decays(10_000)
    tracemalloc.start()
    fit = ds.fit("y ~ a[g]*exp(-k*t) + c[g]", data, init=START)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert fit.params["k"] == pytest.approx(0.8, rel=0.01)
    assert peak < 60e6


@pytest.mark.parametrize("alpha", [0, 1e-3])
def test_fixed_effects_beside_another_category(alpha):
    rng = np.random.default_rng(0)
    firm, month, x = np.arange(4000) % 800, rng.integers(12, size=4000), rng.normal(size=4000)
    data = {"firm": firm, "month": month, "x": x, "y": x + firm % 7 + month + rng.normal(size=4000)}
    penalty = ds.L2(alpha) if alpha else None
    fit = ds.fit("y ~ linear(x, cat(firm), cat(month))", data, penalty=penalty)
    design = np.c_[np.ones(4000), x, np.eye(800)[firm][:, 1:], np.eye(12)[month][:, 1:]]
    ridge = np.diag([0] + [alpha * 2000] * 811)
    exact = np.linalg.solve(design.T @ design + ridge, design.T @ data["y"])
    assert_allclose(list(fit.params.values()), exact, atol=1e-8)
    assert fit.passes < 4


@pytest.mark.parametrize("groups", [100, 400])
def test_errors_are_those_of_the_dense_jacobian(groups, tmp_path):
    data = decays(groups)
    ds.fit("y ~ a[g]*exp(-k*t) + c[g]", data, init=START).save(tmp_path / "groups.fit")
    fit = ds.load(tmp_path / "groups.fit")
    jacobian, residuals = jacobian_and_residuals(data, **fit.params)
    dof = len(residuals) - 2 * groups - 1
    covariance = np.linalg.inv((jacobian.T @ jacobian).toarray()) * (residuals @ residuals) / dof
    assert_allclose(np.hstack(list(fit.stderr.values())), np.sqrt(covariance.diagonal()), rtol=1e-5)

    first = jacobian[:20].toarray()
    low, high = fit.interval({name: values[:20] for name, values in data.items()})
    reach = scipy.stats.t.ppf(0.975, dof) * np.sqrt(np.diag(first @ covariance @ first.T))
    assert_allclose((high - low) / 2, reach, rtol=1e-5)

    slopes = np.eye(2 * groups + 1)[[0, 1, groups + 1]].sum(0)
    total = fit.derive(lambda a, c: a[0] + a[1] + c[0])
    assert total.stderr == pytest.approx(np.sqrt(slopes @ covariance @ slopes), rel=1e-5)
    assert "k  " in str(fit)


def test_a_group_with_one_row_leaves_the_others_errors():
    data = {name: values[7:] for name, values in decays(400).items()}
    errors = ds.fit("y ~ a[g]*exp(-k*t) + c[g]", data, init=START).stderr
    assert errors["a"][0] == errors["c"][0] == np.inf
    assert np.isfinite([*errors["a"][1:], *errors["c"][1:], errors["k"]]).all()


def panel(firms=610, years=3):
    rng = np.random.default_rng(0)
    firm = np.repeat(np.arange(firms), years)
    x = rng.normal(size=len(firm)) + firm % 3
    y = 0.5 * x + firm % 7 + rng.normal(size=len(firm)) * (1 + abs(x))
    data = {"firm": firm, "region": firm % 40, "size": firm % 5 * 1.0, "x": x, "y": y}
    return data, np.c_[x, np.eye(firms)[firm]]


@pytest.mark.parametrize("errors", ["classical", "sandwich", "clustered"])
def test_errors_beside_fixed_effects_match_statsmodels(errors):
    sm = pytest.importorskip("statsmodels.api")
    data, design = panel()
    ours, theirs, tolerance = {
        "classical": ({}, {}, 1e-8),
        "sandwich": ({"errors": "sandwich"}, {"cov_type": "HC2"}, 2e-3),
        "clustered": (
            {"errors": ds.Clustered("region")},
            {"cov_type": "cluster", "cov_kwds": {"groups": data["region"]}},
            1e-8,
        ),
    }[errors]
    fit = ds.fit("y ~ linear(x, cat(firm))", data, **ours)
    expected = sm.OLS(data["y"], design).fit(**theirs).bse[0]
    assert fit.stderr["x"] == pytest.approx(expected, rel=tolerance)
    assert ("only the shared parameters" in str(fit)) == (errors != "classical")


def test_a_column_that_the_fixed_effects_absorb_is_undetermined():
    data, _ = panel()
    plain = ds.fit("y ~ linear(x, cat(firm))", data).stderr
    errors = ds.fit("y ~ linear(x, size, cat(firm))", data).stderr
    assert errors["size"] == np.inf
    assert errors["x"] == pytest.approx(plain["x"])


def test_the_diagnosis_names_the_entries_of_a_group_with_one_row():
    data = {name: values[7:] for name, values in decays(400).items()}
    fit = ds.fit("y ~ a[g]*exp(-k*t) + c[g]", data, init=START)
    outcome = minimise(fit.objective, fit.result.solution.theta, DescentOptions(1e-6, 5))
    assert np.flatnonzero(undetermined(outcome)).tolist() == [0, 401]


def test_a_slope_for_every_level_of_a_regression_has_its_error():
    data = decays(400)
    fit = ds.fit("y ~ linear(cat(g), t*cat(g))", data)
    t, y = (data[name].reshape(400, 8) for name in "ty")
    squares = sum(np.polyfit(*rows, 1, full=True)[1][0] for rows in zip(t, y, strict=True))
    assert_allclose(fit.stderr["t*g[7]"], np.sqrt(squares / (3200 - 800) / (8 * t[7].var())))
