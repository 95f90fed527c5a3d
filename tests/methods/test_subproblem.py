"""The trust-region subproblem, in Python and in machine code, against SciPy's solvers."""

import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_allclose

from downslope.methods.trust_region.quadratic import SADDLE_SHIFT, QuadraticModel
from downslope.methods.trust_region.subproblem import Subproblem
from downslope.native.routines import Routine


class Harness:
    """Minimises |J·theta − y|²/2 + l1·|theta| in one step."""

    def __init__(self, hessian, gradient, theta, low=-np.inf, high=np.inf, l1=0.0, radius=np.inf):
        size = len(theta)
        self.model, self.subproblem = QuadraticModel(size), Subproblem(size)
        self.model.hessian[:], self.model.gradient[:], self.model.theta[:] = (
            hessian,
            gradient,
            theta,
        )
        self.low, self.high, self.l1 = (np.full(size, x, float) for x in (low, high, l1))
        self.radius, self.found = float(radius), np.zeros(3)

    def run(self):
        model, subproblem = self.model, self.subproblem
        model.normalise()
        subproblem.constrain(self.low, self.high, self.l1)
        subproblem.metric[:] = model.scale
        subproblem.solve(model, 0.0)
        subproblem.solve_within(model, self.radius)
        self.found[0], self.found[1], self.found[2] = (
            subproblem.damping,
            subproblem.reduction,
            model.shift,
        )
        return 0


@pytest.fixture(params=["python", "machine code"], scope="module")
def solve(request):
    def solved(*args, **keywords):
        harness = Harness(*args, **keywords)
        with np.errstate(all="ignore"):
            (harness.run if request.param == "python" else Routine(harness.run, len(args[2])))()
        return harness

    return solved


def least_squares(seed, size):
    rng = np.random.default_rng(seed)
    J = (rng.normal(size=(40, size)) + rng.normal(size=(40, 1))) * 10 ** rng.uniform(-3, 3, size)
    y, theta = 3 * rng.normal(size=40), rng.uniform(-0.1, 0.1, size) / J.std(0)
    return J, y, (J.T @ J, J.T @ (J @ theta - y), theta)


CASES = given(st.integers(0, 999), st.integers(1, 12))


@CASES
@settings(max_examples=25)
def test_the_free_step_is_least_squares(solve, seed, size):
    J, y, model = least_squares(seed, size)
    found, (exact, residual, *_) = solve(*model), np.linalg.lstsq(J, y)
    assert_allclose(found.subproblem.target, exact, rtol=1e-6)
    assert found.found[1] == pytest.approx((np.sum((J @ model[2] - y) ** 2) - residual[0]) / 2)


@CASES
@settings(max_examples=25)
def test_a_radius_gives_a_levenberg_marquardt_step_of_that_length(solve, seed, size):
    _, _, (hessian, gradient, theta) = least_squares(seed, size)
    scale = np.sqrt(hessian.diagonal())
    radius = np.linalg.norm(scale * np.linalg.solve(hessian, gradient)) / (2 + seed)
    found = solve(hessian, gradient, theta, radius=radius)
    step, damping = found.subproblem.step, found.found[0]
    assert 0.999 < np.linalg.norm(scale * step) / radius <= 1.1
    assert_allclose((hessian + damping * np.diag(scale**2)) @ step, -gradient, rtol=1e-7)


@CASES
@settings(max_examples=25)
def test_bounds_give_bounded_least_squares(solve, seed, size):
    J, y, model = least_squares(seed, size)
    limit = 0.2 / J.std(0)
    exact = scipy.optimize.lsq_linear(J, y, (-limit, limit), "bvls", tol=1e-14).x
    assert_allclose(
        solve(*model, -limit, limit).subproblem.target / limit, exact / limit, atol=1e-7
    )


@CASES
@settings(max_examples=25)
def test_an_l1_penalty_meets_its_optimality_conditions(solve, seed, size):
    J, y, model = least_squares(seed, size)
    l1 = 10 * J.std(0)
    theta = solve(*model, l1=l1).subproblem.target
    pull = J.T @ (y - J @ theta) / l1
    assert_allclose(pull[theta != 0], np.sign(theta[theta != 0]), rtol=1e-6)
    assert (abs(pull[theta == 0]) <= 1 + 1e-9).all()


def test_a_singular_hessian_gives_the_shortest_step(solve):
    found = solve(np.ones((2, 2)), np.array([-2.0, -2.0]), np.zeros(2))
    assert_allclose(found.subproblem.target, [1, 1], rtol=1e-2)
    assert found.subproblem.target.sum() == pytest.approx(2)


def test_an_indefinite_hessian_is_shifted_and_gives_descent(solve):
    gradient = np.array([1.0, 0.5])
    found = solve(np.array([[1.0, 3], [3, 1]]), gradient, np.zeros(2))
    assert found.found[2] > 2 > SADDLE_SHIFT
    assert found.subproblem.step @ gradient < 0
