"""Chooses a start and a rate, descends to a plateau, and goes on in stages with shorter steps."""

from dataclasses import dataclass

import numpy as np

from downslope.methods.finish import finish
from downslope.methods.lbfgs.centred import CentredObjective
from downslope.methods.lbfgs.iteration import LBFGS, Evaluation
from downslope.methods.monitor import Monitor
from downslope.methods.schedule_free.runs import RATE_FACTOR, RunSettings, ScheduleFreeLoop
from downslope.methods.schedule_free.scales import ScaleEstimator
from downslope.methods.schedule_free.starts import (
    shared_start,
    without_random_draws,
    without_symmetry,
)
from downslope.methods.schedule_free.tables import has_smooth_tables, with_poor_groups_refitted
from downslope.methods.sgd.stops import Plateau, PlateauWatch
from downslope.methods.solution import FlatHistory, Run, Solution
from downslope.methods.termination import Ending
from downslope.problem.objective import Objective
from downslope.problem.rows.reading import TARGET
from downslope.problem.structure import structure_of
from downslope.problem.work import work_per_row

_NAME = "Auto: schedule-free Adam"
_ON_TRAINING_ROWS = (
    "The loss is that of the training rows, and new rows may fare worse. To stop early by held-out "
    "rows, give the method stop=ds.Plateau(validation=0.1)."
)
_TOLERANCE = 1e-3  # Of the loss.
_TOLERANCE_BEFORE_POLISH = 0.05  # From here on, steps on all rows gain more in a pass.
_POLISH_TOLERANCE, _MAX_POLISH_STEPS = 1e-6, 1000
_PATIENCE_STEPS, _MIN_PATIENCE, _MAX_PATIENCE = 200, 3, 20  # The last two are in epochs.
_MONITORED_ROWS = 1 << 14  # They show a scaled problem's progress as well as all rows do.
_RESCALE = 10  # Scales are measured again once the errors have shrunk so many times.
_MAX_STAGES = 30  # By then the rate has fallen to nothing.


@dataclass(frozen=True)
class ScheduleFreeAdam:
    """Descent with no learning rate. What is left as None is chosen from the problem.

    Args:
        epochs: A budget.
        patience, validation: As in `Plateau`.
        tolerance: The share of the loss that a gain must pass, as in `Plateau`.
        min_gain: What the loss must fall by in an epoch, on average, for a stage to go on.
        scales: Each entry's typical size, from a caller that has scaled the problem and drawn a
            sound start. The descent is then a single stage.
    """

    batch_size: int | None = None
    epochs: int | None = None
    patience: int | None = None
    validation: object = None
    tolerance: float | None = None
    min_gain: float | None = None
    scales: np.ndarray | None = None

    @classmethod
    def stopping_at(cls, rule: Plateau) -> ScheduleFreeAdam:
        return cls(patience=rule.patience, validation=rule.validation, tolerance=rule.tolerance)

    def minimise(self, objective: Objective, run: Run) -> Solution:
        return solve(objective, Monitor(objective, run, _NAME), options=self)


def solve(
    objective: Objective,
    monitor: Monitor,
    tolerance: float | None = None,
    options: ScheduleFreeAdam | None = None,
) -> Solution:
    """Descend to a plateau. Every batch counts as a step, those of the search for a rate too.

    With a `tolerance`, a plateau is a gain smaller than that of moving each parameter by so many
    standard errors, which is about tolerance² · parameters / rows of the loss.
    """
    monitor.method_name = _NAME
    with np.errstate(all="ignore"):
        fit = _StagedFit(objective, monitor, tolerance, options or ScheduleFreeAdam())
        ending = fit.descend()
        loss = fit.best_loss if fit.monitored is objective else objective.value(fit.best)
    history = fit.history()
    return finish(
        monitor, ending, fit.best, loss, notes=fit.notes, first_order=True, history=history
    )


def _negligible_gain(objective: Objective, share: float) -> tuple[float, float]:
    """Return a share of the loss, and an amount to add for losses that may tend to zero."""
    loss = objective.graph.loss
    if loss.target == "counts":  # Its size is that of a constant; a row's deviance is about one.
        return 0.0, share / 2
    if loss.of_residual:
        y = objective.sample(1000).rows.columns[TARGET].astype(np.float64)
        return share, 1e-6 * float(np.nanmean(loss(np.nanmedian(y, axis=0), y)))
    return share, 1e-5 if loss.target.endswith("classes") else 0.0


