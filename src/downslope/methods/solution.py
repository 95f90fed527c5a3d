"""What every method takes and returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from downslope.problem.objective import Objective

Status = Literal["converged", "stopped", "budget", "unbounded", "running", "diverged", "failed"]
ErrorKind = Literal["auto", "classical", "sandwich", "clustered"]  # What the caller asks for.
Kind = Literal[
    "residuals",
    "error bars",
    "likelihood",
    "dispersion",
    "overdispersed",
    "pooled",
    "sandwich",
    "clustered",
]  # The standard errors that a fit gets.
SANDWICHES = ("sandwich", "clustered", "pooled")  # The kinds that have a bread and a meat.


@dataclass
class FlatHistory:
    """Recorded steps. Entry 0 is the start. The loss and gradient are those of the step's batch."""

    step: np.ndarray
    epoch: np.ndarray
    loss: np.ndarray
    gradient_norm: np.ndarray
    step_norm: np.ndarray
    theta: np.ndarray  # After the step; a row for each entry.
    gradient: np.ndarray | None = None  # Only for few parameters.
    row_counts: np.ndarray | None = None
    validation: np.ndarray | None = None  # Rows of (step, epoch, loss on held-out rows).


@dataclass
class GroupedInverse:
    """An inverse Hessian: factor @ factor.T, plus root @ root.T on each group's own entries."""

    factor: np.ndarray  # A column for each direction of the shared parameters.
    entries: np.ndarray  # A row for each group. One that it lacks is given as the length of theta.
    roots: np.ndarray
    undetermined: np.ndarray
    rank: int

    @property
    def is_shared(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.factor)), self.entries)


@dataclass
class Information:
    """The sums at a fit's end from which its errors follow. Their size is in parameters alone."""

    # The mean loss has the Hessian root.T @ root. None where its inverse is known in its place.
    root: np.ndarray | None
    resolution: float  # Relative singular values under this cannot be told from zero.
    is_active: np.ndarray  # Entries on a bound, fixed, or set to zero by an L1 penalty.
    is_unused: np.ndarray  # Entries that no row depends on.
    kind: Kind
    data_loss: float  # The mean loss, without the penalty.
    classes: int = 0  # If not zero, each run of so many entries was made to sum to zero.
    # For a sandwich, the curvature and the gradients' covariance, in the coordinates root @ theta.
    bread: np.ndarray | None = None
    meat: np.ndarray | None = None
    inverse_root: np.ndarray | None = None  # Only if every entry is free and well determined.
    grouped: GroupedInverse | None = None  # For more entries than a dense matrix could hold.
    dof: np.ndarray | None = None  # For a sandwich, that of each entry's t distribution.
    # Entries that a rate of zero, or a probability of zero or one, holds in place or sends away.
    is_at_limit: np.ndarray | None = None
    # A row's variance is this times the loss's variance function, over its relative weight.
    dispersion: float | None = None  # None where it follows from `data_loss` or the error bars.
    overdispersion: float | None = None  # Of counts, if it was found and widened the errors.
    mean_weight: float = 1.0  # Of the rows that count, with any error bars.
    has_equal_weights: bool = True
    has_precisions: bool = True  # Whether the weights are precisions, and not sampling weights.

    def hessian(self) -> np.ndarray:
        """Return the Hessian of the mean loss."""
        root = self.root
        if root is None:
            assert self.inverse_root is not None
            root = np.linalg.inv(self.inverse_root)
        return root.T @ root


@dataclass
class ResumeState:
    """All that a hand-set run needs to go on to the same bits."""

    seed: int
    position: int  # Rows read, through all epochs.
    step: int
    values: dict[str, np.ndarray]  # The loop's variables: parameters, momenta, averages.
    rows: int
    average_from: int = 0
    last_step: int = 0  # At which the run's budget ends.


@dataclass
class Solution:
    theta: np.ndarray
    loss: float
    status: Status
    verdict: str  # Why it ended, in plain words.
    method: str  # What ran.
    steps: int = 0
    history: FlatHistory | None = None
    information: Information | None = None
    no_errors: str = ""  # Why there is no information.
    resume_state: ResumeState | None = None
    notes: list[str] = field(default_factory=list)
    extra_observations: int = 0  # Besides the cells of the rows: priors, less missing cells.
    prior_chi_square: float = 0.0
    prior_redundancy: float = 0.0  # The priors' share of the degrees of freedom.

    @property
    def has_failed(self) -> bool:
        return self.status in ("diverged", "failed")


class Progress(NamedTuple):
    """A method's news, some twenty times a second and at the end of each epoch."""

    done: float | None  # The share of the budget, if there is one.
    loss: float  # A recent batch's.
    snapshot: Callable[[], Solution]  # Costs a pass over the rows.
    history: Callable[[], FlatHistory]


@dataclass(slots=True)
class Run:
    """What a method is told besides the objective."""

    seed: int = 0
    error_kind: ErrorKind = "auto"
    on_progress: Callable[[Progress], None] | None = None
    on_epoch: Callable[[Progress], Any] | None = None  # A true result ends the fit.
    resume_state: ResumeState | None = None
    errors: bool = True  # Whether to keep the sums for standard errors.


class Method(Protocol):
    def minimise(self, objective: Objective, run: Run) -> Solution:
        """Return the solution. A run that fails says so in its status, with its best point."""
