"""Comparisons between two computations of the same values."""

from collections.abc import Callable

import numpy as np


def same_values(
    a: np.ndarray, b: np.ndarray, tolerance: float, slack: np.ndarray | float = 0
) -> bool:
    """Return whether `a` is within a relative `tolerance`, plus `slack`, of `b`.

    A value below the median size is held to the median's tolerance, since it may be a difference.
    """
    if a.shape != b.shape:
        return False
    identical = (a == b) | ((a != a) & (b != b))
    if identical.all():
        return True
    finite = np.isfinite(b)
    sizes = np.sort(np.abs(b[finite]))
    median = sizes[(len(sizes) - 1) // 2] if len(sizes) else 0
    with np.errstate(all="ignore"):
        close = np.abs(a - b) <= tolerance * np.maximum(np.abs(b), median) + slack
    return bool((identical | (close & finite)).all())


def largest_finite(values: np.ndarray) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0))


def same_but_for_rounding(a: np.ndarray, b: np.ndarray, slack: np.ndarray | float = 0) -> bool:
    """Return whether two ways to compute the same values differ only by rounding."""
    if a.shape == b.shape and (a == b).all():
        return True
    return same_values(a, b, 1e-7, slack + 1e-13 * largest_finite(b))


def require_repeatable(call: Callable[[], np.ndarray], what: str) -> None:
    """Raise `ValueError` if two calls give different values. `what` names the function."""
    first = np.array(call())  # A copy, since a function may reuse its output array.
    if not same_values(call(), first, 1e-9, 1e-13 * largest_finite(first)):
        raise ValueError(
            f"{what} gives different values for the same arguments. If it draws random numbers, "
            "draw them once outside it, or seed its generator on every call."
        )
