"""The document in a saved fit: its keys, their types, and the migrations from older versions.

Each field's name here is a key in the file, as docs/format.md gives it, so this module imports none
of the classes that it describes. To change the format, change these records, add a migration, and
write a file of the new version with tests/results/sample_fits.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# Unchecked JSON. Methods, losses and penalties are kept so: see `recipes`.
type Json = Any
type Label = str | int | float | bool
type SavedKind = Literal[
    "residuals",
    "error bars",
    "likelihood",
    "dispersion",
    "overdispersed",
    "pooled",
    "sandwich",
    "clustered",
]


@dataclass(kw_only=True)
class SavedSource:
    column: str
    holds: str


@dataclass(kw_only=True)
class SavedDefinition:
    kind: Literal["formula", "function", "clusters"]
    description: str
    sources: dict[str, SavedSource]
    columns: list[str]  # Those that it uses, in the table's order.
    constants: dict[str, float]
    outputs: np.ndarray | None  # A function's values on made-up inputs.
    inputs: dict[str, np.ndarray]  # Those inputs, for a function that could not be traced.
    by_level: dict[str, tuple[str, ...]]  # By parameter, the whole-number inputs that are levels.
    knots: dict[str, tuple[float, ...]]  # By spline.
    orders: dict[str, tuple[Label, ...]]  # The levels of each ordered category, in that order.


@dataclass(kw_only=True)
class SavedParameter:
    name: str
    shape: tuple[int, ...]
    labels: tuple[str, ...]
    role: Literal["own", "intercept", "coefficient"]


@dataclass(kw_only=True)
class SavedParameters:
    declared: list[SavedParameter]
    lower: dict[str, np.ndarray | None]
    upper: dict[str, np.ndarray | None]
    fixed: dict[str, np.ndarray]
    tied: dict[str, str]  # Formulas. The names are also among the fixed, or have equal bounds.


@dataclass(kw_only=True)
class SavedModel:
    definition: SavedDefinition
    parameters: SavedParameters
    loss: Json
    shapes: dict[str, tuple[int, ...]]
    levels: dict[str, tuple[Label, ...]]
    classes: tuple[Label, ...] | None
    target: str | None
    output_shape: tuple[int, ...]
    dtype: Literal["float64", "float32"]
    unconverted: list[str]
    untraced: str | None
    mixes_rows: bool
    is_complex: bool
    indexed_by: dict[str, str]
    units: dict[str, str] | None
    notes: tuple[str, ...]


@dataclass(kw_only=True)
class SavedHistory:
    step: np.ndarray
    epoch: np.ndarray
    loss: np.ndarray
    gradient_norm: np.ndarray
    step_norm: np.ndarray
    theta: np.ndarray
    gradient: np.ndarray | None
    row_counts: np.ndarray | None
    validation: np.ndarray | None


@dataclass(kw_only=True)
class SavedGroupedInverse:
    factor: np.ndarray
    entries: np.ndarray
    roots: np.ndarray
    undetermined: np.ndarray
    rank: int


@dataclass(kw_only=True)
class SavedInformation:
    root: np.ndarray | None
    inverse_root: np.ndarray | None
    grouped: SavedGroupedInverse | None
    resolution: float
    held: np.ndarray
    idle: np.ndarray
    kind: SavedKind
    data_loss: float
    classes: int
    bread: np.ndarray | None
    meat: np.ndarray | None
    dof: np.ndarray | None
    at_limit: np.ndarray | None
    dispersion: float | None
    overdispersion: float | None
    mean_weight: float
    has_equal_weights: bool
    has_precisions: bool


@dataclass(kw_only=True)
class SavedResumeState:
    seed: int
    position: int
    step: int
    values: dict[str, np.ndarray]
    rows: int
    average_from: int
    last_step: int


@dataclass(kw_only=True)
class SavedSolution:
    theta: np.ndarray
    loss: float
    status: Literal["converged", "stopped", "budget", "unbounded", "running", "diverged", "failed"]
    verdict: str
    method: str
    steps: int
    trail: SavedHistory | None
    information: SavedInformation | None
    no_errors: str
    bookmark: SavedResumeState | None
    notes: list[str]
    extra_observations: int
    prior_chi_square: float
    prior_redundancy: float


@dataclass(kw_only=True)
class SavedTotals:
    rows: int
    counted: int
    dropped: int
    precision: float | None
    passes: float
    seconds: float


@dataclass(kw_only=True)
class SavedGoodness:
    r_squared: float | None
    deviance: float | None
    log_likelihood: float | None
    total_weight: float
    checksums: dict[str, np.ndarray]


@dataclass(kw_only=True)
class SavedFit:
    model: SavedModel
    solution: SavedSolution
    penalties: list[Json]
    totals: SavedTotals
    goodness: SavedGoodness | None
    setup: dict[str, Json]


@dataclass(kw_only=True)
class SavedLabels:
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    numbers: np.ndarray | None
    time_type: str | None  # Such as "datetime64[D]", if the numbers stand for times.
    text: list[Label]  # If there are no numbers.
    attrs: dict[str, Label]


@dataclass(kw_only=True)
class SavedKeys:
    shape: tuple[int, ...]
    axis: int | None  # None for groups.
    dims: tuple[str, ...] | None
    labels: dict[str, SavedLabels]  # The columns of the groups, or xarray's coordinates.


@dataclass(kw_only=True)
class SavedFits:
    """The document of many fits, since version 2."""

    model: SavedModel
    theta: np.ndarray  # At which a function's `outputs` were taken.
    keys: SavedKeys
    columns: dict[str, np.ndarray]  # Each has a row for each fit.
    fixed: dict[str, np.ndarray]
    kind: SavedKind | None
    solutions: dict[str, SavedSolution]  # By position, for the fits that were solved alone.
    models: dict[str, SavedModel]  # Likewise, for those that have knots or a loss of their own.
    reasons: list[str]
    reason_codes: np.ndarray  # For each failed fit in turn, its place in `reasons`.
    penalties: list[Json]
    setup: dict[str, Json]


def _to_version_2(document: dict[str, Json]) -> None:
    """Add the keys of version 2, with the values that version 1 implied.

    In version 1, whole numbers that indexed a parameter were positions, and units were lost.
    """
    document["model"]["definition"] |= {"inputs": {}, "by_level": {}, "knots": {}, "orders": {}}
    document["model"] |= {"is_complex": False, "units": None, "notes": []}
    document["model"]["parameters"]["tied"] = {}
    document["solution"] |= {
        "extra_observations": 0,
        "prior_chi_square": 0.0,
        "prior_redundancy": 0.0,
    }
    document["goodness"] = None
    if document["solution"]["trail"] is not None:
        document["solution"]["trail"]["validation"] = None
    if (information := document["solution"]["information"]) is not None:
        information |= dict.fromkeys(["inverse_root", "grouped", "dof", "at_limit"])
        information |= {"dispersion": None, "overdispersion": None, "mean_weight": 1.0}
        information |= {"has_equal_weights": True, "has_precisions": False}


# Entry n edits a document of version n, in place, into one of version n + 1.
MIGRATIONS: dict[int, Callable[[dict[str, Json]], None]] = {1: _to_version_2}
VERSION = len(MIGRATIONS) + 1


def migrate(document: dict[str, Json], version: int) -> None:
    """Bring a document of an older version up to `VERSION`, in place."""
    for older in range(version, VERSION):
        MIGRATIONS[older](document)
