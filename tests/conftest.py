import gc
import os
import signal

from hypothesis import HealthCheck, settings

# Each core has a worker, so the peers' idle threads would only spin against the other workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A run in the background inherits an ignored Ctrl-C, and the endless fits that test it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks all the peers' modules.
