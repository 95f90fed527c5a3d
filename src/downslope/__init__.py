"""Fit any NumPy model or formula by compiled stochastic gradient descent."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each name loads on first use, so that `downslope --help` does not wait for NumPy.
_HOMES = {
    "api.problem": ("Problem", "fit"),
    "api.fit": ("Fit", "FitError", "UnboundedWarning"),
    "api.saved": ("load",),
    "scipy_fit": ("curve_fit",),
    "studies": ("study",),
    "estimators.linear": ("LinearRegressor", "LinearClassifier"),
    "estimators.kmeans": ("KMeans",),
    "estimators.networks": ("MLPRegressor", "MLPClassifier"),
    "estimators.model": ("ModelRegressor",),
    "api.clusters": ("cluster",),
    "methods.clusters.lloyd": ("Lloyd",),
    "methods.local_steps": ("LocalSteps",),
    "data.files": ("Files",),
    "methods.auto": ("Auto",),
    "methods.rules": ("Descent", "SGD", "Adam", "AdaGrad", "RMSProp"),
    "methods.schedules": ("InversePower", "Exponential", "StepDecay", "Cosine", "WarmUp"),
    "methods.stops": ("Box", "GradientNorm", "Plateau"),
    "problem.losses": ("Huber", "Quantile", "EpsilonInsensitive"),
    "problem.penalties": ("L1", "L2", "ElasticNet"),
    "problem.untraced": ("Differences",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)

if TYPE_CHECKING:
    from downslope.api.fit import Fit as Fit
    from downslope.api.problem import Problem as Problem
    from downslope.api.problem import fit as fit


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("downslope.plot")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'downslope' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"downslope.{_HOME_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
