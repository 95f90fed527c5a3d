"""NumPy function -> graph -> gradient. Knows nothing of fitting."""

# These register the rules by which functions are traced.
from downslope.graph import (  # noqa: F401
    complex_numbers,
    distributions,
    functions,
    python_functions,
    scipy_functions,
    selections,
)
