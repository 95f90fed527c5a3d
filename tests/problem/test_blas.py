"""BLAS keeps to one thread during a fit, and gets its threads back afterwards."""

import scipy.linalg  # noqa: F401
from threadpoolctl import threadpool_info, threadpool_limits

from downslope.problem.blas import one_blas_thread


def thread_counts():
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == "blas"}


def test_the_last_fit_to_end_restores_the_threads():
    with threadpool_limits(2, user_api="blas"):
        before = thread_counts()
        with one_blas_thread():
            with one_blas_thread():
                assert thread_counts() == {1}
            assert thread_counts() == {1}
        assert thread_counts() == before
