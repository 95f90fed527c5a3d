"""Many independent fits in one call: `fit_each`, and the `Fits` that it returns."""
