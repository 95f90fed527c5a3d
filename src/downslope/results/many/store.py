"""Everything that many fits keep. It holds no rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from downslope.methods.many import Solved
from downslope.methods.solution import FlatHistory, Information, Kind, Solution, Status
from downslope.methods.termination import Ending
from downslope.methods.trust_region_driver.solve import NAME as METHOD_NAME
from downslope.problem.losses import NegativeBinomial
from downslope.problem.model import Model
from downslope.problem.tracing.prediction import has_changed
from downslope.results.dispersion import dispersion_of
from downslope.results.propagation import errors_in, flat_values, propagated
from downslope.results.result import Goodness, Result
from downslope.results.uncertainty import classical_scale, lengths

STATUSES: tuple[Status, ...] = ("converged", "stopped", "budget", "unbounded", "failed")
CONVERGED, FAILED = STATUSES.index("converged"), STATUSES.index("failed")
GOODNESS = ("r_squared", "deviance", "log_likelihood", "total_weight")
CHECKSUMS = "checksums of "  # A column's name follows.
_SOLVED_COLUMNS = (
    "theta",
    "loss",
    "data_loss",
    "dispersion",
    "inverse_root",
    "is_active",
    "steps",
    "passes",
)


def blank_columns(count: int, size: int) -> dict[str, np.ndarray]:
    """Return the arrays that have a row for each fit, as they are for fits that failed."""
    return {
        "status": np.full(count, FAILED, np.uint8),
        **{name: np.full((count, size), np.nan) for name in ("theta", "errors")},
        **{
            name: np.full(count, np.nan)
            for name in ("loss", "data_loss", "precision", "dispersion")
        },
        "mean_weight": np.ones(count),
        "has_equal_weights": np.ones(count, bool),
        **{name: np.zeros(count, np.int64) for name in ("rows", "counted", "dropped", "steps")},
        **{name: np.zeros(count) for name in ("passes", "seconds")},
        "inverse_root": np.zeros((count, size, size)),
        "is_active": np.zeros((count, size), bool),
    }


@dataclass
class Results:
    """A fit that was solved with others is wholly described by its row of `columns`.

    Attributes:
        model: That of any one fit. The others differ from it only by `fixed` and by their bounds.
        columns: See `blank_columns`. Where bounds differ between fits, also `low` and `high`;
            under the negative binomial, `alpha`; once it is measured, `GOODNESS` and `CHECKSUMS`.
        kind: The kind of errors of the fits that were solved together, or None if they have none.
        solutions: Those of the fits that were solved one at a time, by position.
        reasons: Why each failed fit did, by position.
        fixed: The fixed parameters whose values differ, with the fits first.
        models: Those of fits that learnt more than theta, such as a spline's knots, by position.
    """

    model: Model
    columns: dict[str, np.ndarray]
    penalties: list[Any] = field(default_factory=list)
    kind: Kind | None = None
    solutions: dict[int, Solution] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    fixed: dict[str, np.ndarray] = field(default_factory=dict)
    models: dict[int, Model] = field(default_factory=dict)

    @classmethod
    def blank(cls, model: Model, count: int, penalties: list[Any]) -> Self:
        return cls(model, blank_columns(count, model.parameters.size), penalties)

    def __len__(self) -> int:
        return len(self.columns["status"])

    @property
    def has_failed(self) -> np.ndarray:
        return self.columns["status"] == FAILED

    def add_solved(self, positions: np.ndarray, solved: Solved, has_errors: bool) -> None:
        at: slice | np.ndarray = positions
        if len(positions) and positions[-1] - positions[0] + 1 == len(positions):
            at = slice(positions[0], positions[-1] + 1)
        columns, totals = self.columns, solved.totals
        for name in _SOLVED_COLUMNS:
            columns[name][at] = getattr(solved, name)
        columns["status"][at] = CONVERGED
        columns["rows"][at], columns["counted"][at] = totals.rows, totals.counted
        columns["mean_weight"][at] = totals.mean_weight * totals.rows / totals.counted
        columns["has_equal_weights"][at] = totals.has_equal_weights
        if totals.precision is not None:
            columns["precision"][at] = totals.precision
        if has_errors:
            self.kind = solved.kind
            errors = lengths(columns["inverse_root"][at]) * self._scales(at)[:, None]
            columns["errors"][at] = np.where(solved.is_active, np.nan, errors)

    def add_result(self, position: int, result: Result) -> None:
        solution, uncertainty = result.solution, result.uncertainty
        self.solutions[position] = solution
        if has_knots(result.model) or result.model.loss != self.model.loss:
            self.models[position] = result.model
        values = {
            "status": STATUSES.index(solution.status),
            "theta": solution.theta,
            "errors": uncertainty.errors,
            "loss": solution.loss,
            "steps": solution.steps,
            "precision": np.nan if result.precision is None else result.precision,
            **{x: getattr(result, x) for x in ("rows", "counted", "dropped", "passes", "seconds")},
        }
        for name, value in values.items():
            self.columns[name][position] = value
        if result.model.loss.shape_parameters:
            alphas = self.columns.setdefault("alpha", np.full(len(self), np.nan))
            alphas[position] = dispersion_of(result)

    def add_all(self, positions: np.ndarray, other: Results) -> None:
        """Copy in the results of some of the fits, which were made elsewhere."""
        for name, values in other.columns.items():
            if name not in self.columns:
                self.columns[name] = np.full((len(self), *values.shape[1:]), np.nan)
            self.columns[name][positions] = values
        for name, values in other.fixed.items():
            if name not in self.fixed:
                self.fixed[name] = np.full((len(self), *values.shape[1:]), np.nan)
            self.fixed[name][positions] = values
        self.solutions |= {int(positions[at]): each for at, each in other.solutions.items()}
        self.reasons |= {int(positions[at]): each for at, each in other.reasons.items()}
        self.models |= {int(positions[at]): each for at, each in other.models.items()}
        self.kind = self.kind or other.kind

    def only(self, positions: np.ndarray) -> Results:
        """Return a copy of the results of some of the fits."""

        def chosen[T](by_position: dict[int, T]) -> dict[int, T]:
            places = enumerate(positions.tolist())
            return {new: by_position[old] for new, old in places if old in by_position}

        return replace(
            self,
            columns={name: values[positions] for name, values in self.columns.items()},
            fixed={name: values[positions] for name, values in self.fixed.items()},
            solutions=chosen(self.solutions),
            reasons=chosen(self.reasons),
            models=chosen(self.models),
        )

    def set_goodness(
        self,
        at: np.ndarray | int,
        numbers: Mapping[str, np.ndarray | float | None],
        checksums: Mapping[str, np.ndarray],
    ) -> None:
        """Record the fields of `Goodness`. A fit has none while its `total_weight` is NaN."""
        for name, values in {**numbers, **{CHECKSUMS + k: x for k, x in checksums.items()}}.items():
            if name not in self.columns:
                self.columns[name] = np.full(
                    len(self) if name in numbers else (len(self), 2), np.nan
                )
            self.columns[name][at] = np.nan if values is None else values

    def set_limits(self, at: slice | int, low: np.ndarray, high: np.ndarray) -> None:
        """Record bounds that are not those of the model."""
        layout = self.model.parameters
        for name, values in (("low", low), ("high", high)):
            if name not in self.columns:
                self.columns[name] = np.full((len(self), layout.size), getattr(layout, name))
            self.columns[name][at] = values

    def _scales(self, at: slice | np.ndarray) -> np.ndarray:
        loss, counted, precision = (
            self.columns[x][at] for x in ("data_loss", "counted", "precision")
        )
        assert self.kind is not None
        with np.errstate(all="ignore"):
            spare = self._degrees_of_freedom(at)
            dispersion = self.columns["dispersion"][at]
            return np.asarray(
                classical_scale(self.kind, loss, spare, counted, precision, dispersion)
            )

    def _degrees_of_freedom(self, at: slice | np.ndarray) -> np.ndarray:
        values = self.columns["counted"][at] * int(np.prod(self.model.output_shape))
        return values - (~self.columns["is_active"][at]).sum(1)

    def t_degrees(self) -> np.ndarray:
        """Return the t's degrees of freedom for each fit that was solved with others."""
        return np.where(
            self.kind in ("residuals", "dispersion"), self._degrees_of_freedom(slice(None)), np.inf
        )

    def on_bound(self, at: np.ndarray) -> np.ndarray:
        low, high = self._limits()
        return (self.columns["is_active"] & (low < high))[at]

    def _limits(self) -> tuple[np.ndarray, np.ndarray]:
        layout = self.model.parameters
        return self.columns.get("low", layout.low), self.columns.get("high", layout.high)

    def statuses(self) -> np.ndarray:
        return np.array(STATUSES)[self.columns["status"]]

    def factors(self, at: np.ndarray) -> np.ndarray:
        """Return a square root of the covariance of each fit that was solved with others."""
        roots = self.columns["inverse_root"][at]
        return roots * (self._scales(at)[:, None, None] if self.kind else np.nan)

    def params(self) -> dict[str, np.ndarray]:
        layout = self.model.parameters
        values = layout.named(self._theta()) | self.fixed
        if layout.ties and self.fixed:
            flat = flat_values(self.model, values, len(self))
            values = layout.unflattened(layout.ties.fill_in(flat))
        return self._blanked(values)

    def stderr(self) -> dict[str, np.ndarray]:
        layout, (low, high) = self.model.parameters, self._limits()
        errors = layout.named(np.where(low == high, 0, self.columns["errors"]), 0.0)
        if layout.ties:
            flat, values = (flat_values(self.model, x, len(self)) for x in (errors, self.params()))
            at = np.flatnonzero(~self.has_failed)
            tied = self.errors_of(layout.ties.gradients(values[at]), at) if len(at) else np.nan
            flat[np.ix_(at, layout.ties.positions)] = tied
            errors = layout.unflattened(flat)
        return self._blanked(errors)

    def errors_of(self, slopes: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Return, for some of the fits, the standard errors of quantities with these gradients."""
        errors = propagated(slopes, self.factors(at), self.on_bound(at))
        for row in np.flatnonzero(np.isin(at, list(self.solutions))):
            errors[row] = errors_in(self.result(int(at[row])), slopes[row])
        return errors

    def _theta(self) -> np.ndarray:
        """Return theta, with NaN for the levels that a fit's own rows do not have."""
        theta = self.columns["theta"].copy()
        if self.model.levels:
            for position, solution in self.solutions.items():
                if information := solution.information:
                    theta[position, information.is_unused & ~information.is_active] = np.nan
        return theta

    def _blanked(self, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: np.where(self.has_failed, np.nan, x.T).T for name, x in values.items()}

    def result(self, position: int) -> Result:
        """Return what one of the fits would have kept on its own."""
        row = {name: values[position].copy() for name, values in self.columns.items()}
        return Result(
            self.models.get(position) or self.model_of(position),
            self.solutions.get(position) or self._solution(position, row),
            int(row["rows"]),
            int(row["counted"]),
            int(row["dropped"]),
            None if np.isnan(row["precision"]) else float(row["precision"]),
            float(row["passes"]),
            float(row["seconds"]),
            self.penalties,
            _goodness_in(row),
        )

    def _solution(self, position: int, row: Mapping[str, np.ndarray]) -> Solution:
        theta, loss, steps = row["theta"], float(row["loss"]), int(row["steps"])
        history = last_entry(steps, float(row["passes"]), loss, theta)
        if position in self.reasons:
            verdict = self.reasons[position].removesuffix(".")
            return Solution(theta, loss, "failed", verdict, "", steps, history)
        verdict = Ending.CONVERGED.message()
        solution = Solution(theta, loss, "converged", verdict, METHOD_NAME, steps, history)
        if self.kind is None:
            solution.no_errors = "none were asked for"
            return solution
        is_active, is_unused = row["is_active"], np.zeros(len(theta), bool)
        information = Information(
            None, 0.0, is_active, is_unused, self.kind, float(row["data_loss"])
        )
        information.mean_weight = float(row["mean_weight"])
        information.has_equal_weights = bool(row["has_equal_weights"])
        if not np.isnan(row["dispersion"]):
            information.dispersion = float(row["dispersion"])
            information.has_precisions = self.kind == "dispersion" or information.dispersion != 1
        if is_active.any():
            information.root = np.zeros((int((~is_active).sum()), len(theta)))
            information.root[:, ~is_active] = np.linalg.inv(
                row["inverse_root"][np.ix_(~is_active, ~is_active)]
            )
        else:
            information.inverse_root = row["inverse_root"]
        return replace(solution, information=information)

    def model_of(self, position: int) -> Model:
        model = self._with_own_limits(position)
        if "alpha" in self.columns and position not in self.reasons:
            alpha = float(self.columns["alpha"][position])
            return replace(model, loss=NegativeBinomial(alpha, is_estimate=True))
        return model

    def _with_own_limits(self, position: int) -> Model:
        layout = self.model.parameters
        if not (self.fixed or "low" in self.columns) or position in self.reasons:
            return self.model
        fixed = layout.fixed | {name: values[position] for name, values in self.fixed.items()}
        bounds = {name: pair for name, pair in layout.bounds.items() if name not in fixed}
        if "low" in self.columns:
            low, high = (
                layout.named(self.columns[side][position], 0.0) for side in ("low", "high")
            )
            bounds = {name: (low[name], high[name]) for name in low if name not in fixed}
        model = replace(self.model, parameters=layout.with_values({}, bounds, fixed))
        if self.fixed and has_changed(model) and not has_changed(self.model):
            model.snapshot = None  # It is of the function with another fit's values.
        return model


def _goodness_in(row: Mapping[str, np.ndarray]) -> Goodness | None:
    if np.isnan(row.get("total_weight", np.nan)):
        return None
    names = (name for name in row if name.startswith(CHECKSUMS))
    return Goodness.of(row, {name.removeprefix(CHECKSUMS): row[name] for name in names})


def has_knots(model: Model) -> bool:
    return bool(getattr(model.definition, "knots", None))


def last_entry(steps: int, passes: float, loss: float, theta: np.ndarray) -> FlatHistory:
    """Return a history that holds only the point at which a fit ended."""
    step, epoch, losses, unknown = (np.array([x]) for x in (steps, passes, loss, np.nan))
    return FlatHistory(step, epoch, losses, unknown, unknown, theta[None])
