"""How a descent went: its loss and parameters against steps, and how often it drew each row."""

from collections.abc import Sequence

import numpy as np
from matplotlib.ticker import MaxNLocator

from downslope.methods.solution import FlatHistory
from downslope.plot import style
from downslope.plot.style import Axes
from downslope.plot.subjects import (
    FitLike,
    Labels,
    Values,
    entries_named,
    entry_names,
    history_of,
    named_results,
    point_near,
)
from downslope.problem.names import unknown

_MEASURES = {
    "loss": "loss of the batch",
    "full_loss": "loss on all rows",
    "gradient_norm": "length of the batch's gradient",
    "step_norm": "length of the step",
}
_MAX_EVALUATIONS = 200  # Each is a pass over the rows.
_MAX_ROWS = 20_000
_LARGEST = 1e100  # A logarithmic axis overflows in placing its ticks near the largest float.
_NOISY_FROM = 200  # Entries; a shorter line is readable as it is.


def history(
    fit: FitLike,
    *others: FitLike,
    show: str = "loss",
    against: str = "step",
    ax: Axes = None,
    labels: Labels = None,
) -> Axes:
    """Draw the loss of each recorded step, and that of any rows held out for validation.

    Args:
        show: "loss", which is the batch's; "full_loss", worked out again on all rows after each
            epoch, or more often in a short fit; "gradient_norm"; or "step_norm".
        against: "step" or "epoch".
    """
    if show not in _MEASURES:
        raise unknown(show, "show", "a measure of the history", _MEASURES)
    fits = (fit, *others)
    shown = named_results(fits, labels)
    lines, note, measure = [], "", _MEASURES[show]
    for each in fits:
        record = history_of(each.result)
        if show == "full_loss":
            kept, values, note = _full_losses(each, record)
            lines.append((_times(record, against)[kept], values))
        else:
            first = 1 if show == "step_norm" else 0  # The start took no step.
            lines.append((_times(record, against)[first:], getattr(record, show)[first:]))

    ax = style.axes_or_new(ax)
    for position, ((name, _), (times, values)) in enumerate(zip(shown, lines, strict=True)):
        values = _drawable(values)
        held_out = history_of(fits[position].result).validation
        look = style.line_style(position) | {"label": style.entry(name) if others or labels else ""}
        if not look["label"] and show == "loss" and held_out is not None:
            look["label"] = "training rows"
        rises = np.mean(np.diff(values) > 0) if len(values) > _NOISY_FROM else 0
        if 0.2 < rises < 0.8:  # It jumps up and down, and its trend would be hidden.
            ax.plot(times, values, color=look["color"], alpha=0.25, lw=0.6)
            ax.plot(*_local_means(times, values), **look)
            note = "Faint: as recorded. Bold: local means"
        else:
            ax.plot(times, values, marker="." if len(times) < 40 else "", **look)
        if held_out is not None and show.endswith("loss"):
            _draw_validation(ax, held_out, against, position, name if others or labels else "")
            measure = "loss"
    everything = np.concatenate([values for _, values in lines])
    finite = everything[abs(everything) < _LARGEST]
    if len(finite) and finite.min() >= 0 and finite.max() > 10 * np.quantile(finite, 0.25) > 0:
        ax.set_yscale("log", nonpositive="mask")
    return _finish(ax, against, measure, note)


def _draw_validation(
    ax: Axes, held_out: np.ndarray, against: str, position: int, name: str
) -> None:
    """Draw the loss on held-out rows, and ring its least."""
    steps, epochs, losses = held_out.T
    times = epochs if against == "epoch" else steps
    losses = _drawable(losses)
    colour, best = style.colour(position if name else 1), np.nan_to_num(losses, nan=np.inf).argmin()
    label = style.entry(f"{name}: held-out rows" if name else "held-out rows")
    ax.plot(times, losses, color=colour, marker=".", lw=0.8, label=label)
    ax.plot(times[best], losses[best], "o", color=colour, fillstyle="none", markersize=10)


def _drawable(values: np.ndarray) -> np.ndarray:
    return np.where(abs(values) < _LARGEST, values, np.nan)


