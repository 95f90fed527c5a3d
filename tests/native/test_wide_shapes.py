"""Shapes so wide that tiles shrink, blocks have remainders and operands are repacked."""

import numpy as np
import pytest
from curves import values
from numpy.testing import assert_allclose

import downslope as ds


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("inputs", "hidden", "classes", "batch"), [(700, 67, 10, 150), (33, 130, 3, 1)]
)
def test_a_network_steps_as_in_numpy(inputs, hidden, classes, batch, dtype):
    rng = np.random.default_rng(0)
    X, labels = rng.normal(size=(310, inputs)), np.arange(310) % classes
    init = {
        "W": rng.normal(size=(inputs, hidden)) / inputs**0.5,
        "b": np.zeros(hidden),
        "V": rng.normal(size=(hidden, classes)) / hidden**0.5,
    }
    native, reference = (
        ds.fit(
            lambda X, W, b, V: np.tanh(X @ W + b) @ V,
            X,
            labels,
            loss="softmax",
            init=init,
            dtype=dtype,
            engine=engine,
            method=ds.SGD(0.05, 0.5, batch_size=batch, steps=4, stop=ds.Box(b=(5, 6))),
        )
        for engine in ("native", "numpy")
    )
    assert_allclose(values(native), values(reference), atol=100 * np.finfo(dtype).eps)
    assert native.loss == pytest.approx(reference.loss, rel=100 * float(np.finfo(dtype).eps))
