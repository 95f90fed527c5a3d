"""The dispersion of a fit, as users and other libraries know it."""

from downslope.problem.losses import NegativeBinomial
from downslope.results.result import Result


def dispersion_of(result: Result) -> float | None:
    """Return the dispersion of a row of weight 1, or None if the loss has none."""
    loss, information = result.model.loss, result.solution.information
    if isinstance(loss, NegativeBinomial):
        return loss.alpha
    if information is None or not loss.has_dispersion or result.precision is not None:
        return None
    return float(result.uncertainty.dispersion * information.mean_weight)
