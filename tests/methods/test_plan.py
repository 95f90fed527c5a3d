"""The plan that each kind of problem gets."""

import numpy as np
import pytest
from curves import decay, noisy_decay

import downslope as ds
from downslope.methods.plan import Attempt, ProblemTraits, Solver, plan_for

NEWTON, LBFGS, ADAM = Solver.TRUST_REGION, Solver.LBFGS, Solver.SCHEDULE_FREE
CONVEX = {"is_linear": True, "has_linear_core": True, "is_convex": True}


@pytest.mark.parametrize(
    ("rows", "size", "traits", "solvers"),
    [
        (100, 3, {}, (NEWTON,)),
        (10**7, 600, {}, (NEWTON,)),
        (10**5, 601, {}, (ADAM,)),
        (10**5, 20_001, {"shared": 1}, (NEWTON,)),
        (10**4, 100, {"has_layers": True}, (NEWTON,)),
        (10**4, 101, {"has_layers": True}, (ADAM,)),
        (10**4, 101, {"picks_nearest": True}, (ADAM,)),
        (10**4, 6, {"is_k_means": True}, (Solver.K_MEANS,)),
        (10**6, 20, CONVEX, (NEWTON, LBFGS)),
        (10**6, 500, CONVEX, (NEWTON, LBFGS)),
        (10**6, 500, CONVEX | {"wants_errors": False}, (LBFGS, NEWTON, LBFGS)),
        (10**6, 500, CONVEX | {"wants_errors": False, "has_costly_passes": True}, (NEWTON, LBFGS)),
        (10**6, 200, CONVEX | {"outputs": 10}, (LBFGS, NEWTON, LBFGS)),
        (10**5, 1000, CONVEX, (LBFGS, NEWTON, LBFGS)),
        (10**5, 10**6, CONVEX, (LBFGS,)),
        (10**5, 5000, CONVEX | {"shared": 3}, (NEWTON, LBFGS)),
        (10**5, 5000, CONVEX | {"shared": 3, "has_l1": True}, (LBFGS,)),
        (10**5, 1000, {"has_linear_core": True}, (LBFGS,)),
    ],
)
@pytest.mark.parametrize("tolerance", [None, 0.5])
def test_the_solvers(rows, size, traits, solvers, tolerance):
    assert (
        plan_for(ProblemTraits(rows, size, row_width=size, **traits), tolerance).solvers == solvers
    )


@pytest.mark.parametrize(
    ("profile", "expected"),
    [
        (ProblemTraits(10_000, 3), {"samples": (), "tolerance": 1e-7}),
        (ProblemTraits(2_000_000, 3), {"samples": (3906, 31_250, 250_000), "tolerance": 0.03}),
        (ProblemTraits(2_000_000, 3, can_sample=False), {"samples": ()}),
        (ProblemTraits(2_000_000, 20, row_width=20, **CONVEX), {"subsample_hessian": True}),
        (ProblemTraits(2_000_000, 5, row_width=5, **CONVEX), {"subsample_hessian": False}),
        (ProblemTraits(100, 3, is_piecewise_linear=True), {"smooth_loss": True}),
        (
            ProblemTraits(100, 3),
            {"attempts": (Attempt.FOLLOW_VALLEY, Attempt.EXACT_HESSIAN, Attempt.RESTART)},
        ),
        (ProblemTraits(100, 30, has_layers=True), {"patience": 20}),
    ],
)
def test_the_stages(profile, expected):
    plan = plan_for(profile)
    assert {name: getattr(plan, name) for name in expected} == expected


def test_a_problem_prints_its_plan():
    t, y = noisy_decay(50_000)
    problem = ds.Problem(decay, t, np.rint(10 * y.clip(0)), loss="poisson")
    lines = str(ds.Auto().plan(problem.objective)).splitlines()
    assert lines[0] == "solvers: trust region"
    assert {
        "samples: 781, 6250",
        "attempts: follow valley, barrier, exact Hessian, all rows, restart",
    } < {*lines}
