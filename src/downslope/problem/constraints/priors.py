"""Outside measurements of parameters. Each is one more observation, with a Gaussian error."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from downslope.graph import build
from downslope.graph.nodes import Node, ancestry, variable
from downslope.graph.tracer import Traced
from downslope.problem.model import Model
from downslope.problem.parameters.layout import as_numbers, by_name, is_pair
lazy from downslope.problem.constraints.quantities import Quantity
lazy from downslope.problem.constraints.tying import traced

# What a unit of the priors' chi-square adds to the mean loss.
STRENGTH = variable("strength of the priors")


class Priors(NamedTuple):
    residuals: Node  # A vector: each quantity's distance from its mean, in standard deviations.
    description: str

    @property
    def shifts(self) -> Node:
        """Of the means, in standard deviations. They are zero except in a resample."""
        return variable("shifts of the priors", self.residuals.shape)

    @property
    def chi_square(self) -> Node:
        return ((Traced(self.residuals) - Traced(self.shifts)) ** 2).sum().node

    @property
    def penalty(self) -> Node:
        return build.apply("multiply", STRENGTH, self.chi_square)


def read_priors(given: Any, model: Model) -> Priors:
    loss, layout = model.loss, model.parameters
    if not (loss.has_dispersion or loss.is_likelihood or loss.target == "none"):
        raise ValueError(
            f"The {loss} loss does not say how much a row counts against a prior. Use squared loss "
            "or a likelihood, or write the prior as a penalty."
        )
    nodes, residuals, texts = layout.by_place(layout.nodes()), [], []
    for name, pair in by_entry(given):
        where, rule = f"priors[{name!r}]", f"`{name}`" if name in nodes else name
        value = traced(Quantity(rule, model, "priors"), nodes, where).traced_node()
        assert value is not None
        if set(ancestry([value])).isdisjoint(layout.variables) or _is_fixed(name, model):
            raise ValueError(f"{name!r} is fixed, so it can have no prior.")
        mean, spread = _mean_and_spread(pair, value, where)
        residuals.append(((Traced(value) - mean) / spread).node)
        texts.append(name if mean.ndim or spread.ndim else f"{name} = {mean:g} ± {spread:g}")
    return Priors(build.flattened(residuals), ", ".join(texts))


def _is_fixed(name: str, model: Model) -> bool:
    layout = model.parameters
    return name in layout.fixed and not (layout.ties and name in layout.ties.rules)


def by_entry(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield each name with its pair. Pairs by level get names such as `top[treated]`."""
    for name, value in by_name(given, "priors").items():
        if hasattr(value, "items"):  # A dict or series by level.
            yield from ((f"{name}[{level}]", pair) for level, pair in value.items())
        else:
            yield name, value


def _mean_and_spread(pair: Any, value: Node, where: str) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(pair, str) or not is_pair(pair):
        raise TypeError(f"{where} must be a pair (mean, standard deviation), not {pair!r}.")
    mean, spread = (as_numbers(each, where) for each in pair)
    for shape in {mean.shape, spread.shape} - {value.shape, ()}:
        raise ValueError(f"{where} has shape {shape}, but the parameter has {value.shape}.")
    if not (np.isfinite(mean).all() and ((spread > 0) & (spread < np.inf)).all()):
        raise ValueError(
            f"{where} needs a finite mean and a positive standard deviation. For a value that is "
            "known exactly, use fixed."
        )
    return mean, spread
