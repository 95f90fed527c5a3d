"""A fitted curve over its data, with its band, its terms and the residuals."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from matplotlib import colormaps

from downslope.plot import panels, scales, style
from downslope.plot.diagnostics import (
    draw_zero_line,
    expected_at,
    observed_in,
    on_scale_of_y,
    scaled_residuals,
)
from downslope.plot.observations import Observations
from downslope.plot.series import ColumnRoles, Names, Series
from downslope.plot.style import Axes
from downslope.plot.subjects import FitLike, Labels, Values, overlays
from downslope.plot.terms import draw_term, terms_at
from downslope.results import intervals
from downslope.results.result import Result

_MAX_ERROR_BARS = 1000  # More would merge into a block.
_UNSEEN_SHARE = 1e-3  # Of a curve's height: a difference under a pixel.


def has_curve(seen: Observations) -> bool:
    """Return whether the rows lie along one axis, with few enough outputs to colour each."""
    return seen.y[0].size <= len(style.COLOURS) and ColumnRoles.of(seen) is not None


def curve(
    fit: FitLike,
    *others: FitLike,
    data: object = None,
    y: object = None,
    ax: Axes = None,
    x: str | None = None,
    by: Names = None,
    logx: bool | None = None,
    logy: bool | None = None,
    terms: bool = False,
    truth: Values | None = None,
    labels: Labels = None,
    band: str | None = "confidence",
    level: float = 0.95,
) -> Axes:
    """Draw the data and the fitted curve. Return the axes, or an array of them for panels.

    Args:
        others: More fits to draw over the same data.
        data, y: Rows to show, if not the fit's own.
        ax: Axes for the curve; a pair for the curve and the residuals; or one for each panel.
        x: The column along the x axis. Other columns of numbers are held at their medians.
        by: Columns that get a panel for each value. By default, groups too many to colour do.
        logx, logy: Whether an axis is logarithmic. By default, if its values span decades.
        terms: Whether to draw each term of a model that is a sum.
        truth: Known parameters, whose curve is drawn too.
        band: "confidence", "prediction" or None. It is drawn if the first fit has errors.
    """
    shown, seen = overlays((fit, *others), labels, truth), Observations.of(fit, data, y)
    observed_in(seen)
    if (roles := ColumnRoles.of(seen, x, by)) is None:
        raise ValueError(
            "A curve needs one column of numbers to run along. Name it with x=, if the model's "
            "rows are independent, or use ds.plot.predicted."
        )
    if terms and not seen.model.loss.predicts_mean:
        raise ValueError(f"Under the {seen.model.loss} loss, the terms do not add up to y.")
    return CurvePlot(roles, shown, logx, logy, terms, band, level).draw(ax)


@dataclass
class CurvePlot:
    """The curves of some fits over one set of rows. `curve` explains the settings."""

    roles: ColumnRoles
    shown: list[tuple[str, Result]]
    logx: bool | None = None
    logy: bool | None = None
    terms: bool = False
    band: str | None = "confidence"
    level: float = 0.95

    def __post_init__(self) -> None:
        roles, self.result = self.roles, self.shown[0][1]
        self.seen, self.x = roles.seen, roles.values[roles.x]
        self.observed = observed_in(self.seen)
        self.expected = expected_at(self.result, self.seen.data())
        if roles.medians:  # Partial residuals: each row keeps its distance from the curve.
            adjusted = expected_at(self.result, roles.data_at(self.x, np.arange(len(self.x))))
            self.observed, self.expected = self.observed - self.expected + adjusted, adjusted
        if self.logx is None:
            self.logx = scales.suits_log_x(self.x)
        if self.logy is None:
            self.logy = scales.suits_log_y(self.observed, self.expected)

    @cached_property
    def residuals(self) -> tuple[str, np.ndarray]:
        return scaled_residuals(self.seen, self.result)

    def draw(self, ax: Axes, new_axes: panels.NewAxes = style.new_axes) -> Axes:
        """Draw on `ax`, or if that is None, on as many new axes as the picture needs."""
        roles, outputs = self.roles, self.observed.shape[1]
        series = roles.split([*roles.panels, *roles.groups])
        is_crowded = len(series) > 1 and len(series) * outputs > len(style.COLOURS)
        if (roles.panels or is_crowded) and (ax is None or np.ndim(ax)):
            return self._draw_panels(new_axes if ax is None else panels.given_or_new(ax))
        if ax is None:
            ax = new_axes(2, 1, figsize=(6.4, 5.2), sharex=True, height_ratios=(3, 1))
        ax, below = ax if np.ndim(ax) else (ax, None)
        return self._draw_series(ax, series, series, below)

    def _draw_panels(self, new_axes: panels.NewAxes) -> Axes:
        roles, title = self.roles, ""
        parts = roles.split(roles.panels or roles.groups)
        if len(parts) > panels.MAX_PANELS:
            title = f"The {panels.MAX_PANELS} of {len(parts):,} groups with the largest residuals"
            squares = np.nan_to_num(self.residuals[1]) ** 2
            parts = sorted(parts, key=lambda x: -squares[x.rows].mean())[: panels.MAX_PANELS]
        axes = panels.grid(len(parts), new_axes)
        groups = roles.groups if roles.panels else []
        everywhere, named = roles.split(groups), set[str]()
        for ax, part in zip(axes, parts, strict=True):
            series = roles.split(groups, part.rows)
            self._draw_series(ax, series, everywhere, None)
            names = {each.name for each in series}
            has_key = len(everywhere) * self.observed.shape[1] * len(self.shown) > 1 or self.terms
            heading = style.printable(part.name, 32)
            panels.finish_panel(ax, heading, keeps_legend=has_key and not names <= named)
            named |= names
        return panels.finish_grid(
            axes, "\n".join(filter(None, [title, roles.note, self.seen.note]))
        )

    def _draw_series(
        self, ax: Axes, series: list[Series], among: list[Series], below: Axes
    ) -> Axes:
        """Draw some series, and their residuals if `below` is given. `among` orders the colours."""
        seen, outputs = self.seen, self.observed.shape[1]
        total = sum(len(each.rows) for each in series)
        series = series[:: 1 + len(series) // 100]  # More curves would hide one another.
        rows, count = np.concatenate([each.rows for each in series]), len(among) * outputs
        numbers = {each.name: number for number, each in enumerate(among)}
        for each in filter(None, (ax, below)) if self.logx else ():
            scales.set_log_scale(each, "x", self.x)
        if self.logy:
            scales.set_log_scale(ax, "y", self.observed)
        stride, density = 1 if count == 1 else style.stride_for(len(rows)), ""
        for name, members in series:
            number = numbers[name]
            few = members[::stride]
            tints = [_tint(number * outputs + i, count) for i in range(outputs)]
            for output, tint in enumerate(tints):
                look: dict[str, Any] = {}
                if count > 1:
                    look = {"color": tint, "marker": style.marker(number * outputs + output)}
                parts = [name, self._output_name(output)]
                label = ", ".join(filter(None, parts)) or "data"
                label = style.entry(label) if count <= len(style.COLOURS) else ""
                x, y = self.x[few], self.observed[few, output]
                density = style.scatter(ax, x, y, label=label, **look)
                if below is not None:
                    style.scatter(below, x, self.residuals[1][few, output], **look)
            self._draw_lines(
                ax, members, tints if count > 1 else None, is_named=name == series[-1].name
            )
            if len(rows) * outputs <= _MAX_ERROR_BARS:
                self._draw_error_bars(ax, members, tints if count > 1 else [style.GREY])
        _keep_data_in_view(ax, self.observed[rows], self.terms)
        if below is not None:
            draw_zero_line(below, self.roles.x, self.residuals[0])
        note = style.sample_note(len(rows) // stride, seen.total or total)
        title = self.roles.x if below is None else ""
        return style.finish(ax, title, seen.y_title, self.roles.note, note, density)

    def _output_name(self, output: int) -> str:
        outputs = self.observed.shape[1]
        if self.seen.model.is_complex and outputs == 2:
            return ("real part", "imaginary part")[output]
        return f"output {output}" if outputs > 1 else ""

    def _draw_lines(
        self, ax: Axes, rows: np.ndarray, tints: list[Any] | None, is_named: bool
    ) -> None:
        """Draw one series' curves, band and terms. `tints` is None if no other shares the axes."""
        seen, result, x = self.seen, self.result, self.x[rows]
        places = seen.along(x, ax.xaxis)
        if seen.needs_all_rows and not self._holds_between(rows, places := np.union1d(places, x)):
            order = rows[np.argsort(x)]
            places, data = self.x[order], seen.data()
        else:
            order, data = np.arange(len(places)), self.roles.data_at(places, rows[:1])
        lines = [expected_at(each, data)[order] for _, each in self.shown]
        terms = terms_at(result, data) if self.terms else []
        edges = []
        if self.band and not result.uncertainty.why_none:
            noise = intervals.Noise()
            limits = intervals.interval(
                result, {}, data, self.level, self.band, noise, as_response=True
            )
            edges = [edge.reshape(len(edge), -1)[order] for edge in limits]
        for output, tint in enumerate(tints or [style.colour(0)]):
            colour = {} if tints is None else {"color": tint}
            is_first = is_named and output == 0
            for position, ((name, _), line) in enumerate(zip(self.shown, lines, strict=True)):
                label = style.entry(name) if is_first and (not tints or len(lines) > 1) else ""
                ax.plot(places, line[:, output], label=label, **style.line_style(position) | colour)
            for position, (name, values) in enumerate(terms):
                term = on_scale_of_y(result, values)[order, output]
                draw_term(ax, places, term, position, "" if tints else name, **colour)
            if edges and np.isfinite(edges).any():
                label = f"{self.level * 100:g}% {self.band} band" if is_first else ""
                low, high = (edge[:, output] for edge in edges)
                ax.fill_between(places, low, high, color=tint, alpha=0.25, lw=0, label=label)

    def _holds_between(self, rows: np.ndarray, places: np.ndarray) -> bool:
        """Return whether a model that mixes rows keeps its values among these further places.

        The solution of a differential equation does, and a convolution does not.
        """
        try:
            finer = expected_at(self.result, self.roles.data_at(places, rows[:1]))
        except Exception:  # It may work only on rows like its own.
            return False
        own, expected = finer[places.searchsorted(self.x[rows])], self.expected[rows]
        return bool((abs(own - expected) <= _UNSEEN_SHARE * np.ptp(expected, axis=0)).all())

    def _draw_error_bars(self, ax: Axes, rows: np.ndarray, tints: list[Any]) -> None:
        sigma, sigma_x = self.seen.sigma, self.seen.sigma_of(self.roles.x)
        if sigma is None:
            return
        across = None if sigma_x is None else sigma_x[rows]
        for output, tint in enumerate(tints):
            y, up = self.observed[rows, output], sigma[rows, output]
            ax.errorbar(self.x[rows], y, up, across, "none", ecolor=tint, lw=0.8, zorder=0)


def _tint(position: int, count: int) -> Any:
    if count <= len(style.COLOURS):
        return style.colour(position)
    return colormaps["viridis"](0.9 * position / (count - 1))


def _keep_data_in_view(ax: Axes, observed: np.ndarray, shows_zero: bool) -> None:
    """Limit the y axis, so that a pole or a wide band does not flatten the data."""
    observed, transform = observed[np.isfinite(observed)], ax.yaxis.get_transform()
    is_linear = ax.get_yscale() == "linear"
    values = transform.transform(np.append(observed, [0.0] if shows_zero and is_linear else []))
    if len(values) and np.ptp(values):
        reach = np.ptp(values) * (2 if is_linear else 0.15)
        limits = np.clip(
            transform.transform(np.array(ax.get_ylim())), values.min() - reach, values.max() + reach
        )
        ax.set_ylim(transform.inverted().transform(limits))
