from . import plot as plot
from .api.clusters import cluster as cluster
from .api.fit import Fit as Fit, FitError as FitError, UnboundedWarning as UnboundedWarning
from .api.problem import Problem as Problem, fit as fit
from .api.saved import load as load
from .data.files import Files as Files
from .estimators.kmeans import KMeans as KMeans
from .estimators.linear import (
    LinearClassifier as LinearClassifier,
    LinearRegressor as LinearRegressor,
)
from .estimators.model import ModelRegressor as ModelRegressor
from .estimators.networks import MLPClassifier as MLPClassifier, MLPRegressor as MLPRegressor
from .methods.auto import Auto as Auto
from .methods.clusters.lloyd import Lloyd as Lloyd
from .methods.local_steps import LocalSteps as LocalSteps
from .methods.rules import (
    SGD as SGD,
    AdaGrad as AdaGrad,
    Adam as Adam,
    Descent as Descent,
    RMSProp as RMSProp,
)
from .methods.schedules import (
    Cosine as Cosine,
    Exponential as Exponential,
    InversePower as InversePower,
    StepDecay as StepDecay,
    WarmUp as WarmUp,
)
from .methods.stops import Box as Box, GradientNorm as GradientNorm, Plateau as Plateau
from .problem.losses import (
    EpsilonInsensitive as EpsilonInsensitive,
    Huber as Huber,
    Quantile as Quantile,
)
from .problem.penalties import L1 as L1, L2 as L2, ElasticNet as ElasticNet
from .problem.untraced import Differences as Differences
from .scipy_fit import curve_fit as curve_fit
from .studies import study as study

__version__: str
