"""`curve_fit`, with SciPy's signature, return values and exceptions."""

from downslope.scipy_fit.fitting import curve_fit

__all__ = ["curve_fit"]
