"""The default method on test problems that it was not tuned on."""

import numpy as np
import pytest
from mgh import PROBLEMS

import downslope as ds


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_more_garbow_hillstrom(name, engine):
    model, residuals, start, minima = PROBLEMS[name]
    i = np.arange(1.0, residuals + 1)
    fit = ds.fit(model, i, 0 * i, init={"x": np.array(start, float)}, engine=engine)
    assert fit.status == "converged"
    assert any(fit.loss * residuals == pytest.approx(x, rel=1e-5, abs=1e-18) for x in minima)
