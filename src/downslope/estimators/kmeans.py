"""k-means as a scikit-learn estimator."""

import warnings
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, check_random_state

from downslope.api.clusters import k_means
from downslope.api.fit import Fit
from downslope.data.rows import Rows, is_sparse
from downslope.data.scratch import allocate
from downslope.data.used_columns import UsedColumns
from downslope.estimators import arguments
from downslope.estimators.base import Estimator
from downslope.estimators.blocks import lazy_on_dask
from downslope.estimators.reading import read_weights, together
from downslope.methods.kmeans.coreset import Coreset
from downslope.methods.kmeans.lloyd import Lloyd
from downslope.methods.kmeans.model import ARRAY, CENTRES
from downslope.methods.kmeans.solve import Assignment, few_points_note
from downslope.methods.solution import ResumeState
from downslope.problem.engines import Engine
from downslope.problem.objective import Objective
from downslope.problem.partitions import is_dask
from downslope.results.clusters import Measure, one_entry_each

_FLOAT32_SIZES = (1e-10, 1e15)  # Beyond these, squared differences may vanish or overflow.
_TYPICAL_ROWS = 256
_MAX_CONVERTED_VALUES = 1 << 14  # So few are fitted sooner in float64, whose steps are compiled.


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    """k-means that finds the clusters from any start, and leaves none empty.

    Args:
        n_clusters: How many centres to find.
        init: "k-means++", "random", an array of centres, or a function
            `(X, n_clusters, random_state)` that returns one.
        n_init: How many fits to make, keeping the best. "auto" is one.
        max_iter: A limit on the steps.
        tol: Stop when the squares of a step sum to less than this share of a column's mean
            variance. By default it stops when a step gains next to nothing.
        method: A hand-set method such as `ds.Adam(0.01)`, in place of Lloyd's steps and swaps.
        random_state: A seed. None gives the same result every time, too.

    Attributes:
        cluster_centers_: One centre to a row; float32 if X was.
        labels_: Each row's nearest centre; after `partial_fit`, for that chunk.
        inertia_: The weighted sum of those rows' squared distances from their centres.
        n_iter_: Steps taken, on samples or on all rows.
    """

    _allowed: ClassVar[dict[str, arguments.Allowed]] = {
        "n_clusters": arguments.COUNT,
        "init": arguments.one_of({"k-means++", "random"}) | arguments.FUNCTION | arguments.ARRAY,
        "n_init": arguments.AUTO | arguments.COUNT,
        "max_iter": arguments.COUNT,
        "tol": arguments.NOT_NEGATIVE | arguments.NONE,
        "method": arguments.METHOD,
        "random_state": arguments.SEED,
    }

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 1000,
        tol: float | None = None,
        method: Any = None,
        random_state: Any = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.method = method
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        self._check_arguments()
        X, sample_weight = together(X, sample_weight, whole=True)
        given, X = X, one_entry_each(self._read_rows(X, first=True, finite=False, whole=True))
        weights = read_weights(sample_weight, X)
        rows, dtype = _in_arithmetic(X)
        attempts = (
            self._attempt(rows, seed, weights=weights, dtype=dtype) for seed in self._seeds()
        )
        centres, fit, found = min(attempts, key=lambda attempt: attempt[1].loss)

        total = X.shape[0] if weights is None else float(weights.sum())
        self.cluster_centers_, self.n_iter_ = centres.astype(X.dtype, copy=False), fit.steps
        self.labels_, self.inertia_ = found.labels, float(fit.loss * total)
        self._weights = found.shares * total
        self._stream: Coreset | None = None
        self._resume_state: ResumeState | None = None
        if is_dask(X):  # The labels stay beside the rows, and hold on to none of them.
            self.labels_ = cast(Any, self.predict(given)).persist()
        elif dtype != X.dtype:  # Rounding has moved the centres.
            self._label(X, weights)
        if not found.shares.all():
            warnings.warn(few_points_note(found.shares), ConvergenceWarning, stacklevel=2)
        return self

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit these rows together with all earlier ones, which may have come in any order."""
        if not hasattr(self, "cluster_centers_"):
            return self.fit(X, sample_weight=sample_weight)
        centres = self.cluster_centers_
        if self.n_clusters != len(centres):
            raise ValueError(f"n_clusters must stay {len(centres)} along a stream.")
        X, sample_weight = together(X, sample_weight, whole=False)
        X = one_entry_each(self._read_rows(X))
        weights = read_weights(sample_weight, X)
        if self._is_hand_set:
            fit = self._run_one_epoch(_objective(X, centres, weights), self._resume_state)
            moved, self._resume_state = fit.params[CENTRES], fit.result.solution.resume_state
        else:
            stream = self._stream or Coreset.starting_at(centres, self._weights, self._seed())
            self._stream = stream.after(X, weights, _objective)
            moved = self._stream.configuration.centres
        self.cluster_centers_ = moved.astype(centres.dtype)
        self._label(X, weights)
        return self

    @lazy_on_dask
    def predict(self, X: Any) -> np.ndarray:
        """Return each row's nearest centre."""
        return self._measure(self._read_new_rows(X)).labels()

    @lazy_on_dask
    def transform(self, X: Any) -> np.ndarray:
        """Return each row's distance from every centre."""
        X = self._read_new_rows(X)
        return self._measure(X).distances(X.dtype)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the negative of these rows' inertia, so that more is better."""
        X, sample_weight = together(X, sample_weight, whole=False)
        X = self._read_new_rows(X)
        return -self._measure(X).inertia(read_weights(sample_weight, X))

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def _seeds(self) -> list[int]:
        """Return a seed for each attempt."""
        seed, is_drawn = self._seed(), isinstance(self.init, str) or callable(self.init)
        if self.n_init == "auto" or not is_drawn:
            return [seed]
        return [seed, *np.random.SeedSequence(seed).generate_state(int(self.n_init) - 1).tolist()]

    def _attempt(self, X: Any, seed: int, **options: Any) -> tuple[np.ndarray, Fit, Assignment]:
        given = None if isinstance(self.init, str) else self._given_centres(X, seed)
        labels = None if is_dask(X) else allocate(X.shape[0], np.int32)
        used, found = UsedColumns(X, given), Assignment(labels)
        X = used.narrow(X)
        start, centres = self.init, np.zeros((self.n_clusters, X.shape[1]))
        if given is not None:
            start, centres = "init", used.narrow(given)

        def run(method: Any, centres: np.ndarray) -> Fit:
            problem = k_means(X, centres, **options)
            return problem.fit(method, seed=seed, progress=False, errors=None)

        if self._is_hand_set:
            fit = run(self.method, run(Lloyd(start, steps=0), centres).params[CENTRES])
            run(Lloyd(steps=0, into=found), fit.params[CENTRES])
            if not found.shares.all():  # No gradient reaches a centre that has no rows.
                fit = run(Lloyd(steps=1, into=found), fit.params[CENTRES])
        else:
            fit = run(Lloyd(start, self.max_iter, self.tol, found), centres)
        return used.widen(fit.params[CENTRES]), fit, found

    def _given_centres(self, X: Any, seed: int) -> np.ndarray:
        shape, centres = (self.n_clusters, X.shape[1]), self.init
        if callable(centres):
            centres = centres(X, self.n_clusters, random_state=check_random_state(seed))
        centres = centres.toarray() if is_sparse(centres) else centres
        centres = self._plain(centres, "X")
        centres = check_array(centres, dtype=np.float64, input_name="init")
        if centres.shape != shape:
            raise ValueError(
                f"init has shape {centres.shape}, but n_clusters and the columns of X make {shape}."
            )
        return centres

    def _measure(self, X: Any) -> Measure:
        centres = self.cluster_centers_
        used, engine = UsedColumns(X, centres), Engine(True, _arithmetic(X, centres))
        rows = Rows({ARRAY: used.narrow(one_entry_each(X))}, X.shape[0])
        return Measure(rows, used.narrow(centres), engine)

    def _label(self, X: Any, weights: np.ndarray | None) -> None:
        self.labels_ = allocate(X.shape[0], np.int32)
        self.inertia_ = self._measure(X).inertia(weights, self.labels_)


def _objective(X: Any, centres: np.ndarray, weights: np.ndarray | None) -> Objective:
    return k_means(X, centres, weights=weights).objective


def _in_arithmetic(X: Any) -> tuple[Any, type]:
    """Return the rows to fit, and the type in which to compute their distances."""
    if is_dask(X) or is_sparse(X):
        return X, np.float64
    if X.size <= _MAX_CONVERTED_VALUES:
        return X.astype(np.float64, copy=False), np.float64
    typical = Rows({ARRAY: X}, len(X)).scattered(_TYPICAL_ROWS).columns[ARRAY]
    return X, _arithmetic(X, typical)


def _arithmetic(X: Any, typical: Any) -> type:
    """Return float32 if X and some typical points have it and their squares fit in it.

    Sparse rows always get float64, since their distances are differences of larger sums.
    """
    if is_sparse(X) or not X.dtype == typical.dtype == np.float32:
        return np.float64
    smallest, largest = _FLOAT32_SIZES
    is_in_range = smallest < abs(typical).max() < largest and np.einsum("ij,ij", X, X) < np.inf
    return np.float32 if is_in_range else np.float64
