"""What a report says about a fit, whatever it is then shown in."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from downslope.data.messages import counted, listing
from downslope.methods.information import MAX_PARAMETERS
from downslope.methods.solution import FlatHistory
from downslope.problem.model import Model
from downslope.results.goodness import Criteria
from downslope.results.propagation import all_errors
from downslope.results.result import Result
from downslope.results.text_tables import aligned
from downslope.results.uncertainty import KINDS, ONLY_SHARED, Uncertainty

_MAX_ROWS = 60
_STRONG_CORRELATION = 0.95
_HEADLINES = {
    "converged": "Converged",
    "stopped": "Stopped",
    "budget": "Finished",
    "unbounded": "No finite optimum",
    "running": "Running",
    "diverged": "Diverged",
    "failed": "No minimum found",
}


class SummaryRow(NamedTuple):
    name: str
    value: str
    error: str
    remark: str


def headline(result: Result) -> str:
    return f"{_HEADLINES[result.solution.status]}: {result.solution.verdict}."


def rounded(value: float, error: float) -> tuple[str, str]:
    """Return the error to two digits, and the value to the same place."""
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.6g}", "0" if error == 0 else ""
    if error < 1e-12 * abs(value):
        return f"{value:.12g}", f"{error:.1e}"
    place = math.floor(math.log10(float(f"{error:.1e}"))) - 1
    size = math.floor(math.log10(max(abs(value), error)))
    if -5 < size < 7 or (size >= 7 and place < 3):
        texts = [f"{round(x, -place) + 0:.{max(-place, 0)}f}" for x in (value, error)]
    else:
        texts = [f"{x / 10.0**size:.{size - place}f}e{size:+03d}" for x in (value, error)]
    return texts[0], texts[1]


@dataclass
class Summary:
    headline: str
    facts: list[tuple[str, str]]
    rows: list[SummaryRow]
    notes: list[str]

    @classmethod
    def of(cls, result: Result) -> Summary:
        return cls(headline(result), _facts(result), _rows(result), _notes(result))

    def text(self) -> str:
        lines = [self.headline, "", *(f"{label:<11}{value}" for label, value in self.facts), ""]
        cells = [
            (row.name, row.value, f"± {row.error}" if row.error else "", row.remark)
            for row in self.rows
        ]
        lines += aligned(cells, "  <  > <  <")
        return "\n".join([*lines, "", *self.notes] if self.notes else lines)


def _facts(result: Result) -> list[tuple[str, str]]:
    model, solution, uncertainty = result.model, result.solution, result.uncertainty
    definition = model.definition
    columns = dict.fromkeys(source.column for source in definition.sources.values())
    penalties = [
        x if hasattr(x, "alpha") else getattr(x, "__name__", "own") for x in result.penalties
    ]
    chi_square, added = uncertainty.chi_square, "".join(f" + {each}" for each in penalties)
    steps = counted(solution.steps, "step")
    target = f"; target {model.target}" if model.target else ""
    dropped = f" ({result.dropped:,} dropped for missing values)" if result.dropped else ""
    facts = {
        "Model": definition.description,
        "Columns": (_some(list(columns)) or "none") + target,
        "Parameters": _some(list(model.parameters.places)),
        "Constants": _some([f"{name} = {value!r}" for name, value in definition.constants.items()]),
        "Classes": _some([str(each) for each in model.classes or ()]),
        "Rows": f"{result.rows:,}{dropped}",
        "Loss": f"{solution.loss:.6g} (mean {model.loss} loss{added})",
        "Validation": _validation(solution.history),
        "Chi-square": ""
        if chi_square is None
        else f"{chi_square:.4g} on {uncertainty.dof:,} degrees of freedom",
        "Goodness": Criteria.of(result).text(),
        "Method": solution.method,
        "Work": f"{steps}, {result.passes:,.1f} passes over the rows, {result.seconds:.2g} s",
        "Errors": _kind_of_errors(result),
    }
    return [(label, value) for label, value in facts.items() if value]


def _kind_of_errors(result: Result) -> str:
    uncertainty, information = result.uncertainty, result.solution.information
    if not (uncertainty.kind and information):
        return f"none: {uncertainty.why_none}"
    words = KINDS[uncertainty.kind]
    if uncertainty.kind == "clustered":
        return f"{words}, from {uncertainty.entry_dof[0] + 1:,.0f} clusters"
    if result.model.loss.is_likelihood and information.mean_weight != 1:
        unit = "exposures" if result.model.loss.target == "counts" else "trials"
        unit = "precisions" if result.model.loss.has_dispersion else unit
        meaning = f"the weights as {unit}" if information.has_precisions else "sampling weights"
        return f"{words}, with {meaning}"
    return words


def _validation(history: FlatHistory | None) -> str:
    if history is None or history.validation is None:
        return ""
    _, epoch, loss = min(history.validation, key=lambda row: np.nan_to_num(row[2], nan=np.inf))
    return f"{loss:.6g} on held-out rows, at best (epoch {epoch:g})"


def _some(items: list[str], limit: int = 12) -> str:
    shown = ", ".join(items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def _rows(result: Result) -> list[SummaryRow]:
    layout, theta, uncertainty = result.model.parameters, result.solution.theta, result.uncertainty
    values, rows = layout.named(theta), list[SummaryRow]()
    for name, (place, shape) in layout.places.items():
        if len(rows) >= _MAX_ROWS:
            return [*rows, SummaryRow("…", "", "", "the rest are in params")]
        if place.stop - place.start > _MAX_ROWS / 2:
            extremes = f"from {np.min(values[name]):.4g} to {np.max(values[name]):.4g}"
            rows.append(
                SummaryRow(name, "", "", f"{' × '.join(map(str, shape))} values {extremes}")
            )
            continue
        for label, _, at, entry in result.model.entries(name):
            value = float(np.asarray(values[name])[at])
            if layout.is_tied(entry):
                rows.append(SummaryRow(label, *rounded(value, all_errors(result)[entry]), "tied"))
            elif name in layout.fixed:
                rows.append(SummaryRow(label, f"{value:.6g}", "", "fixed"))
            else:
                figures = rounded(value, uncertainty.errors[entry])
                rows.append(SummaryRow(label, *figures, _remark(result, entry)))
    return rows


def _remark(result: Result, entry: int) -> str:
    layout, uncertainty = result.model.parameters, result.uncertainty
    value = result.solution.theta[entry]
    if value <= layout.low[entry] or value >= layout.high[entry]:
        return f"on its {'lower' if value <= layout.low[entry] else 'upper'} bound"
    if uncertainty.is_at_limit[entry]:
        return "has no finite estimate" if result.solution.status == "unbounded" else "at its limit"
    if uncertainty.is_active[entry]:
        return "set to zero by the penalty" if value == 0 and result.penalties else "at a jump"
    return "not determined by the data" if uncertainty.undetermined[entry] else ""


@np.errstate(all="ignore")
def _strong_correlations(uncertainty: Uncertainty, names: np.ndarray) -> list[str]:
    errors = uncertainty.errors
    correlation = np.triu(uncertainty.covariance / np.outer(errors, errors), 1)
    pairs = sorted(
        np.argwhere(np.abs(correlation) > _STRONG_CORRELATION),
        key=lambda pair: -abs(correlation[*pair]),
    )
    return [f"{names[i]} and {names[j]} ({correlation[i, j]:+.3f})" for i, j in pairs]


def _notes(result: Result) -> list[str]:
    model, uncertainty = result.model, result.uncertainty
    notes = [*model.notes, *result.solution.notes]
    if uncertainty.kind:
        names = np.array(model.entry_names())
        if uncertainty.undetermined.any():
            cause = (
                "There are no more rows than parameters"
                if uncertainty.lacks_spare_rows
                else "Other values fit as well"
            )
            notes.append(
                f"The data cannot determine {listing(names[uncertainty.undetermined].tolist())}. "
                f"{cause}."
            )
        is_explained = uncertainty.is_active | uncertainty.is_at_limit | uncertainty.is_withheld
        if (np.isnan(uncertainty.errors) & ~is_explained).any():
            notes.append("The loss is too flat at its minimum to give errors.")
        if uncertainty.is_withheld.any():
            notes.append(ONLY_SHARED)
        if len(names) <= MAX_PARAMETERS and (pairs := _strong_correlations(uncertainty, names)):
            notes.append(f"Strongly correlated: {_some(pairs, 3)}.")
        if uncertainty.information and (ratio := uncertainty.information.overdispersion):
            notes.append(
                f"The counts are overdispersed: their variance is {ratio:.3g} times what the "
                f'{model.loss} loss expects. The errors are widened; errors="classical" '
                "leaves that out."
            )
        if result.penalties:
            notes.append("The errors leave out the bias that the penalty brings.")
    notes += untraced_notes(model)
    if model.mixes_rows:
        notes.append("Its rows depend on one another, so it was always given all of them.")
    return notes


def untraced_notes(model: Model) -> list[str]:
    if not model.untraced:
        return []
    return [f"The model could not be traced, so it ran in NumPy: {model.untraced}."]
