"""What `fit` and `resume` add to their report on request: intervals and derived quantities."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

lazy import numpy as np

import downslope as ds
from downslope.cli import options
lazy from downslope.problem.parameters.layout import entry_name
lazy from downslope.results.summary import rounded
lazy from downslope.results.text_tables import aligned

_NAMED = re.compile(r"\s*(\w+)\s*=(?!=)(.*)", re.DOTALL)
_MAX_PRINTED_FITS = 60
_DERIVE = "A quantity to report with its error, as in 'half_life=log(2)/k'."


class Additions(NamedTuple):
    """Further keys for the JSON, further paragraphs for the report, and columns for the table."""

    keys: dict[str, Any]
    paragraphs: list[str]
    columns: dict[str, Any]


@dataclass
class InferenceOptions:
    """The options for what is worked out after a fit."""

    derive: Annotated[options.Texts, options.output("[NAME=]FORMULA", _DERIVE)] = ()
    intervals: Annotated[
        Literal["wald", "profile", "bootstrap"] | None,
        options.output(None, "Report a confidence interval for each parameter."),
    ] = None
    level: Annotated[float, options.output("SHARE", "Of the intervals; 0.95 by default.")] = 0.95

    def check(self, is_many: bool = False) -> None:
        if not 0 < self.level < 1:
            raise ValueError(f"--level must lie between 0 and 1, as 0.95 does, not {self.level}.")
        if is_many and self.intervals:
            raise ValueError("--intervals is for a single fit, so it cannot go with --by.")

    def _derived(self, fit: ds.Fit | ds.Fits) -> dict[str, dict[str, Any]]:
        matches = {text: _NAMED.fullmatch(text) for text in self.derive}
        formulas = dict((match[1], match[2]) if match else (x, x) for x, match in matches.items())
        return {name: fit.derive(x, self.level)._asdict() for name, x in formulas.items()}

    def for_fit(self, fit: ds.Fit) -> Additions:
        found, share = Additions({}, [], {}), f"{100 * self.level:g}%"
        if self.intervals:
            found.keys["intervals"] = limits = fit.confint(self.level, self.intervals)
            errors = dict(zip(fit.table["name"], fit.table["stderr"], strict=True))
            rows = [[name, *_limits(*pair, errors[name])] for name, pair in limits.items()]
            title = f"{share} intervals ({self.intervals})"
            found.paragraphs.append("\n".join([title, *aligned(rows, "  <  > to >")]))
        if self.derive:
            found.keys["derived"] = derived = self._derived(fit)
            rows = [
                [entry_name(name, index), *_cells(each, index)]
                for name, each in derived.items()
                for index in np.ndindex(np.shape(each["value"]))
            ]
            title = f"Derived, with {share} intervals (wald)"
            found.paragraphs.append("\n".join([title, *aligned(rows, "  <  > ± <  > to >")]))
        return found

    def for_fits(self, fits: ds.Fits) -> Additions:
        derived = self._derived(fits)
        found = Additions({"derived": derived} if derived else {}, [], {})
        for name, each in derived.items():
            for index in np.ndindex(each["value"].shape[1:]):
                label, shown = entry_name(name, index), range(min(len(fits), _MAX_PRINTED_FITS))
                for title, part in ((label, "value"), (f"{label}_stderr", "stderr")):
                    if title in fits.table:
                        raise ValueError(f"--derive names {title!r}, as another column is named.")
                    found.columns[title] = each[part][:, *index]
                rows = [[fits.index.title(at), *_cells(each, (at, *index))] for at in shown]
                lines = [label, *aligned(rows, "  <  > ± <  > to >")]
                rest = ["  For the other fits, use --output."] if len(shown) < len(fits) else []
                found.paragraphs.append("\n".join(lines + rest))
        return found


def _cells(derived: dict[str, Any], index: tuple[int, ...]) -> list[str]:
    value, error, low, high = (float(np.asarray(each)[index]) for each in derived.values())
    digits, spread = rounded(value, error)
    return [digits, spread or str(error), *_limits(low, high, error)]


def _limits(low: float, high: float, error: float) -> list[str]:
    return [rounded(each, error)[0] for each in (low, high)]
