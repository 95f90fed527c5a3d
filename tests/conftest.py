import signal

from hypothesis import HealthCheck, settings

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
