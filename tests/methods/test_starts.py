"""Fits with no starting values, or with poor ones. Each is judged by its true parameters."""

import numpy as np
import pytest
import scipy.stats
from curves import decay, peak, values

import downslope as ds
from downslope.methods.starts.many import starts_for_many
from downslope.methods.starts.multistart import search


def noisy(model, x, truth, noise, seed=0):
    return model(x, *truth) + np.random.default_rng(seed).normal(0, noise, len(x))


def assert_as_good_as_the_truth(model, x, y, truth, **options):
    problem = ds.Problem(model, x, y, **options)
    fit = problem.fit()
    assert fit.loss <= problem.loss(dict(zip(fit.params, truth, strict=True)))
    return fit


def two_peaks(x, h1, m1, s1, h2, m2, s2):
    return peak(x, h1, m1, s1) + peak(x, h2, m2, s2)


def sine(t, a, w, phase):
    return a * np.sin(w * t + phase)


@pytest.mark.parametrize("seed", range(5))
def test_a_shoulder_comes_back_in_order_with_positive_widths(seed):
    x, truth = np.linspace(0, 100, 400), (300, 50, 5, 100, 56.8, 2.9)
    fit = ds.fit(two_peaks, x, noisy(two_peaks, x, truth, 1, seed))
    assert values(fit) == pytest.approx(truth, rel=0.05)
    assert "different minimum" not in str(fit)


@pytest.mark.parametrize("seed", range(4))
def test_two_peaks_of_counts(seed):
    def model(x, h1, m1, s1, h2, m2, s2, c):
        return two_peaks(x, h1, m1, s1, h2, m2, s2) + c

    x, truth = np.linspace(0, 100, 300), (400, 30, 2, 12, 71, 1.5, 0.8)
    counts = np.random.default_rng(seed).poisson(model(x, *truth))
    assert_as_good_as_the_truth(model, x, counts, truth, loss="poisson")


@pytest.mark.parametrize("cycles", [80, 200])
@pytest.mark.parametrize("seed", range(4))
def test_a_fast_sinusoid_at_random_times(cycles, seed):
    t, truth = np.random.default_rng([seed, 1]).uniform(0, 1, 100), (1, 2 * np.pi * cycles, 0.7)
    fit = ds.fit(sine, t, noisy(sine, t, truth, 0.3, seed))
    assert (abs(values(fit) - truth) < [0.2, 1, 0.5]).all()


@pytest.mark.parametrize(
    ("model", "truth", "rows"),
    [
        (lambda x, a, w, b, p: a * np.sin(w * x + b * x**2 + p), (1, 4, 0.9, 1), 400),
        (lambda x, a, T, c: a * (x % T) + c, (2, 1.37, 1), 300),
        (lambda x, h, m, s, c: peak(x, h, m, s) + c, (2, 6.283, 1e-4, 1), 1_000_000),
    ],
    ids=["chirp", "sawtooth", "narrow peak"],
)
def test_rugged_models(model, truth, rows):
    x = np.linspace(0, 10, rows)
    assert_as_good_as_the_truth(model, x, noisy(model, x, truth, 0.1), truth)


@pytest.mark.parametrize("seed", range(4))
def test_samples_do_not_lose_a_narrow_peak_that_the_start_has(seed):
    def model(x, h, m, s, c):
        return peak(x, h, m, s) + c

    x, truth = np.linspace(0, 150, 156_000), (0.45, 44.72, 0.021, 0.19)
    init = dict(zip("hmsc", truth, strict=True))
    fit = ds.fit(model, x, noisy(model, x, truth, 0.087, seed), init=init, seed=seed)
    assert values(fit) == pytest.approx(truth, rel=0.15)
    assert "searched" not in str(fit)


@pytest.mark.parametrize(("height", "width"), [(0.134, 1.0), (5, 0.0015)])
def test_a_peak_that_only_all_the_rows_show(height, width):
    def model(x, h, m, s, c):
        return h * np.exp(-0.5 * ((x - m) / s) ** 2) + c

    rng = np.random.default_rng(1)
    x, truth = np.sort(rng.uniform(0, 100, 400_000)), (height, rng.uniform(10, 90), width, 2)
    assert_as_good_as_the_truth(model, x, model(x, *truth) + rng.normal(size=len(x)), truth)


