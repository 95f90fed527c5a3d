"""lmfit's line shapes and Astropy's models compile as they are, and give their own values."""

import inspect

import numpy as np
import pytest
from astropy.modeling import Fittable1DModel, models
from lmfit import lineshapes
from numpy.testing import assert_allclose

import downslope as ds

X = np.linspace(0.05, 0.95, 40)
# These compute with Astropy's units, which a trace cannot follow.
WITH_UNITS = {"BlackBody", "NFW"}


def lmfit_shape(name):
    function = getattr(lineshapes, name)
    arguments = inspect.signature(function).parameters.values()
    return function, [x.name for x in arguments if isinstance(x.default, int | float)]


def astropy_model(name):
    kind = getattr(models, name)
    return kind().evaluate, list(kind.param_names)


MODELS = dict.fromkeys(lineshapes.functions, lmfit_shape) | {
    name: astropy_model
    for name, kind in vars(models).items()
    if isinstance(kind, type) and issubclass(kind, Fittable1DModel) and kind.__name__ == name
}


@pytest.mark.parametrize("name", sorted(MODELS.keys() - WITH_UNITS))
def test_it_compiles_and_gives_its_own_loss_and_gradient(name):
    function, names = MODELS[name](name)

    def loss(values):
        return np.mean((function(X.copy(), **values) - X) ** 2)

    start = {each: np.float64(1.1 + 0.13 * i) for i, each in enumerate(names)}
    problem = ds.Problem(function, X, X, init=start, engine="numpy")
    assert problem.objective.model.untraced is None
    for shift in (0, 0.615):
        at = {each: value - shift * (i > 0) for i, (each, value) in enumerate(start.items())}
        assert problem.loss(at) == pytest.approx(loss(at), rel=1e-11)
        slopes = [
            (loss(at | {x: at[x] + 1e-6}) - loss(at | {x: at[x] - 1e-6})) / 2e-6 for x in names
        ]
        assert_allclose([problem.gradient(at)[x] for x in names], slopes, rtol=1e-5, atol=1e-8)
