"""What is said about many fits: their table, and the summary that is printed or reported."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np

from downslope.data.messages import counted
from downslope.data.splits.keys import GroupKeys, Keys
from downslope.results.many.store import STATUSES, Results
from downslope.results.summary import rounded, untraced_notes
from downslope.results.text_tables import aligned

_MAX_PRINTED, _MAX_REPORTED = 20, 200  # Fits that get a line of their own.
_MAX_COLUMNS, _MAX_ENTRIES = 8, 60  # Parameters side by side, and one under another.
_MAX_REASONS, _MAX_EXAMPLES = 5, 3


def by_entry(results: Results) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return the values and errors of each single number among the parameters."""
    params, stderr = results.params(), results.stderr()
    return {
        label: (np.moveaxis(params[name], 0, -1)[at], np.moveaxis(stderr[name], 0, -1)[at])
        for label, name, at, _ in results.model.entries()
    }


def table_of(results: Results, keys: Keys) -> dict[str, np.ndarray]:
    """Return columns with a row for each fit. A name that is taken gets an underscore."""
    reasons = np.full(len(results), "", object)
    reasons[list(results.reasons)] = list(results.reasons.values())
    columns = [*keys.columns.items(), ("status", results.statuses())]
    for label, (values, errors) in by_entry(results).items():
        columns += [(label, values), (f"{label}_stderr", errors)]
    columns += [(name, results.columns[name].copy()) for name in ("loss", "rows")]
    table: dict[str, np.ndarray] = {}
    for name, values in [*columns, ("reason", reasons)]:
        while name in table:
            name += "_"
        table[name] = values
    return table


def worst_first(results: Results) -> np.ndarray:
    """Order the fits: failed, not converged, with infinite errors, and then by falling loss."""
    columns = results.columns
    is_undetermined = np.isinf(columns["errors"]).any(1)
    return np.lexsort((-columns["loss"], ~is_undetermined, -columns["status"].astype(int)))


@dataclass
class ManySummary:
    """`spread` and `fits` are tables of text, whose first rows are their headings."""

    headline: str
    facts: list[tuple[str, str]]
    spread: list[list[str]]
    fits: list[list[str]]
    notes: list[str]

    @classmethod
    def of(cls, results: Results, keys: Keys, *, is_report: bool = False) -> Self:
        """Summarise the fits. A report lists the worst; a printout lists all, if they are few."""
        entries, count = by_entry(results), len(results)
        is_small = count <= _MAX_PRINTED and len(entries) <= _MAX_COLUMNS
        listed = _reported(results) if is_report else np.arange(count if is_small else 0)
        notes = [*_failures(results, keys), *_remarks(results)]
        if is_report and len(listed) < count:
            notes.append(f"The worst {len(listed):,} fits are listed. `table` has them all.")
        return cls(
            _headline(results),
            _facts(results, keys),
            [] if is_small and not is_report else _spread(entries, ~results.has_failed),
            _listed(results, keys, entries, listed, is_report) if len(listed) else [],
            notes,
        )

    def text(self) -> str:
        parts = [[self.headline], [f"{label:<11}{value}" for label, value in self.facts]]
        for table in filter(None, (self.spread, self.fits)):
            parts.append(aligned(table, "  <" + "  >" * (len(table[0]) - 1)))
        return "\n\n".join("\n".join(lines) for lines in (*parts, self.notes) if lines)


