"""NumPy function -> graph -> gradient. Knows nothing of fitting."""

from downslope.graph import functions as _functions  # noqa: F401  (registers the tracing rules)
