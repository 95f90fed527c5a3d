"""`fit_each` fits a complex y in both its parts, as `fit` does."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

import downslope as ds

W, SIGMA = np.linspace(0.1, 5, 30), np.linspace(0.01, 0.05, 30)


def impedance(w, r, tau):
    return r / (1 + 1j * w * tau)


def stacked(_, r, tau):
    return impedance(W, r, tau).view(float)


@pytest.fixture
def spectra():
    noise = np.random.default_rng(0).normal(size=(3, 60)).view(complex)
    return impedance(W, np.array([[1], [2], [3]]), 0.7) + SIGMA * noise


@pytest.fixture
def frame(spectra):
    columns = {"w": W.repeat(3), "s": SIGMA.repeat(3), "z": spectra.T.ravel()}
    return pd.DataFrame(columns | {"cell": [0, 1, 2] * 30})


def assert_agrees_with_scipy(fits, spectra):
    for at, z in enumerate(spectra):
        values, covariance = curve_fit(
            stacked, np.arange(60), z.view(float), sigma=SIGMA.repeat(2), absolute_sigma=True
        )
        assert [x[at] for x in fits.params.values()] == pytest.approx(values, 1e-5)
        errors = [x[at] for x in fits.stderr.values()]
        assert errors == pytest.approx(np.sqrt(covariance.diagonal()), 1e-4)
        assert fits[at].dof == 58


def test_the_lines_of_an_array(spectra, tmp_path):
    ds.fit_each(impedance, W, spectra, sigma=SIGMA).save(tmp_path / "cells.fit")
    fits = ds.load(tmp_path / "cells.fit", impedance)
    assert_agrees_with_scipy(fits, spectra)
    expected = impedance(W, *(x[:, None] for x in fits.params.values()))
    np.testing.assert_allclose(fits.predict(W), expected)


@pytest.mark.parametrize("is_named", [True, False])
def test_the_groups_of_a_table(spectra, frame, is_named):
    fits = ds.fit_each(impedance, frame, "z" if is_named else frame["z"], by="cell", sigma="s")
    assert_agrees_with_scipy(fits, spectra)
    expected = impedance(frame["w"], *(x[frame["cell"]] for x in fits.params.values()))
    np.testing.assert_allclose(fits.predict(frame), expected)


@pytest.mark.parametrize("blank", [np.nan, np.ma.masked])
def test_a_missing_value_is_left_out_in_both_parts(spectra, blank):
    spectra = np.ma.asarray(spectra)
    spectra[1, 4] = blank
    expected = ds.fit(impedance, np.delete(W, 4), np.delete(spectra.data[1], 4))
    fits = ds.fit_each(impedance, {"w": W, "z": spectra}, "z", missing="drop")
    for fit in (fits[1], ds.fit(impedance, W, spectra[1], missing="drop")):
        assert (fit.rows, fit.dropped, fit.dof) == (29, 1, 56)
        assert fit.params == pytest.approx(expected.params)
        assert fit.stderr == pytest.approx(expected.stderr, 1e-5)