def _reported(results: Results) -> np.ndarray:
    """Return the worst fits. Failures leave room for the others, however many there are."""
    order, failed = worst_first(results), int(results.has_failed.sum())
    first = order[: min(failed, _MAX_REPORTED // 2)]
    return np.concatenate([first, order[failed:]])[:_MAX_REPORTED]


def _headline(results: Results) -> str:
    counts = np.bincount(results.columns["status"], minlength=len(STATUSES))
    told = [f"{count:,} {status}" for count, status in zip(counts, STATUSES, strict=True) if count]
    return f"{', '.join(told)}, of {counted(len(results), 'fit')}."


def _facts(results: Results, keys: Keys) -> list[tuple[str, str]]:
    model, rows = results.model, results.columns["rows"][~results.has_failed]
    if isinstance(keys, GroupKeys):
        split = f"by {', '.join(keys.columns)}"
    else:
        axis = keys.dims[keys.axis] if keys.dims else f"axis {keys.axis}"
        split = f"{' × '.join(f'{extent:,}' for extent in keys.shape)}, along {axis}"
    facts = [("Model", model.definition.description), ("Fits", split)]
    if len(rows):
        extent = " to ".join(f"{count:,}" for count in sorted({rows.min(), rows.max()}))
        dropped = results.columns["dropped"].sum()
        left_out = f" ({dropped:,} in all dropped for missing values)" if dropped else ""
        loss = np.median(results.columns["loss"][~results.has_failed])
        facts.append(("Rows", f"{extent} in each{left_out}"))
        facts.append(("Loss", f"{loss:.6g} in the median fit (mean {model.loss} loss)"))
    return facts


def _spread(entries: dict[str, tuple[np.ndarray, np.ndarray]], kept: np.ndarray) -> list[list[str]]:
    rows = [["", "median", "5%", "95%", "median error"]]
    for label, (values, errors) in list(entries.items())[:_MAX_ENTRIES]:
        values, errors = (each[kept & ~np.isnan(each)] for each in (values, errors))
        if len(values):
            quantiles = [f"{each:.5g}" for each in np.quantile(values, [0.5, 0.05, 0.95])]
            rows.append([label, *quantiles, f"{np.median(errors):.2g}" if len(errors) else ""])
    return rows if len(rows) > 1 else []


def _listed(
    results: Results,
    keys: Keys,
    entries: dict[str, tuple[np.ndarray, np.ndarray]],
    positions: np.ndarray,
    with_reasons: bool,
) -> list[list[str]]:
    shown, columns = dict(list(entries.items())[:_MAX_COLUMNS]), results.columns
    rows = [["", *shown, "loss", "status"]]
    for at in positions.tolist():
        cells = [_cell(values[at], errors[at]) for values, errors in shown.values()]
        status = STATUSES[columns["status"][at]]
        verdict = (
            f"{status}: {results.reasons[at]}" if with_reasons and at in results.reasons else status
        )
        rows.append([keys.title(at), *cells, _cell(columns["loss"][at], 0), verdict])
    return rows


def _cell(value: float, error: float) -> str:
    if np.isnan(value):
        return ""
    text, spread = rounded(value, error)
    return f"{text} ± {spread or '∞'}" if error > 0 else f"{value:.4g}"


def _failures(results: Results, keys: Keys) -> list[str]:
    """Return the commonest reasons, each with the first few fits that failed for it."""
    by_reason = defaultdict(list)
    for position, reason in sorted(results.reasons.items()):
        by_reason[reason].append(position)
    ranked, lines = sorted(by_reason.items(), key=lambda pair: -len(pair[1])), []
    for reason, positions in ranked[:_MAX_REASONS]:
        examples = "; ".join(keys.title(each) for each in positions[:_MAX_EXAMPLES])
        more = len(positions) - _MAX_EXAMPLES
        lines.append(f"Failed ({examples}{f' and {more:,} more' if more > 0 else ''}): {reason}")
    if others := sum(len(positions) for _, positions in ranked[_MAX_REASONS:]):
        lines.append(f"{others:,} more failed. `reasons` says why.")
    return lines


def _remarks(results: Results) -> list[str]:
    model, notes = results.model, list(results.model.notes)
    if count := np.isinf(results.columns["errors"]).any(1).sum():
        notes.append(f"In {count:,} of the fits, the data cannot determine every parameter.")
    return notes + untraced_notes(model)
