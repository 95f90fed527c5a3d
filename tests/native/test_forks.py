"""A child forked while another thread holds one of the compiler's locks can still compile."""

import multiprocessing
import threading
import time

import numpy as np
import pytest
from llvmlite.binding import ffi

import downslope as ds
from downslope.graph import nodes


def fitted_scale(power):
    t = np.linspace(1, 2, 20)
    return ds.fit(lambda t, a: a * t**power, t, 3 * t**power, init={"a": 1}).params["a"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("lock", [ffi.lib._lock, nodes._interning], ids=["LLVM", "nodes"])
def test_a_fork_while_another_thread_holds_a_lock(lock):
    fitted_scale(0.7)
    taken = threading.Event()

    def hold():
        with lock:
            taken.set()
            time.sleep(0.3)

    holder = threading.Thread(target=hold)
    holder.start()
    taken.wait()
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(fitted_scale, [0.7123]).get(60) == pytest.approx(3)
    holder.join()
