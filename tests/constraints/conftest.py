import lmfit
import numpy as np
import pytest


@pytest.fixture
def decay():
    """Thirty rows of a·exp(−k·t) + c, with error bars."""
    rng = np.random.default_rng(1)
    t, bar = np.linspace(0, 4, 30), rng.uniform(0.05, 0.2, 30)
    return {"t": t, "y": 3 * np.exp(-0.8 * t) + 1.4 + bar * rng.normal(size=30), "bar": bar}


@pytest.fixture
def by_lmfit():
    """Return lmfit's minimiser and result. A text among the values is a constraint."""

    def solve(residuals, scale_covar=True, **values):
        params = lmfit.Parameters()
        for name, value in values.items():
            params.add(name, **{"expr" if isinstance(value, str) else "value": value})
        minimiser = lmfit.Minimizer(lambda x: residuals(**x.valuesdict()), params)
        minimiser.scale_covar = scale_covar
        return minimiser, minimiser.leastsq(xtol=1e-13, ftol=1e-13)

    return solve