@pytest.mark.parametrize("seed", range(3))
def test_wild_outliers(seed):
    x, truth, rng = np.linspace(0, 10, 200), (1, 5, 0.3), np.random.default_rng(seed)
    y = noisy(sine, x, truth, 0.05, seed) + (rng.random(200) < 0.15) * rng.normal(0, 100, 200)
    assert_as_good_as_the_truth(sine, x, y, truth, loss=ds.Huber(0.1))


@pytest.mark.parametrize("prepare", [np.positive, np.require], ids=["traced", "opaque"])
def test_a_constant_in_the_model_sets_a_scale(prepare):
    def model(x, base, amp, s):
        return base + amp * np.exp(-prepare(x) * s / 1.6e-16)

    x, truth = np.linspace(0, 3, 60), (1, 2, 4e-16)
    fit = ds.fit(model, x, noisy(model, x, truth, 0.01))
    assert values(fit) / truth == pytest.approx(1, rel=0.03)


def test_a_fixed_parameter_sets_a_scale():
    def model(t, a, w, phase, unit):
        return sine(t / unit, a, w, phase)

    t = np.linspace(0, 1e-8, 200)
    fit = ds.fit(model, t, model(t, 2, 23, 1, 1e-9), fixed={"unit": 1e-9})
    assert values(fit) == pytest.approx([2, 23, 1, 1e-9])


@pytest.mark.parametrize("phase", [-3, -0.35, 2])
def test_a_season_has_a_positive_amplitude_and_a_phase_within_one_turn(phase):
    def model(t, swing, phase, level):
        return level + swing * np.sin(2 * np.pi * t + phase)

    t = np.linspace(0, 1, 52)
    assert values(ds.fit(model, t, model(t, 3, phase, 300))) == pytest.approx([3, phase, 300])


YEARS = np.arange(1990, 2021)


@pytest.mark.parametrize("k", [0.18, 0.21, 0.25, 0.3, -0.2])
def test_growth_over_calendar_years(k):
    fit = ds.fit(lambda t, a, k: a * np.exp(k * t), YEARS, 5 * np.exp(k * (YEARS - 1990)))
    assert fit.params["k"] == pytest.approx(k)


@pytest.mark.parametrize("noise", [0, 1])
def test_a_logistic_curve_over_calendar_years(noise):
    def model(t, K, A, r):
        return K / (1 + A * np.exp(-r * t))

    fit = ds.fit(model, YEARS, noisy(model, YEARS, (100, np.exp(0.3 * 2005), 0.3), noise))
    assert [fit.params["K"], fit.params["r"]] == pytest.approx([100, 0.3], rel=1e-6 + 0.04 * noise)


@pytest.mark.parametrize("seed", range(10))
def test_a_weibull_likelihood_has_its_interior_optimum(seed):
    def model(x, shape, location, scale):
        z = (x - location) / scale
        return z**shape - np.log(shape / scale) - (shape - 1) * np.log(z)

    x = 900 + 60 * np.random.default_rng(seed).weibull(2.2, 400)
    known = scipy.stats.weibull_min.fit(x, 2.2, loc=899, scale=60)
    assert values(ds.fit(model, x, loss="model")) == pytest.approx(known, rel=1e-3)


def test_a_peak_for_each_group():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(24), 40), np.tile(np.linspace(0, 10, 40), 24)
    h, m, s = rng.uniform(1, 3, 24), rng.uniform(1, 9, 24), rng.uniform(0.4, 1, 24)
    y = h[g] * np.exp(-(((x - m[g]) / s[g]) ** 2)) + 1 + rng.normal(0, 0.05, len(g))
    fit = ds.fit("y ~ h[g]*exp(-((x - m[g])/s[g])^2) + c[g]", {"x": x, "y": y, "g": g})
    assert np.ravel(fit.params["m"]) == pytest.approx(m, abs=0.1)
    assert np.ravel(fit.params["s"]) == pytest.approx(s, abs=0.15)


