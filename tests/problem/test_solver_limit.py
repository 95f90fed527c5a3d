"""Guessed parameters can make `solve_ivp` run for hours. A fit with no `init` still ends."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import downslope as ds
from downslope.problem.models import solver_limit

SECONDS = np.linspace(0, 3e7, 12)  # A rate of 1 would take ten million steps.
Y = 5 * np.exp(-1e-7 * SECONDS) + 0.05 * np.cos(np.arange(12) ** 2)


def decay_with(**options):
    def decay(t, a, k):
        return solve_ivp(lambda _, y: -k * y, (0, t[-1]), [a], t_eval=t, **options).y[0]

    return decay


@pytest.mark.parametrize(
    ("options", "evaluations"),
    [({}, 300), ({"events": lambda _, y: y[0] - 1}, 300), ({"events": [], "max_step": 5e6}, 10)],
    ids=["traced", "with events", "above the usual limit everywhere"],
)
def test_a_stiff_guess_is_ruled_out(options, evaluations, monkeypatch):
    monkeypatch.setattr(solver_limit, "_EVALUATIONS", evaluations)  # To be quick.
    fit = ds.fit(decay_with(**options), SECONDS, Y)
    exact = ds.fit(lambda t, a, k: a * np.exp(-k * t), SECONDS, Y)
    assert fit.compiled == (not options)
    assert fit.params == pytest.approx(exact.params, rel=2e-3)


def test_given_starting_values_have_no_limit(monkeypatch):
    monkeypatch.setattr(solver_limit, "_EVALUATIONS", 0)
    model = decay_with(events=[])
    assert ds.fit(model, SECONDS, Y, init={"a": 4, "k": 2e-7}).params["a"] == pytest.approx(5, 0.02)
    with pytest.raises(ValueError, match=r"solve_ivp did not finish .* Give starting values"):
        ds.fit(model, SECONDS, Y)
