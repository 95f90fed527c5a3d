"""Linear models, as scikit-learn estimators."""

from downslope.estimators.linear.classifier import LinearClassifier
from downslope.estimators.linear.regressor import LinearRegressor

__all__ = ["LinearClassifier", "LinearRegressor"]