@pytest.mark.parametrize("seed", range(4))
def test_absorption_with_a_shared_elimination_rate(seed):
    rng = np.random.default_rng(seed)
    g, t = np.repeat(np.arange(12), 11), np.tile([0, 0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24], 12)
    dose, ka, V = (rng.lognormal(*x, 12)[g] for x in [(1.5, 0.15), (0.4, 0.6), (-0.8, 0.15)])
    conc = dose * ka / (V * (ka - 0.086)) * (np.exp(-0.086 * t) - np.exp(-ka * t))
    data = {"g": g, "t": t, "dose": dose, "conc": conc + rng.normal(0, 0.7, len(t))}
    fit = ds.fit("conc ~ dose*ka[g]/(V[g]*(ka[g] - ke))*(exp(-ke*t) - exp(-ka[g]*t))", data)
    assert fit.params["ke"] == pytest.approx(0.086, abs=0.015)


def test_a_thousand_groups_need_no_start():
    rng = np.random.default_rng(0)
    g, t = np.repeat(np.arange(1000), 12), np.tile(np.linspace(0, 500, 12), 1000)
    y = decay(t, rng.uniform(1, 3, 1000)[g], 0.01, rng.normal(size=1000)[g])
    data = {"g": g, "half": g % 2, "t": t, "y": y + rng.normal(0, 0.1, len(t))}
    for rate in ("k", "k[half]"):
        fit = ds.fit(f"y ~ a[g]*exp(-{rate}*t) + c[g]", data)
        assert np.ravel(fit.params["k"]) == pytest.approx(0.01, rel=0.02)


def test_noise_with_a_rate_for_each_group_ends_soon():
    g, t = np.repeat(np.arange(60), 20), np.tile(np.linspace(0, 5, 20), 60)
    data = {"g": g, "t": t, "y": np.random.default_rng(0).normal(size=len(g))}
    with pytest.raises(ds.FitError, match="going to infinity") as caught:
        ds.fit("y ~ a[g]*exp(-k[g]*t) + c[g]", data)
    assert caught.value.fit.steps < 300


def test_hill_curves_come_back_the_same_way_round_in_every_group():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(11), 16), np.tile(np.geomspace(0.05, 12.5, 8).repeat(2), 11)
    y = 2.4 / (1 + (rng.uniform(3, 5, 11)[g] / x) ** 0.95) + rng.normal(0, 0.015, len(g))
    formula = "y ~ bottom[g] + (top[g] - bottom[g])/(1 + (ec50[g]/x)^h[g])"
    fit = ds.fit(formula, {"x": x, "y": y, "g": g})
    assert np.ravel(fit.params["h"]) == pytest.approx(np.full(11, 0.95), abs=0.15)
    assert np.ravel(fit.params["top"]) == pytest.approx(np.full(11, 2.4), abs=0.4)


def test_a_start_that_does_no_better_than_a_constant_is_replaced():
    t = np.linspace(0, 60, 2000)
    y = noisy(sine, t, (0.3, 4.3, 1), 0.1)
    for _ in range(3):  # A repeated call takes a shortcut.
        fit = ds.fit(sine, t, y, init={"a": 1.0, "w": 2.2, "phase": 0.0})
        assert fit.params["w"] == pytest.approx(4.3, abs=0.01)
        assert "no better than a constant" in str(fit)


def test_otherwise_the_start_chooses_the_minimum():
    x = np.linspace(0, 100, 400)
    y = noisy(two_peaks, x, (10, 30, 3, 6, 70, 3), 0.1)
    fit = ds.fit(peak, x, y, init={"height": 5, "centre": 68, "width": 2})
    assert fit.params["centre"] == pytest.approx(70, abs=0.1)
    assert "searched" not in str(fit)


def test_a_second_minimum_that_fits_as_well_is_reported():
    def absorption(t, a, ka, ke):
        return a * ka / (ka - ke) * (np.exp(-ke * t) - np.exp(-ka * t))

    t = np.linspace(0, 24, 60)
    assert "different minimum" in str(ds.fit(absorption, t, noisy(absorption, t, (9, 1, 0.1), 0.1)))
    assert "different minimum" not in str(ds.fit(decay, t, noisy(decay, t, (9, 0.3, 1), 0.1)))


def traced_step(x, low, high, edge):
    return np.where(x < edge, low, high)


def opaque_step(x, low, high, edge):
    return np.array([low if each < edge else high for each in x.tolist()])


