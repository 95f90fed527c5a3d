"""The ways in which a fit can end, each with its status and its message."""

from enum import IntEnum
from typing import Self

from downslope.methods.solution import Status

_TRY_AGAIN = "Try other starting values, bounds, a penalty, or a model with fewer parameters"
_LOWER_THE_RATE = (
    "Lower the learning rate, by ten times at first; columns of very different sizes need "
    "a very low one. The default method needs none"
)


class Ending(IntEnum):
    """Why a solver stopped. It is an integer so that machine code can return it.

    `RUNNING` is zero, so `if ending:` asks whether the fit has ended.
    """

    status: Status
    template: str

    def __new__(cls, code: int, status: Status = "running", template: str = "") -> Self:
        member = int.__new__(cls, code)
        member._value_, member.status, member.template = code, status, template
        return member

    RUNNING = 0, "running", "the fit is under way"

    CONVERGED = 1, "converged", "a minimum, checked on all rows"
    ALL_FIXED = 2, "converged", "every parameter is fixed"
    CLUSTERS_SETTLED = 3, "converged", "no further step or swap of centres is worth making"

    UNBOUNDED = (
        4,
        "unbounded",
        "the loss falls without end as {names} grow. {cause} a penalty or bounds would give a "
        "finite answer",
    )

    PLATEAU = 5, "stopped", "the loss stopped falling; the best point is returned"
    CALLBACK = 6, "stopped", "the callback ended the fit"
    STOP_RULE = 7, "stopped", "{reason}"
    NOISE = (
        8,
        "stopped",
        "no step lowers the loss, because the model's own values are noisy or not smooth, as with "
        "an ODE solver's loose tolerance; the minimum could not be checked",
    )

    BUDGET = 9, "budget", "the budget ran out; the point was not checked for a minimum"

    DIVERGED = 10, "diverged", "the loss grew to {peak:.3g}. " + _LOWER_THE_RATE
    OVERFLOWED = (
        11,
        "diverged",
        "the parameters were no longer finite by step {step:,}. " + _LOWER_THE_RATE,
    )

    STEP_LIMIT = (
        12,
        "failed",
        "the loss was still falling after {steps:,} steps; a parameter may be going to infinity. "
        + _TRY_AGAIN,
    )
    STALLED = (
        13,
        "failed",
        "no step lowers the loss, though its slope is not zero. Are the model, the loss and the "
        "penalty smooth in the parameters? " + _TRY_AGAIN,
    )
    SADDLE = (
        14,
        "failed",
        "it came to a saddle, where the slope is zero but the loss is no minimum. " + _TRY_AGAIN,
    )
    NO_EFFECT = (
        15,
        "failed",
        "the loss has no slope where the fit ended, since no parameter has any effect there. "
        + _TRY_AGAIN,
    )
    NOT_FINITE = (
        16,
        "failed",
        "every step, however short, made the loss or its slope infinite or NaN. " + _TRY_AGAIN,
    )
    ILL_CONDITIONED = (
        17,
        "failed",
        "float64 cannot hold the answer, since {column} is far from zero beside its spread. "
        "Shift it, as in {column} - {offset}",
    )

    def message(self, **details: object) -> str:
        """Return the verdict that the user reads. Details that it does not use are ignored."""
        return self.template.format_map(details)
