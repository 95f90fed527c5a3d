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
from downslope.results.archive import copied, require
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
    return copied(
        solution,
        SavedSolution,
        trail=history and _saved_history(history, entries),
        information=information and _saved_information(information),
        bookmark=state and copied(state, SavedResumeState),
    )


def read_solution(saved: SavedSolution) -> Solution:
    size = saved.theta.size
    history, information, state = saved.trail, saved.information, saved.bookmark
    return copied(
        saved,
        Solution,
        history=history and _read_history(history, size),
        information=information and _read_information(information, size),
        resume_state=state and _read_resume_state(state),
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
    return copied(saved, FlatHistory)


def _saved_information(information: Information) -> SavedInformation:
    return copied(
        information,
        SavedInformation,
        held=information.is_active,
        idle=information.is_unused,
        at_limit=information.is_at_limit,
        grouped=information.grouped and copied(information.grouped, SavedGroupedInverse),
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
    return copied(saved, GroupedInverse)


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
    return copied(
        saved,
        Information,
        is_active=saved.held,
        is_unused=saved.idle,
        is_at_limit=saved.at_limit,
        grouped=saved.grouped and _read_grouped(saved.grouped, size),
    )


def _read_resume_state(saved: SavedResumeState) -> ResumeState:
    counts = (saved.position, saved.step, saved.rows - 1, saved.average_from, saved.last_step)
    require(saved.seed >= 0 and all(0 <= x <= 1 << 62 for x in counts), "the place to resume at")
    return copied(saved, ResumeState)