@pytest.mark.parametrize("model", [traced_step, opaque_step])
@pytest.mark.parametrize("edge", [None, 300.0, 20.25])
def test_an_edge_lies_between_two_rows(model, edge):
    x = np.arange(600.0)
    init = edge and {"low": 0, "high": 1, "edge": edge}
    fit = ds.fit(model, x, noisy(model, x, (1, 3, 170.5), 0.1), init=init)
    assert values(fit) == pytest.approx([1, 3, 170.5], abs=0.02)
    assert fit.stderr["low"] == pytest.approx(0.1 / 171**0.5, rel=0.1)
    assert "edge lies between the rows at 170 and 171" in str(fit)
    assert "determine" not in str(fit)


@pytest.mark.parametrize("seed", range(4))
def test_an_opaque_peak(seed):
    def model(x, a, mu, s, c):
        return a * scipy.stats.norm.pdf(x.tolist(), mu, s) + c

    x, truth = np.linspace(0, 10, 100), (2, 6.3, 0.4, 0.5)
    assert values(ds.fit(model, x, noisy(model, x, truth, 0.02, seed))) == pytest.approx(
        truth, rel=0.03
    )


@pytest.mark.parametrize(
    ("curve", "x", "truth"),
    [
        (lambda x, a, b, c: c + a * np.exp(-x * b / 1.6e-16), (0, 2), (3, 4e-16, 1)),
        (lambda x, a, b, c: c + a * np.exp(-b / (1.38e-23 * x)), (280, 350), (1e11, 1.1e-19, 1)),
        (lambda x, a, b, c: a * ((x > b) & (x < c)), (100, 200), (-1, 131.1, 142.2)),
    ],
    ids=["tiny rate", "Arrhenius", "window"],
)
@pytest.mark.parametrize("seed", range(2))
def test_an_opaque_model_whose_parameters_have_no_effect_near_one(curve, x, truth, seed):
    def model(x, a, b, c):
        return curve(np.array(x.tolist()), a, b, c)

    x = np.linspace(*x, 60)
    y = noisy(curve, x, truth, 0.02)
    assert ds.fit(model, x, y, seed=seed).loss <= np.mean((curve(x, *truth) - y) ** 2)


def test_an_opaque_knee_in_calendar_years():
    def model(x, knee, level, before, after):
        return np.array([level + (before if v < knee else after) * (v - knee) for v in x.tolist()])

    x, truth = np.arange(1950, 2021), (1978, 3, 0.01, 0.2)
    fit = ds.fit(model, x, noisy(model, x, truth, 0.05))
    assert fit.params["knee"] == pytest.approx(1978, abs=0.5)


def test_an_opaque_model_is_called_sparingly_and_within_its_bounds():
    rates = []

    def model(t, a, k, c):
        t = np.array(t.tolist())
        rates.append(k)
        return decay(t, a, k, c)

    t = np.linspace(0, 500, 80)
    fit = ds.fit(model, t, noisy(decay, t, (3, 0.01, 1), 0.02), bounds={"k": (0, 0.5)})
    assert fit.params["k"] == pytest.approx(0.01, rel=0.05)
    assert len(rates) < 800
    assert 0 <= min(rates) <= max(rates) <= 0.5


def test_a_search_stops_at_the_budget_that_it_is_given():
    x = np.linspace(0, 100, 400)
    objective = ds.Problem(two_peaks, x, np.sin(x) * x).objective
    assert search(objective, np.ones(6), np.ones(6, bool), np.random.default_rng(0), 400 * 300)
    assert objective.visits[0] < 400 * 350


def test_starts_for_many_fits_of_different_lengths_and_units():
    rng = np.random.default_rng(0)
    lengths, units = rng.integers(40, 120, 300), 10 ** rng.uniform(-3, 3, 300)
    truth = rng.uniform([1, 2, 0.4], [3, 8, 1], (300, 3)) * np.c_[1 / units, units, units]
    owner = np.repeat(np.arange(300), lengths)
    x = rng.uniform(0, 10, len(owner)) * units[owner]
    y = peak(x, *truth[owner].T) + rng.normal(0, 0.01, len(x)) / units[owner]
    spans = np.c_[lengths.cumsum() - lengths, lengths.cumsum()]
    unknown = np.full(truth.shape, np.nan)
    found = starts_for_many(ds.Problem(peak, x, y).objective, spans, unknown, None, None, None, 0)
    assert found == pytest.approx(truth, rel=0.1)
