"""Fit any NumPy model or formula by compiled stochastic gradient descent."""

# Each name loads on first use, so that neither `downslope --help` nor a plain fit waits for
# libraries that it does not need.
lazy from downslope import plot
lazy from downslope.api.clusters import cluster
lazy from downslope.api.compare import compare
lazy from downslope.api.fit import Fit, FitError, UnboundedWarning
lazy from downslope.api.fit_each import fit_each
lazy from downslope.api.many.fits import Fits
lazy from downslope.api.problem import Problem, fit
lazy from downslope.api.saved import load
lazy from downslope.data.files import Files
lazy from downslope.estimators.kmeans import KMeans
lazy from downslope.estimators.linear import LinearClassifier, LinearRegressor
lazy from downslope.estimators.linear.cross_validated import LinearClassifierCV, LinearRegressorCV
lazy from downslope.estimators.model import ModelRegressor
lazy from downslope.estimators.networks import MLPClassifier, MLPRegressor
lazy from downslope.methods.auto import Auto
lazy from downslope.methods.kmeans.lloyd import Lloyd
lazy from downslope.methods.sgd.local_steps import LocalSteps
lazy from downslope.methods.sgd.rules import SGD, AdaGrad, Adam, Descent, RMSProp
lazy from downslope.methods.sgd.schedules import (
    Cosine,
    Exponential,
    InversePower,
    StepDecay,
    WarmUp,
)
lazy from downslope.methods.sgd.stops import Box, GradientNorm, Plateau
lazy from downslope.problem.losses import (
    EpsilonInsensitive,
    Huber,
    NegativeBinomial,
    Quantile,
    Tweedie,
)
lazy from downslope.problem.penalties import L1, L2, ElasticNet
lazy from downslope.problem.rows.clustered import Clustered
lazy from downslope.problem.tracing.untraced import Differences
lazy from downslope.scipy_fit import curve_fit
lazy from downslope.studies import study

__version__ = "0.2.0"

__all__ = [
    "L1",
    "L2",
    "SGD",
    "AdaGrad",
    "Adam",
    "Auto",
    "Box",
    "Clustered",
    "Cosine",
    "Descent",
    "Differences",
    "ElasticNet",
    "EpsilonInsensitive",
    "Exponential",
    "Files",
    "Fit",
    "FitError",
    "Fits",
    "GradientNorm",
    "Huber",
    "InversePower",
    "KMeans",
    "LinearClassifier",
    "LinearClassifierCV",
    "LinearRegressor",
    "LinearRegressorCV",
    "Lloyd",
    "LocalSteps",
    "MLPClassifier",
    "MLPRegressor",
    "ModelRegressor",
    "NegativeBinomial",
    "Plateau",
    "Problem",
    "Quantile",
    "RMSProp",
    "StepDecay",
    "Tweedie",
    "UnboundedWarning",
    "WarmUp",
    "cluster",
    "compare",
    "curve_fit",
    "fit",
    "fit_each",
    "load",
    "plot",
    "study",
]
