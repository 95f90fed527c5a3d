"""Methods, losses and penalties as plain data. Code and rows are left out, and only named."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from downslope.methods.auto import Auto
from downslope.methods.sgd import rules, schedules, stops
from downslope.methods.sgd.local_steps import LocalSteps
from downslope.problem import losses, penalties
from downslope.problem.rows.clustered import Clustered
from downslope.problem.tracing.untraced import Differences
from downslope.results.absent import Absent

# The only things that a saved file can ask to have built, by the names that the format gives them.
# Their settings are saved as the keywords of their constructors, which are public.
_KINDS: dict[str, type] = {
    "Auto": Auto,
    "LocalSteps": LocalSteps,
    "SGD": rules.SGD,
    "Adam": rules.Adam,
    "AdaGrad": rules.AdaGrad,
    "RMSProp": rules.RMSProp,
    "Box": stops.Box,
    "GradientNorm": stops.GradientNorm,
    "Plateau": stops.Plateau,
    "InversePower": schedules.InversePower,
    "Exponential": schedules.Exponential,
    "StepDecay": schedules.StepDecay,
    "Cosine": schedules.Cosine,
    "WarmUp": schedules.WarmUp,
    "L1": penalties.L1,
    "L2": penalties.L2,
    "ElasticNet": penalties.ElasticNet,
    "Squared": losses.Squared,
    "Huber": losses.Huber,
    "Absolute": losses.Absolute,
    "Quantile": losses.Quantile,
    "EpsilonInsensitive": losses.EpsilonInsensitive,
    "Hinge": losses.Hinge,
    "Poisson": losses.Poisson,
    "LogPoisson": losses.LogPoisson,
    "Gamma": losses.Gamma,
    "Tweedie": losses.Tweedie,
    "NegativeBinomial": losses.NegativeBinomial,
    "Bernoulli": losses.Bernoulli,
    "Logit": losses.Logit,
    "Softmax": losses.Softmax,
    "ModelOutput": losses.ModelOutput,
    "Differences": Differences,
    "Clustered": Clustered,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def described(value: object) -> Any:
    """Return `value` in terms of numbers, text, lists and dicts."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [described(each) for each in value]
    if isinstance(value, Mapping):
        return {"items": {str(name): described(each) for name, each in value.items()}}
    if isinstance(value, losses.OwnLoss):
        return described(value.function)
    kind = type(value)
    if kind not in _NAMES:
        return {"absent": getattr(value, "__name__", kind.__name__)}
    settings = {name: described(setting) for name, setting in _settings(value).items()}
    return {"kind": _NAMES[kind], "settings": settings}


def keywords_of(value: object) -> dict[str, Any]:
    """Return the keywords that would make a method, loss or penalty again."""
    taken = [*inspect.signature(type(value)).parameters]
    if isinstance(value, rules.Descent):
        taken += inspect.signature(rules.Descent).parameters
    return {name: setting for name, setting in vars(value).items() if name in taken}


def _settings(value: object) -> dict[str, Any]:
    """Return its keywords, without any rows."""
    if isinstance(value, stops.Box):
        return value.limits
    settings = keywords_of(value)
    if not isinstance(settings.get("validation"), float | np.floating | None):
        settings["validation"] = Absent("the validation rows")
    return settings


def rebuilt(description: object) -> Any:
    """Build the value that `described` gave this description for."""
    if isinstance(description, list):
        return [rebuilt(each) for each in description]
    if not isinstance(description, dict):
        return description
    if "absent" in description:
        return Absent(str(description["absent"]))
    if "items" in description:
        return {name: rebuilt(each) for name, each in description["items"].items()}
    settings = {name: rebuilt(setting) for name, setting in description["settings"].items()}
    return _KINDS[description["kind"]](**settings)


def absent_from(value: object) -> Iterator[Absent]:
    """Yield what was left out of `value`, at any depth."""
    if isinstance(value, Absent):
        yield value
    elif isinstance(value, list):
        for each in value:
            yield from absent_from(each)
    elif isinstance(value, dict):
        yield from absent_from(list(value.values()))
    elif type(value) in _NAMES:
        yield from absent_from(list(vars(value).values()))
