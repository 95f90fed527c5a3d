"""The parts that all solvers share: endings, the history, the monitor and the finish."""

import string

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from numpy.testing import assert_array_equal

import downslope as ds
from downslope.methods import history
from downslope.methods.finish import centre_classes, finish
from downslope.methods.monitor import Monitor
from downslope.methods.solution import Run
from downslope.methods.termination import Ending

X, Y = np.arange(5.0), np.array([0.1, 0.9, 2.2, 2.8, 4.1])
BEST = np.polyfit(X, Y, 1)
DETAILS = {"reason": "a rule", "peak": 1e9, "step": 7, "column": "t", "offset": 1990}


def monitor_for(run=None, **options):
    objective = ds.Problem(lambda x, a, b: a * x + b, X, Y).objective
    return Monitor(objective, run or Run(), "test", **options)


def log_of(steps, losses=None):
    """Rows whose parameters are (step, -step) and whose gradient is (3, 4)."""
    losses = [1 / (1 + step) for step in steps] if losses is None else losses
    rows = zip(steps, losses, strict=True)
    return np.array([[n, n, loss, 5, 2**0.5, n, -n, 3, 4] for n, loss in rows], float)


@pytest.mark.parametrize("ending", Ending, ids=lambda ending: ending.name)
def test_each_ending_gives_its_status_and_a_whole_message(ending):
    monitor = monitor_for()
    monitor.extend(log_of(range(4)))
    solution = finish(monitor, ending, BEST, monitor.objective.value(BEST), names="ab", **DETAILS)
    assert (solution.status, solution.steps) == (ending.status, 3)
    assert all(text in solution.verdict for text, *_ in string.Formatter().parse(ending.template))
    assert (solution.information is not None) == (ending is Ending.CONVERGED)
    assert bool(solution.no_errors) == (ending is not Ending.CONVERGED)
    assert Ending(int(ending)) is ending
    assert bool(ending) == (ending.status != "running")


def test_messages_name_their_causes():
    monitor = monitor_for()
    monitor.extend(log_of(range(1201)))
    assert "after 1,200 steps" in finish(monitor, Ending.STEP_LIMIT, BEST, 1).verdict
    assert "as 'a'" in finish(monitor, Ending.UNBOUNDED, BEST, 1, names=["a"]).verdict
    assert finish(monitor, Ending.ILL_CONDITIONED, BEST, 1, **DETAILS).verdict.endswith("t - 1990")


def test_one_budget_and_one_history_span_attempts():
    monitor = monitor_for(max_steps=5)
    monitor.start(np.zeros(2), 9.0, 7.0)
    monitor.step(np.array([3.0, 4.0]), 8.0, 6.0)
    finish(monitor, Ending.STALLED, np.ones(2), 1.0)
    monitor.extend(log_of([1, 2, 3]))
    assert (monitor.steps, monitor.steps_left) == (3, 2)
    steps = finish(monitor, Ending.PLATEAU, BEST, 0.125).history
    assert_array_equal(steps.step, [0, 1, 2, 3])
    assert_array_equal(steps.loss, [9, 8, 1 / 3, 0.125])
    assert_array_equal(steps.gradient_norm, [7, 6, 5, 5])
    assert_array_equal(steps.step_norm[:2], [0, 5])
    assert_array_equal(steps.theta, [[0, 0], [3, 4], [2, -2], BEST])
    assert_array_equal(steps.gradient[1:3], [[np.nan, np.nan], [3, 4]])


@settings(max_examples=30)
@given(st.integers(1, 12), st.lists(st.integers(1, 40), min_size=1, max_size=8))
def test_a_full_history_keeps_evenly_spaced_steps_however_they_arrive(capacity, blocks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "_MAX_VALUES", 2 * capacity)
        by_block, by_step = monitor_for(), monitor_for()
    by_block.extend(log_of([0]))
    by_step.start(np.zeros(2), 1.0)
    for count in blocks:
        log = log_of(range(by_block.steps + 1, by_block.steps + 1 + count))
        by_block.extend(log)
        for row in log:
            by_step.step(row[5:7], row[2])
    total, stride = sum(blocks), 1
    while total // stride >= capacity:
        stride *= 2
    for monitor in (by_block, by_step):
        kept = monitor.history(BEST, 0.0)
        assert_array_equal(kept.step, [*range(0, total, stride), total])
        assert_array_equal(kept.theta[:-1, 0], kept.step[:-1])


def test_the_callback_sees_only_steps_on_all_rows_and_can_end_the_fit():
    shown, asked = [], []

    def callback(progress):
        asked.append(progress.snapshot())
        return len(asked) == 2

    monitor = monitor_for(Run(on_progress=shown.append, on_epoch=callback))
    assert monitor.is_watched
    assert not monitor_for(Run(on_progress=shown.append)).is_watched
    assert monitor.extend(log_of([0])) is Ending.RUNNING
    assert monitor.step(BEST, 1.0, on_all_rows=False) is Ending.RUNNING
    assert monitor.step(BEST, 1.0) is Ending.RUNNING
    assert monitor.extend(log_of([3, 4])) is Ending.CALLBACK
    assert (len(shown), [each.steps for each in asked]) == (3, [2, 4])
    assert asked[1].status == "running"
    assert asked[1].loss == pytest.approx(np.mean((4 * X - 4 - Y) ** 2))


def test_a_plateau_is_judged_within_one_attempt():
    monitor = monitor_for(patience=3)
    assert monitor.extend(log_of(range(4), [4, 3, 2, 1])) is Ending.RUNNING
    assert monitor.extend(log_of(range(3, 6), [9, 8, 7])) is Ending.RUNNING
    endings = [monitor.step(BEST, 6.9999) for _ in range(3)]
    assert endings == [Ending.RUNNING, Ending.RUNNING, Ending.PLATEAU]


@pytest.mark.parametrize(("shift", "has_errors"), [(0.001, True), (1, False)])
def test_a_first_order_method_gets_errors_only_near_the_optimum(shift, has_errors):
    monitor, theta = monitor_for(), BEST + shift
    loss = monitor.objective.value(theta)
    solution = finish(monitor, Ending.BUDGET, theta, loss, first_order=True)
    assert (solution.information is not None) == has_errors


def test_classes_are_centred_in_vectors_and_in_columns():
    values = np.array([1.0, 2, 6, 0, 0, 3])
    assert_array_equal(centre_classes(values, 3), [-2, -1, 3, -1, -1, 2])
    assert_array_equal(centre_classes(np.c_[values, values], 3)[:, 1], [-2, -1, 3, -1, -1, 2])