class _StagedFit:
    """Keeps the `best` point so far, and its `best_loss` on the rows that are `monitored`."""

    def __init__(
        self,
        objective: Objective,
        monitor: Monitor,
        tolerance: float | None,
        options: ScheduleFreeAdam,
    ) -> None:
        self.objective, self.monitor, self.options = objective, monitor, options
        self.share = tolerance and tolerance**2 * objective.parameters.size / objective.count
        self.share = self.share if options.tolerance is None else options.tolerance
        seed = monitor.run.seed
        self.rng = np.random.default_rng(seed)
        self.start = shared_start(objective, seed)
        self.training, self.monitored = Plateau(1, options.validation).split(objective, seed)
        enough = max(_MONITORED_ROWS, objective.count // 8)
        if (
            options.scales is not None
            and self.monitored is objective
            and 2 * enough < objective.count
        ):
            self.monitored = objective.part(enough, self.rng)
        self.loop = ScheduleFreeLoop(self.training, monitor, options.batch_size)
        self.best, self.best_loss = self.start, self.monitored.value(self.start)
        if not np.isfinite(self.best_loss):
            raise objective.not_finite_error(self.start)
        monitor.start(self.start, self._training_loss(self.start, self.best_loss, 0))
        # Tables of parameters have a well-defined optimum, which noisy steps near only slowly.
        is_plain = options.scales is None and options.validation is None
        self.will_polish = is_plain and has_smooth_tables(objective.graph)
        self.plateau, self.epochs, self.notes = self._new_plateau(), 0, list[str]()
        if options.validation is None and structure_of(objective.graph).has_layers:
            self.notes.append(_ON_TRAINING_ROWS)

    def descend(self) -> Ending:
        if self.options.scales is None:
            return self._descend_in_stages()
        settings = self.loop.with_best_rate(RunSettings(self.start, self.options.scales))
        while (ending := self._stage(settings, None)) is Ending.NOT_FINITE and settings.rate > 0:
            settings = RunSettings(self.best, settings.scales, settings.rate / RATE_FACTOR)
        return ending

    def _descend_in_stages(self) -> Ending:
        scaler = ScaleEstimator(self.training, self.rng)
        settings = self._first_settings(scaler)
        if settings.loss and not self.training.gradient(settings.theta).any():
            return Ending.NO_EFFECT
        for _ in range(_MAX_STAGES):
            before, ending = self.best_loss, self._stage(settings, scaler)
            if ending in (Ending.CALLBACK, Ending.BUDGET):
                return ending
            if ending is Ending.PLATEAU:
                if self.will_polish and self.best is not self.start:
                    return self._polish()
                # With too high a rate, the loss stays above its best and gains nothing either.
                is_noisy = self.plateau.gains(self.best_loss, self.plateau.latest)
                if not is_noisy and not self.plateau.gains(self.best_loss, before):
                    return ending
            if ending is Ending.RUNNING:
                settings = self.loop.with_best_rate(RunSettings(self.best, scaler.at(self.best)))
            else:
                settings = RunSettings(self.best, settings.scales, settings.rate / RATE_FACTOR)
        return ending if ending is Ending.NOT_FINITE and self.best is self.start else Ending.PLATEAU

    def _first_settings(self, scaler: ScaleEstimator) -> RunSettings:
        """Start where the user said, unless random values there are far too large for the data."""

        def settings_at(theta: np.ndarray) -> RunSettings:
            theta = scaler.with_intercept_fitted(theta)
            scales = scaler.at(theta)
            theta = without_symmetry(self.training, theta, scales, self.rng)
            return self.loop.with_best_rate(RunSettings(theta, scales))

        given = settings_at(self.start)
        cleared = without_random_draws(self.objective.parameters, self.start)
        saturates = (abs(self.start - cleared) > _RESCALE * given.scales).any()
        error = scaler.typical_error(given.theta)
        adds_error = error > _RESCALE * scaler.typical_error(scaler.with_intercept_fitted(cleared))
        if not saturates and not adds_error:
            return given
        fresh = settings_at(cleared)
        if not fresh.loss < min(given.loss, self.best_loss):
            return given
        self.notes.append(
            "The random starting values did not suit the data's scale, so were redrawn."
        )
        return fresh

    def _new_plateau(self) -> PlateauWatch:
        options, epochs = self.options, _PATIENCE_STEPS // self.loop.steps_per_epoch
        patience = options.patience or min(max(epochs, _MIN_PATIENCE), _MAX_PATIENCE)
        if options.min_gain is None:
            share = _TOLERANCE_BEFORE_POLISH if self.will_polish else self.share or _TOLERANCE
            tolerance, slack = _negligible_gain(self.objective, share)
        else:
            tolerance, slack = 0.0, options.min_gain * patience
        return PlateauWatch(Plateau(patience, None, tolerance), self.monitored.value, slack)

    def _stage(self, settings: RunSettings, scaler: ScaleEstimator | None) -> Ending:
        """Run epochs at one rate. `RUNNING` means that the scales must be measured again."""
        loop, monitor = self.loop, self.monitor
        self.plateau = plateau = self._new_plateau()  # A restart first jolts the loss upward.
        loop.restart(settings)
        first_error = scaler.typical_error(settings.theta) if scaler else 0.0
        while monitor.steps_left and self.epochs != self.options.epochs:
            theta = loop.take(loop.steps_per_epoch, lambda: self._report(self.best_loss))
            has_levelled_off = plateau(theta)
            if not np.isfinite(plateau.latest):
                return Ending.NOT_FINITE
            if ending := self._end_epoch(theta, plateau.latest):
                return ending
            if has_levelled_off and monitor.steps_left:  # Else the epoch may have been cut short.
                return Ending.PLATEAU
            if (
                scaler
                and theta is self.best
                and _RESCALE * scaler.typical_error(theta) < first_error
            ):
                return Ending.RUNNING
        return Ending.BUDGET

    def _polish(self) -> Ending:
        """Finish with L-BFGS on all rows, and again from new starts for groups that fit poorly."""
        exact, monitor = self.training.on(self.training.rows, dtype=np.float64), self.monitor
        work = work_per_row([exact.graph.unweighted], exact.rows) * exact.count
        ending = Ending.PLATEAU

        def descend(theta: np.ndarray) -> np.ndarray:
            def on_step(point: Evaluation) -> Ending:
                monitor.steps += 1
                return self._end_epoch(space.theta_of(point.position).copy(), point.loss)

            nonlocal ending
            space, max_steps = (
                CentredObjective(exact, theta),
                min(_MAX_POLISH_STEPS, monitor.steps_left),
            )
            lbfgs = LBFGS(space, space.start, work, max_steps, on_step)
            if lbfgs.descend(0.0, self.share or _POLISH_TOLERANCE) is Ending.CALLBACK:
                ending = Ending.CALLBACK
            elif not monitor.steps_left:
                ending = Ending.BUDGET
            return space.theta_of(lbfgs.point.position).copy()

        descend(self.best)
        if ending is Ending.PLATEAU:
            theta = with_poor_groups_refitted(exact, self.best, descend)
            if theta is not self.best and ending is Ending.PLATEAU:
                return self._end_epoch(theta, exact.value(theta)) or ending
        return ending

    def _end_epoch(self, theta: np.ndarray, loss: float) -> Ending:
        self.epochs += 1
        if loss < self.best_loss:
            self.best, self.best_loss = theta, loss
        loss = self._training_loss(theta, loss, self.epochs)
        self.monitor.record(theta, loss, epoch=self.epochs)
        return self._report(loss, ends_epoch=True)

    def _training_loss(self, theta: np.ndarray, monitored_loss: float, epoch: int) -> float:
        """Return the loss on training rows. One from held-out rows is recorded apart."""
        if self.options.validation is None:
            return monitored_loss
        self.monitor.validation.append((self.monitor.steps, epoch, monitored_loss))
        return self.loop.trial_loss(theta)

    def history(self) -> FlatHistory:
        """Return the steps so far, with the best point last."""
        is_held_out = self.options.validation is not None
        loss = self.loop.trial_loss(self.best) if is_held_out else self.best_loss
        return self.monitor.history(self.best, loss)

    def _report(self, loss: float, ends_epoch: bool = False) -> Ending:
        monitor = self.monitor
        return monitor.report(
            loss,
            lambda: monitor.snapshot(self.best),
            self.history,
            ends_epoch=ends_epoch,
        )
