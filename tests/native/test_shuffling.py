"""Compiled shuffles against NumPy's, so that a seed means one order in every engine."""

from functools import cache

import numpy as np
import pytest

from downslope.methods.sgd.sampling import Orders
from downslope.native import shuffling


@pytest.mark.parametrize("rows", [1, 2, 3, 17, 200, 257, 20_000, 32_768, 32_769, 65_536, 150_001])
def test_orders_are_numpys(rows):
    for seed, position in [(0, 0), (1, 0), (7, 1_000_000)]:
        compiled, plain = (Orders("shuffle", rows, seed, x).around(position) for x in (True, False))
        np.testing.assert_array_equal(compiled[0], plain[0])


@pytest.fixture(params=[16, 32, 64])
def each_vector_width(request, monkeypatch):
    monkeypatch.setattr(shuffling, "vector_registers", lambda: (request.param, 16))
    monkeypatch.setattr(shuffling, "_compiled", cache(shuffling._compiled.__wrapped__))


@pytest.mark.usefixtures("each_vector_width")
@pytest.mark.parametrize(
    ("rows", "batch"), [(32_769, 32_768), (65_536, 16_384), (150_001, 50_000), (40_000, 13_333)]
)
def test_large_batches_hold_the_same_rows_in_stored_order(rows, batch):
    for seed in range(3):
        found, _ = Orders("shuffle", rows, seed, True, batch).around(rows)
        plain, _ = Orders("shuffle", rows, seed).around(rows)
        expected = [np.sort(plain[at : at + batch]) for at in range(0, rows, batch)]
        np.testing.assert_array_equal(found, np.concatenate(expected))


@pytest.mark.usefixtures("each_vector_width")
def test_hashes_of_all_32_bits():
    first, limit, factor = 2**32 - 64, 3 * 2**30, 2654435761
    products = [(number + 5) * factor % 2**32 for number in range(first, 2**32)]
    expected = [x ^ x >> 16 for x in products if x ^ x >> 16 < limit]
    found = np.zeros(64, np.uint32)
    shuffling._run(shuffling._scrambler(1), found, 0, first, 2**32, limit, 32, 5, factor)
    assert found.tolist() == expected + [0] * (64 - len(expected))
