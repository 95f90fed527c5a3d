"""The parts of `fit_each`: its problems, the runner that solves them, and the `Fits`."""
