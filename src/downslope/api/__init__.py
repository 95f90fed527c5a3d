"""The facade: `Problem` says what to fit, and `Fit` is the result."""
