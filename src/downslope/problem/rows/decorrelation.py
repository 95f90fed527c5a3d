"""Turns residuals with correlated errors into independent ones (generalised least squares)."""

import numpy as np
lazy import scipy.linalg


def cholesky_factor(covariance: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return the lower triangular root of a covariance, with the identity for absent values."""
    factor, block = np.eye(len(present)), np.ix_(present, present)
    try:
        factor[block] = np.linalg.cholesky(covariance[block])
    except np.linalg.LinAlgError:
        raise ValueError("`sigma` must be positive definite.") from None
    return factor


def decorrelated(factor: np.ndarray, values: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return factor⁻¹·values. Absent values, which may be NaN, stay as they are."""
    values = np.asarray(values, float)
    known = np.where(present, values.T, 0).T
    solved = scipy.linalg.solve_triangular(factor, known, lower=True, check_finite=False)
    return np.where(present, solved.T, values.T).T
