"""Converts a solution to its saved form and back, checking that the saved parts fit together."""

import numpy as np

from downslope.methods.solution import (
    SANDWICHES,
    FlatHistory,
    GroupedInverse,
    Information,
    ResumeState,
    Solution,
)
from downslope.results.archive import require
from downslope.results.schema import (
    SavedGroupedInverse,
    SavedHistory,
    SavedInformation,
    SavedResumeState,
    SavedSolution,
)


def saved_solution(solution: Solution, *, whole_history: bool) -> SavedSolution:
    """Convert a solution for saving. Without `whole_history`, only the last entry is kept."""
    entries = slice(None) if whole_history else slice(-1, None)
    history, information, state = solution.history, solution.information, solution.resume_state
    return SavedSolution(
        theta=solution.theta,
        loss=solution.loss,
        status=solution.status,
        verdict=solution.verdict,
        method=solution.method,
        steps=solution.steps,
        trail=None if history is None else _saved_history(history, entries),
        information=None if information is None else _saved_information(information),
        no_errors=solution.no_errors,
        bookmark=None if state is None else _saved_resume_state(state),
        notes=solution.notes,
        extra_observations=solution.extra_observations,
        prior_chi_square=solution.prior_chi_square,
        prior_redundancy=solution.prior_redundancy,
    )


def read_solution(saved: SavedSolution) -> Solution:
    size = saved.theta.size
    history, information, state = saved.trail, saved.information, saved.bookmark
    return Solution(
        theta=saved.theta,
        loss=saved.loss,
        status=saved.status,
        verdict=saved.verdict,
        method=saved.method,
        steps=saved.steps,
        history=None if history is None else _read_history(history, size),
        information=None if information is None else _read_information(information, size),
        no_errors=saved.no_errors,
        resume_state=None if state is None else _read_resume_state(state),
        notes=saved.notes,
        extra_observations=saved.extra_observations,
        prior_chi_square=saved.prior_chi_square,
        prior_redundancy=saved.prior_redundancy,
    )


def _saved_history(history: FlatHistory, entries: slice) -> SavedHistory:
    return SavedHistory(
        step=history.step[entries],
        epoch=history.epoch[entries],
        loss=history.loss[entries],
        gradient_norm=history.gradient_norm[entries],
        step_norm=history.step_norm[entries],
        theta=history.theta[entries],
        gradient=None if history.gradient is None else history.gradient[entries],
        row_counts=history.row_counts,
        validation=history.validation,
    )


def _read_history(saved: SavedHistory, size: int) -> FlatHistory:
    count = saved.step.size
    series = (saved.step, saved.epoch, saved.loss, saved.gradient_norm, saved.step_norm)
    require(count and all(each.shape == (count,) for each in series), "the history")
    points = (each for each in (saved.theta, saved.gradient) if each is not None)
    require(all(each.shape == (count, size) for each in points), "the history")
    require(saved.validation is None or saved.validation.shape[1:] == (3,), "the history")
    return FlatHistory(
        step=saved.step,
        epoch=saved.epoch,
        loss=saved.loss,
        gradient_norm=saved.gradient_norm,
        step_norm=saved.step_norm,
        theta=saved.theta,
        gradient=saved.gradient,
        row_counts=saved.row_counts,
        validation=saved.validation,
    )


def _saved_information(information: Information) -> SavedInformation:
    grouped = information.grouped
    return SavedInformation(
        root=information.root,
        resolution=information.resolution,
        held=information.is_active,
        idle=information.is_unused,
        kind=information.kind,
        data_loss=information.data_loss,
        classes=information.classes,
        bread=information.bread,
        meat=information.meat,
        at_limit=information.is_at_limit,
        dof=information.dof,
        dispersion=information.dispersion,
        overdispersion=information.overdispersion,
        mean_weight=information.mean_weight,
        has_equal_weights=information.has_equal_weights,
        has_precisions=information.has_precisions,
        inverse_root=information.inverse_root,
        grouped=_saved_grouped(grouped) if grouped else None,
    )


def _saved_grouped(grouped: GroupedInverse) -> SavedGroupedInverse:
    return SavedGroupedInverse(
        factor=grouped.factor,
        entries=grouped.entries,
        roots=grouped.roots,
        undetermined=grouped.undetermined,
        rank=grouped.rank,
    )


def _read_grouped(saved: SavedGroupedInverse, size: int) -> GroupedInverse:
    entries, undetermined = saved.entries, saved.undetermined
    require(
        entries.ndim == 2
        and entries.dtype.kind == "i"
        and ((entries >= 0) & (entries <= size)).all()
        and saved.roots.shape == (*entries.shape, entries.shape[1])
        and (undetermined.shape, undetermined.dtype) == ((size,), bool),
        "the curvature",
    )
    return GroupedInverse(saved.factor, entries, saved.roots, undetermined, saved.rank)


def _read_information(saved: SavedInformation, size: int) -> Information:
    root = saved.inverse_root if saved.root is None else saved.root
    is_square = saved.root is None and not saved.grouped
    root = saved.grouped.factor.T if saved.grouped else root
    require(root is not None and (not is_square or len(root) == size), "the curvature")
    assert root is not None
    is_sandwich = saved.kind in SANDWICHES or saved.meat is not None
    halves = (saved.bread, saved.meat) if is_sandwich else ()
    masks = [each for each in (saved.held, saved.idle, saved.at_limit) if each is not None]
    require(
        root.shape[1:] == (size,)
        and root.dtype == float
        and np.isfinite(root).all()
        and saved.resolution >= 0
        and all(each.shape == (size,) and each.dtype == bool for each in masks)
        and (saved.dof is None or (saved.dof.shape == (size,) and (saved.dof > 0).all()))
        and (saved.dispersion or 0) >= 0
        and saved.mean_weight > 0
        and all(each is not None and each.shape == (len(root),) * 2 for each in halves)
        and (saved.classes == 0 or size % saved.classes == 0 < saved.classes),
        "the curvature",
    )
    return Information(
        root=saved.root,
        resolution=saved.resolution,
        is_active=saved.held,
        is_unused=saved.idle,
        kind=saved.kind,
        data_loss=saved.data_loss,
        classes=saved.classes,
        bread=saved.bread,
        meat=saved.meat,
        is_at_limit=saved.at_limit,
        dof=saved.dof,
        dispersion=saved.dispersion,
        overdispersion=saved.overdispersion,
        mean_weight=saved.mean_weight,
        has_equal_weights=saved.has_equal_weights,
        has_precisions=saved.has_precisions,
        inverse_root=saved.inverse_root,
        grouped=_read_grouped(saved.grouped, size) if saved.grouped else None,
    )


def _saved_resume_state(state: ResumeState) -> SavedResumeState:
    return SavedResumeState(
        seed=state.seed,
        position=state.position,
        step=state.step,
        values=state.values,
        rows=state.rows,
        average_from=state.average_from,
        last_step=state.last_step,
    )


def _read_resume_state(saved: SavedResumeState) -> ResumeState:
    counts = (saved.position, saved.step, saved.rows - 1, saved.average_from, saved.last_step)
    require(saved.seed >= 0 and all(0 <= x <= 1 << 62 for x in counts), "the place to resume at")
    return ResumeState(
        seed=saved.seed,
        position=saved.position,
        step=saved.step,
        values=saved.values,
        rows=saved.rows,
        average_from=saved.average_from,
        last_step=saved.last_step,
    )