def _times(record: FlatHistory, against: str) -> np.ndarray:
    if against not in ("step", "epoch"):
        raise unknown(against, "against", "a measure of time", ["step", "epoch"])
    return getattr(record, against)


def _finish(ax: Axes, against: str, measure: str, note: str) -> Axes:
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return style.finish(ax, against, measure, note)


def _local_means(times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Average over stretches that grow, since a descent changes fastest at first."""
    starts = np.unique((np.linspace(0, 1, 60, endpoint=False) ** 2 * len(times)).astype(int))
    lengths = np.diff(starts, append=len(times))
    return np.add.reduceat(times, starts) / lengths, np.add.reduceat(values, starts) / lengths


def _full_losses(fit: FitLike, record: FlatHistory) -> tuple[np.ndarray, np.ndarray, str]:
    """Return some entries, their losses, and a note if those come from a sample."""
    if fit.objective is None:
        raise ValueError('A saved or pickled fit holds no rows, so it can only show="loss".')
    kept = np.arange(len(record.step))
    if len(kept) > _MAX_EVALUATIONS:
        first, last = record.epoch[0], record.epoch[-1]
        is_few = 5 <= last - first <= _MAX_EVALUATIONS
        marks = np.arange(first, last) if is_few else np.linspace(first, last, _MAX_EVALUATIONS)
        kept = np.union1d(np.searchsorted(record.epoch, marks), kept[-1:])
    sample = fit.objective.sample(_MAX_ROWS)
    losses = np.array([sample.value(theta) for theta in record.theta[kept]])
    return kept, losses, style.sample_note(sample.count, fit.objective.count)


def parameters(
    fit: FitLike,
    *others: FitLike,
    names: str | Sequence[str] | None = None,
    against: str = "step",
    ax: Axes = None,
    truth: Values | None = None,
    labels: Labels = None,
) -> Axes:
    """Draw the parameters after each recorded step: those in `names`, or the first eight."""
    shown = named_results((fit, *others), labels)
    model, note = fit.result.model, ""
    if names is None:
        chosen = entry_names(model, len(style.COLOURS))
        if len(chosen) < model.parameters.size:
            note = f"The first {len(chosen)} of {model.parameters.size:,} parameters"
    else:
        chosen = [names] if isinstance(names, str) else list(names)
    ax = style.axes_or_new(ax)
    for position, (label, result) in enumerate(shown):
        record = history_of(result)
        for number, (name, entry) in enumerate(entries_named(result.model, chosen).items()):
            look = style.line_style(position) | {"color": style.colour(number)}
            look["label"] = style.entry(f"{name}: {label}" if others else name)
            values = record.theta[:, entry]
            ax.plot(_times(record, against), _drawable(values), **look)
    if truth is not None:
        point = point_near(fit.result, truth)
        for number, entry in enumerate(entries_named(model, chosen).values()):
            look = {"color": style.colour(number), "label": "" if number else "truth"}
            ax.axhline(point[entry], linestyle=":", lw=1, **look)
    return _finish(ax, against, "value", note)


def row_counts(fit: FitLike, *others: FitLike, ax: Axes = None, labels: Labels = None) -> Axes:
    """Show how often each row was drawn. The method must have had `record="all"`."""
    shown = named_results((fit, *others), labels)
    tallies = [history_of(result).row_counts for _, result in shown]
    if any(counts is None for counts in tallies):
        raise ValueError('Rows are counted only if the method has record="all".')
    ax, note = style.axes_or_new(ax), ""
    for position, ((name, _), counts) in enumerate(zip(shown, tallies, strict=True)):
        assert counts is not None
        rows = np.arange(0, len(counts), style.stride_for(len(counts)))
        look = {"color": style.colour(position), "marker": style.marker(position)}
        label = f"{style.entry(name)}: {counts.mean():.4g} ± {counts.std():.3g}"
        # The evenest lies on top, since it covers least.
        style.dots(ax, rows, counts[rows], label=label, zorder=1 + 1 / (1 + counts.std()), **look)
        note = note or style.sample_note(len(rows), len(counts))
    ax.set_ylim(bottom=0)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    return _finish(ax, "row", "times drawn", note)
