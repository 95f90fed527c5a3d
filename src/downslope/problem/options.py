"""The keywords of `ds.Problem`."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from downslope.problem.engines import can_compile
from downslope.problem.names import unknown
from downslope.problem.tracing.untraced import Differences


@dataclass
class Options:
    """As the user gave them. Only the choices among fixed names are checked here."""

    init: Mapping[str, Any] | None = None
    loss: Any = "squared"
    penalty: Any = None
    weights: Any = None
    sigma: Any = None
    bounds: Mapping[str, Any] | None = None
    fixed: Mapping[str, Any] | None = None
    missing: str = "raise"
    gradient: Any = "auto"
    dtype: Any = np.float64
    engine: str | None = None
    tied: Mapping[str, Any] | None = None
    priors: Mapping[str, Any] | None = None
    sigma_x: Any = None
    trials: Any = None
    clusters: str | None = None

    def __post_init__(self) -> None:
        if self.missing not in ("raise", "drop"):
            raise unknown(self.missing, "missing", "a choice", ("raise", "drop"))
        if self.engine not in (None, "native", "numpy"):
            raise unknown(self.engine, "engine", "a choice", ("native", "numpy"))
        if self.sigma_x is not None and self.sigma is None:
            raise ValueError("sigma_x needs sigma too: the error bars on y, to weigh it against.")
        gradient = self.gradient
        if not (
            callable(gradient)
            or isinstance(gradient, Differences)
            or gradient in ("auto", "finite")
        ):
            raise unknown(gradient, "gradient", "a choice", ("auto", "finite"))
        if self.dtype is not np.float64 and np.dtype(self.dtype).char not in "df":
            raise ValueError(f"dtype must be float64 or float32, not {np.dtype(self.dtype)}.")
        if self.engine == "native" and not can_compile():
            raise ValueError(
                "engine='native' needs llvmlite, and a process that may map executable memory."
            )


# Those of `ds.fit`, where `errors` names the clusters.
KEYWORDS = frozenset(Options.__dataclass_fields__) - {"clusters"}


def check_keywords(given: Iterable[str], function: Callable[..., object]) -> None:
    """Refuse a keyword that is neither among `KEYWORDS` nor one of the function's own."""
    for name in given:
        if name not in KEYWORDS:
            known = sorted([*KEYWORDS, *(function.__kwdefaults__ or ())])
            raise TypeError(*unknown(name, "The call", "a keyword", known).args)
