"""Saved and pickled `Fits` keep the goodness that each fit measures from its own rows."""

import pickle

import dask.array
import numpy as np
import pytest

import downslope as ds
from downslope.results import goodness

START = {"a": 20.0, "k": 1.0, "c": 3.0}
DECAY = "a*exp(-k*t) + c"


def decay(t, a, k, c):
    return a * np.exp(-k * t) + c


def assert_keeps_goodness(fits, monkeypatch, measured_alone=0):
    own = [goodness.measure(fit.result, fit.objective) for _, fit in fits.items()]
    calls, measure = [], goodness.measure
    monkeypatch.setattr(goodness, "measure", lambda *x: calls.append(x) or measure(*x))
    copy = pickle.loads(pickle.dumps(fits))
    assert len(calls) == measured_alone + len(fits.results.solutions)
    for expected, (_, fit) in zip(own, copy.items(), strict=True):
        found, wanted = (dict(vars(each)) for each in (fit.result.goodness, expected))
        sums, wanted_sums = found.pop("checksums"), wanted.pop("checksums")
        assert found == pytest.approx(wanted)
        assert sums == {name: pytest.approx(each) for name, each in wanted_sums.items()}


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (f"y ~ {DECAY}", {"init": START, "weights": "w"}),
        (f"y ~ {DECAY}", {"init": START, "sigma": "w", "errors": None}),
        (f"y ~ {DECAY}", {"init": {"a": 20, "k": 1}, "fixed": {"c": np.linspace(3, 5, 5)}}),
        (f"y ~ {DECAY}", {"init": START, "loss": "gamma"}),
        (f"y ~ {DECAY}", {"init": START, "penalty": ds.L2(1e-4, on="k")}),
        (f"count ~ {DECAY}", {"init": START, "loss": "poisson"}),
        (f"rate ~ {DECAY}", {"init": START, "loss": "poisson", "weights": "w"}),
        ("y ~ a*t", {}),
        ("y ~ a*t + b*(1 - t)", {}),
        ("y ~ a*t + b", {}),
    ],
)
def test_fits_that_were_solved_together_are_measured_together(
    plates, monkeypatch, formula, options
):
    frame = plates.assign(rate=plates["count"] / plates["w"])
    assert_keeps_goodness(ds.fit_each(formula, frame, by="run", **options), monkeypatch)


def test_a_group_of_whole_counts_among_rates_has_its_own_likelihood(plates, monkeypatch):
    frame = plates.assign(w=np.where(plates["number"] == 0, 2.0, plates["w"]))
    frame["rate"] = frame["count"] / np.where(plates["number"] == 0, 1.0, plates["w"])
    fits = ds.fit_each("rate ~ exp(a - k*t)", frame, by="run", loss="poisson", weights="w")
    assert_keeps_goodness(fits, monkeypatch, int(0 not in fits.results.solutions))


def test_a_dask_array_is_measured_by_chunk(cube, monkeypatch):
    y = dask.array.from_array(cube[2], (2, 3, 25))
    assert_keeps_goodness(ds.fit_each(decay, cube[0], y, init=START), monkeypatch)


def test_rows_that_changed_after_the_fit_are_not_measured(cube):
    t, _, y = cube
    fits = ds.fit_each(decay, t, y, init=START)
    y[0, 0] += 1
    copy = pickle.loads(pickle.dumps(fits))
    assert copy[0, 0].result.goodness is None
    assert copy[0, 1].result.goodness.r_squared > 0.999


@pytest.mark.parametrize("options", [{"loss": "negative_binomial"}, {"priors": {"c": (2, 0.5)}}])
def test_each_fit_has_the_alpha_and_the_weight_of_priors_that_it_estimated(options):
    t = np.linspace(0, 4, 50)
    y = np.random.default_rng(0).negative_binomial(4, 4 / (4 + decay(t, **START)), (2, 50))
    fits = ds.fit_each(decay, t, y, init=START, **options)
    alone = ds.fit(decay, t, y[1], init=START, **options)
    assert fits[1].aic == pytest.approx(alone.aic)
    assert pickle.loads(pickle.dumps(fits))[1].aic == pytest.approx(alone.aic)
    assert np.isfinite(alone.bootstrap(2)[1].aic)
    limits = [each.confint(method="profile")["c"] for each in (fits[1], alone)]
    assert limits[0] == pytest.approx(limits[1], rel=1e-4)
