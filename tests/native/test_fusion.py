"""Products and sums are fused wherever nothing can tell, and nowhere else."""

import subprocess
import sys

import numpy as np
import pytest
from expressions import run, trace
from numpy.testing import assert_array_equal

import downslope as ds
from downslope.graph.gradient import gradient
from downslope.graph.nodes import ancestry
from downslope.native.rewrites.fusion import unfused_nodes


def test_a_threshold_on_a_product():
    def model(t, a, b):
        return a * (t * 0.1 - 3 > 0) + b

    t = np.arange(25.0, 36)
    fit = ds.fit(model, t, model(t, 2, 1), init={"a": 2, "b": 0})
    assert fit.params == pytest.approx({"a": 2, "b": 1})


def test_a_root_at_the_edge_of_its_domain():
    def model(x, a, b):
        return a * np.sqrt(0.7 * 0.7 - x**2) + b

    x = np.linspace(-0.7, 0.7, 600_001)
    fit = ds.fit(model, x[::6000], model(x[::6000], 2, 1))
    assert fit.params == pytest.approx({"a": 2, "b": 1})
    np.testing.assert_allclose(fit.predict(x), model(x, 2, 1), rtol=1e-8)


@pytest.mark.parametrize(
    "jump",
    [np.log, np.sqrt, np.ceil, np.sign, np.reciprocal, np.cbrt, lambda v: np.where(v, 1.0, 0.0)],
)
def test_zero_stays_zero(jump):
    columns, params = {"t": np.full(40, 30.0)}, {"a": 0.1}
    node, _ = trace(lambda t, a: jump(t * a - 3), columns, params)
    with np.errstate(all="ignore"):
        assert_array_equal(run("native", [node], columns, params)[0], jump(np.zeros(40)))


def test_a_smooth_model_and_its_gradient_may_fuse():
    def model(t, y, a, k, c):
        return (a * np.exp(-k * t + c) + c * t - y) ** 2

    node, variables = trace(model, {"t": np.ones(1), "y": np.ones(1)}, dict.fromkeys("akc", 1.0))
    unfused = unfused_nodes(ancestry([node, *gradient(node, variables, summed=True)]))
    assert not [each for each in unfused if each.kind == "map"]


@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's PR_SET_MDWE")
def test_a_process_that_may_not_map_executable_memory():
    program = """
import ctypes, sys
import numpy as np, downslope as ds
if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
    sys.exit(77)
x = np.linspace(0, 1, 300_000)
print(round(ds.fit(lambda x, a, k: a * np.exp(k * x), x, 2 * np.exp(x)).params["a"], 6))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("this kernel cannot forbid executable memory")
    assert (done.returncode, done.stdout) == (0, "2.0\n"), done.stderr
