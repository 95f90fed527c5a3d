"""Traced distributions and special functions give SciPy's values, in machine code too."""

import numpy as np
import pytest
from expressions import differences, run, trace
from numpy.testing import assert_allclose
from scipy import special, stats

from downslope.graph.distributions import _CONTINUOUS, _DISCRETE
from downslope.graph.gradient import gradient
from downslope.graph.paths import traced_call

# With the ends of every support, for a location of 1 and a scale of 2.
X = np.array([-30, -2, 0.5, 1, 1.001, 1.5, 2, 2.7, 3, 4, 5, 6, 7, 25, np.nan])
SHAPES = {
    "binom": [(5, 0.3), (5, 0), (5, 1), (0, 0.5), (2.5, 0.5), (5, 1.1)],
    "nbinom": [(2.5, 0.3), (3, 1), (0, 0.5)],
    "poisson": [(3.5,), (0,), (-1,)],
    "geom": [(0.3,), (1,), (0,)],
    "bernoulli": [(0.3,), (0,), (1,), (2,)],
}


def traced(model, columns, params):
    return trace(lambda **values: traced_call(model, **values), columns, params)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*_CONTINUOUS, *_DISCRETE])
def test_distributions(name):
    distribution = getattr(stats, name)
    count, density = distribution.numargs, "pmf" if name in _DISCRETE else "pdf"
    methods = [log + each for each in (density, "cdf", "sf") for log in ("", "log")]

    def model(x, shapes, scale):
        keywords = {"loc": 1} if name in _DISCRETE else {"loc": 1, "scale": scale}
        given = [shapes[i] for i in range(count)]
        frozen = distribution(*given, **keywords)
        plain = [getattr(distribution, each)(x, *given, **keywords) for each in methods[:3]]
        return np.stack(plain + [getattr(frozen, each)(x) for each in methods[3:]], 1)

    node, _ = traced(model, {"x": X}, {"shapes": np.ones(2), "scale": 1.0})
    for shapes in SHAPES.get(name, [(2.5, 4), (1, 1), (2, 2), (0.6, 0.7), (-1, 2)]):
        for scale in (2.0, -1.0):
            params = {"shapes": np.resize(shapes, 2).astype(float), "scale": scale}
            (found,), expected = run("numpy", [node], {"x": X}, params), model(X, **params)
            expected[np.isnan(expected[:, 0])] = np.nan  # SciPy's logcdf forgets to.
            # The logarithm of a tail that has underflowed says nothing of either side.
            is_lost = np.exp(expected) < (1e-9 if name == "skewnorm" else 1e-300)
            is_lost[:, ::2] = False
            is_lost &= np.exp(found) < 1e-9
            found[is_lost] = expected[is_lost]
            assert_allclose(found, expected, rtol=1e-7, atol=1e-14, err_msg=str(params))


def test_a_distribution_frozen_outside_the_model():
    frozen = stats.gamma(2.5, scale=3)
    node, _ = traced(lambda x, a: frozen.pdf(a * x) + frozen.mean(), {"x": X}, {"a": 1.0})
    assert_allclose(run("native", [node], {"x": X}, {"a": 2.0})[0], frozen.pdf(2 * X) + 7.5)


def test_a_subclass_is_not_taken_for_its_base():
    class Wider(type(stats.norm)):
        def _pdf(self, x):
            return super()._pdf(x / 2) / 2

    wider = Wider(name="norm")
    with pytest.raises(TypeError):
        traced(lambda x, a: wider.pdf(x, a), {"x": X}, {"a": 1.0})


U = np.linspace(0.06, 0.94, 9)
FUNCTIONS = {
    **{
        name: lambda u, a, name=name: getattr(special, name)(u * a)
        for name in (
            *(
                "erfcinv",
                "erfi",
                "loggamma",
                "k0e",
                "k1e",
                "entr",
                "exp10",
                "softplus",
                "factorial",
            ),
        )
    },
    **{
        name: lambda u, a, name=name: getattr(special, name)(1.3 + a, u * a)
        for name in (
            *("gammaincinv", "gammainccinv", "ive", "kve", "jve", "yve", "poch", "owens_t"),
            *("stdtrit", "chdtr", "chdtrc", "rel_entr", "comb"),
        )
    },
    **{
        name: lambda u, a, name=name: getattr(special, name)(1.3 + a, 2 * a, u * a)
        for name in ("betaincc", "betaincinv", "betainccinv", "hyp1f1")
    },
    "hyp2f1": lambda u, a: special.hyp2f1(a, 2 * a, 3 + a, u * a),
    "rgamma": lambda u, a: special.rgamma(np.round(u * 6) / 2 - 2 + (a - 0.9)),
    "kn": lambda u, a: special.kn(2, u * a) + special.yn(1, u * a),
    "polygamma": lambda u, a: special.polygamma(1, u * a),
    "spherical_jn": lambda u, a: sum(special.spherical_jn(n, (u - 0.5) * a * 9) for n in range(3)),
    "logsumexp": lambda u, a: special.logsumexp([u * a * 2000, u * u * 2000], axis=0),
    "weighted": lambda u, a: special.logsumexp(np.outer(u, [1, a]), 1, b=[a, 2]),
    "softmax": lambda u, a: special.softmax(np.outer(u, [1, a, 3]), axis=1)[:, 1],
    "log_softmax": lambda u, a: special.log_softmax(np.outer(u, [1, a, 3]), axis=1)[:, 1],
}
for _name in ("exp", "log", "log10", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh"):
    FUNCTIONS[f"complex {_name}"] = lambda u, a, name=_name: parts(getattr(np, name)(spiral(u, a)))
for _name in ("wofz", "erfcx", "loggamma", "gamma"):
    FUNCTIONS[f"complex {_name}"] = lambda u, a, name=_name: parts(
        getattr(special, name)(spiral(u, a))
    )
FUNCTIONS["complex powers"] = lambda u, a: parts(
    spiral(u, a) ** (a + 1j) / spiral(u, 1) ** -3 + 2 ** (1j * a) + np.sqrt(-a * (u + 0j))
)


def spiral(u, a):
    return 4 * u * np.exp(11j * u * a)


def parts(z):
    return z.real + 0.37 * z.imag + np.angle(z) + abs(z)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_functions_and_their_derivatives(name):
    model, params = FUNCTIONS[name], {"a": 0.9}
    node, variables = traced(model, {"u": U}, params)
    outputs = [node, *gradient(node, variables)]
    slopes = differences(lambda at: model(U, **at), params, "a")
    is_long = name in ("complex loggamma", "complex gamma")  # To compile.
    value, slope = run("numpy" if is_long else "native", outputs, {"u": U}, params)
    assert_allclose(value, model(U, **params), rtol=1e-11, atol=1e-14)
    assert_allclose(slope, slopes, rtol=1e-6, atol=1e-7)
