import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def plates():
    """Five ragged, interleaved decays, in the order of no column."""
    rng = np.random.default_rng(0)
    run = rng.permutation(np.repeat(np.arange(5), [12, 20, 15, 30, 18]))
    t = rng.uniform(0, 5, len(run))
    mean = (20 + 5 * run) * np.exp(-(0.6 + 0.1 * run) * t) + 4
    return pd.DataFrame(
        {
            "run": [f"run {each}" for each in run],
            "number": run,
            "t": t,
            "y": mean + rng.normal(0, 0.3, len(t)),
            "count": rng.poisson(mean).astype(float),
            "w": rng.uniform(0.5, 2, len(t)),
        }
    )


@pytest.fixture
def cube():
    """Times, the true rates of a 3 × 4 image, and its decays along the last axis."""
    rng = np.random.default_rng(1)
    t, k = np.linspace(0, 5, 25), rng.uniform(0.5, 1.5, (3, 4))
    return t, k, 20 * np.exp(-k[..., None] * t) + 4 + rng.normal(0, 0.05, (3, 4, 25))
